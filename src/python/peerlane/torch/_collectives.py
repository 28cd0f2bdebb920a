"""Hands a group's collectives to PyTorch's own NCCL and Gloo, which it makes on first use."""

import concurrent.futures
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._barriers import Barrier
from ._communicator import FIRST_CPU_COLLECTIVE, FIRST_GPU_COLLECTIVE, Communicator
from ._host_copies import through_host
from ._work import ChainedWork, Steps, settle

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_TYPES: Any = dist.ProcessGroup.BackendType
# No rank can end one of these before all have begun it. After another, a rank may well be gone.
_NEED_ALL_RANKS = "allreduce allgather all_gather reduce_scatter alltoall all_to_all".split()
# How long the first asynchronous collective waits in its call for the other ranks.
_PROMPT_SECONDS = 0.25


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


class Collectives:
    def __init__(
        self,
        owner: dist.ProcessGroup,
        communicator: Communicator,
        store: dist.Store,
        host: str,
        world_ranks: list[int],
        nccl_options: Any,
    ) -> None:
        """`store` is the group's alone, and `host` is where the others reach this rank."""
        self.group: Any = dist.ProcessGroup(store, communicator.rank, len(world_ranks))
        """A plain group, which has the back ends."""
        self.direct: Any = None
        """`group`, while a call with a GPU's tensors needs nothing but to be passed on to NCCL."""
        self.name = self.description = ""
        self._owner = weakref.ref(owner)
        self._communicator, self._store, self._host = communicator, store, host
        self._world_ranks, self._nccl_options = world_ranks, nccl_options
        self._backends: dict[str, Any] = {}  # By the type of device.
        self._gloo: Any = None
        self._gpu: torch.device | None = None  # NCCL's.
        self._noting = threading.Lock()
        self._unfinished: deque[dist.Work] = deque()  # Gloo's asynchronous ones, oldest first.
        self._lock = threading.Lock()
        # While Gloo is being made in the background: that, and the calls that wait for it.
        self._making: Steps | None = None
        self._deferred: deque[tuple[Steps, Callable[[], Any]]] = deque()
        communicator.on_change.append(self._refresh)

    def run(self, name: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Calls that method of a group."""
        communicator, values = self._communicator, (*arguments, *options.values())
        tensor = next(tensors_in(values), None)
        gpu = tensor.device if tensor is not None and tensor.is_cuda else None
        if failure := communicator.failure():
            # Of two ranks, Gloo lets neither end alone.
            is_pair = len(self._world_ranks) == 2 and not (gpu and self._gpu)
            if communicator.end or is_pair or any(word in name for word in _NEED_ALL_RANKS):
                raise failure
        method = getattr(self.group, name)
        is_async = all(getattr(value, "asyncOp", True) for value in values)
        if gpu:
            self.prepare(gpu)
            if self._backends["cuda"] is not self._gloo:
                return method(*arguments, **options)
            if name.endswith("coalesced"):  # Gloo has these for host memory only.
                return through_host(method, arguments, options)
        elif is_async and (steps := self._defer(method, arguments, options)):
            return self._noted(ChainedWork(communicator, f"the {name.strip('_')}", steps))
        else:
            self.prepare(_CPU)
        work = method(*arguments, **options)
        return self._noted(work) if is_async else work

    def _noted(self, work: dist.Work) -> dist.Work:
        with self._noting:
            while self._unfinished and self._unfinished[0].is_completed():
                self._unfinished.popleft()
            self._unfinished.append(work)
        return work

    def prepare(self, device: torch.device) -> None:
        """Returns once that device has its back end. The first time, it waits for all ranks."""
        if making := self._making:
            making.result()
        if device.type in self._backends:
            return
        if device.type != "cuda":
            self._meet(FIRST_CPU_COLLECTIVE)
            return self.add_gloo()
        # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
        gpu = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
        if self._store.add(f"gpus/{gpu}", 1) > 1:
            self._store.add("shared", 1)  # Unlike `set`, it has arrived when it returns.
        self._meet(FIRST_GPU_COLLECTIVE)
        if self._store.check(["shared"]) or not dist.is_nccl_available():
            self.add_gloo()
            self.adopt(_CUDA, _TYPES.GLOO, self._gloo)
        else:
            self._gpu = device
            self.adopt(_CUDA, _TYPES.NCCL, self._make_nccl())

    def add_gloo(self) -> None:
        """All ranks call it together."""
        if self._gloo is None:
            self._gloo = self._make_gloo()
        if "cpu" not in self._backends:
            self.adopt(_CPU, _TYPES.GLOO, self._gloo)

    def adopt(self, device: torch.device, kind: Any, backend: Any) -> None:
        if kind == _TYPES.GLOO:
            self._gloo = backend
        # The owner has it for those of PyTorch's operators that pass its methods by.
        for group in filter(None, (self.group, self._owner())):
            group._register_backend(device, kind, backend)
        self.group._set_default_backend(kind)
        self._backends[device.type] = backend
        self.rename(self.name, self.description)
        self._refresh()

    def rename(self, name: str, description: str) -> None:
        self.name, self.description = name, description
        self.group._set_group_name(name)
        self.group._set_group_desc(description)

    def earlier(self, timeout: timedelta) -> list[dist.Work]:
        """What ends only after this rank's collectives so far.

        It takes no turn in Gloo, which a timeout would break, or another thread may be using.
        """
        if self._communicator.failure():
            return []
        with self._noting:
            self._unfinished = deque(work for work in self._unfinished if not work.is_completed())
            works = list(self._unfinished)
        if self._gpu:
            options = dist.BarrierOptions()
            options.device, options.timeout = self._gpu, timeout
            options.device_ids = [self._gpu.index]
            works.append(self.group.barrier(options))
        return works

    def end(self, at_once: bool) -> None:
        self._unfinished = deque()
        self.group.abort() if at_once else self.group.shutdown()

    def _meet(self, id: int) -> None:
        """Gloo and NCCL would wait out their timeout for a rank that is dead already."""
        what = "the group's first collective"
        Barrier(self._communicator, id).work(what, self._communicator.seconds).wait()

    def _defer(
        self, method: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Steps | None:
        """An asynchronous call must not wait for a rank that first wants something of this one."""
        if "cpu" not in self._backends and not self._making:
            self._making = making = Steps()
            threading.Thread(target=self._catch_up, args=(making,), daemon=True).start()
            concurrent.futures.wait([making], _PROMPT_SECONDS)
        with self._lock:
            if self._making is None or self._making.done():
                return None
            infers, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

            def call() -> Any:
                with torch.inference_mode(infers), torch.set_grad_enabled(has_grad):
                    return method(*arguments, **options)

            self._deferred.append((Steps(), call))
            return self._deferred[-1][0]

    def _catch_up(self, making: Steps) -> None:
        failure = None
        try:
            self._meet(FIRST_CPU_COLLECTIVE)
            self.add_gloo()
        except Exception as error:
            failure = error
        with self._lock:
            while self._deferred:
                steps, call = self._deferred.popleft()
                try:
                    settle(steps, failure or [call()])
                except Exception as error:
                    settle(steps, error)
            self._making = making if failure else None
            settle(making, failure or [])
        self._refresh()

    def _refresh(self) -> None:
        is_direct = "cuda" in self._backends and self._gpu and not self._communicator.failure()
        self.direct = self.group if is_direct else None

    def _make_gloo(self) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        rank, size = self._communicator.rank, len(self._world_ranks)
        store = dist.PrefixStore("gloo", self._store)
        timeout = timedelta(seconds=self._communicator.seconds)
        if os.environ.get("GLOO_SOCKET_IFNAME") or not self._host:
            backend = gloo(store, rank, size, timeout)
        else:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=self._host)], timeout
            backend = gloo(store, rank, size, options)
        backend.options.global_ranks_in_group = self._world_ranks
        backend.options.group_name = self.name
        return backend

    def _make_nccl(self) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = self._nccl_options or nccl.Options()
        options._timeout = timedelta(seconds=self._communicator.seconds)
        options.global_ranks_in_group, options.group_name = self._world_ranks, self.name
        store = dist.PrefixStore("nccl", self._store)
        return nccl(store, self._communicator.rank, len(self._world_ranks), options)
