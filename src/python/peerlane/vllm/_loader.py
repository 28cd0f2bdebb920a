"""A decoder rank's loads. They run on a thread of their own, so no step waits for a prefiller."""

import asyncio
import contextlib
import json
import logging
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import Error, PeerInfo, PeerLost, Remote, Transfer
from ._borrower import Load, Orders
from ._cache import PAGES, Cache
from ._lender import LEASES, NOTICES, SHARDS, SLOT_BYTES
from ._pages import Plan, decode, plan
from ._tickets import Lease, Refused

# A ticket's prefiller was listening when it was written, so one that takes longer has gone.
_CONNECT_SECONDS = 5.0
# Below `limits.view_pieces`.
_MAX_PIECES = 1 << 21

_log = logging.getLogger("vllm.peerlane")


class Outcome(NamedTuple):
    """Nothing more is written to the request's pages. Without a failure, they are right."""

    request: str
    failure: str = ""
    is_aborted: bool = False
    bytes: int = 0
    gets: int = 0
    seconds: float = 0.0


@dataclass(eq=False)
class _Prefiller:
    name: str
    peers: list[str] = field(default_factory=list)
    is_known: asyncio.Event = field(default_factory=asyncio.Event)
    sources: list[tuple[Plan, Remote]] = field(default_factory=list)
    leases: Remote | None = None
    failure: str = ""
    has_served: bool = False


class Loader:
    """One rank of a decoder `speaks` for it: that one renews and ends the leases."""

    def __init__(self, cache: Cache, timeout: float, *, speaks: bool, spread: int = 0) -> None:
        self._cache, self._runtime = cache, cache.runtime
        self._timeout, self._speaks, self._spread = timeout, speaks, spread
        self._outcomes: deque[Outcome] = deque()
        # The rest belongs to the thread.
        self._prefillers: dict[str, _Prefiller] = {}
        self._loads: dict[str, asyncio.Task[Outcome]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="peerlane-loads", daemon=True
        )
        self._thread.start()
        self._subscription = self._runtime.on_peer(self._on_peer)

    def submit(self, orders: Orders) -> None:
        """Call it on the thread, and with the stream, that runs the model."""
        if orders.loads:
            self._cache.order_loads()
        if orders:
            self._loop.call_soon_threadsafe(self._obey, orders)

    def take_outcomes(self) -> list[Outcome]:
        """Each load has exactly one."""
        return [self._outcomes.popleft() for _ in range(len(self._outcomes))]

    def close(self) -> None:
        self._subscription.cancel()
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _obey(self, orders: Orders) -> None:
        for load in orders.loads:
            self._start(load)
        for request in orders.aborted:
            if task := self._loads.pop(request, None):
                task.cancel()
        if self._speaks:
            notices: dict[_Prefiller, list[list[int]]] = defaultdict(lambda: [[], []])
            for kind, leases in enumerate((orders.renewed, orders.released)):
                for lease in leases:
                    notices[self._prefiller(lease)][kind].append(lease.id)
            for prefiller, notice in notices.items():
                self._spawn(self._tell(prefiller, json.dumps(notice).encode()))

    def _start(self, load: Load) -> None:
        def report(task: "asyncio.Task[Outcome]") -> None:
            self._loads.pop(load.request, None)
            if task.cancelled():
                outcome = Outcome(load.request, "it was aborted", is_aborted=True)
            elif error := task.exception():
                is_expected = isinstance(error, Error | Refused)
                outcome = Outcome(load.request, str(error) if is_expected else repr(error))
                _log.warning(
                    "The KV cache of request %s was not loaded: %s",
                    load.request,
                    outcome.failure,
                    exc_info=None if is_expected else error,
                )
            else:
                outcome = task.result()
            self._outcomes.append(outcome)

        self._loads[load.request] = self._spawn(self._load(load))
        self._loads[load.request].add_done_callback(report)

    async def _load(self, load: Load) -> Outcome:
        if isinstance(load.ticket, str):
            raise Refused(load.ticket)
        start, lease = time.monotonic(), load.ticket.lease
        prefiller = self._prefiller(lease)
        await prefiller.is_known.wait()
        if prefiller.failure or prefiller.leases is None:
            raise Refused(prefiller.failure)
        if load.other_weights:  # Only now, since another model's name says more.
            raise Refused(load.other_weights)
        cache, leases = self._cache, prefiller.leases
        gets: list[Transfer] = []
        size = 0
        try:
            for each, remote in prefiller.sources:
                pieces = each.pieces(load.ticket.pages, load.wanted)
                for first in range(0, pieces.shape[1], _MAX_PIECES):
                    theirs, ours, sizes = pieces[:, first : first + _MAX_PIECES]
                    source, to = remote.ranges(theirs, sizes), cache.buffer.ranges(ours, sizes)
                    size += to.size()
                    gets.append(
                        to.device().get(source, to, stream=cache.stream, timeout=self._timeout)
                    )
            reports = [await get for get in gets]
        except BaseException:
            await _stopped(gets)
            raise
        slot = await self._read(leases.slice(lease.slot * SLOT_BYTES, SLOT_BYTES))
        if int.from_bytes(slot, sys.byteorder) != lease.id:
            raise Refused("its lease had ended when the pages landed")
        if reports and not prefiller.has_served:
            prefiller.has_served = True
            route, reason = reports[0].route, reports[0].reason
            _log.info("Pages come from the prefiller at %s by %s: %s", lease.address, route, reason)
        return Outcome(load.request, bytes=size, gets=len(gets), seconds=time.monotonic() - start)

    async def _read(self, remote: Remote) -> bytearray:
        data = bytearray(remote.size())
        await self._cache.host.get(remote, data, timeout=self._timeout)
        return data

    async def _tell(self, prefiller: _Prefiller, notice: bytes) -> None:
        with contextlib.suppress(Error):  # The leases expire instead.
            await self._runtime.send_message(
                NOTICES, notice, peer=prefiller.name, timeout=self._timeout
            )

    def _prefiller(self, lease: Lease) -> _Prefiller:
        if lease.prefiller not in self._prefillers:
            prefiller = self._prefillers[lease.prefiller] = _Prefiller(lease.prefiller)
            self._spawn(self._meet(prefiller, lease.address))
        return self._prefillers[lease.prefiller]

    async def _meet(self, prefiller: _Prefiller, address: str) -> None:
        runtime, timeout = self._runtime, self._timeout

        def connect(peer: str, address: str) -> None:
            if prefiller.failure:
                raise PeerLost("it was lost")
            runtime.add_peer(peer, address)
            prefiller.peers.append(peer)

        try:
            connect(prefiller.name, address)
            shards = runtime.remote(prefiller.name, SHARDS, timeout=min(timeout, _CONNECT_SECONDS))
            plans = plan(self._cache.shard, decode(await self._read(await shards)), self._spread)
            for each in plans:
                if each.peer != self._cache.shard.peer:  # An engine may decode its own prefill.
                    connect(each.peer, each.address)
            remotes = [runtime.remote(each.peer, PAGES, timeout=timeout) for each in plans]
            prefiller.sources = [(it, await got) for it, got in zip(plans, remotes, strict=True)]
            prefiller.leases = await runtime.remote(prefiller.name, LEASES, timeout=timeout)
        except Refused as refusal:  # It stays connected, so that its leases can be ended.
            prefiller.failure = f"the prefiller at {address} does not match: {refusal}"
        except Exception as error:
            self._forget(prefiller, f"the prefiller at {address} cannot be reached: {error}")
        finally:
            prefiller.is_known.set()

    def _on_peer(self, peer: PeerInfo) -> None:
        if peer.state == "lost":
            with contextlib.suppress(RuntimeError):  # The loop has been closed.
                self._loop.call_soon_threadsafe(self._lose, peer)

    def _lose(self, peer: PeerInfo) -> None:
        for prefiller in list(self._prefillers.values()):
            if peer.name in prefiller.peers:
                self._forget(prefiller, f"the prefiller was lost: {peer.reason}")

    def _forget(self, prefiller: _Prefiller, why: str) -> None:
        """Fails its loads at once. If it is alive after all, its next ticket connects anew."""
        if self._prefillers.get(prefiller.name) is not prefiller:
            return
        del self._prefillers[prefiller.name]
        was_mapped = len(prefiller.peers) > 1
        prefiller.failure, prefiller.sources, prefiller.leases = why, [], None
        for peer in prefiller.peers:
            self._runtime.remove_peer(peer)
        if was_mapped:
            self._spawn(self._unmap(list(self._loads.values())))

    async def _unmap(self, loads: "list[asyncio.Task[Outcome]]") -> None:
        """A mapping keeps a dead prefiller's cache allocated, and its successor needs the room."""
        if loads:
            await asyncio.wait(loads)
        self._cache.buffer.device().trim()


async def _stopped(gets: list[Transfer]) -> None:
    """Returns once none of them can write, even if the task is cancelled meanwhile."""
    for get in gets:
        get.cancel()
    for get in gets:
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                with contextlib.suppress(Error):
                    await get
                break
