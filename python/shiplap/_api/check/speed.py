"""Times causal attention, forward and backward, beside PyTorch's SDPA."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from ..._compile.attention_functions import scaled_dot_product_attention
from ..._distributed.machine import seconds

# Batch, heads and length. The largest is taken for which a call should stay under the limit.
_SIZES = [(1, 2, 128), (1, 4, 512), (2, 8, 1024), (4, 16, 4096)]
_WIDTH, _LIMIT_SECONDS, _ROUNDS = 128, 1.0, 7
# Two kernels in bfloat16 differ by under 0.01. A block that one of them gets wrong gives about 1.
ALLOWED_DIFFERENCE = 0.03
_BLOCK_ROWS = 128


def difference(got: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> float:
    """The norm of the error over that of the values, in the block of rows where that is largest.

    Over a whole tensor, one wrong tile among thousands would pass for rounding.
    """

    def norms(x: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(x).square().sum(-1).flatten()
        return F.pad(rows, (0, -len(rows) % _BLOCK_ROWS)).view(-1, _BLOCK_ROWS).sum(1).sqrt()

    worst = 0.0
    for ours, theirs in zip(got, wanted, strict=True):
        errors, sizes = norms(ours.float() - theirs.float()), norms(theirs.float())
        ratio = float((errors / sizes.clamp(min=sizes.mean() / 100)).max())
        worst = max(worst, math.inf if math.isnan(ratio) else ratio)
    return worst


def _step(
    attend: Callable[..., torch.Tensor], size: tuple[int, int, int], device: torch.device
) -> Callable[[], Sequence[torch.Tensor]]:
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    *qkv, gradient = (torch.randn(*size, _WIDTH, dtype=dtype, device=device) for _ in range(4))
    qkv = [tensor.requires_grad_() for tensor in qkv]

    def run() -> Sequence[torch.Tensor]:
        output = attend(*qkv, is_causal=True)
        return output.detach(), *torch.autograd.grad(output, qkv, gradient)

    return run


def time_attention(device: torch.device) -> tuple[tuple[int, ...], float, float, float]:
    """The shape, the median seconds of Shiplap and of SDPA in turns, and their `difference`."""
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
    return (*size, _WIDTH), first, second, difference(*(step() for step in steps))
