"""Barriers, as messages. Unlike Gloo's and NCCL's, they name a rank that is lost."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from .. import Error, Future, PeerLost, ShuttingDown, Timeout
from ._communicator import Communicator
from ._work import ChainedWork, Steps, settle


class Barrier:
    """A dissemination barrier: in round k, a rank tells the one 2^k after it that all is well so
    far, or why not. So it connects to few ranks. It goes on even once nobody waits for it."""

    def __init__(self, communicator: Communicator, id: int, then: Sequence[dist.Work] = ()) -> None:
        """Its work waits for `then` too."""
        self._communicator, self._id, self._then = communicator, id, then
        self._steps = Steps()
        self._lock = threading.RLock()
        self._rounds = 0  # That have begun.
        self._unsettled_sends = 0
        rank, size = communicator.rank, len(communicator.names)
        self._distances = [1 << k for k in range((size - 1).bit_length())]
        self._unheard = [(rank - distance) % size for distance in self._distances]
        self._sources = list(self._unheard)
        self._failure = communicator.failure()
        if communicator.end:
            self._rounds = len(self._distances)
        for source in [] if self._failure else self._sources:
            message = communicator.receive_message(id, source)
            message.on_ready(lambda each, source=source: self._hear(each, source))  # type: ignore[misc]
        self._advance()

    def work(self, what: str, seconds: float) -> ChainedWork:
        def give_up() -> None:
            names, sources = self._communicator.names, self._unheard[:1] or self._sources[:1]
            who = "".join(names[source] for source in sources)
            who += ", or a rank that it waits for," if len(names) > 2 else ""
            late = f"{who} has not reached {what} within the timeout of {seconds} s"
            settle(self._steps, self._failure or Timeout(late))

        return ChainedWork(self._communicator, what, self._steps, [], give_up, seconds)

    def _hear(self, message: Future[memoryview], source: int) -> None:
        failure: Error | None
        try:
            why = bytes(message.get()).decode()
            failure = PeerLost(why) if why else None
        except Error as error:
            failure = error
        with self._lock:
            self._unheard.remove(source)
            self._failure = self._failure or failure
            self._advance()

    def _advance(self) -> None:
        communicator = self._communicator
        with self._lock:
            sends = []
            while self._rounds < len(self._distances) and not communicator.end:
                if not self._failure and set(self._sources[: self._rounds]) & set(self._unheard):
                    break
                target = (communicator.rank + self._distances[self._rounds]) % len(
                    communicator.names
                )
                text = str(self._failure or "").encode()
                sends.append(communicator.send_message(self._id, text, target))
                self._rounds += 1
            self._unsettled_sends += len(sends)
            for send in sends:
                send.on_ready(self._note_sent)
            # This rank may exit next, so its word must have arrived, or the other must have gone.
            if not self._unsettled_sends and (self._failure or not self._unheard):
                settle(self._steps, self._failure or self._then)

    def _note_sent(self, _: object) -> None:
        with self._lock:
            self._unsettled_sends -= 1
            self._advance()


def monitored_barrier(
    communicator: Communicator, id: int, seconds: float, wait_all_ranks: bool
) -> None:
    """Rank 0 hears each rank, and answers. Its errors have the words that PyTorch documents."""
    if communicator.end:
        raise ShuttingDown(communicator.end)
    if communicator.rank != 0:
        return _report_to_monitor(communicator, id, max(seconds, communicator.seconds))
    deadline = time.monotonic() + seconds
    arrivals = {rank: communicator.receive_message(id, rank) for rank in communicator.others}
    for arrival in arrivals.values():
        communicator.calls.expire_in(arrival, max(deadline - time.monotonic(), 0))
    errors = {rank: error for rank, each in arrivals.items() if (error := _failure_of(each))}
    milliseconds, text = round(seconds * 1000), ""
    if arrivals and seconds <= 0:
        text = f"Rank 0 timed out in monitoredBarrier after {milliseconds} ms"
    elif errors:
        who = f"Ranks {', '.join(map(str, errors))}" if wait_all_ranks else f"Rank {min(errors)}"
        text = f"{who} failed to pass monitoredBarrier in {milliseconds} ms"
    answers = {rank: communicator.send_message(id, text.encode(), rank) for rank in arrivals}
    for rank in answers.keys() - errors.keys():
        answers[rank].wait_for(communicator.seconds)
    if text:
        cause = next(iter(errors.values()), None)
        raise (type(cause) if cause else Timeout)(text) from cause


def _report_to_monitor(communicator: Communicator, id: int, seconds: float) -> None:
    communicator.send_message(id, b"", 0)
    answer = communicator.receive_message(id, 0)
    communicator.calls.expire_in(answer, seconds)
    error = _failure_of(answer)
    if why := str(error or bytes(answer.get()).decode()):
        raise (type(error) if error else Timeout)(
            f"Rank {communicator.rank} successfully reached monitoredBarrier, but received errors "
            f"while waiting for send/recv from rank 0: {why}"
        )


def _failure_of(future: Future[Any]) -> Error | None:
    try:
        future.get()
    except Error as error:
        return error
    return None
