import contextlib
import importlib
import os

import pytest

import peerlane as pl

pytest.register_assert_rewrite("kv_engines", "weight_jobs")


def lacks(what):
    """Skips the test, or fails it where a GPU is required."""
    (pytest.fail if "PEERLANE_REQUIRE_GPU" in os.environ else pytest.skip)(f"there is no {what}")


def has_gpu():
    return importlib.import_module("torch").cuda.is_available()


@pytest.fixture
def needs_gpu():
    if not has_gpu():
        lacks("GPU")


@pytest.fixture
def prefers_gpu():
    """For a test that falls back to the CPU by itself."""
    if "PEERLANE_REQUIRE_GPU" in os.environ and not has_gpu():
        lacks("GPU")


@pytest.fixture
def cupy(needs_gpu):
    try:
        return importlib.import_module("cupy")
    except ImportError:
        lacks("CuPy")


@pytest.fixture
def rt():
    with pl.Runtime(["host", "host"]) as runtime:
        yield runtime


@pytest.fixture
def peers(tmp_path):
    """Two connected runtimes, "a" and "b"."""
    with (
        pl.Runtime(["host"], name="a", listen=f"unix:{tmp_path}/a", peer_timeout=5) as a,
        pl.Runtime(["host"], name="b", peer_timeout=5) as b,
    ):
        b.add_peer("a", a.address())
        b.send_message(0, b"", peer="a").get()
        a.receive_message(0, peer="b").get()
        yield a, b


@pytest.fixture
def job(tmp_path):
    """For WeightSync. Only the tests that ask for it import PyTorch."""
    with contextlib.ExitStack() as stack:
        yield importlib.import_module("weight_jobs").Job(stack, tmp_path)


@pytest.fixture(params=["one runtime", "copy", "ipc", "tcp"])
def move(request):
    """`move(source, to)` makes a transfer in each way, and returns once both halves succeed."""
    if request.param in ("ipc", "tcp"):
        a, b = request.getfixturevalue("peers")

        def halves(source, to):
            got = b.device(0).receive(1, to, peer="a", route=request.param)
            return a.device(0).send(1, a.device(0).wrap(source), peer="b"), got
    else:
        rt = request.getfixturevalue("rt")

        def halves(source, to):
            if request.param == "copy":
                return [rt.copy(rt.device(0).wrap(source), rt.device(1).wrap(to))] * 2
            got = rt.device(1).receive(1, to)
            return rt.device(0).send(1, source), got

    def run(source, to):
        sent, got = halves(source, to)
        try:
            got.get()
        except pl.Error as error:
            with pytest.raises(type(error)):
                sent.get()
            raise
        sent.get()

    return run
