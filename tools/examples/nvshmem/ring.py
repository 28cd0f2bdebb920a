"""Runs a kernel that calls NVSHMEM, between a write and a read of peerlane's, and checks it.

Each PE passes its values to the next. Alone, on one GPU, it is its own next. It needs nvcc, NumPy,
and NVSHMEM: the wheel that PyTorch brings, or an installation in NVSHMEM_HOME.
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import peerlane as pl

COUNT = 10_000
INITIALIZED = 2  # NVSHMEM_STATUS_IS_INITIALIZED; the higher ones are for PEs that share a GPU.


def say(text: str) -> None:
    """Before each step, since NVSHMEM ends the process on many errors."""
    print(text, flush=True)


def check(call: str, status: int) -> None:
    if status != 0:
        raise RuntimeError(f"{call} returned {status}; NVSHMEM_DEBUG=INFO tells more")


def find_nvshmem() -> Path:
    if home := os.environ.get("NVSHMEM_HOME"):
        return Path(home)
    wheel = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvshmem")
    if not wheel or not wheel.submodule_search_locations:
        sys.exit("NVSHMEM was not found; pip install nvidia-nvshmem-cu13, or set NVSHMEM_HOME")
    return Path(next(iter(wheel.submodule_search_locations)))


def build(home: Path, architecture: str) -> bytes:
    """A kernel must be linked with NVSHMEM's device library, which `Device.compile` cannot do."""
    with tempfile.TemporaryDirectory() as folder:
        unit, image = f"{folder}/ring.o", f"{folder}/ring.cubin"
        nvcc = ["nvcc", f"-arch={architecture}"]
        source = str(Path(__file__).with_name("ring.cu"))
        subprocess.run([*nvcc, "-dc", f"-I{home}/include", source, "-o", unit], check=True)
        link = ["-dlink", "-cubin", unit, f"-L{home}/lib", "-lnvshmem_device", "-o", image]
        subprocess.run([*nvcc, *link], check=True)
        return Path(image).read_bytes()


def start_nvshmem(home: Path, gpu: int) -> ctypes.CDLL:
    """NVSHMEM takes the current context. A device `cuda:N` has the GPU's primary one."""
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu))
    check("cuCtxSetCurrent", driver.cuCtxSetCurrent(context))
    nvshmem = ctypes.CDLL(str(home / "lib/libnvshmem_host.so.3"))
    nvshmem.nvshmem_malloc.restype = ctypes.c_void_p
    check("nvshmemx_hostlib_init_attr", nvshmem.nvshmemx_hostlib_init_attr(0, None))
    # That call succeeds even if only the bootstrap has.
    if nvshmem.nvshmemx_init_status() < INITIALIZED:
        raise RuntimeError("NVSHMEM could not set up the GPU; NVSHMEM_DEBUG=INFO tells why")
    return nvshmem


def values_of(pe: int) -> bytes:
    return (np.arange(COUNT, dtype=np.int32) * 7 + pe + 1).tobytes()


def main() -> int:
    gpu = int(os.environ.get("LOCAL_RANK", "0"))
    home = find_nvshmem()
    hooks: list[str] = []
    with pl.Runtime([f"cuda:{gpu}"]) as runtime:
        device = runtime.device(0)
        architecture = device.info().architecture
        say(f"Building ring.cu for {architecture} with {home}")
        image = build(home, architecture)

        say("Starting NVSHMEM")
        nvshmem = start_nvshmem(home, gpu)
        pe, pes = nvshmem.nvshmem_my_pe(), nvshmem.nvshmem_n_pes()
        inbox = ctypes.c_void_p(nvshmem.nvshmem_malloc(ctypes.c_size_t(4 * COUNT)))
        if not inbox:
            raise RuntimeError("nvshmem_malloc returned null")

        def after_load(module: int) -> None:
            check("nvshmemx_cumodule_init", nvshmem.nvshmemx_cumodule_init(ctypes.c_void_p(module)))
            hooks.append("after_load")

        def before_unload(module: int) -> None:
            status = nvshmem.nvshmemx_cumodule_finalize(ctypes.c_void_p(module))
            check("nvshmemx_cumodule_finalize", status)
            hooks.append("before_unload")

        say("Loading the kernel")
        shift = device.load(image, "shift", after_load=after_load, before_unload=before_unload)

        say(f"Launching it as PE {pe} of {pes}")
        values, received, seen = (device.allocate(size) for size in (4 * COUNT, 4 * COUNT, 8))
        device.write(values, values_of(pe))
        device.write(received, bytes(4 * COUNT))
        # NVSHMEM's barriers need a launch whose blocks all run at once.
        shape = pl.Shape(1, 256, cooperative=True)
        device.launch(shift, shape, pl.in_(values), inbox, received, seen, np.int32(COUNT))
        result = np.frombuffer(device.read(received).get(), np.int32)
        identity = np.frombuffer(device.read(seen).get(), np.int32).tolist()
        say("Closing the runtime, which unloads the kernel")

    wrong = np.count_nonzero(result != np.frombuffer(values_of((pe - 1) % pes), np.int32))
    say(f"The kernel saw PE {identity[0]} of {identity[1]}; {wrong} of {COUNT} values are wrong")
    say(f"The hooks that ran: {', '.join(hooks)}")
    nvshmem.nvshmem_free(inbox)
    nvshmem.nvshmemx_hostlib_finalize()
    right = wrong == 0 and identity == [pe, pes] and hooks == ["after_load", "before_unload"]
    say("The result is right." if right else "The result is WRONG.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
