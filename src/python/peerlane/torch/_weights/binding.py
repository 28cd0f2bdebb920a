"""The memory of a state dict, as views that serve for as long as it stays where it is."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import torch

from ..._errors import InvalidArgument
from ..._native import Buffer, Device, Runtime, concat
from .plan import Box
from .shards import Slice, Weights, local_tensors, read, signature

_address_of = torch.Tensor.data_ptr
_CU_POINTER_ATTRIBUTE_BUFFER_ID = 7


@functools.cache
def _pointer_attribute() -> Any:
    function = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    function.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_uint64
    return function


def _allocation_at(address: int) -> int:
    """The driver never gives a number twice, unlike an address. 0 if nothing is there."""
    number = ctypes.c_uint64()
    _pointer_attribute()(ctypes.byref(number), _CU_POINTER_ATTRIBUTE_BUFFER_ID, address)
    return number.value


class Binding:
    """It keeps that memory alive."""

    def __init__(self, runtime: Runtime, weights: Weights) -> None:
        self.layout, self.views = read(weights)
        self.where, self.device = self._find_device(runtime)
        self._is_plain = not any(
            isinstance(value, Slice | list | tuple) or hasattr(value, "_local_tensor")
            for value in weights.values()
        )
        self.addresses = self._addresses_of(weights)
        self._signatures = self._signatures_of(weights)
        on_gpu = filter(None, self.addresses if self.where.type == "cuda" else ())
        self._allocations = {_allocation_at(address): address for address in on_gpu}

    def _find_device(self, runtime: Runtime) -> tuple[torch.device, Device]:
        devices = [runtime.device(index) for index in range(runtime.device_count())]
        names = [device.info().name for device in devices]
        places = {view.device: name for name, views in self.views.items() for view in views}
        if not places:
            return torch.device("cpu"), devices[0]
        (where, name), *others = places.items()
        if others:
            raise InvalidArgument(
                f"{name!r} is on {where} and {others[0][1]!r} on {others[0][0]}; move them to one "
                "device, or give each device a WeightSync with a name of its own"
            )
        wanted = "host" if where.type == "cpu" else str(where)
        if wanted not in names:
            raise InvalidArgument(
                f"{name!r} is on {where}, and the runtime has only {', '.join(names)}; give it "
                f"{wanted!r}"
            )
        return where, devices[names.index(wanted)]

    def _addresses_of(self, weights: Any) -> list[int]:
        tensors = weights.values() if self._is_plain else local_tensors(weights)
        return list(map(_address_of, tensors))

    @staticmethod
    def _signatures_of(weights: Weights) -> list[object]:
        return [(name, signature(value)) for name, value in weights.items()]

    def is_at(self, weights: Weights) -> bool:
        """Whether their tensors begin where they did. This must hold before a copy starts."""
        try:
            return self._addresses_of(weights) == self.addresses
        except (AttributeError, RuntimeError, TypeError):  # `read` says what is wrong.
            return False

    def first_change(self, weights: Weights) -> str | None:
        """For weights that it `is_at`: a name that now means other elements of that memory."""
        now = self._signatures_of(weights)
        if now == self._signatures:
            return None
        differing = (a for a, b in zip(now, self._signatures, strict=False) if a != b)
        return next(differing, now[-1])[0]  # type: ignore[index,no-any-return]

    def is_reallocated(self) -> bool:
        """Whether other memory has come to its addresses, while a peer has mapped the old."""
        return any(_allocation_at(at) != number for number, at in self._allocations.items())

    def view(self, name: str, part: int, box: Box) -> torch.Tensor:
        origin = self.layout[name].parts[part].box
        where = (slice(b - at, e - at) for (b, e), (at, _) in zip(box, origin, strict=True))
        return self.views[name][part][tuple(where)]

    def join(self, views: Iterable[torch.Tensor]) -> Buffer:
        """The buffer follows PyTorch's current stream."""
        parts = [self.device.wrap(view) for view in views]
        return concat(parts) if parts else self.device.allocate(0)
