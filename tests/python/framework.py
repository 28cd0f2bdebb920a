"""A framework with current streams, on the simulated driver. It stands where CuPy would.

A stream is stalled behind a kernel that spins until the test lets go, so that a missing fence shows
every time. The simulated GPUs' memory is the host's, so the test reads it directly.
"""

import contextlib
import ctypes
import gc
import sys
import threading
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import pytest

import peerlane as pl
from driver import call, make

SOURCE = """
#include <peerlane/arguments.cuh>
__global__ void stall(volatile int* latch) { while (*latch == 0) __nanosleep(100000); }
__global__ void first(const unsigned char* x, unsigned char* to) { *to = *x; }
__global__ void overrun(volatile int* latch, peerlane::Span<unsigned char> x) {
  while (*latch == 0) __nanosleep(100000);
  x[1000] = 1;
}
"""
SIZE = 256


@contextlib.contextmanager
def context(gpu):
    call("cuCtxPushCurrent", 4000, CONTEXTS[gpu])
    yield
    call("cuCtxPopCurrent", 4000, ctypes.byref(c_void_p()))


class Stream:
    def __init__(self, gpu=0):
        with context(gpu):
            self.gpu, self.ptr = gpu, make("cuStreamCreate", 2000, 1).value

    def __del__(self):
        self.call("cuStreamDestroy", 4000)

    def call(self, name, version, *arguments):
        with context(self.gpu):
            call(name, version, *arguments, c_void_p(self.ptr))

    def fill(self, address, value):
        self.call("cuMemsetD8Async", 3020, c_void_p(address), value, c_size_t(SIZE))

    def synchronize(self):
        self.call("cuStreamSynchronize", 2000)


class Array:
    """It has only `__cuda_array_interface__`."""

    def __init__(self, gpu=0, **changes):
        self.gpu, self.changes = gpu, changes
        self.memory = other.device(gpu).allocate(bytes(SIZE))
        other.device(gpu).sync()
        self.address = self.memory.address()

    @property
    def __cuda_array_interface__(self):
        plain = {"version": 3, "shape": (SIZE,), "typestr": "|u1", "data": (self.address, False)}
        return plain | {"stream": current[self.gpu].ptr} | self.changes


def peek(address):
    return ctypes.string_at(address, 1)[0]


@contextlib.contextmanager
def closed_latch(gpu=0):
    latch = Array(gpu)
    try:
        yield latch
    finally:
        ctypes.memset(latch.address, 1, 1)


@contextlib.contextmanager
def stalled(stream):
    with closed_latch(stream.gpu) as latch:
        other.device(stream.gpu).launch(stall, pl.Shape(), latch.memory).wait_on(stream)
        yield latch
    other.device(stream.gpu).sync()


def open_soon(latch):
    threading.Timer(0.1, ctypes.memset, (latch.address, 1, 1)).start()


def wrapped_arrays_and_their_views_follow_the_current_stream():
    x, y = Array(), a.allocate(SIZE)
    whole = a.wrap(x)
    rt.keep("x", whole)
    tiles = a.tensor_map(whole, type="u8", shape=[16, 16], format=pl.Tiled([16, 16]))
    views = [
        x,
        whole,
        a.wrap({"x": x}),
        whole.slice(1, 8),
        whole.blocks(4, [3, 1, 2]),
        whole.strided([4], [2], 1),
        pl.concat([whole.slice(0, 1), y.slice(0, 0)]),
        pl.tensor(whole, [4], [1], 1),
        tiles.buffer(),
        rt.open("x"),
    ]
    uses = [lambda view=view: a.read(view) for view in views] + [
        lambda: (rt.copy(whole, y), a.read(y))[1],
        lambda: (a.launch(first, pl.Shape(), pl.in_(whole), y), a.read(y))[1],
        lambda: (a.launch(first, pl.Shape(), x, y), a.read(y))[1],
    ]
    for value, use in enumerate(uses, 1):
        current[0] = Stream()
        with stalled(current[0]):
            current[0].fill(x.address, value)
            read = use()
            assert not read.wait_for(0.02), value
        assert read.get()[0] == value
    rt.drop("x")


def wait_orders_the_stream_of_a_wrapped_array():
    x, y, held = Array(), a.allocate(b"\7" * SIZE), Stream()
    with stalled(held):
        done = rt.copy(y, a.wrap(x), stream=held)
        done.wait()
        current[0].fill(x.address, 9)
        assert not done.wait_for(0.02) and peek(x.address) == 0
    done.get()
    current[0].synchronize()
    assert peek(x.address) == 9


def a_copy_between_gpus_follows_both_streams():
    x, y = Array(0), Array(1)
    for gpu, array in enumerate((x, y)):
        with stalled(current[gpu]):
            current[gpu].fill(array.address, 5 + gpu)
            done = rt.copy(a.wrap(x), b.wrap(y))
            assert not done.wait_for(0.02)
        done.wait()
        current[1].synchronize()
        assert peek(y.address) == 5


def a_run_follows_the_stream_of_its_new_destination():
    x, pool = a.allocate(b"\5"), b.wrap(Array(1))
    y, new = pool.slice(0, 1), pool.slice(1, 1)
    plan = rt.record(lambda: rt.copy(x, y))
    with stalled(current[1]):
        current[1].fill(pool.address(), 6)
        done = plan.run(views=[(y, new)])
        assert not done.wait_for(0.02)
    done.wait()
    current[1].synchronize()
    assert peek(new.address()) == 5


def wait_blocks_for_a_run_s_pinned_memory():
    x, y, pinned = Array(), a.allocate(SIZE), a.allocate(bytes(SIZE), pinned=True)
    plan = rt.record(lambda: (rt.copy(a.wrap(x), y), rt.copy(y, pinned)))
    a.sync()
    with stalled(current[0]) as latch:
        current[0].fill(x.address, 7)
        open_soon(latch)
        plan.run().wait()
        assert peek(pinned.address()) == 7


def a_buffer_may_be_viewed_while_a_plan_is_recorded():
    x = Array()
    whole, seen = a.wrap(x), []
    with stalled(current[0]) as latch:
        current[0].fill(x.address, 8)
        open_soon(latch)
        rt.record(lambda: seen.append(peek(whole.__cuda_array_interface__["data"][0])))
    assert seen == [8]


def view_of(buffer, protocol):
    """What keeps a consumer's array alive."""
    if protocol == "dlpack":
        return buffer.__dlpack__(stream=current[0].ptr, max_version=(1, 0))
    alias = buffer.slice(0, SIZE)
    assert alias.__cuda_array_interface__["data"] == (buffer.address(), False)
    return alias


def viewed_memory_outlasts_the_queued_kernels():
    for protocol in ("dlpack", "interface"):
        for busy_at_export in (True, False):
            for fails in ("never", "later"):
                busy, buffer = Stream(), a.allocate(SIZE)
                address, current[0] = buffer.address(), busy if busy_at_export else Stream()
                view = view_of(buffer, protocol)
                current[0] = Stream() if busy_at_export else busy
                doomed = a.receive(9, buffer) if fails == "later" else None
                with stalled(busy):
                    busy.fill(address, 1)
                    del view, buffer
                    if doomed:
                        doomed.cancel()
                        with pytest.raises(pl.Cancelled):
                            doomed.get()
                        rt.forget(9)
                    assert address not in [x.address() for x in [a.allocate(SIZE) for _ in "123"]]
                a.sync()
                a.trim()
                assert a.memory_usage().device.allocations == 0


def a_write_follows_the_kernels_of_a_dropped_view():
    for is_marked in (False, True):
        buffer = a.allocate(SIZE)
        view = view_of(buffer, "dlpack")
        if is_marked:
            with pytest.raises(pl.Timeout):
                a.receive(8, buffer, timeout=0).get()
        with stalled(current[0]) as latch:
            current[0].fill(buffer.address(), 1)
            open_soon(latch)
            del view
            a.fill(buffer, b"\2").get()
            current[0].synchronize()
        assert peek(buffer.address()) == 2
        a.sync()


def a_full_pool_waits_for_a_dropped_view():
    with pl.Runtime(
        ["cuda:0"], **OPTIONS | {"limits": LIMITS | {"device_pool_bytes": 4 << 20}}
    ) as r:
        view = view_of(r.device(0).allocate(3 << 20), "dlpack")
        with stalled(current[0]) as latch:
            del view
            open_soon(latch)
            r.device(0).allocate(3 << 20)
            assert peek(latch.address) == 1


def a_view_may_be_dropped_in_a_capture_or_outlive_its_stream():
    a.trim()
    stream = current[0] = Stream()
    view = view_of(a.allocate(SIZE), "dlpack")
    with context(0):
        call("cuStreamBeginCapture", 10010, c_void_p(stream.ptr), 0)
        del view
        assert a.memory_usage().device.allocations == 1
        graph = c_void_p()
        call("cuStreamEndCapture", 10000, c_void_p(stream.ptr), ctypes.byref(graph))
        call("cuGraphDestroy", 10000, graph)
    external = Stream()
    current[0] = SimpleNamespace(ptr=external.ptr)
    view = view_of(a.allocate(SIZE), "dlpack")
    current[0] = Stream()
    del stream, external, view
    a.trim()
    assert a.memory_usage().device.allocations == 0


def a_view_that_outlives_its_runtime_waits_for_its_kernels():
    with pl.Runtime(["cuda:0"], name="unmaps", **OPTIONS) as closed:
        view = view_of(closed.device(0).allocate(SIZE), "dlpack")
    with stalled(current[0]) as latch:
        open_soon(latch)
        del view
        assert peek(latch.address) == 1


def a_deleter_needs_no_gil():
    python, buffer = ctypes.pythonapi, a.allocate(SIZE)
    python.PyCapsule_GetPointer.restype = c_void_p
    capsule = ctypes.py_object(view_of(buffer, "dlpack"))
    managed = python.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    python.PyCapsule_SetName(capsule, b"used_dltensor_versioned")
    deleter = c_void_p.from_address(managed + 16)
    libc, thread = ctypes.CDLL(None), ctypes.c_ulong()
    with stalled(current[0]):
        libc.pthread_create(ctypes.byref(thread), None, deleter, c_void_p(managed))
        libc.pthread_join(thread, None)
        written = a.fill(buffer, b"\2")
        assert not written.wait_for(0.02)
    written.get()


def a_failure_after_wait_is_raised_by_the_next_call():
    x, y = Array(), a.allocate(bytes(SIZE))

    def fails_after_wait():
        with closed_latch() as latch:
            future = a.launch(overrun, pl.Shape(), latch, x)
            future.wait()
            future.wait()
        assert future.wait_for(pl.forever)
        return future

    for next_call in (lambda: a.fill(y, b"\1"), lambda: a.send(1, y), lambda: a.allocate(1)):
        fails_after_wait()
        b.allocate(1)
        with pytest.raises(pl.InvalidArgument, match="after its wait.*1000"):
            next_call()
        assert a.read(y).get()[0] == 0 and not rt.pending()
        a.sync()
    for look in (pl.Future.get, lambda _: a.sync()):
        with pytest.raises(pl.InvalidArgument, match="1000"):
            look(fails_after_wait())
        a.read(y).get()


def the_interface_is_read_in_full_and_checked():
    x = Array()
    ctypes.memmove(x.address, bytes(range(SIZE)), SIZE)
    x.changes = {"shape": (2, 2), "strides": (-4, 16), "typestr": "<i2"}
    x.changes |= {"data": (x.address + 4, True), "stream": None}
    assert list(a.read(x).get()) == [4, 5, 20, 21, 0, 1, 16, 17]
    with pytest.raises(pl.InvalidArgument, match="read-only"):
        a.receive(1, x)
    with pytest.raises(pl.InvalidArgument, match="int16 .* float32"):
        a.read_into(x, (ctypes.c_float * 2)())
    x.changes = {"shape": (3,), "strides": (-2,), "data": (x.address + 5, False)}
    assert list(a.read(a.wrap(x.address, SIZE).blocks(1, x)).get()) == [5, 3, 1]
    assert a.wrap(Array(shape=(0, 3), data=(0, False))).size() == 0
    for wrong in (
        {"mask": x},
        {"typestr": "|O8"},
        {"typestr": "float"},
        {"shape": (-1,)},
        {"shape": (2**40, 2**40)},
        {"strides": (1, 1)},
        {"data": None},
    ):
        with pytest.raises(pl.InvalidArgument, match="__cuda_array_interface__"):
            a.wrap(Array(**wrong))


def a_buffer_offers_the_interface_once_it_is_written():
    buffer, stream = a.allocate(SIZE), Stream()
    with stalled(stream) as latch:
        a.fill(buffer, b"\3", stream=stream)
        open_soon(latch)
        interface = buffer.__cuda_array_interface__
        assert peek(interface["data"][0]) == 3
    assert (interface["shape"], interface["typestr"], interface["stream"]) == ((SIZE,), "|u1", None)
    assert buffer.slice(0, 0).__cuda_array_interface__["data"] == (0, False)
    for unsuitable in (buffer.strided([2], [2], 1), a.allocate(1, pinned=True)):
        assert not hasattr(unsuitable, "__cuda_array_interface__")


LIMITS = {"copy_sms": 0}
OPTIONS = {"cache_dir": "", "limits": LIMITS}
rt, other = (pl.Runtime(["cuda:0", "cuda:1"], **OPTIONS) for _ in range(2))
a, b = rt.device(0), rt.device(1)
CONTEXTS = [make("cuDevicePrimaryCtxRetain", 7000, gpu) for gpu in (0, 1)]
stall = other.device(0).compile(SOURCE, "stall")
first, overrun = a.compile(SOURCE, ["first", "overrun"], checked=True)
current = [Stream(0), Stream(1)]
sys.modules["cupy"] = SimpleNamespace(
    ndarray=type("ndarray", (), {}),
    cuda=SimpleNamespace(Stream=Stream, get_current_stream=current.__getitem__),
)
for check in (
    wrapped_arrays_and_their_views_follow_the_current_stream,
    wait_orders_the_stream_of_a_wrapped_array,
    a_copy_between_gpus_follows_both_streams,
    a_run_follows_the_stream_of_its_new_destination,
    wait_blocks_for_a_run_s_pinned_memory,
    a_buffer_may_be_viewed_while_a_plan_is_recorded,
    viewed_memory_outlasts_the_queued_kernels,
    a_write_follows_the_kernels_of_a_dropped_view,
    a_full_pool_waits_for_a_dropped_view,
    a_view_may_be_dropped_in_a_capture_or_outlive_its_stream,
    a_view_that_outlives_its_runtime_waits_for_its_kernels,
    a_deleter_needs_no_gil,
    a_failure_after_wait_is_raised_by_the_next_call,
    the_interface_is_read_in_full_and_checked,
    a_buffer_offers_the_interface_once_it_is_written,
):
    print(check.__name__, flush=True)
    check()
    gc.collect()
left_at_exit = [view_of(a.allocate(SIZE), protocol) for protocol in ("dlpack", "interface")]
current.clear()
print("all ran")
