"""An application with kernels and a stream of its own, on the simulated driver."""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_size_t, c_void_p
from types import SimpleNamespace

import pytest

import peerlane as pl
from driver import call, driver, make


def build():
    source = b"#line 1\n__global__ void add(int* x, short by) { *x += by; }"
    options = (c_char_p * 2)(b"--gpu-architecture=sm_90", b"--modify-stack-limit=false")
    program, size, symbol = c_void_p(), c_size_t(), c_char_p()
    driver.nvrtcCreateProgram(byref(program), source, b"add.cu", 0, None, None)
    for expression in (b"&add", b"kinds"):  # It expects them in pairs, as the library gives them.
        driver.nvrtcAddNameExpression(program, expression)
    assert driver.nvrtcCompileProgram(program, len(options), options) == 0
    driver.nvrtcGetCUBINSize(program, byref(size))
    driver.nvrtcGetCUBIN(program, image := ctypes.create_string_buffer(size.value))
    driver.nvrtcGetLoweredName(program, b"&add", byref(symbol))
    return image, symbol.value


class Owner:
    pass


rt = pl.Runtime(["cuda:0", "cuda:1"], cache_dir="", limits={"copy_sms": 0})
a, b = rt.device(0), rt.device(1)
call("cuCtxPushCurrent", 4000, make("cuDevicePrimaryCtxRetain", 7000, 0))
image, symbol = build()
library = make("cuLibraryLoadData", 12000, image, None, None, 0, None, None, 0)
handle = make("cuLibraryGetKernel", 12000, library, symbol)
function = make("cuKernelGetFunction", 12000, handle)

alive = weakref.ref(owner := Owner())
anywhere, here = a.adopt(kernel=handle.value, owner=owner), a.adopt(function=function.value)
del owner
x, y, shape = a.allocate(bytes(4)), b.allocate(bytes(4)), pl.Shape()
b.launch(anywhere, shape, y, 5)
with pytest.raises(pl.InvalidArgument, match="own context"):
    b.launch(here, shape, y, 1).get()
for neither_or_both in ({}, {"kernel": handle.value, "function": function.value}):
    with pytest.raises(pl.InvalidArgument, match="either"):
        a.adopt(**neither_or_both)

stream = make("cuStreamCreate", 2000, 1).value
for named in (
    stream,
    SimpleNamespace(cuda_stream=stream),
    SimpleNamespace(cuda_stream=0, device_index=0),
    SimpleNamespace(ptr=stream),
    SimpleNamespace(__cuda_stream__=lambda: (0, stream)),
):
    a.launch(anywhere, shape, x, 1, stream=named).wait()
    a.launch(here, shape, x, ctypes.c_short(10)).wait_on(named)
for default in (0, 1, 2):
    with pytest.raises(pl.InvalidArgument, match="default one of cuda:1"):
        a.read(x, stream=SimpleNamespace(cuda_stream=default, device_index=1))
assert [a.read(x).get().cast("i")[0], b.read(y).get().cast("i")[0]] == [55, 5]

tiles = a.tensor_map(a.allocate(256), type="f32", shape=[8, 8], format=pl.Tiled([8, 8]))
assert repr(tiles) == "<peerlane.TensorMap on cuda:0: over 256 bytes>"

assert alive() is not None
del anywhere
rt.close()
assert alive() is None
call("cuLibraryUnload", 12000, library)
call("cuStreamDestroy", 4000, c_void_p(stream))
print("all ran")
