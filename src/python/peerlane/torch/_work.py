"""peerlane's futures as the work of torch.distributed."""

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Error, Future, Timeout, forever
from ._stream_waits import StreamWaits


class Work(dist.Work):
    """Succeeds if `needed` do. `awaited` must have settled too, in any way.

    With `streams`, a `wait()` without a timeout only orders the current stream.
    """

    def __init__(
        self,
        what: str,
        needed: Sequence[Future[Any]],
        tensors: Sequence[torch.Tensor] = (),
        awaited: Sequence[Future[Any]] = (),
        streams: StreamWaits | None = None,
    ) -> None:
        super().__init__()
        self._what = what
        self._needed = needed
        self._all = [*needed, *awaited]
        self._tensors = list(tensors)
        self._streams = streams

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """A `timeout` of zero leaves it to the group's."""
        if self._streams and not timeout:
            for future in self._needed:
                self._streams.add(future)
            return True
        deadline = time.monotonic() + (timeout.total_seconds() if timeout else forever)
        # One at a time would hide a dead rank behind a live one that is late.
        for future in self._all:
            while not future.wait_for(min(deadline - time.monotonic(), 0.5)):
                if failure := self.exception():
                    raise failure
                if time.monotonic() >= deadline:
                    raise Timeout(f"{self._what} has not ended after {timeout}; it goes on")
        if failure := self.exception():
            raise failure
        return True

    def is_completed(self) -> bool:
        return all(future.wait_for(0) for future in self._all)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Error | None:
        try:
            for future in self._needed:
                if future.wait_for(0):
                    future.wait()
        except Error as error:
            return error
        return None

    def result(self) -> list[torch.Tensor]:
        return self._tensors

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        outcome: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        first = threading.Lock()

        def finish(_: object) -> None:
            if not self.is_completed() or not first.acquire(blocking=False):
                return
            try:
                for future in self._needed:
                    future.get()
            except Error as error:
                outcome.set_exception(error)  # type: ignore[arg-type]
            else:
                outcome.set_result(self._tensors)

        for future in self._all:
            future.on_ready(finish)
        finish(None)
        return outcome
