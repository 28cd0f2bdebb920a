"""Decides which trainer gives a worker which elements, and in which transfers. Pure."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..._errors import InvalidArgument

# A view may list a run as up to four pieces, and a peer maps a view of up to 2**20 pieces.
MAX_RUNS = 250_000
# In a pair of ranks with more runs than that, a piece with so many goes alone, and lists none.
LONE_RUNS = 2048
CAST_BYTES = 16 << 20

Box = tuple[tuple[int, int], ...]
"""Where some elements of a whole tensor begin and end, in each dimension."""


class Part(NamedTuple):
    """A box that a rank holds as one view, whose strides count elements. It is never empty."""

    box: Box
    strides: tuple[int, ...]


class Entry(NamedTuple):
    """What a rank holds under one name."""

    shape: tuple[int, ...]  # Of the whole tensor.
    dtype: str
    itemsize: int
    parts: tuple[Part, ...]
    tie: str  # The least of the names that have the very same memory.


Layout = dict[str, Entry]


class Piece(NamedTuple):
    name: str
    box: Box
    source: int  # Which of the trainer's parts has it,
    target: int  # and which of the worker's.


class Batch(NamedTuple):
    """One transfer. If it `casts`, it has at most `CAST_BYTES`, each piece aligned to its type."""

    pieces: list[Piece]
    casts: bool


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(end - begin for begin, end in box)


def spell(box: Box) -> str:
    return f"[{', '.join(f'{begin}:{end}' for begin, end in box)}]"


def _common(one: Box, other: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return box if all(begin < end for begin, end in box) else None


def _without(box: Box, inner: Box) -> Iterator[Box]:
    for dim, ((begin, end), (inner_begin, inner_end)) in enumerate(zip(box, inner, strict=True)):
        for rest in (begin, inner_begin), (inner_end, end):
            if rest[0] < rest[1]:
                yield (*inner[:dim], rest, *box[dim + 1 :])


def _cut(box: Box, max_elements: int) -> Iterator[Box]:
    """Along the outermost dimensions, which keeps rows whole."""
    if math.prod(sizes_of(box)) <= max_elements:
        yield box
        return
    (begin, end), inner = box[0], box[1:]
    step = max(max_elements // math.prod(sizes_of(inner)), 1)
    for at in range(begin, end, step):
        for rest in _cut(inner, max_elements):
            yield ((at, min(at + step, end)), *rest)


def count_runs(box: Box, strides: Sequence[int]) -> int:
    """How many stretches of consecutive addresses its elements make, in logical order."""
    sizes, run = sizes_of(box), 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size > 1 and stride != run:
            break
        run *= size
    return math.prod(sizes) // run


def _is_floating(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat"))


def _check_fit(name: str, own: Entry, holders: Mapping[str, Entry], cast: bool) -> None:
    first = next(iter(holders))
    for trainer, theirs in holders.items():
        if theirs.shape != own.shape:
            raise InvalidArgument(
                f"{name!r} has the shape {list(theirs.shape)} at {trainer!r} and "
                f"{list(own.shape)} at the worker; give a part of a tensor as a Slice"
            )
        if theirs.dtype != holders[first].dtype:
            raise InvalidArgument(
                f"{name!r} is {holders[first].dtype} at {first!r} and {theirs.dtype} at "
                f"{trainer!r}; give it one type on all trainers"
            )
    dtype = holders[first].dtype
    can_cast = _is_floating(dtype) and _is_floating(own.dtype)
    if dtype != own.dtype and not (cast and can_cast):
        remedy = "pass cast=True to the worker" if can_cast else "only floating types can be cast"
        raise InvalidArgument(
            f"{name!r} is {dtype} at {first!r} and {own.dtype} at the worker; {remedy}"
        )


def _choose_name(names: list[str], trainers: Mapping[str, Layout]) -> str:
    """Of those that share memory at the worker, the one to ask the trainers for."""
    known = [name for name in names if any(name in layout for layout in trainers.values())]
    if not known:
        raise InvalidArgument(
            f"no trainer has {names[0]!r}; give it the trainers' name, or leave it out"
        )
    for trainer, layout in trainers.items():
        ties = [layout[n].tie if n in layout and layout[n].parts else None for n in known]
        for name, tie in zip(known, ties, strict=True):
            if tie != ties[0]:
                raise InvalidArgument(
                    f"{known[0]!r} and {name!r} are one tensor at the worker, but not at "
                    f"{trainer!r}; untie them, or leave one out"
                )
    return known[0]


def _pack(pieces: list[Piece], source: Layout, target: Layout) -> list[Batch]:
    def casts(piece: Piece) -> bool:
        return source[piece.name].dtype != target[piece.name].dtype

    def runs_of(piece: Piece) -> int:
        name, box = piece.name, piece.box
        at_target = 1 if casts(piece) else count_runs(box, target[name].parts[piece.target].strides)
        return max(count_runs(box, source[name].parts[piece.source].strides), at_target)

    # Wider types come first, so that each piece is aligned, and types change seldom.
    pieces = sorted(pieces, key=lambda p: (-source[p.name].itemsize, source[p.name].dtype))
    pieces = [piece for piece in pieces if not casts(piece)] + [
        piece._replace(box=box)
        for piece in filter(casts, pieces)
        for box in _cut(piece.box, CAST_BYTES // source[piece.name].itemsize)
    ]
    counts = list(map(runs_of, pieces))
    is_crowded = sum(counts) > MAX_RUNS
    batches: list[Batch] = []
    shared: Batch | None = None
    shared_runs = shared_bytes = 0
    for piece, runs in zip(pieces, counts, strict=True):
        if is_crowded and runs >= LONE_RUNS:
            batches.append(Batch([piece], casts(piece)))
            continue
        size = math.prod(sizes_of(piece.box)) * source[piece.name].itemsize
        if (
            shared is None
            or shared.casts != casts(piece)
            or shared_runs + runs > MAX_RUNS
            or (shared.casts and shared_bytes + size > CAST_BYTES)
        ):
            batches.append(shared := Batch([], casts(piece)))
            shared_runs = shared_bytes = 0
        shared.pieces.append(piece)
        shared_runs += runs
        shared_bytes += size
    return batches or [Batch([], False)]


def make_plan(
    worker: Layout, trainers: Mapping[str, Layout], cast: bool, seed: int = 0
) -> dict[str, list[Batch]]:
    """Each trainer's transfers: at least one, with those that cast last.

    They write each element of the worker's once. Replicas share the work, and workers with
    different seeds begin with different ones.
    """
    order = list(trainers)
    order = order[seed % len(order) :] + order[: seed % len(order)]
    pieces: dict[str, list[Piece]] = {trainer: [] for trainer in trainers}
    load = dict.fromkeys(order, 0)
    tied: dict[str, list[str]] = {}
    for name, own in worker.items():
        tied.setdefault(own.tie, []).append(name)
    for names in tied.values():
        if not any(worker[name].parts for name in names) and not any(
            name in layout for name in names for layout in trainers.values()
        ):
            continue  # It may be an empty shard of a tied weight, which shows no tie.
        name = _choose_name(names, trainers)
        holders = {t: layout[name] for t, layout in trainers.items() if name in layout}
        _check_fit(name, worker[name], holders, cast)
        sources = [
            (trainer, index, part.box)
            for trainer in sorted(load, key=load.__getitem__)
            if trainer in holders
            for index, part in enumerate(holders[trainer].parts)
        ]
        for target, part in enumerate(worker[name].parts):
            lacking = [part.box]
            for trainer, source, held in sources:
                rest: list[Box] = []
                for box in lacking:
                    if (common := _common(box, held)) is None:
                        rest.append(box)
                        continue
                    pieces[trainer].append(Piece(name, common, source, target))
                    load[trainer] += math.prod(sizes_of(common)) * holders[trainer].itemsize
                    rest += _without(box, common)
                lacking = rest
            if lacking:
                raise InvalidArgument(
                    f"no trainer has the elements {spell(lacking[0])} of {name!r}; name all "
                    "trainers, and check their shards"
                )
    return {trainer: _pack(pieces[trainer], trainers[trainer], worker) for trainer in trainers}


def check_batches(batches: Sequence[Batch], shapes: Mapping[str, Any], layout: Layout) -> None:
    """A trainer's check of what a worker asks for, whose whole tensors have those `shapes`."""
    for batch in batches:
        for name, box, source, _ in batch.pieces:
            entry = layout.get(name)
            if (
                entry is None
                or entry.shape != tuple(shapes[name])
                or source >= len(entry.parts)
                or _common(box, entry.parts[source].box) != box
            ):
                raise InvalidArgument(
                    f"the worker asks for {spell(box)} of {name!r}, of the shape {shapes[name]}, "
                    "which the trainer does not hold; run one release of peerlane on both"
                )


def check_unchanged(planned: Layout, now: Layout) -> None:
    """Only strides may differ."""

    def describe(entry: Entry | None) -> str:
        if entry is None:
            return "absent"
        boxes = " and ".join(spell(part.box) for part in entry.parts) or "none"
        tie = f", tied to {entry.tie!r}" if entry.tie != name else ""
        return f"{boxes} of a {entry.dtype} tensor of the shape {list(entry.shape)}{tie}"

    for name in planned | now:
        if (before := describe(planned.get(name))) != (after := describe(now.get(name))):
            raise InvalidArgument(
                f"{name!r} was {before} when the sync was planned, and is now {after}; make a new "
                "WeightSync"
            )


def _box_from(plain: Any) -> Box:
    return tuple((begin, end) for begin, end in plain)


def layout_from(plain: Any) -> Layout:
    """Undoes JSON."""
    return {
        name: Entry(
            tuple(shape),
            dtype,
            itemsize,
            tuple(Part(_box_from(b), tuple(s)) for b, s in parts),
            tie,
        )
        for name, (shape, dtype, itemsize, parts, tie) in plain.items()
    }


def batches_from(plain: Any) -> list[Batch]:
    """Undoes JSON."""
    return [
        Batch([Piece(name, _box_from(box), *parts) for name, box, *parts in pieces], casts)
        for pieces, casts in plain
    ]
