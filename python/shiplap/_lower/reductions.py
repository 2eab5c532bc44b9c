"""Ops that combine the elements along some dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir import Value, product
from .context import Context, axis, identity
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten
prims = torch.ops.prims

Dims = Sequence[int] | int | None

_SCAN_BLOCK = 32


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


def to_last(ctx: Context, source: Value, dim: int) -> tuple[Value, list[int]]:
    """The source with `dim` last, and the order that puts it back."""
    source = source if source.rank else ctx.reshape(source, [1])
    order = sorted(range(source.rank), key=axis(source, dim).__eq__)
    return ctx.permute(source, order), [order.index(dim) for dim in range(source.rank)]


def _scan_last(ctx: Context, kind: str, source: Value, inclusive: bool, typical: int) -> Value:
    """Short rows take every pair of positions. Long ones are cut into blocks, whose totals are
    scanned in turn, so the work is linear near the typical length and right at any."""
    *lead, length = source.shape
    last, neutral = len(lead), identity(kind, source.dtype)
    if typical <= 4 * _SCAN_BLOCK:

        def term(x: Scalar) -> Scalar:
            i, j = ctx.position(last), ctx.position(last + 1)
            return (j <= i if inclusive else j < i).select(x, neutral)

        terms = ctx.map(term, ctx.reshape(source, [*lead, 1, length]), shape=[*lead, *[length] * 2])
        return ctx.reduce(kind, terms, [last + 1], keep=False)
    count = ctx.ceil_div(length, _SCAN_BLOCK)
    padding = ctx.full([*lead, count * _SCAN_BLOCK - length], neutral, source.dtype)
    padded = source if padding.shape[-1] == 0 else ctx.concat([source, padding], last)
    blocks = ctx.reshape(padded, [*lead, count, _SCAN_BLOCK])
    totals = ctx.reduce(kind, blocks, [last + 1], keep=False)
    before = _scan_last(ctx, kind, totals, False, typical // _SCAN_BLOCK)
    within = _scan_last(ctx, kind, blocks, inclusive, _SCAN_BLOCK)
    combine = Scalar.__add__ if kind == "sum" else Scalar.__mul__
    whole = ctx.map(combine, within, ctx.reshape(before, [*lead, count, 1]))
    return ctx.slice(ctx.reshape(whole, padded.shape), last, 0, length)


def _scan(kind: str, ctx: Context, source: Value, dim: int, **_: Any) -> Value:
    rows, back = to_last(ctx, widened(ctx, ctx.cast(source, ctx.result.dtype)), dim)
    length = rows.shape[-1]
    typical = length if isinstance(length, int) else max(ctx.hint(length), _SCAN_BLOCK**2)
    return shaped(ctx, ctx.permute(_scan_last(ctx, kind, rows, True, typical), back))


lowers(aten.cumsum.default)(functools.partial(_scan, "sum"))
lowers(aten.cumprod.default)(functools.partial(_scan, "prod"))


@lowers(aten.logsumexp.default)
def _logsumexp(ctx: Context, source: Value, dim: Dims, *_: Any) -> Value:
    source = ctx.cast(source, compute_dtype(ctx.result.dtype))
    dims = axes(source, dim)
    peak = ctx.map(lambda m: abs(m).eq(math.inf).select(0, m), ctx.reduce("max", source, dims))
    total = ctx.reduce("sum", ctx.map(lambda x, m: (x - m).math("exp"), source, peak), dims)
    return shaped(ctx, ctx.map(lambda t, m: t.math("log") + m, total, peak))
