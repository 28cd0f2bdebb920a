"""Two ranks of the back end on a GPU, where wait() only orders a stream."""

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
import peerlane.torch
from peerlane.torch import _batches


def the_host_runs_ahead(rank, store, folder):
    x = torch.full([1 << 20], 5.0 * rank, device="cuda")
    x.mul_(1)
    if rank == 0:
        work = dist.irecv(x, 1)
        work.wait()
        x.mul_(2)
        assert not work.is_completed()
        store.set("ahead", "")
        assert x.eq(10).all()
    else:
        store.wait(["ahead"])
        dist.send(x, 0)
    dist.destroy_process_group()


def a_send_that_was_waited_for_outlives_its_group(rank, store, folder):
    x = torch.full([1000], 1.0 - rank, device="cuda")
    if rank == 0:
        dist.send(x, 1)
        store.set("returned", "")
        return dist.destroy_process_group()
    store.wait(["returned"])
    time.sleep(0.2)
    dist.recv(x, 0)
    assert x.eq(1).all()


def a_wait_with_a_timeout_raises(rank, store, folder):
    work = dist.irecv(torch.zeros(1, device="cuda"), 1 - rank)
    with pytest.raises(pl.Timeout):
        work.wait(timedelta(seconds=0.05))
    dist.barrier()


def an_abort_lets_the_stream_go_on(rank, store, folder):
    if rank == 0:
        dist.recv(torch.zeros(1, device="cuda"), 1)
        dist.group.WORLD.abort()
        torch.cuda.synchronize()
        store.set("aborted", "")
    store.wait(["aborted"])


def a_failure_ends_the_process_before_its_stream_goes_on(rank, store, folder):
    if rank == 1:
        store.wait(["waits"])
        os.kill(os.getpid(), signal.SIGKILL)
    os.dup2(os.open(f"{folder}/said", os.O_WRONLY | os.O_CREAT), 2)
    dist.recv(torch.zeros(1, device="cuda"), 1)
    store.set("waits", "")
    torch.cuda.synchronize()


def the_timeout_starts_when_the_stream_waits(rank, store, folder):
    if rank == 0:
        dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
        work = dist.irecv(torch.zeros(1, device="cuda"), 1)
        time.sleep(0.6)
        assert not work.is_completed()
        os.dup2(os.open(f"{folder}/said", os.O_WRONLY | os.O_CREAT), 2)
        work.wait()
        torch.cuda.synchronize()
    else:
        with pytest.raises(pl.PeerLost):
            dist.recv(torch.zeros(1), 0)


def a_stream_waits_for_a_batch_and_for_any_rank(rank, store, folder):
    _batches._SECONDS_PER_TENSOR = 1
    for step in (1.0, 2.0):  # The first loads kernels, which synchronises.
        xs = torch.full([32, 1000], step * (1 - rank), device="cuda")
        post = dist.irecv if rank else dist.isend
        for work in dist.batch_isend_irecv([dist.P2POp(post, x, 1 - rank) for x in xs]):
            work.wait()
        xs.add_(rank)
        dist.send(xs, 0) if rank else dist.recv(xs)
        assert xs.eq(step + 1).all()
    dist.destroy_process_group()


def tensors_of_the_pool_are_mapped(rank, store, folder):
    with peerlane.torch.init() as rt, torch.cuda.use_mem_pool(peerlane.torch.mem_pool()):
        x = torch.full([3 << 20], 1.0 - rank, device="cuda")
        post = rt.device(0).receive if rank else rt.device(0).send
        assert "maps the" in post(1, x, peer=peerlane.torch.peer(1 - rank)).get().reason
        assert x.eq(1).all()
        dist.barrier()


def run(scenario, rank, folder):
    dist.init_process_group("peerlane", f"file://{folder}/store", timedelta(seconds=40), 2, rank)
    scenario(rank, dist.FileStore(f"{folder}/side", -1), folder)


for scenario, codes in [
    (the_host_runs_ahead, [0, 0]),
    (a_send_that_was_waited_for_outlives_its_group, [0, 0]),
    (a_wait_with_a_timeout_raises, [0, 0]),
    (an_abort_lets_the_stream_go_on, [0, 0]),
    (the_timeout_starts_when_the_stream_waits, [1, 0]),
    (a_stream_waits_for_a_batch_and_for_any_rank, [0, 0]),
    (tensors_of_the_pool_are_mapped, [0, 0]),
    (a_failure_ends_the_process_before_its_stream_goes_on, [1, -9]),
]:
    with tempfile.TemporaryDirectory() as folder:
        ended = forked.exit_codes(functools.partial(run, scenario, folder=folder), 30)
        assert ended == codes, scenario.__name__
        if codes[0] != 0:
            with open(f"{folder}/said") as file:
                said = file.read()
            cause = "'rank1' was lost" if codes[1] else "timed out"
            assert cause in said and "PEERLANE_BLOCKING_WAIT" in said, said
print("all ran")
