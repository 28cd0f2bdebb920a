"""The paths for GPUs that need no PyTorch, on the simulated driver."""

import importlib.util
import os
from pathlib import Path

import pytest

from programs import python, script

DRIVER = Path(os.environ.get("PEERLANE_PROGRAM", "")).parent / "tests/support/sim"
ENV = {**os.environ, "LD_LIBRARY_PATH": str(DRIVER), "PEERLANE_SIM_GPUS": "2"}
pytestmark = pytest.mark.skipif(not (DRIVER / "libcuda.so.1").exists(), reason="it is not built")


def test_a_wait_for_a_stream_honours_ctrl_c_between_two_gpus():
    assert "interrupted" in script(
        """
        import os, signal, threading, peerlane as pl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        rt = pl.Runtime(["cuda:0", "cuda:1"], cache_dir="")
        a, b = rt.device(0), rt.device(1)
        y = b.allocate(2)
        got = b.receive(1, y, stream=0, timeout=30)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            got.wait()
        except KeyboardInterrupt:
            print("interrupted")
        a.send(1, a.allocate(b"ok"), stream=0).wait()
        got.wait()
        assert b.read(y).get() == b"ok" and y.__dlpack_device__() == (2, 1)
        """,
        env={**ENV, "PEERLANE_NVRTC": "libcuda.so.1"},
    )


def test_an_application_s_kernels_and_streams():
    program = Path(__file__).parent / "application.py"
    assert "all ran" in python(program, env={**ENV, "PEERLANE_NVRTC": "libcuda.so.1"})


def test_an_application_s_graphs():
    program = Path(__file__).parent / "replays.py"
    assert "all ran" in python(program, env={**ENV, "PEERLANE_NVRTC": "libcuda.so.1"})


def test_a_framework_s_streams_and_views():
    program = Path(__file__).parent / "framework.py"
    assert "all ran" in python(program, env={**ENV, "PEERLANE_NVRTC": "libcuda.so.1"})


@pytest.mark.skipif(not importlib.util.find_spec("nvidia"), reason="no wheel of NVIDIA's")
def test_nvrtc_and_its_headers_come_from_the_wheels():
    output = script(
        """
        import peerlane as pl
        a = pl.Runtime(["cuda:0"], limits={"copy_sms": 0}, cache_dir="").device(0)
        try:
            a.compile("#define __half 1\\n#include <cuda_fp16.h>", "none")
        except pl.CompileFailed as error:
            print(error)
        """,
        env=ENV,
    )
    assert "site-packages/nvidia/" in output
