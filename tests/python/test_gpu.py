import os
from types import SimpleNamespace

import pytest
import torch

import peerlane as pl
from programs import script

pytestmark = pytest.mark.usefixtures("needs_gpu")
LONG = 200_000_000  # Cycles.


@pytest.fixture
def gpu(needs_gpu):
    with pl.Runtime(["cuda:0"]) as runtime:
        yield runtime.device(0)


@pytest.mark.parametrize("default", [True, False])
def test_work_follows_the_current_stream(gpu, default):
    with torch.cuda.stream(torch.cuda.default_stream() if default else torch.cuda.Stream()):
        x, y = torch.zeros(2, 512, 512, device="cuda")
        for value in range(1, 4):  # The first round loads kernels, which synchronises.
            torch.cuda._sleep(100_000_000)
            x.fill_(value)
            sent, got = gpu.send(1, x.T), gpu.receive(1, y)
            sent.wait()
            x.zero_()
            got.wait()
            assert (y == value).all()


def test_cupy_arrays_and_views_of_buffers(gpu, cupy):
    x, buffer = cupy.arange(12, dtype="int32"), gpu.allocate(24)
    gpu.send(1, x[::2])
    gpu.receive(1, buffer)
    assert torch.from_dlpack(buffer).view(torch.int32).tolist() == [0, 2, 4, 6, 8, 10]
    gpu.send(1, x[::-2])
    gpu.receive(1, buffer)
    assert cupy.from_dlpack(buffer).view("int32").tolist() == [11, 9, 7, 5, 3, 1]


def test_captures_go_on_beside_eager_calls(gpu):
    x, y, z = (
        torch.ones(1 << 26, device="cuda"),
        torch.zeros(1 << 26, device="cuda"),
        torch.zeros(1, device="cuda"),
    )
    z.add_(0)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(100):
            gpu.send(1, x, stream=torch.cuda.default_stream())
            got = gpu.receive(1, y, stream=torch.cuda.default_stream())
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin()
            z.add_(1)
            with pytest.raises(pl.InvalidArgument, match="capture"):
                gpu.read(z)
            got.get()
            graph.capture_end()
            graph.replay()
        side.synchronize()
    assert z.item() == 100 and torch.equal(x, y)


def test_calls_on_tensors_join_a_capture(gpu):
    x, y = torch.zeros(2, 300, 500, device="cuda")
    source = "__global__ void add(float* x, int n) { for (int i = 0; i < n; ++i) x[i] += 1; }"
    add, side = gpu.compile(source, "add"), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        x.add_(1)
        gpu.launch(add, pl.Shape(), x, 500).wait()
        got = gpu.receive(1, (z := torch.empty(500, 300, device="cuda")).T)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            sent = gpu.send(1, 2 * x)
        torch.empty_like(x).fill_(-1)
        sent.wait()
        got.wait()
        y.copy_(z.T)
    for _ in range(5):
        graph.replay()
    assert y[0].eq(20).all() and y[1:].eq(10).all()
    gpu.sync()


def test_expandable_segments():
    script(
        """
        import torch, peerlane as pl
        a = pl.Runtime(["cuda:0"]).device(0)
        x, y = torch.randn(1 << 25, device="cuda"), torch.zeros(1 << 25, device="cuda")
        a.send(1, x)
        assert a.receive(1, y).get().reason and torch.equal(x, y)
        """,
        env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    )


def test_ready_code_and_tensor_maps(gpu):
    ptx = b""".version 8.0\n.target sm_80\n.address_size 64
    .visible .entry k(.param .u64 x) {
      .reg .u64 a; ld.param.u64 a, [x]; st.u32 [a], 7; ret;
    }"""
    x = torch.zeros(64, 64, dtype=torch.int32, device="cuda")
    gpu.launch(gpu.load(ptx, "k"), pl.Shape(1, 1), x).wait()
    assert x.sum().item() == 7
    if torch.cuda.get_device_capability() >= (9, 0):
        tiles = gpu.tensor_map(gpu.wrap(x), type="f32", shape=[64, 64], format=pl.Tiled([8, 8]))
        assert len(tiles.encoded()) == 128


def test_builtins_and_strided_arguments_take_tensors(gpu):
    x = torch.randn(8, 100, device="cuda")
    y = torch.empty_like(x, dtype=torch.bfloat16)
    pl.Builtins(gpu).cast("f32", "bf16", x, y).wait()
    assert torch.equal(y, x.bfloat16())
    source = """#include <peerlane/arguments.cuh>
    __global__ void k(peerlane::TensorSpan<float, 2> x) { x(3, 1) = 9; }"""
    gpu.launch(gpu.compile(source, "k"), pl.Shape(1, 1), x.T).wait()
    assert x[1, 3].item() == 9


@pytest.mark.parametrize("default", [True, False])
def test_wrapped_tensors_and_their_views_follow_the_current_stream(default):
    x, y = torch.zeros(2, 4, 256, device="cuda")
    with pl.Runtime(["cuda:0"]) as rt:
        source, to = rt.device(0).wrap({"x": x}), rt.device(0).wrap(y)
        builtins = pl.Builtins(rt.device(0))
        torch.cuda.synchronize()
        for value in range(1, 4):  # The first round loads kernels, which synchronises.
            with torch.cuda.stream(torch.cuda.default_stream() if default else torch.cuda.Stream()):
                torch.cuda._sleep(LONG)
                x.fill_(value)
                rt.copy(source.blocks(1024, [3, 0, 1, 2]), to).wait()
                x.zero_()
                assert (y == value).all()
                torch.cuda._sleep(LONG)
                x.fill_(value)
                builtins.unary("negate", "f32", source, to).wait()
                assert (y == -value).all()


def test_a_wrapped_cupy_array_follows_its_stream(gpu, cupy):
    x = cupy.zeros(256, "int32")
    buffer = gpu.wrap(x)
    cupy.cuda.Device().synchronize()
    for value in range(1, 3):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(LONG)
            x.fill(value)
            assert gpu.read(buffer.slice(4, 4)).get().cast("i")[0] == value


@pytest.mark.parametrize("view", [torch.from_dlpack, lambda x: torch.as_tensor(x, device="cuda")])
@pytest.mark.parametrize("busy", ["at export", "at release"])
@pytest.mark.parametrize("closes", [False, True])
def test_viewed_memory_outlasts_the_framework_s_kernels(view, busy, closes):
    side, out = torch.cuda.Stream(), torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")
    for value in range(1, 3):
        with pl.Runtime(["cuda:0"], name="unmaps") as rt:
            gpu = rt.device(0)
            buffer = gpu.allocate(bytes([value]) * (1 << 20))
            gpu.sync()
            with torch.cuda.stream(side if busy == "at export" else None):
                x = view(buffer)
            assert x.data_ptr() == buffer.address()
            del buffer
            torch.cuda.synchronize()
            if closes:
                rt.close()
            with torch.cuda.stream(side):
                torch.cuda._sleep(LONG)
                out.copy_(x)
            with torch.cuda.stream(side if busy == "at release" else None):
                del x
            if not closes:
                gpu.allocate(bytes(1 << 20))
            side.synchronize()
            assert (out == value).all()


def test_a_view_may_be_dropped_during_a_capture(gpu):
    x, z = torch.from_dlpack(gpu.allocate(1024)), torch.zeros(1, device="cuda")
    z.add_(0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        z.add_(1)
        del x
    graph.replay()
    gpu.trim()
    assert z.item() == 1 and gpu.memory_usage().device.allocations == 0


def test_the_cuda_array_interface_both_ways(gpu, cupy):
    x, buffer = cupy.arange(12, dtype="int32"), gpu.allocate(24)
    plain = SimpleNamespace(__cuda_array_interface__=x[::-2].__cuda_array_interface__)
    gpu.send(1, plain)
    gpu.receive(1, buffer)
    assert cupy.asarray(buffer).view("int32").tolist() == [11, 9, 7, 5, 3, 1]
    kernel = gpu.compile("__global__ void k(int* x) { x[1] = 70; }", "k")
    whole = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    gpu.launch(kernel, pl.Shape(), whole).wait()
    assert x[1].item() == 70


def test_indices_on_the_gpu(gpu, cupy):
    pool = gpu.allocate(bytes(range(100)))
    table = torch.tensor([[3, 0], [99, 0], [1, 0]], dtype=torch.int32, device="cuda")
    for indices in (table[:, 0], table[:, 0].long(), cupy.asarray([1, 99, 3], "int16")[::-1]):
        assert list(gpu.read(pool.blocks(1, indices)).get()) == [3, 99, 1]


def test_many_axes_and_tied_weights(gpu):
    x = torch.randn([2] * 16, device="cuda").permute(*range(15, -1, -1))
    y = torch.zeros([2] * 16, device="cuda").permute(*range(0, 16, 2), *range(15, 0, -2))
    gpu.send(1, {"embedding": x, "head": x})
    gpu.receive(1, {"head": y, "embedding": y}).wait()
    assert torch.equal(x, y)


def test_a_failure_after_wait_is_raised_by_the_next_call(gpu):
    source = """#include <peerlane/arguments.cuh>
    __global__ void k(peerlane::Span<float> x) { x[1000] = 1; }"""
    kernel, x = gpu.compile(source, "k", checked=True), torch.zeros(4, device="cuda")
    torch.cuda._sleep(5 * LONG)
    future = gpu.launch(kernel, pl.Shape(), x)
    future.wait()
    assert future.wait_for(pl.forever)
    with pytest.raises(pl.InvalidArgument, match="after its wait"):
        gpu.read(x)
    assert gpu.read(x).get() == bytes(16)
