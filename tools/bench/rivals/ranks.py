"""Runs a function in two forked processes that share cuda:0, or the CPU."""

import fcntl
import multiprocessing
import os
import socket
import struct
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist

LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}


class Rank:
    """One of the two, and its ways to the other that belong to no contender."""

    def __init__(self, number: int, pipe: Connection, counts: Any, folder: str) -> None:
        self.number, self.other = number, 1 - number
        self.pipe, self.folder, self._counts = pipe, folder, counts
        self.has_gpu = torch.cuda.is_available()
        self.device = "cuda:0" if self.has_gpu else "cpu"
        self.drain: Callable[[], object] = (
            torch.cuda.current_stream().synchronize if self.has_gpu else lambda: None
        )

    def exchange(self, value: Any = None) -> Any:
        """Returns what the other has passed."""
        if self.number == 1:
            theirs = self.pipe.recv()
            self.pipe.send(value)
            return theirs
        self.pipe.send(value)
        return self.pipe.recv()

    def meet(self) -> None:
        """A barrier that spins, so that both leave it within a microsecond."""
        counts = self._counts
        counts[self.number] = own = counts[self.number] + 1
        while counts[self.other] < own:
            if not self.has_gpu:
                os.sched_yield()

    def join_group(self, backend: str) -> None:
        os.environ["NCCL_HOSTID"] = f"rank{self.number}"  # Else NCCL refuses to share a GPU.
        dist.init_process_group(
            backend, f"file://{self.folder}/store", rank=self.number, world_size=2
        )


def leave_the_network() -> None:
    """Gives this process and its children a loopback of their own, and no other interface."""
    if sys.version_info < (3, 12):
        raise SystemExit("a network namespace needs Python 3.12")
    else:
        os.unshare(os.CLONE_NEWNET | (0 if os.geteuid() == 0 else os.CLONE_NEWUSER))
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sh22x", b"lo", up))


def run(work: Callable[[Rank], object], environment: Mapping[str, str], seconds: float) -> bool:
    """False if a rank has failed, or has not ended in time. The caller must not have used CUDA."""

    def begin(number: int, pipe: Connection, counts: Any, folder: str) -> None:
        os.environ.update(LOOPBACK | dict(environment))
        torch.set_num_threads(1)
        try:
            rank = Rank(number, pipe, counts, folder)
            work(rank)
            rank.exchange()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)  # Some contenders take seconds to close.

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        counts = fork.RawArray("q", 2)
        processes = [
            fork.Process(target=begin, args=(number, pipe, counts, folder))
            for number, pipe in enumerate(fork.Pipe())
        ]
        for process in processes:
            process.start()
        wait([process.sentinel for process in processes], seconds)
        for process in processes:
            process.join(2)
            process.kill()
            process.join()
    return all(process.exitcode == 0 for process in processes)
