"""Tells torch.distributed of the "peerlane" back end. PyTorch calls this when it is imported.

It lies outside the package, so that a program that does not use peerlane never loads it.
"""

import sys
from typing import Any


def _create(group: Any, options: object) -> object:
    from peerlane.torch._backend import create

    # PyTorch tells a back end neither the string that names it nor `device_id`.
    caller = sys._getframe(1).f_locals
    return create(group, options, caller.get("backend"), caller.get("pg"), caller.get("device_id"))


class _Plugins(dict[str, Any]):
    """PyTorch's table of plug-ins, in which peerlane is found but not listed.

    While any is listed, PyTorch 2.11 leaves groups such as "cpu:gloo" without a default back end,
    and it has no other way to learn of one. Releases that load back ends by entry point are right.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "PEERLANE"}.keys()


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "peerlane", _create, extended_api=True, devices=["cpu", "cuda"]
        )
        has_entry_points = hasattr(dist.Backend, "_ensure_backend_registered")
        if not has_entry_points and type(dist.Backend._plugins) is dict:
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
