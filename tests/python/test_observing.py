"""The timeline and PEERLANE_BACKTRACE, as Python has them."""

import pytest

import peerlane as pl
from programs import script


def test_a_trace_takes_a_path_and_says_which_it_took(rt, tmp_path):
    file = tmp_path / "run.pftrace"
    assert rt.start_trace(file) == file
    rt.device(0).send(7, b"x")
    rt.device(1).receive(7, bytearray(1)).get()
    assert rt.start_trace(str(file)) == tmp_path / "run.1.pftrace"
    rt.stop_trace()
    assert b"receive 7" in file.read_bytes()
    with pytest.raises(pl.NotFound, match="start_trace: cannot create"):
        rt.start_trace(tmp_path / "no" / "file")


def test_an_error_has_the_python_stack_of_its_call():
    script("""
        import os, re, sys, peerlane as pl
        os.environ["PEERLANE_BACKTRACE"] = "1"
        rt = pl.Runtime(["host"])
        def post_half():
            return rt.device(0).receive(1, bytearray(1), timeout=0), sys._getframe().f_lineno
        def post_message():
            return rt.receive_message(1, timeout=0), sys._getframe().f_lineno
        posted = {post: post() for post in (post_half, post_message)}
        for post, (future, line) in posted.items():
            try:
                future.get()
            except pl.Timeout as error:
                stack = str(error).partition("It was posted from:")[2]
                first = rf'\\n  File ".*", line {line}, in {post.__name__}\\n'
                assert re.match(first, stack) and stack.endswith("in <module>"), error
            else:
                raise AssertionError("it has not failed")
    """)
