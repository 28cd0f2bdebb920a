"""Weights whose every element tells its name, its place and its version."""

import zlib

import torch

from peerlane.torch import Slice


def whole(name, shape, version, dtype=torch.float32):
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {version}".encode()))
    return (torch.rand(shape, generator=generator) * 100).to(dtype)


def slices_of(value):
    if isinstance(value, torch.Tensor):
        return [Slice(value, value.shape, [0] * value.ndim)]
    return [value] if isinstance(value, Slice) else value


def expected(name, part, version, dtype=None):
    """`dtype` is the trainers'."""
    where = (slice(at, at + size) for at, size in zip(part.offset, part.tensor.shape, strict=True))
    values = whole(name, tuple(part.shape), version, dtype or part.tensor.dtype)[tuple(where)]
    return values.to(part.tensor.device, part.tensor.dtype)


def fill(weights, version):
    for name, value in weights.items():
        for part in slices_of(value):
            part.tensor.copy_(expected(name, part, version))
    return weights


def wrong_names(weights, version, dtype=None):
    return [
        name
        for name, value in weights.items()
        if not all(
            torch.equal(p.tensor, expected(name, p, version, dtype)) for p in slices_of(value)
        )
    ]


def shard(shape, dim, rank, ranks, where, dtype=torch.float32):
    """As `torch.chunk` cuts, so the last may be short or empty."""
    size = -(-shape[dim] // ranks)
    begin, end = (min(size * each, shape[dim]) for each in (rank, rank + 1))
    own = [end - begin if each == dim else length for each, length in enumerate(shape)]
    offset = [begin if each == dim else 0 for each in range(len(shape))]
    return Slice(torch.zeros(own, dtype=dtype, device=where), shape, offset)
