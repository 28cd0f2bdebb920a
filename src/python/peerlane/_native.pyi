from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Protocol, TypeAlias, TypeVar, final, overload

from typing_extensions import Buffer as _HasBuffer
from typing_extensions import Self

from ._records import (
    AnyPeer,
    DeviceInfo,
    Im2col,
    MemoryUsage,
    Message,
    PeerInfo,
    Pending,
    Report,
    RouteInfo,
    Stats,
    TensorSpec,
    Tiled,
    Tls,
    WideIm2col,
)

__version__: str
_any_peer: str

_T = TypeVar("_T")

class _HasDLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

class _HasCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> Any: ...

@final
class _UnlessLost:
    """A timeout that waits for a lost peer only as long as the default one does."""

    def __init__(self, seconds: float, /) -> None: ...

_Array: TypeAlias = _HasDLPack | _HasBuffer | _HasCudaArrayInterface
_One: TypeAlias = Buffer | Tensor | _Array
_Data: TypeAlias = _One | Sequence[_One] | Mapping[str, _One]
_Stream: TypeAlias = object  # Of PyTorch, CuPy or cuda.core; a handle; or None.
_Seconds: TypeAlias = float | timedelta | _UnlessLost
_Path: TypeAlias = str | PathLike[str]
_Extent: TypeAlias = int | Sequence[int]
_Hook: TypeAlias = Callable[[int], object] | None

class Future(Generic[_T]):
    """The outcome of an operation. Dropping it neither blocks nor cancels."""

    @property
    def _is_captured(self) -> bool: ...
    def get(self) -> _T:
        """Waits, then returns the result or raises the failure."""
    def wait(self) -> None:
        """Makes the operation's arrays safe to touch: orders their streams after it, or blocks."""
    def wait_for(self, timeout: _Seconds) -> bool:
        """True once settled, in any way."""
    def wait_on(self, stream: _Stream) -> None:
        """Returns once `stream` is ordered after the operation."""
    def enqueue_wait(self, stream: _Stream) -> None:
        """Orders `stream` after a transfer at once, even before its partner is posted."""
    def on_ready(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(self)` on the runtime's callback thread, or at once if settled."""
    def __await__(self) -> Generator[Any, None, _T]: ...

@final
class _FatalFailures:
    """Orders current streams after transfers. Until `end`, a failure of one ends the process."""

    def __init__(self) -> None: ...
    def enqueue_wait(self, future: Future[Any], /) -> None: ...
    def end(self) -> None: ...

@final
class _KeyPair:
    """One side of an X25519 key exchange."""

    def __init__(self) -> None: ...
    def public_key(self) -> bytes: ...
    def secret_with(self, public_key: bytes, /) -> str: ...

@final
class _RankCalls:
    """The calls of src/runtime/rank_calls.hpp, for a runtime that is no node's client."""

    def __init__(self, runtime: Runtime, /) -> None: ...
    def expect_ranks(self) -> None: ...
    def listen(self, address: str, /) -> str: ...
    def trust(self, peer: str, secret: str, /) -> None: ...
    def watch(
        self, is_message: bool, id: int, callback: Callable[[str, str], object] | None, /
    ) -> None:
        """`callback` gets the peer, and why it is lost, or ""."""
    def senders(self, is_message: bool, id: int, /) -> list[str]: ...
    def negotiate(
        self,
        batches: Sequence[tuple[str, Sequence[int], bytes, int | None]],
        patience: float,
        timeout: float,
        /,
    ) -> list[int | None]: ...
    def expire_in(self, half: Future[Any], seconds: float, /) -> None: ...
    def abandon(self, begin: int, end: int, peer: str, cause: str, even_paired: bool, /) -> None:
        """They fail with `PeerLost` if a `peer` is named, and else with `Cancelled`."""

def _interface_addresses() -> list[tuple[str, str]]: ...

class Transfer(Future[Report]):
    def cancel(self) -> bool:
        """Fails this half and its partner. False if it came too late."""

class Run(Future[None]):
    def cancel(self) -> bool:
        """Cancels each of its transfers that can still be stopped. False if it has stopped none."""

@final
class Plan:
    def run(
        self,
        *,
        stream: _Stream = None,
        views: Sequence[tuple[Buffer, Buffer] | tuple[Remote, Remote]] = (),
    ) -> Run:
        """Posts the calls again. Those with the first view of a pair take the second."""

@final
class _Message(Future[_T]):
    def _add_waiter(self) -> None: ...
    def _remove_waiter(self) -> None: ...

@final
class Buffer:
    """Bytes on one device. To other libraries, a contiguous one is an array of uint8."""

    def size(self) -> int: ...
    def device(self) -> Device: ...
    def address(self) -> int: ...
    def contiguous(self) -> bool: ...
    def clear_failure(self) -> None: ...
    def in_place(self) -> memoryview: ...
    def slice(self, offset: int, bytes: int) -> Buffer: ...
    def strided(
        self, shape: Sequence[int], byte_strides: Sequence[int], element_bytes: int, origin: int = 0
    ) -> Buffer: ...
    def blocks(self, block_bytes: int, indices: Sequence[int] | _Array) -> Buffer: ...
    def ranges(self, offsets: Sequence[int] | _Array, sizes: Sequence[int] | _Array) -> Buffer: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Remote:
    """Bytes that a peer has exposed. Its views are those of a `Buffer`."""

    def size(self) -> int: ...
    def peer(self) -> str: ...
    def name(self) -> str: ...
    def writable(self) -> bool: ...
    def incarnation(self) -> int: ...
    def slice(self, offset: int, bytes: int) -> Remote: ...
    def strided(
        self, shape: Sequence[int], byte_strides: Sequence[int], element_bytes: int, origin: int = 0
    ) -> Remote: ...
    def blocks(self, block_bytes: int, indices: Sequence[int] | _Array) -> Remote: ...
    def ranges(self, offsets: Sequence[int] | _Array, sizes: Sequence[int] | _Array) -> Remote: ...

@final
class Exposure:
    def withdraw(self) -> Future[None]:
        """Once this has succeeded, no access runs or starts."""

@final
class Subscription:
    def cancel(self) -> None:
        """No call of its callback begins after this."""

@final
class Tensor:
    @property
    def view(self) -> Buffer: ...
    @property
    def storage(self) -> Buffer: ...
    @property
    def shape(self) -> list[int]: ...
    @property
    def strides(self) -> list[int]: ...

@final
class TensorMap:
    def buffer(self) -> Buffer: ...
    def encoded(self) -> bytes: ...

@final
class Kernel: ...

@final
class Profile:
    def end(self) -> Future[float]:
        """The seconds that its launches took, on the device's clock."""

@final
class Shape:
    shared_bytes: int
    cooperative: bool
    programmatic: bool
    def __init__(
        self,
        grid: _Extent = 1,
        block: _Extent = 1,
        *,
        shared_bytes: int = 0,
        cluster: _Extent = 1,
        cooperative: bool = False,
        programmatic: bool = False,
    ) -> None: ...
    @property
    def grid(self) -> tuple[int, int, int]: ...
    @property
    def block(self) -> tuple[int, int, int]: ...
    @property
    def cluster(self) -> tuple[int, int, int]: ...

@final
class Device:
    """Operations that touch the same bytes, one of them writing, take effect in call order."""

    def info(self) -> DeviceInfo: ...
    def index(self) -> int: ...
    def allocate(
        self, size_or_data: int | _Array, *, persistent: bool = False, pinned: bool = False
    ) -> Buffer: ...
    def allocate_tensors(
        self, specs: Iterable[TensorSpec], *, persistent: bool = False, pinned: bool = False
    ) -> list[Tensor]: ...
    def memory_usage(self) -> MemoryUsage: ...
    def trim(self) -> None: ...
    @overload
    def wrap(self, array: _Data) -> Buffer:
        """Its bytes in logical order. The buffer keeps their type, and follows their stream."""
    @overload
    def wrap(self, address: int, bytes: int, owner: object = None) -> Buffer: ...
    @overload
    def write(self, to: _Data, data: _Array, *, stream: _Stream = None) -> Future[None]: ...
    @overload
    def write(
        self, parts: Sequence[tuple[_Data, _Array]], *, stream: _Stream = None
    ) -> Future[None]: ...
    @overload
    def read(self, source: _One, *, stream: _Stream = None) -> Future[memoryview]: ...
    @overload
    def read(
        self, source: list[Any] | tuple[_One, ...], *, stream: _Stream = None
    ) -> Future[list[memoryview]]: ...
    def read_into(self, source: _Data, to: _Array, *, stream: _Stream = None) -> Future[None]: ...
    def fill(self, to: _Data, pattern: _Array, *, stream: _Stream = None) -> Future[None]: ...
    def send(
        self,
        id: int,
        source: _Data,
        *,
        stream: _Stream = None,
        peer: str = "",
        timeout: _Seconds | None = None,
        route: str | None = None,
    ) -> Transfer:
        """The n-th send of an id pairs with its n-th receive; either may come first."""
    def receive(
        self,
        id: int,
        to: _Data,
        *,
        stream: _Stream = None,
        peer: str = "",
        timeout: _Seconds | None = None,
        route: str | None = None,
    ) -> Transfer: ...
    def get(
        self,
        source: Remote,
        to: _Data,
        *,
        stream: _Stream = None,
        timeout: _Seconds | None = None,
        route: str | None = None,
        notify: tuple[int, _Array] | None = None,
    ) -> Transfer:
        """`notify` is the id and the bytes of a message for the owner, once these have landed."""
    def put(
        self,
        source: _Data,
        to: Remote,
        *,
        stream: _Stream = None,
        timeout: _Seconds | None = None,
        route: str | None = None,
        notify: tuple[int, _Array] | None = None,
    ) -> Transfer: ...
    def sync(self) -> None:
        """Waits for earlier operations, and raises the first failure that nobody looked at."""
    @overload
    def compile(
        self,
        source: str,
        entry: str,
        *,
        name: str = "kernel.cu",
        defines: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        include_paths: Sequence[_Path] = (),
        fast_math: bool = False,
        line_info: bool = False,
        target: str = "",
        after_load: _Hook = None,
        before_unload: _Hook = None,
        checked: bool = False,
    ) -> Kernel: ...
    @overload
    def compile(
        self,
        source: str,
        entry: list[str],
        *,
        name: str = "kernel.cu",
        defines: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        include_paths: Sequence[_Path] = (),
        fast_math: bool = False,
        line_info: bool = False,
        target: str = "",
        after_load: _Hook = None,
        before_unload: _Hook = None,
        checked: bool = False,
    ) -> list[Kernel]: ...
    @overload
    def load(
        self,
        path_or_code: _Path | _Array,
        entry: str,
        *,
        after_load: _Hook = None,
        before_unload: _Hook = None,
    ) -> Kernel: ...
    @overload
    def load(
        self,
        path_or_code: _Path | _Array,
        entry: list[str],
        *,
        after_load: _Hook = None,
        before_unload: _Hook = None,
    ) -> list[Kernel]: ...
    def adopt(self, *, kernel: int = 0, function: int = 0, owner: object = None) -> Kernel: ...
    def launch(
        self, kernel: Kernel, shape: Shape, *args: object, stream: _Stream = None
    ) -> Future[None]: ...
    def launch_indirect(
        self, kernel: Kernel, grid: _Data, shape: Shape, *args: object, stream: _Stream = None
    ) -> Future[None]: ...
    def start_profile(self) -> Profile: ...
    def tensor_map(
        self,
        buffer: Buffer,
        *,
        type: str,
        shape: Sequence[int],
        format: Tiled | Im2col | WideIm2col,
        strides: Sequence[int] = (),
        element_strides: Sequence[int] = (),
        interleave: int = 0,
        swizzle: int = 0,
        l2_promotion: int = 0,
        fill: str = "zero",
    ) -> TensorMap: ...

@final
class Runtime:
    """Open until `close()`, the end of its `with` block, or the last of its handles."""

    def __init__(
        self,
        devices: Sequence[str],
        *,
        limits: dict[str, int] | None = None,
        cache_dir: _Path | None = None,
        log_compiles: bool = False,
        alignment: dict[str, int] | None = None,
        name: str = "",
        listen: str = "",
        secret: str | bytes = "",
        tls: Tls | None = None,
        peer_timeout: _Seconds | None = None,
    ) -> None: ...
    def device_count(self) -> int: ...
    def device(self, index: int) -> Device: ...
    def copy(
        self,
        source: Buffer,
        to: Buffer,
        *,
        stream: _Stream = None,
        timeout: _Seconds | None = None,
        route: str | None = None,
    ) -> Transfer: ...
    def record(self, post: Callable[[], object]) -> Plan:
        """Makes a plan of the operations that `post` posts. None of them runs."""
    def route(self, source: Device, to: Device) -> RouteInfo: ...
    def address(self) -> str: ...
    def add_peer(self, name: str, address: str = "") -> None: ...
    def remove_peer(self, name: str) -> None: ...
    def peers(self) -> list[PeerInfo]: ...
    def on_peer(self, callback: Callable[[PeerInfo], object]) -> Subscription:
        """Tells of each peer that is connected now, and then of each that connects or is lost."""
    def expose(
        self, name: str, data: _Data, *, writable: bool = False, stream: _Stream = None
    ) -> Exposure:
        """Lets peers access it, once the work that is queued on it has succeeded."""
    def remote(
        self, peer: str, name: str, *, timeout: _Seconds | None = None
    ) -> Future[Remote]: ...
    def send_message(
        self, id: int, data: _Array, *, peer: str = "", timeout: _Seconds | None = None
    ) -> Future[None]: ...
    @overload
    def receive_message(  # type: ignore[overload-overlap]
        self, id: int, *, peer: AnyPeer, timeout: _Seconds | None = None
    ) -> Future[Message]: ...
    @overload
    def receive_message(
        self, id: int, *, peer: str = "", timeout: _Seconds | None = None
    ) -> Future[memoryview]:
        """Takes the next message of that id; but none if it times out, or asyncio cancels it."""
    def pending(self) -> list[Pending]: ...
    def forget(self, id: int, peer: str = "") -> None: ...
    def stats(self) -> Stats: ...
    def start_trace(self, path: _Path) -> Path:
        """Writes a timeline for Perfetto. Returns `path`, or a numbered one if that exists."""
    def stop_trace(self) -> None: ...
    def keep(self, name: str, buffer: Buffer) -> None: ...
    def open(self, name: str) -> Buffer: ...
    def drop(self, name: str) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Runtime: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Builtins:
    """Ready kernels. Operations and types go by their names in C++: "gelu", "bf16"."""

    def __init__(self, device: Device) -> None: ...
    def unary(
        self, operation: str, type: str, source: _One, to: _One, *, stream: _Stream = None
    ) -> Future[None]: ...
    def binary(
        self,
        operation: str,
        type: str,
        left: _One,
        right: _One,
        to: _One,
        *,
        stream: _Stream = None,
    ) -> Future[None]: ...
    def cast(
        self, type: str, to_type: str, source: _One, to: _One, *, stream: _Stream = None
    ) -> Future[None]: ...
    def reduce(
        self,
        operation: str,
        type: str,
        source: _One,
        to: _One,
        *,
        axis: Sequence[int] | None = None,
        stream: _Stream = None,
    ) -> Future[None]: ...
    def softmax(
        self, type: str, matrix: Sequence[int], source: _One, to: _One, *, stream: _Stream = None
    ) -> Future[None]: ...
    transpose = softmax
    def layer_norm(
        self,
        type: str,
        matrix: Sequence[int],
        source: _One,
        to: _One,
        *,
        weight: _One | None = None,
        bias: _One | None = None,
        epsilon: float = 1e-5,
        stream: _Stream = None,
    ) -> Future[None]: ...
    rms_norm = layer_norm

def connect(
    url: str,
    *,
    secret: str | bytes = "",
    tls: Tls | None = None,
    timeout: _Seconds | None = None,
    name: str = "",
    space: str = "",
) -> Runtime:
    """A runtime whose devices are those of the node at `url`."""

def devices() -> list[DeviceInfo]: ...
@overload
def concat(views: Sequence[Buffer]) -> Buffer: ...
@overload
def concat(views: Sequence[Remote]) -> Remote: ...
def tensor(
    storage: Buffer,
    shape: Sequence[int],
    byte_strides: Sequence[int],
    element_bytes: int,
    origin: int = 0,
) -> Tensor: ...
def in_(passed: _One | TensorMap, view: _One | None = None) -> object:
    """Passes it to a kernel that only reads it, or only `view` of it."""

def out(passed: _One | TensorMap, view: _One | None = None) -> object:
    """Passes it to a kernel that writes every byte of it, or of `view`, without reading."""

def elementwise(count: int) -> Shape: ...
def reduction(count: int) -> Shape: ...
def rowwise(rows: int, columns: int) -> Shape: ...
def tiled(rows: int, columns: int) -> Shape: ...
def axis_reduction(outer: int, inner: int) -> Shape: ...
