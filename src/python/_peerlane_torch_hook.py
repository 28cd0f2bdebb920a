"""Tells torch.distributed of the "peerlane" back end. PyTorch calls this when it is imported.

It lies outside the package, so that a program that does not use peerlane never loads it.
"""

from typing import Any


def _create(group: Any, _options: object) -> object:
    from peerlane.torch._backend import ProcessGroup

    ranks = group.global_ranks_in_group or range(group.group_size)
    return ProcessGroup(group.store, group.group_rank, list(ranks), group.timeout)


class _Plugins(dict[str, Any]):
    """PyTorch's table of plug-ins, in which peerlane is found but not listed.

    While any is listed, PyTorch leaves groups such as "cpu:gloo" without a default back end.
    """

    def keys(self) -> Any:
        return {name: None for name in self if name != "PEERLANE"}.keys()


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "peerlane", _create, extended_api=True, devices=["cpu", "cuda"]
        )
        if type(getattr(dist.Backend, "_plugins", None)) is dict:
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
