"""A prefiller's leases, kept by its scheduler.

The lease table is exposed. A lease's slot is cleared before its pages are freed, and a decoder
reads the slot after the pages have landed. If it finds the lease there, nothing had overwritten
them. So clocks decide only when a lease ends, never whether a load is right.
"""

import json
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from .. import Error, ShuttingDown, any_peer, forever
from ._options import Network
from ._pages import Shard, encode
from ._tickets import Lease

# The names of the exposures.
LEASES, SHARDS = "leases", "shards"
SLOT_BYTES = 8
# The id of decoders' messages. Each is a list of the lease ids to renew, and one of those to end.
NOTICES = 1

# Renewals end after this many terms. Else two engines that are full of pages lent to each other
# would wait for room for ever.
MAX_TERMS = 10

_log = logging.getLogger("vllm.peerlane")


@dataclass
class _Loan:
    request: str
    slot: int
    expiry: float
    last_expiry: float


class Lender:
    def __init__(
        self,
        network: Network,
        shards: Sequence[Shard],
        slots: int,
        seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._seconds, self._clock = seconds, clock
        self._table = np.zeros(slots, np.uint64)
        self._free_slots = list(range(slots))
        self._loans: dict[int, _Loan] = {}
        self._notices: deque[list[list[int]]] = deque()
        self._name, self._runtime = network.open(["host"], listens=True)
        self._runtime.expose(LEASES, self._table)
        self._runtime.expose(SHARDS, encode(shards))
        self.address = self._runtime.address()
        self._listener = threading.Thread(target=self._listen, name="peerlane-leases", daemon=True)
        self._listener.start()

    def lend(self, request: str) -> Lease | None:
        """The request's pages must stay as they are until `take_ended` names it."""
        if not self._free_slots:
            return None
        slot, id, now = self._free_slots.pop(), secrets.randbits(63) + 1, self._clock()
        self._table[slot] = id
        self._loans[id] = _Loan(request, slot, now + self._seconds, now + self._seconds * MAX_TERMS)
        return Lease(self._name, self.address, slot, id, self._seconds)

    def take_ended(self) -> tuple[list[str], int]:
        """The requests whose pages may now be freed, and how many of their leases expired."""
        now, ended = self._clock(), []
        while self._notices:
            renewed, released = self._notices.popleft()
            for id in renewed:
                if loan := self._loans.get(id):
                    loan.expiry = min(now + self._seconds, loan.last_expiry)
            ended += [self._end(id) for id in released if id in self._loans]
        expired = [self._end(id) for id, loan in list(self._loans.items()) if loan.expiry <= now]
        for request in expired:
            _log.warning("The lease of request %s expired before a decoder ended it", request)
        return ended + expired, len(expired)

    def close(self) -> None:
        self._table[:] = 0
        self._runtime.close()
        self._listener.join()

    def _end(self, id: int) -> str:
        loan = self._loans.pop(id)
        self._table[loan.slot] = 0
        self._free_slots.append(loan.slot)
        return loan.request

    def _listen(self) -> None:
        while True:
            try:
                message = self._runtime.receive_message(NOTICES, peer=any_peer, timeout=forever)
                self._notices.append(json.loads(bytes(message.get().data)))
            except ShuttingDown:
                return
            except Error as error:  # Its leases expire instead.
                _log.debug("A decoder's notice was lost: %s", error)
