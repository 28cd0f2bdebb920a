import contextlib
import os

import pytest
from engines import SECRET, Engine

os.environ.update(
    DO_NOT_TRACK="1",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",
    PEERLANE_SECRET=SECRET,
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
)


def _starter():
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            contextlib.closing(Engine(*arguments, **options))
        )


start = pytest.fixture(_starter, name="start")
start_shared = pytest.fixture(_starter, name="start_shared", scope="module")
