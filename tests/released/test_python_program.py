"""A user's Python, written from the manual of 78c9552. It changes only where CHANGELOG.md names a
break."""

import asyncio
import datetime

import numpy as np
import pytest
import torch

import peerlane as pl

SCALE = "__global__ void scale(float* x, float by, int n) { if (n > 0) x[threadIdx.x] *= by; }"


@pytest.fixture(scope="module")
def rt():
    with pl.Runtime(["host", "host"], limits={"staging_bytes": 256 << 20}) as runtime:
        yield runtime


def test_arrays_move_in_logical_order(rt):
    x, y = torch.randn(8, 4), torch.empty(4, 8)
    sent = rt.device(0).send(7, x.T)
    got = rt.device(1).receive(7, y, timeout=datetime.timedelta(seconds=50), route="staged")
    sent.wait()
    got.wait()
    assert y.equal(x.T) and got.get().route == "staged"


def test_a_list_is_one_buffer(rt):
    weights = torch.nn.Linear(3, 2).state_dict()
    flat = rt.device(1).allocate(32)
    rt.device(0).send(1, list(weights.values()))
    rt.device(1).receive(1, flat, timeout=pl.forever)
    viewed = torch.from_dlpack(flat).view(torch.float32)
    assert viewed.equal(torch.cat([weights["weight"].flatten(), weights["bias"]]))
    target = torch.nn.Linear(3, 2).state_dict()
    rt.copy(flat, rt.device(0).wrap(list(target.values()))).get()
    assert target["bias"].equal(weights["bias"])


def test_kernels_take_arrays_and_numbers(rt):
    device, x = rt.device(0), np.arange(4, dtype="f4")
    scale = device.compile(SCALE, "scale", fast_math=True)
    device.launch(scale, pl.Shape(1, 4), x, 2, 4)
    device.launch(scale, pl.Shape(1, 4), device.wrap(x), np.float32(0.25), 4).get()
    assert x.tolist() == [0, 0.5, 1, 1.5]
    y = torch.zeros(4, dtype=torch.bfloat16)
    pl.Builtins(device).unary("negate", "bf16", y + 1, y).get()
    assert y.tolist() == [-1] * 4


def test_views_bytes_and_errors(rt):
    device = rt.device(0)
    pool = device.allocate(b"abcdefgh")
    assert device.read(pool.blocks(2, np.array([3, 0]))).get() == b"ghab"
    device.write(pool.slice(0, 4), np.array([0], "f4"))
    assert device.read(pl.concat([pool.slice(6, 2), pool.slice(0, 1)])).get() == b"gh\0"
    with pytest.raises(pl.Timeout) as caught:
        device.receive(3, pool, timeout=0.001).get()
    assert isinstance(caught.value, pl.Error) and caught.value.code == "timeout"


def test_a_future_outlasts_a_cancelled_await(rt):
    async def poll():
        heard = rt.receive_message(1)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(heard, 0.01)
        await rt.send_message(1, b"hello")
        return await heard

    assert asyncio.run(poll()) == b"hello"


def test_peers_have_a_secret_that_is_text():
    with (
        pl.Runtime(["host"], name="a", listen="tcp://127.0.0.1:0", secret="sécret") as one,
        pl.Runtime(["host"], name="b", secret="sécret", peer_timeout=10) as two,
    ):
        one.add_peer("b")
        two.add_peer("a", one.address())
        y = np.zeros(3, "i8")
        one.device(0).send(1, torch.arange(3), peer="b")
        assert two.device(0).receive(1, y, peer="a").get().route == "ipc"
        assert y.tolist() == [0, 1, 2]
