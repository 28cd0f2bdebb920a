"""Plain values. They may gain members at the end; client/fields.hpp lists them in this order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from os import PathLike

forever = math.inf
"""A timeout that never ends."""


class Named(str, Enum):
    """Its members equal their names, and either may be passed."""

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return repr(self.name)


class Route(Named):
    direct = "direct"
    staged = "staged"
    tcp = "tcp"
    ipc = "ipc"
    ucx = "ucx"


class Mover(Named):
    copy = "copy"
    copy_2d = "copy_2d"
    copy_3d = "copy_3d"
    batch = "batch"
    kernel = "kernel"


class Side(Named):
    none = "none"
    send = "send"
    receive = "receive"


class PeerState(Named):
    connecting = "connecting"
    connected = "connected"
    silent = "silent"
    lost = "lost"


class DataType(Named):
    f32 = "f32"
    f16 = "f16"
    bf16 = "bf16"


@dataclass(frozen=True)
class RouteInfo:
    route: Route
    reason: str


@dataclass(frozen=True)
class Report:
    """What a successful transfer did. `time` is in seconds, from the later half's call."""

    route: Route
    reason: str
    bytes: int
    time: float
    mover: Mover
    incarnation: int


@dataclass(frozen=True)
class PeerInfo:
    """`incarnation` grows each time that the peer has restarted."""

    name: str
    state: PeerState
    route: Route | None
    incarnation: int
    address: str
    reason: str


@dataclass(frozen=True)
class Message:
    """What a receive from `any_peer` gets. `peer` is empty for this runtime."""

    data: memoryview
    peer: str
    incarnation: int


class AnyPeer(str):
    """The type of `any_peer`."""

    def __repr__(self) -> str:
        return "peerlane.any_peer"


@dataclass(frozen=True)
class Pending:
    """One unfinished operation. `age` is in seconds."""

    operation: str
    device: int
    side: Side
    id: int
    peer: str
    age: float
    waits_for: str
    bytes: int
    client: int


@dataclass(frozen=True)
class Stats:
    pending: int
    succeeded: int
    failed: int
    failed_turns: int
    direct_bytes: int
    staged_bytes: int
    bytes_in_use: int
    bytes_reserved: int
    compiles: int
    cache_hits: int
    view_uploads: int
    tcp_bytes: int
    connected_peers: int
    ipc_bytes: int
    ucx_bytes: int
    ipc_mappings: int


@dataclass(frozen=True)
class PoolUsage:
    allocations: int
    bytes_in_use: int
    padding_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class MemoryUsage:
    device: PoolUsage
    pinned: PoolUsage


@dataclass(frozen=True)
class MatrixProduct:
    input: DataType
    accumulator: DataType
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Features:
    warp_size: int
    warp_match: bool
    warp_reduce: bool
    cooperative_launch: bool
    clusters: bool
    programmatic_launch: bool
    tensor_maps: bool
    wide_tensor_maps: bool
    wmma: tuple[MatrixProduct, ...]


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    model: str
    uuid: str
    architecture: str
    memory_bytes: int
    multiprocessors: int
    max_grid: tuple[int, int, int]
    max_block: tuple[int, int, int]
    max_block_threads: int
    max_shared_bytes: int
    features: Features


@dataclass(frozen=True)
class Tls:
    """Encrypts TCP. The files are PEM; without any, a certificate is made up."""

    certificate_file: str | PathLike[str] = ""
    key_file: str | PathLike[str] = ""
    authority_file: str | PathLike[str] = ""


@dataclass(frozen=True)
class TensorSpec:
    """What `Device.allocate_tensors` takes. `data` is its contents, without padding."""

    shape: Sequence[int]
    element_bytes: int = 1
    pitched: bool = False
    data: object = field(default=None, repr=False)


# The formats of a tensor map.


@dataclass(frozen=True)
class Tiled:
    box: Sequence[int]


@dataclass(frozen=True)
class Im2col:
    lower_corner: Sequence[int]
    upper_corner: Sequence[int]
    channels: int
    pixels: int


@dataclass(frozen=True)
class WideIm2col:
    lower_corner: int
    upper_corner: int
    channels: int
    pixels: int
    w128: bool = False
