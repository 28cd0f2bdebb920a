"""Trains a transformer as a 1F1B pipeline: in one process, or with a stage a torchrun rank."""

import argparse
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

import peerlane as pl
import peerlane.torch
import transformer


def train(
    options: argparse.Namespace,
    model: torch.nn.Module,
    device: pl.Device,
    index: int,
    peers: list[str],
) -> list[float]:
    """Runs one stage. `peers` names each stage's runtime; the last stage returns the losses."""
    where = torch.device(device.info().name.replace("host", "cpu"))
    model = model.to(where)
    update, count = transformer.optimizer(model), options.microbatches
    first, last = index == 0, index == len(peers) - 1
    sent: list[pl.Transfer] = []

    # What goes from stage i to stage j has an id of its own.
    def send(tensor: torch.Tensor, to: int) -> None:
        sent.append(device.send(index << 16 | to, tensor, peer=peers[to], timeout=120))

    def receive(source: int) -> torch.Tensor:
        tensor = torch.empty(options.rows, options.length, options.width, device=where)
        device.receive(source << 16 | index, tensor, peer=peers[source], timeout=120).wait()
        return tensor

    losses = []
    for inputs, targets in transformer.batches(options, where):
        open_passes: deque[tuple[torch.Tensor, torch.Tensor]] = deque()
        total = torch.zeros((), device=where)
        ahead = len(peers) - 1 - index  # Forward passes before the first backward one.
        for turn in range(count + ahead):
            if turn < count:
                x = inputs.chunk(count)[turn] if first else receive(index - 1).requires_grad_()
                y = model(x)
                if last:
                    y = transformer.loss(y, targets.chunk(count)[turn]) / count
                    total += y.detach()
                else:
                    send(y, index + 1)
                open_passes.append((x, y))
            if turn >= ahead:
                x, y = open_passes.popleft()
                y.backward(None if last else receive(index + 1))
                if x.grad is not None:
                    send(x.grad, index - 1)
        while sent:
            sent.pop().wait()
        update.step()
        update.zero_grad()
        losses.append(total.item())
    return losses


def main() -> None:
    parser = transformer.parser(__doc__)
    twice = "cuda:0,cuda:0" if torch.cuda.is_available() else "host,host"
    parser.add_argument("--devices", default=twice, help="in one process, one for each stage")
    options = parser.parse_args()
    launched = "RANK" in os.environ
    with peerlane.torch.init() if launched else pl.Runtime(options.devices.split(",")) as rt:
        size = int(os.environ["WORLD_SIZE"]) if launched else rt.device_count()
        own = [int(os.environ["RANK"])] if launched else list(range(size))
        peers = [peerlane.torch.peer(i) if launched else "" for i in range(size)]
        models = [transformer.stage(options, i, size) for i in own]
        devices = [rt.device(i) for i in range(len(own))]
        with ThreadPoolExecutor(len(own)) as threads:
            stages = [
                threads.submit(train, options, model, device, index, peers)
                for model, device, index in zip(models, devices, own, strict=True)
            ]
            try:
                for done in as_completed(stages):
                    done.result()
            except BaseException:
                rt.close()  # The other stages would wait for the one that failed.
                raise
        if own[-1] == size - 1:
            where = torch.device(devices[-1].info().name.replace("host", "cpu"))
            transformer.check(stages[-1].result(), options, where)


if __name__ == "__main__":
    main()
