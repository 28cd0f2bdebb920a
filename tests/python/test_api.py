import ast
import asyncio
import ctypes
import json
import os
import subprocess
import time
import weakref
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import peerlane as pl
from programs import reserved_port

SECRET = "known to this test alone"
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
    assert not hasattr(buffer, "__cuda_array_interface__")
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


def test_a_bool_takes_a_truth_value_and_a_struct_no_number(rt):
    source = """struct Half { short bits; };
    __global__ void k(int* x, bool add, Half by) { if (add) *x += by.bits; }"""
    a, x, three = rt.device(0), np.zeros(1, "i4"), np.int16(3)
    kernel = a.compile(source, "k")
    for truth in (True, False, 1, 0, np.True_):
        a.launch(kernel, pl.Shape(), x, truth, three).wait()
    for wrong in (2, -1, 1.0):
        with pytest.raises(pl.InvalidArgument, match="argument 2: .* bool"):
            a.launch(kernel, pl.Shape(), x, wrong, three)
    with pytest.raises(pl.InvalidArgument, match="argument 3: .* struct"):
        a.launch(kernel, pl.Shape(), x, True, 3)
    assert x[0] == 9


def test_values_of_a_stated_type_are_passed_as_they_are(rt):
    class Pair(ctypes.Structure):
        _fields_ = [("One", ctypes.c_short), ("two", ctypes.c_short)]

    a, x = rt.device(0), np.ones(4, "f4")
    scale, shape = a.compile(SOURCE, "scale"), pl.Shape(1, 32)
    a.launch(scale, shape, x, ctypes.c_float(2), Pair(4, 0))
    a.launch(scale, shape, x, np.float32(3).tobytes(), (ctypes.c_short * 2)(1, 0)).wait()
    with pytest.raises(pl.InvalidArgument, match="argument 2 is an integer"):
        a.launch(scale, shape, x, ctypes.c_int(2), 4)
    with pytest.raises(pl.InvalidArgument, match="objects"):
        a.launch(scale, shape, ctypes.py_object(x), 2, 4)
    with pytest.raises(TypeError, match="this str has no memory"):
        a.launch(scale, shape, x, "2", 4)
    assert x.tolist() == [6, 2, 2, 2]


def test_before_unload_runs_by_the_time_that_the_runtime_has_closed(rt):
    a, loaded, unloaded = rt.device(0), [], []
    kernel = a.compile(SOURCE, "scale", after_load=loaded.append, before_unload=unloaded.append)
    a.launch(kernel, pl.Shape(1, 1), np.ones(1, "f4"), 1, 1)
    rt.close()
    assert len(loaded) == 2 and sorted(unloaded) == sorted(loaded)
    with pytest.raises(pl.ShuttingDown):
        a.launch(kernel, pl.Shape(1, 1), None, 1, 1)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, SystemExit])
def test_an_interruption_passes_through_hooks_and_callbacks(rt, interruption):
    def interrupt(_):
        raise interruption

    def on_the_second_device(module):
        loaded.append(module)
        if len(loaded) == 2:
            raise interruption

    a, loaded = rt.device(0), []
    for hook in (interrupt, on_the_second_device):
        with pytest.raises(interruption):
            a.compile(SOURCE, "scale", after_load=hook)
    a.compile(SOURCE, "scale", before_unload=interrupt)
    with pytest.raises(interruption):
        a.trim()
    with pytest.raises(interruption):
        rt.device(1).trim()
    (settled := a.read(b"x")).get()
    with pytest.raises(interruption):
        settled.on_ready(interrupt)
    with pytest.raises(pl.CompileFailed, match="ZeroDivisionError"):
        a.compile(SOURCE, "scale", after_load=lambda _: 1 / 0)


def test_wrap_refuses_a_buffer_from_elsewhere(rt):
    buffer = rt.device(0).allocate(b"abcd")
    assert rt.device(0).wrap(buffer).address() == buffer.address()
    rt.device(0).sync()
    with pl.Runtime(["host"]) as other:
        for device in (other.device(0), rt.device(1)):
            for given in (buffer, [buffer, buffer], pl.tensor(buffer, [4], [1], 1)):
                with pytest.raises(pl.InvalidArgument, match="another runtime or device"):
                    device.wrap(given)
            shared = device.wrap(buffer.address(), buffer.size(), buffer)
            assert device.read(shared).get() == b"abcd"


def test_messages_are_spelled_as_in_python(rt):
    a = rt.device(0)
    scattered = a.allocate(8).strided([2], [4], 1)
    kernel = a.compile(SOURCE, "scale")
    for call, advice in [
        (lambda: a.receive(1, scattered, timeout=0).get(), "raise `timeout`"),
        (lambda: a.send(2, scattered, timeout=-1), "or pl.forever"),
        (lambda: a.launch(kernel, pl.Shape(), scattered, 1, 1), "as in_(parent, view)"),
        (scattered.in_place, "`pinned=True`"),
        (lambda: pl.Runtime([]), 'as in Runtime(["cuda:0", "host"])'),
        (lambda: a.load(b"", "k"), "give a path, or code"),
        # A user's own text stays.
        (lambda: rt.open("it's pl::in `.timeout`"), "'it's pl::in `.timeout`'"),
        (lambda: a.compile("#error pl::in `.timeout`", "k"), "#error pl::in `.timeout`"),
    ]:
        with pytest.raises(pl.Error) as caught:
            call()
        assert advice in str(caught.value)


def test_handles_and_records_say_what_they_are(rt):
    a = rt.device(1)
    frozen, late = a.wrap(b"abcdefgh"), a.receive(1, bytearray(1))
    assert repr(late) == "<peerlane.Transfer pending>"
    assert "side='receive'" in repr(rt.pending())
    late.cancel()
    assert late.wait_for(pl.forever) and repr(late) == "<peerlane.Transfer failed: cancelled>"
    with pytest.raises(pl.Cancelled):  # Showing a failure is not looking at it.
        a.sync()
    (done := a.read(frozen)).get()
    shown = {
        rt: "Runtime with host, host; closed",
        a: "Device 1: host",
        done: "Future succeeded",
        frozen.strided([2], [4], 1): "Buffer on host: 2 bytes, scattered, read-only",
        pl.tensor(frozen, [2, 2], [4, 2], 2): "Tensor on host: shape [2, 2], strides [4, 2]",
        a.compile(SOURCE, ["number", "scale"])[1]: "Kernel scale",
        a.start_profile(): "Profile on host",
        pl.Builtins(a): "Builtins on host",
    }
    rt.close()
    assert list(map(repr, shown)) == [f"<peerlane.{text}>" for text in shown.values()]
    assert repr(pl.in_(frozen)) == f"peerlane.in_({frozen!r})"
    shape = eval(repr(pl.Shape((2, 3), 32, shared_bytes=8)), {"peerlane": pl})
    assert (shape.grid, shape.block, shape.shared_bytes) == ((2, 3, 1), (32, 1, 1), 8)


def test_peers_use_tls_on_both_sides_or_on_neither(tmp_path):
    options = {"secret": SECRET, "tls": pl.Tls()}
    with pl.Runtime(["host"], name="a", listen="tcp://127.0.0.1:0", **options) as a:
        with pl.Runtime(["host"], name="b", **options) as b:
            b.add_peer("a", a.address())
            a.add_peer("b")
            a.device(0).send(1, b"hello", peer="b", route="tcp")
            b.device(0).receive(1, got := bytearray(5), peer="a").get()
            assert got == b"hello"
        with pl.Runtime(["host"], name="c", secret=SECRET) as c:
            c.add_peer("a", a.address())
            with pytest.raises(pl.Unauthorized, match="set `tls` on both"):
                c.receive_message(1, peer="a").get()
    absent = pl.Tls(tmp_path / "absent.pem", tmp_path / "key.pem", tmp_path / "authority.pem")
    with pytest.raises(pl.Error, match=r"\.pem"):
        pl.Runtime(["host"], name="a", listen="tcp://127.0.0.1:0", secret="s", tls=absent)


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


def name_of(statement):
    match statement:
        case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)) | ast.Assign([ast.Name(name)]):
            return name
    return "_"


def test_the_stub_has_every_name():
    stub = ast.parse((Path(pl.__file__).parent / "_native.pyi").read_text())
    declared = {node.name: node for node in stub.body if hasattr(node, "name")}
    for name, thing in vars(pl._native).items():
        if name.startswith("_"):
            continue
        assert name in declared and name in pl.__all__
        if isinstance(thing, type):
            members = set(map(name_of, declared[name].body))
            assert {m for m in members if m[0] != "_"} == {m for m in vars(thing) if m[0] != "_"}


def test_await(rt):
    async def both():
        asyncio.get_running_loop().call_later(0.01, rt.send_message, 1, b"hello")
        return await rt.receive_message(1)

    assert asyncio.run(both()) == b"hello"


@pytest.fixture
def node(tmp_path):
    """The Unix and TCP addresses of a node that answers."""
    if "PEERLANE_PROGRAM" not in os.environ:
        pytest.skip("needs the peerlane program")
    (tmp_path / "secret").write_text(SECRET)
    with reserved_port() as port:
        urls = [f"unix:{tmp_path}/s", f"tcp://127.0.0.1:{port}"]
        settings = {"devices": ["host"], "listen": urls, "allow_host_kernels": True}
        config = tmp_path / "node.json"
        config.write_text(json.dumps({**settings, "secret_file": "secret", "tls": True}))
        with subprocess.Popen([os.environ["PEERLANE_PROGRAM"], "serve", "--config", config]) as run:
            try:
                while not answers(urls[1]):
                    assert run.poll() is None
                    time.sleep(0.05)
                yield urls
            finally:
                run.terminate()


def answers(url):
    try:
        pl.connect(url, secret=SECRET, tls=pl.Tls()).close()
    except pl.Unavailable:
        return False
    return True


def test_clients_share_ids_only_in_a_space(node):
    with (
        pl.connect(node[0], secret=SECRET.encode(), space="job") as one,
        pl.connect(node[0], secret=SECRET, space="job") as two,
        pl.connect(node[0], secret=SECRET) as stranger,
    ):

        async def poll():
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(two.receive_message(1), 0.01)

        asyncio.run(poll())
        one.send_message(1, b"ours").get()
        with pytest.raises(pl.Timeout):
            stranger.receive_message(1, timeout=0.05).get()
        assert two.receive_message(1, timeout=10).get() == b"ours"


def test_a_node_keeps_a_buffer_between_connections(node):
    unix, tcp = node
    with pl.connect(unix, secret=SECRET) as rt:
        a = rt.device(0)
        x = a.allocate(np.ones(2, "f4"))
        a.launch(a.compile(SOURCE, "scale"), pl.Shape(1, 32), x, 2.5, 2).get()
        rt.keep("x", x)
        with pytest.raises(pl.Error, match="node"):
            a.send(1, np.ones(2))
    with pl.connect(tcp, secret=SECRET, tls=pl.Tls(), timeout=timedelta(minutes=1)) as rt:
        assert repr(rt) == f"<peerlane.Runtime '{tcp}' with host>"
        assert rt.device(0).read(rt.open("x")).get().cast("f").tolist() == [2.5, 2.5]
        rt.drop("x")
        with pytest.raises(pl.NotFound):
            rt.open("x")
    for wrong in ({"secret": SECRET}, {"secret": "another", "tls": pl.Tls()}):
        with pytest.raises(pl.Unauthorized):
            pl.connect(tcp, **wrong)


def test_a_client_cannot_trace(node, tmp_path):
    with pl.connect(node[0], secret=SECRET) as client:
        with pytest.raises(pl.Unavailable, match="set PEERLANE_TRACE there"):
            client.start_trace(tmp_path / "trace")
        client.stop_trace()
    assert not (tmp_path / "trace").exists()
