"""An application that captures calls into a CUDA graph, on the simulated driver."""

from ctypes import byref, c_size_t, c_void_p

import pytest

import peerlane as pl
from driver import call, make


def captured(work):
    call("cuStreamBeginCapture", 10010, stream, 0)
    result = work()
    call("cuStreamEndCapture", 10000, stream, byref(graph := c_void_p()))
    executable = make("cuGraphInstantiateWithFlags", 11040, graph, c_size_t(0))
    call("cuGraphDestroy", 10000, graph)
    return executable, result


def replay(executable):
    call("cuGraphLaunch", 10000, executable, stream)
    call("cuStreamSynchronize", 2000, stream)


def there_and_back():
    got = a.receive(1, y, stream=stream.value)
    a.send(1, x, stream=stream.value).wait()
    got.wait()
    return got


rt = pl.Runtime(["cuda:0"])
a = rt.device(0)
call("cuCtxPushCurrent", 4000, make("cuDevicePrimaryCtxRetain", 7000, 0))
stream = make("cuStreamCreate", 2000, 1)
x, y = a.allocate(b"one"), a.allocate(3)
graph, got = captured(there_and_back)
assert repr(got) == "<peerlane.Transfer captured>" and not got.cancel()
for data in (b"two", b"six"):
    a.write(x, data, stream=stream.value).wait()
    replay(graph)
    assert a.read(y, stream=stream.value).get() == data
for misuse, words in [
    (got.get, "each replay"),
    (got.wait, "own capture"),
    (lambda: a.read(y), "stream"),
]:
    with pytest.raises(pl.InvalidArgument, match=words):
        misuse()

lonely, _ = captured(lambda: a.receive(2, y, stream=stream.value, timeout=0.01).wait())
a.sync()
replay(lonely)
with pytest.raises(pl.Timeout, match="captured receive 2"):
    a.sync()
for each in (graph, lonely):
    call("cuGraphExecDestroy", 10000, each)
rt.close()
print("all ran")
