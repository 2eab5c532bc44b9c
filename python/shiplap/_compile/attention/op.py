"""The one attention op of ATen graphs, and its gradient."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._ir import Builder, Size, Value
from ..._lower import random
from ..._torch import core

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_WIDTH = 512


@dataclasses.dataclass(frozen=True)
class Scope:
    """What the code of a region may use."""

    builder: Builder
    score: Value | None  # None in a mask
    position: Sequence[Value]  # batch, head, query and key
    captures: Sequence[Value]
    numbers: Sequence[Size]


Region = Callable[[Scope], Value]


@dataclasses.dataclass(frozen=True)
class Tokens:
    """How ranks share the sequence. The op's last two numbers are then the whole lengths."""

    group: str
    ranks: int
    rank: int
    shares_keys: bool
    is_head_tail: bool


@dataclasses.dataclass(frozen=True)
class Variant:
    """All that is static about a call. An op names it by its position in `VARIANTS`."""

    scale: float
    dropout: float = 0.0  # 0 too if the seed carries the rate
    score: Region | None = None
    mask: Region | None = None
    block_size: tuple[int, int] | None = None
    # If one of PyTorch's own GPU kernels could compute it: whether it is causal.
    stock_is_causal: bool | None = None
    # If the compiler is to find what can be skipped: the captures that the score may add as masks.
    masks: tuple[int, ...] | None = None
    # Whether a row with only scores of -inf gives NaN, as a softmax does, rather than zeros.
    empty_is_nan: bool = False
    tokens: Tokens | None = None


VARIANTS: list[Variant] = []
_POSITIONS: dict[Variant, int] = {}

_SHARED = "Tensor[] captures, SymInt[] numbers, Tensor? block_map, Tensor? seed, int variant"
_LIBRARY = torch.library.Library("shiplap_attention", "DEF")
_LIBRARY.define(f"forward(Tensor q, Tensor k, Tensor v, {_SHARED}) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(
    f"backward(Tensor q, Tensor k, Tensor v, {_SHARED}, Tensor output, Tensor row_max, "
    "Tensor log_sum, Tensor output_grad, Tensor? lse_grad, int[] learned) -> Tensor[]"
)
_LIBRARY.define("map_blocks(Tensor mask, SymInt queries, SymInt keys, int block) -> Tensor")
FORWARD = torch.ops.shiplap_attention.forward.default
BACKWARD = torch.ops.shiplap_attention.backward.default
MAP_BLOCKS = torch.ops.shiplap_attention.map_blocks.default
VARIANT_ARGUMENT = 7  # of the first two


def position_of(variant: Variant) -> int:
    if variant not in _POSITIONS:
        _POSITIONS[variant] = len(VARIANTS)
        VARIANTS.append(variant)
    return _POSITIONS[variant]


def count_exchanges(node: fx.Node) -> int:
    """The collectives that `-lap-distribute-attention` makes of a node. The wrapper needs their
    number before it compiles the graph."""
    if node.target not in (FORWARD, BACKWARD):
        return 0
    position: Any = node.args[VARIANT_ARGUMENT]
    tokens = VARIANTS[position].tokens
    return 0 if not (tokens and tokens.shares_keys) else 2 if node.target == FORWARD else 4


def _laid_out_like(model: Tensor, width: Any) -> Tensor:
    """With the model's order of strides, as in PyTorch. Where heads came from splitting a
    projection, joining them again then needs no copy."""
    shape, order = (*model.shape[:3], width), stride_order(model)
    return model.new_empty([shape[dim] for dim in order]).permute([*map(order.index, range(4))])


def stride_order(tensor: Tensor) -> list[int]:
    """The dimensions from outermost to innermost. One that is repeated or of size 1 stays put."""
    steps = [core.hint_of(stride) for stride in tensor.stride()]
    placed = [
        dim for dim, step in enumerate(steps) if step and core.hint_of(tensor.shape[dim]) != 1
    ]
    outermost_first = iter(sorted(placed, key=lambda dim: -steps[dim]))
    return [next(outermost_first) if dim in placed else dim for dim in range(tensor.dim())]


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    statistics = [q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2)]
    return _laid_out_like(q, v.shape[3]), *statistics


def _fake_backward(q: Tensor, k: Tensor, v: Tensor, captures: Any, *rest: Any) -> list[Tensor]:
    learned = [q.new_empty(captures[i].shape, dtype=torch.float32) for i in rest[-1]]
    return [*(_laid_out_like(x, x.shape[3]) for x in (q, k, v)), *learned]


def _fake_map(mask: Tensor, queries: Any, keys: Any, block: int) -> Tensor:
    # With a spare row and column no size is 1, which would take a compile of its own.
    counts = [(length + block - 1) // block + 1 for length in (queries, keys)]
    return mask.new_empty((*mask.shape[:2], *counts), dtype=torch.int8)


for _op, _fake in ((FORWARD, _fake_forward), (BACKWARD, _fake_backward), (MAP_BLOCKS, _fake_map)):
    torch.library.register_fake(_op, _fake, lib=_LIBRARY)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, numbers: Any, variant: int, *tensors: Any) -> tuple[Tensor, ...]:
        block_map, seed, q, k, v, *captures = tensors
        output, row_max, log_sum = FORWARD(q, k, v, captures, numbers, block_map, seed, variant)
        if VARIANTS[variant].empty_is_nan:
            is_empty = row_max == -math.inf
            output = output.masked_fill(is_empty.unsqueeze(-1), math.nan)
            # Backward then finds weights of NaN.
            row_max, log_sum = (x.masked_fill(is_empty, math.nan) for x in (row_max, log_sum))
        ctx.numbers, ctx.variant = numbers, variant
        ctx.save_for_backward(output, row_max, log_sum, *tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(row_max)
        return output, row_max + log_sum, row_max

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, lse_grad: Tensor | None, _: Any) -> Any:
        output, row_max, log_sum, block_map, seed, q, k, v, *captures = ctx.saved_tensors
        learned = [i for i, needed in enumerate(ctx.needs_input_grad[7:]) if needed]
        grad = torch.zeros_like(output) if grad is None else grad
        shared = q, k, v, captures, ctx.numbers, block_map, seed, ctx.variant
        grads = BACKWARD(*shared, output, row_max, log_sum, grad, lse_grad, learned)
        of_captures: list[Tensor | None] = [None] * len(captures)
        for position, gradient in zip(learned, grads[3:]):
            of_captures[position] = gradient.to(captures[position].dtype)
        return None, None, None, None, *grads[:3], *of_captures


def limitation(q: Tensor, v: Tensor) -> str | None:
    """Why no kernel takes these tensors, if none does."""
    if q.dtype not in DTYPES:
        return f"unsupported dtype {q.dtype}: attention takes float32, float16 and bfloat16"
    for width in (q.shape[-1], v.shape[-1]):
        if not 1 <= width <= MAX_WIDTH:
            return f"unsupported width {width}: attention takes widths from 1 to {MAX_WIDTH}"
    return None


def expanded(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    """Adds no op to the graph if there is nothing to repeat."""
    return tensor if tuple(tensor.shape) == tuple(shape) else tensor.expand(shape)


def draw_seed(device: torch.device) -> Tensor:
    return random.seed(device).reshape(())


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variant: Variant,
    captures: Sequence[Tensor] = (),
    numbers: Sequence[Any] = (),
    block_map: Tensor | None = None,
    origin: Sequence[Any] = (0, 0),
    seed: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """While tracing: the output, the log-sum-exp and the largest score of each row.

    `origin` is the first batch and head of a shard, which then drops what the whole would.
    The variant's scale and rate may be symbolic.
    """
    # Asking for a size makes it a constant, and comparing two makes them one symbol.
    for tensor in (q, k, v):
        int(tensor.shape[1]), int(tensor.shape[3])
    k, v = (expanded(x, (q.shape[0], k.shape[1], k.shape[2], x.shape[3])) for x in (k, v))
    scale, rate = variant.scale, variant.dropout
    if isinstance(scale, torch.SymFloat):
        usual = 1 / math.sqrt(int(q.shape[3]))
        q, scale = q * (scale / usual), usual
    if seed is not None or rate != 0:
        seed = draw_seed(q.device) if seed is None else seed
        # lowering/kernels/Dropout.h has this rule.
        golden = random.GOLDEN - (1 << 64)
        if any(not isinstance(first, int) or first for first in origin):
            seed = seed + torch.full_like(seed, origin[0] * (1 << 32) + origin[1]) * golden
        if isinstance(rate, torch.SymFloat):
            threshold = torch.full_like(seed, 2.0**32, dtype=torch.float64) * rate
            seed, rate = torch.stack([seed, threshold.long().clamp(max=2**32 - 1)]), 0.0
    fixed_rate = 0.0 if seed is None else float(rate)
    variant = dataclasses.replace(variant, scale=float(scale), dropout=fixed_rate)
    return _Attention.apply(
        list(numbers), position_of(variant), block_map, seed, q, k, v, *captures
    )
