"""WeightSync's calls, and the checks of their arguments."""

import operator
import threading
import time
import weakref
from collections.abc import Collection, Iterable
from datetime import timedelta

from ..._errors import InvalidArgument, ShuttingDown
from ..._native import Runtime
from .shards import Weights
from .trainer import Delivery, Trainer
from .worker import Worker


def _seconds(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout)
    if not seconds >= 0:
        raise InvalidArgument(f"the timeout is {timeout}; give 0 seconds or more")
    return seconds


def _names(peers: Iterable[str], what: str) -> list[str]:
    names = list(peers)
    if isinstance(peers, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} are a list of the names of peers")
    if len(set(names)) < len(names):
        raise InvalidArgument(f"{what} {names} have a name twice; give each once")
    return names


class WeightSync:
    """Moves a state dict from the ranks of a trainer to those of workers, whose shards differ.

    Each rank makes one. A worker names its `trainers`, which are peers of `runtime`, and returns
    once it has planned with all of them. Without `trainers`, the rank is a trainer.

    `cast` lets a worker take floating tensors of another type. `name` tells several syncs apart.
    `timeout` bounds each wait. Without `hold`, it keeps no tensor alive between calls.
    """

    def __init__(
        self,
        runtime: Runtime,
        weights: Weights,
        *,
        trainers: Iterable[str] | None = None,
        cast: bool = False,
        name: str = "weights",
        timeout: float | timedelta = 300,
        hold: bool = True,
    ) -> None:
        self._timeout = _seconds(timeout)
        self._in_use = threading.Lock()
        self._user = 0  # The thread that took that last.
        self._side: Trainer | Worker
        if trainers is None:
            if cast:
                raise InvalidArgument("it is the worker that casts; pass cast=True there")
            self._side = Trainer(runtime, weights, name, self._timeout, hold)
        elif names := _names(trainers, "the trainers"):
            self._side = Worker(runtime, weights, names, cast, name, self._timeout, hold)
        else:
            raise InvalidArgument("the list of trainers is empty; name each trainer's runtime")
        weakref.finalize(self, self._side.mailbox.close).atexit = False
        if isinstance(self._side, Worker):
            try:
                self._side.join(time.monotonic() + self._timeout)
            except BaseException:
                self.close()
                raise

    @property
    def version(self) -> int | None:
        """The one that all of a worker's weights are of, or None. On a trainer, the last sent."""
        return self._side.version

    def wait_for(
        self, workers: int | Collection[str], *, timeout: float | timedelta | None = None
    ) -> list[str]:
        """On a trainer: waits until these workers, or so many, have joined. Returns all that have.

        If the plan of one has a mismatch, it raises that.
        """
        if not isinstance(workers, int):
            workers = _names(workers, "the workers")
        return self._trainer("wait_for").wait_for(workers, self._limit(timeout))

    def send(self, version: int, weights: Weights, *, again: bool = False) -> Delivery:
        """On each trainer: gives the weights to all workers that have joined, and waits for that.

        Versions count up. With `again`, the last one goes to the workers that lack it, so the
        weights must not have changed since. A worker's failure is returned, and not raised.
        """
        trainer, version = self._trainer("send"), operator.index(version)
        if not -(1 << 63) <= version < 1 << 63:
            raise InvalidArgument(f"the version {version} does not fit 64 bits")
        self._enter()
        try:
            return trainer.send(version, weights, bool(again))
        finally:
            self._in_use.release()

    def receive(self, weights: Weights, *, timeout: float | timedelta | None = None) -> int:
        """On a worker: fills the weights with the next version that is sent, and returns that.

        `timeout` is the wait for a sync to begin. After any error, see `version`, and call it
        again to rejoin.
        """
        if not isinstance(worker := self._side, Worker):
            raise InvalidArgument("receive() is for a worker, which is made with `trainers`")
        seconds = self._limit(timeout)
        self._enter()
        try:
            return worker.receive(weights, seconds)
        finally:
            self._in_use.release()

    def close(self) -> None:
        """Leaves, and lets go of the tensors. A call that is under way raises `ShuttingDown`.

        It waits for such a call to end, unless it runs in a signal handler inside that call.
        """
        self._side.mailbox.close()
        if self._in_use.locked() and self._user == threading.get_ident():
            return
        self._side.mailbox.join()
        with self._in_use:
            self._user = threading.get_ident()
            if isinstance(self._side, Worker):
                self._side.leave(ShuttingDown("the worker has closed its WeightSync"))

    def __enter__(self) -> "WeightSync":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _limit(self, timeout: float | timedelta | None) -> float:
        return self._timeout if timeout is None else _seconds(timeout)

    def _trainer(self, call: str) -> Trainer:
        if not isinstance(self._side, Trainer):
            raise InvalidArgument(f"{call}() is for a trainer, which is made without `trainers`")
        return self._side

    def _enter(self) -> None:
        self._side.mailbox.check_open()
        if not self._in_use.acquire(blocking=False):
            raise InvalidArgument("another thread is in a sync; let that return first")
        self._user = threading.get_ident()
