"""The "peerlane" back end of torch.distributed: point-to-point work, and barriers."""

import contextlib
import itertools
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .. import Device, Error, InvalidArgument, Transfer
from .._native import _UnlessLost
from ._rendezvous import join, meet, own_gpu, peer
from ._stream_waits import StreamWaits, blocks_host
from ._work import Work


class ProcessGroup(dist.ProcessGroup):
    """One runtime, with `host` and this rank's GPU. A tag is a transfer's id."""

    # What PyTorch asks of the result of `_get_backend`.
    supports_splitting = False
    supports_coalescing = False

    def __init__(self, store: dist.Store, rank: int, ranks: list[int], timeout: timedelta) -> None:
        """`rank` indexes `ranks`, which are the world's, and give the peers their names."""
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type]
        self._ranks = ranks
        rank = ranks[rank]
        world = dist.group.WORLD
        self._gpu: str | None = world._gpu if isinstance(world, ProcessGroup) else own_gpu(rank)
        names = ["host", self._gpu] if self._gpu else ["host"]
        self._runtime = join(store, rank, ranks, names, timeout)
        self._devices = {
            torch.device(name.replace("host", "cpu")): self._runtime.device(index)
            for index, name in enumerate(names)
        }
        self._seconds = timeout.total_seconds()
        self._timeout = _UnlessLost(self._seconds)  # A rank that is lost never comes back.
        self._streams = StreamWaits() if self._gpu and not blocks_host() else None
        self._barriers = itertools.count(1)
        self._name = self._description = ""

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> Work:
        return self._post(Device.send, tensors, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> Work:
        return self._post(Device.receive, tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> NoReturn:
        raise NotImplementedError("the peerlane back end receives from a named rank; pass `src`")

    def barrier(self, opts: Any = None) -> Work:
        asked = getattr(opts, "timeout", timedelta(0)).total_seconds()
        seconds = asked if asked > 0 else self._seconds
        if self._gpu and torch.cuda.is_initialized():
            torch.cuda.current_stream(self._gpu).synchronize()  # As NCCL's barrier does.
        rank = self._ranks[self.rank()]
        sent, heard = meet(self._runtime, next(self._barriers), rank, self._ranks, seconds)
        return Work("barrier", heard, awaited=sent)

    def shutdown(self) -> None:
        if self._streams:
            self._streams.finish()
        self._runtime.close()

    def abort(self) -> None:
        if self._streams:
            self._streams.abandon()
        # Closing alone would let the transfers that are under way finish.
        for other in self._runtime.peers():
            with contextlib.suppress(Error):  # Another thread is closing it too.
                self._runtime.remove_peer(other.name)
        self._runtime.close()

    def _post(
        self, half: Callable[..., Transfer], tensors: list[torch.Tensor], rank: int, tag: int
    ) -> Work:
        (tensor,) = tensors
        device = self._devices.get(tensor.device)
        if device is None:
            raise InvalidArgument(
                f"the tensor is on {tensor.device}, and this rank's GPU is {self._gpu}; call "
                "torch.cuda.set_device before init_process_group"
            )
        name = peer(self._ranks[rank])
        transfer = half(device, tag % 2**64, tensor, peer=name, timeout=self._timeout)
        streams = self._streams if tensor.is_cuda else None
        return Work(f"the transfer of tag {tag} with {name}", [transfer], tensors, (), streams)

    # PyTorch's own versions of these need a back end written in C++.

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def eager_connect_single_device(self, device: torch.device) -> None:
        if device.type == "cuda" and str(device) != self._gpu:
            raise InvalidArgument(
                f"device_id is {device}, and this rank's GPU is {self._gpu}; call "
                "torch.cuda.set_device before init_process_group"
            )

    def getBackendName(self) -> str:
        return "peerlane"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object, **_options: object) -> NoReturn:
        raise NotImplementedError(
            f"{name.strip('_')} is a collective, and the peerlane back end is for point-to-point "
            'work; use NCCL for it, with group=torch.distributed.new_group(backend="nccl")'
        )

    return refuse


# By pattern, since each release of PyTorch has a few more.
for _name in dir(dist.ProcessGroup):
    if any(
        word in _name
        for word in ("reduce", "gather", "scatter", "broadcast", "alltoall", "all_to_all")
    ) and not _name.startswith("__"):
        setattr(ProcessGroup, _name, _refusal(_name))
