"""Sorting, top-k and histograms.

A sort counts the elements that precede each one, and scatters it there. Short rows compare every
pair. Long ones merge sorted runs, each of which a binary search counts in.
"""

from __future__ import annotations

from typing import Any

import torch

from .._ir import Size, Value, product
from .._support.errors import Unsupported
from .context import Context
from .reductions import shaped, to_last, widened
from .registry import lowers
from .scalar import Scalar

aten = torch.ops.aten

_ALL_PAIRS = 512
# Each round merges this many runs. The last merges all that are left, so it is right at any length.
_RUNS, _LAST_RUNS = 16, 64
_LEAST_TYPICAL = 4096


def _precedes(other: Scalar, own: Scalar, is_earlier: Scalar, descending: bool) -> Scalar:
    """NaN is the largest number, and equal ones keep their order."""
    low, high = (own, other) if descending else (other, own)
    low_nan, high_nan = low.ne(low), high.ne(high)
    tied = low.eq(high) | (low_nan & high_nan)
    return (low < high) | (high_nan & ~low_nan) | (tied & is_earlier)


def _ranks_by_pairs(ctx: Context, keys: Value, descending: bool) -> Value:
    *lead, length = keys.shape
    last = len(lead)

    def precedes(own: Scalar, other: Scalar) -> Scalar:
        return _precedes(other, own, ctx.position(last + 1) < ctx.position(last), descending)

    own, other = ctx.reshape(keys, [*lead, length, 1]), ctx.reshape(keys, [*lead, 1, length])
    return ctx.reduce("sum", ctx.map(precedes, own, other, dtype=torch.int32), [last + 1], False)


def _ranks_in_runs(ctx: Context, keys: Value, descending: bool, run: int, is_last: bool) -> Value:
    """Where each element goes when sorted runs of that length, a power of two, are merged."""
    *lead, length = keys.shape
    last = len(lead)

    def count(own: Scalar) -> Scalar:
        at, which = ctx.position(last), ctx.position(last + 1)
        first = at.like(0) if is_last else at & -(run * _RUNS)
        start, found = first + which * run, at.like(0)
        row = [ctx.builder.index(dim) for dim in range(last)]
        for step in (*(1 << bit for bit in reversed(range(run.bit_length() - 1))), 1):
            probe = start + found + (step - 1)
            other = ctx.load(keys, [*row, probe.minimum(length - 1)])
            is_before = (probe < length) & _precedes(other, own, probe < at, descending)
            found = is_before.select(found + step, found)
        return which.eq(0).select(found + first, found)

    shape = [*keys.shape, ctx.ceil_div(length, run) if is_last else _RUNS]
    counts = ctx.map(count, ctx.reshape(keys, [*keys.shape, 1]), dtype=torch.int64, shape=shape)
    return ctx.reduce("sum", counts, [last + 1], keep=False)


def _sorted(ctx: Context, source: Value, dim: int, descending: bool, count: Size | None) -> Any:
    rows, back = to_last(ctx, widened(ctx, source), dim)
    length, last = rows.shape[-1], rows.rank - 1
    parts = [rows, ctx.map(lambda: ctx.position(last), dtype=torch.int64, shape=rows.shape)]

    def moved(ranks: Value) -> list[Value]:
        places: list[Value | int] = [*range(last), ranks]
        return [ctx.scatter(ctx.full(rows.shape, 0, part.dtype), part, places) for part in parts]

    if isinstance(length, int) and length <= _ALL_PAIRS:
        parts = moved(_ranks_by_pairs(ctx, rows, descending))
    else:
        typical = length if isinstance(length, int) else max(ctx.hint(length), _LEAST_TYPICAL)
        run = 1
        while run * _LAST_RUNS < typical:
            parts = moved(_ranks_in_runs(ctx, parts[0], descending, run, is_last=False))
            run *= _RUNS
        parts = moved(_ranks_in_runs(ctx, parts[0], descending, run, is_last=True))
    kept = length if count is None else count
    return shaped(ctx, *(ctx.permute(ctx.slice(part, last, 0, kept), back) for part in parts))


@lowers(aten.sort.default, aten.sort.stable)
def _sort(ctx: Context, source: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return _sorted(ctx, source, dim, descending, None)


@lowers(aten.topk.default)
def _topk(
    ctx: Context, source: Value, k: Size, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    return _sorted(ctx, source, dim, largest, k if source.rank else None)


@lowers(aten.histc.default)
def _histogram(ctx: Context, source: Value, bins: Size = 100, min: Any = 0, max: Any = 0) -> Value:
    if min == max:
        raise Unsupported("it is given no range, so the data would have to give one")
    values = widened(ctx, ctx.reshape(source, [product(source.shape)]))

    def bin_of(x: Scalar) -> Scalar:
        """One after the last takes what lies outside."""
        x = x if x.is_float else x.to(torch.int64)
        scaled, span = (x - min) * bins, x.like(max) - min
        place = (scaled / span if x.is_float else scaled // span).minimum(bins - 1)
        return ((x >= min) & (x <= max)).select(place, bins)

    places = ctx.map(bin_of, values, dtype=torch.int64)
    zeros, ones = ctx.full([bins + 1], 0, torch.int64), ctx.full(values.shape, 1, torch.int64)
    return ctx.slice(ctx.scatter(zeros, ones, [places], accumulate=True), 0, 0, bins)
