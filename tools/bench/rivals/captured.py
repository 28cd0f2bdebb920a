"""Two pipeline stages on cuda:0, each captured whole into a CUDA graph with its transfers.

`train` is a step of 1F1B on the examples' transformer, with the optimizer. `decode` takes a token
through both stages and back. `echo` only sends --bytes there and back. Each way must give the
values of the first, bit for bit, at every step.
"""

import argparse
import functools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

import ranks

sys.path.insert(0, str(Path(__file__).parent.parent.parent / "examples/torch"))
import transformer

# The back end, and whether the step is captured.
WAYS = {
    "eager": ("peerlane", False),
    "captured": ("peerlane", True),
    "nccl-captured": ("nccl", True),
    "nccl-eager": ("nccl", False),
}
WARM_UP = 3
# Takes the step's number, on the GPU, and returns a value that depends on all that has crossed.
Step = Callable[[Tensor], Tensor]


def exchange(sent: Tensor | None = None, received: Tensor | None = None) -> None:
    halves = (dist.isend, sent), (dist.irecv, received)
    other = 1 - dist.get_rank()
    batch = [dist.P2POp(post, tensor, other) for post, tensor in halves if tensor is not None]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def train(options: argparse.Namespace, model: nn.Module) -> Step:
    count, update = options.microbatches, transformer.optimizer(model)
    texts = torch.stack(
        [torch.stack(each) for each in transformer.batches(options, torch.device(0))]
    )

    def empty() -> Tensor:
        return torch.empty(options.rows, options.length, options.width, device="cuda")

    def first(number: Tensor) -> Tensor:
        inputs = texts.index_select(0, number)[0, 0].chunk(count)
        output, total = model(inputs[0]), torch.zeros((), device="cuda")
        exchange(sent=output.detach())
        for index in range(1, count + 1):
            ahead = model(inputs[index]) if index < count else None
            exchange(None if ahead is None else ahead.detach(), gradient := empty())
            output.backward(gradient)
            total += gradient.abs().sum()
            output = ahead
        update.step()
        update.zero_grad()
        return total

    def last(number: Tensor) -> Tensor:
        targets = texts.index_select(0, number)[0, 1].chunk(count)
        total = torch.zeros((), device="cuda")
        exchange(received=(hidden := empty()))
        for index in range(count):
            loss = transformer.loss(model(hidden.requires_grad_()), targets[index]) / count
            loss.backward()
            total += loss.detach()
            ahead = empty()
            exchange(hidden.grad, ahead if index + 1 < count else None)
            hidden = ahead
        update.step()
        update.zero_grad()
        return total

    return last if dist.get_rank() else first


def decode(options: argparse.Namespace, model: nn.Module) -> Step:
    tokens = torch.arange(options.rows, device="cuda").unsqueeze(1)

    @torch.no_grad()
    def first(number: Tensor) -> Tensor:
        exchange(sent=model((tokens + number) % transformer.TOKENS))
        exchange(received=tokens)
        return tokens.sum()

    @torch.no_grad()
    def last(_: Tensor) -> Tensor:
        exchange(received=(hidden := torch.empty(options.rows, 1, options.width, device="cuda")))
        logits: Tensor = model(hidden)
        exchange(sent=logits.argmax(-1))
        return logits.sum()

    return last if dist.get_rank() else first


def echo(options: argparse.Namespace, _: nn.Module) -> Step:
    data = torch.arange(options.bytes // 4, dtype=torch.int32, device="cuda")

    def step(_: Tensor) -> Tensor:
        if dist.get_rank() == 0:
            exchange(sent=data)
        exchange(received=data)
        data.add_(1)
        if dist.get_rank() == 1:
            exchange(sent=data)
        return data.sum()

    return step


WORKS = {"train": train, "decode": decode, "echo": echo}


def measure(options: argparse.Namespace, work: str, captures: bool, rank: ranks.Rank) -> Tensor:
    """Each step's value, and then the seconds of all."""
    step = WORKS[work](options, transformer.stage(options, rank.number, 2).cuda())
    number = torch.zeros(1, dtype=torch.long, device="cuda")
    values = torch.zeros(options.steps, dtype=torch.double, device="cuda")

    def run() -> None:
        values.index_copy_(0, number, step(number).double().unsqueeze(0))
        number.add_(1)

    for _ in range(WARM_UP):
        run()
    number.zero_()
    repeat: Callable[[], None] = run
    if captures:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
            run()
        repeat = graph.replay
    torch.cuda.synchronize()
    rank.meet()
    start = time.perf_counter()
    for _ in range(options.steps):
        repeat()
    torch.cuda.synchronize()
    rank.meet()
    seconds = time.perf_counter() - start
    return torch.cat([values.cpu(), torch.tensor([seconds])])


def play(options: argparse.Namespace, way: str, folder: str, rank: ranks.Rank) -> None:
    backend, captures = WAYS[way]
    rank.join_group(backend)
    torch.cuda.set_stream(torch.cuda.Stream())
    for work in options.works:
        torch.save(measure(options, work, captures, rank), f"{folder}/{way}-{work}-{rank.number}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS)[:3])
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    sizes = {"layers": 2, "width": 256, "length": 64, "microbatches": 4, "rows": 4}
    for name, default in (sizes | {"bytes": 4096, "steps": 1000, "patience": 300}).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if options.steps < WARM_UP:
        parser.error(f"it needs at least {WARM_UP} steps")
    has_failed = False
    with tempfile.TemporaryDirectory() as folder:

        def results(way: str, work: str) -> Tensor:
            return torch.stack([torch.load(f"{folder}/{way}-{work}-{rank}") for rank in (0, 1)])

        for way in options.ways:
            if not ranks.run(functools.partial(play, options, way, folder), {}, options.patience):
                raise SystemExit(f"{way} has failed, or not ended within --patience seconds")
            for work in options.works:
                own, first = results(way, work), results(options.ways[0], work)
                wrong = int((own != first)[:, :-1].any(0).sum())
                has_failed |= wrong > 0
                print(
                    f"{work:8}{way:16}{own[0, -1] / options.steps * 1e6:10.1f} us a step; "
                    f"{wrong} of {options.steps} steps differ from {options.ways[0]}",
                    flush=True,
                )
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
