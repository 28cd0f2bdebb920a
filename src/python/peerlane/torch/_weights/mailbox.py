"""Carries the letters by which workers join and leave, with no help from the application."""

import contextlib
import hashlib
import json
import logging
import struct
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any, Literal

from ... import _native, any_peer
from ..._errors import Error, InvalidArgument, ShuttingDown
from ..._records import PeerInfo, forever

log = logging.getLogger("peerlane")

Letter = dict[str, Any]
"""It has a "kind". The mailbox itself writes two: "lost" of a peer, and last of all, "closed"."""

_HEADER = struct.Struct("<II")  # Which part of a letter this is, and of how many.
_PART_BYTES = (1 << 20) - _HEADER.size

# By runtime and id. Two on one queue would take each other's letters.
_started: dict[tuple[int, int], "Mailbox"] = {}


def id_from(seed: bytes) -> int:
    """Far from the small ids that programs choose, and from the last ones, which ranks use."""
    return 1 << 62 | int.from_bytes(hashlib.sha256(seed).digest()[:8], "little") >> 2


def queue_id(queue: str, name: str) -> int:
    """The same for each WeightSync of that name, so each drains what came for the one before."""
    return id_from(f"peerlane.torch.WeightSync {queue} {name}".encode())


class Mailbox:
    """Once started, its thread calls `read(letter, peer, incarnation)` for one after another."""

    def __init__(
        self,
        runtime: _native.Runtime,
        side: Literal["trainer", "worker"],
        name: str,
        read: Callable[[Letter, str, int], None],
    ) -> None:
        self._runtime, self._read = runtime, read
        self._title = f"a {side} of the WeightSync {name!r}"
        self._id = queue_id(side, name)
        self._partners_id = queue_id("worker" if side == "trainer" else "trainer", name)
        self._key = id(runtime), self._id
        self.is_closing = False
        self._writing = threading.RLock()
        self._parts: dict[str, list[bytes]] = {}
        self._thread = threading.Thread(target=self._run, name="peerlane-weights", daemon=True)

    def start(self) -> None:
        while (other := _started.setdefault(self._key, self)) is not self:
            if not other.is_closing:
                raise InvalidArgument(
                    f"this runtime is {self._title} already; close that, or give this one "
                    "another name"
                )
            other.join()
        try:
            self._subscription = self._runtime.on_peer(self._note_peer)
            self._thread.start()
        except BaseException:
            del _started[self._key]
            raise

    def write(self, peer: str, letter: Letter) -> "_native.Future[None]":
        """Does not block. The future is that of its last part, and outwaits a lost peer."""
        return self._send(peer, self._partners_id, letter, forever)

    def tell(self, peer: str, letter: Letter) -> None:
        """For a letter that may be lost along with its peer, or with this runtime."""
        with contextlib.suppress(Error):
            self._send(peer, self._partners_id, letter, _native._UnlessLost(forever))

    def _tell_self(self, letter: Letter) -> None:
        with contextlib.suppress(Error):
            self._send("", self._id, letter, forever)

    def _send(self, peer: str, id: int, letter: Letter, timeout: Any) -> "_native.Future[None]":
        data = zlib.compress(json.dumps(letter).encode(), 1)
        starts = range(0, len(data), _PART_BYTES)
        with self._writing:
            for index, start in enumerate(starts):
                part = _HEADER.pack(index, len(starts)) + data[start : start + _PART_BYTES]
                sent = self._runtime.send_message(id, part, peer=peer, timeout=timeout)
        return sent

    def close(self) -> None:
        """Does not block."""
        if not self.is_closing:
            self.is_closing = True
            self._tell_self({"kind": "closed"})

    def check_open(self) -> None:
        if self.is_closing:
            raise ShuttingDown("the WeightSync, or its runtime, has been closed; make a new one")

    def check_runtime(self) -> None:
        """As `check_open`, for a caller that may learn of the runtime's end before the thread."""
        try:
            self._runtime.receive_message(self._id ^ 1, timeout=0).get()
        except Error as error:
            if isinstance(error, ShuttingDown):
                self.is_closing = True
        self.check_open()

    def join(self) -> None:
        self._thread.join()

    def _note_peer(self, peer: PeerInfo) -> None:
        if peer.state == "lost":
            news = {"peer": peer.name, "incarnation": peer.incarnation, "reason": peer.reason}
            self._tell_self({"kind": "lost"} | news)

    def _run(self) -> None:
        while True:
            try:
                message = self._runtime.receive_message(
                    self._id, peer=any_peer, timeout=forever
                ).get()
            except ShuttingDown:
                break
            except Error:  # That of a sender, which learns of it too.
                time.sleep(0.01)  # One that lasts must not take a whole core.
                continue
            try:
                letter = self._assemble(message.peer, bytes(message.data))
                if letter and letter["kind"] == "closed":
                    break
                if letter:
                    self._read(letter, message.peer, message.incarnation)
            except Exception:
                log.exception("WeightSync cannot read a message of %r", message.peer)
        self.is_closing = True
        with contextlib.suppress(Error):
            self._subscription.cancel()
        try:
            self._read({"kind": "closed"}, "", 0)
        finally:
            del self._read  # A cycle would keep the tensors until the garbage collector runs.
            del _started[self._key]

    def _assemble(self, peer: str, part: bytes) -> Letter | None:
        index, count = _HEADER.unpack_from(part)
        parts = self._parts.pop(peer, [])[:index]
        if len(parts) < index:  # The others were lost with a connection.
            return None
        parts.append(part[_HEADER.size :])
        if len(parts) < count:
            self._parts[peer] = parts
            return None
        letter: Letter = json.loads(zlib.decompress(b"".join(parts)))
        return letter
