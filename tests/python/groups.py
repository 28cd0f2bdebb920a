"""How groups are made, share a runtime, and end."""

import ctypes
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import peerlane as pl
import peerlane.torch
from forked import LONG, play, scenario
from peerlane import _native
from peerlane.torch import _communicator
from peerlane.torch._shared_runtime import SharedRuntime

BRIEF = timedelta(seconds=0.2)
os.environ["PEERLANE_BLOCKING_WAIT"] = "1"


def runtime():
    return SharedRuntime._current.runtime


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exchange(me, group=None, other=None):
    other = 1 - me.rank if other is None else other
    mine, got = torch.full([3], me.rank, device=me.where), torch.full([3], -1, device=me.where)
    for work in dist.isend(mine, other, group), dist.irecv(got, other, group):
        work.wait()
    assert got.eq(other).all()


def brief_group():
    group = dist.new_group()
    group.set_timeout(BRIEF)
    return group


@scenario()
def the_timeout_starts_at_the_wait(me):
    group, x = brief_group(), torch.full([1], me.rank, device=me.where)
    if me.rank == 0:
        works = [dist.irecv(x, 1, group), dist.irecv(y := x.clone(), None, group, tag=1)]
        time.sleep(3 * BRIEF.total_seconds())
        assert not any(work.is_completed() for work in works)
        with pytest.raises(pl.Timeout, match="goes on"):
            works[0].wait(timedelta(seconds=0.01))
        me.side.set("polled", "")
        assert all(work.wait(LONG) for work in works) and x.item() == y.item() == 1
        for source in (1, None):
            with pytest.raises(pl.Timeout):
                dist.recv(x, source, group, tag=2)
            with pytest.raises(pl.Timeout):
                dist.irecv(x, source, group, tag=3).get_future().wait()
        with pytest.raises(pl.Timeout, match="rank1"):
            dist.barrier(group)
    else:
        me.side.wait(["polled"])
        for tag in (0, 1):
            dist.isend(x, 0, group, tag).wait(LONG)
    dist.barrier()


@scenario(3, killed=[2], pg_options={"peer_timeout": 1000})
def a_dead_rank_stays_dead_even_if_it_was_never_called(me):
    x = torch.zeros(1, device=me.where)
    if me.rank == 2:
        dist.send(x, 0)
        me.side.wait(["waits"])
        die()
    if me.rank == 0:
        dist.recv(x, 2)
        work = dist.irecv(x, 2)
        me.side.set("waits", "")
        with pytest.raises(pl.PeerLost, match="rank2"):
            work.wait()
        me.side.set("dead", "")
    me.side.wait(["dead"])
    for call in (
        lambda: dist.send(x, 2),
        lambda: dist.recv(x, 2),
        dist.barrier,
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x, 0),
        lambda: dist.broadcast(x, 0, async_op=True).wait(),
    ):
        with pytest.raises(pl.PeerLost, match="rank2"):
            call()
    exchange(me)


@scenario(5, killed=[3])
def a_barrier_tells_all_ranks_which_one_has_died(me):
    if me.rank == 3:
        me.side.wait([f"in {rank}" for rank in (0, 1, 2, 4)])
        die()
    work = dist.barrier(async_op=True)
    me.side.set(f"in {me.rank}", "")
    with pytest.raises(pl.PeerLost, match="rank3"):
        work.wait()
    me.side.set(f"out {me.rank}", "")
    me.side.wait([f"out {rank}" for rank in (0, 1, 2, 4)])


@scenario(5)
def a_barrier_waits_for_all_and_for_earlier_collectives(me):
    for late in range(me.size):
        if me.rank == late:
            me.side.wait([f"{late} held {rank}" for rank in range(me.size) if rank != late])
        work = dist.barrier(async_op=True)
        if me.rank != late:
            time.sleep(0.02)
            assert not work.is_completed()
            me.side.set(f"{late} held {me.rank}", "")
        work.get_future().wait()
    dist.all_reduce(x := torch.ones(1 << 20), async_op=True)
    dist.barrier()
    assert x.eq(me.size).all()


@scenario()
def a_barrier_that_times_out_leaves_gloo_whole(me):
    dist.all_reduce(x := torch.ones(1))
    if me.rank == 0:
        with pytest.raises(pl.Timeout):
            dist.group.WORLD.barrier(timeout=BRIEF).wait()
        me.side.set("timed out", "")
    else:
        me.side.wait(["timed out"])
        dist.barrier()
    dist.barrier()
    dist.all_reduce(x)
    assert x.item() == 4


@scenario()
def a_late_first_collective_keeps_its_caller_s_mode(me):
    with torch.inference_mode():
        both = torch.zeros(2)
        if me.rank == 1:
            me.side.wait(["posted"])
        work = dist.all_gather_into_tensor(both, torch.full([1], me.rank + 1.0), async_op=True)
        me.side.set("posted", "")
        work.wait()
    assert both.tolist() == [1, 2]


@scenario()
def a_broadcast_from_a_rank_that_has_left_fails_at_once(me):
    group, x = dist.new_group(), torch.ones(1)
    dist.all_reduce(x, group=group)
    dist.barrier(group)
    if me.rank == 1:
        group.abort()
    else:
        for call in (dist.recv, dist.broadcast):
            with pytest.raises(pl.PeerLost):
                call(x, 1, group)
    dist.barrier()


@scenario(3)
def a_group_that_ends_fails_its_own_work_and_no_other(me):
    x = torch.zeros(1, device=me.where)
    for end in (dist.destroy_process_group, lambda group: group.abort()):
        group, kept = dist.new_group(), dist.irecv(x.clone(), 1) if me.rank == 0 else None
        if me.rank == 0:
            work = dist.irecv(x, 1, group, tag=1)
            me.side.wait([f"{end.__name__} waits"])
            end(group)
            with pytest.raises(pl.Cancelled, match="destroyed|aborted"):
                work.wait()
            with pytest.raises(pl.ShuttingDown):
                group.send([x], 1, 0).wait()
            me.side.set(f"{end.__name__} done", "")
            kept.wait()
            continue
        # The first time, rank 2 has had no connection by which to be told.
        me.side.wait([f"{end.__name__} done"] if me.rank == 2 else [])
        work = dist.irecv(x, 0, group)
        me.side.set(f"{end.__name__} waits", "")
        with pytest.raises(pl.PeerLost, match="rank0.* this group"):
            work.wait()
        if me.rank == 1:
            dist.send(x, 0)
    dist.barrier()


@scenario(4)
def groups_share_a_runtime_which_connects_on_first_use(me):
    def usage():
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return len(os.listdir("/proc/self/task")), resident

    assert runtime().peers() == []
    me.side.set(f"looked {me.rank}", "")
    me.side.wait([f"looked {rank}" for rank in range(me.size)])
    exchange(me, other=me.rank ^ 1)
    threads, memory = usage()
    groups = [dist.new_group() for _ in range(8)]
    got = [torch.zeros(1, device=me.where) for _ in groups]
    works = [dist.irecv(x, me.rank ^ 1, group) for x, group in zip(got, groups, strict=True)]
    for number in reversed(range(8)):
        dist.send(torch.full([1], float(number), device=me.where), me.rank ^ 1, groups[number])
    assert all(work.wait() for work in works) and torch.cat(got).tolist() == list(range(8))
    if me.where == "cuda":  # The runtime starts a thread for its stages when it first needs one.
        assert usage()[0] < threads + len(groups) // 2
    else:
        assert usage()[0] <= threads and usage()[1] - memory < 8 << 20
    assert [peer.name for peer in runtime().peers()] == [f"rank{me.rank ^ 1}"]


@scenario(3, pg_options={"peer_timeout": 0.2})
def a_first_call_needs_no_python_of_the_other_and_outlasts_its_pause(me):
    x, gate = torch.full([1], me.rank), f"{me.folder}/gate"
    if me.rank == 1:
        os.mkfifo(gate)
        me.side.set("holds", "")
        ctypes.PyDLL(None).open(gate.encode(), os.O_RDONLY)  # It blocks, and keeps the GIL.
    if me.rank == 2:
        me.side.set("pid", str(os.getpid()))
    if me.rank > 0:
        me.side.wait(["called"])
        return dist.send(x, 0)
    me.side.wait(["holds"])
    time.sleep(0.1)
    works = [dist.irecv(x, 1)]
    assert [peer.state for peer in runtime().peers()] == ["connected"]
    os.close(os.open(gate, os.O_WRONLY))
    _communicator._CONNECT_SECONDS = 0.7
    os.kill(paused := int(me.side.get("pid")), signal.SIGSTOP)
    works.append(dist.irecv(y := torch.tensor([0]), 2))
    os.kill(paused, signal.SIGCONT)
    me.side.set("called", "")
    assert all(work.wait() for work in works) and (x.item(), y.item()) == (1, 2)


@scenario(3, backend="gloo")
def runtimes_that_began_in_different_groups_meet(me):
    pairs = [dist.new_group(ranks, backend="peerlane") for ranks in ([0, 1], [1, 2])]
    if me.rank < 2:
        exchange(me, pairs[0])
    dist.barrier()
    dist.destroy_process_group(pairs[0])  # Rank 0's runtime ends with it, and rank 1's stays.
    everyone = dist.new_group(backend="peerlane")
    for other in {0, 1, 2} - {me.rank}:
        exchange(me, everyone, other)
    dist.barrier(everyone)


@scenario()
def the_first_collective_lets_an_asynchronous_caller_go_on(me):
    x, y = torch.ones(2), torch.full([2], float(me.rank))
    if me.rank == 1:
        exchange(me)
    works = [dist.all_reduce(x, async_op=True), dist.broadcast(y, 1, async_op=True)]
    if me.rank == 0:
        exchange(me)
    assert works[0].get_future().wait()[0].tolist() == [2, 2]
    assert works[1].wait() and y.tolist() == [1, 1]
    dist.all_reduce(x)
    assert x.tolist() == [4, 4]


@scenario()
def a_back_end_is_made_by_the_first_collective_of_its_device(me):
    def events(x):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dist.all_reduce(x)
        assert x.item() == 2
        return {event.name for event in profile.events()}

    def has_gloo():
        return any("gloo" in each.read_text() for each in Path("/proc/self/task").glob("*/comm"))

    exchange(me)
    dist.barrier()
    assert not has_gloo()
    own = "nccl" if me.where == "cuda" and "NCCL_HOSTID" in os.environ else "gloo"
    assert f"{own}:all_reduce" in events(torch.ones(1, device=me.where))
    assert has_gloo() == (own == "gloo")
    assert "gloo:all_reduce" in events(torch.ones(1))


@scenario(backend=None)
def a_mixed_string_leaves_the_cpu_to_gloo(me):
    for backend in ("cpu:gloo,cuda:peerlane", "cuda:peerlane,cpu:gloo"):
        me.join(backend, store=dist.FileStore(f"{me.folder}/{backend}", -1))
        for group in dist.group.WORLD, dist.new_group():
            with torch.profiler.profile(
                activities=[torch.profiler.ProfilerActivity.CPU]
            ) as profile:
                (dist.recv if me.rank else dist.send)(
                    x := torch.full([1], 5 - me.rank), 1 - me.rank, group
                )
            assert {"gloo:send", "gloo:recv"} & {event.name for event in profile.events()}
            dist.all_reduce(x, group=group)
            dist.all_reduce(y := x.to(me.where), group=group)
            assert y.item() == 20
            exchange(me, group)
            dist.barrier(group)
        dist.destroy_process_group()
    with pytest.raises(pl.InvalidArgument, match="cpu:gloo,cuda:peerlane"):
        me.join("cpu:peerlane,cuda:nccl")


@scenario(3, backend=None)
def a_store_may_hold_what_earlier_rounds_have_left(me):
    # One round that a rank never joins. Then each rank comes last, with any count of restarts.
    if me.rank < 2:
        with pytest.raises(pl.Timeout, match="did not join"):
            me.join(timeout=BRIEF)
        dist.distributed_c10d._world.group_count = 0  # As in a new process.
    for last in range(me.size):
        me.side.set(f"{last} {me.rank}", "")
        me.side.wait([f"{last} {rank}" for rank in range(me.size)])
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(me.rank * last)
        time.sleep(0.1 * (me.rank == last))
        me.join()
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == me.size
        dist.barrier()
        dist.destroy_process_group()


@scenario(backend=None)
def the_store_holds_no_secret(me):
    used, trust = [], _native._RankCalls.trust
    _native._RankCalls.trust = lambda calls, *pair: (used.append(pair[1]), trust(calls, *pair))
    me.join()
    with peerlane.torch.init(["host"]) as other:
        exchange(me)
        stored = Path(me.folder, "store").read_bytes()
        assert len(set(used)) == 2 and other.address().encode() in stored
        for secret in used:
            forms = secret.encode(), bytes.fromhex(secret), str(int(secret, 16)).encode()
            assert not any(form in stored for form in forms)
        with pl.Runtime(["host"], name="stranger", secret=stored) as stranger:
            stranger.add_peer(f"rank{me.rank}", runtime().address())
            with pytest.raises(pl.Unauthorized):
                stranger.send_message(0, b"", peer=f"rank{me.rank}").get()
        dist.barrier()
    for wrong in (b"short", bytes(32)):
        with pytest.raises(pl.InvalidArgument, match="X25519"):
            _native._KeyPair().secret_with(wrong)


@scenario(backend=None)
def pg_options_are_the_runtime_s(me):
    for wrong, error, words in [
        ({"colour": 1}, TypeError, "colour"),
        ({"name": "x"}, pl.InvalidArgument, "name"),
        ("fast", pl.InvalidArgument, "str"),
        ({"secret": "mine"} if me.rank else {}, pl.InvalidArgument, "rank1 was given a secret"),
    ]:
        with pytest.raises(error, match=words):
            me.join(pg_options=wrong)
    options = {"limits": {"ipc_mappings": 0}, "tls": pl.Tls(), "secret": "ours"}
    me.join(pg_options=options)
    exchange(me, dist.new_group(pg_options=options))
    assert runtime().stats().tcp_bytes > 0 == runtime().stats().ipc_bytes
    with pytest.raises(pl.InvalidArgument, match="peer_timeout"):
        dist.new_group(pg_options={"peer_timeout": 1})
    dist.barrier()


play()
