"""A rank's KV tensors, as one buffer of a runtime and a description of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .. import InvalidArgument
from ._options import Network
from ._pages import Layer, Shard

PAGES = "pages"  # The name of a prefiller rank's exposure.


class LayerSpec(NamedTuple):
    """What a layer's tensor does not show."""

    group: int
    facts: dict[str, Any]
    splits_by_head: bool = True


def layers_of(
    tensors: Mapping[str, torch.Tensor], specs: Mapping[str, LayerSpec], pages: int
) -> dict[str, Layer]:
    """vLLM views each layer as [kernel blocks, heads, tokens, content], whatever the layout."""
    layers = {}
    for name, spec in specs.items():
        tensor = tensors[name]
        if tensor.dim() != 4 or tensor.shape[0] % pages or tensor.stride(3) != 1:
            raise InvalidArgument(
                f"PeerlaneConnector does not support the cache of layer '{name}': it has shape "
                f"{tuple(tensor.shape)} and strides {tensor.stride()} for {pages} pages"
            )
        blocks, heads, tokens, content = tensor.shape
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()[:3]]
        layers[name] = Layer(
            group=spec.group,
            offset=int(tensor.storage_offset()) * width,
            page_stride=strides[0] * (blocks // pages),
            shape=[blocks // pages, heads, tokens, content * width],
            strides=[*strides, 1],
            facts={**spec.facts, "dtype": str(tensor.dtype)},
            splits_by_head=spec.splits_by_head,
        )
    return layers


class Cache:
    """If it `lends`, peers can read all of it, and leases say which pages mean something."""

    def __init__(
        self, tensors: Mapping[str, torch.Tensor], shard: Shard, network: Network, *, lends: bool
    ) -> None:
        storages = [tensors[name].untyped_storage() for name in shard.layers]
        if len({storage.data_ptr() for storage in storages}) != 1:
            raise InvalidArgument("PeerlaneConnector needs a KV cache that is one allocation")
        storage, device = storages[0], storages[0].device
        if device.type not in ("cpu", "cuda") or torch.version.hip:
            raise InvalidArgument(
                f"PeerlaneConnector needs a KV cache on the CPU or an NVIDIA GPU, not on {device}"
            )
        is_gpu = device.type == "cuda"
        self._device = device
        self.stream = torch.cuda.Stream(device) if is_gpu else None
        name, self.runtime = network.open([str(device)] * is_gpu + ["host"], listens=lends)
        self.host = self.runtime.device(int(is_gpu))
        self.buffer = self.runtime.device(0).wrap(storage.data_ptr(), storage.nbytes(), storage)
        address = ""
        if lends:
            self.runtime.expose(PAGES, self.buffer)
            address = self.runtime.address()
        self.shard = Shard(shard.facts, shard.tp_rank, shard.tp_size, shard.layers, name, address)

    def order_loads(self) -> None:
        """Puts later loads after the work queued so far, which may write their pages."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self._device))

    def finish_writes(self) -> None:
        """Waits for the work queued so far. Peers' reads are not ordered with it."""
        if self.stream is not None:
            torch.cuda.current_stream(self._device).synchronize()
