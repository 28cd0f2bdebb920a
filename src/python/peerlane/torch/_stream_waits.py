"""The transfers of one group that streams wait for, and that the host has not seen end."""

import atexit
import os
import sys
from collections import deque
from typing import Any

from .. import Future, forever
from .._native import _FatalFailures


def blocks_host() -> bool:
    """Whether the environment asks for a `wait()` that blocks and raises."""
    names = "PEERLANE_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT"
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "true") for name in names)


class StreamWaits:
    """A stream cannot be told of a failure, so one that comes after `add` ends the process."""

    def __init__(self) -> None:
        self._fatal = _FatalFailures()
        self._unsettled: deque[Future[Any]] = deque()
        self._process = os.getpid()
        atexit.register(self._finish_at_exit)

    def add(self, transfer: Future[Any]) -> None:
        """Orders the current stream after it. Raises if it has failed already."""
        self._fatal.enqueue_wait(transfer)
        unsettled = self._unsettled
        unsettled.append(transfer)
        # Two for each new one, so that a slow one at the front keeps no others.
        for _ in range(2):
            oldest = self._take()
            if oldest is not None and not oldest.wait_for(0):
                unsettled.append(oldest)

    def finish(self) -> None:
        """Waits for them all, since the program takes them for done."""
        try:
            while (oldest := self._take()) is not None:
                oldest.wait_for(forever)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """From now on, a failure lets its stream go on."""
        self._fatal.end()
        self._unsettled.clear()
        atexit.unregister(self._finish_at_exit)

    def _take(self) -> Future[Any] | None:
        try:
            return self._unsettled.popleft()
        except IndexError:
            return None

    def _finish_at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        if hasattr(sys, "last_value"):  # It is ending by an exception.
            self.abandon()
        else:
            self.finish()
