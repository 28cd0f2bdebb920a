"""Times the Python package against PyTorch and CuPy on cuda:0, and checks every byte."""

import argparse
import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
import torch

import peerlane as pl

ADD = 'extern "C" __global__ void add(int* x, int n) { x[threadIdx.x] += n; }'
ROUNDS = 9


def micros(
    work: Callable[[], object], count: int, drain: Callable[[], object], timed: bool = True
) -> float:
    """The median time of one of `count` calls; `timed` says whether the drain counts."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(count):
            work()
        called = time.perf_counter()
        drain()
        times.append(((time.perf_counter() if timed else called) - start) / count * 1e6)
    return statistics.median(times[2:])


def show(work: str, ours: float, theirs: float, right: bool) -> None:
    if not right:
        raise SystemExit(f"{work}: wrong bytes")
    print(f"{work:58} {ours:9.2f} us, baseline {theirs:9.2f} us: {ours / theirs:.2f} x", flush=True)


def small(rt: pl.Runtime) -> None:
    device, one, two = rt.device(0), torch.cuda.Stream(), torch.cuda.Stream()
    x, y = torch.randn(1024, device="cuda"), torch.zeros(1024, device="cuda")
    source, to = device.wrap(x), device.wrap(y)
    torch.cuda.synchronize()
    torch.cuda.set_stream(two)  # Once, so that no loop pays for a switch.

    def baseline() -> None:
        two.wait_stream(one)
        y.copy_(x, non_blocking=True)
        one.wait_stream(two)

    def halves(x: Any, y: Any) -> None:
        sent, got = device.send(1, x, stream=one), device.receive(1, y, stream=two)
        sent.wait_on(one)
        got.wait_on(two)

    def copy() -> None:
        rt.copy(source, to, stream=one).wait_on(two)

    theirs = micros(baseline, 2000, torch.cuda.synchronize)
    cases: dict[str, Callable[[], None]] = {
        "4 KiB, wrapped, copy() after one stream and before another": copy,
        "4 KiB, wrapped, send and receive, both streams both ways": lambda: halves(source, to),
        "4 KiB, plain tensors, the same": lambda: halves(x, y),
    }
    for name, work in cases.items():
        y.zero_()
        torch.cuda.synchronize()
        show(name, micros(work, 2000, torch.cuda.synchronize), theirs, torch.equal(x, y))


def launch(rt: pl.Runtime) -> None:
    device, x = rt.device(0), cupy.zeros(32, "int32")
    raw, arguments = cupy.RawKernel(ADD, "add"), (x, np.int32(1))
    theirs = micros(lambda: raw((1,), (32,), arguments), 500, torch.cuda.synchronize, False)
    kernel, shape, buffer = device.compile(ADD, "add"), pl.Shape(1, 32), device.wrap(x)
    ours = micros(lambda: device.launch(kernel, shape, buffer, 1), 500, device.sync, False)
    show("the caller's time in launch", ours, theirs, bool((x == 2 * ROUNDS * 500).all()))
    buffer = device.wrap(x.data.ptr, x.nbytes, x)
    ours = micros(lambda: device.launch(kernel, shape, buffer, 1), 500, device.sync, False)
    right = bool((x == 3 * ROUNDS * 500).all())
    show("the same with a buffer that follows no stream", ours, theirs, right)


def state_dict() -> list[torch.Tensor]:
    """1,000 tensors of 4 KiB to 4 MiB, about 480 MiB in all."""
    torch.manual_seed(0)
    sizes = [1024 << i % 11 for i in range(660)] + [1024 << i % 3 for i in range(340)]
    return [torch.randn(size, device="cuda") for size in sizes]


def sender(pipe: Any, address: str, staging: int) -> None:
    tensors = state_dict()
    torch.cuda.synchronize()
    pipe.send(tensors)
    with pl.Runtime(["cuda:0"], name="sender", limits={"staging_bytes": staging}) as rt:
        rt.add_peer("receiver", address)
        for data in (rt.device(0).wrap(tensors), tensors):
            for _ in range(ROUNDS):
                rt.device(0).send(1, data, peer="receiver").get()
        pipe.recv()


def two_processes(staging: int, folder: str) -> None:
    spawn = torch.multiprocessing.get_context("spawn")
    pipe, other_end = spawn.Pipe()
    limits = {"staging_bytes": staging}
    with pl.Runtime(["cuda:0"], name="receiver", listen=f"unix:{folder}/s", limits=limits) as rt:
        rt.add_peer("sender")
        child = spawn.Process(target=sender, args=(other_end, rt.address(), staging), daemon=True)
        child.start()
        other_end.close()
        shared = pipe.recv()
        own = [torch.zeros_like(tensor) for tensor in shared]

        def loop() -> None:
            for to, source in zip(own, shared, strict=True):
                to.copy_(source, non_blocking=True)

        def receive(data: Any) -> None:
            rt.device(0).receive(1, data, peer="sender").get()

        theirs = micros(loop, 1, torch.cuda.synchronize)
        for name, data in (("wrapped", rt.device(0).wrap(own)), ("plain", own)):
            torch._foreach_zero_(own)
            torch.cuda.synchronize()
            ours = micros(functools.partial(receive, data), 1, torch.cuda.synchronize)
            right = all(map(torch.equal, own, shared))
            show(f"state dict, {name}, {staging >> 20} MiB of staging", ours, theirs, right)
        shared.clear()
        pipe.send("done")
        child.join()


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name(0))
    with pl.Runtime(["cuda:0"]) as rt:
        small(rt)
        launch(rt)
    with tempfile.TemporaryDirectory() as folder:
        for staging in (8 << 20, 32 << 20, 64 << 20):
            two_processes(staging, folder)


if __name__ == "__main__":
    main()
