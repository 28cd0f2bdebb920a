"""Events for torch.profiler, named as other back ends name theirs: "peerlane:send"."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._collectives import tensors_in
from ._gaps import untraced


@functools.cache
def _ender(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "peerlane-profiler")


class Event:
    """Asynchronous work. The profiler knows such by its ending on another thread."""

    def __init__(self, name: str, tensors: list[torch.Tensor]) -> None:
        self._record = torch.autograd._record_function_with_args_enter(f"peerlane:{name}", *tensors)
        self._ends: list[torch.futures.Future[None]] = [torch.futures.Future()]
        torch.ops.profiler._call_end_callbacks_on_jit_fut(self._record, self._ends[0])

    def end(self) -> None:
        """May be called again."""
        ends, self._ends = self._ends, []
        for end in ends:
            _ender(os.getpid()).submit(end.set_result, None).result()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.end()


def collective_event(name: str, values: list[Any]) -> Event:
    """For that method of a group, with the shapes of its inputs."""
    arrays = [found for value in values if (found := list(tensors_in(value)))]
    inputs = arrays[-1] if arrays else []
    title = name.strip("_").replace("alltoall", "all_to_all")
    title = title.replace("allreduce", "all_reduce").replace("allgather", "all_gather")
    for suffix in ("_coalesced", "_base", "_single", "_into_tensor", "_tensor"):
        title = title.removesuffix(suffix)
    return Event(f"sparse_{title}" if inputs and inputs[0].is_sparse else title, inputs)


@untraced
class ProfiledWork(dist.Work):
    """Its event ends when the program learns that the work has."""

    def __init__(self, work: dist.Work, event: Event) -> None:
        super().__init__()
        self._event = event
        for name in ("is_success", "exception", "result", "source_rank", "_source_rank"):
            setattr(self, name, getattr(work, name))
        self._work = work

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        with self._event:
            return self._work.wait(timeout)

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        if is_completed := self._work.is_completed():
            self._event.end()
        return is_completed

    def get_future(self) -> torch.futures.Future[Any]:
        future = self._work.get_future()
        future.add_done_callback(lambda _: self._event.end())
        return future
