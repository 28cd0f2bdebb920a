"""The fingerprints of a rank's LoRA adapters, taken as vLLM reads them, before it shards them."""

from collections.abc import Collection
from typing import Any

import torch

from ._digests import digest, tensor_digest


class Adapters:
    """An `adapter` is a LoRARequest of vLLM's."""

    def __init__(self, manager: Any, device: torch.device) -> None:
        self._manager, self._device = manager, device
        self.next_step = 0
        self._loaded: dict[int, str] = {}
        self._previews: dict[int, str] = {}
        # By name and path, as the prefix cache tells adapters apart: the fingerprint of the last
        # that ran, and since when no other has.
        self._latest: dict[tuple[str, str], tuple[str, int]] = {}
        self._read, manager._load_adapter = manager._load_adapter, self._load
        self._add_adapter, manager.add_adapter = manager.add_adapter, self._add

    def in_use(self, adapter: Any) -> tuple[str, int]:
        """For a request of this step: its fingerprint, and the first step that has had that."""
        fingerprint = self._loaded[adapter.lora_int_id]
        latest, since = self._latest.get((adapter.lora_name, adapter.lora_path), (fingerprint, 0))
        return fingerprint, since if latest == fingerprint else self.next_step

    def upcoming(self, adapter: Any) -> str:
        """For a request that has yet to run. vLLM reads its adapter only then."""
        id = adapter.lora_int_id
        if id in self._loaded and id in self._manager.list_adapters() and not adapter.load_inplace:
            return self._loaded[id]
        if id not in self._previews:
            try:
                self._previews[id] = self._fingerprint(self._read(adapter))
            except Exception as error:  # vLLM meets it too, and deals with it.
                return f"unreadable ({error})"
        return self._previews[id]

    def keep_previews(self, ids: Collection[int]) -> None:
        """Loads that overlap share one reading of an adapter. Later its files may have changed."""
        self._previews = {id: it for id, it in self._previews.items() if id in ids}

    def _load(self, adapter: Any) -> Any:
        model = self._read(adapter)
        self._loaded[adapter.lora_int_id] = self._fingerprint(model)
        return model

    def _add(self, adapter: Any) -> Any:
        """vLLM calls it before each step, for each of that step's adapters."""
        result = self._add_adapter(adapter)
        if fingerprint := self._loaded.get(adapter.lora_int_id):  # Else it is a dummy of vLLM's.
            key = adapter.lora_name, adapter.lora_path
            if self._latest.setdefault(key, (fingerprint, 0))[0] != fingerprint:
                self._latest[key] = fingerprint, self.next_step
        return result

    def _fingerprint(self, model: Any) -> str:
        return digest(
            {
                name: [
                    it.scaling,
                    *(tensor_digest(m, self._device) for m in (it.lora_a, it.lora_b)),
                ]
                for name, it in model.loras.items()
            }
        )
