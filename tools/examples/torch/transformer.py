"""The model and the data of the pipeline examples, and its training on one device."""

import argparse
import itertools
import os
from collections.abc import Iterator

import torch
from torch import Tensor, nn

TOKENS = 64


def parser(description: str | None) -> argparse.ArgumentParser:
    """The defaults are small on `host`, and larger on a GPU."""
    gpu = torch.cuda.is_available()
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--layers", type=int, default=4)
    result.add_argument("--width", type=int, default=512 if gpu else 64)
    result.add_argument("--length", type=int, default=128 if gpu else 8)
    result.add_argument("--microbatches", type=int, default=8 if gpu else 4)
    result.add_argument("--rows", type=int, default=4, help="of each microbatch")
    result.add_argument("--steps", type=int, default=100 if gpu else 8)
    return result


def device_of_rank() -> torch.device:
    """Under torchrun: this rank's GPU, which it makes the current one; or the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    local = int(os.environ["LOCAL_RANK"])
    device = torch.device("cuda", local % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only as if on different machines, over sockets.
        os.environ.update(NCCL_HOSTID=f"rank{local}", NCCL_SOCKET_IFNAME="lo")
    return device


class Block(nn.Module):
    """Attention is written out, since the fused kernels do not repeat their gradients exactly."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        wide = nn.Linear(width, 4 * width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), wide, nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 8, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT / q.shape[-1] ** 0.5
        scores = scores + torch.full_like(scores[0, 0], -torch.inf).triu(1)
        x = x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x.add(self.mlp(x))


def stage(options: argparse.Namespace, index: int, count: int) -> nn.Module:
    """One of `count` consecutive parts of the same model."""
    if not 1 <= count <= min(options.layers, options.microbatches):
        raise SystemExit(f"{count} stages need as many layers and microbatches")
    torch.manual_seed(0)
    layers: list[nn.Module] = [Block(options.width) for _ in range(options.layers)]
    layers[0] = nn.Sequential(nn.Embedding(TOKENS, options.width), layers[0])
    layers[-1] = nn.Sequential(layers[-1], nn.Linear(options.width, TOKENS))
    return nn.Sequential(*layers[len(layers) * index // count : len(layers) * (index + 1) // count])


def optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.02)


def batches(options: argparse.Namespace, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Sequences that count up, and their next tokens."""
    random = torch.Generator().manual_seed(1)
    for _ in range(options.steps):
        start = torch.randint(TOKENS, (options.microbatches * options.rows, 1), generator=random)
        text = ((start + torch.arange(options.length + 1)) % TOKENS).to(device)
        yield text[:, :-1].contiguous(), text[:, 1:].contiguous()


def loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def losses_on_one_device(options: argparse.Namespace, device: torch.device) -> Iterator[float]:
    model = stage(options, 0, 1).to(device)
    update, count = optimizer(model), options.microbatches
    for inputs, targets in batches(options, device):
        total = torch.zeros((), device=device)
        for x, y in zip(inputs.chunk(count), targets.chunk(count), strict=True):
            part = loss(model(x), y) / count
            part.backward()
            total += part.detach()
        update.step()
        update.zero_grad()
        yield total.item()


def check(losses: list[float], options: argparse.Namespace, device: torch.device) -> None:
    """Exits with an error unless the loss fell, and at each step is that of one device."""
    pairs = itertools.zip_longest(losses, losses_on_one_device(options, device))
    gaps = torch.tensor([abs(ours - theirs) for ours, theirs in pairs])
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}, within {gaps.max():.1e} of one device")
    if not (gaps.max() <= 1e-4 and losses[-1] < losses[0]):
        raise SystemExit("the loss must fall, and match within 1e-4")
