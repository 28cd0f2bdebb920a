import ast
import asyncio
import json
import os
import subprocess
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import peerlane as pl

SOURCE = """
#include <peerlane/arguments.cuh>
__global__ void number(peerlane::TensorSpan<float, 2> x) {
  x(threadIdx.y, threadIdx.x) = 10 * threadIdx.y + threadIdx.x;
}
__global__ void scale(float* x, float by, int n) { if (threadIdx.x < n) x[threadIdx.x] *= by; }
"""


@pytest.mark.parametrize("view", [np.s_[:], np.s_[::-1, 1::2], np.s_[:, 3], np.s_[:0]])
def test_arrays_move_in_logical_order(rt, view):
    source, target = np.arange(48.0).reshape(6, 8), np.zeros((8, 6)).T
    expected = target.copy()
    expected[view] = source[view]
    rt.device(0).send(1, source[view])
    report = rt.device(1).receive(1, target[view]).get()
    assert (report.route, report.bytes) == ("direct", source[view].nbytes)
    assert (target == expected).all()


def test_read_only_is_a_source_and_no_destination(rt):
    a, frozen, got = rt.device(0), np.broadcast_to(np.int32(7), 4), np.zeros(4, "i4")
    for target in (frozen, b"abcd", a.wrap(b"abcd").slice(0, 2), [got, frozen]):
        with pytest.raises(pl.InvalidArgument, match="read-only"):
            a.receive(1, target)
    a.send(1, frozen)
    a.receive(1, got).wait()
    assert got.tolist() == [7] * 4


def test_an_array_lives_until_its_work_settles(rt):
    array, got = np.arange(1000), np.zeros(1000, int)
    alive = weakref.ref(array)
    rt.device(0).send(1, array)
    del array
    assert alive() is not None
    rt.device(1).receive(1, got).wait()
    rt.close()
    assert alive() is None and got[-1] == 999


def test_a_view_of_a_buffer_follows_its_writers(rt):
    buffer = rt.device(0).allocate(1 << 24)
    rt.device(0).fill(buffer, np.float32(3))
    array = np.from_dlpack(buffer).view("f4")
    assert array.ctypes.data == buffer.address() and array[-1] == 3
    rt.device(0).receive(1, buffer, timeout=0.01)
    with pytest.raises(pl.DependencyFailed):
        np.from_dlpack(buffer)


def test_numbers_take_the_type_of_their_parameter(rt):
    a, x = rt.device(0), np.ones(4, "f4")
    scale, shape = a.compile(SOURCE, "scale"), pl.Shape(1, 32)
    a.launch(scale, shape, x, 1.5, 4)
    a.launch(scale, shape, x, np.float32(2), np.int32(3))
    a.launch(scale, shape, x, 2, 1).wait()
    for wrong in [(x, 1, 2**32), (x, 1, 1.0), (x, np.float64(1), 1), (x[::2], 1, 1), (x, 1)]:
        with pytest.raises(pl.InvalidArgument):
            a.launch(scale, shape, *wrong)
    assert x.tolist() == [6, 3, 3, 1.5]


def test_a_kernel_takes_a_strided_array(rt):
    a, x = rt.device(0), np.zeros((2, 4), "f4")
    a.launch(a.compile(SOURCE, "number"), pl.Shape(1, (2, 2)), pl.out(x[::-1, ::2])).wait()
    assert x.tolist() == [[10, 0, 11, 0], [0, 0, 1, 0]]


def test_batches_and_builtins(rt):
    a = rt.device(0)
    one, two = a.allocate_tensors([pl.TensorSpec([2, 2], pitched=True), pl.TensorSpec([2])])
    a.write([(one, b"abcd"), (two, b"ef")])
    assert a.read([two, one]).get() == [b"ef", b"abcd"]
    x = np.array([-1, 2], "f4")
    pl.Builtins(a).unary("relu", "f32", x, x).wait()
    assert x.tolist() == [0, 2]
    with pytest.raises(pl.InvalidArgument, match="float64"):
        pl.Builtins(a).unary("relu", "f32", x.astype("f8"), x)


def test_a_kernel_gets_the_memory_of_any_array_and_no_number_for_it(rt):
    a = rt.device(0)
    kernel, x = a.compile("__global__ void k(char* x) { x[1] = 7; }", "k"), bytearray(8)
    a.launch(kernel, pl.Shape(1, 1), x).get()
    assert x[1] == 7
    with pytest.raises(pl.InvalidArgument, match="pointer"):
        a.launch(kernel, pl.Shape(1, 1), 5)


def test_errors_have_their_classes(rt):
    late = rt.device(0).receive(1, bytearray(1))
    assert [(p.side, p.id) for p in rt.pending()] == [("receive", 1)]
    assert late.cancel()
    with pytest.raises(pl.Cancelled) as caught:
        rt.device(0).sync()
    assert caught.value.code == pl.Errc.cancelled
    with pytest.raises(pl.InvalidArgument, match="staging_bytes"):
        pl.Runtime(["host"], limits={"staging": 1})
    with pytest.raises(pl.InvalidArgument, match="objects"):
        rt.device(0).send(1, np.array([None]))


def test_the_stub_has_every_name():
    stub = ast.parse((Path(pl.__file__).parent / "_native.pyi").read_text())
    declared = {node.name: node for node in stub.body if hasattr(node, "name")}
    for name, thing in vars(pl._native).items():
        if name.startswith("_"):
            continue
        assert name in declared and name in pl.__all__
        if isinstance(thing, type):
            members = {
                getattr(n, "name", None) or getattr(getattr(n, "target", None), "id", "_")
                for n in declared[name].body
            }
            assert {m for m in members if m[0] != "_"} == {m for m in vars(thing) if m[0] != "_"}


def test_await(rt):
    async def both():
        asyncio.get_running_loop().call_later(0.01, rt.send_message, 1, b"hello")
        return await rt.receive_message(1)

    assert asyncio.run(both()) == b"hello"


@pytest.mark.skipif("PEERLANE_PROGRAM" not in os.environ, reason="needs the peerlane program")
def test_a_node_keeps_a_buffer_between_connections(tmp_path):
    url, config = f"unix:{tmp_path}/s", tmp_path / "node.json"
    config.write_text(
        json.dumps({"devices": ["host"], "listen": [url], "allow_host_kernels": True})
    )
    with subprocess.Popen([os.environ["PEERLANE_PROGRAM"], "serve", "--config", config]) as node:
        try:
            while node.poll() is None and not (tmp_path / "s").exists():
                time.sleep(0.1)
            with pl.connect(url) as rt:
                a = rt.device(0)
                x = a.allocate(np.ones(2, "f4"))
                a.launch(a.compile(SOURCE, "scale"), pl.Shape(1, 32), x, 2.5, 2).get()
                rt.keep("x", x)
            with pl.connect(url) as rt:
                assert rt.device(0).read(rt.open("x")).get().cast("f").tolist() == [2.5, 2.5]
                rt.drop("x")
                with pytest.raises(pl.NotFound):
                    rt.open("x")
        finally:
            node.terminate()
