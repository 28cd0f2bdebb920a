"""Carries the letters by which workers join and leave, with no help from the application."""

import contextlib
import json
import logging
import struct
import threading
import time
import zlib
from collections.abc import Callable
from typing import Any

from ... import _native, any_peer
from ..._errors import Error, ShuttingDown
from ..._records import PeerInfo, forever

log = logging.getLogger("peerlane")

Letter = dict[str, Any]
"""It has a "kind". The mailbox itself writes two: "lost" of a peer, and last of all, "closed"."""

# A receive that waits for 30 s is logged, so one that may wait for good is renewed before that.
RENEWAL_SECONDS = 20.0

_HEADER = struct.Struct("<II")  # Which part of a letter this is, and of how many.
_PART_BYTES = (1 << 20) - _HEADER.size


class Mailbox:
    """Once started, its thread calls `read(letter, peer, incarnation)` for one after another."""

    def __init__(
        self, runtime: _native.Runtime, id: int, read: Callable[[Letter, str, int], None]
    ) -> None:
        self.id, self._runtime, self._read = id, runtime, read
        self.is_closing = False
        self._writing = threading.RLock()
        self._parts: dict[str, list[bytes]] = {}
        self._thread = threading.Thread(target=self._run, name="peerlane-weights", daemon=True)

    def start(self) -> None:
        self._subscription = self._runtime.on_peer(self._note_peer)
        self._thread.start()

    def write(
        self, peer: str, id: int, letter: Letter, awaits_lost_peer: bool = False
    ) -> "_native.Future[None]":
        """Does not block. The future is that of its last part."""
        data = zlib.compress(json.dumps(letter).encode(), 1)
        starts = range(0, len(data), _PART_BYTES)
        timeout: Any = forever if awaits_lost_peer else _native._UnlessLost(forever)
        with self._writing:
            for index, start in enumerate(starts):
                part = _HEADER.pack(index, len(starts)) + data[start : start + _PART_BYTES]
                sent = self._runtime.send_message(id, part, peer=peer, timeout=timeout)
        return sent

    def tell(self, peer: str, id: int, letter: Letter) -> None:
        """For a letter that may be lost along with its peer, or with this runtime."""
        with contextlib.suppress(Error):
            self.write(peer, id, letter)

    def close(self) -> None:
        """Does not block."""
        if not self.is_closing:
            self.is_closing = True
            self.tell("", self.id, {"kind": "closed"})

    def check_open(self) -> None:
        if self.is_closing:
            raise ShuttingDown("the WeightSync, or its runtime, has been closed; make a new one")

    def check_runtime(self) -> None:
        """As `check_open`, for a caller that may learn of the runtime's end before the thread."""
        if self._is_runtime_closed():
            self.is_closing = True
        self.check_open()

    def join(self) -> None:
        self._thread.join()

    def _note_peer(self, peer: PeerInfo) -> None:
        if peer.state == "lost":
            news = {"peer": peer.name, "incarnation": peer.incarnation, "reason": peer.reason}
            self.tell("", self.id, {"kind": "lost"} | news)

    def _is_runtime_closed(self) -> bool:
        """A `ShuttingDown` may be a peer's, but not that of a receive from nobody else."""
        try:
            self._runtime.receive_message(self.id ^ 1, timeout=0).get()
        except Error as error:
            return isinstance(error, ShuttingDown)
        return False

    def _run(self) -> None:
        while True:
            try:
                message = self._runtime.receive_message(
                    self.id, peer=any_peer, timeout=RENEWAL_SECONDS
                ).get()
            except Error:  # A renewal, or the error of a sender, which learns of it too.
                if self._is_runtime_closed():
                    break
                time.sleep(0.01)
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
        self._read({"kind": "closed"}, "", 0)
        del self._read  # A cycle would keep the tensors until the garbage collector runs.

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
