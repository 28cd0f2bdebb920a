"""Times a step of the pipeline example over each way to link two ranks, under torchrun."""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

sys.path.insert(0, str(Path(__file__).parent.parent / "examples/torch"))
import transformer

ROUNDS = 3
# What the schedule calls for each exchange. It waits for all that this returns.
Exchange = Callable[[list[dist.P2POp]], list[Any]]
plainly: Exchange = dist.batch_isend_irecv


def drain() -> None:
    if torch.cuda.is_available():
        torch.cuda.current_stream().synchronize()


def over(group: Any, operations: list[dist.P2POp], tensors: list[torch.Tensor]) -> list[Any]:
    pairs = zip(operations, tensors, strict=True)
    return plainly([dist.P2POp(each.op, tensor, each.peer, group) for each, tensor in pairs])


def through_pinned_memory(gloo: Any, operations: list[dist.P2POp]) -> list[Any]:
    """For Gloo, which cannot send a GPU's tensors. PyTorch keeps pinned blocks for reuse."""
    tensors = [each.tensor.detach() for each in operations]
    on_host = [torch.empty_like(t, device="cpu", pin_memory=True) for t in tensors]
    sends = [i for i, each in enumerate(operations) if each.op is dist.isend]
    for i in sends:
        on_host[i].copy_(tensors[i], non_blocking=True)
    if sends:
        drain()
    works = over(gloo, operations, on_host)

    def wait() -> None:
        for i, work in enumerate(works):
            work.wait()
            if i not in sends:
                tensors[i].copy_(on_host[i], non_blocking=True)

    return [SimpleNamespace(wait=wait)]


def steps(group: Any, exchange: Exchange, options: Any, on: torch.device) -> Iterator[Any]:
    """Trains from the start, and gives each step's seconds and, on the last rank, its loss."""
    rank = dist.get_rank()
    model = transformer.stage(options, rank, 2).to(on)
    update = transformer.optimizer(model)
    stage = PipelineStage(model, rank, 2, on, group=group)
    schedule = Schedule1F1B(stage, options.microbatches, loss_fn=transformer.loss)
    with mock.patch.object(dist, "batch_isend_irecv", exchange):
        for inputs, targets in transformer.batches(options, on):
            start = time.perf_counter()
            parts: list[torch.Tensor] = []
            schedule.step(*([inputs] if rank == 0 else []), target=targets, losses=parts)
            update.step()
            update.zero_grad()
            loss = torch.stack(parts).mean().item() if parts else None
            yield time.perf_counter() - start, loss


def main() -> None:
    parser = transformer.parser(__doc__)
    parser.set_defaults(steps=16)
    options = parser.parse_args()
    if os.environ.get("WORLD_SIZE") != "2":
        parser.error("run it with torchrun --nproc-per-node 2")
    device = transformer.device_of_rank()
    dist.init_process_group("peerlane")
    gloo = dist.new_group(backend="gloo")
    # A stage first sends its shapes over its own group, in tensors on its device. So on a GPU that
    # group cannot be Gloo's.
    ways: dict[str, tuple[Any, Exchange]] = {"peerlane": (None, plainly)}
    if device.type == "cuda":
        nccl = dist.new_group(backend="nccl")
        name = "NCCL on sockets" if "NCCL_HOSTID" in os.environ else "NCCL"
        ways["Gloo, through pinned memory"] = None, functools.partial(through_pinned_memory, gloo)
        ways[name] = nccl, plainly
    else:
        ways["Gloo"] = gloo, plainly
    results: dict[str, list[list[Any]]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (group, exchange) in ways.items():
            results[name].append(list(steps(group, exchange, options, device)))
    dist.barrier()
    rank = dist.get_rank()
    dist.destroy_process_group()
    if rank == 0:
        return
    for name, runs in results.items():
        median = statistics.median(seconds for run in runs for seconds, _ in run[1:])
        print(f"{name:40} {median * 1e3:7.2f} ms a step", flush=True)
        transformer.check([loss for _, loss in runs[-1]], options, device)


if __name__ == "__main__":
    main()
