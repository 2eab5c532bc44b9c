"""Sorting, top-k and histograms."""

from __future__ import annotations

from typing import Any

import torch

from .._ir import Size, TensorType, Value, product
from .._support.errors import Unsupported
from .context import Context, axis
from .reductions import shaped, widened
from .registry import lowers
from .scalar import Scalar

aten = torch.ops.aten


def sort(
    ctx: Context, source: Value, dim: int, descending: bool, count: Size | None
) -> list[Value]:
    """The first `count` values, or all, and their positions."""
    source = source if source.rank else ctx.reshape(source, [1])
    dim, shape = axis(source, dim), list(source.shape)
    shape[dim] = shape[dim] if count is None else count
    options = {"dim": dim, "descending": descending, "is_unsigned": source.dtype == torch.uint8}
    results = [TensorType(shape, source.dtype), TensorType(shape, torch.int64)]
    return ctx.builder.op("lap.sort", [source], results, options)


@lowers(aten.sort.default, aten.sort.stable)
def _sort(ctx: Context, source: Value, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return shaped(ctx, *sort(ctx, source, dim, descending, None))


@lowers(aten.topk.default)
def _topk(
    ctx: Context, source: Value, k: Size, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    return shaped(ctx, *sort(ctx, source, dim, largest, k if source.rank else None))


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
