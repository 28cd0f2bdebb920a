"""What the connector needs to know of vLLM's configuration and requests."""

import hashlib
import json
import platform
from array import array
from collections.abc import Iterator
from typing import Any

import torch
import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends

from .. import InvalidArgument
from ._cache import LayerSpec

# Caches that hold one state for each token, in pages that stay put. vLLM names a kind by the
# spec's class, or in later releases by that and the class of its manager.
_SPECS = {
    "AttentionSpec",
    "ChunkedLocalAttentionSpec",
    "FullAttentionSpec",
    "MLAAttentionSpec",
    "SlidingWindowSpec",
}
_MANAGERS = {"ChunkedLocalAttentionManager", "FullAttentionManager", "SlidingWindowManager"}

# Keys of a model's configuration that say only how it was stored.
_INCIDENTAL = {"_name_or_path", "transformers_version"}


def _specs(cache_config: Any) -> Iterator[tuple[int, str, Any]]:
    """Yields each layer's group, name and spec."""
    for index, group in enumerate(cache_config.kv_cache_groups):
        shared = getattr(group, "kv_cache_spec", group)
        for name in group.layer_names:
            yield index, name, getattr(shared, "kv_cache_specs", {}).get(name, shared)


def page_tokens(cache_config: Any) -> list[int]:
    return [getattr(it, "kv_cache_spec", it).block_size for it in cache_config.kv_cache_groups]


def check_support(config: Any, cache_config: Any) -> None:
    def refuse(what: str) -> None:
        raise InvalidArgument(f"PeerlaneConnector does not support {what}")

    parallel = config.parallel_config
    for option in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, option) > 1:
            refuse(f"context parallelism ({option})")
    # Those schedulers must all decide alike, but loads and leases end at different steps.
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    if parallel.distributed_executor_backend == "external_launcher" and ranks > 1:
        refuse("external_launcher with several ranks, which gives each its own scheduler")
    if config.model_config.enable_sleep_mode:
        refuse("enable_sleep_mode, which takes away the memory that peers read")
    if not cache_config.kv_cache_groups:
        refuse("models without a KV cache")
    for index, name, spec in _specs(cache_config):
        group = cache_config.kv_cache_groups[index]
        if type(spec).__name__ not in _SPECS:
            refuse(f"the {type(spec).__name__} of layer '{name}'")
        if hasattr(group, "manager_cls") and group.manager_cls.__name__ not in _MANAGERS:
            refuse(f"the {group.manager_cls.__name__} of layer '{name}'")
        if spec.tokens_per_state != 1:
            refuse(f"the compressed cache of layer '{name}'")
        if group.host_resident or not group.enable_kv_transfer:
            refuse(f"the offloaded cache of layer '{name}'")


def layer_specs(config: Any, cache_config: Any) -> dict[str, LayerSpec]:
    return {
        name: LayerSpec(
            group,
            {
                "block_size": spec.block_size,
                "attention": type(spec).__name__,
                "attention backend": get_current_attn_backends(config, [name])[0].get_name(),
            },
            # A backend that packs its pages may keep parts of one head apart.
            splits_by_head=spec.num_head_slots is None and spec.state_content_bytes is None,
        )
        for group, name, spec in _specs(cache_config)
    }


def engine_facts(config: Any, cache_config: Any, model_name: str) -> dict[str, Any]:
    """All that decides a page's bytes, but for the weights, which may change."""
    model = config.model_config
    facts = {
        "vLLM's version": vllm.__version__,
        "model": model_name or model.model,
        "revision": None if model_name else model.revision,
        "dtype": model.dtype,
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "KV cache layout": cache_config.kv_cache_layout,
        "device": config.device_config.device_type,
    }
    if facts["device"] == "cpu":  # Its backend orders a page's bytes to suit the instructions.
        facts["processor"] = platform.machine()
        facts["AMX"] = torch.cpu._is_amx_tile_supported()
    for key, value in model.hf_text_config.to_dict().items():
        if key not in _INCIDENTAL:
            facts[f"config.{key}"] = value
    if "longrope" in str(facts.get("config.rope_parameters")):  # The length picks its factors.
        facts["max_model_len"] = model.max_model_len
    return dict(json.loads(json.dumps(facts, default=str)))


def prompt_digest(request: Any) -> str:
    """Equal for two requests only if their prompts give the same pages, and may share them."""
    adapter = request.lora_request
    extras = [
        request.num_prompt_tokens,
        request.cache_salt,
        adapter and [adapter.lora_name, adapter.lora_path],
        [[it.identifier, it.mm_position.offset] for it in request.mm_features],
        request.prompt_is_token_ids,
    ]
    digest = hashlib.sha256(json.dumps(extras).encode())
    digest.update(array("q", request.prompt_token_ids or ()))
    if request.prompt_embeds is not None:
        digest.update(request.prompt_embeds.cpu().contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
