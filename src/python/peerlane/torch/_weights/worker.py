"""A worker's side of WeightSync."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ... import any_peer
from ..._errors import Cancelled, Error, InvalidArgument, PeerLost, Timeout
from ..._native import Buffer, Future, Runtime
from ..._records import forever
from .binding import Binding
from .casts import Cast, make_slots, prepare_casts, run_casts, slot_bytes
from .link import FORMAT, LOOK_SECONDS, OFFER, Link, Verdict, as_error, error_in, farewell
from .mailbox import Letter, Mailbox, id_from, queue_id
from .plan import Batch, Layout, check_unchanged, layout_from, make_plan
from .shards import Weights, check_disjoint

# How long a verdict that nobody needs is awaited. A receive from a peer is logged after 30 s.
_DRAIN_SECONDS = 20.0


class _Source(Link):
    """A trainer."""

    def __init__(self, runtime: Runtime, peer: str, timeout: float) -> None:
        super().__init__(runtime, peer, id_from(os.urandom(16)), timeout)
        self.layout: Layout | None = None
        self.batches: list[Batch] = []
        self.is_accepted = False
        self.is_gone = self.is_left = False  # Whether the trainer has ended it, or the worker.
        self.passed: int | None = None  # The last version that it began before it accepted.
        self.buffers: list[Buffer] = []
        self.casts: list[Cast] = []
        self._verdict: Future[memoryview] | None = None

    def start(self, binding: Binding) -> None:
        for buffer in self.buffers:
            self.post(binding.device.receive, buffer)
        if not self._verdict:
            self._verdict = self.runtime.receive_message(
                self.id, peer=self.peer, timeout=self.timeout
            )
        if self.casts:
            run_casts(self.casts, self, binding)

    def finish(self, binding: Binding) -> int:
        """Returns the verdict; or 0 if it has finished before."""
        if not self._verdict:
            return 0
        self.wait_all()
        while not self._verdict.wait_for(LOOK_SECONDS):
            if self.is_left and self.error:  # A trainer that has ended may have given it first.
                raise self.error
        verdict: int = self._verdict.get()[0]
        if verdict & Verdict.void:
            raise self.error or PeerLost(f"{self.peer!r} has given up during the sync")
        if verdict & Verdict.stale:
            self.start(binding)
            self.wait_all()
        self._verdict = None
        return verdict

    def clear(self) -> None:
        super().clear()
        # The verdict on an offer that was never taken would stay queued for good.
        if self.is_accepted and not self._verdict:
            with contextlib.suppress(Error):
                self.runtime.receive_message(self.id, peer=self.peer, timeout=_DRAIN_SECONDS)


class _Offer(NamedTuple):
    source: _Source
    version: int
    again: bool


class _Membership:
    """A link to each trainer. They end together, as a new trainer may need a new plan."""

    def __init__(self, sources: list[_Source]) -> None:
        self.sources = {source.id: source for source in sources}
        self.is_decided = threading.Event()  # All have accepted, or there is an error.
        self.error: Error | None = None  # The first of any link's.
        self.is_syncing = False  # One thread sets it and reads `error`, and the other the reverse.
        self.binding: Binding | None = None
        self.offers: collections.deque[_Offer] = collections.deque()  # For the next sync.
        self.passed: int | None = None  # The greatest of its sources'.

    def is_too_late(self, offer: _Offer) -> bool:
        """Whether another trainer has sent that version before this worker joined it."""
        if self.passed is None or offer.version > self.passed or offer.again:
            return False
        return any(
            other is not offer.source and other.passed is not None and other.passed >= offer.version
            for other in self.sources.values()
        )


class Worker:
    def __init__(
        self,
        runtime: Runtime,
        weights: Weights,
        trainers: Sequence[str],
        cast: bool,
        name: str,
        timeout: float,
        hold: bool,
    ) -> None:
        self._runtime, self._trainers = runtime, trainers
        self._cast, self._timeout, self._hold = cast, timeout, hold
        binding = Binding(runtime, weights)
        check_disjoint(binding.layout, binding.views)
        self._layout, self._binding = binding.layout, binding if hold else None
        self._addresses, self._device = binding.addresses, binding.device
        self.version: int | None = None
        self._membership: _Membership | None = None
        self._must_unmap = False
        # Offers come straight to the thread that syncs. An empty message only wakes it.
        self._inbox = queue_id("offers", name)
        self._next_message: Future[Any] | None = None
        self.mailbox = Mailbox(runtime, "worker", name, self._read)
        self.mailbox.start()

    def _read(self, letter: Letter, peer: str, incarnation: int) -> None:
        kind, membership = letter["kind"], self._membership
        if kind == "closed":
            self._binding = None
            if membership:
                self._end_all(membership, PeerLost("the worker has closed its WeightSync"))
            return self._wake()
        if not membership:
            return
        if kind == "lost":
            for each in membership.sources.values():
                if each.peer == letter["peer"] and each.incarnation <= letter["incarnation"]:
                    self._lose(membership, each, error_in(letter, each.peer))
        elif not (source := membership.sources.get(letter["link"])):
            return
        elif kind == "end":
            self._lose(membership, source, error_in(letter, source.peer))
        elif kind == "layout":
            source.layout, source.incarnation = layout_from(letter["layout"]), incarnation
            self._plan(membership)
        else:
            source.passed, source.is_accepted = letter["passed"], True
            if all(each.is_accepted for each in membership.sources.values()):
                passed = [each.passed for each in membership.sources.values()]
                membership.passed = max((each for each in passed if each is not None), default=None)
                membership.is_decided.set()

    def _plan(self, membership: _Membership) -> None:
        sources = membership.sources.values()
        layouts = {source.peer: source.layout for source in sources if source.layout is not None}
        if len(layouts) < len(sources):
            return
        try:
            plan = make_plan(self._layout, layouts, self._cast, seed=min(membership.sources))
        except InvalidArgument as error:
            return self._end_all(membership, error)
        for source in sources:
            source.batches = plan[source.peer]
            shapes = {p.name: self._layout[p.name].shape for b in source.batches for p in b.pieces}
            letter = {"kind": "plan", "link": source.id, "batches": source.batches}
            self.mailbox.tell(source.peer, letter | {"shapes": shapes})

    def _wake(self) -> None:
        with contextlib.suppress(Error):
            self._runtime.send_message(self._inbox, b"")

    def _lose(self, membership: _Membership, source: _Source, error: Error) -> None:
        source.is_gone = True
        source.end(error)
        membership.error = membership.error or error
        if not membership.is_syncing:  # Else this trainer may have done its part.
            self._end_all(membership, PeerLost(str(error)))
        self._wake()

    def _end_all(self, membership: _Membership, error: Error) -> None:
        membership.error = membership.error or error
        for source in membership.sources.values():
            source.end(error)
            if not source.is_gone and not source.is_left:
                self.mailbox.tell(source.peer, farewell(source.id, error))
            source.is_left = True
        membership.is_decided.set()

    def leave(self, error: Error) -> None:
        """Once it returns, nothing writes the weights, and no trainer waits for this worker."""
        if membership := self._membership:
            # To the trainers, only a mismatch of the plan is an invalid argument.
            self._end_all(membership, PeerLost(str(error)))
            for source in membership.sources.values():
                source.clear()
                self._must_unmap |= source.is_accepted
            self._membership = None
        self._unmap()

    def _unmap(self) -> None:
        """A mapping keeps the trainer's memory allocated, even after its death."""
        if self._must_unmap:
            self._must_unmap = False
            with contextlib.suppress(Error):
                self._device.trim()

    def _greet(self) -> _Membership:
        sources = [_Source(self._runtime, peer, self._timeout) for peer in self._trainers]
        self._membership = membership = _Membership(sources)
        self.mailbox.check_open()
        for source in sources:

            def check(sent: Future[None], source: _Source = source) -> None:
                try:
                    sent.get()
                except Error as error:
                    self._lose(membership, source, error)

            hello = {"kind": "hello", "format": FORMAT, "link": source.id}
            try:
                self.mailbox.write(source.peer, hello).on_ready(check)
            except BaseException as cause:
                self.leave(as_error(cause))
                raise
        return membership

    def join(self, deadline: float) -> _Membership:
        """A join that has timed out goes on meanwhile."""
        while True:
            membership = self._membership or self._greet()
            if not membership.is_decided.is_set() and not membership.is_decided.wait(
                min(deadline - time.monotonic(), threading.TIMEOUT_MAX)
            ):
                raise Timeout(f"joining the trainers: {self._name_absent(membership)}")
            if not (error := membership.error):
                return membership
            self.leave(error)
            self.mailbox.check_open()
            if not isinstance(error, PeerLost | Timeout | Cancelled):
                raise error

    def _name_absent(self, membership: _Membership) -> str:
        sources = membership.sources.values()
        absent = [each.peer for each in sources if each.layout is None]
        reasons = {peer.name: peer.reason for peer in self._runtime.peers()}
        return "; ".join(
            f"{peer!r} has not answered: {reasons.get(peer) or 'has it made its WeightSync?'}"
            for peer in absent or [each.peer for each in sources if not each.is_accepted]
        )

    def _unbind(self) -> None:
        self._binding = None
        if membership := self._membership:
            membership.binding = None
            for source in membership.sources.values():
                source.buffers, source.casts = [], []

    def _bind(self, weights: Weights) -> Binding:
        self._unbind()
        binding = Binding(self._runtime, weights)
        check_unchanged(self._layout, binding.layout)
        check_disjoint(binding.layout, binding.views)
        if binding.addresses != self._addresses:
            self.version = None
        self._binding, self._addresses, self._device = binding, binding.addresses, binding.device
        return binding

    @staticmethod
    def _prepare(membership: _Membership, binding: Binding) -> None:
        sources = membership.sources.values()
        sizes = [slot_bytes(b, s.layout or {}) for s in sources for b in s.batches if b.casts]
        slots = make_slots(binding, max(sizes)) if sizes else []
        for source in sources:
            source.buffers = [
                binding.join(binding.view(name, part, box) for name, box, _, part in batch.pieces)
                for batch in source.batches
                if not batch.casts
            ]
            casting = [batch for batch in source.batches if batch.casts]
            source.casts = prepare_casts(casting, source.layout or {}, binding, slots)
        membership.binding = binding

    def _await_message(self) -> Future[Any]:
        if not self._next_message:
            self._next_message = self._runtime.receive_message(
                self._inbox, peer=any_peer, timeout=forever
            )
        return self._next_message

    def _next_offer(self, membership: _Membership, deadline: float) -> _Offer | None:
        """None if something else has happened, or at the deadline."""
        if membership.offers:
            return membership.offers.popleft()
        while (message := self._await_message()).wait_for(max(deadline - time.monotonic(), 0)):
            self._next_message = None
            try:
                data = message.get().data
            except Error:  # That of a trainer, which ends its link, or of the closed runtime.
                self.mailbox.check_runtime()
                continue
            if not data:
                if membership.error:
                    break
                continue
            id, version, again = OFFER.unpack(data)
            if source := membership.sources.get(id):
                return _Offer(source, version, again)
        return None

    def receive(self, weights: Weights, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        binding = self._binding
        if not binding or not binding.is_at(weights):
            binding = self._bind(weights)
        try:
            while True:
                membership = self.join(deadline)
                try:
                    if membership.binding is not binding:
                        self._prepare(membership, binding)
                    offer = self._next_offer(membership, deadline)
                    membership.is_syncing = offer is not None
                    if offer and not membership.error:
                        if self._take(membership, offer, binding, weights):
                            self.version, membership.is_syncing = offer.version, False
                            if membership.error:
                                self.leave(membership.error)
                            self._unmap()
                            return offer.version
                        self.leave(PeerLost("the worker had joined too late for this version"))
                except BaseException as cause:
                    self.leave(as_error(cause))
                    if isinstance(cause, Error):
                        self.mailbox.check_open()
                    raise
                if not offer and not membership.error and time.monotonic() >= deadline:
                    raise Timeout(f"no trainer has begun a sync in {timeout} s")
        finally:
            if not self._hold:
                self._unbind()

    def _take(
        self, membership: _Membership, first: _Offer, binding: Binding, weights: Weights
    ) -> bool:
        """Takes each trainer's part as it comes, so that none waits for another."""
        started: set[_Source] = set()
        early = []  # Of trainers that are a version ahead.
        offer: _Offer | None = first
        deadline = 0.0
        while True:
            if offer and offer.source in started:
                early.append(offer)
            elif offer:
                if membership.is_too_late(offer):
                    return False
                if offer.version != first.version:
                    raise InvalidArgument(
                        f"{first.source.peer!r} sends version {first.version} and "
                        f"{offer.source.peer!r} version {offer.version}; all must send each one"
                    )
                self.version = None
                offer.source.start(binding)
                started.add(offer.source)
                if len(started) == len(membership.sources):
                    break
                deadline = time.monotonic() + self._timeout
            elif time.monotonic() >= deadline:
                absent = [each.peer for each in membership.sources.values() if each not in started]
                raise Timeout(f"{absent} have not sent version {first.version}, as the others have")
            if membership.error:
                self._check_ended(membership, started, binding)
            offer = self._next_offer(membership, deadline)
        membership.offers.extend(early)
        self._await_message()
        if (name := binding.first_change(weights)) is not None:
            self._bind(weights)
            raise InvalidArgument(
                f"{name!r} has changed its layout within the same memory; receive the weights again"
            )
        for source in started:
            self._finish(source, binding)
        return True

    def _check_ended(
        self, membership: _Membership, started: Collection[_Source], binding: Binding
    ) -> None:
        """A trainer may leave once it has done its part."""
        for source in membership.sources.values():
            if source.error and source not in started:
                raise source.error
            if source.error:
                self._finish(source, binding)

    def _finish(self, source: _Source, binding: Binding) -> None:
        if source.finish(binding) & Verdict.unmap:
            self._must_unmap = True
