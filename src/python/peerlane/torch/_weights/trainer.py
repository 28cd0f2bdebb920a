"""A trainer's side of WeightSync."""

import contextlib
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from ..._errors import Error, InvalidArgument, PeerLost, Timeout
from ..._native import Buffer, Future, Runtime, Transfer
from .binding import Binding
from .link import FORMAT, LOOK_SECONDS, OFFER, Link, Verdict, as_error, error_in, farewell
from .mailbox import Letter, Mailbox, log, queue_id
from .plan import Batch, batches_from, check_batches, check_unchanged
from .shards import Weights


class Delivery(NamedTuple):
    """What became of one trainer's part of a version."""

    updated: list[str]
    """The workers that have it."""
    missed: dict[str, Error]
    """The workers that have failed, left or been refused since the last send, each with why."""


class _Member(Link):
    """A worker."""

    def __init__(self, runtime: Runtime, peer: str, id: int, inbox: int, timeout: float) -> None:
        super().__init__(runtime, peer, id, timeout)
        self.inbox = inbox
        self.batches: list[Batch] = []  # Empty until it is accepted.
        self.version: int | None = None  # The last that it got.
        self.verdict = 0
        self._buffers: list[Buffer] = []
        self._messages: list[Future[None]] = []
        self._owes_verdict = False

    def post_sends(self, binding: Binding) -> None:
        if self.binding is not binding:
            self._buffers = [
                binding.join(binding.view(name, part, box) for name, box, part, _ in batch.pieces)
                for batch in self.batches
            ]
            self.binding = binding
        for buffer in self._buffers:
            self.post(binding.device.send, buffer)

    def unbind(self) -> None:
        if self.binding:
            self.verdict |= Verdict.unmap
        self.binding, self._buffers = None, []

    def _say(self, id: int, data: bytes) -> None:
        sent = self.runtime.send_message(id, data, peer=self.peer, timeout=self.timeout)
        self._messages.append(sent)

    def offer(self, version: int, again: bool) -> None:
        self._owes_verdict = True
        self._say(self.inbox, OFFER.pack(self.id, version, again))

    def give_verdict(self, bits: int) -> None:
        if self._owes_verdict:
            self._say(self.id, bytes([self.verdict | bits]))
            self._owes_verdict, self.verdict = False, 0

    def wait(self, transfer: Transfer) -> None:
        while not transfer.wait_for(LOOK_SECONDS):
            self._end_if_silent()
        super().wait(transfer)

    def wait_all(self) -> None:
        super().wait_all()
        for message in self._messages:
            while not message.wait_for(LOOK_SECONDS):
                self._end_if_silent()
                if self.error:
                    raise self.error
            message.get()
        self._messages = []

    def _end_if_silent(self) -> None:
        if any(each.name == self.peer and each.state == "silent" for each in self.runtime.peers()):
            self.end(Timeout(f"{self.peer!r} has been silent for peer_timeout"))

    def clear(self) -> None:
        with contextlib.suppress(Error):
            self.give_verdict(Verdict.void)
        super().clear()


class Trainer:
    def __init__(
        self, runtime: Runtime, weights: Weights, name: str, timeout: float, hold: bool
    ) -> None:
        self._runtime, self._timeout, self._hold = runtime, timeout, hold
        binding = Binding(runtime, weights)
        self._layout, self._binding = binding.layout, binding if hold else None
        self._changed = threading.Condition()  # It guards the next three.
        self.version: int | None = None
        self._members: dict[str, _Member] = {}
        self._missed: dict[str, Error] = {}
        self._inbox = queue_id("offers", name)
        self.mailbox = Mailbox(runtime, "trainer", name, self._read)
        self.mailbox.start()

    def _read(self, letter: Letter, peer: str, incarnation: int) -> None:
        kind = letter["kind"]
        if kind == "closed":
            for each in list(self._members.values()):
                self._drop(each, PeerLost("the trainer has closed its WeightSync"))
            self._binding = None
            with self._changed:
                self._changed.notify_all()
        elif kind == "hello":
            self._greet(letter, peer, incarnation)
        elif not (member := self._members.get(letter.get("peer", peer))):
            return
        elif kind == "lost":
            if letter["incarnation"] >= member.incarnation:
                self._drop(member, error_in(letter, member.peer), tells=False)
        elif letter["link"] != member.id:
            return
        elif kind == "end":
            self._drop(member, error_in(letter, peer), tells=False)
        else:
            self._accept(member, letter)

    def _is_there(self, member: _Member) -> bool:
        """A letter outlives its writer, and news of a loss takes a moment."""
        return not member.peer or any(
            (each.name, each.incarnation) == (member.peer, member.incarnation)
            and each.state != "lost"
            for each in self._runtime.peers()
        )

    def _greet(self, hello: Letter, peer: str, incarnation: int) -> None:
        member = _Member(self._runtime, peer, hello["link"], self._inbox, self._timeout)
        member.incarnation = incarnation
        if not self._is_there(member):
            return
        if earlier := self._members.get(peer):
            self._drop(earlier, PeerLost(f"{peer!r} has joined anew"))
        with self._changed:
            self._members[peer] = member
            self._missed.pop(peer, None)
        if hello["format"] != FORMAT:
            text = f"{peer!r} has another release of WeightSync; run one release on both sides"
            return self._drop(member, InvalidArgument(text))
        self.mailbox.tell(peer, {"kind": "layout", "link": member.id, "layout": self._layout})

    def _accept(self, member: _Member, letter: Letter) -> None:
        batches = batches_from(letter["batches"])
        try:
            check_batches(batches, letter["shapes"], self._layout)
        except InvalidArgument as error:
            return self._drop(member, error)
        with self._changed:
            member.batches = batches
            answer = {"kind": "accept", "link": member.id, "passed": self.version}
            self.mailbox.tell(member.peer, answer)
            self._changed.notify_all()

    def _drop(self, member: _Member, error: Error, tells: bool = True) -> None:
        with self._changed:
            is_current = self._members.get(member.peer) is member
            if is_current:
                del self._members[member.peer]
                self._missed[member.peer] = member.error or error
                self._changed.notify_all()
        member.end(error)
        if is_current and tells:
            self.mailbox.tell(member.peer, farewell(member.id, error))

    def wait_for(self, workers: int | Collection[str], timeout: float) -> list[str]:
        deadline = time.monotonic() + timeout
        names, count = (None, workers) if isinstance(workers, int) else (workers, len({*workers}))
        with self._changed:
            while True:
                self.mailbox.check_open()
                for peer, error in self._missed.items():
                    if isinstance(error, InvalidArgument) and (names is None or peer in names):
                        raise self._missed.pop(peer)
                joined = [p for p, m in self._members.items() if m.batches and self._is_there(m)]
                if sum(names is None or peer in names for peer in joined) >= count:
                    return sorted(joined)
                if (left := deadline - time.monotonic()) <= 0:
                    raise Timeout(
                        f"waiting for the workers {workers}: after {timeout} s, those that have "
                        f"joined are {sorted(joined)}; a worker joins when it makes its "
                        "WeightSync, and after a failure when it calls receive()"
                    )
                self._changed.wait(min(left, threading.TIMEOUT_MAX))

    def _unbind(self) -> None:
        self._binding = None
        for member in list(self._members.values()):
            member.unbind()

    def _bind(self, weights: Weights) -> Binding:
        self._unbind()
        binding = Binding(self._runtime, weights)
        check_unchanged(self._layout, binding.layout)
        self._binding = binding
        return binding

    def send(self, version: int, weights: Weights, again: bool) -> Delivery:
        if self.version is not None and version < self.version + (not again):
            raise InvalidArgument(
                f"version {version} does not follow version {self.version}; count up, or pass "
                "again=True to give the last one to workers that lack it"
            )
        binding = self._binding
        if not binding or not binding.is_at(weights):
            binding = self._bind(weights)
        with self._changed:
            self.version = version
            members = [member for member in self._members.values() if member.batches]
        due = [member for member in members if member.version != version]
        try:
            self._deliver(due, version, again, binding, weights)
        except BaseException as cause:
            for member in due:
                if member.version != version:
                    self._drop(member, PeerLost(f"the trainer has given up: {as_error(cause)}"))
            raise
        finally:
            for member in due:
                if member.version != version:
                    member.clear()
            if not self._hold:
                self._unbind()
                for member in members:
                    member.verdict = 0
        return self._report(version, members)

    def _deliver(
        self, due: list[_Member], version: int, again: bool, binding: Binding, weights: Weights
    ) -> None:
        def is_stale() -> bool:
            return binding.first_change(weights) is not None or binding.is_reallocated()

        # A first mapping must not be of memory that has gone, and is slow anyway.
        if self._hold and any(member.binding is not binding for member in due) and is_stale():
            binding = self._bind(weights)
        for member in due:
            try:
                member.post_sends(binding)
                member.offer(version, again)
            except Error as error:
                self._drop(member, error)
        bits = 0 if self._hold else Verdict.unmap
        if self._hold and is_stale():
            binding, bits = self._bind(weights), Verdict.stale
        vouched = []
        for member in due:
            try:
                if member.error:
                    continue
                if bits == Verdict.stale:
                    member.post_sends(binding)
                member.give_verdict(bits)
                vouched.append(member)
            except Error as error:
                self._drop(member, error)
        for member in vouched:
            try:
                member.wait_all()
                member.version = version
            except Error as error:
                self._drop(member, error)

    def _report(self, version: int, members: list[_Member]) -> Delivery:
        updated = [member.peer for member in members if member.version == version]
        if len(updated) == len(members) and not self._missed:
            return Delivery(updated, {})
        self.mailbox.check_runtime()
        with self._changed:
            missed = {peer: why for peer, why in self._missed.items() if peer not in updated}
            self._missed = {peer: why for peer, why in self._missed.items() if peer in updated}
        missed |= {m.peer: m.error for m in members if m.error and m.version != version}
        for peer, why in missed.items():
            log.warning("WeightSync: version %s goes on without %r: %s", version, peer, why)
        return Delivery(updated, missed)
