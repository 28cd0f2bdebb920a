"""A rank says which weights computed a prompt's pages, and refuses pages from other weights."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from ._adapters import Adapters
from ._borrower import Load, Orders
from ._loader import Outcome
from ._tickets import Fingerprint, Ticket
from ._weights import Weights

_log = logging.getLogger("vllm.peerlane")


class Report(NamedTuple):
    """Of one rank, about one request."""

    fingerprint: Fingerprint
    since: int  # Pages from earlier steps have another.


class Inspector:
    def __init__(self, weights: Weights, adapters: Adapters | None, rank: int, ranks: int) -> None:
        self.weights, self._adapters = weights, adapters
        self._rank, self._ranks = rank, ranks
        self._step = 0
        self._loads: dict[str, Load] = {}  # Those under way.

    def begin(self, step: int, *, computes: bool) -> None:
        """`computes` says that this step writes pages that may be lent."""
        self._step = step
        if computes:
            self.weights.refresh(step)
        if self._adapters:
            self._adapters.next_step = step + 1

    def look(self) -> None:
        """Between steps: reads the parameters, so that no later load or write hides this one."""
        self.weights.suspect()
        self.weights.refresh(self._step + 1)

    def reports(self, prefills: Mapping[str, Any]) -> dict[str, Report]:
        """Takes requests of this step, each with its adapter."""
        weights, reports = self.weights, {}
        for request, adapter in prefills.items():
            its, since = self._adapters.in_use(adapter) if adapter and self._adapters else ("", 0)
            fingerprint = Fingerprint(weights.fingerprint, its, weights.order)
            reports[request] = Report(fingerprint, max(weights.since, since))
        return reports

    def screened(self, orders: Orders) -> Orders:
        """With each load from other weights marked, for the loader to refuse."""
        if not orders.loads:
            return orders
        self._loads.update({load.request: load for load in orders.loads})
        loads = [dataclasses.replace(it, other_weights=self._refusal(it)) for it in orders.loads]
        return dataclasses.replace(orders, loads=loads)

    def confirmed(self, outcome: Outcome) -> Outcome:
        """The weights here may have changed while the pages were on their way."""
        load = self._loads.pop(outcome.request)
        if not outcome.failure and (refusal := self._refusal(load)):
            _log.warning("The KV cache of request %s was not loaded: %s", load.request, refusal)
            outcome = Outcome(load.request, refusal)
        if self._adapters and load.adapter:
            waiting = {it.adapter.lora_int_id for it in self._loads.values() if it.adapter}
            self._adapters.keep_previews(waiting)
        return outcome

    def _refusal(self, load: Load) -> str:
        if not isinstance(load.ticket, Ticket):
            return ""
        ranks = load.ticket.fingerprints
        if not ranks:
            return "the prefiller computed some of its pages before its weights or adapter changed"
        self.weights.refresh(self._step)
        weights, adapter = self.weights.fingerprint, ""
        if load.adapter and self._adapters:
            adapter = self._adapters.upcoming(load.adapter)
        # Where the prefiller's ranks differ among themselves, only their likes can equal them.
        for theirs in [ranks[self._rank]] if len(ranks) == self._ranks else ranks:
            if theirs.weights != weights:
                return f"the weights are {theirs.weights} at the prefiller and {weights} here"
            if theirs.order and self.weights.order not in ("", theirs.order):
                return "the prefiller got the same updates of its weights in another order"
            if theirs.adapter != adapter:
                return (
                    f"LoRA adapter '{load.adapter.lora_name}' is {theirs.adapter} at the prefiller "
                    f"and {adapter} here"
                )
        return ""
