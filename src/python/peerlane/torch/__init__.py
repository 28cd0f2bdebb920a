"""peerlane under torchrun. Importing this also registers the "peerlane" back end."""

import _peerlane_torch_hook

from . import _backend  # noqa: F401
from ._meeting import peer
from ._memory import mem_pool
from ._rendezvous import init

__all__ = ["init", "mem_pool", "peer"]

_peerlane_torch_hook.register()
