"""Moves the many tensors of a `batch_isend_irecv` as one list, where both ranks agree to.

A batch may meet single calls, or a batch that is cut differently. So the two runtimes negotiate.
Neither waits for the other longer than single transfers would take to post, and without agreement
both post those.
"""

import contextlib
import itertools
import threading
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from types import FrameType

import torch
import torch.distributed as dist
from torch import Tensor

from .. import Device, PeerLost, ShuttingDown, Transfer
from ._any_source import AnySource
from ._communicator import Communicator
from ._gaps import untraced
from ._work import Tensors, TransferWork

BATCH_CODE = dist.batch_isend_irecv.__code__

_MIN_TENSORS = 16
_SECONDS_PER_TENSOR = 20e-6

# By whether it is sent, and by rank: a list's transfer, and the streams that wait for it.
_Lists = dict[tuple[bool, int], tuple[Transfer, list[torch.Stream | None]]]


@dataclass
class _Run:
    """A batch's sends to one rank, or its receives from one."""

    is_send: bool
    rank: int
    tags: list[int]
    tensors: Tensors
    shape: bytes


@untraced
class _Part(TransferWork):
    """One tensor's share of a list. A stream waits for the list only once."""

    def __init__(
        self,
        communicator: Communicator,
        transfer: Transfer,
        tensor: torch.Tensor,
        rank: int,
        streams: list[torch.Stream | None],
    ) -> None:
        super().__init__(communicator, transfer, [tensor], rank)
        self._streams = streams

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            return super().wait(timeout)
        gpu = self._tensors[0].get_device()
        stream = torch.accelerator.current_stream(gpu) if gpu >= 0 else None
        if stream not in self._streams:
            super().wait()
            self._streams.append(stream)
        return True


class Batches:
    def __init__(self, communicator: Communicator, any_source: AnySource) -> None:
        self.has_cpu = True
        """False if another back end has the group's CPU tensors."""
        self._communicator, self._any_source = communicator, any_source
        self._current = threading.local()
        self._numbers = itertools.count()

    def next_work(self, batch: FrameType) -> dist.Work | None:
        """For each operation of that call, in turn: its work, or None if it must be posted alone.

        PyTorch 2.11 does not tell a group in Python where a batch begins. Its frame does.
        """
        current = self._current
        if getattr(current, "batch", None) is not batch:
            operations = batch.f_locals["p2p_op_list"]
            if len(operations) < _MIN_TENSORS:
                return None
            current.works = self._post(operations)
            current.batch, current.left = batch, len(operations)
        work: dist.Work | None = next(current.works)
        current.left -= 1
        if not current.left:
            current.batch = current.works = None
        return work

    def _post(self, operations: list[dist.P2POp]) -> Iterator[dist.Work | None]:
        communicator = self._communicator
        works: _Lists = {}
        runs = [run for run in _runs_of(operations) if self._may_join(run)]
        if runs:
            with contextlib.suppress(PeerLost, ShuttingDown):  # The single transfers tell of it.
                works = self._post_lists(runs, self._negotiate(runs))

        def part(operation: dist.P2POp) -> dist.Work | None:
            rank = operation.group_peer
            transfer, streams = works.get((operation.op is dist.isend, rank), (None, []))
            if transfer is None:
                return None
            return _Part(communicator, transfer, operation.tensor, rank, streams)

        return map(part, operations)

    def _post_lists(self, runs: list[_Run], ids: list[int | None]) -> _Lists:
        """Each rank that has agreed posts its list, so one's failure must not skip another's."""
        communicator = self._communicator
        works: _Lists = {}
        errors = []
        for run, id in zip(runs, ids, strict=True):
            try:
                if id is not None:
                    half = Device.send if run.is_send else Device.receive
                    device = communicator.device_of(run.tensors[0])
                    transfer = communicator.post(half, device, run.tensors, run.rank, id)
                    works[run.is_send, run.rank] = transfer, []
            except (PeerLost, ShuttingDown):
                pass  # The single transfers tell of it.
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return works

    def _may_join(self, run: _Run) -> bool:
        communicator = self._communicator
        return (
            run.rank != communicator.rank
            and 0 <= run.rank < len(communicator.names)
            and run.tensors[0].device in communicator.shared.devices
            and (self.has_cpu or not run.tensors[0].is_cpu)
            and not communicator.failure(run.rank)
            and (run.is_send or not self._any_source.waiting)
        )

    def _negotiate(self, runs: list[_Run]) -> list[int | None]:
        """The id of each one's list, or None."""
        communicator = self._communicator
        wanted = []
        for run in runs:
            ids = {tag: communicator.id_of(tag) for tag in set(run.tags)}
            own = communicator.list_id(next(self._numbers)) if run.is_send else None
            name = communicator.reach(run.rank)
            wanted.append((name, [ids[tag] for tag in run.tags], run.shape, own))
        patience = _SECONDS_PER_TENSOR * sum(len(run.tensors) for run in runs)
        return communicator.calls.negotiate(wanted, patience, communicator.seconds)


def _runs_of(operations: list[dist.P2POp]) -> list[_Run]:
    """Those that are long enough; but none if the order of the operations could matter."""
    grouped = defaultdict(list)
    for each in operations:
        grouped[each.op is dist.isend, each.group_peer].append(each)
    runs = []
    extents: list[tuple[int, int, bool]] = []
    has_receives = not all(is_send for is_send, _ in grouped)
    for (is_send, rank), members in grouped.items():
        tensors = [each.tensor for each in members]
        if not _are_plain(tensors):
            return []
        sizes, tags = [each.nbytes for each in tensors], [each.tag for each in members]
        if has_receives:
            extents += zip(map(Tensor.data_ptr, tensors), sizes, itertools.repeat(is_send))
        if len(members) >= _MIN_TENSORS and len(set(map(Tensor.get_device, tensors))) == 1:
            numbers = array("q", sizes + [_number_of(each.dtype) for each in tensors])
            runs.append(_Run(is_send, rank, tags, tensors, numbers.tobytes()))
    return [] if _overlap(extents) else runs


def _are_plain(tensors: Tensors) -> bool:
    return (
        set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
        and {each.layout for each in tensors} == {torch.strided}
        and all(map(Tensor.is_contiguous, tensors))
    )


def _overlap(extents: list[tuple[int, int, bool]]) -> bool:
    """Whether bytes that are received lie in another extent: a start, a size, and if it is sent."""
    end = end_of_received = 0
    for start, size, is_send in sorted(extents):
        if size and start < (end_of_received if is_send else end):
            return True
        if start + size > end:
            end = start + size
        if size and not is_send:
            end_of_received = start + size
    return False


@cache
def _number_of(dtype: torch.dtype) -> int:
    return zlib.crc32(str(dtype).encode())
