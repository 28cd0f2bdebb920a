"""What the native module leaves to Python: arrays that it cannot import by itself."""

import ctypes
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from . import _cuda_array_interface
from ._errors import InvalidArgument
from ._frameworks import LEGACY_STREAM, cupy_stream, legacy_stream, torch_stream

_CUDA = 2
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
    """A capsule, a memoryview or a description; and for a GPU's array, what tells its stream."""
    if not hasattr(array, "__dlpack__"):
        interface = getattr(array, "__cuda_array_interface__", None)
        if interface is None:
            return memory(array), None
        current = partial(_cuda_array_interface.stream_of, array)
        return _cuda_array_interface.describe(interface), current
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        if array.is_neg() or array.is_conj():
            raise InvalidArgument(
                "the tensor's memory is not its value; pass tensor.resolve_conj().resolve_neg()"
            )
        capsule = torch.utils.dlpack.to_dlpack(array.detach())
        return capsule, torch_stream(array.device.index)
    if cupy and isinstance(array, cupy.ndarray):
        return _capsule(array, stream=_NO_SYNC), cupy_stream(array.device.id)
    if array.__dlpack_device__()[0] == _CUDA:
        # Its own stream is unknown, so it is asked to order one that is known.
        return _capsule(array, stream=LEGACY_STREAM), legacy_stream
    try:
        return _capsule(array), None
    except BufferError:  # DLPack has no records, foreign byte orders or odd strides.
        return memory(array), None


def copy_to_host(array: Any, device: Any) -> object:
    """The elements of a GPU's array, without gaps. `device` reads those of unknown frameworks."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(array, torch.Tensor):
        return array.contiguous().cpu()
    if cupy and isinstance(array, cupy.ndarray):
        return array.get()
    return device.read(array).get()


def in_place(buffer: object, address: int, size: int, read_only: bool) -> memoryview:
    array: Any = (ctypes.c_ubyte * size).from_address(address)
    array.owner = buffer
    view = memoryview(array).cast("B") if size else memoryview(bytearray())
    return view.toreadonly() if read_only else view
