"""WeightSync with ranks that come, go, close and fall behind."""

import signal
import sys
import threading

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

import peerlane as pl
from peerlane.torch import WeightSync
from peerlane.torch._weights.worker import Worker
from waiting import until
from weight_jobs import WHERE, zeros
from weights import fill, shard, wrong_names

pytestmark = pytest.mark.usefixtures("prefers_gpu")


def test_a_worker_that_does_not_come_is_dropped_and_rejoins(job):
    trainers = job.halves()
    busy, prompt = job.whole(), job.whole("w1")
    job.step(1, trainers, [busy, prompt])
    trainers[0][0]._side._members["w0"].timeout = 0.05  # Only the wait that is meant to fail.
    for updated, missed in job.step(2, trainers, [prompt]):
        assert updated == ["w1"] and "timed out" in str(missed["w0"])
    assert job.step(3, trainers, [prompt]) == [(["w1"], {})] * 2
    with pytest.raises(pl.Timeout):
        busy[0].receive(busy[1], timeout=0)
    assert busy[0].version == 1 and wrong_names(busy[1], 1) == []
    for trainer, _ in trainers:
        assert trainer.wait_for(2, timeout=60) == ["w0", "w1"]
    assert job.step(3, trainers, [busy], again=True) == [(["w1", "w0"], {})] * 2
    assert [rt.stats().failed_turns for rt in job.runtimes.values()] == [0] * 4
    for runtime in job.runtimes.values():
        runtime.device(0).sync()


def test_part_of_a_version_is_no_version(job):
    trainers = job.halves()
    worker, weights = job.whole()
    job.step(1, trainers, [(worker, weights)])
    worker._side._timeout = 0.05
    sent = job.start(trainers[0][0].send, 2, trainers[0][1])
    with pytest.raises(pl.Timeout, match=r"\['t1'\] have not sent version 2"):
        worker.receive(weights, timeout=60)
    assert worker.version is None
    sent.result()


def test_two_trainers_steps_never_make_a_version(job):
    trainers = job.halves()
    worker, weights = job.whole()
    for version, (trainer, own) in enumerate(trainers):
        job.start(trainer.send, version, own)
    with pytest.raises(pl.InvalidArgument, match=r"sends version \d and 't.' version \d"):
        worker.receive(weights)
    assert worker.version is None


def test_a_trainer_that_is_ahead_waits_and_may_leave_first(job):
    (ahead, first), (behind, second) = job.halves()
    worker, weights = job.whole()
    received = job.start(worker.receive, weights)
    ahead.send(1, fill(first, 1))
    sent = job.start(ahead.send, 2, fill(first, 2))
    until(lambda: any(each.side == "send" for each in job.runtimes["t0"].pending()))
    behind.send(1, fill(second, 1))
    assert received.result() == 1 and wrong_names(weights, 1) == []
    received = job.start(worker.receive, weights)
    assert sent.result().updated == ["w0"]
    ahead.close()
    job.runtimes["t0"].close()
    behind.send(2, fill(second, 2))
    assert received.result() == 2 and wrong_names(weights, 2) == []


def test_a_worker_that_joins_within_a_version_waits_for_the_next(job):
    trainers = (early, first), (late, second) = job.halves()
    assert early.send(1, first) == ([], {})
    worker, weights = job.whole()
    received = job.start(worker.receive, weights)
    assert "too late" in str(late.send(1, fill(second, 1)).missed["w0"])
    assert not weights["w"].any()
    late.wait_for(1)
    until(lambda: worker._side._membership and worker._side._membership.is_decided.is_set())
    job.step(2, trainers, [])
    assert received.result() == 2 and wrong_names(weights, 2) == []


def test_a_new_trainer_may_shard_otherwise(job):
    trainers = job.halves()
    worker, weights = job.whole()
    job.step(7, trainers, [(worker, weights)])
    received = job.start(worker.receive, weights)
    for trainer, _ in trainers:
        trainer.close()
    columns = [{"w": shard((8, 4), 1, rank, 2, WHERE)} for rank in range(2)]
    trainers = [(job.trainer(w, f"t{n}"), w) for n, w in enumerate(columns)]
    for trainer, _ in trainers:
        trainer.wait_for(["w0"])
    assert worker.version == 7
    job.step(3, trainers, [])
    assert received.result() == 3 and wrong_names(weights, 3) == []


def test_a_worker_that_loses_one_trainer_keeps_its_version_and_stalls_no_other(job):
    trainers = (first, _), (second, own) = job.halves(timeout=pl.forever)
    worker, weights = job.whole()
    job.step(1, trainers, [(worker, weights)])
    first.close()
    assert "'t0' has ended" in str(second.send(2, fill(own, 2)).missed["w0"])
    with pytest.raises(pl.Timeout, match="'t0' has not answered"):
        worker.receive(weights, timeout=0)
    assert worker.version == 1 and wrong_names(weights, 1) == []


def test_a_worker_that_has_polled_leaves_nothing_in_its_successor_s_way(job):
    trainers = job.halves()
    for version in 1, 2:
        worker, weights = job.whole()
        with pytest.raises(pl.Timeout, match="no trainer has begun"):
            worker.receive(weights, timeout=0)
        job.step(version, trainers, [(worker, weights)])
        worker.close()


def test_answers_to_workers_that_gave_up_do_not_pile_up(job, monkeypatch):
    """Else they would fill `limits.message_bytes`, and no later worker could join."""
    weights, answered, read = {"w": zeros(2)}, set(), Worker._read

    def noted(self, letter, *sender):
        if letter["kind"] == "layout":
            answered.add(letter["link"])
        read(self, letter, *sender)

    monkeypatch.setattr(Worker, "_read", noted)
    job.runtime("t0")
    job.trainers.append("t0")
    for _ in range(3):
        with pytest.raises(pl.Timeout):
            job.worker(weights, timeout=0)
    job.trainer(weights)
    job.worker(weights)
    assert len(answered) == 4


@pytest.mark.parametrize("closed", ["sync", "runtime"])
@pytest.mark.parametrize("side", ["t0", "w0"])
def test_closing_ends_a_call_that_waits(job, side, closed):
    weights = {"w": zeros(2)}
    syncs = {"t0": job.trainer(weights, timeout=pl.forever)}
    syncs["w0"] = job.worker(weights, timeout=pl.forever)
    sync = syncs[side]
    call = job.start(sync.send, 1, weights) if side == "t0" else job.start(sync.receive, weights)
    until(sync._in_use.locked)
    with pytest.raises(pl.InvalidArgument, match="another thread"):
        sync.send(2, weights) if side == "t0" else sync.receive(weights)
    (sync if closed == "sync" else job.runtimes[side]).close()
    assert isinstance(call.exception(), pl.ShuttingDown)


@pytest.mark.parametrize("exits", [False, True])
@pytest.mark.parametrize("side", ["trainer", "worker"])
def test_a_signal_handler_may_close_the_call_that_it_interrupts(job, side, exits):
    weights = {"w": zeros(2)}
    trainer, worker = job.trainer(weights), job.worker(weights)
    sync = trainer if side == "trainer" else worker

    def handle(*_):
        sync.close()
        if exits:
            sys.exit()

    def interrupt():
        until(lambda: trainer.version or worker._side._next_message)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    job.stack.callback(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handle))
    job.start(interrupt)
    with pytest.raises(SystemExit if exits else pl.ShuttingDown):
        sync.send(1, weights) if side == "trainer" else sync.receive(weights)


def test_a_dropped_sync_leaves_and_keeps_nothing(job):
    def threads():
        return sum(each.name == "peerlane-weights" for each in threading.enumerate())

    source, target = {"w": zeros(2)}, {"w": zeros(2)}
    trainer, before = job.trainer(source), threads()
    job.runtime("w0").add_peer("t0", job.runtimes["t0"].address())
    worker = WeightSync(job.runtimes["w0"], target, trainers=["t0"])
    job.step(1, [(trainer, source)], [(worker, target)])
    storage = StorageWeakRef(target.pop("w").untyped_storage())
    del worker
    until(lambda: threads() == before)
    assert "has closed" in str(trainer.send(2, source).missed["w0"])
    until(storage.expired)
    until(lambda: not job.runtimes["w0"].pending())
