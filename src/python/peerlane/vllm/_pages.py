"""Which bytes of which prefiller ranks make up a decoder rank's pages."""

import dataclasses
import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._tickets import Refused

# What vLLM puts in a block table for tokens that have left the attention window.
NO_PAGE = 0

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Layer:
    """Where a layer's pages lie in its rank's cache, in bytes."""

    group: int
    offset: int
    page_stride: int
    shape: list[int]  # Of a page: kernel blocks, heads, tokens, bytes.
    strides: list[int]
    facts: dict[str, Any]  # The two sides must agree in these.
    splits_by_head: bool


@dataclass(frozen=True)
class Shard:
    """One rank's part of an engine's cache."""

    facts: dict[str, Any]
    tp_rank: int
    tp_size: int
    layers: dict[str, Layer]
    peer: str = ""
    address: str = ""


def encode(shards: Sequence[Shard]) -> bytes:
    return json.dumps([dataclasses.asdict(shard) for shard in shards]).encode()


def decode(data: bytes | bytearray) -> list[Shard]:
    return [
        Shard(**{**shard, "layers": {name: Layer(**it) for name, it in shard["layers"].items()}})
        for shard in json.loads(data)
    ]


class Wanted(NamedTuple):
    """Of one KV group: a decoder's pages, and the place of the first in the block table."""

    first: int
    pages: list[int]


class _Tables(NamedTuple):
    """Layers that agree in these find their pages alike."""

    their_group: int
    their_stride: int
    our_group: int
    our_stride: int


class Plan:
    """What one decoder rank reads from one prefiller rank."""

    def __init__(self, shard: Shard, runs: Mapping[_Tables, list[list[int]]]) -> None:
        self.peer, self.address = shard.peer, shard.address
        # For page 0 on both sides, the rows: offsets there, offsets here, sizes.
        self._runs = {tables: np.array(_merged(each), np.int64).T for tables, each in runs.items()}

    def pieces(self, lent: Sequence[Sequence[int]], wanted: Sequence[Wanted]) -> Integers:
        """The same three rows, for a request."""
        parts = []
        for tables, runs in self._runs.items():
            first, pages = wanted[tables.our_group]
            ours = np.array(pages, np.int64)
            theirs = np.array(lent[tables.their_group][first : first + len(ours)], np.int64)
            needed = ours != NO_PAGE
            if len(theirs) < len(ours) or (theirs[needed] == NO_PAGE).any():
                raise Refused(
                    "the prefiller has dropped pages that left its attention window; "
                    "send it requests with max_tokens=1"
                )
            shifts = np.zeros((3, needed.sum()), np.int64)
            shifts[0] = theirs[needed] * tables.their_stride
            shifts[1] = ours[needed] * tables.our_stride
            parts.append((runs[:, :, None] + shifts[:, None, :]).reshape(3, -1))
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


def plan(ours: Shard, theirs: Sequence[Shard], spread: int = 0) -> list[Plan]:
    """Refuses what does not match. Where ranks hold the same heads, `spread` varies the choice."""
    _check_facts(theirs[0].facts, ours.facts, "")
    owners = {(name, it.tp_rank): index for index, it in enumerate(theirs) for name in it.layers}
    runs: dict[int, dict[_Tables, list[list[int]]]] = defaultdict(lambda: defaultdict(list))
    for name, here in ours.layers.items():
        if (name, 0) not in owners:
            raise Refused(f"the prefiller has no layer '{name}'")
        first = theirs[owners[name, 0]]
        _check_layer(name, first.layers[name], here)
        for rank, their_head, our_head, count in _heads(name, first, ours, spread):
            owner = owners[name, rank]
            there = theirs[owner].layers[name]
            tables = _Tables(there.group, there.page_stride, here.group, here.page_stride)
            runs[owner][tables] += _runs(there, their_head, here, our_head, count)
    return [Plan(theirs[owner], each) for owner, each in runs.items()]


def _check_facts(theirs: Mapping[str, Any], ours: Mapping[str, Any], where: str) -> None:
    differences = [
        f"{key}{where} is {theirs.get(key)!r} at the prefiller and {ours.get(key)!r} here"
        for key in {**ours, **theirs}
        if theirs.get(key) != ours.get(key)
    ]
    if differences:
        rest = [f"and {len(differences) - 3} more"] if len(differences) > 3 else []
        raise Refused("; ".join(differences[:3] + rest))


def _check_layer(name: str, there: Layer, here: Layer) -> None:
    def facts(layer: Layer) -> dict[str, Any]:
        _, _, tokens, content = layer.shape
        return {**layer.facts, "kernel block size": tokens, "bytes per head and token": content}

    _check_facts(facts(there), facts(here), f" of layer '{name}'")


def _heads(name: str, theirs: Shard, ours: Shard, spread: int) -> Iterator[tuple[int, ...]]:
    """Yields a rank of the prefiller, the first head there and here, and the number of heads.

    vLLM deals heads to ranks in order. With more ranks than heads, neighbours hold the same one.
    """
    their_count, our_count = theirs.layers[name].shape[1], ours.layers[name].shape[1]
    if their_count > 1:
        total = their_count * theirs.tp_size
    elif our_count > 1:
        total = our_count * ours.tp_size
    else:  # The true number divides this one, so ranks that agree by this do truly agree.
        total = math.gcd(theirs.tp_size, ours.tp_size)

    def is_dealt(count: int, ranks: int) -> bool:
        return count * ranks == total or (count == 1 and ranks % total == 0)

    fits = is_dealt(their_count, theirs.tp_size) and is_dealt(our_count, ours.tp_size)
    if not fits or (their_count != our_count and not ours.layers[name].splits_by_head):
        raise Refused(
            f"layer '{name}' cannot be split anew: the prefiller has {their_count} KV heads on "
            f"each of {theirs.tp_size} ranks, and the decoder {our_count} on each of {ours.tp_size}"
        )
    copies = max(1, theirs.tp_size // total)
    copy = (ours.tp_rank * theirs.tp_size // ours.tp_size + spread) % copies
    head = first = ours.tp_rank * total // ours.tp_size
    while head < first + our_count:
        part, within = divmod(head, their_count)
        count = min(their_count - within, first + our_count - head)
        yield part * copies + copy, within, head - first, count
        head += count


def _runs(there: Layer, their_head: int, here: Layer, our_head: int, count: int) -> list[list[int]]:
    """The parts of those heads of page 0 that are contiguous on both sides."""
    blocks, _, tokens, size = here.shape
    starts = [
        [there.offset + their_head * there.strides[1], here.offset + our_head * here.strides[1]]
    ]
    axes = zip(here.strides[:3], there.strides[:3], (blocks, count, tokens), strict=True)
    for our_stride, their_stride, length in sorted(axes):
        if our_stride == their_stride == size:
            size *= length
        else:
            starts = [
                [source + i * their_stride, to + i * our_stride]
                for i in range(length)
                for source, to in starts
            ]
    return [[source, to, size] for source, to in starts]


def _merged(runs: list[list[int]]) -> list[list[int]]:
    merged: list[list[int]] = []
    for source, to, size in sorted(runs):
        if merged and source - merged[-1][0] == to - merged[-1][1] == merged[-1][2]:
            merged[-1][2] += size
        else:
            merged.append([source, to, size])
    return merged
