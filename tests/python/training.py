"""PyTorch's ways to train in parallel, each on a group that has had no collective yet."""

import copy
import os
import signal

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

from forked import play, scenario


def check_training(me, parallelize, replica, replicas):
    """Its weights must become those of one model that sees the data of all replicas."""
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).to(me.where)
    data = torch.randn(3, replicas, 5, 4).to(me.where)
    model = parallelize(copy.deepcopy(whole))
    for each, batches in (whole, data), (model, data[:, replica]):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.5, foreach=False)
        for batch in batches:
            each(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for ours, expected in zip(model.parameters(), whole.parameters(), strict=True):
        assert_close(ours.full_tensor() if isinstance(ours, DTensor) else ours, expected)


@scenario()
def ddp(me):
    for options in ({}, {"find_unused_parameters": True}):
        wrap = lambda model: nn.parallel.DistributedDataParallel(model, **options)  # noqa: B023, E731
        check_training(me, wrap, me.rank, me.size)


@scenario(killed=[1])
def ddp_names_a_rank_that_has_died(me):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    dist.barrier()
    if me.rank == 1:
        me.side.wait(["waits"])
        os.kill(os.getpid(), signal.SIGKILL)
    work = dist.barrier(async_op=True)
    me.side.set("waits", "")
    for call in (work.wait, model(torch.ones(2)).sum().backward):
        with pytest.raises(RuntimeError, match="rank1"):
            call()


@scenario()
def fsdp2(me):
    mesh = init_device_mesh(me.where, (2,))
    check_training(me, lambda model: fully_shard(model, mesh=mesh), me.rank, me.size)


@scenario(4)
def fsdp2_with_tensor_parallelism_on_a_2d_mesh(me):
    mesh = init_device_mesh(me.where, (2, 2), mesh_dim_names=("data", "tensor"))

    def parallelize(model):
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"])

    check_training(me, parallelize, mesh["data"].get_local_rank(), 2)
    assert dist.get_backend(mesh["tensor"].get_group()) == "peerlane"


@scenario()
def dtensor(me):
    mesh, whole = init_device_mesh(me.where, (2,)), torch.arange(16.0, device=me.where).view(4, 4)
    rows = DTensor.from_local(whole.chunk(2)[me.rank], mesh, [Shard(0)])
    assert_close(rows.redistribute(mesh, [Shard(1)]).to_local(), whole.chunk(2, 1)[me.rank])
    assert_close(rows.redistribute(mesh, [Replicate()]).to_local(), whole)
    parts = DTensor.from_local(whole, mesh, [Partial()])
    assert_close(parts.redistribute(mesh, [Shard(0)]).full_tensor(), 2 * whole)


@scenario()
def functional_collectives_also_compiled(me):
    def mixed(x, group):
        x = functional.all_gather_tensor(functional.all_reduce(x, "sum", group), 0, group)
        x = functional.reduce_scatter_tensor(x, "sum", 0, group)
        x = functional.all_to_all_single(x, None, None, group) + 1
        dist.all_reduce(x, group=group)
        return x

    x = torch.tensor([1.0, 2.0], device=me.where)
    for function in (mixed, torch.compile(mixed, fullgraph=True, backend="aot_eager")):
        assert function(x, dist.new_group()).tolist() == [14, 14]
    operators, out = torch.ops._c10d_functional, torch.zeros(4, device=me.where)
    operators.all_gather_into_tensor_out(x, 2, dist.new_group().group_name, out=out)
    assert operators.wait_tensor(out).tolist() == [1, 2, 1, 2]


@scenario()
def compiled_code_around_a_send(me):
    def blocking(x, group):
        (dist.recv if me.rank else dist.send)(y := x.sin(), 1 - me.rank, group)
        return y + dist.get_world_size(group)

    def batched(x, group):
        post = dist.irecv if me.rank else dist.isend
        for work in dist.batch_isend_irecv([dist.P2POp(post, y := x.sin(), 1 - me.rank, group)]):
            work.wait()
        return y + 2

    for function in (blocking, batched):
        compiled = torch.compile(function, backend="aot_eager")
        for step, group in enumerate([dist.new_group(), None, dist.new_group()], 1):
            x = torch.full([4], float(step), device=me.where)
            assert_close(compiled(x * (1 - me.rank), group), x.sin() + 2)


@scenario()
def checkpoints_also_asynchronous(me):
    mesh = init_device_mesh(me.where, (2,))

    def state(value):
        return {"w": DTensor.from_local(torch.full([2], value, device=me.where), mesh, [Shard(0)])}

    checkpoint.async_save(state(me.rank + 1.0), checkpoint_id=f"{me.folder}/1").result()
    checkpoint.save(state(me.rank + 2.0), checkpoint_id=f"{me.folder}/2")
    for first in (1, 2):
        checkpoint.load(loaded := state(0.0), checkpoint_id=f"{me.folder}/{first}")
        assert loaded["w"].full_tensor().tolist() == [first, first, first + 1, first + 1]


play()
