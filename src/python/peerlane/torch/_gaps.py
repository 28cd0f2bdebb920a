"""Where PyTorch would pass a group that is written in Python by. Applied with the first group."""

import functools
import importlib.machinery
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any, TypeVar

import torch
import torch.distributed as dist

_Class = TypeVar("_Class", bound=type[Any])


def untraced(kind: _Class) -> _Class:
    """As `torch.compiler.disable` on each method, without its import and its cost for a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(kind).values():
        if inspect.isfunction(function := getattr(member, "fget", member)):
            frames.set_code_exec_strategy(function.__code__, skip)
            vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="peerlane")
    return kind


@functools.cache  # The result must live on.
def close_gaps(kind: type[Any]) -> object:
    """`kind` is the class of the groups. Releases that have `all_gather_single` need none of it."""
    if hasattr(dist.ProcessGroup, "all_gather_single"):
        return None
    _allow_monitored_barrier(kind)
    _once_imported("torch._dynamo.variables.distributed", functools.partial(_show_compiler, kind))
    return _prepare_for_gather_out(kind)


def _once_imported(name: str, amend: Callable[[ModuleType], None]) -> None:
    """Without importing it, which would take seconds."""
    if module := sys.modules.get(name):
        return amend(module)

    class Finder:
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> Any:
            spec: Any = wanted == name and importlib.machinery.PathFinder.find_spec(name, path)
            if not spec:
                return None
            run = spec.loader.exec_module

            def run_and_amend(module: ModuleType) -> None:
                run(module)
                amend(module)

            spec.loader.exec_module = run_and_amend
            return spec

    sys.meta_path.insert(0, Finder())


def _show_compiler(kind: type[Any], module: ModuleType) -> None:
    """It knows a group by its exact class, and fails on a call that is passed one of another."""
    if variable := getattr(module, "ProcessGroupVariable", None):
        original = variable.is_process_group
        variable.is_process_group = staticmethod(lambda each: type(each) is kind or original(each))


def _allow_monitored_barrier(kind: type[Any]) -> None:
    """PyTorch refuses it unless the back end is called "gloo"."""
    original = dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        own = dist.group.WORLD if group is None else group
        if not isinstance(own, kind):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        return own.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = monitored_barrier


def _prepare_for_gather_out(kind: type[Any]) -> torch.library.Library:
    """This operator of compiled code goes straight to a back end, which may not be made yet."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def gather_out(tensor: torch.Tensor, size: int, group: Any, *, out: torch.Tensor) -> Any:
        own = dist.distributed_c10d._resolve_process_group(group) if type(group) is str else group  # type: ignore[arg-type]
        if isinstance(own, kind):
            own._collectives.prepare(tensor.device)
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        return operator._op_dk(key, tensor, size, group, out=out)

    library = torch.library.Library("_c10d_functional", "IMPL")
    for device in ("CPU", "CUDA"):
        library.impl("all_gather_into_tensor_out", gather_out, device)
    return library
