"""Runs a collective of GPU tensors on copies in host memory."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from ._gaps import untraced


@untraced
class _CopyBack(dist.Work):
    def __init__(self, work: dist.Work, outputs: Any, copies: Any) -> None:
        super().__init__()
        self._work = work
        self._outputs, self._copies = tree_leaves(outputs), tree_leaves(copies)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._work.wait(timeout)
        copies, self._copies = self._copies, []
        for output, copy in zip(self._outputs, copies, strict=False):
            output.data.copy_(copy)
        return True

    def is_completed(self) -> bool:
        return self._work.is_completed() and self.wait()

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        self.wait()
        outcome: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        outcome.set_result(self._outputs)
        return outcome


def through_host(
    collective: Callable[..., dist.Work], arguments: tuple[Any, ...], options: dict[str, Any]
) -> dist.Work:
    """The first argument has the outputs, and they get their values in `wait()`."""
    copies, named = tree_map_only(
        torch.Tensor, lambda each: each.detach().to("cpu", copy=True), (arguments, options)
    )
    work = collective(*copies, **named)
    return _CopyBack(work, (*arguments, *options.values())[0], (*copies, *named.values())[0])
