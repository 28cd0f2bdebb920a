"""peerlane under torchrun. Importing this also registers the "peerlane" back end."""

import _peerlane_torch_hook

from . import _backend  # noqa: F401
from ._meeting import peer
from ._memory import mem_pool
from ._rendezvous import init
from ._weights.shards import Slice
from ._weights.sync import WeightSync
from ._weights.trainer import Delivery

__all__ = ["Delivery", "Slice", "WeightSync", "init", "mem_pool", "peer"]

_peerlane_torch_hook.register()
