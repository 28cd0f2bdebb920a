"""Receives from any rank, batches, tensor subclasses, and the profiler."""

import itertools
import os
import random
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.testing._internal.two_tensor import TwoTensor

import peerlane as pl
from forked import LONG, play, scenario
from peerlane.torch import _batches, _communicator
from peerlane.torch._host_copies import through_host

os.environ["PEERLANE_BLOCKING_WAIT"] = "1"


@scenario(3)
def a_receive_takes_any_rank_s_send(me):
    group = dist.new_group([1, 2])
    if me.rank == 0:
        got = torch.zeros(20, 2, device=me.where)
        works = [dist.irecv(row, tag=7) for row in got]
        dist.barrier()
        dist.barrier()  # They have all been sent by now, with no help from this thread.
        assert all(work.wait() for work in works)
        assert [work._source_rank() for work in works] == got[:, 0].tolist()
        for source in (1, 2):
            assert got[got[:, 0] == source][:, 1].tolist() == list(range(10))
        with pytest.raises(pl.PeerLost):  # Once no rank is left.
            dist.recv(got[0])
        return
    dist.barrier()
    for step in range(10):
        dist.send(x := torch.tensor([me.rank, step], device=me.where).float(), 0, tag=7)
    if me.rank == 1:
        assert dist.recv(x, group=group) == 2 == x[0]
    else:
        dist.send(x, 1, group)
    dist.barrier()


@scenario()
def sends_of_one_tag_keep_their_order_across_devices(me):
    tensors = [
        torch.full([2], k * (1 - me.rank), device=at) for k, at in enumerate([me.where, "cpu"] * 2)
    ]
    me.side.wait(["posted"] if me.rank else [])
    works = [(dist.irecv if me.rank else dist.isend)(x, 1 - me.rank, tag=-1) for x in tensors]
    me.side.set("posted", "")
    assert all(work.wait() for work in works) and [x[0].item() for x in tensors] == [0, 1, 2, 3]
    with pytest.raises(pl.InvalidArgument, match="tag"):
        dist.isend(tensors[0], 1 - me.rank, tag=2**32)


def count_transfers():
    count, post = [0], _communicator.Communicator.post

    def counted(*arguments):
        count[0] += 1
        return post(*arguments)

    _communicator.Communicator.post = counted
    return count


def batch(operation, tensors, other, tags=None):
    pairs = zip(tensors, tags or itertools.repeat(0), strict=False)
    return dist.batch_isend_irecv([dist.P2POp(operation, x, other, tag=tag) for x, tag in pairs])


@scenario()
def two_batches_move_as_lists(me):
    _batches._SECONDS_PER_TENSOR, count, other = 10, count_transfers(), 1 - me.rank
    mine = [torch.full([k], 100.0 * me.rank + k, device=me.where) for k in range(20)]
    for _ in range(3):
        got = [torch.zeros_like(x) for x in mine]
        halves = [(dist.isend, mine), (dist.irecv, got)]
        operations = [dist.P2POp(op, x, other, tag=len(x) % 3) for op, xs in halves for x in xs]
        works = dist.batch_isend_irecv(operations)
        assert all(work.wait() for work in works) and works[-2].result()[0] is got[-2]
        assert all(x.eq(100 * other + len(x)).all() for x in got)
    assert count == [6]


@scenario()
def a_batch_pairs_as_its_single_calls_would(me):
    _batches._SECONDS_PER_TENSOR, other = 0.002, 1 - me.rank
    post = dist.irecv if me.rank else dist.isend

    def numbered(first, count=20):
        return [torch.full([4], (first + k) * other, device=me.where) for k in range(count)]

    def check(works, tensors, expected):
        assert all(work.wait() for work in works)
        assert me.rank == 0 or [x[0].item() for x in tensors] == list(expected)

    # The batches look alike, but the sender's is one turn ahead.
    xs = numbered(1, 21)
    works = [] if me.rank else [post(xs[0], other)]
    works += batch(post, xs[:20] if me.rank else xs[1:], other)
    check(works + ([post(xs[20], other)] if me.rank else []), xs, range(1, 22))
    # Their tags are in another order.
    xs, tags = numbered(1), range(20)
    check(batch(post, xs, other, tags[::-1] if me.rank else tags), xs, range(20, 0, -1))
    # One tensor is received into again and again.
    xs = numbered(1, 1) * 20 if me.rank else numbered(1)
    check(batch(post, xs, other), xs, [20] * 20)
    # The bytes that are sent overlap.
    whole = torch.arange(24, device=me.where) // 2
    xs = numbered(1) if me.rank else [whole[k // 2 * 2 :][:4] for k in range(20)]
    check(batch(post, xs, other), xs, [k // 2 for k in range(20)])
    # One pair disagrees, and fails alone.
    xs = numbered(1)
    xs[5] = xs[5][: 4 - me.rank]
    works = batch(post, xs, other)
    with pytest.raises(pl.SizeMismatch):
        works.pop(5).wait()
    check(works, xs[6:], range(7, 21))


@scenario()
def batches_meet_whatever_comes_whenever(me):
    _batches._SECONDS_PER_TENSOR, count = 100e-6, count_transfers()
    own, common, steps = random.Random(me.rank), random.Random(2), 150
    for step in range(steps):
        mine = [torch.full([2], step * 100 + k, device=me.where) for k in range(32)]
        got = [torch.zeros_like(x) for x in mine]
        halves = [(dist.isend, mine), (dist.irecv, got)]
        operations = [dist.P2POp(op, x, 1 - me.rank) for op, xs in halves for x in xs]
        cut = own.choice([1, 16, 32, 64]) if common.random() < 0.3 else 64
        time.sleep(own.choice([0, 0, 0, 0, 0.005, 0.01]))
        parts = [operations[at : at + cut] for at in range(0, 64, cut)]
        for work in [work for part in parts for work in dist.batch_isend_irecv(part)]:
            work.wait()
        assert torch.stack(got).equal(torch.stack(mine))
    assert 2 * steps < count[0] < 64 * steps  # Both ways were taken.
    dist.barrier()


@scenario()
def coalesced_work_includes_transfers(me):
    x, got = torch.full([2], me.rank + 1.0, device=me.where), torch.zeros(2, device=me.where)
    with dist._coalescing_manager(device=x.device):
        dist.irecv(got, 1 - me.rank)
        time.sleep(0.1 * me.rank)
        dist.isend(x, 1 - me.rank)
    assert got.eq(2 - me.rank).all()
    with dist._coalescing_manager(device=x.device):
        dist.all_reduce(x), dist.all_reduce(got)
    assert x.eq(3).all() and got.eq(3).all()


@scenario()
def host_copies_bring_a_collective_s_results_back(me):
    out, mine = torch.zeros(2, device=me.where), torch.full([1], me.rank + 1.0, device=me.where)
    work = through_host(dist.group.WORLD.allgather_into_tensor_coalesced, ([out], [mine]), {})
    assert work.get_future().wait()[0] is out and out.tolist() == [1, 2]


class Hollow(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, options=None):
        return NotImplemented


@scenario()
def subclasses_send_the_memory_that_they_wrap(me):
    def moved(x):
        (dist.recv if me.rank else dist.send)(x, 1 - me.rank)
        return x

    def fresh(value=7.0):
        return torch.full([2, 3], 0.0 if me.rank else value, device=me.where)

    assert moved(torch.nn.Parameter(fresh())).eq(7).all()
    summed = functional.all_reduce(torch.ones(4, 3, device=me.where), "sum", dist.group.WORLD)[2:]
    assert type(summed) is functional.AsyncCollectiveTensor
    assert moved(fresh() if me.rank else summed).eq(2).all()
    moved(summed if me.rank else fresh())
    assert summed.eq(7 if me.rank else 2).all()
    pair = moved(TwoTensor(fresh(1.0), fresh(2.0)))
    assert pair.a.eq(1).all() and pair.b.eq(2).all()
    mesh = init_device_mesh(me.where, (2,))
    assert moved(DTensor.from_local(fresh(), mesh, [Shard(0)])).to_local().eq(7).all()
    for tensor, words in [
        (Hollow._make_wrapper_subclass(Hollow, [2]), "Hollow has no memory"),
        (FakeTensorMode().from_tensor(torch.zeros(2)), "FakeTensor has no memory"),
        (torch.zeros(2, device="meta"), "Tensor is on meta"),
    ]:
        with pytest.raises(pl.InvalidArgument, match=words):
            moved(tensor)
    with pl.Runtime(["host"]) as own, pytest.raises(pl.InvalidArgument, match="Hollow has no"):
        own.device(0).wrap(Hollow._make_wrapper_subclass(Hollow, [2]))
    assert moved(fresh()).eq(7).all()


@scenario(3)
def a_rank_that_is_lost_after_agreeing_to_a_list_spoils_no_other_s(me):
    _batches._SECONDS_PER_TENSOR = 1
    dist.barrier()
    xs = [torch.full([2], float(me.rank == 0), device=me.where) for _ in range(16)]
    if me.rank != 0:
        works = dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 0) for x in xs])
    else:
        post = _communicator.Communicator.post

        def lose_first(self, half, device, data, rank, *more):
            if rank == 1:
                raise pl.PeerLost("rank1 was lost")
            return post(self, half, device, data, rank, *more)

        with mock.patch.object(_communicator.Communicator, "post", lose_first):
            sends = [dist.P2POp(dist.isend, x, rank) for rank in (1, 2) for x in xs]
            works = dist.batch_isend_irecv(sends)[16:]
    if me.rank != 1:
        assert all(work.wait(LONG) for work in works) and torch.cat(xs).eq(1).all()
    dist.barrier()


@scenario()
def a_future_s_callback_may_wait_for_another(me):
    x = torch.ones(1)
    if me.rank == 0:
        echoed = dist.irecv(x, 1).get_future().then(lambda _: dist.isend(x, 1).get_future().wait())
        me.side.set("chained", "")
        assert echoed.wait()[0].item() == 2
    else:
        me.side.wait(["chained"])
        dist.send(x * 2, 0)
        dist.recv(x, 0)
        assert x.item() == 2


@scenario()
def the_profiler_shows_sends_and_receives(me):
    x = torch.zeros(2, 3, device=me.where)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        for source in (0, None):
            dist.recv(x, source) if me.rank else dist.send(x, 1)
    ours = [event for event in profile.events() if event.name.startswith("peerlane:")]
    operators = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    names = [["send", "send"], ["recv", "recvAnySource"]][me.rank]
    assert [event.name for event in ours] == [f"peerlane:{name}" for name in names]
    assert all(event.is_async and event.input_shapes == [[2, 3]] for event in ours)
    assert operators == [["c10d::send"] * 2, ["c10d::recv_", "c10d::recv_any_source_"]][me.rank]


play()
