"""How WeightSync plans its transfers. Nothing is moved."""

import itertools
import math

import pytest
import torch

import peerlane as pl
from peerlane.torch._weights import plan
from peerlane.torch._weights.placements import Cut, local_ranges
from weights import shard


def llama_70b(rank, ranks, is_worker):
    shapes = {"q": (8192, 8192), "k": (1024, 8192), "v": (1024, 8192), "o": (8192, 8192)}
    shapes |= {"gate": (28672, 8192), "up": (28672, 8192), "down": (8192, 28672)}
    layout = {}
    for layer, (name, shape) in itertools.product(range(80), shapes.items()):
        own = shard(shape, int(is_worker and name in ("o", "down")), rank, ranks, "meta")
        box = tuple((at, at + n) for at, n in zip(own.offset, own.tensor.shape, strict=True))
        part = plan.Part(box, own.tensor.stride())
        layout[f"{layer}.{name}"] = plan.Entry(shape, "bfloat16", 2, (part,), f"{layer}.{name}")
    return layout


@pytest.mark.parametrize("ranks,transfers", [(1, 161), (8, 1)])
def test_the_plan_of_a_70b_model_lists_few_pieces(ranks, transfers):
    worker = llama_70b(3, 8, True)
    trainers = {str(rank): llama_70b(rank, ranks, False) for rank in range(ranks)}
    elements = 0
    for trainer, batches in plan.make_plan(worker, trainers, False).items():
        assert len(batches) == transfers
        for pieces, _ in batches:
            runs = [
                plan.count_runs(p.box, trainers[trainer][p.name].parts[0].strides) for p in pieces
            ]
            assert len(pieces) == 1 or 4 * sum(runs) < 2**20
            elements += sum(math.prod(plan.sizes_of(piece.box)) for piece in pieces)
    assert elements == sum(math.prod(entry.shape) for entry in worker.values()) // 8


def test_replicas_share_the_work():
    layout = llama_70b(0, 1, False)
    shares = [
        sum(math.prod(plan.sizes_of(piece.box)) for piece in batches[0].pieces)
        for batches in plan.make_plan(layout, {"a": layout, "b": layout}, False).values()
    ]
    assert max(shares) < 1.02 * min(shares)


def test_a_trainer_checks_what_it_is_asked_for():
    layout = llama_70b(0, 2, False)
    for name, box, shape in [
        ("0.k", ((500, 513), (0, 8)), [1024, 8192]),
        ("0.k", ((0, 8), (0, 8)), [1024, 8]),
        ("absent", ((0, 8),), [8]),
    ]:
        batch = plan.Batch([plan.Piece(name, box, 0, 0)], False)
        with pytest.raises(pl.InvalidArgument, match=f"of '{name}'"):
            plan.check_batches([batch], {name: shape}, layout)


def test_strided_shards_are_found_as_either_maker_cuts_them():
    def chunk(indices, count, index):
        return [*indices.chunk(count), *[indices[:0]] * count][index]

    unknown = 0
    for length, dp, tp in itertools.product(range(1, 26), (2, 3), (2, 4)):
        indices = torch.arange(length)
        for d, t in itertools.product(range(dp), range(tp)):
            by_fsdp = chunk(chunk(indices, tp, t), dp, d).tolist()
            strided = torch.cat([chunk(chunk(indices, tp, each), dp, d) for each in range(tp)])
            in_order = chunk(strided, tp, t).tolist()
            for held in by_fsdp, in_order:
                found = local_ranges(length, [Cut(dp, d, tp), Cut(tp, t)], len(held))
                if len(by_fsdp) == len(in_order) and by_fsdp != in_order:
                    unknown += 1
                    assert found is None
                else:
                    assert [index for each in found for index in range(*each)] == held
    assert unknown < 20
