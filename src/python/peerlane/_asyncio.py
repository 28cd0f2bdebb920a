"""`await future`."""

import asyncio
import contextlib
from typing import TypeVar

from ._native import Future

T = TypeVar("T")


async def result_of(future: Future[T]) -> T:
    """Cancelling the task leaves the operation alone, as dropping its future does."""
    if not future.wait_for(0):
        loop, settled = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(settled.set)

        future.on_ready(wake)
        await settled.wait()
    return future.get()
