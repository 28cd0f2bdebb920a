"""What the connector takes from inside vLLM, whose connector interface has nothing on weights."""

import functools
import inspect
import itertools
import logging
from collections import ChainMap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import LoadConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

from .. import Unavailable
from ._adapters import Adapters
from ._digests import tensor_digest
from ._weights import Weights

_log = logging.getLogger("vllm.peerlane")


def watch_rank(config: Any) -> tuple[Weights, Adapters | None]:
    """Call it while the worker makes its connector. All ranks must."""
    worker = _caller("WorkerBase")
    model, device = worker.get_model(), worker.device
    parameters = functools.partial(_parameters, model, config.parallel_config.enable_eplb)
    weights = Weights(model, parameters, _checkpoint(config, model, device), device)
    _log.info("The weights have the fingerprint %s", weights.fingerprint)
    return weights, config.lora_config and Adapters(worker.model_runner.lora_manager, device)


def watch_scheduler(cache_manager: Any, suspect: Callable[[], None]) -> None:
    """Calls `suspect` at what may come with an update. Call it while the scheduler is made.

    A tensor does not show that it was written. But updates reach the ranks by `collective_rpc`,
    and whoever goes around that has to reset the prefix cache.
    """
    _watch(_caller("EngineCore"), "collective_rpc", before=suspect)
    _watch(cache_manager, "reset_prefix_cache", before=suspect)


def watch_updates(look: Callable[[], None]) -> None:
    """Calls `look` before and after each of vLLM's own updates. Call it as `watch_rank`."""
    worker = _caller("WorkerBase")
    _watch(worker, "reload_weights", before=look, after=look)
    _watch(worker, "start_weight_update", before=look)
    _watch(worker, "finish_weight_update", after=look)


def _watch(
    owner: Any,
    name: str,
    before: Callable[[], None] = lambda: None,
    after: Callable[[], None] = lambda: None,
) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*arguments: Any, **options: Any) -> Any:
        before()
        result = method(*arguments, **options)
        after()
        return result

    setattr(owner, name, watched)


def _caller(kind: str) -> Any:
    """The nearest object of that class with a method on the stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        owner = frame.f_locals.get("self")
        if any(base.__name__ == kind for base in type(owner).__mro__):
            return owner
    raise Unavailable(f"PeerlaneConnector cannot watch the weights: no {kind} of vLLM's made it")


def _parameters(model: Any, experts_move: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Leaves out what vLLM rewrites by itself: an attention layer derives its own from others."""
    for name, tensor in model.named_parameters():
        is_derived = isinstance(model.get_submodule(name.rpartition(".")[0]), AttentionLayerBase)
        if not is_derived and not (experts_move and ".experts." in name):
            yield name, tensor


def _checkpoint(config: Any, model: Any, device: torch.device) -> dict[str, str] | None:
    """vLLM has loaded the model before it makes a connector, so the files are read again."""
    load, tp = config.load_config, get_tp_group()
    if type(get_model_loader(load)) is not DefaultModelLoader:
        return None
    # These two would read through the GPU, and every tensor on every rank.
    is_direct = load.load_format in ("fastsafetensors", "instanttensor")
    lazy = LoadConfig(
        load_format="safetensors" if is_direct else load.load_format,
        download_dir=load.download_dir,
        ignore_patterns=load.ignore_patterns,
        safetensors_load_strategy="torchao"
        if load.safetensors_load_strategy == "torchao"
        else "lazy",
        use_tqdm_on_load=False,
    )
    tensors = DefaultModelLoader(lazy).get_all_weights(config.model_config, model)
    ours = itertools.islice(tensors, tp.rank_in_group, None, tp.world_size)
    share: dict[str, str] | None
    try:
        share = {name: tensor_digest(tensor, device) for name, tensor in ours}
        # The id starts with the time at which the engine was configured.
        if _has_changed(Path(config.model_config.model), int(config.instance_id.split("_")[0])):
            raise Unavailable("it has changed since vLLM began to load it")
    except Exception as error:  # The other ranks are waiting.
        _log.warning("The checkpoint does not tell which weights this engine has: %s", error)
        share = None
    shares: list[Any] = [None] * tp.world_size
    torch.distributed.all_gather_object(shares, share, group=tp.cpu_group)
    return None if None in shares else dict(ChainMap(*shares))


def _has_changed(folder: Path, since_ns: int) -> bool:
    """A model from the Hub has not, for vLLM pins its revision."""
    if not folder.is_dir():
        return False
    links = [it for it in (folder, *folder.absolute().parents) if it.is_symlink()]
    files = [it for it in folder.iterdir() if it.suffix in (".safetensors", ".bin", ".pt")]
    times = [it.lstat().st_ctime_ns for it in links + files]
    times += [it.stat().st_ctime_ns for it in [folder, *files]]
    return max(times) > since_ns
