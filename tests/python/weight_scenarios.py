"""WeightSync between processes. Names that begin with `slow` are left to tools/check-torch."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import torch
import torch._dynamo  # Else each rank would import it anew.
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import peerlane as pl
from forked import play, scenario
from peerlane.torch import WeightSync
from peerlane.torch._weights import trainer, worker
from weights import fill, shard, whole, wrong_names


def open_runtime(world, name, trainers=(), **options):
    runtime = pl.Runtime(
        ["cuda:0" if world.where == "cuda" else "host"],
        name=name,
        listen=f"unix:{world.folder}/{name}",
        **options,
    )
    for each in trainers:
        runtime.add_peer(each, f"unix:{world.folder}/{each}")
    return runtime


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except pl.Error as error:
        return error
    raise AssertionError("it has succeeded")


def signal_self(number):
    return lambda *_: os.kill(os.getpid(), number)


def after(owner, method, then):
    """Makes each call of that method end with a call of `then`."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments: (original(*arguments), then())[0])


@scenario(size=4, backend="nccl" if "--nccl" in sys.argv else "gloo")
def dtensors_of_every_placement(world):
    """Each rank is a trainer, and a worker with other shards."""
    mesh = init_device_mesh(world.where, (2, 2), mesh_dim_names=("dp", "tp"))
    line, pair = init_device_mesh(world.where, (4,)), DeviceMesh(world.where, [1, 2])
    torch.manual_seed(0)
    # With 5 rows, FSDP2's strided shard is not the one that distribute_tensor makes.
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3), nn.Linear(3, 1), nn.Linear(1, 9))
    model.tied = nn.Linear(3, 1, bias=False)
    model.tied.weight = model[2].weight
    full = {name: each.to(world.where).clone() for name, each in model.state_dict().items()}
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel(), "3": ColwiseParallel()}
    parallelize_module(model.to(world.where), mesh["tp"], styles, src_data_rank=None)
    source = fully_shard(model, mesh=mesh["dp"]).state_dict()
    assert isinstance(source["0.weight"].placements[0], _StridedShard)
    for name, where, placements in [
        ("blocks", mesh, [Shard(0), Shard(1)]),
        ("twice", mesh, [Shard(1), Shard(1)]),
        ("copies", mesh, [Replicate(), Shard(0)]),
        ("in order", mesh, [_StridedShard(0, split_factor=2), Shard(0)]),
        ("strided", line, [_StridedShard(1, split_factor=2)]),
        ("on two", pair, [Shard(0)]),
    ]:
        full[name] = whole(name, (7, 13), 0).to(world.where)
        source[name] = distribute_tensor(full[name], where, placements, src_data_rank=None)

    def spread(tensor):
        return distribute_tensor(tensor, line, [Shard(tensor.ndim - 1)], src_data_rank=None)

    target = {name: spread(torch.zeros_like(each)) for name, each in full.items()}
    target["tied.weight"] = target["2.weight"]
    names = [f"t{rank}" for rank in range(4)]
    with (
        open_runtime(world, names[world.rank]) as own,
        open_runtime(world, f"w{world.rank}", names) as other,
        WeightSync(own, source) as sender,
        WeightSync(other, target, trainers=names) as receiver,
    ):
        partial = DTensor.from_local(torch.ones(2, device=world.where), line, [Partial()])
        refusal = str(error_of(WeightSync, own, {"sum": partial}, name="other"))
        assert "'sum'" in refusal and "Partial" in refusal
        sender.wait_for(4)
        for version in 1, 2:
            reduced = dist.all_reduce(total := torch.ones(1, device=world.where), async_op=True)
            sending = threading.Thread(target=sender.send, args=(version, source))
            sending.start()
            assert receiver.receive(target) == version
            sending.join()
            for name, each in full.items():
                assert torch.equal(target[name].to_local(), spread(each * version).to_local()), name
            for name in source.keys() - {"tied.weight"}:
                source[name].to_local().mul_(2)
            assert reduced.wait() and total.item() == 4
        dist.barrier()


def half(world, rank):
    return {name: shard((64, 48), 0, rank, 2, world.where) for name in "ab"}


def columns(world):
    return {name: shard((64, 48), 1, 1, 3, world.where) for name in "ab"}


@scenario(size=5, backend=None, killed=[3])
def a_worker_dies_in_a_sync_and_rejoins(world):
    """Ranks 0 and 1 are trainers. Rank 4 takes the place of rank 3."""
    if world.rank < 2:
        weights = half(world, world.rank)
        with open_runtime(world, f"t{world.rank}") as rt, WeightSync(rt, weights) as sync:
            sync.wait_for(["w0", "w1"])
            assert sorted(sync.send(1, fill(weights, 1)).updated) == ["w0", "w1"]
            updated, missed = sync.send(2, fill(weights, 2))
            assert updated == ["w0"] and isinstance(missed["w1"], pl.PeerLost)
            assert sync.send(3, fill(weights, 3)) == (["w0"], {})
            world.side.set(f"alone {world.rank}", "")
            sync.wait_for(["w1"])
            assert sorted(sync.send(3, weights, again=True).updated) == ["w0", "w1"]
            assert sorted(sync.send(4, fill(weights, 4)).updated) == ["w0", "w1"]
        return
    if world.rank == 4:
        world.side.wait(["alone 0", "alone 1"])
    weights, trainers = columns(world), ["t0", "t1"]
    with (
        open_runtime(world, "w0" if world.rank == 2 else "w1", trainers) as rt,
        WeightSync(rt, weights, trainers=trainers) as sync,
    ):
        for version in range(3 if world.rank == 4 else 1, 5):
            if (world.rank, version) == (3, 2):
                worker._Source.start = signal_self(signal.SIGKILL)
            assert sync.receive(weights) == version and not wrong_names(weights, version)


@scenario(size=4, backend=None, killed=[1])
def a_trainer_dies_in_a_sync_and_restarts(world):
    """Rank 2 takes the place of rank 1, which dies with its sends posted. Rank 3 is the worker."""
    if world.rank == 3:
        weights, trainers = columns(world), ["t0", "t1"]
        with (
            open_runtime(world, "w", trainers) as rt,
            WeightSync(rt, weights, trainers=trainers) as sync,
        ):
            assert sync.receive(weights) == 1
            after(worker._Source, "start", lambda: world.side.set("begun", ""))
            assert isinstance(error_of(sync.receive, weights), pl.PeerLost)
            assert sync.version is None
            world.side.set("failed", "")
            assert sync.receive(weights) == 3 and not wrong_names(weights, 3)
        return
    if world.rank == 2:
        world.side.wait(["failed"])
    weights = half(world, min(world.rank, 1))
    with open_runtime(world, f"t{min(world.rank, 1)}") as rt, WeightSync(rt, weights) as sync:
        sync.wait_for(1)
        if world.rank < 2:
            sync.send(1, fill(weights, 1))
            if world.rank == 1:
                world.side.wait(["begun"])
                after(trainer._Member, "offer", signal_self(signal.SIGKILL))
            sync.send(2, fill(weights, 2))
        while not sync.send(3, fill(weights, 3), again=True).updated:
            sync.wait_for(1)


def paused_worker(world, limits):
    weights = {"w": torch.zeros(512, 512, device=world.where)}
    options = {"peer_timeout": 1, "limits": limits}
    if world.rank == 0:
        with open_runtime(world, "t", **options) as rt, WeightSync(rt, weights) as sync:
            sync.wait_for(1)
            assert "silent" in str(sync.send(1, fill(weights, 1)).missed["w"])
            fill(weights, 2)  # The optimizer.
            os.kill(int(world.side.get("pid")), signal.SIGCONT)
            while not sync.send(2, weights, again=True).updated:
                sync.wait_for(1)
        return
    world.side.set("pid", str(os.getpid()))
    with (
        open_runtime(world, "w", ["t"], **options) as rt,
        WeightSync(rt, weights, trainers=["t"]) as sync,
    ):
        start = worker._Source.start
        worker._Source.start = lambda *given: (signal_self(signal.SIGSTOP)(), start(*given))
        error_of(sync.receive, weights)
        assert sync.version is None
        worker._Source.start = start
        assert sync.receive(weights) == 2 and not wrong_names(weights, 2)


@scenario(backend=None)
def a_paused_worker_never_takes_a_later_step_for_its_own(world):
    paused_worker(world, {})


@scenario(backend=None)
def slow_a_paused_worker_over_tcp(world):
    paused_worker(world, {"ipc_mappings": 0})


@scenario(backend=None)
def memory_that_is_freed_and_comes_back(world):
    """As offloading does. On a GPU, the new memory may have the address of the old."""
    weights = {"w": torch.zeros(2048, 1024, device=world.where)}
    name, trainers = ("w", ["t"]) if world.rank else ("t", None)
    with (
        open_runtime(world, name, trainers or ()) as rt,
        WeightSync(rt, weights, trainers=trainers) as sync,
    ):
        for version in range(1, 4):
            if world.rank == 0:
                sync.wait_for(1)
                weights["w"].fill_(version)
                assert sync.send(version, weights).updated
            else:
                assert sync.receive(weights) == version and (weights["w"] == version).all()
            weights["w"].untyped_storage().resize_(0)
            torch.cuda.empty_cache()
            weights["w"].untyped_storage().resize_(weights["w"].nbytes)


@scenario(backend=None)
def both_sides_follow_the_current_stream(world):
    if world.where != "cuda":
        return
    types = {"same": torch.float32, "cast": torch.bfloat16 if world.rank else torch.float32}
    weights = {n: torch.zeros(20 << 20, dtype=t, device="cuda") for n, t in types.items()}
    name, trainers = ("w", ["t"]) if world.rank else ("t", None)
    with (
        open_runtime(world, name, trainers or ()) as rt,
        WeightSync(rt, weights, trainers=trainers, cast=bool(trainers)) as sync,
        torch.cuda.stream(torch.cuda.Stream()),
    ):
        torch.cuda.synchronize()
        for version in range(1, 7):
            # The slow side changes. A copy that did not wait for it would be seen.
            torch.cuda._sleep(200_000_000 * (version % 2 == world.rank))
            if world.rank == 0:
                sync.wait_for(1)
                for each in weights.values():
                    each.fill_(version)
                assert sync.send(version, weights).updated
                continue
            before = [each.clone() for each in weights.values()]
            assert sync.receive(weights) == version
            with torch.cuda.stream(torch.cuda.default_stream()):
                assert all((each == version).all() for each in weights.values())
            assert all((each == version - 1).all() for each in before)


SHAPES = {"big": (1024, 512), "cast": (64, 64), "small": (3,)}


def train_for_good(world, limits, count):
    weights = {name: torch.zeros(shape, device=world.where) for name, shape in SHAPES.items()}
    sync = WeightSync(
        open_runtime(world, "t", limits=limits), weights, timeout=0.1 if world.where == "cpu" else 2
    )
    # A float holds these versions, and they differ from those of earlier lives.
    for version in itertools.count(random.randrange(1 << 23)):
        for each in weights.values():
            each.fill_(version)
        count.value += len(sync.send(version, weights).updated)
        time.sleep(0.002)


def serve_for_good(world, limits, count):
    weights = {
        n: shard(s, len(s) - 1, 0, 2, world.where, torch.double if n == "cast" else torch.float)
        for n, s in SHAPES.items()
    }
    rt = open_runtime(world, f"w{world.rank}", ["t"], limits=limits)
    sync = WeightSync(rt, weights, trainers=["t"], cast=True)
    while True:
        with contextlib.suppress(pl.PeerLost, pl.Timeout, pl.Cancelled):
            sync.receive(weights, timeout=0.05)
            count.value += 1
        if sync.version is not None:
            assert all((each.tensor == sync.version).all() for each in weights.values())


def kill_at_random(world, limits):
    """Each rank kills and restarts a process again and again. Rank 1 pauses its own, too."""
    server = multiprocessing.get_context("forkserver")  # This process may have started CUDA.
    server.set_forkserver_preload(["torch", "torch._dynamo", "torch.distributed.fsdp"])
    part, count = serve_for_good if world.rank else train_for_good, server.RawValue("q", 0)
    own = SimpleNamespace(rank=world.rank, where=world.where, folder=world.folder)
    for life in itertools.count(1):
        (process := server.Process(target=part, args=(own, limits, count))).start()
        before = count.value
        while count.value == before and process.is_alive() and world.side.add("done", 0) < 3:
            time.sleep(0.01)  # Each life must get somewhere.
        for _ in range(random.randrange(1, 8)):
            time.sleep(random.random() * 0.2)
            if world.rank == 1:
                os.kill(process.pid, signal.SIGSTOP)
                time.sleep(random.random() * 0.2)
                os.kill(process.pid, signal.SIGCONT)
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        if world.side.add("done", int(life == (3 if world.where == "cuda" else 8))) == 3:
            return


@scenario(size=3, backend=None)
def slow_random_failures(world):
    kill_at_random(world, {})


@scenario(size=3, backend=None)
def slow_random_failures_over_tcp(world):
    kill_at_random(world, {"ipc_mappings": 0})


if __name__ == "__main__":
    play()
