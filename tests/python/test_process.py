"""Imports, forks, signals and exits, each in an interpreter of its own."""

import pytest

from programs import script


@pytest.mark.usefixtures("prefers_gpu")
def test_import_is_clean_and_a_forked_child_is_told():
    script("""
        import os, sys, peerlane as pl
        assert "torch" not in sys.modules and "libcuda" not in open("/proc/self/maps").read()
        if os.fork() == 0:
            pl.Runtime([pl.devices()[0].name]).device(0).allocate(b"x")
            sys.exit()
        assert os.wait()[1] == 0
        rt = pl.Runtime([pl.devices()[0].name])
        if os.fork() == 0:
            try:
                rt.device(0)
            except pl.Unavailable as error:
                sys.exit("fork" not in str(error))
            sys.exit(1)
        assert os.wait()[1] == 0
    """)


def test_exit_with_work_pending():
    assert "settled" in script("""
        import threading, numpy as np, peerlane as pl
        a = pl.Runtime(["host"]).device(0)
        for i in range(100):
            a.send(i, np.ones(1 << 16))
        a.receive(0, np.ones(1 << 16)).get()
        never = a.receive(1000, np.ones(8))
        never.on_ready(lambda _: print("settled"))
        def poll():
            while True:
                never.wait_for(0.001)
                a.index(), a.memory_usage()
        threading.Thread(target=poll, daemon=True).start()
    """)


def test_exit_while_a_daemon_thread_runs_python_within_a_call():
    assert "left" in script("""
        import os, sys, threading, time, peerlane as pl
        a, inside = pl.Runtime(["host"]).device(0), threading.Event()
        class Array:
            __dlpack__ = None
            def __dlpack_device__(self):
                while True:
                    inside.set()
                    time.sleep(0.001)
        threading.Thread(target=a.send, args=(1, Array()), daemon=True).start()
        inside.wait()
        class Last:  # The thread wants the GIL meanwhile.
            def __del__(self, sleep=time.sleep, write=os.write):
                sleep(0.1)
                write(1, b"left")
        sys.last = Last()
    """)


def test_before_unload_runs_at_exit_for_a_kernel_that_its_hook_keeps():
    assert "unloaded" in script("""
        import peerlane as pl
        def hook(module):
            print("unloaded")
        a = pl.Runtime(["host"]).device(0)
        kernel = a.compile("__global__ void k() {}", "k", before_unload=hook)
    """)


@pytest.mark.usefixtures("prefers_gpu")
@pytest.mark.parametrize("call", ["got.get()", "got.wait()", "got.wait_on(0)", "a.sync()"])
def test_ctrl_c_ends_a_wait_and_loses_nothing(call):
    assert "interrupted" in script(f"""
        import os, signal, threading, peerlane as pl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        a = pl.Runtime([pl.devices()[0].name]).device(0)
        x = a.allocate(2)
        got = a.receive(1, x, timeout=30)
        try:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            {call}
        except KeyboardInterrupt:
            print("interrupted")
        a.send(1, a.allocate(b"ok"))
        assert a.read(x).get() == b"ok"
    """)
