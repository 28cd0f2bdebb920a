"""What WeightSync moves, and what it refuses. weight_scenarios.py has ranks that are processes."""

import itertools
import math
import os
import random
import re
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import peerlane as pl
from peerlane.torch import Slice, WeightSync
from peerlane.torch._weights import link, mailbox, plan
from programs import python
from waiting import until
from weight_jobs import WHERE, zeros
from weights import fill, shard, wrong_names

HERE = Path(__file__).parent
TOOLS = HERE.parent.parent / "tools"
pytestmark = pytest.mark.usefixtures("prefers_gpu")


@pytest.fixture
def receives(monkeypatch):
    """The peer of each transfer that a worker posts."""
    peers, post = [], link.Link.post

    def counted(self, half, buffer):
        if self.peer.startswith("t"):
            peers.append(self.peer)
        return post(self, half, buffer)

    monkeypatch.setattr(link.Link, "post", counted)
    return peers


def random_boxes(shape, generator):
    cuts = [sorted([0, n, *generator.choices(range(n + 1), k=2)]) for n in shape]
    return list(itertools.product(*map(itertools.pairwise, cuts)))


def scattered(box, shape, dtype, generator, arenas):
    """A view with gaps, whose dimensions lie in any order."""
    order = generator.sample(range(len(box)), len(box))
    pads = [generator.randrange(2) for _ in box]
    arena = zeros(*(box[d][1] - box[d][0] + pads[d] for d in order), dtype=dtype)
    view = arena.permute([order.index(d) for d in range(len(box))])[
        tuple(slice(p, None) for p in pads)
    ]
    arenas.append((arena, view))
    return Slice(view, shape, [begin for begin, _ in box])


@pytest.mark.parametrize("route", ["ipc", "tcp"])
def test_any_shards_arrive_in_one_transfer_for_each_pair(job, receives, route):
    job.limits = {"ipc_mappings": 0} if route == "tcp" else {}
    generator, arenas = random.Random(route), []
    sources, targets = [{} for _ in range(3)], [{} for _ in range(2)]
    for name in map(str, range(30)):
        shape = [generator.randrange(1, 9) for _ in range(generator.randrange(4))]
        dtype = generator.choice([torch.float32, torch.bfloat16, torch.int64, torch.uint8])
        for box in random_boxes(shape, generator):
            for weights in generator.sample(sources, generator.choice([1, 1, 2])):
                weights.setdefault(name, []).append(scattered(box, shape, dtype, generator, []))
        for box in random_boxes(shape, generator):
            part = scattered(box, shape, dtype, generator, arenas)
            generator.choice(targets).setdefault(name, []).append(part)
    trainers = [(job.trainer(w, f"t{n}"), w) for n, w in enumerate(sources)]
    workers = [(job.worker(w, f"w{n}"), w) for n, w in enumerate(targets)]
    assert [sync.version for sync, _ in workers] == [None, None]
    for version in 1, 2:
        receives.clear()
        assert job.step(version, trainers, workers) == [(["w0", "w1"], {})] * 3
        assert sorted(receives) == ["t0", "t0", "t1", "t1", "t2", "t2"]
    moved = sum(getattr(job.runtimes[w].stats(), f"{route}_bytes") for w in ("w0", "w1"))
    assert moved == 2 * sum(view.nbytes for _, view in arenas)
    for arena, view in arenas:
        view.zero_()
        assert not arena.any()


def test_separate_projections_fill_a_fused_one_and_the_reverse(job):
    split = {name: zeros(6, 4) for name in "qkv"} | {"gate_up": zeros(4, 12), "unused": zeros(1)}
    qkv, gate_up = zeros(9, 4), zeros(4, 6)
    fused = {n: Slice(qkv[3 * i : 3 * i + 3], (6, 4), (3, 0)) for i, n in enumerate("qkv")}
    fused["gate_up"] = [Slice(gate_up[:, i : i + 3], (4, 12), (0, 2 * i)) for i in (0, 3)]
    job.step(1, [(job.trainer(split), split)], [(job.worker(fused), fused)])
    assert torch.equal(qkv, torch.cat([split[name][3:] for name in "qkv"]))


def test_tied_weights_move_once(job):
    source = dict.fromkeys(["embed", "head"], torch.rand(5, 3, device=WHERE))
    tied = dict.fromkeys(["a name of its own", "head", "embed"], zeros(5, 3))
    untied = {"embed": zeros(5, 3), "head": zeros(5, 3)}
    trainers = [(job.trainer(source), source)]
    job.sync(1, trainers, [(job.worker(tied), tied), (job.worker(untied, "w1"), untied)])
    assert all(torch.equal(each, source["embed"]) for each in [*tied.values(), *untied.values()])
    assert job.runtimes["w0"].stats().ipc_bytes == source["embed"].nbytes


@pytest.mark.parametrize("route", ["ipc", "tcp"])
def test_casts_go_through_a_bounded_buffer(job, monkeypatch, receives, route):
    job.limits = {"ipc_mappings": 0} if route == "tcp" else {}
    monkeypatch.setattr(plan, "CAST_BYTES", 256)
    shapes = {"rows": (21, 10), "long rows": (3, 2, 150), "odd": (3,), "same": (5, 5)}
    sources = [{n: shard(s, 0, rank, 2, WHERE) for n, s in shapes.items()} for rank in range(2)]
    with torch.inference_mode():
        types = dict(
            zip(shapes, [torch.bfloat16, torch.half, torch.double, torch.float], strict=True)
        )
        target = {n: shard(s, len(s) - 1, 1, 2, WHERE, types[n]) for n, s in shapes.items()}
    trainers = [(job.trainer(w, f"t{n}"), w) for n, w in enumerate(sources)]
    workers = [(job.worker(target, cast=True), target)]
    for version in 1, 2:
        job.step(version, trainers, workers, torch.float32)
    assert len(receives) >= 2 * (21 * 5 + 3 * 2 * 75) * 4 / 256


def test_a_cast_takes_several_types_in_one_transfer(job):
    source = fill({"a": zeros(3, dtype=torch.half), "b": zeros(3, dtype=torch.double)}, 1)
    target = {"a": zeros(3), "b": zeros(3)}
    job.sync(1, [(job.trainer(source), source)], [(job.worker(target, cast=True), target)])
    assert all(torch.equal(target[name], source[name].float()) for name in source)


def test_columns_of_many_rows_stay_within_the_limit_on_pieces(job, monkeypatch):
    job.limits = {"view_pieces": 100}
    monkeypatch.setattr(plan, "MAX_RUNS", 100)
    monkeypatch.setattr(plan, "LONE_RUNS", 50)
    shapes = {f"w{n}": (1000 if n < 2 else 30, 6) for n in range(12)}
    source = {name: zeros(*shape) for name, shape in shapes.items()}
    target = {name: shard(shape, 1, 1, 3, WHERE) for name, shape in shapes.items()}
    job.step(1, [(job.trainer(source), source)], [(job.worker(target), target)])


def tied_pair():
    return dict.fromkeys("ab", zeros(4, 4))


@pytest.mark.parametrize(
    "make,cast,text",
    [
        (lambda: {"c": zeros(1)}, False, "no trainer has 'c'"),
        (lambda: {"a": zeros(2, 8)}, False, r"'a' has the shape \[4, 4\] at 't0' and \[2, 8\]"),
        (lambda: {"a": zeros(4, 4).half()}, False, "'a' is float32 .* float16 .*cast=True"),
        (lambda: {"a": zeros(4, 4).int()}, True, "'a' is float32 .* int32 .*only floating"),
        (lambda: {"half": zeros(4, 4)}, False, r"the elements \[2:4, 0:4\] of 'half'"),
        (lambda: {"mixed": zeros(1)}, True, "'mixed' is float32 at 't0' and float16 at 't1'"),
        (tied_pair, False, "'a' and 'b' are one tensor at the worker, but not at 't0'"),
    ],
)
def test_a_mismatch_names_the_tensor_on_both_sides(job, make, cast, text):
    first = {"a": zeros(4, 4), "b": zeros(4, 4), "half": shard((4, 4), 0, 0, 2, WHERE)}
    trainers = (
        job.trainer(first | {"mixed": zeros(1)}),
        job.trainer({"mixed": zeros(1).half()}, "t1"),
    )
    with pytest.raises(pl.InvalidArgument, match=text):
        job.worker(make(), cast=cast)
    for trainer in trainers:
        with pytest.raises(pl.InvalidArgument, match=f"'w0'.*{text}"):
            trainer.wait_for(["w0"])


def test_bad_weights_are_refused_by_name(job):
    matrix, freed = zeros(4, 4), zeros(4)
    freed.untyped_storage().resize_(0)
    job.trainer({"a": matrix})
    for weights, text in [
        ({"a": None}, "in 'a': it is a NoneType"),
        ({"a": []}, "in 'a': a list must hold"),
        ({"a": torch.zeros(2, device="meta")}, "in 'a': it has no memory"),
        ({"a": freed}, "in 'a': it has no memory"),
        ({"a": matrix.to_sparse()}, "in 'a': .* not a dense array"),
        ({"a": matrix.cfloat().conj()}, "in 'a': its memory is not its value"),
        ({"a": Slice(matrix, (4, 6), (0, 3))}, r"in 'a': .* offset \[0, 3\] is no slice"),
        ({"a": Slice(matrix, (4, 4), (0,))}, "in 'a': .* is no slice"),
        ({"a": Slice(matrix, (4, 4), 0)}, "in 'a': .* sequences of integers"),
        ({"a": [Slice(matrix, (n, 4), (0, 0)) for n in (4, 5)]}, "in 'a': its slices differ"),
        ({"a": matrix[:, :3], "b": matrix[:, 2:], "c": zeros(1)}, "of 'a' and 'b' share memory"),
        ({"a": matrix, "b": matrix.T}, "of 'a' and 'b' share memory"),
        ({"a": zeros(4).expand(4, 4)}, "of 'a' share memory"),
        ({}, "empty"),
    ]:
        with pytest.raises(pl.InvalidArgument, match=text):
            job.worker(weights)


def test_bad_calls_are_refused(job):
    source, target = {"w": zeros(2)}, {"w": zeros(2)}
    trainer, worker = job.trainer(source), job.worker(target)
    job.step(5, [(trainer, source)], [(worker, target)])
    for call, error, text in [
        (lambda: trainer.send(5, source), pl.InvalidArgument, "does not follow version 5"),
        (lambda: trainer.send(4, source, again=True), pl.InvalidArgument, "does not follow"),
        (lambda: trainer.send(2**63, source), pl.InvalidArgument, "64 bits"),
        (lambda: trainer.send(6.0, source), TypeError, "integer"),
        (lambda: trainer.send(6, [source["w"]]), TypeError, "a dict"),
        (lambda: trainer.send(6, {"w": zeros(3)}), pl.InvalidArgument, r"'w' was .*\[2\].*\[3\]"),
        (lambda: trainer.send(6, source | {"x": zeros(1)}), pl.InvalidArgument, "'x' was absent"),
        (lambda: worker.receive({"w": zeros(2).int()}), pl.InvalidArgument, "'w' was .* int32"),
        (lambda: worker.receive(target, timeout=math.nan), pl.InvalidArgument, "timeout"),
        (lambda: worker.send(6, target), pl.InvalidArgument, "is for a trainer"),
        (lambda: trainer.receive(source), pl.InvalidArgument, "is for a worker"),
        (lambda: trainer.wait_for("w0"), TypeError, "a list"),
        (lambda: trainer.wait_for(2, timeout=0), pl.Timeout, r"joined are \['w0'\]"),
        (lambda: job.trainer(source), pl.InvalidArgument, "a trainer of .* already"),
        (lambda: job.worker(target), pl.InvalidArgument, "a worker of .* already"),
        (lambda: job.trainer(source, cast=True), pl.InvalidArgument, "the worker that casts"),
        (lambda: job.worker(target, trainers=[]), pl.InvalidArgument, "empty"),
        (lambda: job.worker(target, trainers=["t0"] * 2), pl.InvalidArgument, "twice"),
        (lambda: job.worker(target, "w1", trainers=["nobody"]), pl.NotFound, "nobody"),
        (lambda: job.worker(target, name="other", timeout=0.05), pl.Timeout, "'t0' has not"),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert worker.version == 5
    job.step(6, [(trainer, source)], [(worker, target)])


def test_a_wrong_secret_is_an_error_and_no_wait():
    weights = {"w": zeros(1)}
    devices = [WHERE.replace("cpu", "host")]
    with (
        pl.Runtime(devices, name="t", listen="tcp://127.0.0.1:0", secret="one" * 8) as trainer,
        pl.Runtime(devices, name="w", secret="two" * 8) as worker,
    ):
        worker.add_peer("t", trainer.address())
        with pytest.raises(pl.Unauthorized):
            WeightSync(worker, weights, trainers=["t"], timeout=pl.forever)


def test_replaced_storage_is_followed_on_both_sides(job):
    model, first = torch.nn.Linear(4, 4, device=WHERE), {"weight": zeros(4, 4), "bias": zeros(4)}
    trainer, worker = job.trainer(model.state_dict()), job.worker(first)
    job.step(1, [(trainer, model.state_dict())], [(worker, first)])
    model.weight.data = zeros(4, 4)
    second = {"bias": zeros(4), "weight": zeros(4, 4).T}
    with pytest.raises(pl.Timeout):
        worker.receive(second, timeout=0)
    assert worker.version is None
    job.step(2, [(trainer, model.state_dict())], [(worker, second)])
    assert wrong_names(first, 1) == []

    model.weight.data = model.weight.data.T  # Other elements, at the same address.
    job.step(3, [(trainer, model.state_dict())], [(worker, second)])

    second["weight"].untyped_storage().resize_(0)
    with pytest.raises(pl.InvalidArgument, match="in 'weight': it has no memory"):
        worker.receive(second)


@pytest.mark.parametrize("side", ["trainer", "worker"])
def test_a_change_that_is_seen_only_during_the_copy_is_never_whole(job, side):
    source, target = {"w": zeros(4, 4)}, {"w": zeros(4, 4)}
    trainer, worker = job.trainer(source), job.worker(target)
    job.step(1, [(trainer, source)], [(worker, target)])
    changed = {"w": source["w"].view(torch.int32)} if side == "trainer" else source
    sent = job.start(trainer.send, 2, changed)
    if side == "trainer":
        with pytest.raises(pl.Error):
            worker.receive(target, timeout=0.2)
        assert "'w' was" in str(sent.exception())
    else:
        with pytest.raises(pl.InvalidArgument, match="'w' has changed"):
            worker.receive(target := {"w": target["w"].T})
        assert worker.version is None
        sent.result()
    assert worker.version != 2
    received = job.start(worker.receive, target)
    while not trainer.send(3, fill(source, 3), again=True).updated:
        trainer.wait_for(1)
    assert received.result() == 3 and wrong_names(target, 3) == []


def test_without_hold_no_tensor_is_kept(job):
    source, target = {"w": zeros(4)}, {"w": zeros(4)}
    trainer, worker = job.trainer(source, hold=False), job.worker(target, hold=False)
    for version in 1, 2:
        job.step(version, [(trainer, source)], [(worker, target)])
        storages = [StorageWeakRef(each["w"].untyped_storage()) for each in (source, target)]
        source["w"], target["w"] = zeros(4), zeros(4)
        until(lambda storages=storages: all(each.expired() for each in storages))


def test_a_rank_may_hold_nothing(job):
    sources = [{"w": shard((1, 2), 0, rank, 2, WHERE)} for rank in range(2)]
    targets = [{"w": shard((1, 2), 1, rank, 3, WHERE)} for rank in (1, 2)]
    trainers = [(job.trainer(w, f"t{n}"), w) for n, w in enumerate(sources)]
    workers = [(job.worker(w, f"w{n}"), w) for n, w in enumerate(targets)]
    assert job.step(1, trainers, workers) == [(["w0", "w1"], {})] * 2


def test_one_runtime_has_several_syncs_and_both_sides(job):
    sources, targets = [{"w": zeros(3)} for _ in "ab"], [{"w": zeros(3)} for _ in "ab"]
    trainers = [(job.trainer(w, name=n), w) for n, w in zip("ab", sources, strict=True)]
    workers = [(job.worker(w, "t0", name=n), w) for n, w in zip("ab", targets, strict=True)]
    job.step(1, trainers[:1], workers[:1])
    job.step(2, trainers[1:], workers[1:])
    assert wrong_names(targets[0], 1) == []


def test_a_plan_may_take_many_messages(job, monkeypatch):
    monkeypatch.setattr(mailbox, "_PART_BYTES", 16)
    job.step(1, job.halves(), [job.whole()])


def test_ranks_that_are_processes():
    assert "all ran" in python(HERE / "weight_scenarios.py", "^(?!slow)")


def test_on_a_gpu_it_works_beside_nccl(needs_gpu):
    assert "all ran" in python(HERE / "weight_scenarios.py", "--nccl", "dtensors")


@pytest.mark.slow
@pytest.mark.parametrize("scenarios", ["^slow.*failures$", "^slow.*tcp$"])
def test_ranks_that_fail_at_random(scenarios):
    assert "all ran" in python(HERE / "weight_scenarios.py", scenarios)


@pytest.mark.slow
def test_the_benchmark_checks_its_bytes():
    assert python(TOOLS / "bench/rivals/weight_sync.py", "--seconds=0").count("us to prepare") == 2


@pytest.mark.slow
def test_workers_give_the_logits_of_a_model_of_hugging_face_s():
    on_cpus = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = python(TOOLS / "examples/torch/sync_weights.py", "--steps=2", env=on_cpus)
    assert re.findall(r"step (\d) .* are equal", output) == ["1", "2"]
