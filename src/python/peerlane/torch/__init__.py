"""peerlane under torchrun. Importing this also registers the "peerlane" back end."""

import _peerlane_torch_hook

from ._backend import ProcessGroup
from ._meeting import peer
from ._memory import mem_pool
from ._rendezvous import init

__all__ = ["ProcessGroup", "init", "mem_pool", "peer"]

_peerlane_torch_hook.register()
