"""Makes the runtimes of ranks that share a store known to each other."""

import os
import secrets
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .. import InvalidArgument, Runtime, forever
from .._native import _KeyPair, _RankCalls, _UnlessLost
from ._addresses import host_of, host_toward, named_host, network_identity
from ._meeting import Meeting, peer

_GREETING = 2**64 - 1  # A message id.
_GREETING_SECONDS = 60.0  # All ranks are listening by then.


def own_gpu(rank: int) -> str | None:
    """The current GPU once CUDA is in use; before that, the one that goes with the local rank."""
    if not torch.cuda.is_available():
        return None
    if torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', rank)) % torch.cuda.device_count()}"


class Introduction(NamedTuple):
    names: list[str]
    addresses: list[str]
    notes: list[Any]
    host: str  # This rank's.
    store: dist.Store  # Which nobody else has written to.


class Endpoint:
    """A rank's runtime, and what others need to reach it. `options` are those of `Runtime`."""

    def __init__(self, name: str, devices: Sequence[str], ranks: int, **options: Any) -> None:
        self.name = name
        self._listen = options.pop("listen", "")
        secret = options.pop("secret", None)
        if secret is None:
            secret = os.environb.get(b"PEERLANE_SECRET")
        self._has_secret = bool(secret)
        if isinstance(limits := options.get("limits") or {}, dict):
            options["limits"] = {"peers": max(2 * ranks, 1024)} | limits
        self.runtime = Runtime(devices, name=name, secret=secret or secrets.token_hex(), **options)
        self.calls = _RankCalls(self.runtime)
        self._addresses: dict[str, str] = {}  # By what was asked for.
        self._trusted = {name}

    def introduce(
        self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta, note: Any = 0
    ) -> Introduction:
        """Each of `ranks` calls it. When it returns, they all listen, and would let this one in."""
        host = "" if self._listen else named_host()
        meeting = Meeting(store, rank, ranks, timeout)
        keys = _KeyPair()
        own = {"name": self.name, "machine": network_identity(), "note": note}
        own["key"] = "" if self._has_secret else keys.public_key().hex()
        cards = meeting.gather(own, lambda cards: _deal_secret(keys, cards))
        names = [card["name"] for card in cards]
        if len({not card["key"] for card in cards}) > 1:
            given = next(card["name"] for card in cards if not card["key"])
            raise InvalidArgument(
                f"{given} was given a secret, and another rank was not; give all the same, or none"
            )
        if not self._has_secret:
            secret = f"{cards[ranks.index(rank)]['secret'] ^ _pad(keys, cards[0]):064x}"
            # Two ranks keep the secret of their first meeting.
            for name in set(names) - self._trusted:
                self.calls.trust(name, secret)
            self._trusted.update(names)
        if len({card["machine"] for card in cards}) == 1:
            host = host or "127.0.0.1"
        else:
            host = host or host_toward(host_of(store))
            others = meeting.gather(host)
            # On the launcher's own machine, its name often stands for the loopback.
            host = host or next(filter(None, map(host_toward, filter(None, others))), "")
        if not host and not self._listen:
            raise InvalidArgument(
                f"the ranks are on several machines, but {host_of(store)} leads none of them to a "
                "network; set PEERLANE_HOST to an address at which the others reach this one"
            )
        wanted = self._listen or (f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0")
        if wanted not in self._addresses:
            self._addresses[wanted] = self.calls.listen(wanted)
        addresses = meeting.gather(self._addresses[wanted])
        meeting.end()
        return Introduction(names, addresses, [card["note"] for card in cards], host, meeting.store)


def _deal_secret(keys: _KeyPair, cards: list[dict[str, Any]]) -> None:
    """The first rank makes one up, and adds it to each card in a form that only its owner reads."""
    secret = secrets.randbits(256)
    for card in cards:
        if card["key"]:
            card["secret"] = secret ^ _pad(keys, card)


def _pad(keys: _KeyPair, other: dict[str, Any]) -> int:
    """What the key exchange with that card's owner gives. Keys last for only one meeting."""
    return int(keys.secret_with(bytes.fromhex(other["key"])), 16)


def init(
    devices: Sequence[str] | None = None,
    *,
    timeout: float | timedelta = 600,
    **options: Any,
) -> Runtime:
    """A runtime that is connected to every other rank's, under the names that `peer` gives.

    Every rank calls it. By default it has one device: this rank's GPU, or `host` on a machine
    without one. `options` are those of `Runtime`, but for `name`.
    """
    if not isinstance(timeout, timedelta):
        timeout = timedelta(seconds=min(timeout, 1e9))
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        rank, size = dist.get_rank(), dist.get_world_size()
    elif missing := sorted({"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} - set(os.environ)):
        raise InvalidArgument(
            f"init: {', '.join(missing)} not set; start this under torchrun, or call "
            "torch.distributed.init_process_group first"
        )
    else:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    devices = [own_gpu(rank) or "host"] if devices is None else devices
    endpoint = Endpoint(peer(rank), devices, size, **options)
    try:
        addresses = endpoint.introduce(store, rank, range(size), timeout).addresses
        _connect(endpoint.runtime, rank, addresses, timeout)
    except BaseException:
        endpoint.runtime.close()
        raise
    return endpoint.runtime


def _connect(runtime: Runtime, rank: int, addresses: list[str], timeout: timedelta) -> None:
    """Only a connection that has been made can be lost, and so tell of a rank's death."""
    limit = _UnlessLost(min(timeout.total_seconds(), _GREETING_SECONDS))
    sent, heard = [], []
    for other, address in enumerate(addresses):
        if other != rank:
            runtime.add_peer(peer(other), address if other < rank else "")
            sent.append(runtime.send_message(_GREETING, b"", peer=peer(other), timeout=limit))
            heard.append(runtime.receive_message(_GREETING, peer=peer(other), timeout=limit))
    for greeting in heard:
        greeting.get()
    for future in sent:
        future.wait_for(forever)  # It may fail, if the other has left.
