"""Takes weights of another type through a small buffer, which PyTorch casts from."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._native import Buffer
from .binding import Binding
from .link import Link
from .plan import Batch, Layout, sizes_of

_SLOTS = 2  # One fills while the other is cast.


class Cast(NamedTuple):
    """One transfer, and the copies that follow it: each one's destination and source."""

    buffer: Buffer
    copies: list[tuple[torch.Tensor, torch.Tensor]]


def slot_bytes(batch: Batch, source: Layout) -> int:
    return sum(math.prod(sizes_of(p.box)) * source[p.name].itemsize for p in batch.pieces)


def make_slots(binding: Binding, size: int) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device=binding.where) for _ in range(_SLOTS)]


def prepare_casts(
    batches: Sequence[Batch], source: Layout, binding: Binding, slots: list[torch.Tensor]
) -> list[Cast]:
    casts = []
    for index, batch in enumerate(batches):
        slot, used, copies = slots[index % _SLOTS], 0, []
        for name, box, _, part in batch.pieces:
            to = binding.view(name, part, box)
            landed = slot[used : (used := used + to.numel() * source[name].itemsize)]
            copies.append((to, landed.view(getattr(torch, source[name].dtype)).view(to.shape)))
        casts.append(Cast(binding.device.wrap(slot[:used]), copies))
    return casts


def run_casts(casts: Sequence[Cast], link: Link, binding: Binding) -> None:
    """A receive starts after the current stream, and so after its slot's last cast."""
    receive = binding.device.receive
    posted = [link.post(receive, cast.buffer) for cast in casts[:_SLOTS]]
    try:
        with torch.inference_mode():  # The weights may have been made in that mode.
            for index, cast in enumerate(casts):
                link.wait(posted[index])
                for to, landed in cast.copies:
                    to.copy_(landed)
                if index + _SLOTS < len(casts):
                    posted.append(link.post(receive, casts[index + _SLOTS].buffer))
    finally:
        if binding.where.type == "cuda":
            torch.cuda.current_stream(binding.where).synchronize()
