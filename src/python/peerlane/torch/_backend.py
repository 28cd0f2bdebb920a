"""The "peerlane" back end of torch.distributed."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler

from .. import Device, InvalidArgument, PeerLost, ShuttingDown, Transfer
from ._any_source import AnySource
from ._barriers import Barrier, monitored_barrier
from ._batches import BATCH_CODE, Batches
from ._collectives import Collectives
from ._communicator import FIRST_BARRIER, Communicator
from ._gaps import close_gaps, untraced
from ._profiling import Event, ProfiledWork, collective_event
from ._shared_runtime import SharedRuntime
from ._stream_waits import refuse_capture
from ._subclasses import plain_tensors
from ._work import ChainedWork, Tensors, TransferWork

_ABSENT = object()
_CPU = torch.device("cpu")
_SEND, _RECEIVE = Device.send, Device.receive


class ProcessGroup(dist.ProcessGroup):
    """Sends, receives and barriers are peerlane's. Collectives are NCCL's or Gloo's."""

    # What PyTorch asks of the result of `_get_backend`.
    supports_splitting = False
    supports_coalescing = False
    supports_shrinking = False
    supports_time_estimate = False

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        ranks: list[int],
        timeout: timedelta,
        options: Any = None,
        device: torch.device | None = None,
    ) -> None:
        """`rank` indexes `ranks`, which are the world's. `device` is `device_id`."""
        super().__init__(rank, len(ranks))  # type: ignore[call-arg, arg-type]
        close_gaps(ProcessGroup)
        for_nccl = dist.is_nccl_available() and isinstance(options, dist.ProcessGroupNCCL.Options)
        if not (options is None or for_nccl or isinstance(options, Mapping)):
            raise InvalidArgument(
                f"pg_options is a {type(options).__name__}; pass a dict with options of "
                "peerlane.Runtime, or NCCL's Options"
            )
        shared = SharedRuntime.for_group(
            ranks[rank],
            dist.get_world_size() if dist.is_initialized() else len(ranks),
            options if isinstance(options, Mapping) else {},
            str(device) if device and device.type == "cuda" else None,
        )
        number, met = shared.introduce(store, ranks[rank], ranks, timeout)
        seconds = timeout.total_seconds()
        self._communicator = Communicator(shared, number, rank, met.names, met.addresses, seconds)
        self._any_source = AnySource(self._communicator)
        self._batches = Batches(self._communicator, self._any_source)
        self._collectives = Collectives(
            self, self._communicator, met.store, met.host, ranks, options if for_nccl else None
        )
        self._store = store
        self._barriers = itertools.count(FIRST_BARRIER, 2)
        self._monitored_barriers = itertools.count(FIRST_BARRIER + 1, 2)
        self._has_cpu = True
        self._coalesced: list[dist.Work] | None = None
        self._is_plain = True  # It has the CPU, and is not coalescing.

    def leave_cpu_to(self, name: str, made: dist.ProcessGroup) -> None:
        """For a string such as "cpu:gloo,cuda:peerlane". `made` has what PyTorch has made of it."""
        if _CPU in made._device_types:
            kind = dist.Backend.backend_type_map[name]
            self._collectives.adopt(_CPU, kind, made._get_backend(_CPU))
        else:
            self._collectives.add_gloo()
        self._has_cpu = self._is_plain = self._batches.has_cpu = False

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> dist.Work:
        return self._post(_SEND, tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> dist.Work:
        if not self._any_source.is_in_use:
            return self._post(_RECEIVE, tensors, srcRank, tag)
        with contextlib.suppress(PeerLost, ShuttingDown):  # It may block, so not under the lock.
            self._communicator.reach(srcRank)
        with self._any_source.lock:
            if self._any_source.waiting:  # They were posted first.
                self._any_source.match(self._communicator.id_of(tag))
            return self._post(_RECEIVE, tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._post_in_full(_RECEIVE, tensors, None, tag)

    def _post(
        self, half: Callable[..., Transfer], tensors: Tensors, rank: int, tag: int
    ) -> dist.Work:
        (tensor,) = tensors
        try:
            is_batched = sys._getframe(3).f_code is BATCH_CODE  # Above `send` and `isend`.
        except ValueError:
            is_batched = False
        work = self._batches.next_work(sys._getframe(3)) if is_batched else None
        if type(tensor) is not torch.Tensor or not self._is_plain or profiler._is_profiler_enabled:
            return self._post_in_full(half, tensors, rank, tag, work)
        return work or self._transfer(half, tensor, tensors, rank, tag)

    def _transfer(
        self, half: Callable[..., Transfer], data: Any, tensors: Tensors, rank: int, tag: int
    ) -> dist.Work:
        communicator = self._communicator
        device, id = communicator.device_of(tensors[0]), communicator.id_of(tag)
        try:
            transfer = communicator.post(half, device, data, rank, id)
        except (PeerLost, ShuttingDown) as failure:
            return ChainedWork.of(communicator, failure)
        return TransferWork(communicator, transfer, tensors, rank)

    def _post_in_full(
        self,
        half: Callable[..., Transfer],
        tensors: Tensors,
        rank: int | None,
        tag: int,
        posted: dist.Work | None = None,
    ) -> dist.Work:
        """With all that is too rare for `_post`. Without a `rank`, it receives from any."""
        (tensor,) = tensors
        method, operator, title = _NAMES[half is _SEND, rank is None]

        def post() -> dist.Work:
            if posted:
                return posted
            plain = plain_tensors(tensor)
            if rank is None:
                return self._any_source.receive(self._communicator.device_of(plain[0]), plain, tag)
            return self._transfer(half, plain[0] if len(plain) == 1 else plain, plain, rank, tag)

        work: dist.Work
        if tensor.is_cpu and not self._has_cpu:
            ranks = () if rank is None else (rank,)
            work = getattr(self._collectives.group, method)(tensors, *ranks, tag)
        elif profiler._is_profiler_enabled:
            with profiler.record_function(f"c10d::{operator}"):
                event = Event(title, tensors)
                work = ProfiledWork(post(), event)
        else:
            work = post()
        return self._noted(work)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:  # type: ignore[override]
        communicator = self._communicator
        asked = timeout or (opts if isinstance(opts, timedelta) else getattr(opts, "timeout", None))
        if asked is None or asked <= timedelta(0):
            asked = timedelta(seconds=communicator.seconds)
        if communicator.shared.gpu and torch.cuda.is_initialized():
            refuse_capture("a barrier")
            torch.cuda.current_stream(communicator.shared.gpu).synchronize()  # As NCCL's does.
        event = Event("barrier", []) if profiler._is_profiler_enabled else None
        barrier = Barrier(communicator, next(self._barriers), self._collectives.earlier(asked))
        work = barrier.work("the barrier", asked.total_seconds())
        return ProfiledWork(work, event) if event else work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        seconds = self._communicator.seconds if timeout is None else timeout.total_seconds()
        monitored_barrier(
            self._communicator, next(self._monitored_barriers), seconds, wait_all_ranks
        )

    def _run_collective(
        self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        if not profiler._is_profiler_enabled:
            return self._noted(self._collectives.run(name, arguments, options))
        with collective_event(name, [*arguments, *options.values()]):
            return self._noted(self._collectives.run(name, arguments, options))

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced, self._is_plain = [], False

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._coalesced = self._coalesced or [], None
        self._is_plain = self._has_cpu
        return ChainedWork.of(self._communicator, works)

    def _noted(self, work: dist.Work) -> dist.Work:
        """NCCL gives None for a call that is not asynchronous."""
        if self._coalesced is not None and work is not None:
            self._coalesced.append(work)
        return work

    def set_timeout(self, timeout: timedelta) -> None:
        self._communicator.seconds = timeout.total_seconds()
        self._collectives.group.set_timeout(timeout)

    def shutdown(self) -> None:
        try:
            if not self._communicator.end:
                self._collectives.end(at_once=False)
        finally:
            self._communicator.leave(at_once=False)

    def abort(self) -> None:
        self._communicator.leave(at_once=True)  # First, since NCCL may lie behind a parked stream.
        self._collectives.end(at_once=True)

    # PyTorch's own versions of these need a back end written in C++.

    def _get_backend(self, device: torch.device) -> Any:
        if torch.device(device).type == "cpu" and not self._has_cpu:
            return self._collectives.group._get_backend(_CPU)
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, PyTorch takes a device to mean that a back end is there already.
        is_made = self in dist.distributed_c10d._world.pg_map or self._communicator.end
        return [_CPU, torch.device("cuda")] if is_made else []

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_sequence_number_for_group(self) -> int:
        group = self._collectives.group
        return int(group._get_sequence_number_for_group()) if group._device_types else 0

    def getBackendName(self) -> str:
        return "peerlane"

    def getGroupName(self) -> str:
        return self._collectives.name

    def setGroupName(self, name: str) -> None:
        self._collectives.rename(name, self._collectives.description)

    def getGroupDesc(self) -> str:
        return self._collectives.description

    def setGroupDesc(self, description: str) -> None:
        self._collectives.rename(self._collectives.name, description)


def create(group: Any, options: Any, backend: Any, made: Any, device: Any) -> ProcessGroup:
    """`backend` is the string that names it, and `made` a group with the back ends before it."""
    others = dist.BackendConfig(dist.Backend(backend or "peerlane")).get_device_backend_map()
    others = {kind: name for kind, name in others.items() if name != "peerlane"}
    cpu = others.pop("cpu", None)
    if others or (cpu not in (None, "gloo") and _CPU not in made._device_types):
        raise InvalidArgument(
            f'the back end is "{backend}", but peerlane can share a group only with a back end for '
            'the CPU that comes first, as in "cpu:gloo,cuda:peerlane"'
        )
    ranks = list(group.global_ranks_in_group or range(group.group_size))
    result = ProcessGroup(group.store, group.group_rank, ranks, group.timeout, options, device)
    try:
        if cpu:
            result.leave_cpu_to(cpu, made)
    except BaseException:
        result.abort()
        raise
    return result


# By whether it is a send, and whether from any rank: the method, the operator and the event.
_NAMES = {
    (True, False): ("send", "send", "send"),
    (False, False): ("recv", "recv_", "recv"),
    (False, True): ("recv_anysource", "recv_any_source_", "recvAnySource"),
}


def _delegated(name: str) -> Callable[..., Any]:
    method = getattr(dist.ProcessGroup, name)

    # PyTorch passes two or three arguments, by position. To pack and unpack them would nearly
    # double what this adds to a call.
    def collective(
        self: ProcessGroup,
        first: Any = _ABSENT,
        second: Any = _ABSENT,
        third: Any = _ABSENT,
        /,
        *rest: Any,
        **options: Any,
    ) -> Any:
        try:
            tensor = first[0] if type(first) is list else first
            is_cuda = (tensor[0] if type(tensor) is list else tensor).is_cuda
            group = self._collectives.direct if is_cuda and self._coalesced is None else None
        except (IndexError, AttributeError):
            group = None
        is_direct = group is not None and not profiler._is_profiler_enabled
        if is_direct and second is not _ABSENT and not rest and not options:
            if third is _ABSENT:
                return method(group, first, second)
            return method(group, first, second, third)
        given = tuple(each for each in (first, second, third, *rest) if each is not _ABSENT)
        if is_direct:
            return method(group, *given, **options)
        return self._run_collective(name, given, options)

    return collective


# By pattern, since each release of PyTorch has a few more.
for _name in dir(dist.ProcessGroup):
    if any(
        word in _name
        for word in ("reduce", "gather", "scatter", "broadcast", "alltoall", "all_to_all")
    ) and not _name.startswith("__"):
        setattr(ProcessGroup, _name, _delegated(_name))
untraced(ProcessGroup)
