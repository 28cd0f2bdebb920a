"""Reads `__cuda_array_interface__`, in versions 0 to 3."""

import math
import operator
import re
from typing import Any, NamedTuple

from ._errors import InvalidArgument
from ._frameworks import LEGACY_STREAM

_TYPESTR = re.compile(r"([<>|=])([A-Za-z])([0-9]*)(\[\w+\])?")


class Description(NamedTuple):
    """native/foreign.cpp reads these in this order."""

    address: int
    read_only: bool
    byte_order: str
    kind: str
    element_bytes: int
    shape: list[int]
    strides: list[int]  # In bytes; none if it has no gaps.


def is_offered(array: object) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def describe(interface: Any) -> Description:
    try:
        return _checked(interface)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InvalidArgument(
            f"the array's __cuda_array_interface__ cannot be used: {reason}"
        ) from None


def stream_of(array: Any) -> object:
    """Producers that name no stream work on the default one, if on any."""
    return array.__cuda_array_interface__.get("stream") or LEGACY_STREAM


def _checked(interface: Any) -> Description:
    if interface.get("mask") is not None:
        raise ValueError("it has a mask; pass the data and the mask as two arrays")
    typestr = _TYPESTR.fullmatch(interface["typestr"])
    if typestr is None or typestr[2] in "Ot" or not int(typestr[3] or 0):
        raise ValueError(f"its type is {interface['typestr']!r}; pass an array of numbers")
    byte_order, kind = typestr[1], typestr[2]
    element_bytes = int(typestr[3]) * (4 if kind == "U" else 1)
    address, read_only = interface["data"]
    shape = list(map(operator.index, interface["shape"]))
    strides = list(map(operator.index, interface.get("strides") or ()))
    if min(shape, default=0) < 0 or len(strides) not in (0, len(shape)):
        raise ValueError(f"its shape is {shape} and its strides are {strides}")
    address = operator.index(address or 0)
    size = element_bytes * math.prod(max(length, 1) for length in shape)
    reach = sum(abs(stride) * max(n, 1) for stride, n in zip(strides, shape, strict=False))
    if address < 0 or max(address, size, reach) >= 2**62:
        raise ValueError("its address or its size overflows")
    return Description(address, bool(read_only), byte_order, kind, element_bytes, shape, strides)
