"""The connector's counters, for vLLM's log and its /metrics."""

from collections import Counter
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_COUNTERS = {
    "loads": "Loads that succeeded, summed over ranks",
    "failed_loads": "Loads that failed or were refused, summed over ranks",
    "loaded_bytes": "Bytes of the loads that succeeded",
    "load_seconds": "Time of the loads that succeeded",
    "expired_leases": "Leases that no decoder ended",
}


class Stats(KVConnectorStats):  # type: ignore[misc]
    data: dict[str, float]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(dict(Counter(self.data) + Counter(other.data)))

    def reduce(self) -> dict[str, float]:
        return {name: round(value, 4) for name, value in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {}
        for name, text in _COUNTERS.items():
            counter = self._counter_cls(
                name=f"vllm:peerlane_{name}", documentation=text, labelnames=self._labelnames
            )
            for engine, labels in self.per_engine_labelvalues.items():
                self._counters[name, engine] = counter.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            self._counters[name, engine_idx].inc(value)
