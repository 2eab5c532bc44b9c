"""From the attention op of ATen graphs to `lap.attention` and `lap.attention_backward`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir import (
    INDEX,
    Location,
    Raw,
    Region,
    Size,
    TensorType,
    Value,
    i32_array,
    i64_array,
    quote,
    size_of,
)
from ..._lower import Context, Scalar, lowers
from ..._lower.collectives import declare_group
from ..._torch.fused_attention import METHODS, FusedAttention
from . import op
from .regions import TracedRegion


def _region(
    ctx: Context, code: op.Region | None, scores: bool, captures: Sequence[Value], numbers: Any
) -> Region:
    if code is None:
        return Region()
    builder, location = ctx.builder, ctx.builder.location
    types: list[Any] = [*[torch.float32] * scores, *[INDEX] * 4, *(c.type for c in captures)]
    with builder.region(types) as region:
        score, rest = region.arguments[0] if scores else None, region.arguments[scores:]
        result = code(op.Scope(builder, score, rest[:4], rest[4:], numbers))
        builder.location = location
        builder.op("lap.yield", [ctx.scalar(result, torch.float32 if scores else torch.bool).value])
    return region


@dataclasses.dataclass(frozen=True)
class _StockCall:
    """Among a module's calls. It runs only if the card shows it to be the fastest."""

    attention: FusedAttention
    method: int
    slots = ()
    can_be_captured = True

    def bind(self, evaluate: Any) -> Callable[..., None]:
        return lambda inputs, outputs, slots=None: self.attention.run(self.method, inputs, outputs)


def _offer(calls: list[Any], attention: FusedAttention) -> int:
    """The number of its first method's call."""
    if _StockCall(attention, 0) not in calls:
        calls += [_StockCall(attention, method) for method in range(len(METHODS))]
    return calls.index(_StockCall(attention, 0))


def _mark_tokens(ctx: Context, tokens: op.Tokens, queries: Size, keys: Size) -> Raw:
    declare_group(ctx.lowered.function, tokens.group, tokens.ranks, tokens.rank)
    text = ctx.builder.symbols.text
    fields = [quote(tokens.group), f"queries = <{text(size_of(queries))}>"]
    fields += [f"keys = <{text(size_of(keys))}>"] * tokens.shares_keys
    return Raw(f"#lap.tokens<{', '.join(fields + ['block = 1'] * tokens.is_head_tail)}>")


def located(variant: op.Variant, location: Location) -> Location:
    """A call outside a compiled model has no line of the user's but those of its functions."""
    for code in (variant.score, variant.mask):
        if isinstance(code, TracedRegion) and not location.file:
            location = Location(location.name, *code.source_line)
    return location


def _emit(
    ctx: Context, shared: Sequence[Any], saved: Sequence[Value | None] = (), **attributes: Any
) -> list[Value]:
    """`shared` is the arguments of the forward op, and `saved` the backward op's other tensors."""
    q, k, v, captures, numbers, block_map, seed, position = shared
    variant = op.VARIANTS[position]
    if variant.tokens:
        *numbers, queries, keys = numbers
        attributes["lap.tokens"] = _mark_tokens(ctx, variant.tokens, queries, keys)
    ctx.builder.location = located(variant, ctx.builder.location)
    # Guards have fixed the heads and the widths, though they may be spelt with symbols.
    q, k, v = (
        ctx.conform(x, [ctx.hint(n) if dim % 2 else n for dim, n in enumerate(x.shape)])
        for x in (q, k, v)
    )
    k = ctx.conform(k, [q.shape[0], *k.shape[1:]])
    v = ctx.conform(v, [*k.shape[:3], v.shape[3]])
    rows = TensorType(q.shape[:3], torch.float32)
    results = [TensorType([*rows.shape, v.shape[3]], q.dtype), rows, rows]
    regions = [
        _region(ctx, variant.score, True, captures, numbers),
        _region(ctx, variant.mask, False, captures, numbers),
        Region(),
    ]
    if saved:
        types = [*results, results[0], rows]
        saved = [value and ctx.conform(value, t.shape) for value, t in zip(saved, types)]
        results = [x.tensor_type for x in (q, k, v)]
        results += [TensorType(captures[i].shape, torch.float32) for i in attributes["learned"]]
        attributes["learned"] = i64_array(attributes["learned"])
        regions.append(Region())
    groups: list[Any] = [*([x] for x in (q, k, v, *saved)), captures, [block_map], [seed]]
    groups = [[value for value in group if value is not None] for group in groups]
    attributes.update(
        operandSegmentSizes=i32_array(map(len, groups)),
        scale=variant.scale,
        dropout=variant.dropout or None,
        block_size=block_map and variant.block_size and i64_array(variant.block_size),
        allow_tf32=ctx.allow_tf32 and q.dtype == torch.float32,
    )
    if variant.masks is not None:
        attributes["lap.find_masks"] = i64_array(variant.masks)
    if variant.stock_is_causal is not None and ctx.device.type == "cuda":
        stock = FusedAttention(variant.scale, variant.stock_is_causal, bool(captures), bool(saved))
        attributes["lap.call"] = _offer(ctx.lowered.calls, stock)
    operands = [value for group in groups for value in group]
    name = "lap.attention_backward" if saved else "lap.attention"
    return ctx.builder.op(name, operands, results, attributes, regions)


@lowers(op.FORWARD)
def _forward(ctx: Context, *shared: Any) -> list[Value]:
    return _emit(ctx, shared)


@lowers(op.BACKWARD)
def _backward(ctx: Context, *args: Any) -> list[Value]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _emit(ctx, args[:8], args[8:13], learned=args[13], deterministic=deterministic)


@lowers(op.MAP_BLOCKS)
def _map_blocks(ctx: Context, mask: Value, queries: Size, keys: Size, block: int) -> Value:
    """Rows are folded before columns, so that the long pass reads consecutive bytes."""

    def fold(source: Value, dim: int, kind: str) -> Value:
        length = source.shape[dim]
        if length in (0, 1):
            return ctx.reduce(kind, source, [dim]) if length == 0 else source
        shape = [*source.shape[:dim], ctx.result.shape[dim], block, *source.shape[dim + 1 :]]

        def element() -> Scalar:
            place = [ctx.position(d) for d in range(5)]
            position = place[dim] * block + place[dim + 1]
            place[dim : dim + 2] = [position.minimum(size_of(length - 1))]
            return ctx.load(source, place)

        spread = ctx.map(element, dtype=torch.int8, shape=shape)
        return ctx.reduce(kind, spread, [dim + 1], keep=False)

    some, every = (fold(fold(mask, 2, kind), 3, kind) for kind in ("max", "min"))
    marks = ctx.map(lambda a, b: a.to(torch.int8) + b, some, every, dtype=torch.int8)
    return ctx.broadcast(marks, ctx.result.shape)
