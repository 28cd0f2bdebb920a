"""The fingerprint of a rank's weights, kept up to date.

Parameters are sharded, padded and repacked to suit a rank. So the fingerprint is that of the
checkpoint's tensors, which all ranks see whole, and of those that `load_weights` has got since.
Only a module whose parameters have changed in some other way counts as it lies in memory.

Tensors with different names may load the same parameter, and then the last one wins. So unless the
names are known to be just those of a checkpoint, the order of their loads counts too.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ._digests import digest, tensor_digest

Named = Iterable[tuple[str, torch.Tensor]]

_NAN_SEARCH_ELEMENTS = 1 << 24


class Weights:
    def __init__(
        self,
        model: Any,
        parameters: Callable[[], Named],
        checkpoint: Mapping[str, str] | None,
        device: torch.device,
    ) -> None:
        """`checkpoint` has the digests of the tensors that the model was loaded from, if known."""
        self._parameters, self._device = parameters, device
        self._tensors = dict(sorted((checkpoint or {}).items()))  # The last one loaded is last.
        self._checkpoint_names = None if checkpoint is None else set(checkpoint)
        self._unique = secrets.token_hex(16)  # Stands for what cannot be known.
        self._modules = self._module_digests()
        # Counted in loads without patches: when a module was written, and when a tensor or a module
        # was last loaded.
        self._loads = 0
        self._written = dict.fromkeys(self._modules if checkpoint is None else (), 0)
        self._replaced: dict[str, int] = {}
        self._loaded: set[str] = set()  # The modules that `load_weights` has changed lately.
        self._is_stale = False
        self.fingerprint, self.order = self._fingerprint(), self._order()
        self.since = 0  # The first step that has had these two.
        self._load_weights, model.load_weights = model.load_weights, self._load

    def suspect(self) -> None:
        """Makes the next `refresh` read the parameters."""
        self._is_stale = True

    def refresh(self, step: int) -> None:
        """Call it before a step computes or loads pages. Mostly it has nothing to do."""
        if not self._is_stale:
            return
        if any(tensor.is_meta for _, tensor in self._parameters()):
            self.fingerprint, self.since = f"{self._unique} (in the midst of an update)", step
            return
        before, self._modules = self._modules, self._module_digests()
        changed = {name for name, it in self._modules.items() if it != before.get(name)}
        self._written |= dict.fromkeys(changed - self._loaded, self._loads)
        self._forget_replaced()
        self._loaded, self._is_stale = set(), False
        if (now := (self._fingerprint(), self._order())) != (self.fingerprint, self.order):
            (self.fingerprint, self.order), self.since = now, step

    def _forget_replaced(self) -> None:
        """A module that vLLM has fused has no tensors under its name, but under its parent's."""
        oldest: dict[str, int] = {}
        for name in self._tensors if self._written else ():
            replaced = self._replaced.get(name, 0)
            for prefix in _prefixes(name):
                oldest[prefix] = min(replaced, oldest.get(prefix, replaced))
        for module, written in list(self._written.items()):
            tensors = next((oldest[it] for it in _prefixes(module) if it in oldest), 0)
            if min(tensors, self._replaced.get(module, 0)) > written:
                del self._written[module]

    def _order(self) -> str:
        return "" if self._tensors.keys() == self._checkpoint_names else digest(list(self._tensors))

    def _fingerprint(self) -> str:
        written = {name: self._modules.get(name) for name in self._written}
        note = f" (with '{min(written)}' not from a checkpoint)" if written else ""
        return digest([self._tensors, written]) + note

    def _module_digests(self) -> dict[str, str]:
        modules: dict[str, list[str]] = {}
        for name, tensor in self._parameters():
            if tensor.is_cpu and not tensor.numel():  # vLLM has moved it into a CPU kernel.
                value = self._unique
            else:
                value = tensor_digest(_in_memory_order(tensor), self._device)
            modules.setdefault(_module_of(name), []).append(value)
        return {name: digest(sorted(values)) for name, values in modules.items()}

    def _load(self, weights: Named, *arguments: Any, **options: Any) -> Any:
        seen: list[str] = []
        has_patches = has_stand_ins = False

        def recorded() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal has_patches, has_stand_ins
            for name, tensor in weights:
                if _has_values(tensor):
                    value = tensor_digest(tensor, self._device)
                    if _is_patch(tensor):
                        has_patches, value = True, digest([self._tensors.get(name), value])
                    self._tensors[name] = value
                    seen.append(name)
                else:
                    has_stand_ins = True
                yield name, tensor

        self._is_stale = True
        try:
            names = self._load_weights(recorded(), *arguments, **options)
        except BaseException:
            self._tensors.update(dict.fromkeys(seen, secrets.token_hex(16)))
            raise
        for name in sorted(seen):  # Some loaders read in whatever order their threads finish.
            self._tensors[name] = self._tensors.pop(name)
        if not has_stand_ins:
            modules = {_module_of(name) for name in names or ()}
            self._loaded |= modules
            if not has_patches:
                self._loads += 1
                self._replaced |= dict.fromkeys([*modules, *seen], self._loads)
        return names


def _module_of(parameter: str) -> str:
    """With LoRA, a module lies within a wrapper that has taken its name."""
    return parameter.replace(".base_layer.", ".").rpartition(".")[0]


def _prefixes(name: str) -> Iterator[str]:
    """The name itself, and then those of its parents, down to the model's, which is empty."""
    while name:
        yield name
        name = name.rpartition(".")[0]
    yield ""


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Spares a transposed parameter a copy, for which a GPU may have no room."""
    if tensor.is_contiguous() or hasattr(tensor, "__tensor_flatten__"):
        return tensor
    return tensor.data.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _has_values(tensor: torch.Tensor) -> bool:
    """Some of vLLM's updates load stand-ins, only to learn where they must write."""
    is_plain = type(tensor) is torch.Tensor or isinstance(tensor, torch.nn.Parameter)
    return not tensor.is_meta and (is_plain or hasattr(tensor, "__tensor_flatten__"))


def _is_patch(tensor: torch.Tensor) -> bool:
    """In vLLM's sparse updates, NaN keeps the value that was there."""
    if hasattr(tensor, "__tensor_flatten__") or not tensor.is_floating_point():
        return False
    if tensor.dtype == getattr(
        torch, "float4_e2m1fn_x2", None
    ):  # It has no NaN, nor a test for it.
        return False
    return any(it.isnan().any() for it in tensor.reshape(-1).split(_NAN_SEARCH_ELEMENTS))
