import asyncio
import contextlib
import queue
import sys
import time

import numpy as np
import pytest
import torch

import peerlane as pl


def test_arrays_are_exposed_as_they_are_and_keep_their_type(peers):
    a, b = peers
    matrix = np.arange(48, dtype=np.float32).reshape(6, 8)
    exposure = a.expose("m", matrix.T, writable=True)
    remote, device = b.remote("a", "m").get(), b.device(0)
    assert (remote.peer(), remote.name(), remote.size()) == ("a", "m", 192)
    assert (remote.writable(), remote.incarnation()) == (True, 1)
    assert repr(remote) == "<peerlane.Remote 'm' of 'a': 192 bytes>"
    columns = np.zeros((2, 6), np.float32)
    assert device.get(remote.blocks(24, np.array([5, 1])), columns).get().bytes == 48
    assert (columns == matrix.T[[5, 1]]).all()
    pieces = pl.concat([remote.ranges([4, 48], torch.tensor([4, 8])), remote.slice(0, 4)])
    device.put(np.full(4, -1, np.float32), pieces, notify=(7, b"done")).get()
    assert np.flatnonzero(matrix.T == -1).tolist() == [0, 1, 12, 13]
    told = a.receive_message(7, peer=pl.any_peer, timeout=0).get()
    assert told == pl.Message(memoryview(b"done"), "b", 1)

    with pytest.raises(pl.InvalidArgument, match="float32.*int32"):
        device.get(remote.slice(0, 8), np.zeros(2, np.int32))
    with pytest.raises(TypeError, match="notify"):
        device.get(remote.slice(0, 48), columns, notify=b"done")
    with pytest.raises(TypeError, match="ranges: the sizes"):
        remote.ranges([0], [-1])
    with pytest.raises(pl.InvalidArgument, match="read-only"):
        a.expose("text", b"abc", writable=True)
    exposure.withdraw().get()
    with pytest.raises(pl.NotFound, match="withdrawn"):
        device.get(remote.slice(0, 48), columns).get()


def test_a_state_dict_is_exposed_with_its_keys_and_ties(peers):
    def tied(fill):
        weight = fill(3, 2)
        return {"in": weight, "out": weight, "bias": fill(2).half()}

    a, b = peers
    source, target = tied(torch.randn), tied(torch.zeros)
    a.expose("weights", source)
    remote = b.remote("a", "weights").get()
    b.device(0).get(remote, target).get()
    assert all(torch.equal(source[key], target[key]) for key in source)
    with pytest.raises(pl.InvalidArgument, match="'bias'"):
        b.device(0).get(remote, {"in": target["in"], "out": target["in"]})


def test_a_withdrawal_lets_go_of_the_array(rt):
    array = bytearray(8)
    exposure = rt.expose("x", array)
    with pytest.raises(BufferError):
        array.clear()
    exposure.withdraw().get()
    deadline = time.monotonic() + 20
    while array:  # Another thread lets go of it, and the next call releases it.
        assert time.monotonic() < deadline
        rt.device(0).allocate(0)
        with contextlib.suppress(BufferError):
            array.clear()


def test_on_peer_tells_of_comings_and_goings(peers):
    a, b = peers
    news = queue.Queue()
    subscription = a.on_peer(lambda peer: news.put((peer.name, peer.state, peer.incarnation)))
    assert news.get(timeout=20) == ("b", "connected", 1)
    b.close()
    assert news.get(timeout=20) == ("b", "lost", 1)
    subscription.cancel()


def test_a_callback_that_waits_for_the_interpreter_is_cancelled_too(peers):
    a, _ = peers
    calls, last = [], queue.Queue()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(60)
    try:
        for _ in range(20):
            subscription = a.on_peer(calls.append)
            sum(range(100_000))  # The callback thread now wants the lock that this holds.
            before = len(calls)
            subscription.cancel()
            flush = a.on_peer(last.put)
            last.get(timeout=20)
            flush.cancel()
            assert len(calls) == before
    finally:
        sys.setswitchinterval(interval)


def test_a_dropped_future_leaves_the_message_of_any_peer_with_its_sender(peers):
    a, b = peers

    async def main():
        b.send_message(1, b"first", peer="a").get()
        dropped = a.receive_message(1, peer=pl.any_peer)
        del dropped
        return await a.receive_message(1, peer=pl.any_peer, timeout=20)

    assert asyncio.run(main()) == pl.Message(memoryview(b"first"), "b", 1)


def test_an_exposed_tensor_follows_its_stream(needs_gpu):
    with pl.Runtime(["host", "cuda:0"]) as rt:
        late, got = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
        torch.cuda._sleep(10**8)
        rt.expose("late", late.fill_(7))
        rt.device(1).get(rt.remote("", "late").get(), got).wait()
        assert (got == 7).all()
