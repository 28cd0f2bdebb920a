"""Makes peers of the ranks that share a store."""

import contextlib
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .. import Future, InvalidArgument, Runtime, Timeout, forever
from .._native import _UnlessLost

_FIRST_MEETING = 2**64 - 1  # A message id. Those of later meetings count down from it.
_MEETING_SECONDS = 60.0  # All ranks are listening by then.


def peer(rank: int) -> str:
    """The name of that rank's runtime."""
    return f"rank{rank}"


def own_gpu(rank: int) -> str | None:
    """The current GPU once CUDA is in use; before that, the one that goes with the local rank."""
    if not torch.cuda.is_available():
        return None
    if torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return f"cuda:{int(os.environ.get('LOCAL_RANK', rank)) % torch.cuda.device_count()}"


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
    return join(store, rank, range(size), devices, timeout, **options)


def join(
    store: dist.Store,
    rank: int,
    ranks: Sequence[int],
    devices: Sequence[str],
    timeout: timedelta,
    **options: Any,
) -> Runtime:
    launcher = _host_of(store)
    # A store outlives restarts and earlier runtimes, whose keys must not be read again.
    store = dist.PrefixStore(f"peerlane/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    store = dist.PrefixStore(str(store.add(f"calls/{rank}", 1)), store)

    def gather(what: str, own: str) -> list[str]:
        store.set(f"{what}/{rank}", own)
        keys = [f"{what}/{other}" for other in ranks]
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            absent = [peer(other) for other in ranks if not store.check([f"{what}/{other}"])]
            raise Timeout(f"{', '.join(absent)} did not join within {timeout}") from error
        return [store.get(key).decode() for key in keys]

    host = _own_host(gather, launcher)
    if "listen" not in options:
        if not host:
            raise InvalidArgument(
                f"the ranks are on several machines, but {launcher} leads none of them to a "
                "network; set PEERLANE_HOST to an address at which the others reach this one"
            )
        options["listen"] = f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0"
    made_up = store.compare_set("secret", "", secrets.token_hex(32)).decode()
    options.setdefault("secret", os.environb.get(b"PEERLANE_SECRET") or made_up)
    runtime = Runtime(devices, name=peer(rank), **options)
    try:
        for other, address in zip(ranks, gather("address", runtime.address()), strict=True):
            if other != rank:
                runtime.add_peer(peer(other), address if other < rank else "")
        # Only a connection that has been made can be lost, and so tell of a rank's death.
        seconds = min(timeout.total_seconds(), _MEETING_SECONDS)
        sent, heard = meet(runtime, 0, rank, ranks, seconds)
        for future in heard:
            future.get()
        for future in sent:
            future.wait_for(forever)
    except BaseException:
        runtime.close()
        raise
    return runtime


def meet(
    runtime: Runtime, number: int, rank: int, ranks: Sequence[int], seconds: float
) -> tuple[list[Future[Any]], list[Future[Any]]]:
    """A barrier's sends and receives. Each rank hears each, so a failure names the one at fault.

    The sends must settle before this rank leaves, but may fail: the other may have left first.
    `number` counts the meetings, since what comes late for one stays in its queue.
    """
    others = [peer(other) for other in ranks if other != rank]
    meeting, timeout = _FIRST_MEETING - number, _UnlessLost(seconds)
    return (
        [runtime.send_message(meeting, b"", peer=name, timeout=timeout) for name in others],
        [runtime.receive_message(meeting, peer=name, timeout=timeout) for name in others],
    )


def _network_identity() -> str:
    """Equal for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"


def _host_of(store: dist.Store) -> str:
    """Where the store is served, as far as that is known."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def _own_host(gather: Callable[[str, str], list[str]], launcher: str) -> str:
    """An address at which the other ranks reach this one, or "". Every rank must call it."""
    chosen = os.environ.get("PEERLANE_HOST")
    if len(set(gather("machine", _network_identity()))) == 1:
        return chosen or "127.0.0.1"
    own = chosen or _host_toward(launcher)
    others = gather("host", own)
    # On the launcher's own machine, its name often stands for the loopback.
    return own or next(filter(None, map(_host_toward, filter(None, others))), "")


def _host_toward(target: str) -> str:
    """This machine's address on the way to `target`; "" if that is the loopback, or unknown."""
    try:
        found = socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # It picks a route, and sends nothing.
            host = str(probe.getsockname()[0])
            if not ipaddress.ip_address(host).is_loopback:
                return host
    return ""
