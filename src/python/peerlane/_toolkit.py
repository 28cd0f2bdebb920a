"""NVRTC from NVIDIA's wheels."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path


@functools.cache
def offer_wheels() -> None:
    """Loads each NVRTC on `sys.path`, which only Python knows.

    The library then finds by name the one that suits the driver, and the headers beside it.
    """
    if os.environ.get("PEERLANE_NVRTC"):
        return
    for folder in sys.path:
        for library in sorted(Path(folder, "nvidia").glob("cu*/lib/libnvrtc.so.*")):
            with contextlib.suppress(OSError):  # A Toolkit may yet serve.
                ctypes.CDLL(str(library))
