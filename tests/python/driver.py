"""Calls the simulated driver as an application would."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

driver = ctypes.CDLL("libcuda.so.1")  # It is NVRTC too.


def call(name, version, *arguments):
    function = c_void_p()
    driver.cuGetProcAddress_v2(name.encode(), byref(function), version, c_size_t(0), None)
    assert ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*arguments) == 0, name


def make(name, version, *arguments):
    call(name, version, byref(handle := c_void_p()), *arguments)
    return handle
