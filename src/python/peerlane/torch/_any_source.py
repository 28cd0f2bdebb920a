"""Receives from any rank. Each is posted once some rank's send is known to wait for it."""

import threading
from collections import deque
from typing import Any, NamedTuple

import torch

from .. import Device, PeerLost, Timeout
from ._communicator import Communicator
from ._stream_waits import refuse_capture
from ._work import ChainedWork, Steps, Tensors, TransferWork, settle


class _Receive(NamedTuple):
    steps: Steps
    device: Device
    data: Any
    tensors: Tensors
    stream: object


class AnySource:
    def __init__(self, communicator: Communicator) -> None:
        self.is_in_use = False
        self.lock = threading.RLock()
        """Once this `is_in_use`, each receive holds it, so that none takes another's send."""
        self.waiting: dict[int, deque[_Receive]] = {}
        """By id, in the order of the calls."""
        self._communicator = communicator
        self._last_source = -1
        communicator.on_change.append(self._match_all)

    def receive(self, device: Device, tensors: Tensors, tag: int) -> ChainedWork:
        communicator, data = self._communicator, tensors[0] if len(tensors) == 1 else tensors
        self.is_in_use = True
        id, stream = communicator.id_of(tag), None
        if tensors[0].is_cuda:
            refuse_capture("a receive from any rank")
            # It starts after what the current stream holds now, and not after what follows.
            stream = torch.cuda.Stream(tensors[0].device, priority=-1)
            stream.wait_stream(torch.cuda.current_stream(tensors[0].device))
        receive = _Receive(Steps(), device, data, tensors, stream)
        for rank in [] if communicator.end else communicator.others:
            communicator.call(rank)  # Only a rank that is called is known to be lost.
        with self.lock:
            if id not in self.waiting:
                communicator.calls.watch(False, id, lambda *_: self.match(id))
            self.waiting.setdefault(id, deque()).append(receive)
            self.match(id)
        what = f"the receive of tag {tag} from any rank"

        def give_up() -> None:
            with self.lock:
                if not receive.steps.done():
                    queue = self.waiting[id]
                    self.waiting[id] = deque(each for each in queue if each is not receive)
                    late = f"{what} has met no send within the timeout of {communicator.seconds} s"
                    settle(receive.steps, Timeout(late))
                    self.match(id)

        return ChainedWork(communicator, what, receive.steps, tensors, give_up)

    def match(self, id: int) -> None:
        """Gives the receives of `id` the sends that have come, or fails them if none can."""
        communicator = self._communicator
        with self.lock:
            queue = self.waiting.get(id)
            while queue:
                failure = communicator.failure() if communicator.end else None
                source = None if failure else self._next_source(id)
                if source is None and len(communicator.gone) == len(communicator.others):
                    failure = communicator.failure() or PeerLost("the group has no other rank")
                if failure:
                    settle(queue.popleft().steps, failure)
                elif source is None:
                    return
                else:
                    self._post(queue.popleft(), source, id)
            if self.waiting.pop(id, None) is not None:
                communicator.calls.watch(False, id, None)

    def _next_source(self, id: int) -> int | None:
        """The ranks take turns, so that a busy one keeps no other waiting."""
        communicator = self._communicator
        ranks = map(communicator.rank_of, communicator.calls.senders(False, id))
        live = [rank for rank in ranks if rank is not None and rank not in communicator.gone]
        later = [rank for rank in live if rank > self._last_source]
        return min(later or live, default=None)

    def _post(self, receive: _Receive, source: int, id: int) -> None:
        communicator, self._last_source = self._communicator, source
        try:
            transfer = communicator.post(
                Device.receive, receive.device, receive.data, source, id, receive.stream
            )
        except Exception as error:
            settle(receive.steps, error)
        else:
            settle(receive.steps, [TransferWork(communicator, transfer, receive.tensors, source)])

    def _match_all(self) -> None:
        for id in list(self.waiting):
            self.match(id)
