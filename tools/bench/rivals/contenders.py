"""Each way to move tensors from rank 0 to rank 1, used as its own documentation advises."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch.multiprocessing.reductions import reduce_tensor

import peerlane as pl
import peerlane.torch
from ranks import Rank

Indices = NDArray[np.int64]
Move = Callable[[], object]


def as_blocks(tensor: torch.Tensor, block_bytes: int) -> torch.Tensor:
    return tensor.view(torch.int64).view(-1, block_bytes // 8)


class Contender:
    """A `Move` returns once the bytes are in place, as far as that rank is told."""

    is_timed = True

    def __init__(self, rank: Rank) -> None:
        self.rank, self.sends = rank, rank.number == 0

    def allocating(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        """Registers them. This is not timed."""
        raise NotImplementedError

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        """The same for a pool. The result takes the source's indices, and the destination's."""
        raise NotImplementedError


class Peerlane(Contender):
    def __init__(
        self, rank: Rank, wraps: bool = False, pooled: bool = False, route: str | None = None
    ) -> None:
        super().__init__(rank)
        self._runtime = pl.Runtime(
            [rank.device.replace("cpu", "host")],
            name=str(rank.number),
            listen=f"unix:{rank.folder}/{rank.number}",
        )
        address = rank.exchange(self._runtime.address())
        self._runtime.add_peer(str(rank.other), address if self.sends else "")
        self._device, self._wraps = self._runtime.device(0), wraps
        self._post = self._device.send if self.sends else self._device.receive
        self._options: dict[str, Any] = {"route": route} if route else {}
        self._pool = peerlane.torch.mem_pool() if pooled and rank.has_gpu else None

    def allocating(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.use_mem_pool(self._pool) if self._pool else super().allocating()

    def _move(self, data: Any) -> Move:
        post, peer = self._post, str(self.rank.other)
        start = functools.partial(post, 1, data, peer=peer, **self._options)
        return lambda: start().get()

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        self._device.trim()
        self.rank.exchange()
        data: Any = tensors if len(tensors) > 1 else tensors[0]
        return self._move(self._device.wrap(data) if self._wraps else data)

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        self._device.trim()
        self.rank.exchange()
        wrapped = self._device.wrap(pool)
        return lambda source, to: self._move(wrapped.blocks(size, source if self.sends else to))


class OneSided(Peerlane):
    """One rank exposes its tensors, and the other gets or puts. The owner is told only if asked.

    With `follows_stream` an access starts after PyTorch's current stream, as no rival's does.
    """

    def __init__(
        self,
        rank: Rank,
        puts: bool = False,
        notifies: bool = False,
        follows_stream: bool = False,
        route: str | None = None,
        is_busy: bool = False,
    ) -> None:
        super().__init__(rank, route=route)
        self._owns, self._follows_stream = self.sends != puts, follows_stream
        if notifies:
            self._options["notify"] = (1, b"done")
        self._exposure: pl.Exposure | None = None
        if is_busy and self._owns:
            self.is_timed = False  # Its main thread waits for the GIL, and takes no part.
            threading.Thread(target=self._hold_the_gil, daemon=True).start()

    @staticmethod
    def _hold_the_gil() -> None:
        while True:
            pass

    def _share(self, tensors: list[torch.Tensor]) -> tuple[pl.Buffer, pl.Remote] | None:
        if self._exposure:
            self._exposure.withdraw().get()
        if self._owns:
            self._exposure = self._runtime.expose("x", tensors, writable=not self.sends)
        self.rank.exchange()
        if self._owns:
            return None
        device = self._device
        device.trim()
        parts = [
            device.wrap(t) if self._follows_stream else device.wrap(t.data_ptr(), t.nbytes, t)
            for t in tensors
        ]
        return pl.concat(parts), self._runtime.remote(str(self.rank.other), "x").get()

    def _access(self, own: pl.Buffer, theirs: pl.Remote) -> Move:
        device, options = self._device, self._options
        if self.sends:
            start = functools.partial(device.put, own, theirs, **options)
        else:
            start = functools.partial(device.get, theirs, own, **options)
        return lambda: start().get()

    def _await(self) -> Move:
        receive, peer = self._runtime.receive_message, str(self.rank.other)
        if "notify" not in self._options:
            return lambda: None
        return lambda: receive(1, peer=peer).get()

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        shared = self._share(tensors)
        return self._access(*shared) if shared else self._await()

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        shared = self._share([pool])
        if not shared:
            return lambda *_: self._await()
        own, theirs = shared
        if self.sends:
            return lambda source, to: self._access(
                own.blocks(size, source), theirs.blocks(size, to)
            )
        return lambda source, to: self._access(own.blocks(size, to), theirs.blocks(size, source))


class TorchIpc(Contender):
    """The receiver copies from PyTorch's IPC tensors, and then tells the sender by a pipe."""

    def _map(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        recipes = self.rank.exchange([reduce_tensor(each) for each in tensors if self.sends])
        return [rebuild(*arguments) for rebuild, arguments in recipes]

    def _move(self, copy: Move) -> Move:
        pipe, drain = self.rank.pipe.fileno(), self.rank.drain
        if self.sends:
            return lambda: os.read(pipe, 1)
        return lambda: (copy(), drain(), os.write(pipe, b"."))

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        mapped = self._map(tensors)
        if len(tensors) > 1:
            return self._move(lambda: torch._foreach_copy_(tensors, mapped))
        return self._move(lambda: tensors[0].copy_(mapped[0], non_blocking=True))

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        own, theirs = (as_blocks(each, size) for each in (pool, [*self._map([pool]), pool][0]))

        def prepare(source: Indices, to: Indices) -> Move:
            if self.sends:
                return self._move(lambda: None)
            picked, places = torch.from_numpy(np.stack([source, to])).to(pool.device)
            return self._move(lambda: own.index_copy_(0, places, theirs.index_select(0, picked)))

        return prepare


class Distributed(Contender):
    """`send` and `recv` of a back end. Blocks are packed first."""

    def __init__(self, rank: Rank, backend: str) -> None:
        super().__init__(rank)
        rank.join_group(backend)

    def _transfer(self, tensors: list[torch.Tensor]) -> None:
        post = dist.isend if self.sends else dist.irecv
        works: Sequence[dist.Work | None]
        if len(tensors) == 1:
            works = [post(tensors[0], self.rank.other)]
        else:
            works = dist.batch_isend_irecv([dist.P2POp(post, t, self.rank.other) for t in tensors])
        for work in works:
            assert work is not None
            work.wait()

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        return lambda: (self._transfer(tensors), self.rank.drain())  # type: ignore[func-returns-value]

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        own = as_blocks(pool, size)

        def move(indices: torch.Tensor) -> None:
            packed = own[indices] if self.sends else own.new_empty(len(indices), size // 8)
            self._transfer([packed])
            if not self.sends:
                own.index_copy_(0, indices, packed)
            self.rank.drain()

        return lambda source, to: functools.partial(
            move, torch.from_numpy(source if self.sends else to).to(pool.device)
        )


class Nixl(Contender):
    """The receiver reads, from lists that were prepared once. The sender is told only if asked."""

    def __init__(self, rank: Rank, notifies: bool = False) -> None:
        super().__init__(rank)
        from nixl_cu13 import nixl_agent

        self._agent = nixl_agent(str(rank.number))
        self._registered: Any = None
        self._note = b"done" if notifies else b""

    def _prepare(self, tensors: list[torch.Tensor], size: int) -> Callable[[Any, Any], Move]:
        agent, peer = self._agent, str(self.rank.other)
        if self._registered is not None and not self.sends:
            agent.remove_remote_agent(peer)
        self.rank.exchange()
        if self._registered is not None:
            agent.deregister_memory(self._registered)
        self._registered = agent.register_memory(tensors)
        own = [
            (each.data_ptr() + offset, size or each.nbytes, 0)
            for each in tensors
            for offset in range(0, each.nbytes, size or each.nbytes)
        ]
        metadata, theirs = self.rank.exchange((agent.get_agent_metadata(), own))

        def await_note() -> None:
            while self._note and not agent.get_new_notifs():
                pass

        if self.sends:
            return lambda *_: await_note
        agent.add_remote_agent(metadata)
        kind = "VRAM" if self.rank.has_gpu else "DRAM"
        here = agent.prep_xfer_dlist("", np.array(own, np.uint64), kind)
        there = agent.prep_xfer_dlist(peer, np.array(theirs, np.uint64), kind)

        def move(request: Any) -> None:
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError(f"NIXL's transfer ended as {state}")

        return lambda source, to: functools.partial(
            move,
            agent.make_prepped_xfer(
                "READ", here, to.astype(np.int32), there, source.astype(np.int32), self._note
            ),
        )

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        each = np.arange(len(tensors))
        return self._prepare(tensors, 0)(each, each)

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        return self._prepare([pool], size)


class Mooncake(Contender):
    """The sender writes, in one batch. The receiver is not told."""

    def __init__(self, rank: Rank, protocol: str) -> None:
        super().__init__(rank)
        self._protocol = protocol
        self._engines: list[Any] = []

    def _writer(self, tensors: list[torch.Tensor]) -> tuple[Any, list[int], list[int]]:
        from mooncake.engine import TransferEngine

        # A new one, since a peer never learns of later registrations.
        self._engines.append(engine := TransferEngine())
        own = [each.data_ptr() for each in tensors]
        if engine.initialize("127.0.0.1", "P2PHANDSHAKE", self._protocol, "") != 0 or (
            engine.batch_register_memory(own, [each.nbytes for each in tensors]) != 0
        ):
            raise RuntimeError("Mooncake does not start")
        peer, theirs = self.rank.exchange((f"127.0.0.1:{engine.get_rpc_port()}", own))

        def write(*lists: list[int]) -> None:
            if self.sends and engine.batch_transfer_sync_write(peer, *lists) != 0:
                raise RuntimeError("Mooncake's write has failed")

        return write, own, theirs

    def whole(self, tensors: list[torch.Tensor]) -> Move:
        write, own, theirs = self._writer(tensors)
        return functools.partial(write, own, theirs, [each.nbytes for each in tensors])

    def blocks(self, pool: torch.Tensor, size: int) -> Callable[[Indices, Indices], Move]:
        write, (own,), (theirs,) = self._writer([pool])
        return lambda source, to: functools.partial(
            write, (own + source * size).tolist(), (theirs + to * size).tolist(), [size] * len(to)
        )


@dataclass
class Entry:
    make: Callable[[Rank], Contender]
    environment: dict[str, str] = field(default_factory=dict)
    needs_pack: bool = False


EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
TUNED_UCX = {
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "cuda_ipc,cuda_copy,sm,tcp,self",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
}
ENTRIES = {
    "torch-ipc": Entry(TorchIpc),
    "wrapped": Entry(functools.partial(Peerlane, wraps=True)),
    "expandable": Entry(Peerlane, EXPANDABLE),
    "mem-pool": Entry(functools.partial(Peerlane, pooled=True)),
    "plain": Entry(Peerlane),
    "get": Entry(OneSided),
    "get-stream": Entry(functools.partial(OneSided, follows_stream=True)),
    "get-notify": Entry(functools.partial(OneSided, notifies=True)),
    "put": Entry(functools.partial(OneSided, puts=True)),
    "tcp": Entry(functools.partial(Peerlane, route="tcp")),
    "put-tcp": Entry(functools.partial(OneSided, puts=True, route="tcp")),
    "get-tcp": Entry(functools.partial(OneSided, route="tcp")),
    "get-busy": Entry(functools.partial(OneSided, route="tcp", is_busy=True)),
    "back-end": Entry(functools.partial(Distributed, backend="peerlane")),
    "nccl": Entry(
        functools.partial(Distributed, backend="nccl"),
        {"NCCL_SOCKET_NTHREADS": "2", "NCCL_NSOCKS_PERTHREAD": "2"},
    ),
    "nixl": Entry(Nixl, TUNED_UCX, needs_pack=True),
    "nixl-notify": Entry(functools.partial(Nixl, notifies=True), TUNED_UCX, needs_pack=True),
    "mooncake": Entry(
        functools.partial(Mooncake, protocol="nvlink_intra"),
        {"MC_INTRANODE_NVLINK": "1"},
        needs_pack=True,
    ),
    "mooncake-tcp": Entry(
        functools.partial(Mooncake, protocol="tcp"),
        {"MC_FORCE_TCP": "1", "MC_TCP_ENABLE_CONNECTION_POOL": "1"},
        needs_pack=True,
    ),
}
