"""Memory for PyTorch's tensors that peers can map."""

import functools

import torch

from .. import _native


@functools.cache  # It must outlive all pools.
def _allocator() -> torch.cuda.CUDAPluggableAllocator:
    return torch.cuda.CUDAPluggableAllocator(
        _native.__file__, "peerlane_torch_allocate", "peerlane_torch_free"
    )


def mem_pool() -> torch.cuda.MemPool:
    """A pool for `torch.cuda.use_mem_pool`, whose tensors move between processes in one copy."""
    return torch.cuda.MemPool(_allocator().allocator())
