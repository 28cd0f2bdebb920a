"""The transfers of one group that streams wait for, and that the host has not seen end."""

import atexit
import os
import sys
from collections import deque
from typing import Any

import torch

from .. import Future, InvalidArgument, forever
from .._native import _FatalFailures


def blocks_host() -> bool:
    """Whether the environment asks for a `wait()` that blocks and raises."""
    names = "PEERLANE_BLOCKING_WAIT", "TORCH_NCCL_BLOCKING_WAIT"
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "true") for name in names)


def refuse_capture(what: str) -> None:
    """For work that would invalidate a capture of the current stream, or that no replay repeats."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InvalidArgument(f"{what} cannot be part of a CUDA graph; call it outside the capture")


class StreamWaits:
    """A stream cannot be told of a failure, so one that comes after `add` ends the process."""

    def __init__(self, gpu: str) -> None:
        self._gpu, self._has_graphs = gpu, False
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

    def add_captured(self, transfer: Future[Any]) -> None:
        """The same for each replay of the graph that is being captured."""
        self._fatal.enqueue_wait(transfer)
        self._has_graphs = True

    def finish(self) -> None:
        """Waits for them all, since the program takes them for done."""
        try:
            while (oldest := self._take()) is not None:
                oldest.wait_for(forever)
            if self._has_graphs:  # Only the driver knows of their replays.
                torch.cuda.synchronize(self._gpu)
        finally:
            self.abandon()

    def abandon(self) -> None:
        """From now on, a failure lets its stream go on."""
        self._fatal.end()
        self._unsettled.clear()
        self._has_graphs = False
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
