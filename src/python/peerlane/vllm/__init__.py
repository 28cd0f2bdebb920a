"""`PeerlaneConnector` moves KV caches from vLLM's prefillers to its decoders.

Only `_connector`, `_model` and `_metrics` import vLLM, and only once the class is asked for.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._connector import PeerlaneConnector

__all__ = ["PeerlaneConnector"]


def __getattr__(name: str) -> object:
    if name != "PeerlaneConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._connector import PeerlaneConnector

    return PeerlaneConnector
