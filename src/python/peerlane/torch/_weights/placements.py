"""Which elements of a DTensor a rank holds. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

Ranges = list[tuple[int, int]]
"""Indices along one dimension, in the order of the local tensor: each range's begin and end."""


class Cut(NamedTuple):
    """What one dimension of the mesh does to one of the tensor."""

    ranks: int
    rank: int
    split_factor: int = 1  # Of a strided shard.


def length_of(ranges: Ranges) -> int:
    return sum(end - begin for begin, end in ranges)


def _chunk(ranges: Ranges, count: int, index: int) -> Ranges:
    """As `torch.chunk` cuts: the last chunks may be short, or empty."""
    size = -(-length_of(ranges) // count)
    skip, found = index * size, []
    for begin, end in ranges:
        first, last = begin + max(skip, 0), min(begin + skip + size, end)
        if first < last:
            found.append((first, last))
        skip -= end - begin
    return found


def _apply(length: int, cuts: Sequence[Cut]) -> Ranges:
    ranges = [(0, length)]
    for ranks, rank, split_factor in cuts:
        splits = [_chunk(ranges, split_factor, index) for index in range(split_factor)]
        ranges = []
        for begin, end in (each for split in splits for each in _chunk(split, ranks, rank)):
            ranges.append((ranges.pop()[0] if ranges and ranges[-1][1] == begin else begin, end))
    return ranges


def _reordered(cuts: Sequence[Cut]) -> list[Cut] | None:
    """Plain cuts, if each split factor only says which later cuts were made first."""
    order: list[Cut] = []
    for cut in reversed(cuts):
        place, earlier = 0, 1
        while earlier < cut.split_factor and place < len(order):
            earlier *= order[place].ranks
            place += 1
        if earlier != cut.split_factor:
            return None
        order.insert(place, Cut(cut.ranks, cut.rank))
    return order


def local_ranges(length: int, cuts: Sequence[Cut], local_length: int) -> Ranges | None:
    """None unless exactly one reading of the cuts gives a shard of `local_length`.

    `distribute_tensor` makes a strided shard's cuts from left to right, but `fully_shard` cuts
    what tensor parallelism has left. For uneven shards the two differ.
    """
    readings = [_apply(length, each) for each in (cuts, _reordered(cuts)) if each is not None]
    fitting = [each for each in readings if length_of(each) == local_length]
    return fitting[0] if fitting and fitting[0] == fitting[-1] else None
