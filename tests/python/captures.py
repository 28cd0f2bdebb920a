"""Two ranks of the back end on a GPU, whose transfers are captured into CUDA graphs."""

import functools
import gc
import os
import signal
import sys
import tempfile
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import forked
import peerlane as pl
from peerlane.torch import _batches


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph


def keep_stderr(folder):
    os.dup2(os.open(f"{folder}/said", os.O_WRONLY | os.O_CREAT), 2)


def both_send_and_receive_in_any_order(rank, store, folder):
    for order in range(4):
        count = torch.zeros((), dtype=torch.int32, device="cuda")
        wrong = torch.zeros((), dtype=torch.int64, device="cuda")

        def step(order=order, count=count, wrong=wrong):
            count.add_(1)
            for size in (3, 1000, 1 << 19):  # The pool's addresses are used again.
                mine = torch.arange(2 * size, device="cuda").view(2, size) + count
                theirs = torch.empty(size, 2, dtype=torch.int64, device="cuda").T
                batch = [
                    dist.P2POp(dist.isend, mine + rank, 1 - rank),
                    dist.P2POp(dist.irecv, theirs, 1 - rank),
                ]
                for work in dist.batch_isend_irecv(batch[:: 1 if order >> rank & 1 else -1]):
                    work.wait()
                wrong += (theirs != mine + 1 - rank).sum()

        step()
        time.sleep(0.1 * (rank == order % 2))
        graph = captured(step)
        for _ in range(50):
            graph.replay()
        step()  # Eager ones take their own turns.
        graph.replay()
        assert (count.item(), wrong.item()) == (53, 0)
    dist.destroy_process_group()


def a_rank_replays_and_loads_a_kernel_before_the_other_captures(rank, store, folder):
    x = torch.full([1 << 20], 0.5 * rank, device="cuda")
    if rank == 1:
        store.wait(["replayed"])
        time.sleep(0.3)
    graph = captured(lambda: dist.send(x, 0) if rank else dist.recv(x, 1))
    graph.replay()
    store.set("replayed", "")
    assert x.erfinv().isfinite().all() and x.eq(0.5).all()
    dist.destroy_process_group()


def a_long_batch_and_a_blocking_wait(rank, store, folder):
    _batches._SECONDS_PER_TENSOR = 1
    xs = [torch.zeros(100 + i, device="cuda") for i in range(32)]
    post = dist.irecv if rank else dist.isend

    def step():
        for work in dist.batch_isend_irecv([dist.P2POp(post, x, 1 - rank) for x in xs]):
            work.wait(timedelta(seconds=20))

    graph = captured(step)
    for value in (1, 2):
        for i, x in enumerate(xs):
            x.fill_((value + i) * (1 - rank))
        graph.replay()
        assert [x.unique().item() for x in xs] == list(range(value, value + 32))
    dist.destroy_process_group()


def replays_outlive_their_group(rank, store, folder):
    x = torch.full([1000], 1.0 - rank, device="cuda")
    graph = captured(lambda: dist.recv(x, 0) if rank else dist.send(x, 1))
    time.sleep(0.3 * rank)
    for _ in range(3):
        graph.replay()
        time.sleep(0.1 * rank)
    dist.destroy_process_group()
    assert x.eq(1).all()


def a_graph_keeps_its_tensors_and_no_longer(rank, store, folder):
    for _ in range(5):
        x = torch.zeros(1 << 20, device="cuda")
        graph = captured(functools.partial(dist.recv if rank else dist.send, x, 1 - rank))
        storage, before = weakref.ref(x.untyped_storage()), torch.cuda.memory_allocated()
        del x
        gc.collect()
        graph.replay()
        dist.barrier()
        assert torch.cuda.memory_allocated() == before
        del graph
        for _ in range(1000):
            if storage() is None:
                break
            time.sleep(0.01)
        assert torch.cuda.memory_allocated() <= before - (4 << 20)
    dist.destroy_process_group()


def what_cannot_be_captured_is_refused(rank, store, folder):
    x = torch.zeros(1, device="cuda").add_(0)

    def step():
        for call in (dist.barrier, lambda: dist.irecv(x)):
            with pytest.raises(pl.InvalidArgument, match="outside the capture"):
                call()
        x.add_(1)

    captured(step).replay()
    assert x.item() == 1
    dist.barrier()


def mixing_is_refused(rank, store, folder):
    x = torch.zeros(1, device="cuda")
    if rank == 1:
        store.wait(["captured"])
        with pytest.raises(pl.InvalidArgument, match="capture both or neither"):
            dist.isend(x, 0).wait(timedelta(seconds=20))
        return time.sleep(0.5)
    keep_stderr(folder)
    graph = captured(lambda: dist.recv(x, 1))
    store.set("captured", "")
    graph.replay()
    torch.cuda.synchronize()


def a_death_ends_the_process_before_its_replay_goes_on(rank, store, folder):
    x = torch.zeros(1, device="cuda")
    graph = captured(lambda: dist.send(x, 0) if rank else dist.recv(x, 1))
    if rank == 1:
        store.wait(["waits"])
        os.kill(os.getpid(), signal.SIGKILL)
    keep_stderr(folder)
    graph.replay()
    store.set("waits", "")
    torch.cuda.synchronize()


def the_timeout_starts_when_a_replay_waits(rank, store, folder):
    x = torch.zeros(1, device="cuda")
    dist.barrier()
    if rank == 1:
        with pytest.raises(pl.PeerLost):
            dist.recv(torch.zeros(1), 0, tag=1)
        return
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    graph = captured(lambda: dist.isend(x, 1))
    time.sleep(0.5)
    keep_stderr(folder)
    graph.replay()
    torch.cuda.synchronize()


def an_abort_lets_the_replay_go_on(rank, store, folder):
    if rank == 0:
        x = torch.zeros(1, device="cuda")
        graph = captured(lambda: dist.recv(x, 1))
        graph.replay()
        dist.group.WORLD.abort()
        torch.cuda.synchronize()
        store.set("aborted", "")
    store.wait(["aborted"])


def a_replay_after_its_group_is_an_error(rank, store, folder):
    x = torch.zeros(1, device="cuda")
    graph = captured(lambda: dist.send(x, 0) if rank else dist.recv(x, 1))
    graph.replay()
    dist.destroy_process_group()
    graph.replay()
    with pytest.raises(RuntimeError, match="CUDA error"):
        torch.cuda.synchronize()
    os._exit(0)


def run(scenario, rank, folder):
    dist.init_process_group("peerlane", f"file://{folder}/store", timedelta(seconds=20), 2, rank)
    scenario(rank, dist.FileStore(f"{folder}/side", -1), folder)


for scenario, codes, cause in [
    (both_send_and_receive_in_any_order, [0, 0], ""),
    (a_rank_replays_and_loads_a_kernel_before_the_other_captures, [0, 0], ""),
    (a_long_batch_and_a_blocking_wait, [0, 0], ""),
    (replays_outlive_their_group, [0, 0], ""),
    (a_graph_keeps_its_tensors_and_no_longer, [0, 0], ""),
    (what_cannot_be_captured_is_refused, [0, 0], ""),
    (an_abort_lets_the_replay_go_on, [0, 0], ""),
    (a_replay_after_its_group_is_an_error, [0, 0], ""),
    (mixing_is_refused, [1, 0], "capture both or neither"),
    (the_timeout_starts_when_a_replay_waits, [1, 0], "timed out"),
    (a_death_ends_the_process_before_its_replay_goes_on, [1, -9], "'rank1' was lost"),
]:
    if sys.argv[1:] and scenario.__name__ not in sys.argv:
        continue
    with tempfile.TemporaryDirectory() as folder:
        ended = forked.exit_codes(functools.partial(run, scenario, folder=folder), 40)
        assert ended == codes, (scenario.__name__, ended)
        if cause:
            with open(f"{folder}/said") as file:
                said = file.read()
            assert cause in said and "this process ends" in said, said
print("all ran")
