"""PyTorch's own 1F1B schedule over any back end, under torchrun. Nothing here is peerlane's."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import transformer


def main() -> None:
    parser = transformer.parser(__doc__)
    parser.add_argument("--backend", default="peerlane")
    options = parser.parse_args()
    device = transformer.device_of_rank()
    dist.init_process_group(options.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    model = transformer.stage(options, rank, size).to(device)
    update = transformer.optimizer(model)
    stage = PipelineStage(model, rank, size, device)
    schedule = Schedule1F1B(stage, options.microbatches, loss_fn=transformer.loss)
    losses, times = [], []
    for inputs, targets in transformer.batches(options, device):
        start = time.perf_counter()
        parts: list[torch.Tensor] = []
        schedule.step(*([inputs] if rank == 0 else []), target=targets, losses=parts)
        update.step()
        update.zero_grad()
        if parts:
            losses.append(torch.stack(parts).mean().item())
        times.append(time.perf_counter() - start)
    dist.barrier()
    dist.destroy_process_group()
    if losses:
        print(f"{options.backend}: {statistics.median(times) * 1e3:.2f} ms a step")
        transformer.check(losses, options, device)


if __name__ == "__main__":
    main()
