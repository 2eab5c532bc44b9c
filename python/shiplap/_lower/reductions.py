"""Ops that combine the elements along some dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir import Raw, TensorType, Value, product
from .context import Context, axis, identity
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten
prims = torch.ops.prims

Dims = Sequence[int] | int | None


def axes(source: Value, dims: Dims) -> list[int]:
    """None, like an empty list, stands for all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(source.rank)
    return sorted(axis(source, dim) for dim in dims) if source.rank else []


def widened(ctx: Context, source: Value) -> Value:
    return ctx.cast(source, compute_dtype(source.dtype))


def mean(ctx: Context, source: Value, dims: Sequence[int]) -> Value:
    count = product(source.shape[dim] for dim in dims)
    return ctx.map(lambda total: total / count, ctx.reduce("sum", source, dims))


def shaped(ctx: Context, *values: Value) -> Any:
    """Drops the reduced dimensions if the node does."""
    fake = ctx.node.meta["val"]
    if isinstance(fake, torch.Tensor):
        return ctx.reshape(values[0], ctx.result.shape)
    return [ctx.reshape(value, like.shape) for value, like in zip(values, ctx.results) if like]


def _plain(kind: str, ctx: Context, source: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    source = widened(ctx, ctx.cast(source, ctx.result.dtype))
    return shaped(ctx, ctx.reduce(kind, source, axes(source, dim)))


for _kind, _targets in {
    "sum": (aten.sum.default, aten.sum.dim_IntList, prims.sum),
    "prod": (aten.prod.default, aten.prod.dim_int, prims.prod),
    "max": (aten.amax, aten.max.default, prims.amax),
    "min": (aten.amin, aten.min.default, prims.amin),
}.items():
    lowers(*_targets)(functools.partial(_plain, _kind))


def _logical(kind: str, ctx: Context, source: Value, dim: Dims = None, *_: Any) -> Value:
    dims = [] if dim == [] else axes(source, dim)
    return shaped(ctx, ctx.reduce(kind, ctx.cast(source, torch.bool), dims))


lowers(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_logical, "max"))
lowers(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_logical, "min"))
lowers(aten._is_any_true)(functools.partial(_logical, "max"))
lowers(aten._is_all_true)(functools.partial(_logical, "min"))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(ctx: Context, source: Value, dim: Dims = None, *_: Any, **__: Any) -> Value:
    source = widened(ctx, ctx.cast(source, ctx.result.dtype))
    return shaped(ctx, mean(ctx, source, axes(source, dim)))


def moments(
    ctx: Context, source: Value, dims: Sequence[int], correction: Any = 0
) -> tuple[Value, Value]:
    """The variance and the mean. Two passes, since one loses digits when the mean is large."""
    source = widened(ctx, source)
    centre, count = mean(ctx, source, dims), product(source.shape[dim] for dim in dims)
    squares = ctx.reduce("sum", ctx.map(lambda x, c: (d := x - c) * d, source, centre), dims)
    divide = lambda x: x / ((x.like(count) - correction).maximum(0) if correction else count)
    return ctx.map(divide, squares), centre


@lowers(aten.var.correction, aten.var_mean.correction)
def _variance(
    ctx: Context, source: Value, dim: Dims = None, correction: Any = None, **_: Any
) -> Any:
    correction = 1 if correction is None else correction
    return shaped(ctx, *moments(ctx, source, axes(source, dim), correction))


def _extreme(kind: str, ctx: Context, source: Value, dim: int | None) -> tuple[Value, Value]:
    """The value and its first position. NaN beats every number."""
    if dim is None or not source.rank:
        source, dim = ctx.reshape(source, [product(source.shape)]), 0
    dim, source = axis(source, dim), widened(ctx, source)
    best = ctx.reduce(kind, source, [dim])

    def position(x: Scalar, wanted: Scalar) -> Scalar:
        return (x.eq(wanted) | x.ne(x)).select(ctx.position(dim), identity("min", torch.int64))

    return best, ctx.reduce("min", ctx.map(position, source, best, dtype=torch.int64), [dim])


def _arg(kind: str, ctx: Context, source: Value, dim: int | None = None, *_: Any) -> Value:
    return shaped(ctx, _extreme(kind, ctx, source, dim)[1])


def _with_position(kind: str, ctx: Context, source: Value, dim: int, *_: Any) -> Any:
    return shaped(ctx, *_extreme(kind, ctx, source, dim))


lowers(aten.argmax)(functools.partial(_arg, "max"))
lowers(aten.argmin)(functools.partial(_arg, "min"))
lowers(aten.max.dim)(functools.partial(_with_position, "max"))
lowers(aten.min.dim)(functools.partial(_with_position, "min"))


def scan(
    ctx: Context, kind: str, source: Value, dim: int, dtype: torch.dtype, reverse: bool = False
) -> Value:
    source = source if source.rank else ctx.reshape(source, [1])
    options: dict[str, Any] = {
        "kind": Raw(f"#lap<scan {kind}>"),
        "dim": axis(source, dim),
        "reverse": reverse,
    }
    return ctx.builder.op1("lap.scan", [source], TensorType(source.shape, dtype), options)


def _running_total(
    kind: str, ctx: Context, source: Value, dim: int, reverse: bool = False, **_: Any
) -> Value:
    dtype = ctx.result.dtype
    # The op itself widens the signed integers, and a mask.
    if dtype != torch.int64 or source.dtype.is_floating_point or source.dtype == torch.uint8:
        source = ctx.cast(source, dtype)
    dtype = torch.int64 if dtype == torch.bool else dtype
    return shaped(ctx, scan(ctx, kind, source, dim, dtype, reverse))


_SCANS = {
    aten.cumsum.default: "sum",
    aten.cumprod.default: "product",
    aten.logcumsumexp.default: "logsumexp",
}
for _target, _kind in _SCANS.items():
    lowers(_target)(functools.partial(_running_total, _kind))


def reverse_scan(ctx: Context) -> Value | None:
    """Lowers the flip that ends `x.flip(d).cumsum(d).flip(d)`, as in a scan's gradient.
    None for any other flip."""
    last: Any = ctx.node
    middle, rank = last.args[0], len(ctx.result.shape)
    if middle.target not in _SCANS or middle.args[0].target != last.target or not rank:
        return None
    first, dim = middle.args[0], middle.args[1] % rank
    if any([d % rank for d in flip.args[1]] != [dim] for flip in (first, last)):
        return None
    if first.meta["val"].dtype != ctx.result.dtype:
        return None
    return _running_total(_SCANS[middle.target], ctx, ctx.value_of(first.args[0]), dim, True)


def _running_extreme(kind: str, ctx: Context, source: Value, dim: int) -> Any:
    """The value and its last position. NaN beats every number."""
    source = source if source.rank else ctx.reshape(source, [1])
    source = ctx.cast(source, torch.int16) if source.dtype in (torch.bool, torch.uint8) else source
    best = scan(ctx, kind, source, dim, source.dtype)

    def position(x: Scalar, wanted: Scalar) -> Scalar:
        return (x.eq(wanted) | x.ne(x)).select(ctx.position(axis(source, dim)), 0)

    positions = ctx.map(position, source, best, dtype=torch.int64)
    return shaped(ctx, best, scan(ctx, "max", positions, dim, torch.int64))


lowers(aten.cummax.default)(functools.partial(_running_extreme, "max"))
lowers(aten.cummin.default)(functools.partial(_running_extreme, "min"))


@lowers(aten.logsumexp.default)
def _logsumexp(ctx: Context, source: Value, dim: Dims, *_: Any) -> Value:
    source = ctx.cast(source, compute_dtype(ctx.result.dtype))
    dims = axes(source, dim)
    peak = ctx.map(lambda m: abs(m).eq(math.inf).select(0, m), ctx.reduce("max", source, dims))
    total = ctx.reduce("sum", ctx.map(lambda x, m: (x - m).math("exp"), source, peak), dims)
    return shaped(ctx, ctx.map(lambda t, m: t.math("log") + m, total, peak))
