"""`await future`."""

import asyncio
import contextlib
from typing import Any, TypeVar

from ._native import Future, _Message

T = TypeVar("T")


def is_running() -> bool:
    """Whether this thread is in an event loop."""
    return asyncio._get_running_loop() is not None


async def result_of(future: Future[T]) -> T:
    """Cancelling the task leaves the operation alone, as dropping its future does."""
    await _settled(future)
    return future.get()


async def message_of(receive: _Message[T]) -> T:
    """Cancelling the task leaves the message in its queue."""
    receive._add_waiter()
    try:
        await _settled(receive)
        return receive.get()
    finally:
        receive._remove_waiter()


async def _settled(future: Future[Any]) -> None:
    # A message's own methods would count as a look at its outcome.
    if Future.wait_for(future, 0):
        return
    loop, settled = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(settled.set)

    Future.on_ready(future, wake)
    await settled.wait()
