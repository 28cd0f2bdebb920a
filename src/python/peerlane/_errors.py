"""One exception class for each code, and the library's messages in Python's spelling."""

import re
from typing import ClassVar

from ._records import Named


class Errc(Named):
    """Why an operation failed. May gain members."""

    invalid_argument = "invalid_argument"
    not_found = "not_found"
    out_of_memory = "out_of_memory"
    resource_limit = "resource_limit"
    compile_failed = "compile_failed"
    size_mismatch = "size_mismatch"
    timeout = "timeout"
    cancelled = "cancelled"
    dependency_failed = "dependency_failed"
    device_lost = "device_lost"
    peer_lost = "peer_lost"
    unauthorized = "unauthorized"
    unavailable = "unavailable"
    shutting_down = "shutting_down"


class Error(RuntimeError):
    """The message names the operation, the cause, the numbers and the remedy."""

    code: ClassVar[Errc]


class InvalidArgument(Error, ValueError):
    """The call is wrong, and had no effect; or the operation could never succeed."""

    code = Errc.invalid_argument


class NotFound(Error):
    """There is no such device, peer, kernel or name."""

    code = Errc.not_found


class OutOfMemory(Error):
    """A pool or a device has no room."""

    code = Errc.out_of_memory


class ResourceLimit(Error):
    """One of the runtime's limits was reached."""

    code = Errc.resource_limit


class CompileFailed(Error):
    """The message has the compiler's log."""

    code = Errc.compile_failed


class SizeMismatch(Error, ValueError):
    """Two sides differ in size, and nothing was written."""

    code = Errc.size_mismatch


class Timeout(Error, TimeoutError):
    """The partner did not come in time."""

    code = Errc.timeout


class Cancelled(Error):
    """This half, or its partner, was cancelled."""

    code = Errc.cancelled


class DependencyFailed(Error):
    """It read bytes that an earlier operation failed to write."""

    code = Errc.dependency_failed


class DeviceLost(Error):
    """A kernel faulted, or the device is gone."""

    code = Errc.device_lost


class PeerLost(Error):
    """The peer that the message names has ended, or the link to it is cut."""

    code = Errc.peer_lost


class Unauthorized(Error):
    """The other end does not know the secret."""

    code = Errc.unauthorized


class Unavailable(Error):
    """A driver, a route or a feature is missing."""

    code = Errc.unavailable


class ShuttingDown(Error):
    """The runtime has been closed."""

    code = Errc.shutting_down


_BY_CODE = {error.code.value: error for error in Error.__subclasses__()}

_SPELLINGS = {
    "pl::": "pl.",
    "as in(": "as in_(",
    "`.pinned = true`": "`pinned=True`",
    "`.storage`": "`.storage`",  # An attribute, and no option.
    "exactly one of `.path` and `.code`": "a path, or code, that is not empty",
    '{.devices = {"cuda:0", "host"}}': 'Runtime(["cuda:0", "host"])',
}

# The library quotes a user's text, and puts a compiler's log or a traceback on later lines.
_TOKEN = re.compile(
    "|".join([r"(?<!\w)'.*?'(?!\w)", r"\n(?s:.*)", *map(re.escape, _SPELLINGS), r"`\.(\w+)`"])
)


def _respell(token: re.Match[str]) -> str:
    return f"`{token[1]}`" if token[1] else _SPELLINGS.get(token[0], token[0])


def from_native(code: str, message: str) -> Error:
    """What the native module raises for an error of the library."""
    return _BY_CODE.get(code, Error)(_TOKEN.sub(_respell, message))
