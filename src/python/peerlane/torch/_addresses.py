"""Chooses an address at which the other ranks reach this one."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import torch
import torch.distributed as dist

from .. import InvalidArgument
from .._native import _interface_addresses


def network_identity() -> str:
    """Equal for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"


def host_of(store: dist.Store) -> str:
    """Where the store is served, as far as that is known."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR") or socket.gethostname()


def named_host() -> str:
    """The address that the environment asks for, or ""."""
    if host := os.environ.get("PEERLANE_HOST"):
        return host
    variables = [name for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME") if os.getenv(name)]
    if not variables:
        return ""
    variable = variables[0 if len(variables) == 1 or torch.cuda.is_available() else 1]
    value, interfaces = os.environ[variable], _interface_addresses()
    # Gloo takes whole names. NCCL takes beginnings, or whole names after "=", or all but those
    # after "^".
    is_whole = variable.startswith("GLOO") or value.removeprefix("^").startswith("=")
    names = [name for name in value.lstrip("^=").split(",") if name]

    def matches(interface: str, name: str) -> bool:
        return interface == name if is_whole else interface.startswith(name)

    if value.startswith("^"):
        kept = [host for each, host in interfaces if not any(matches(each, n) for n in names)]
        choices = [kept]
    else:
        choices = [[host for each, host in interfaces if matches(each, name)] for name in names]
    for hosts in filter(None, choices):
        return min(hosts, key=lambda host: (_is_loopback(host), ":" in host))
    known = ", ".join(dict.fromkeys(name for name, _ in interfaces))
    raise InvalidArgument(
        f"{variable} is '{value}', which names no interface that is up and has an address; "
        f"this machine has {known}"
    )


def host_toward(target: str) -> str:
    """This machine's address on the way to `target`; "" if that is the loopback, or unknown."""
    try:
        found = socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM)
    except OSError:
        return ""
    for family, kind, _, _, address in found:
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # It picks a route, and sends nothing.
            if not _is_loopback(host := str(probe.getsockname()[0])):
                return host
    return ""


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback
