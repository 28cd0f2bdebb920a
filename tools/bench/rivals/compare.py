"""Times peerlane and its rivals between two processes on cuda:0, and checks every byte.

A turn runs from a barrier, with an idle GPU, until both ranks have returned. Block lists are new
each turn, and the slower rank's time to make them is given apart.
"""

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable

import contenders
import numpy as np
import torch
from contenders import Move

import ranks

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 4 * KIB
WARM_UP = 3
WORKS = "4K", "1M", "16M", "256M", "1G", "blocks", "tensors"


def sizes_of(work: str, scale: int) -> list[int]:
    if work == "tensors":  # Those of 25 transformer layers in bf16, which take 1 GiB.
        width = 1336 // scale
        vectors, matrices = [1, 1, 1, 1, 1, 1, 3, 4], [1, 3, 4, 4]
        return 25 * [2 * width * n for n in vectors + [width * n for n in matrices]]
    size = {"4K": 4 * KIB, "1M": MIB, "16M": 16 * MIB, "256M": 256 * MIB, "1G": 1024 * MIB}
    return [max(size.get(work, 512 * MIB) // scale, BLOCK)]


def randomize(tensors: list[torch.Tensor], seed: int) -> list[torch.Tensor]:
    generator = torch.Generator(tensors[0].device).manual_seed(seed)
    return [each.random_(1, 256, generator=generator) for each in tensors]


def time_turns(
    rank: ranks.Rank, prepare: Callable[[], Move], seconds: float, is_timed: bool = True
) -> str:
    now = time.perf_counter  # The same clock in both processes.
    stamps: list[tuple[float, float, float]] = []
    turns = WARM_UP
    while len(stamps) < turns:
        before = now()
        move = prepare()
        rank.drain()
        prepared = now() - before
        rank.meet()
        start = now()
        move()
        stamps.append((prepared, start, now()) if is_timed else (0, math.inf, 0))
        rank.meet()
        if len(stamps) == WARM_UP:
            own = now() - before
            turns += min(max(int(seconds / max(own, rank.exchange(own))), 3), 1000)
    both = np.array([stamps, rank.exchange(stamps)])[:, WARM_UP:] * 1e6
    low, median, high = np.percentile(both[..., 2].max(0) - both[..., 1].min(0), [10, 50, 90])
    making = statistics.median(both[..., 0].max(0))
    return f"{median:10.1f} us, {low:.1f} to {high:.1f}; {making:.0f} us to prepare"


def measure(contender: contenders.Contender, work: str, seconds: float) -> str:
    rank = contender.rank
    with contender.allocating():
        tensors = [
            torch.zeros(size, dtype=torch.uint8, device=rank.device)
            for size in sizes_of(work, 1 if rank.has_gpu else 64)
        ]
    rank.drain()
    lists: list[contenders.Indices] = []
    if work == "blocks":
        count, random = tensors[0].nbytes // BLOCK, np.random.default_rng(0)
        drawn = [random.choice(count, count // 16, replace=False) for _ in range(64)]
        make = contender.blocks(tensors[0], BLOCK)

        def prepare() -> Move:
            drawn.append(drawn.pop(0))
            lists[:] = drawn[:2]
            return make(*lists)
    else:
        move = contender.whole(tensors)

        def prepare() -> Move:
            return move

    randomize(tensors, 2)
    result = time_turns(rank, prepare, seconds, contender.is_timed)
    randomize(tensors, 1) if contender.sends else torch._foreach_zero_(tensors)
    last = prepare()
    rank.drain()
    rank.meet()
    last()
    rank.meet()
    if not contender.sends:
        expected = randomize([torch.empty_like(each) for each in tensors], 1)
        if lists:
            rows = contenders.as_blocks(expected[0], BLOCK)
            picked = rows[lists[0]]
            rows.zero_()[lists[1]] = picked
        if not all(map(torch.equal, tensors, expected)):
            raise SystemExit(f"{work}: wrong bytes")
    rank.exchange()
    return result


def contend(name: str, options: argparse.Namespace, rank: ranks.Rank) -> None:
    contender = contenders.ENTRIES[name].make(rank)
    for work in options.works:
        result = measure(contender, work, options.seconds)
        if rank.number == 0:
            print(f"{name:12}{work:8}{result}", flush=True)


def main() -> None:
    entries = contenders.ENTRIES
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        default=[name for name, entry in entries.items() if not entry.needs_pack],
        help=f"of {', '.join(entries)}; the last four need what `pack` makes",
    )
    parser.add_argument("--works", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each row")
    options = parser.parse_args()
    if unknown := set(options.names) - set(entries):
        parser.error(f"there is no contender {unknown.pop()}")
    # Mooncake listens on every interface, for anybody.
    if any(name.startswith("mooncake") for name in options.names):
        ranks.leave_the_network()
    failed = [
        name
        for name in options.names
        if not ranks.run(functools.partial(contend, name, options), entries[name].environment, 60)
    ]
    sys.exit(f"these have failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
