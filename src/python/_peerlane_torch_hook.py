"""Tells torch.distributed of the "peerlane" back end. PyTorch calls this when it is imported.

It lies outside the package, so that a program that does not use peerlane never loads it.
"""

from typing import Any


def _create(group: Any, _options: object) -> object:
    from peerlane.torch._backend import ProcessGroup

    return ProcessGroup(group.store, group.group_rank, group.group_size, group.timeout)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "peerlane", _create, extended_api=True, devices=["cpu", "cuda"]
        )
