"""Digests of tensors. They are the same on every device, and are computed where the model is."""

import functools
import hashlib
import json

import torch

_ROW_WORDS = 4096
_ROW_BYTES = 4 * _ROW_WORDS
# How many rows are widened at a time. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_ROWS, _GPU_ROWS = 32, 1024


def digest(value: object) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def tensor_digest(tensor: torch.Tensor, device: torch.device) -> str:
    """Covers the type, the shape and each bit in its place. It stops accidents, not forgers.

    Each row of 32-bit words becomes its dot product with random 64-bit keys, so a changed row
    keeps its sum with a chance of at most 2^-33.
    """
    if hasattr(tensor, "__tensor_flatten__"):  # A subclass that keeps its bytes in other tensors.
        names = tensor.__tensor_flatten__()[0]
        return digest([tensor_digest(getattr(tensor, name), device) for name in names])
    result = hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    if tensor.numel():
        flat = tensor.data.contiguous().view(-1)
        data = flat.as_strided(flat.shape, [1]).view(torch.uint8)  # One element has any stride.
        rows = _CPU_ROWS if device.type == "cpu" else _GPU_ROWS
        sums = [_row_sums(part.to(device)) for part in data.split(rows * _ROW_BYTES)]
        result.update(torch.cat(sums).cpu().numpy().tobytes())
    return result.hexdigest()[:32]


def _row_sums(data: torch.Tensor) -> torch.Tensor:
    if len(data) % _ROW_BYTES or data.storage_offset() % 4:
        data = torch.cat([data, data.new_zeros(-len(data) % _ROW_BYTES)])
    words = data.view(torch.int32).view(-1, _ROW_WORDS)
    return words.long().mul_(_keys(data.device)).sum(1)


@functools.cache
def _keys(device: torch.device) -> torch.Tensor:
    keys = bytearray(hashlib.shake_128(b"peerlane.vllm").digest(8 * _ROW_WORDS))
    return torch.frombuffer(keys, dtype=torch.int64).to(device)
