"""The connector's options and secret, and the runtimes that they describe."""

import contextlib
import dataclasses
import math
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import InvalidArgument, Runtime, Tls

# Whoever sees a ticket can test guesses against its signature.
_MIN_SECRET_BYTES = 16


def _is_duration(value: object) -> bool:
    return type(value) in (int, float) and isinstance(value, int | float) and 0 < value < math.inf


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lease": (_is_duration, "a positive number of seconds"),
    "timeout": (_is_duration, "a positive number of seconds"),
    "on_failure": (lambda value: value in ("recompute", "fail"), "'recompute' or 'fail'"),
    "model": (lambda value: isinstance(value, str), "a string"),
    "port": (lambda value: type(value) is int and 0 <= value < 65536, "a port number"),
    "secret_file": (lambda value: isinstance(value, str), "a path"),
    "tls": (lambda value: isinstance(value, bool), "true or false"),
}


@dataclass(frozen=True)
class Options:
    """`kv_connector_extra_config`. vLLM logs that, so the secret itself is never in it."""

    lease: float = 30
    timeout: float = 30
    on_failure: str = "recompute"
    model: str = ""
    port: int = 0
    secret_file: str = ""
    tls: bool = False

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        for key, value in given.items():
            if key not in _RULES:
                raise InvalidArgument(
                    f"PeerlaneConnector has no option '{key}'; it has {', '.join(_RULES)}"
                )
            is_valid, expected = _RULES[key]
            if not is_valid(value):
                raise InvalidArgument(
                    f"PeerlaneConnector's option '{key}' must be {expected}, not {value!r}"
                )
        return Options(**given)


@dataclass(frozen=True)
class Network:
    """How one process of an engine meets the others."""

    secret: bytes = dataclasses.field(repr=False)
    host: str = "127.0.0.1"
    port: int = 0
    tls: bool = False

    @staticmethod
    def of(options: Options, find_host: Callable[[], str], process: int) -> "Network":
        """Stays on the loopback unless a secret is given. `process` counts from the first port."""
        port = options.port and options.port + process
        if options.secret_file:
            secret, source = Path(options.secret_file).read_bytes(), options.secret_file
        elif given := os.environ.get("PEERLANE_SECRET"):
            secret, source = os.fsencode(given), "PEERLANE_SECRET"
        else:
            return Network(_own_secret(), port=port, tls=options.tls)
        return Network(_checked(secret, source), find_host(), port, options.tls)

    def open(self, devices: Sequence[str], *, listens: bool) -> tuple[str, Runtime]:
        """A runtime and its name. No name is used twice, so a restarted engine is a new peer."""
        if listens and self.host in ("0.0.0.0", "::"):
            raise InvalidArgument(
                f"decoders cannot reach this prefiller at {self.host}; set VLLM_HOST_IP"
            )
        name = f"vllm-{secrets.token_hex(8)}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return name, Runtime(
            devices,
            name=name,
            listen=f"tcp://{host}:{self.port}" if listens else "",
            secret=self.secret,
            tls=Tls() if self.tls else None,
            limits={"peers": 1 << 16},
        )


def _checked(secret: bytes, source: object) -> bytes:
    secret = secret.rstrip()  # As the library does.
    if len(secret) < _MIN_SECRET_BYTES:
        raise InvalidArgument(
            f"the secret in {source} has fewer than {_MIN_SECRET_BYTES} bytes; "
            "make one with `openssl rand -hex 32`"
        )
    return secret


def _own_secret() -> bytes:
    """What this user's engines on this machine share. The first of them makes it."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    path = Path(state, "peerlane", "vllm-secret")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(secrets.token_hex(32))
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise InvalidArgument(f"others may know the secret in {path}; delete the file")
    return _checked(path.read_bytes(), path)
