"""A group's ranks and ids on the shared runtime."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import Device, Error, Future, InvalidArgument, PeerLost, ShuttingDown, Transfer
from ._shared_runtime import NO_TIMEOUT, SharedRuntime
from ._stream_waits import StreamWaits, blocks_host

# Each group has so many ids. As a power of ten, it lets an error's id be read as group and tag.
_IDS = 10**10
_TAGS = 2**32

# Its message ids. Barriers take the even ones from the last on, and monitored barriers the odd.
FIRST_CPU_COLLECTIVE, FIRST_GPU_COLLECTIVE, FIRST_BARRIER = range(3)

_CONNECT_SECONDS = 10.0  # After that, a transfer waits for its connection by itself.


class Communicator:
    """Ranks are the group's own. Thread-safe."""

    def __init__(
        self,
        shared: SharedRuntime,
        number: int,
        rank: int,
        names: Sequence[str],
        addresses: Sequence[str],
        seconds: float,
    ) -> None:
        self.shared, self.calls = shared, shared.calls
        self.rank, self.names, self.seconds = rank, names, seconds
        self.others = [other for other in range(len(names)) if other != rank]
        self.streams = StreamWaits(shared.gpu) if shared.gpu else None
        self.blocks_host = blocks_host()
        self.gone: dict[int, str] = {}
        """Why a rank can no longer take part. It never comes back."""
        self.end = ""
        """Why this rank cannot."""
        self.on_change: list[Callable[[], None]] = []
        """Each is called after either of those has changed, on any thread."""
        self._number, self._first_id, self._addresses = number, number * _IDS, addresses
        self._ranks = {name: index for index, name in enumerate(names)}
        self._reached: dict[int, str] = {}  # The names of those that a half can be posted to.
        shared.join(number, names, self._note_gone)

    def id_of(self, tag: int) -> int:
        if not -_TAGS // 2 <= tag < _TAGS // 2:
            raise InvalidArgument(
                f"the tag {tag} does not fit PyTorch's 32 bits; use a smaller one"
            )
        return self._first_id + tag % _TAGS

    def list_id(self, number: int) -> int:
        """A transfer id that is no tag's."""
        return self._first_id + _TAGS + number % _TAGS

    def rank_of(self, name: str) -> int | None:
        return self._ranks.get(name)

    def device_of(self, tensor: torch.Tensor) -> Device:
        try:
            return self.shared.devices[tensor.device]
        except KeyError:
            pass
        if tensor.is_meta:
            raise InvalidArgument(f"this {type(tensor).__name__} is on meta, and has no memory")
        raise InvalidArgument(
            f"the tensor is on {tensor.device}, and this rank's GPU is {self.shared.gpu}; call "
            "torch.cuda.set_device before init_process_group"
        )

    def post(
        self,
        half: Callable[..., Transfer],
        device: Device,
        data: Any,
        rank: int,
        id: int,
        stream: object = None,
    ) -> Transfer:
        name = self._reached.get(rank) or self.reach(rank)
        transfer = half(device, id, data, stream=stream, peer=name, timeout=NO_TIMEOUT)
        if rank not in self._reached:
            self._abandon_late(rank)
        if transfer._is_captured and half is Device.send:
            self.wait_in_graph(transfer, self.seconds)  # It holds its stream already.
        return transfer

    def wait_in_graph(self, transfer: Transfer, seconds: float) -> None:
        """For one that is captured. No replay can raise, so a failure always ends the process."""
        assert self.streams
        self.calls.expire_in(transfer, seconds)
        self.streams.add_captured(transfer)

    def reach(self, rank: int) -> str:
        """Connects if need be: a GPU transfer can do without the driver only if it is connected."""
        if not 0 <= rank < len(self.names):
            raise InvalidArgument(f"there is no rank {rank} in a group of {len(self.names)}")
        if rank != self.rank and not self.end:
            self.call(rank).wait_for(_CONNECT_SECONDS)
        self._reached[rank] = self.names[rank]
        if failure := self.failure(rank):
            self._reached.pop(rank, None)
            raise failure
        return self.names[rank]

    def call(self, rank: int) -> Future[None]:
        return self.shared.call(self.names[rank], self._addresses[rank])

    def send_message(self, id: int, data: bytes, rank: int) -> Future[None]:
        self.call(rank)
        runtime, name = self.shared.runtime, self.names[rank]
        return runtime.send_message(self._first_id + id, data, peer=name, timeout=NO_TIMEOUT)

    def receive_message(self, id: int, rank: int) -> Future[memoryview]:
        self.call(rank)
        runtime, name = self.shared.runtime, self.names[rank]
        message = runtime.receive_message(self._first_id + id, peer=name, timeout=NO_TIMEOUT)
        self._abandon_late(rank)
        return message

    def failure(self, rank: int | None = None) -> Error | None:
        """Why work with that rank, or with all of them, cannot succeed."""
        if self.end:
            return ShuttingDown(self.end)
        why = next(iter(self.gone.copy().values()), "") if rank is None else self.gone.get(rank)
        return PeerLost(why) if why else None

    def leave(self, at_once: bool) -> None:
        """Fails what is unpaired, or with `at_once` everything, and tells the others."""
        if self.streams:
            self.streams.abandon() if at_once else self.streams.finish()
        self.end = self.end or f"the group was {'aborted' if at_once else 'destroyed'}"
        self._reached.clear()
        self._abandon("", self.end, at_once)
        self._changed()
        self.on_change = []
        self.shared.leave(self._number, [self.names[each] for each in self.others], at_once)

    def _note_gone(self, name: str, why: str) -> None:
        rank = self._ranks.get(name)
        if rank is not None and rank not in self.gone:
            self.gone[rank] = why
            self._reached.pop(rank, None)
            self._abandon(name, why, False)
            self._changed()

    def _abandon_late(self, rank: int) -> None:
        """For what was posted while that rank, or this one, was leaving."""
        if self.end:
            self._abandon("", self.end, True)
        elif rank in self.gone:
            self._abandon(self.names[rank], self.gone[rank], False)

    def _abandon(self, name: str, why: str, even_paired: bool) -> None:
        self.calls.abandon(self._first_id, self._first_id + _IDS, name, why, even_paired)

    def _changed(self) -> None:
        for callback in self.on_change:
            callback()
