"""What the native module leaves to Python: arrays that it cannot import by itself."""

import ctypes
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ._errors import InvalidArgument

_CUDA = 2
_LEGACY_STREAM = 1
_NO_SYNC = -1


def _capsule(array: Any, **options: object) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # It predates DLPack 1.
        return array.__dlpack__(**options)


def memory(data: Any) -> memoryview:
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise TypeError(
            f"this {type(data).__name__} has no memory to use; pass a Buffer, an array, or bytes, "
            "and for a number its type, as in numpy.float32(1)"
        ) from None
    if "O" in re.sub(":.*?:", "", view.format):
        raise InvalidArgument("the array holds Python objects; pass one of numbers")
    return view


def export(array: Any) -> tuple[object, Callable[[], object] | None]:
    """A capsule or a memoryview; and for a GPU's array, what tells the stream to follow."""
    if not hasattr(array, "__dlpack__"):
        return memory(array), None
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        if array.is_neg() or array.is_conj():
            raise InvalidArgument(
                "the tensor's memory is not its value; pass tensor.resolve_conj().resolve_neg()"
            )
        capsule = torch.utils.dlpack.to_dlpack(array.detach())
        return capsule, partial(torch.cuda.current_stream, array.device)
    if cupy and isinstance(array, cupy.ndarray):
        current = partial(cupy.cuda.get_current_stream, array.device.id)
        return _capsule(array, stream=_NO_SYNC), current
    if array.__dlpack_device__()[0] == _CUDA:
        # Its own stream is unknown, so it is asked to order one that is known.
        return _capsule(array, stream=_LEGACY_STREAM), lambda: _LEGACY_STREAM
    try:
        return _capsule(array), None
    except BufferError:  # DLPack has no records, foreign byte orders or odd strides.
        return memory(array), None


def check_type(array: object, name: str) -> None:
    """Refuses an array whose elements are neither bytes nor of a built-in kernel's type."""
    wanted = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[name]
    for part in array if isinstance(array, list | tuple) else [array]:
        found = str(getattr(part, "dtype", wanted)).removeprefix("torch.")
        if found not in (wanted, "uint8"):
            raise InvalidArgument(f"the array holds {found}, and the type is {name}; convert it")


def in_place(buffer: object, address: int, size: int, read_only: bool) -> memoryview:
    array: Any = (ctypes.c_ubyte * size).from_address(address)
    array.owner = buffer
    view = memoryview(array).cast("B") if size else memoryview(bytearray())
    return view.toreadonly() if read_only else view
