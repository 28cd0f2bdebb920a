"""A decoder's tickets, kept by its scheduler, and the orders that it gives its ranks."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._pages import Wanted
from ._tickets import Lease, Refused, Ticket


@dataclass(frozen=True)
class Load:
    request: str
    ticket: Ticket | str  # Or why it was refused. Only ranks can fail a load.
    wanted: list[Wanted]
    adapter: Any = None  # The request's LoRARequest.
    other_weights: str = ""  # How a rank has found the pages' weights to differ from its own.


@dataclass
class Orders:
    """For all ranks, at one step."""

    loads: list[Load] = field(default_factory=list)
    aborted: list[str] = field(default_factory=list)
    renewed: list[Lease] = field(default_factory=list)
    released: list[Lease] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.loads or self.aborted or self.renewed or self.released)


@dataclass
class _Claim:
    ticket: Ticket | str
    lease: Lease | None
    tokens: int
    adapter: Any
    computed: int = 0
    is_loading: bool = False


class Borrower:
    """Each request loads at most once. After a failure or a preemption, it is computed here."""

    def __init__(
        self, secret: bytes, page_tokens: Sequence[int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._secret, self._page_tokens, self._clock = secret, page_tokens, clock
        self._claims: dict[str, _Claim] = {}
        self._users: Counter[Lease] = Counter()  # The samples of one prompt share a ticket.
        self._next_renewal = math.inf
        self.orders = Orders()

    def add(
        self, request: str, signed: object, prompt: str, tokens: int, adapter: Any = None
    ) -> None:
        """`tokens` of the prompt with that digest are to be loaded."""
        ticket: Ticket | str
        lease = None
        try:
            ticket = Ticket.verify(signed, self._secret)
            lease = ticket.lease
            if (ticket.prompt, ticket.tokens) != (prompt, tokens):
                raise Refused("the ticket is for another prompt, adapter or cache salt")
        except Refused as refusal:
            ticket = str(refusal)
        self._claims[request] = _Claim(ticket, lease, tokens, adapter)
        if lease:
            self._users[lease] += 1
            self._renew(lease)

    def is_waiting(self, request: str) -> bool:
        return request in self._claims and not self._claims[request].is_loading

    def offer(self, request: str, computed: int) -> int:
        """How many tokens can be loaded after the `computed` that the prefix cache has."""
        if not self.is_waiting(request):
            return 0
        claim = self._claims[request]
        claim.computed = computed
        return max(0, claim.tokens - computed)

    def start(self, request: str, tokens: int, tables: Sequence[Sequence[int]]) -> None:
        """Loads that many of the tokens last offered, into the pages of these block tables."""
        claim = self._claims[request]
        if tokens == 0:
            self.end(request)
            return
        wanted = []
        for size, table in zip(self._page_tokens, tables, strict=True):
            first, end = claim.computed // size, -(-(claim.computed + tokens) // size)
            wanted.append(Wanted(first, list(table[first:end])))
        claim.is_loading = True
        self.orders.loads.append(Load(request, claim.ticket, wanted, claim.adapter))

    def abort(self, request: str) -> None:
        """The ranks still report a load that has started, once it writes no more."""
        if request in self._claims and self._claims[request].is_loading:
            self.orders.aborted.append(request)
        self.end(request)

    def end(self, request: str) -> None:
        claim = self._claims.pop(request, None)
        if claim and claim.lease:
            self._users[claim.lease] -= 1
            if not self._users[claim.lease]:
                del self._users[claim.lease]
                self.orders.released.append(claim.lease)

    def take_orders(self) -> Orders:
        """Only steps renew leases, so a decoder that is stuck or paused holds nobody's pages."""
        if self._clock() >= self._next_renewal:
            self._next_renewal = math.inf
            for lease in self._users:
                self._renew(lease)
        orders, self.orders = self.orders, Orders()
        return orders

    def _renew(self, lease: Lease) -> None:
        self.orders.renewed.append(lease)
        self._next_renewal = min(self._next_renewal, self._clock() + lease.seconds / 3)
