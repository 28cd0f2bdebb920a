"""The one runtime of a process's groups, and what it knows of the other ranks."""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from .. import Error, Future, InvalidArgument, forever
from .._native import _UnlessLost
from ._meeting import peer
from ._rendezvous import Endpoint, Introduction, own_gpu

NO_TIMEOUT = _UnlessLost(forever)
"""Of all that is posted, until a wait gives it one. It fails at once if its rank is lost."""

# A message id. Each of these is a list of the groups that its sender has left.
_NOTICE = 2**64 - 1


@dataclass
class _Peer:
    notice: Future[None] | None = None  # The first to it, which settles once the two are connected.
    is_in_touch: bool = False  # Either has called the other.
    untold: list[int] = field(default_factory=list)  # The groups with it that this rank has left.
    loss: str = ""


class SharedRuntime:
    """It lasts from the first group until the last has ended. Thread-safe."""

    _current: ClassVar["SharedRuntime | None"] = None
    _generations: ClassVar = itertools.count()

    @classmethod
    def for_group(
        cls, rank: int, size: int, options: Mapping[str, Any], gpu: str | None
    ) -> "SharedRuntime":
        """`rank` and `size` are the world's. The caller must then `join`."""
        shared = cls._current
        if shared is not None and shared._process == os.getpid():
            if changed := [k for k, v in options.items() if shared._options.get(k) != v]:
                raise InvalidArgument(
                    f"pg_options changes {', '.join(changed)}, but all groups of a process share "
                    "the first one's runtime; pass them to that one"
                )
            if gpu and gpu != shared.gpu:
                raise InvalidArgument(
                    f"device_id is {gpu}, but all groups of a process have the first one's GPU, "
                    f"{shared.gpu}; use one process for each GPU"
                )
            return shared
        if not dist.is_initialized():
            cls._generations = itertools.count()
        # Within one world, other ranks may still know this rank's earlier runtime as lost.
        generation = next(cls._generations)
        name = f"{peer(rank)}.{generation}" if generation else peer(rank)
        cls._current = cls(name, size, options, gpu or own_gpu(rank))
        return cls._current

    def __init__(self, name: str, size: int, options: Mapping[str, Any], gpu: str | None) -> None:
        if fixed := sorted({"name", "devices"} & set(options)):
            raise InvalidArgument(f"pg_options has {fixed[0]}, which the back end chooses itself")
        names = ["host", gpu] if gpu else ["host"]
        self._endpoint = Endpoint(name, names, size, **options)
        self.runtime, self.calls, self.gpu = self._endpoint.runtime, self._endpoint.calls, gpu
        self.calls.expect_ranks()
        self.devices = {
            torch.device(each.replace("host", "cpu")): self.runtime.device(index)
            for index, each in enumerate(names)
        }
        self.callbacks = ThreadPoolExecutor(64, "peerlane-futures")
        """For the application's, which may wait for the runtime's callbacks, or for each other."""
        self._options = dict(options)
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._peers: dict[str, _Peer] = {}
        self._groups: dict[int, Callable[[str, str], None]] = {}
        self._early: list[tuple[int, str]] = []  # Who has left a group that is being joined.
        self._next_group = 0
        self.calls.watch(True, _NOTICE, self._hear)

    def introduce(
        self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta
    ) -> tuple[int, Introduction]:
        """Also returns a number that none of these ranks has given a group."""
        try:
            introduction = self._endpoint.introduce(store, rank, ranks, timeout, self._next_group)
        except BaseException:
            if not self._groups:
                self._close(at_once=True)
            raise
        return max(introduction.notes), introduction

    def join(self, number: int, names: Sequence[str], on_gone: Callable[[str, str], None]) -> None:
        """`on_gone(name, why)` is called for each peer that is lost, or leaves this group."""
        with self._lock:
            self._next_group = number + 1
            self._groups[number] = on_gone
            early, self._early = self._early, []
            lost = [(name, self._peers[name].loss) for name in names if name in self._peers]
        for name, loss in lost:
            if loss:
                on_gone(name, loss)
        for left, name in early:
            self._note_left(left, name)

    def leave(self, number: int, names: Sequence[str], at_once: bool) -> None:
        with self._lock:
            if self._groups.pop(number, None) is None:
                return
            is_last = not self._groups
            for name in [] if is_last else names:
                other = self._peers.setdefault(name, _Peer())
                other.untold.append(number)
                if other.is_in_touch:
                    self._tell(name, other)
        if is_last:
            self._close(at_once)

    def call(self, name: str, address: str) -> Future[None]:
        """Begins to connect, unless it has. The result settles once that has ended, in any way."""
        with self._lock:
            other = self._peers.setdefault(name, _Peer())
            if other.notice is None:
                self.runtime.add_peer(name, address)
                other.notice = self._tell(name, other)
            return other.notice

    def _tell(self, name: str, other: _Peer) -> Future[None]:
        other.is_in_touch = True
        text, other.untold = json.dumps(other.untold).encode(), []
        return self.runtime.send_message(_NOTICE, text, peer=name, timeout=NO_TIMEOUT)

    def _hear(self, name: str, loss: str) -> None:
        with self._lock:
            other = self._peers.setdefault(name, _Peer())
            other.loss, other.is_in_touch = other.loss or loss, True
            groups = list(self._groups.values()) if loss else []
        for on_gone in groups:
            on_gone(name, loss)
        if loss:
            return
        with contextlib.suppress(Error):  # The runtime is closing, or the peer is lost.
            notice = self.runtime.receive_message(_NOTICE, peer=name, timeout=NO_TIMEOUT).get()
            for number in json.loads(bytes(notice)):
                self._note_left(number, name)
            with self._lock:
                if other.untold:
                    self._tell(name, other)

    def _note_left(self, number: int, name: str) -> None:
        with self._lock:
            on_gone = self._groups.get(number)
            if number >= self._next_group:
                self._early.append((number, name))
        if on_gone:
            on_gone(name, f"the peer '{name}' has destroyed or aborted this group")

    def _close(self, at_once: bool) -> None:
        if SharedRuntime._current is self:
            SharedRuntime._current = None
        # Closing alone would give a paused rank time to take the last frames.
        for other in self.runtime.peers() if at_once else []:
            self.runtime.remove_peer(other.name)
        self.runtime.close()
        self.callbacks.shutdown(wait=False)
