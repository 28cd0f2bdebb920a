"""Finds the memory behind a subclass of Tensor."""

import functools
import sys
import threading
from typing import Any

import torch

from .. import InvalidArgument

_found = threading.local()


@functools.cache
def _operator() -> tuple[Any, torch.library.Library]:
    """One that notes its arguments. A subclass unwraps itself for it, as for Gloo's send."""
    library = torch.library.Library("peerlane", "DEF")
    library.define("unwrap(Tensor[] tensors) -> ()")
    for key in ("CPU", "CUDA"):
        library.impl("unwrap", lambda tensors: _found.tensors.extend(tensors), key)
    return torch.ops.peerlane.unwrap.default, library


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that hold its values. It has waited for a collective that it is the result of."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return [tensor]
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if isinstance(tensor, dtensor):
        with torch.no_grad():
            return plain_tensors(tensor.to_local())  # type: ignore[attr-defined]
    _found.tensors, cause = [], None
    try:
        with torch.no_grad():
            _operator()[0]([tensor])
    except Exception as error:
        cause = error
    tensors, _found.tensors = _found.tensors, []
    if cause or not tensors:
        raise InvalidArgument(
            f"this {kind.__name__} has no memory of its own, and unwraps to no tensor that has; "
            "pass a plain tensor"
        ) from cause
    return tensors
