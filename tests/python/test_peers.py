import time

import numpy as np
import pytest

import peerlane as pl


def test_a_timeout_that_is_given_waits_for_a_restart(tmp_path):
    with pl.Runtime(["host"], name="a", listen=f"unix:{tmp_path}/a", peer_timeout=0.2) as a:

        def worker():
            runtime = pl.Runtime(["host"], name="b")
            runtime.add_peer("a", a.address())
            runtime.send_message(0, b"ready", peer="a").get()
            return runtime

        a.add_peer("b")
        assert [(p.name, p.state, p.route, p.incarnation) for p in a.peers()] == [
            ("b", "connecting", None, 0)
        ]
        with worker():
            a.receive_message(0, peer="b").get()
            (first,) = a.peers()
            assert (first.state, first.route, first.incarnation) == ("connected", "ipc", 1)
        while a.peers()[0].state != pl.PeerState.lost:
            time.sleep(0.01)
        message = a.receive_message(0, peer="b", timeout=60)
        got = a.device(0).receive(1, bytearray(3), peer="b", timeout=60)
        assert sorted((p.bytes, p.client) for p in a.pending()) == [(0, 0), (3, 0)]
        with pytest.raises(pl.PeerLost):
            a.receive_message(1, peer="b").get()
        with worker() as b:
            b.device(0).send(1, b"new", peer="a").get()
            assert message.get() == b"ready"
            assert got.get().incarnation == a.peers()[0].incarnation == 2


def test_a_page_that_was_refilled_after_a_cancelled_receive_is_sent(peers):
    (a, b), pool, got = peers, np.zeros((8, 64)), np.zeros(64)
    page = a.device(0).wrap(pool).blocks(512, [2])
    assert a.device(0).receive(5, page, peer="b").cancel()
    pool[2] = 7
    a.device(0).send(6, page, peer="b")
    b.device(0).receive(6, got, peer="a").get()
    assert (got == 7).all()


def test_a_secret_is_bytes_however_it_is_given():
    secret = "é".encode() + b"\xff\0 and sixteen more"
    with pl.Runtime(["host"], name="a", listen="tcp://127.0.0.1:0", secret=secret) as a:

        def call(name, given):
            with pl.Runtime(["host"], name=name, secret=given) as other:
                other.add_peer("a", a.address())
                other.send_message(0, b"", peer="a").get()

        call("b", secret + b"\r\n")
        call("c", secret.decode(errors="surrogateescape") + "\n")
        with pytest.raises(pl.Unauthorized):
            call("d", secret[:-1])
        with pytest.raises(TypeError, match="bytes, or a str"):
            call("e", 1234)
