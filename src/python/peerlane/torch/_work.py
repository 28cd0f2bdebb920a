"""peerlane's futures as the work of torch.distributed."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Error, Timeout, Transfer, forever
from ._communicator import Communicator
from ._gaps import untraced

Tensors = list[torch.Tensor]
Steps = concurrent.futures.Future[Sequence[dist.Work]]


@untraced
class Work(dist.Work):
    """The group's timeout starts at a `wait()` that names none, or at `get_future()`."""

    _communicator: Communicator
    _tensors: Tensors

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def result(self) -> Tensors:
        return self._tensors

    def synchronize(self) -> None:
        self.wait()

    def _complete(self, outcome: torch.futures.Future[Any], value: Callable[[], Any]) -> None:
        """Settles `outcome` with what `value` returns or raises."""

        def settle() -> None:
            try:
                result = value()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

        try:
            self._communicator.shared.callbacks.submit(settle)
        except RuntimeError:  # The runtime has closed, or Python is exiting.
            settle()


@untraced
class TransferWork(Work):
    """A send or a receive. For a GPU's tensor, `wait()` only orders the current stream."""

    def __init__(self, communicator: Communicator, transfer: Transfer, tensors: Tensors, rank: int):
        dist.Work.__init__(self)
        self._communicator = communicator
        self._transfer = transfer
        self._tensors = tensors
        self._rank = rank

    def wait(self, timeout: timedelta | None = None) -> bool:
        transfer, communicator = self._transfer, self._communicator
        if transfer._is_captured:
            communicator.wait_in_graph(
                transfer, timeout.total_seconds() if timeout else communicator.seconds
            )
            return True
        if timeout:
            if not transfer.wait_for(timeout):
                name = communicator.names[self._rank]
                raise Timeout(f"the transfer with {name} has not ended after {timeout}; it goes on")
        else:
            communicator.calls.expire_in(transfer, communicator.seconds)
            if communicator.streams and not communicator.blocks_host and self._tensors[0].is_cuda:
                communicator.streams.add(transfer)
                return True
            transfer.wait_for(forever)
        transfer.wait()
        return True

    def is_completed(self) -> bool:
        return self._transfer.wait_for(0)

    def exception(self) -> Error | None:
        try:
            if self._transfer._is_captured:
                self._transfer.get()  # It says why there is no result.
            if self._transfer.wait_for(0):
                self._transfer.wait()
        except Error as error:
            return error
        return None

    def _source_rank(self) -> int:
        return self._rank

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Tensors]:
        outcome: torch.futures.Future[Tensors] = torch.futures.Future()

        def value() -> Tensors:
            self._transfer.get()
            return self._tensors

        self._communicator.calls.expire_in(self._transfer, self._communicator.seconds)
        self._transfer.on_ready(lambda _: self._complete(outcome, value))
        return outcome


@untraced
class ChainedWork(Work):
    """Waits for `steps`, and then for each work that this gives.

    If `steps` outlasts `seconds`, `give_up` is called, and must settle it.
    """

    def __init__(
        self,
        communicator: Communicator,
        what: str,
        steps: Steps,
        tensors: Tensors | None = None,
        give_up: Callable[[], None] | None = None,
        seconds: float | None = None,
    ) -> None:
        """Without `tensors`, its result is the last work's."""
        super().__init__()
        self._communicator = communicator
        self._what, self._steps, self._own_tensors = what, steps, tensors
        self._give_up = give_up
        self._seconds = min(seconds or communicator.seconds, threading.TIMEOUT_MAX)

    @classmethod
    def of(cls, communicator: Communicator, works: Sequence[dist.Work] | Error) -> "ChainedWork":
        """The work that is all of these, or that has failed so."""
        steps = Steps()
        steps.set_exception(works) if isinstance(works, Error) else steps.set_result(works)
        return cls(communicator, "the work", steps)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = min(timeout.total_seconds(), threading.TIMEOUT_MAX) if timeout else self._seconds
        deadline = time.monotonic() + seconds
        try:
            self._steps.exception(seconds)
        except concurrent.futures.TimeoutError:
            if timeout:
                raise Timeout(f"{self._what} has not ended after {timeout}; it goes on") from None
            if self._give_up:
                self._give_up()
        for work in self._steps.result():
            left = timedelta(seconds=max(deadline - time.monotonic(), 0.001))
            work.wait(left) if timeout else work.wait()
        return True

    def is_completed(self) -> bool:
        if not self._steps.done():
            return False
        return bool(self._steps.exception()) or all(w.is_completed() for w in self._steps.result())

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def result(self) -> Tensors:
        if self._own_tensors is not None:
            return self._own_tensors
        works = self._steps.result()
        return works[-1].result() if works else []

    def _source_rank(self) -> int:
        return self._steps.result(0)[0]._source_rank()

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future[Tensors]:
        outcome: torch.futures.Future[Tensors] = torch.futures.Future()

        futures: list[torch.jit.Future[Any]] = []

        def value() -> Any:
            self.wait()
            return futures[-1].wait() if futures and self._own_tensors is None else self.result()

        def follow(_: object) -> None:
            # `value` raises a failure again, and waits for a work that has no future.
            with contextlib.suppress(Exception):
                futures[:] = [work.get_future() for work in self._steps.result()]
            done = torch.futures.collect_all(futures)
            done.add_done_callback(lambda _: self._complete(outcome, value))

        if self._give_up and not self._steps.done():
            timer = threading.Timer(self._seconds, self._give_up)
            timer.daemon = True
            timer.start()
            self._steps.add_done_callback(lambda _: timer.cancel())
        self._steps.add_done_callback(follow)
        return outcome


def settle(steps: Steps, outcome: Sequence[dist.Work] | Exception) -> None:
    """Does nothing if it is settled already."""
    with contextlib.suppress(concurrent.futures.InvalidStateError):
        steps.set_exception(outcome) if isinstance(outcome, Exception) else steps.set_result(
            outcome
        )
