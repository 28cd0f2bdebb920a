"""The options and the secret of peerlane.vllm, and what importing it costs."""

import subprocess
import sys

import pytest

import peerlane as pl
from kv_engines import SECRET
from peerlane.vllm._options import Network, Options
from peerlane.vllm._tickets import Lease, Refused, Ticket


@pytest.mark.parametrize(
    "given, message",
    [
        ({"leese": 1}, "no option 'leese'"),
        ({"lease": 0}, "'lease' must be a positive"),
        ({"timeout": "5"}, "'timeout' must be a positive"),
        ({"timeout": float("nan")}, "'timeout' must be a positive"),
        ({"on_failure": "retry"}, "'recompute' or 'fail'"),
        ({"port": 70000}, "a port number"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(pl.InvalidArgument, match=message):
        Options.parse(given)


def test_only_a_given_secret_opens_the_network(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("PEERLANE_SECRET", raising=False)

    def network(**options):
        return Network.of(Options(**options), lambda: "a host", 3)

    own = network()
    assert (own.host, own.port) == ("127.0.0.1", 0) and network() == own
    (file,) = (tmp_path / "peerlane").iterdir()
    assert network(secret_file=str(file), port=7000) == Network(own.secret, "a host", 7003)
    file.chmod(0o644)
    with pytest.raises(pl.InvalidArgument, match="others may know the secret"):
        network()
    monkeypatch.setenv("PEERLANE_SECRET", "short")
    with pytest.raises(pl.InvalidArgument, match="fewer than 16 bytes"):
        network()
    with pytest.raises(Refused, match="another secret"):
        Ticket.verify(Ticket(Lease("", "", 0, 1, 1), "", 1, [], []).sign(SECRET), own.secret)


def test_importing_the_package_does_not_import_vllm():
    code = "import peerlane.vllm, sys; sys.exit('vllm' in sys.modules or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
