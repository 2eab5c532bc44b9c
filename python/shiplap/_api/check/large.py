"""Cases whose sizes follow the number of SMs, so that they fill the card.

Only at such sizes does a block of a persistent kernel take a second task, and only there does
cuBLASLt choose the algorithms that a real model gets. A race may show in one run of many.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._compile.api import compile
from ..._compile.attention_functions import scaled_dot_product_attention
from .kernels import Case, alibi_window, dense_attention

_TASKS_PER_SM = 4
_TASK_ROWS = 128  # the most that a task of attention has
_PROCESSORS_OF_A_CPU = 4


def _heads_and_length(processors: int) -> tuple[int, int]:
    """The last tile is ragged, and the number of heads is even."""
    tiles = 8 if processors >= 16 else 2
    return 2 * math.ceil(_TASKS_PER_SM * processors / tiles / 2), tiles * _TASK_ROWS - 24


def _width(processors: int) -> int:
    return min(768, 16 * processors)


def _alibi(processors: int) -> Case:
    return alibi_window(64, torch.bfloat16, *_heads_and_length(processors))


def _sdpa(width: int, is_causal: bool, group: int, processors: int) -> Case:
    """`group` query heads share each key. The backward pass has tasks for each head of keys."""
    heads, length = _heads_and_length(processors)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        kept = torch.ones(length, length, dtype=torch.bool, device=q.device)
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        return dense_attention(q, k, v, 0, kept.tril() if is_causal else kept)

    fused = functools.partial(
        scaled_dot_product_attention, is_causal=is_causal, enable_gqa=group > 1
    )
    shapes = [(1, count, length, width) for count in (group * heads, heads, heads)]
    return Case(fused, shapes, torch.bfloat16, plain)


def _feed_forward(processors: int) -> Case:
    width = _width(processors)

    def layers(x: Tensor, up: Tensor, up_bias: Tensor, down: Tensor, down_bias: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(x / math.sqrt(width), up, up_bias), approximate="tanh")
        return F.linear(hidden, down, down_bias)

    weights = (4 * width, width), (4 * width,), (width, 4 * width), (width,)
    return Case(layers, [(128 * processors, width), *weights], torch.bfloat16)


def _experts(processors: int) -> Case:
    """The groups differ in size, and one is empty."""
    rows, width = 64 * processors, _width(processors)
    ends = [rows * share // 100 for share in (3, 20, 20, 41, 42, 77, 90, 100)]
    grouped = compile(lambda x, weights, ends: F.grouped_mm(x, weights, offs=ends), strict=True)

    def fused(x: Tensor, weights: Tensor) -> Tensor:
        return grouped(x, weights, torch.tensor(ends, dtype=torch.int32, device=x.device))

    def plain(x: Tensor, weights: Tensor) -> Tensor:
        spans = itertools.pairwise([0, *ends])
        return torch.cat([x[slice(*span)] @ weight for span, weight in zip(spans, weights)])

    return Case(fused, [(rows, width), (len(ends), width, 2 * width)], torch.bfloat16, plain)


def _loss_head(processors: int) -> Case:
    tokens, width = 20 * processors, _width(processors)
    classes = min(50257, 512 * processors + 1)

    def loss(x: Tensor, weight: Tensor) -> Tensor:
        logits = F.linear(x / math.sqrt(width), weight)
        targets = torch.arange(tokens, device=x.device) * 12345 % classes
        return F.cross_entropy(logits.to(torch.promote_types(x.dtype, torch.float32)), targets)

    return Case(loss, [(tokens, width), (classes, width)], torch.bfloat16)


ATTENTION: dict[str, Callable[[int], Case]] = {
    "full card: attention, ALiBi, width 64": _alibi,
    "full card: attention, no mask, width 64": functools.partial(_sdpa, 64, False, 1),
    "full card: attention, causal, shared keys, width 128": functools.partial(_sdpa, 128, True, 2),
}
CASES = {
    **ATTENTION,
    "full card: a feed-forward layer with a GELU": _feed_forward,
    "full card: a grouped matmul": _experts,
    "full card: the loss head": _loss_head,
}
GIB = 7.0  # about the most that one takes of an H100


def case_for(name: str, device: torch.device) -> Case:
    processors = _PROCESSORS_OF_A_CPU
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    runs = math.ceil(processors / 16)
    return dataclasses.replace(CASES[name](processors), runs=runs, is_large=True)
