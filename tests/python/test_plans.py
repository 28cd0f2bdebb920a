import gc
import weakref

import numpy as np
import pytest
import torch

import peerlane as pl

ADD = "__global__ void add(int* x, int value) { x[threadIdx.x] += value; }"


def test_a_plan_holds_its_arrays_and_runs_on_their_present_values(rt):
    a, b = rt.device(0), rt.device(1)
    add = a.compile(source=ADD, entry="add")
    x, y = np.zeros(4, np.int32), torch.zeros(4, dtype=torch.int32)

    def step():
        a.launch(add, pl.Shape(1, 4), x, 5)
        sent = a.send(1, x)
        b.receive(1, y)
        with pytest.raises(pl.InvalidArgument, match="recorded call"):
            sent.wait()
        assert repr(sent) == "<peerlane.Transfer of a recorded call>"

    plan = rt.record(step)
    assert repr(plan) == "<peerlane.Plan of 3 calls>"
    assert not x.any()
    plan.run().wait()
    x[0] = 100
    assert plan.run().get() is None
    assert y.tolist() == [105, 10, 10, 10]

    held = weakref.ref(x)
    x = None
    gc.collect()
    assert held() is not None
    del plan
    a.trim()
    rt.close()
    gc.collect()
    assert held() is None


def test_an_error_in_the_function_ends_the_recording(rt):
    device, x = rt.device(0), np.zeros(1, np.int32)
    with pytest.raises(ZeroDivisionError):
        rt.record(lambda: (device.fill(x, np.int32(1)), 1 / 0))
    with pytest.raises(pl.InvalidArgument, match="a plan holds only"):
        rt.record(lambda: device.read(x))
    device.fill(x, np.int32(2)).get()
    assert x[0] == 2


def test_a_run_takes_new_blocks_of_the_same_type(peers):
    a, b = peers
    a.expose("pool", np.arange(8, dtype=np.float32))
    remote, device = b.remote("a", "pool").get(), b.device(0)
    target = np.zeros(8, np.float32)
    pool = device.wrap(target)
    source, to = remote.blocks(4, [1, 0]), pool.blocks(4, [1, 0])
    plan = b.record(lambda: device.get(source, to))
    plan.run(views=[(source, remote.blocks(4, [7, 5])), (to, pool.blocks(4, [2, 6]))]).get()
    assert target.tolist() == [0, 0, 7, 0, 0, 0, 5, 0]
    with pytest.raises(pl.InvalidArgument, match="other types"):
        plan.run(views=[(to, device.wrap(np.zeros(2, np.int32)))])
    with pytest.raises(TypeError, match="two Buffers"):
        plan.run(views=[(to, source)])


def test_a_run_pairs_with_plain_calls_and_can_be_cancelled(peers):
    a, b = peers
    x, y = np.arange(4), np.zeros(4, int)
    plan = a.record(lambda: [a.device(0).send(i, x[i : i + 1], peer="b") for i in range(4)])
    run = plan.run()
    for i in reversed(range(4)):
        b.device(0).receive(i, y[i : i + 1], peer="a").get()
    run.get()
    assert (x == y).all()
    run = plan.run()
    assert run.cancel()
    with pytest.raises(pl.Cancelled):
        run.get()


def test_each_run_follows_the_stream_that_is_current_then(needs_gpu):
    with pl.Runtime(["cuda:0", "cuda:0"]) as rt:
        a, b = rt.device(0), rt.device(1)
        add = a.compile(source=ADD, entry="add")
        x, y = torch.zeros(2, 64, dtype=torch.int32, device="cuda")

        def step():
            a.send(1, x)
            b.receive(1, y)
            b.launch(add, pl.Shape(1, 64), y, 1)

        plan = rt.record(step)
        for value, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 2):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(50_000_000)
                x.fill_(10 * value)
                plan.run().wait()
                x.zero_()
                assert (y == 10 * value + 1).all()
