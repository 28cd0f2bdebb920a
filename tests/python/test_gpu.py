import os

import pytest
import torch

import peerlane as pl
from programs import script

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() and "PEERLANE_REQUIRE_GPU" not in os.environ, reason="no GPU"
)


@pytest.fixture
def gpu():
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


def test_cupy_arrays_and_views_of_buffers(gpu):
    cupy = pytest.importorskip("cupy")
    x, buffer = cupy.arange(12, dtype="int32"), gpu.allocate(24)
    gpu.send(1, x[::2])
    gpu.receive(1, buffer)
    assert torch.from_dlpack(buffer).view(torch.int32).tolist() == [0, 2, 4, 6, 8, 10]
    gpu.send(1, x[::-2])
    gpu.receive(1, buffer)
    assert cupy.from_dlpack(buffer).view("int32").tolist() == [11, 9, 7, 5, 3, 1]


def test_d3_d4_captures_go_on_and_refuse_our_calls(gpu):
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
                gpu.send(2, z)
            got.get()
            graph.capture_end()
            graph.replay()
        side.synchronize()
    assert z.item() == 100 and torch.equal(x, y)


def test_d5_expandable_segments():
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
