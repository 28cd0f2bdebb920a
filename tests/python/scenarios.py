"""What befalls two ranks of the back end."""

import functools
import os
import signal
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import forked
import peerlane as pl

SHORT = 0.5  # For `peer_timeout`.


def types_and_layouts(rank, where, store):
    x = torch.full([4], 100.0 - rank, dtype=[torch.bfloat16, torch.half][rank], device=where)
    with pytest.raises(pl.InvalidArgument, match="bfloat16 .* float16"):
        [dist.send, dist.recv][rank](x, 1 - rank)
    assert x.eq(100 - rank).all()
    torch.manual_seed(0)
    for view in (
        torch.randn(3, 1).to(where).expand(3, 100),
        torch.randn(50).to(where).unfold(0, 8, 3),
        torch.randn(4, 4, dtype=torch.cfloat).to(where).imag,
        torch.randn([2] * 10).to(where).permute(*range(9, -1, -1)),
    ):
        got = torch.zeros(view.shape, device=where)
        dist.send(view, 1) if rank == 0 else dist.recv(got, 0)
        assert rank == 0 or got.equal(view)
    dist.barrier()


def a_pause_loses_no_rank_and_no_turn(rank, where, store):
    back = torch.full([1], 7 * rank, device=where)
    if rank == 0:
        works = [dist.isend(torch.tensor([1], device=where), 1), dist.irecv(back, 1)]
        other = int(store.get("pid"))
        os.kill(other, signal.SIGSTOP)
        time.sleep(3 * SHORT)
        os.kill(other, signal.SIGCONT)
        works += [dist.isend(torch.tensor([step], device=where), 1) for step in (2, 3)]
        store.set("resumed", "")
        assert all(work.wait() for work in works) and back.item() == 7
    else:
        store.set("pid", str(os.getpid()))
        store.wait(["resumed"])
        for step in (1, 2, 3):
            dist.recv(got := torch.tensor([0], device=where), 0)
            assert got.item() == step
        dist.send(back, 0)
    dist.barrier()


def a_send_under_way_outlives_its_group(rank, where, store):
    x = torch.full([1 << 22], 1.0 - rank, device=where)
    work = dist.irecv(x, 0) if rank == 1 else None
    dist.barrier()
    if rank == 0:
        dist.isend(x, 1)
    else:
        assert work.wait() and x.eq(1).all()
    dist.destroy_process_group()


def a_late_rank_does_not_satisfy_the_next_barrier(rank, where, store):
    brief = dist.BarrierOptions()
    brief.timeout = timedelta(seconds=0.1)
    if rank == 0:
        with pytest.raises(pl.Timeout):
            dist.group.WORLD.barrier(brief).wait()
        store.set("gave up", "")
        store.wait(["came"])
        second = dist.barrier(async_op=True)
        with pytest.raises(pl.Timeout):
            second.wait(brief.timeout)
        store.set("held", "")
        second.wait()
    else:
        store.wait(["gave up"])
        dist.barrier()
        store.set("came", "")
        store.wait(["held"])
        dist.barrier()


def a_lost_rank_is_not_awaited(rank, where, store):
    x = torch.zeros(1, device=where)
    dist.barrier()
    if rank == 1:
        return dist.destroy_process_group()
    for call in (lambda: dist.recv(x, 1), lambda: dist.send(x, 1), dist.barrier):
        with pytest.raises(RuntimeError, match="rank1") as caught:
            call()
        assert not isinstance(caught.value, pl.Timeout)


def an_abort_does_not_wait_for_a_paused_rank(rank, where, store):
    x = torch.zeros(1 << 20, device=where)
    if rank == 1:
        work = dist.irecv(x, 0)
        dist.barrier()
        store.set("pid", str(os.getpid()))
        store.wait(["aborted"])
        with pytest.raises(pl.Error):
            work.wait()
        return
    dist.barrier()
    os.kill(other := int(store.get("pid")), signal.SIGSTOP)
    try:
        work = dist.isend(x, 1)
        dist.group.WORLD.abort()  # To wait for `peer_timeout` would outlast this test.
        assert work.is_completed() and not work.is_success()
    finally:
        os.kill(other, signal.SIGCONT)
        store.set("aborted", "")


def run(scenario, peer_timeout, rank, folder):
    os.environ["PEERLANE_BLOCKING_WAIT"] = "1"
    url, options = f"file://{folder}/store", {"peer_timeout": peer_timeout}
    dist.init_process_group("peerlane", url, timedelta(seconds=40), 2, rank, pg_options=options)
    where = "cuda" if torch.cuda.is_available() else "cpu"
    scenario(rank, where, dist.FileStore(f"{folder}/side", -1))


for scenario, peer_timeout in [
    (types_and_layouts, 10),
    (a_pause_loses_no_rank_and_no_turn, SHORT),
    (a_send_under_way_outlives_its_group, 10),
    (a_late_rank_does_not_satisfy_the_next_barrier, 10),
    (a_lost_rank_is_not_awaited, SHORT),
    (an_abort_does_not_wait_for_a_paused_rank, 1000),
]:
    with tempfile.TemporaryDirectory() as folder:
        ended = forked.exit_codes(functools.partial(run, scenario, peer_timeout, folder=folder), 60)
        assert ended == [0, 0], scenario.__name__
print("all ran")
