"""Ops that rearrange elements without computing any."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from .._ir import Size, Value, product, size_of
from .._support.errors import Unsupported
from .._torch import core
from .boundary import Layout
from .context import Context, axis
from .reductions import reverse_scan
from .registry import lowers
from .scalar import Scalar

aten = torch.ops.aten
prims = torch.ops.prims


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.reshape)
@lowers(aten.squeeze, aten.unsqueeze, prims.squeeze, prims.split_dim, prims.collapse_view)
def _reshape(ctx: Context, source: Value, *_: Any) -> Value:
    counts = [sympy.sympify(product(shape)) for shape in (source.shape, ctx.result.shape)]
    if counts[0].free_symbols != counts[1].free_symbols:  # Only a guard shows them to be equal.
        source = ctx.conform(ctx.reshape(source, [size_of(counts[0])]), [size_of(counts[1])])
    return ctx.reshape(source, ctx.result.shape)


@lowers(aten.view.dtype)
def _reinterpret(ctx: Context, source: Value, dtype: torch.dtype) -> Value:
    if dtype.itemsize != source.dtype.itemsize or torch.bool in (dtype, source.dtype):
        raise Unsupported(f"it reads {source.dtype} as {dtype}")
    if not dtype.is_floating_point and not source.dtype.is_floating_point or dtype == source.dtype:
        return ctx.cast(source, dtype)
    return ctx.map(lambda x: x.bitcast(dtype), source, dtype=dtype)


@lowers(aten.permute, prims.transpose)
def _permute(ctx: Context, source: Value, dims: Sequence[int]) -> Value:
    return ctx.permute(source, [axis(source, dim) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def _transpose(ctx: Context, source: Value, first: int = 0, second: int = -1) -> Value:
    swap = {axis(source, first): axis(source, second), axis(source, second): axis(source, first)}
    return ctx.permute(source, [swap.get(dim, dim) for dim in range(source.rank)])


@lowers(aten.expand)
def _expand(ctx: Context, source: Value, *_: Any, **__: Any) -> Value:
    return ctx.broadcast(source, ctx.result.shape)


@lowers(prims.broadcast_in_dim)
def _broadcast_in_dim(ctx: Context, source: Value, shape: Any, dims: Sequence[int]) -> Value:
    sizes = dict(zip(dims, source.shape))
    source = ctx.reshape(source, [sizes.get(dim, 1) for dim in range(len(shape))])
    return ctx.broadcast(source, ctx.result.shape)


@lowers(aten.repeat)
def _repeat(ctx: Context, source: Value, repeats: Sequence[Size]) -> Value:
    shape = [1] * (len(repeats) - source.rank) + list(source.shape)
    pairs = list(zip(repeats, shape))
    narrow = [n for count, size in pairs for n in ([size] if count == 1 else [1, size])]
    wide = [n for count, size in pairs for n in ([size] if count == 1 else [count, size])]
    return ctx.reshape(ctx.broadcast(ctx.reshape(source, narrow), wide), ctx.result.shape)


def _bound(ctx: Context, position: Size | None, size: Size, default: Size) -> Size:
    """One end of a Python slice, as a position from 0 to `size`."""
    if position is None:
        return default
    if isinstance(position, int) and position >= 2**62:
        return size
    if ctx.hint(position) < 0:  # Dynamo has a guard on the sign.
        position = position + size
        return size_of(position if ctx.knows(position >= 0) else sympy.Max(position, 0))
    return size_of(position if ctx.knows(position <= size) else sympy.Min(position, size))


def _wrapped(ctx: Context, index: Size, size: Size) -> Size:
    return size_of(index + size) if ctx.hint(index) < 0 else index


@lowers(aten.slice.Tensor)
def _slice(
    ctx: Context, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Value:
    dim = axis(source, dim)
    first, length = _bound(ctx, start, source.shape[dim], 0), ctx.result.shape[dim]
    if isinstance(step, int):
        return ctx.slice(source, dim, first if length != 0 else 0, length, step)
    return ctx.gather(source, ctx.result.shape, {dim: lambda i: i * step + first})


@lowers(aten.select.int)
def _select(ctx: Context, source: Value, dim: int, index: Size) -> Value:
    dim = axis(source, dim)
    part = ctx.slice(source, dim, _wrapped(ctx, index, source.shape[dim]), 1)
    return ctx.reshape(part, source.shape[:dim] + source.shape[dim + 1 :])


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def _split(ctx: Context, source: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim = axis(source, dim)
    parts: list[Value] = []
    start: Size = 0
    for result in ctx.results:
        assert result is not None
        parts.append(ctx.slice(source, dim, start, result.shape[dim]))
        start = start + result.shape[dim]
    return parts


@lowers(aten.unbind.int)
def _unbind(ctx: Context, source: Value, dim: int = 0) -> list[Value]:
    return [_select(ctx, source, dim, index) for index in range(len(ctx.results))]


def _join(ctx: Context, parts: Sequence[Value], dim: int) -> Value:
    result = ctx.result
    parts = [ctx.cast(part, result.dtype) for part in parts if 0 not in part.shape]
    return ctx.concat(parts, dim) if parts else ctx.full(result.shape, 0, result.dtype)


@lowers(aten.cat.default)
def _cat(ctx: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    return _join(ctx, parts, dim % len(ctx.result.shape))


def _replace(ctx: Context, base: Value, part: Value, dim: int, start: Size, step: Size) -> Value:
    """`base` with `part` at evenly spaced positions along `dim`."""
    size, count = base.shape[dim], part.shape[dim]
    part = ctx.cast(part, base.dtype)
    if count == 0:
        return base
    if step == 1 or count == 1:
        after = ctx.slice(base, dim, start + count, size - start - count)
        return _join(ctx, [ctx.slice(base, dim, 0, start), part, after], dim)
    last = count - 1
    if not ctx.knows(count > 0):  # Every position reads some element, so there must be one.
        spare = ctx.full([*part.shape[:dim], 1, *part.shape[dim + 1 :]], 0, part.dtype)
        part, last = ctx.concat([part, spare], dim), count
    nearest = lambda i: ((i - start) / step).maximum(0).minimum(last)

    def body(old: Scalar, new: Scalar) -> Scalar:
        i = ctx.position(dim)
        return (i.eq(nearest(i) * step + start) & (nearest(i) < count)).select(new, old)

    return ctx.map(body, base, ctx.gather(part, base.shape, {dim: nearest}))


@lowers(aten.slice_scatter)
def _slice_scatter(
    ctx: Context,
    base: Value,
    part: Value,
    dim: int = 0,
    start: Any = None,
    end: Any = None,
    step: Any = 1,
) -> Value:
    dim = axis(base, dim)
    return _replace(ctx, base, part, dim, _bound(ctx, start, base.shape[dim], 0), step)


@lowers(aten.select_scatter)
def _select_scatter(ctx: Context, base: Value, part: Value, dim: int, index: Size) -> Value:
    dim = axis(base, dim)
    part = ctx.reshape(part, [*part.shape[:dim], 1, *part.shape[dim:]])
    return _replace(ctx, base, part, dim, _wrapped(ctx, index, base.shape[dim]), 1)


@lowers(aten.constant_pad_nd)
def _pad(ctx: Context, source: Value, pads: Sequence[Size], value: Any = 0) -> Value:
    for dim, before, after in zip(reversed(range(source.rank)), pads[::2], pads[1::2]):
        if before == 0 and after == 0:
            continue
        grown = lambda pad: size_of(
            pad if ctx.knows(pad >= 0) else 0 if ctx.knows(pad <= 0) else sympy.Max(pad, 0)
        )
        shape = source.shape
        left, right = (
            ctx.full([*shape[:dim], grown(pad), *shape[dim + 1 :]], value, source.dtype)
            for pad in (before, after)
        )
        parts = [part for part in (left, source, right) if part.shape[dim] != 0]
        whole = ctx.concat(parts or [source], dim)
        source = ctx.slice(whole, dim, grown(before) - before, ctx.result.shape[dim])
    return source


@lowers(aten.flip, prims.rev)
def _flip(ctx: Context, source: Value, dims: Sequence[int]) -> Value:
    flipped = [axis(source, dim) for dim in dims] if source.rank else []
    mirrors = {dim: lambda i, dim=dim: (source.shape[dim] - 1) - i for dim in flipped}
    return reverse_scan(ctx) or ctx.gather(source, source.shape, mirrors)


@lowers(aten.diagonal.default)
def _diagonal(
    ctx: Context, source: Value, offset: Size = 0, first: int = 0, second: int = 1
) -> Value:
    first, second = axis(source, first), axis(source, second)
    others = [dim for dim in range(source.rank) if dim not in (first, second)]

    def body() -> Scalar:
        index = {dim: ctx.position(loop) for loop, dim in enumerate(others)}
        i, shift = ctx.position(len(others)), ctx.scalar(offset)
        index[first], index[second] = i - shift.minimum(0), i + shift.maximum(0)
        return ctx.load(source, [index[dim] for dim in range(source.rank)])

    return ctx.map(body, dtype=source.dtype, shape=ctx.result.shape)


@lowers(aten.unfold)
def _unfold(ctx: Context, source: Value, dim: int, size: Size, step: Size) -> Value:
    if not source.rank:
        return ctx.broadcast(source, ctx.result.shape)
    window = lambda i: i * step + ctx.position(source.rank)
    return ctx.gather(source, ctx.result.shape, {axis(source, dim): window})


def _memory(ctx: Context, value: Value, layout: Layout) -> tuple[Value, list[int]]:
    """The elements in the order in which PyTorch would store them, and that order of dimensions."""
    order = layout.dense_order()
    if order is None:
        raise Unsupported("it addresses the memory of a tensor that has gaps or overlaps")
    return ctx.reshape(ctx.permute(value, order), [product(value.shape)]), order


def _addresses(ctx: Context, shape: Sequence[Size], strides: Sequence[Size], start: Size) -> Value:
    steps = lambda: (ctx.position(dim) * stride for dim, stride in enumerate(strides))
    return ctx.map(lambda: sum(steps(), ctx.scalar(size_of(start))), dtype=torch.int64, shape=shape)


@lowers(aten.as_strided, prims.as_strided)
def _as_strided(ctx: Context, *_: Any, **__: Any) -> Value:
    base = core.base_of(ctx.node)
    whole, view = Layout.of(core.fake_of(base)), Layout.of(core.fake_of(ctx.node))
    if whole.dtype != view.dtype:
        raise Unsupported("it addresses memory that was written as another dtype")
    memory, _order = _memory(ctx, ctx.value_of(base), whole)
    order = view.dense_order()
    if order is not None:
        span = ctx.slice(memory, 0, view.offset - whole.offset, product(view.shape))
        stored = ctx.reshape(span, [view.shape[dim] for dim in order])
        return ctx.permute(stored, [order.index(dim) for dim in range(len(order))])
    addresses = _addresses(ctx, view.shape, view.strides, view.offset - whole.offset)
    return ctx.map(lambda i: ctx.load(memory, [i]), addresses, dtype=view.dtype)


@lowers(aten.as_strided_scatter, prims.as_strided_scatter)
def _as_strided_scatter(
    ctx: Context, base: Value, part: Value, shape: Any, strides: Any, offset: Any = None
) -> Value:
    whole = Layout.of(core.fake_of(ctx.node.all_input_nodes[0]))
    memory, order = _memory(ctx, base, whole)
    addresses = _addresses(ctx, part.shape, strides, 0 if offset is None else offset - whole.offset)
    memory = ctx.scatter(memory, part, [addresses])
    stored = ctx.reshape(memory, [base.shape[dim] for dim in order])
    return ctx.permute(stored, [order.index(dim) for dim in range(len(order))])
