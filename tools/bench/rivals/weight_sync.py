"""Times WeightSync between two processes on cuda:0, as compare.py times `tensors`.

It checks every byte. The extra memory is what the whole GPU has lost since both ranks made their
tensors, and so includes their runtimes; then what each rank's runtime and PyTorch account for.
"""

import argparse
import functools
import sys

import compare
import contenders
import torch
from contenders import Move

import peerlane as pl
import ranks
from peerlane.torch import WeightSync

ALLOCATORS = {"sync": {}, "sync-expand": contenders.EXPANDABLE}


def free_bytes(rank: ranks.Rank) -> int:
    rank.exchange()
    free = torch.cuda.mem_get_info()[0] if rank.has_gpu else 0
    rank.exchange()
    return free


class Sync(contenders.Contender):
    extra_memory = ""

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        rank = self.rank
        compare.randomize(tensors, 2)  # Its kernel takes memory too.
        self._free, self._reserved = free_bytes(rank), torch.cuda.memory_reserved()
        self._runtime = pl.Runtime(
            [rank.device.replace("cpu", "host")],
            name=str(rank.number),
            listen=f"unix:{rank.folder}/{rank.number}",
        )
        address = rank.exchange(self._runtime.address())
        self._runtime.add_peer(str(rank.other), "" if self.sends else address)
        weights = {f"weight{n}": each.view(torch.bfloat16) for n, each in enumerate(tensors)}
        sync = WeightSync(self._runtime, weights, trainers=None if self.sends else ["0"])
        versions = iter(range(sys.maxsize))

        def send() -> None:
            if not sync.send(next(versions), weights).updated:
                raise SystemExit("the worker has missed a version")

        def receive() -> None:
            if sync.receive(weights) != next(versions):
                raise SystemExit("the worker has the wrong version")

        if self.sends:
            sync.wait_for(1)
        move = send if self.sends else receive
        for _ in range(compare.WARM_UP):
            move()
        self._note_memory()
        return move

    def _note_memory(self) -> None:
        if not self.rank.has_gpu:
            return
        lost = self._free - free_bytes(self.rank)
        own = torch.cuda.max_memory_reserved() - self._reserved
        own += self._runtime.device(0).memory_usage().device.reserved_bytes
        self.extra_memory = (
            f"; extra GPU memory {lost / compare.MIB:.0f} MiB in all: pools of "
            f"{own / compare.MIB:.0f} at the trainer, and "
            f"{self.rank.exchange(own) / compare.MIB:.0f} at the worker"
        )


def contend(name: str, seconds: float, rank: ranks.Rank) -> None:
    sync = Sync(rank)
    result = compare.measure(sync, "tensors", seconds)
    if rank.number == 0:
        print(f"{name:12}{'tensors':8}{result}{sync.extra_memory}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.3, help="for each row")
    seconds = parser.parse_args().seconds
    failed = [
        name
        for name, environment in ALLOCATORS.items()
        if not ranks.run(functools.partial(contend, name, seconds), environment, 60)
    ]
    sys.exit(f"these have failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
