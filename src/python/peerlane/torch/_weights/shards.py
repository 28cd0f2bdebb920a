"""Reads a state dict: which elements of which whole tensors it holds, and where."""

import itertools
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..._errors import InvalidArgument
from .placements import Cut, Ranges, local_ranges
from .plan import Box, Entry, Layout, Part


@dataclass(frozen=True, eq=False)
class Slice:
    """Says that `tensor` holds the elements from `offset` on, of a whole tensor of `shape`."""

    tensor: torch.Tensor
    shape: Sequence[int]
    offset: Sequence[int]


Weights = Mapping[str, torch.Tensor | Slice | Sequence[Slice]]
Views = dict[str, list[torch.Tensor]]
"""A view for each part of each entry of a layout."""

_Held = tuple[tuple[int, ...], torch.dtype, list[tuple[Box, torch.Tensor]]]


def _dtensor_class() -> Any:
    """For `isinstance`. Importing it takes a second, and a program that has not has none."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def _plain(tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgument(f"it is a {type(tensor).__name__}; pass a tensor, or leave it out")
    if (
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or tensor.layout != torch.strided
        or tensor.is_quantized
        or tensor.is_nested
    ):
        raise InvalidArgument(
            f"this {type(tensor).__name__} is not a dense array; pass the plain tensors that hold "
            "its values"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise InvalidArgument("its memory is not its value; pass .resolve_conj().resolve_neg()")
    if tensor.numel() > 0 and (
        tensor.is_meta
        or tensor.untyped_storage().nbytes()
        < (int(tensor.storage_offset()) + _reach(tensor)) * tensor.itemsize
    ):
        raise InvalidArgument("it has no memory; load it first")
    return tensor.detach()


def _reach(view: torch.Tensor) -> int:
    """The elements from its first to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))


def _of_slices(slices: Sequence[Slice]) -> _Held:
    if not slices or not all(isinstance(each, Slice) for each in slices):
        raise InvalidArgument("a list must hold one Slice or more, and nothing else")
    parts, kinds = [], set()
    for each in slices:
        tensor = _plain(each.tensor)
        try:
            shape, offset = (tuple(map(operator.index, n)) for n in (each.shape, each.offset))
        except TypeError:
            raise InvalidArgument("a Slice's shape and offset are sequences of integers") from None
        box = tuple((at, at + size) for at, size in zip(offset, tensor.shape, strict=False))
        if not tensor.ndim == len(shape) == len(offset) or not all(
            begin >= 0 and end <= size for (begin, end), size in zip(box, shape, strict=True)
        ):
            raise InvalidArgument(
                f"a tensor of the shape {list(tensor.shape)} at the offset {list(offset)} is no "
                f"slice of the shape {list(shape)}"
            )
        kinds.add((shape, tensor.dtype))
        parts.append((box, tensor))
    if len(kinds) > 1:
        raise InvalidArgument("its slices differ in their type, or in the whole tensor's shape")
    return *kinds.pop(), parts


def _cuts_of(tensor: Any, coordinate: Sequence[int]) -> list[list[Cut]]:
    """For each dimension of a DTensor."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    cuts: list[dict[int, Cut]] = [{} for _ in tensor.shape]
    for index, placement in enumerate(tensor.placements):
        if isinstance(placement, Shard | _StridedShard):
            split_factor = int(getattr(placement, "split_factor", 1))
            ranks = tensor.device_mesh.size(index)
            cuts[placement.dim][index] = Cut(ranks, coordinate[index], split_factor)
    for dim, mesh_dims in getattr(tensor._spec, "shard_order", None) or ():
        cuts[dim] = {index: cuts[dim][index] for index in mesh_dims}
    return [list(each.values()) for each in cuts]


def _of_dtensor(tensor: Any) -> _Held:
    from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

    for placement in tensor.placements:
        if not isinstance(placement, Replicate | Shard | _StridedShard):
            raise InvalidArgument(
                f"it is placed as {placement!r}, so a rank does not hold its values; "
                "redistribute it to Shard or Replicate"
            )
    shape, local = tuple(tensor.shape), _plain(tensor._local_tensor)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None or local.numel() == 0:
        return shape, local.dtype, []
    found = [
        local_ranges(*each)
        for each in zip(shape, _cuts_of(tensor, coordinate), local.shape, strict=False)
    ]
    if None in found or local.ndim != len(shape):
        raise InvalidArgument(
            f"the placements {tensor.placements} of the shape {list(shape)} do not tell which "
            f"elements a local tensor of the shape {list(local.shape)} has; pass that as a Slice"
        )

    def spans(ranges: Ranges | None) -> Iterator[tuple[tuple[int, int], slice]]:
        at = 0
        for begin, end in ranges or ():
            yield (begin, end), slice(at, at := at + end - begin)

    return (
        shape,
        local.dtype,
        [
            (tuple(bounds for bounds, _ in each), local[tuple(where for _, where in each)])
            for each in itertools.product(*map(spans, found))
        ],
    )


def _held_by(value: Any) -> _Held:
    if isinstance(value, _dtensor_class()):
        return _of_dtensor(value)
    if isinstance(value, Slice | list | tuple):
        return _of_slices([value] if isinstance(value, Slice) else value)
    tensor = _plain(value)
    return tuple(tensor.shape), tensor.dtype, [(tuple((0, n) for n in tensor.shape), tensor)]


def read(weights: Weights) -> tuple[Layout, Views]:
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise TypeError("the weights are a dict whose keys are str, such as model.state_dict()")
    if not weights:
        raise InvalidArgument("the dict of weights is empty")
    layout: Layout = {}
    views: Views = {}
    ties: dict[object, str] = {}
    for name in sorted(weights):
        try:
            shape, dtype, held = _held_by(weights[name])
        except InvalidArgument as error:
            raise InvalidArgument(f"in {name!r}: {error}") from None
        held = [(box, view) for box, view in held if view.numel() > 0]
        parts = tuple(Part(box, view.stride()) for box, view in held)
        views[name] = [view for _, view in held]
        memory = shape, dtype, parts, tuple(view.data_ptr() for view in views[name])
        tie = ties.setdefault(memory, name) if parts else name
        layout[name] = Entry(shape, str(dtype).removeprefix("torch."), dtype.itemsize, parts, tie)
    return {name: layout[name] for name in weights}, views


def local_tensors(weights: Weights) -> list[torch.Tensor]:
    """Those that hold the values, without any check."""
    dtensor, found = _dtensor_class(), []
    value: Any
    for value in weights.values():
        if isinstance(value, dtensor):
            found.append(value._local_tensor)
        elif isinstance(value, Slice):
            found.append(value.tensor)
        else:
            found += [value] if isinstance(value, torch.Tensor) else [s.tensor for s in value]
    return found


def signature(value: Any) -> object:
    """With its addresses, this is all that `read` makes of a value."""
    if isinstance(value, Slice):
        return tuple(value.shape), tuple(value.offset), signature(value.tensor)
    if not isinstance(value, torch.Tensor):
        return list(map(signature, value))
    if (local := getattr(value, "_local_tensor", None)) is not None:
        return value._spec, signature(local)  # type: ignore[attr-defined]
    return value.shape, value.stride(), value.dtype


def _runs_of(view: torch.Tensor) -> torch.Tensor:
    """The first address of each run of bytes, and its length."""
    starts, length = torch.tensor([view.data_ptr()], device="cpu"), view.itemsize
    for stride, size in sorted(zip(view.stride(), view.shape, strict=True)):
        if stride * view.itemsize == length:
            length *= size
        else:
            steps = torch.arange(size, device="cpu") * stride * view.itemsize
            starts = (steps[:, None] + starts).flatten()
    return torch.stack([starts, torch.full_like(starts, length)], 1)


def check_disjoint(layout: Layout, views: Views) -> None:
    """Refuses a destination that has a byte twice, other than by a tie."""
    own = [(name, view) for name in layout if layout[name].tie == name for view in views[name]]
    clusters: list[list[tuple[str, torch.Tensor]]] = []
    end = 0
    for name, view in sorted(own, key=lambda each: each[1].data_ptr()):
        if view.data_ptr() >= end:
            clusters.append([])
        clusters[-1].append((name, view))
        end = max(end, view.data_ptr() + _reach(view) * view.itemsize)
    for cluster in clusters:
        if len(cluster) == 1 and cluster[0][1].is_contiguous():
            continue
        runs = [_runs_of(view) for _, view in cluster]
        joined = torch.cat(runs)
        starts, lengths = joined[joined[:, 0].argsort()].T
        twice = starts[1:][starts[1:] < (starts + lengths)[:-1]]
        if len(twice) > 0:
            names = {
                repr(name)
                for (name, _), each in zip(cluster, runs, strict=True)
                if ((each[:, 0] <= twice[0]) & (twice[0] < each.sum(1))).any()
            }
            raise InvalidArgument(
                f"elements of {' and '.join(sorted(names))} share memory, but are not the same "
                "elements of tied tensors; give each its own"
            )
