"""`PeerlaneConnector` moves KV caches from vLLM's prefillers to its decoders.

vLLM is imported only once that class is asked for. Of the modules, only `_connector`, `_engine`,
`_model` and `_metrics` need it.
"""

from typing import TYPE_CHECKING

from .. import Unavailable

if TYPE_CHECKING:
    from ._connector import PeerlaneConnector

__all__ = ["PeerlaneConnector"]


def __getattr__(name: str) -> object:
    if name != "PeerlaneConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import vllm

    # A build from a checkout without tags calls itself 0.1, or 0.0.
    if (0, 1) < vllm.__version_tuple__[:2] < (0, 32):
        raise Unavailable(f"PeerlaneConnector needs vLLM 0.32 or later, not {vllm.__version__}")
    from ._connector import PeerlaneConnector

    return PeerlaneConnector
