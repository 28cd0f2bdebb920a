"""A prefiller's requests, from their arrival to their tickets. Its scheduler keeps them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ._inspector import Report
from ._lender import Lender
from ._origins import Origins, Tables
from ._pages import NO_PAGE
from ._tickets import Fingerprint, Lease, Ticket
from ._windows import WindowEdges


def lent_tokens(request: Any) -> int:
    """The decoder computes the last token itself, to sample from it."""
    return int(request.num_prompt_tokens) - 1


@dataclass
class _Prefill:
    request: Any
    prompt: str
    reports: dict[int, Report] = field(default_factory=dict)  # Each rank's latest.


@dataclass
class _Draft:
    """A ticket that lacks only its fingerprints."""

    prefill: _Prefill
    lease: Lease
    pages: list[list[int]]
    origin: int
    envelope: dict[str, str] = field(default_factory=dict)


class Prefills:
    """Only the requests that were added lend their pages, but any may fill the prefix cache."""

    def __init__(
        self,
        lender: Lender,
        cache_manager: Any,
        page_tokens: Sequence[int],
        ranks: int,
        secret: bytes,
    ) -> None:
        self._lender, self._manager = lender, cache_manager
        self._ranks, self._secret = ranks, secret
        self._edges = WindowEdges(cache_manager)
        self._origins = Origins(cache_manager.block_pool.num_gpu_blocks, page_tokens)
        self._prefills: dict[str, _Prefill] = {}
        self._drafts: list[_Draft] = []
        self._cached_tokens: dict[str, int] = {}
        self._admitted: dict[str, tuple[Tables, int]] = {}  # In the step that is being scheduled.

    def add(self, request: Any, prompt: str) -> None:
        self._prefills[request.request_id] = _Prefill(request, prompt)

    def note_cached(self, request: str, tokens: int) -> None:
        """The prefix cache has that many tokens of a request that waits."""
        self._cached_tokens[request] = tokens

    def admit(self, request: str, tables: Tables) -> None:
        """vLLM admits a request again after its load, without a look at the prefix cache."""
        if request in self._cached_tokens:
            self._admitted[request] = tables, self._cached_tokens.pop(request)
        else:
            self._origins.extend(request, tables)

    def schedule(self, output: Any, step: int) -> dict[str, Any]:
        """The prefills that may finish with this step, each with its adapter."""
        # In vLLM's order, since a request may hit pages that another got earlier in this step.
        running = output.scheduled_cached_reqs
        for id, tables in zip(running.req_ids, running.new_block_ids, strict=True):
            if tables and id not in running.resumed_req_ids:
                self._origins.extend(id, tables)
        for id, (tables, cached_tokens) in self._admitted.items():
            self._origins.admit(id, tables, cached_tokens, step)
        self._admitted.clear()

        ending = {}
        for id, tokens in output.num_scheduled_tokens.items():
            if prefill := self._prefills.get(id):
                request = prefill.request
                computed = request.num_computed_tokens  # Before this step.
                if request.num_prompt_tokens <= computed + tokens:
                    ending[id] = request.lora_request
                    if computed < request.num_prompt_tokens:
                        self._edges.keep(id, request.num_prompt_tokens)
        return ending

    def finish(self, request: str, tables: Tables, is_whole: bool) -> dict[str, str] | None:
        """If the pages are lent, the envelope in which `write_tickets` will put their ticket.

        vLLM asks for that before it hands over the ranks' reports of the same step, and sends it
        to the client only after.
        """
        self._cached_tokens.pop(request, None)
        origin, prefill = self._origins.end(request), self._prefills.pop(request, None)
        lease = self._lender.lend(request) if prefill and is_whole else None
        if prefill is None or lease is None:
            self._edges.free(request)
            return None
        self._drafts.append(_Draft(prefill, lease, self._edges.completed(request, tables), origin))
        return self._drafts[-1].envelope

    def write_tickets(self, reports: Mapping[int, Mapping[str, Report]]) -> None:
        """Takes each rank's reports of a step."""
        drafts, self._drafts = self._drafts, []
        finished = {it.prefill.request.request_id: it.prefill for it in drafts}
        for rank, each in reports.items():
            for id, report in each.items():
                if prefill := finished.get(id) or self._prefills.get(id):
                    prefill.reports[rank] = report
        for draft in drafts:
            fingerprints = self._fingerprints(draft)
            if not fingerprints:  # Else the next prompt with this prefix would be refused too.
                pages = {page for table in draft.pages for page in table} - {NO_PAGE}
                self._manager.evict_blocks(pages)
            tokens = lent_tokens(draft.prefill.request)
            ticket = Ticket(draft.lease, draft.prefill.prompt, tokens, draft.pages, fingerprints)
            draft.envelope["ticket"] = ticket.sign(self._secret)

    def free(self, request: str) -> None:
        """Its lease has ended."""
        self._edges.free(request)

    def _fingerprints(self, draft: _Draft) -> list[Fingerprint]:
        reports = draft.prefill.reports
        if len(reports) < self._ranks or any(draft.origin < it.since for it in reports.values()):
            return []
        each = [reports[rank].fingerprint for rank in range(self._ranks)]
        return each[:1] if len(set(each)) == 1 else each
