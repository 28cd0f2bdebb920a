"""The current streams of PyTorch and CuPy. Neither is imported, nor made to start CUDA."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

LEGACY_STREAM = 1


def legacy_stream() -> int:
    return LEGACY_STREAM


# One function for each GPU, since the native module tells them apart by identity.


@cache
def torch_stream(gpu: int | None) -> Callable[[], Any]:
    return partial(sys.modules["torch"].cuda.current_stream, gpu)


@cache
def cupy_stream(gpu: int) -> Callable[[], Any]:
    return partial(sys.modules["cupy"].cuda.get_current_stream, gpu)


def current_streams(gpu: int, only_lasting: bool) -> list[tuple[int, object]]:
    """Each one's handle, and what keeps that valid.

    A framework does not keep an external stream alive, so such a one is not lasting.
    """
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    found: list[tuple[int, object]] = []
    if torch and torch.cuda.is_initialized():
        stream = torch_stream(gpu)()
        # PyTorch never destroys its own, and numbers the others by their handles.
        if not (only_lasting and stream.stream_id == stream.cuda_stream):
            found.append((stream.cuda_stream, stream))
    if cupy:
        stream = cupy_stream(gpu)()
        if not only_lasting or isinstance(stream, cupy.cuda.Stream):
            found.append((stream.ptr, stream))
    return found
