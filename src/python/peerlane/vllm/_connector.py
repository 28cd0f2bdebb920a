"""vLLM's connector interface. vLLM makes one connector for its scheduler, and one for each rank."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.utils.network_utils import get_ip
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from .. import InvalidArgument
from . import _engine, _model
from ._borrower import Borrower, Orders
from ._cache import Cache, layers_of
from ._inspector import Inspector, Report
from ._lender import Lender
from ._loader import Loader
from ._metrics import Metrics, Stats
from ._options import Network, Options
from ._pages import Shard
from ._prefills import Prefills, lent_tokens

_KEY = "peerlane"  # Of what `kv_transfer_params` has for a decoder: {"ticket": ...}.

_log = logging.getLogger("vllm.peerlane")


@dataclass
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    number: int
    orders: Orders
    suspects_weights: bool
    computes_for_others: bool = False
    # The scheduler frees a request's pages once all ranks have named it.
    ended_leases: list[str] = field(default_factory=list)
    # The requests that may finish with this step and lend their pages, each with its adapter.
    prefills: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Reports(KVConnectorWorkerMetadata):  # type: ignore[misc]
    by_rank: dict[int, dict[str, Report]]

    def aggregate(self, other: "_Reports") -> "_Reports":
        return _Reports(self.by_rank | other.by_rank)


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    shard: Shard


def _asks(request: Any, flag: str) -> bool:
    parameters = request.kv_transfer_params
    return isinstance(parameters, dict) and bool(parameters.get(flag))


class PeerlaneConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Prefill/decode disaggregation: decoders read the pages that prefillers lend them."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer, parallel = vllm_config.kv_transfer_config, vllm_config.parallel_config
        self._options = Options.parse(transfer.kv_connector_extra_config)
        _model.check_support(vllm_config, kv_cache_config)
        self._lends, self._borrows = transfer.is_kv_producer, transfer.is_kv_consumer
        self._counts: dict[str, float] = defaultdict(int)

        self._lender: Lender | None = None
        self._borrower: Borrower | None = None
        self._prefills: Prefills | None = None
        self._steps = 0
        self._suspects_weights = False

        self._cache: Cache | None = None
        self._loader: Loader | None = None
        self._ended_leases: set[str] = set()
        self._must_finish_writes = False
        self._reports: dict[str, Report] = {}

        process = parallel.data_parallel_index * (parallel.world_size + 1)
        if role == KVConnectorRole.SCHEDULER:
            self._network = Network.of(self._options, get_ip, process)
            if self._borrows:
                # The scheduler reads this next. Its default cannot be told from a user's choice.
                transfer.kv_load_failure_policy = self._options.on_failure
                self._borrower = Borrower(self._network.secret, _model.page_tokens(kv_cache_config))
        else:
            tp = get_tp_group()
            self._rank = get_pp_group().rank_in_group * tp.world_size + tp.rank_in_group
            self._network = Network.of(self._options, get_ip, process + 1 + self._rank)
            # Later the groups also list layers that only borrow another's cache.
            self._specs = _model.layer_specs(vllm_config, kv_cache_config)
            ranks = get_pp_group().world_size * tp.world_size
            self._inspector = Inspector(*_engine.watch_rank(vllm_config), self._rank, ranks)
            _engine.watch_updates(self._inspector.look)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """With heads outermost in a page, any share of them is one piece."""
        model = vllm_config.model_config
        return None if model is None or model.use_mla else "LBHNC"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """Keeps the cache one plain allocation, in the releases that could grow it later."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, float] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        if not self._counts:
            return None
        stats = Stats(dict(self._counts))
        self._counts.clear()
        return stats

    def shutdown(self) -> None:
        for part in (self._lender, self._loader, self._cache and self._cache.runtime):
            if part:
                part.close()
        self._lender = self._prefills = self._loader = self._cache = None

    # The scheduler's side.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        _engine.watch_scheduler(kv_cache_manager, self._suspect_weights)

    def _suspect_weights(self) -> None:
        self._suspects_weights = True

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], _Handshake]
    ) -> None:
        if not self._lends:
            return
        shards = [metadata[rank].shard for rank in sorted(metadata)]
        # Each request has a page of its own, so there are no more leases than pages.
        slots = self._kv_cache_config.num_blocks
        self._lender = Lender(self._network, shards, slots, self._options.lease)
        self._prefills = Prefills(
            self._lender,
            self._kv_cache_manager,
            _model.page_tokens(self._kv_cache_config),
            len(shards),
            self._network.secret,
        )
        _log.info("Decoders reach this prefiller at %s", self._lender.address)

    def on_new_request(self, request: Any) -> None:
        if self._borrower and _asks(request, "do_remote_prefill"):
            ours = request.kv_transfer_params.get(_KEY)
            self._borrower.add(
                request.request_id,
                ours.get("ticket") if isinstance(ours, dict) else None,
                _model.prompt_digest(request),
                lent_tokens(request),
                request.lora_request,
            )
        if self._prefills and _asks(request, "do_remote_decode") and lent_tokens(request) > 0:
            self._prefills.add(request, _model.prompt_digest(request))

    def may_load_async(self, request: Any) -> bool:
        return self._borrower is not None and self._borrower.is_waiting(request.request_id)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        if self._prefills:
            self._prefills.note_cached(request.request_id, num_computed_tokens)
        if not self._borrower:
            return 0, False
        tokens = self._borrower.offer(request.request_id, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._prefills:
            self._prefills.admit(request.request_id, blocks.get_block_ids())
        if self._borrower and self._borrower.is_waiting(request.request_id):
            self._borrower.start(request.request_id, num_external_tokens, blocks.get_block_ids())

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        self._steps += 1
        orders = self._borrower.take_orders() if self._borrower else Orders()
        step = _Step(self._steps, orders, self._suspects_weights)
        self._suspects_weights = False
        if not self._lender or not self._prefills:
            return step
        step.computes_for_others = bool(scheduler_output.num_scheduled_tokens)
        step.prefills = self._prefills.schedule(scheduler_output, step.number)
        step.ended_leases, expired = self._lender.take_ended()
        if expired:
            self._counts["expired_leases"] += expired
        return step

    def update_connector_output(self, connector_output: Any) -> None:
        if self._prefills:
            reports = connector_output.kv_connector_worker_meta
            self._prefills.write_tickets(reports.by_rank if reports else {})
            for id in connector_output.finished_sending or ():
                self._prefills.free(id)
        if self._borrower:
            for id in connector_output.finished_recving or ():
                self._borrower.end(id)

    def has_pending_push_work(self) -> bool:
        """Keeps an idle decoder stepping until its last leases have been ended."""
        return self._borrower is not None and bool(self._borrower.orders)

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(
        self, request: Any, block_ids: Sequence[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        if self._borrower:  # vLLM keeps its pages until the ranks report the load.
            self._borrower.abort(request.request_id)
        is_whole = request.num_computed_tokens > lent_tokens(request) and request.status in (
            RequestStatus.FINISHED_LENGTH_CAPPED,
            RequestStatus.FINISHED_STOPPED,
        )
        envelope = self._prefills and self._prefills.finish(request.request_id, block_ids, is_whole)
        if envelope is None:
            return False, None
        return True, {"do_remote_prefill": True, "do_remote_decode": False, _KEY: envelope}

    # A rank's side.

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        if self._cache:
            raise InvalidArgument("PeerlaneConnector does not support replacing the KV cache")
        config, cache_config, tp = self._vllm_config, self._kv_cache_config, get_tp_group()
        shard = Shard(
            _model.engine_facts(config, cache_config, self._options.model),
            tp.rank_in_group,
            tp.world_size,
            layers_of(kv_caches, self._specs, cache_config.num_blocks),
        )
        self._cache = Cache(kv_caches, shard, self._network, lends=self._lends)
        if self._borrows:
            self._loader = Loader(
                self._cache,
                self._options.timeout,
                speaks=self._rank == 0,
                spread=config.parallel_config.data_parallel_index,
            )

    def get_handshake_metadata(self) -> _Handshake | None:
        return _Handshake(self._cache.shard) if self._cache and self._lends else None

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        """Loads start here, beside this step's forward pass; `start_load_kv` comes after that."""
        super().bind_connector_metadata(connector_metadata)
        step, inspector = connector_metadata, self._inspector
        if step.suspects_weights:
            inspector.weights.suspect()
        inspector.begin(step.number, computes=step.computes_for_others)
        self._reports = inspector.reports(step.prefills)
        if self._loader:
            self._loader.submit(inspector.screened(step.orders))
        self._ended_leases.update(step.ended_leases)
        # A ticket is written once the sampled token is on the host, and so once the model's pages
        # are complete. Only a drafter writes pages after that token.
        has_drafter = self._vllm_config.speculative_config is not None
        self._must_finish_writes = bool(step.prefills) and has_drafter

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """See `bind_connector_metadata`."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of its layers have landed."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Decoders read pages where they are."""

    def wait_for_save(self) -> None:
        if self._cache and self._must_finish_writes:
            self._cache.finish_writes()

    def build_connector_worker_meta(self) -> _Reports | None:
        reports, self._reports = self._reports, {}
        return _Reports({self._rank: reports}) if reports else None

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = KVConnectorTransferResults(finished_sending=self._ended_leases)
        self._ended_leases = set()
        outcomes = self._loader.take_outcomes() if self._loader else []
        for outcome in map(self._inspector.confirmed, outcomes):
            results.finished_recving.add(outcome.request)
            if not outcome.failure:
                self._counts["loads"] += 1
                self._counts["loaded_bytes"] += outcome.bytes
                self._counts["load_seconds"] += outcome.seconds
                continue
            results.failed_recving.add(outcome.request)
            if not outcome.is_aborted:
                self._counts["failed_loads"] += 1
        return results
