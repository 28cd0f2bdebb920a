"""Two ranks on cuda:0, with NCCL beside peerlane.

`stuck` fails if a transfer does not end while the early rank sits behind an all_reduce, which the
late rank joins only once its own half has ended.
`calls` times isend and wait with a late partner.
"""

import argparse
import functools
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import peerlane as pl
import ranks

KIB, MIB = 1 << 10, 1 << 20
PATIENCE = 5  # Seconds, after which a transfer counts as stuck.


def distractions(sums: torch.Tensor) -> dict[str, Callable[[], object]]:
    """What the early rank goes on to do. Each but the last waits for the all_reduce."""
    streams = [torch.cuda.Stream() for _ in range(32)]
    # Each first use of a kernel loads it.
    names = (
        "erfinv erfc lgamma digamma sinh cosh tan asin acos atan asinh acosh atanh expm1 log1p "
        "log2 log10 exp2 sinc i0 frac trunc logit rsqrt"
    )
    unused = itertools.product([torch.float, torch.double, torch.half], names.split())

    def new_kernel() -> None:
        dtype, name = next(unused)
        getattr(torch, name)(sums.view(dtype))

    def many_streams() -> None:
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                sums.mul_(2)

    return {
        "new kernel": new_kernel,
        "empty_cache": torch.cuda.empty_cache,
        "synchronize": torch.cuda.synchronize,
        "item": lambda: sums[0].item(),
        "32 streams": many_streams,
    }


def stuck(rank: ranks.Rank) -> None:
    rank.join_group("nccl")
    runtime = pl.Runtime(
        ["cuda:0"], name=str(rank.number), listen=f"unix:{rank.folder}/{rank.number}"
    )
    address = rank.exchange(runtime.address())
    peer, device = str(rank.other), runtime.device(0)
    runtime.add_peer(peer, address if rank.number == 0 else "")
    runtime.send_message(0, b"", peer=peer).get()
    sums = torch.zeros(1024, device="cuda")
    dist.all_reduce(sums)
    sums.mul_(2)
    doings = distractions(sums)
    post = device.send if rank.number == 0 else device.receive
    count = 0
    for route, size, wraps in itertools.product(
        ["ipc", "tcp"], [4 * KIB, 4 * MIB, 128 * MIB, 1024 * MIB], [False, True]
    ):
        tensor = torch.zeros(size // 4, dtype=torch.int32, device="cuda")
        data: Any = device.wrap(tensor) if wraps else tensor
        for early, waits in itertools.product([0, 1], [False, True]):
            if size > 128 * MIB and not waits and not (wraps and route == "ipc"):
                continue
            # The two that keep the driver to themselves, and one of the others.
            for doing in "new kernel", "empty_cache", list(doings)[2 + count // 3 % 3]:
                count += 1
                torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")  # For empty_cache.
                tensor.fill_(count * (rank.number == 0))
                rank.drain()
                rank.meet()
                if rank.number != early:
                    time.sleep(0.01)
                half = post(1, data, peer=peer, route=route)
                if rank.number == early:
                    if waits:
                        half.enqueue_wait(torch.cuda.current_stream())
                    dist.all_reduce(sums)
                    sums.mul_(2)
                    doings[doing]()
                else:
                    if not half.wait_for(PATIENCE):
                        raise SystemExit(
                            f"stuck: {route} {size} {wraps=} {early=} {waits=} {doing}"
                        )
                    dist.all_reduce(sums)
                half.get()
                torch.cuda.synchronize()
                if tensor.ne(count).any():
                    raise SystemExit("wrong bytes")
        del data, tensor
        device.trim()
        rank.exchange()
    if rank.number == 0:
        queues = os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
        print(f"{queues:>2} hardware queues: none of {count} transfers was stuck")


def calls(rank: ranks.Rank) -> None:
    rank.join_group("nccl")
    groups = {"peerlane": dist.new_group(backend="peerlane"), "NCCL": None}
    for size, (name, group) in itertools.product([4 * KIB, 4 * MIB], groups.items()):
        tensor = torch.zeros(size, dtype=torch.uint8, device="cuda")
        times = []
        for _ in range(60):
            rank.drain()
            rank.meet()
            if rank.number == 1:
                time.sleep(0.001)
            start = time.perf_counter()
            work = (dist.irecv if rank.number == 1 else dist.isend)(tensor, rank.other, group)
            assert work is not None
            work.wait()
            times.append(time.perf_counter() - start)
        rank.drain()
        if rank.number == 0:
            micros = statistics.median(times[10:]) * 1e6
            print(f"isend and wait, {size:8} bytes, {name:9}{micros:7.1f} us of the host's time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["stuck", "calls"])
    parser.add_argument("--queues", nargs="+", default=["1", "8", "32"], help="for stuck")
    options = parser.parse_args()
    run = functools.partial(ranks.run, seconds=300)
    if options.what == "calls":
        sys.exit(not run(calls, {}))
    ended = [run(stuck, {"CUDA_DEVICE_MAX_CONNECTIONS": queues}) for queues in options.queues]
    sys.exit(not all(ended))


if __name__ == "__main__":
    main()
