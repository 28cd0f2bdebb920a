"""What a trainer and a worker share, from the worker's greeting to their first failure.

Joining takes four letters: the worker's "hello", the trainer's "layout", the worker's "plan", and
the trainer's "accept". Either may write "end". A link is never mended: the worker makes a new one,
with a new id, so no turn of a transfer can slip.

In a sync, the trainer posts its sends and then an `OFFER`. So the worker is the late side: it makes
the copies, and no trainer maps the memory of a worker that may die. While they run, the trainer
checks its tensors, and sends its `Verdict`. It changes no weight until its sends have settled, and
no later change reaches a receive that succeeds.
"""

import contextlib
import enum
import struct
from collections.abc import Callable

from ..._errors import Cancelled, Error, PeerLost, from_native
from ..._native import Buffer, Runtime, Transfer, _UnlessLost
from .binding import Binding
from .mailbox import Letter

FORMAT = 1
LOOK_SECONDS = 0.1  # How often a wait that cannot be cancelled looks whether it should end.
OFFER = struct.Struct("<Qq?")  # The link's id, the version, and whether that is sent again.


class Verdict(enum.IntEnum):
    """Bits of the one byte that follows an offer, as a message with the link's id."""

    void = 1  # The trainer has given up.
    stale = 2  # The sends were of the wrong bytes, and a second round is posted.
    unmap = 4  # Memory that the worker has mapped is of no more use.


def farewell(id: int, error: Error) -> Letter:
    return {"kind": "end", "link": id, "code": error.code.value, "text": str(error)}


def error_in(letter: Letter, peer: str) -> Error:
    """Of an "end" or a "lost"."""
    if letter["kind"] == "lost":
        return PeerLost(letter["reason"] or f"the peer {peer!r} was lost")
    return from_native(letter["code"], f"{peer!r} has ended the sync: {letter['text']}")


def as_error(cause: BaseException) -> Error:
    return cause if isinstance(cause, Error) else Cancelled(f"it was interrupted by {cause!r}")


class Link:
    """Any thread may `end` it. All else is for the thread that syncs."""

    def __init__(self, runtime: Runtime, peer: str, id: int, timeout: float) -> None:
        self.runtime, self.peer, self.id = runtime, peer, id
        self.timeout = _UnlessLost(timeout)
        self.incarnation = 0
        self.error: Error | None = None
        self.binding: Binding | None = None  # That of its buffers.
        self._transfers: list[Transfer] = []

    def post(self, half: Callable[..., Transfer], buffer: Buffer) -> Transfer:
        transfer = half(self.id, buffer, peer=self.peer, timeout=self.timeout)
        self._transfers.append(transfer)
        if self.error:
            transfer.cancel()
        return transfer

    def end(self, error: Error) -> None:
        """Transfers whose bytes have arrived still succeed."""
        self.error = self.error or error
        for transfer in self._transfers.copy():
            with contextlib.suppress(Error):
                transfer.cancel()

    def wait(self, transfer: Transfer) -> None:
        try:
            transfer.get()
        except Cancelled as error:
            raise self.error or error from None

    def wait_all(self) -> None:
        for transfer in self._transfers:
            self.wait(transfer)
        self._transfers = []

    def clear(self) -> None:
        """After `end`. Once it returns, no transfer reads or writes the weights."""
        for transfer in self._transfers:
            with contextlib.suppress(Error):  # Nor may the application's `sync()` raise it.
                transfer.get()
        self._transfers = []
        with contextlib.suppress(Error):
            self.runtime.forget(self.id, self.peer)
