"""Times causal attention, forward and backward, beside PyTorch's SDPA."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import torch
from torch.nn import functional as F

from ..._compile.attention_functions import scaled_dot_product_attention
from ..._distributed.machine import seconds

# Batch, heads and length. The largest is taken for which a call should stay under the limit.
_SIZES = [(1, 2, 128), (1, 4, 512), (2, 8, 1024), (4, 16, 4096)]
_WIDTH, _LIMIT_SECONDS, _ROUNDS = 128, 1.0, 7


def _step(
    attend: Callable[..., torch.Tensor], size: tuple[int, int, int], device: torch.device
) -> Callable[[], object]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    *qkv, gradient = (torch.randn(*size, _WIDTH, dtype=dtype, device=device) for _ in range(4))
    qkv = [tensor.requires_grad_() for tensor in qkv]
    return lambda: torch.autograd.grad(attend(*qkv, is_causal=True), qkv, gradient)


def time_attention(device: torch.device) -> tuple[tuple[int, ...], float, float]:
    """The shape, and the median seconds of Shiplap and of SDPA. They take turns."""
    ours, work = (
        functools.partial(_step, scaled_dot_product_attention),
        lambda b, h, n: b * h * n * n,
    )
    size = _SIZES[0]
    for larger in _SIZES[1:]:
        if seconds(ours(size, device), device, 2) * work(*larger) / work(*size) > _LIMIT_SECONDS:
            break
        size = larger
    steps = ours(size, device), _step(F.scaled_dot_product_attention, size, device)
    turns = [[seconds(step, device) for step in steps] for _ in range(2 + _ROUNDS)]
    first, second = map(statistics.median, zip(*turns[2:]))
    return (*size, _WIDTH), first, second
