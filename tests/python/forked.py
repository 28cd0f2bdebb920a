"""Ranks that are forked, to import PyTorch only once."""

import functools
import multiprocessing
import os
import re
import sys
import tempfile
import time
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Else asking for a GPU spoils a later fork.
LONG = timedelta(seconds=1000)  # To wait for it would outlast any test.
_scenarios = []


def exit_codes(run, seconds, size=2):
    """Calls `run(rank)` in each, and kills those that take longer than `seconds`."""
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run, args=(rank,)) for rank in range(size)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + seconds
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()
    return [process.exitcode for process in ranks]


def scenario(size=2, backend="peerlane", killed=(), **options):
    """Adds a function for `play`. With a `backend`, each rank has joined its group by the call.

    It gets the `rank`, the `size`, the device `where` tensors go, a `folder`, a `side` store, and
    `join(backend, **options)`.
    """

    def add(function):
        _scenarios.append((function, size, backend, killed, options))
        return function

    return add


def _run(function, size, backend, options, folder, rank):
    def join(backend="peerlane", **options):
        defaults = {"store": dist.FileStore(f"{folder}/store", -1), "timeout": LONG}
        dist.init_process_group(backend, world_size=size, rank=rank, **defaults | options)

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if "--nccl" in sys.argv:  # It lets ranks share a GPU only as if on different machines.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    where = "cuda" if torch.cuda.is_available() else "cpu"
    if where == "cuda":
        torch.cuda.set_device(0)
    if backend:
        join(backend, **options)
    side = dist.FileStore(f"{folder}/side", -1)
    function(
        SimpleNamespace(rank=rank, size=size, where=where, folder=folder, side=side, join=join)
    )
    if dist.is_initialized():
        dist.destroy_process_group()


def play():
    """Runs the scenarios, or those whose names match an argument."""
    patterns, failed = [each for each in sys.argv[1:] if each != "--nccl"] or [""], []
    chosen = [each for each in _scenarios if re.search("|".join(patterns), each[0].__name__)]
    for function, size, backend, killed, options in chosen:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(_run, function, size, backend, options, folder)
            codes = exit_codes(run, 90, size)
        print(f"{function.__name__}: {codes} in {time.monotonic() - start:.1f} s", flush=True)
        if codes != [-9 if rank in killed else 0 for rank in range(size)]:
            failed.append(function.__name__)
    if failed or not chosen:
        sys.exit(f"{len(failed)} of {len(chosen)} failed: {' '.join(failed)}")
    print("all ran")
