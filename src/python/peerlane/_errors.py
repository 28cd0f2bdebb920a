"""One exception class for each code."""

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
    """The peer that the message names exited, or fell silent."""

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


BY_CODE = {error.code.value: error for error in Error.__subclasses__()}
