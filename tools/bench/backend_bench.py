"""Times the torch.distributed back end beside what it stands on. It forks its own ranks.

setup       init_process_group and a first barrier, and a further group, beside Gloo's
batch       300 tensors by batch_isend_irecv, beside one list by peerlane's own calls
collective  all_reduce, beside a group of NCCL's own or, without a GPU, of Gloo's
"""

import argparse
import functools
import importlib
import multiprocessing
import os
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parent / "rivals"))
import ranks


def usage() -> tuple[int, int]:
    """Threads, and resident bytes."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(os.listdir("/proc/self/task")), pages * os.sysconf("SC_PAGE_SIZE")


def set_up(backend: str, size: int, imports: str) -> list[float]:
    """The seconds until the last rank has ended each step, and the cost of a further group.

    The module that `imports` names is loaded before the clock starts.
    """
    fork, groups = multiprocessing.get_context("fork"), 4
    gate, results = fork.Barrier(size), fork.SimpleQueue()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def run(rank: int) -> None:
        os.environ.update(ranks.LOOPBACK, CUDA_VISIBLE_DEVICES="")
        store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0)
        importlib.import_module(imports)
        gate.wait()
        start = time.monotonic()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size)
        joined = time.monotonic()
        dist.barrier()
        met = time.monotonic()
        gate.wait()
        before = usage()
        for _ in range(groups):
            dist.new_group()
        threads, memory = ((now - then) / groups for now, then in zip(usage(), before, strict=True))
        results.put((start, joined, met, threads, memory))
        gate.wait()

    processes = [fork.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        if process.exitcode != 0:
            raise SystemExit(f"a rank of {backend} has failed")
    start, joined, met, threads, memory = zip(*(results.get() for _ in processes), strict=True)
    return [max(joined) - min(start), max(met) - min(start), max(threads), statistics.mean(memory)]


def setup(options: argparse.Namespace) -> None:
    ways = {
        "Gloo": ("gloo", "torch"),
        "peerlane": ("peerlane", "peerlane.torch"),
        "peerlane, with its import": ("peerlane", "torch"),
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in ways}
    for _ in range(options.rounds or 3):
        for name, (backend, imports) in ways.items():
            runs[name].append(set_up(backend, options.ranks, imports))
    for name, results in runs.items():
        joined, met, threads, memory = map(statistics.median, zip(*results, strict=True))
        print(
            f"{name:26}{options.ranks} ranks: joined in {joined:.2f} s, and past a barrier in "
            f"{met:.2f} s; a further group takes {threads:g} threads and {memory / 1024:.0f} KiB"
        )


def compare(
    rank: ranks.Rank, ways: dict[str, Callable[[], object]], rounds: int, per: int = 1
) -> None:
    """The ways take turns, each until both ranks have ended. The first is the baseline."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(3 + rounds):
        for name, way in ways.items():
            rank.meet()
            start = time.perf_counter()
            way()
            rank.drain()
            rank.meet()
            times[name].append((time.perf_counter() - start) / per)
    medians = {name: statistics.median(each[3:]) for name, each in times.items()}
    for name, median in medians.items() if rank.number == 0 else ():
        ratio = median / next(iter(medians.values()))
        print(f"{name:56} {median * 1e6:10.1f} us  {ratio:5.2f}", flush=True)


def batch(rank: ranks.Rank, options: argparse.Namespace) -> None:
    import peerlane.torch

    rank.join_group("peerlane")
    runtime, sends = peerlane.torch.init(), rank.number == 0
    native = runtime.device(0).send if sends else runtime.device(0).receive
    post = dist.isend if sends else dist.irecv
    length = (options.mib << 20) // 300 // 4
    tensors = [torch.zeros(length, dtype=torch.int32, device=rank.device) for _ in range(300)]

    def wait(works: Sequence[dist.Work | None]) -> None:
        for work in works:
            assert work is not None
            work.wait()

    def operations() -> list[dist.P2POp]:
        return [dist.P2POp(post, tensor, rank.other) for tensor in tensors]

    ready = operations()
    ways: dict[str, Callable[[], object]] = {
        "one list": lambda: native(1, tensors, peer=peerlane.torch.peer(rank.other)).wait(),
        "a batch": lambda: wait(dist.batch_isend_irecv(operations())),
        "a batch, whose P2POps were made before": lambda: wait(dist.batch_isend_irecv(ready)),
        "single calls": lambda: wait([post(tensor, rank.other) for tensor in tensors]),
    }
    for first, way in enumerate(ways.values(), 1):
        for value, tensor in enumerate(tensors, first):
            tensor.fill_(value * sends)
        rank.drain()
        rank.meet()
        way()
        if not all(tensor.eq(value).all() for value, tensor in enumerate(tensors, first)):
            raise SystemExit("the bytes are wrong")
    compare(rank, ways, options.rounds or 20)


def collective(rank: ranks.Rank, options: argparse.Namespace) -> None:
    rank.join_group("peerlane")
    own = "nccl" if rank.has_gpu else "gloo"
    # A group of one rank has no link to wait for, and so shows the cost of the call.
    for members, size, calls in ([0], 4, 500), ([0, 1], 4, 50), ([0, 1], 16 << 10, 2):
        groups = {
            backend: dist.new_group(members, backend=backend) for backend in (own, "peerlane")
        }
        x = torch.zeros(size << 8, device=rank.device)

        def reduce(group: dist.ProcessGroup, x: torch.Tensor, calls: int) -> None:
            for _ in range(calls):
                dist.all_reduce(x, group=group)

        calls_here = calls if rank.number in members else 0
        ways: dict[str, Callable[[], object]] = {
            f"all_reduce of {size} KiB in a group of {len(members)}, {backend}": functools.partial(
                reduce, group, x, calls_here
            )
            for backend, group in groups.items()
        }
        compare(rank, ways, options.rounds or 30, calls)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["setup", "batch", "collective"])
    parser.add_argument("--ranks", type=int, default=64, help="of setup")
    parser.add_argument("--mib", type=int, default=1024, help="of a batch")
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    if options.what == "setup":
        return setup(options)
    work = batch if options.what == "batch" else collective
    if not ranks.run(functools.partial(work, options=options), {}, 300):
        raise SystemExit("a rank has failed")


if __name__ == "__main__":
    main()
