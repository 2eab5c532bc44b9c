"""Softmax, layer norm and group norm, with their gradients. Each row is one fused kernel's work.

They have rules rather than decompositions since tracing a decomposition costs far more time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir import Size, Value, size_of
from .._torch import core
from .context import Context
from .reductions import axes, mean, moments, shaped, widened
from .registry import lowers
from .scalar import Scalar

aten = torch.ops.aten


def _shifted(ctx: Context, source: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    source = widened(ctx, source)
    peak = ctx.reduce("max", source, dims)
    return ctx.map(Scalar.__sub__, source, peak), peak


def _softmax_and_peak(ctx: Context, source: Value, dim: int) -> tuple[Value, Value]:
    dims = axes(source, dim)
    shifted, peak = _shifted(ctx, source, dims)
    powers = ctx.map(lambda x: x.math("exp"), shifted)
    scale = ctx.map(lambda total: 1 / total, ctx.reduce("sum", powers, dims))
    return ctx.map(Scalar.__mul__, powers, scale), peak


@lowers(aten._softmax.default)
def _softmax(ctx: Context, source: Value, dim: int, half_to_float: bool) -> Value:
    return _softmax_and_peak(ctx, source, dim)[0]


@lowers(aten._safe_softmax)
def _safe_softmax(ctx: Context, source: Value, dim: int, dtype: Any = None) -> Value:
    weights, peak = _softmax_and_peak(ctx, ctx.cast(source, ctx.result.dtype), dim)
    return ctx.map(lambda weight, m: m.eq(-math.inf).select(0, weight), weights, peak)


@lowers(aten._log_softmax.default)
def _log_softmax(ctx: Context, source: Value, dim: int, half_to_float: bool) -> Value:
    dims = axes(source, dim)
    shifted, _ = _shifted(ctx, source, dims)
    total = ctx.reduce("sum", ctx.map(lambda x: x.math("exp"), shifted), dims)
    return ctx.map(Scalar.__sub__, shifted, ctx.map(lambda t: t.math("log"), total))


@lowers(aten._softmax_backward_data.default)
def _softmax_backward(ctx: Context, grad: Value, output: Value, dim: int, dtype: Any) -> Value:
    grad, output = widened(ctx, grad), widened(ctx, output)
    total = ctx.reduce("sum", ctx.map(Scalar.__mul__, grad, output), axes(grad, dim))
    return ctx.map(lambda g, y, t: (g - t) * y, grad, output, total)


@lowers(aten._log_softmax_backward_data.default)
def _log_softmax_backward(ctx: Context, grad: Value, output: Value, dim: int, dtype: Any) -> Value:
    grad, output = widened(ctx, grad), widened(ctx, output)
    total = ctx.reduce("sum", grad, axes(grad, dim))
    return ctx.map(lambda g, y, t: g - y.math("exp") * t, grad, output, total)


def _normalized(ctx: Context, source: Value, centre: Value, scale: Value) -> Value:
    return ctx.map(lambda x, c, s: (x - c) * s, widened(ctx, source), centre, scale)


def _norm(
    ctx: Context,
    source: Value,
    inner: Sequence[int],
    weight: Value | None,
    bias: Value | None,
    eps: Any,
) -> list[Value]:
    variance, centre = moments(ctx, source, inner)
    scale = ctx.map(lambda v: (v + eps).math("rsqrt"), variance)
    result = _normalized(ctx, source, centre, scale)
    if weight:
        result = ctx.map(Scalar.__mul__, result, weight)
    if bias:
        result = ctx.map(Scalar.__add__, result, bias)
    return [result, centre, scale]


def _norm_backward(
    ctx: Context,
    grad: Value,
    source: Value,
    centre: Value,
    scale: Value,
    weight: Value | None,
    inner: Sequence[int],
    shared: Sequence[int],
    wanted: Sequence[Any],
) -> list[Value | None]:
    """shared: the dimensions along which the weight and the bias do not change."""
    grad, scale = widened(ctx, grad), widened(ctx, scale)
    # A mean that was saved in half precision has lost the digits that centring needs.
    if centre.dtype != grad.dtype:
        centre = mean(ctx, widened(ctx, source), inner)
    unit = _normalized(ctx, source, centre, scale)
    results: list[Value | None] = [None, None, None]
    if wanted[0]:
        weighted = ctx.map(Scalar.__mul__, grad, weight) if weight else grad
        # This comes first since it reads both tensors, so that all other sums can join its kernel.
        slope = mean(ctx, ctx.map(Scalar.__mul__, weighted, unit), inner)
        level = mean(ctx, weighted, inner)
        body = lambda g, u, a, b, s: (g - a - u * b) * s
        results[0] = ctx.map(body, weighted, unit, level, slope, scale)
    if wanted[1]:
        results[1] = ctx.reduce("sum", ctx.map(Scalar.__mul__, grad, unit), shared, keep=False)
    if wanted[2]:
        results[2] = ctx.reduce("sum", grad, shared, keep=False)
    return results


@lowers(aten.native_layer_norm.default)
def _layer_norm(ctx: Context, source: Value, shape: Any, *rest: Any) -> list[Value]:
    return _norm(ctx, source, range(source.rank - len(shape), source.rank), *rest)


@lowers(aten.native_layer_norm_backward.default)
def _layer_norm_backward(
    ctx: Context,
    grad: Value,
    source: Value,
    shape: Any,
    centre: Value,
    scale: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value | None]:
    split = source.rank - len(shape)
    dims = range(split, source.rank), range(split)
    needed = wanted[0], wanted[1] and weight, wanted[2] and bias
    return _norm_backward(ctx, grad, source, centre, scale, weight, *dims, needed)


def _in_groups(ctx: Context, source: Value, groups: Size, *per_channel: Value | None) -> list[Any]:
    """The source as (batch, group, channel in the group, pixels...), and the others to match."""
    batch, channels, *pixels = source.shape
    cut = [groups, size_of(core.floor_div(channels, groups))]
    others = (x and ctx.reshape(x, [*cut, *[1] * len(pixels)]) for x in per_channel)
    return [ctx.reshape(source, [batch, *cut, *pixels]), *others]


@lowers(aten.native_group_norm.default)
def _group_norm(
    ctx: Context, source: Value, weight: Value | None, bias: Value | None, *sizes: Any
) -> list[Value]:
    *_, groups, eps = sizes
    grouped, weight, bias = _in_groups(ctx, source, groups, weight, bias)
    return shaped(ctx, *_norm(ctx, grouped, range(2, grouped.rank), weight, bias, eps))


@lowers(aten.native_group_norm_backward.default)
def _group_norm_backward(
    ctx: Context,
    grad: Value,
    source: Value,
    centre: Value,
    scale: Value,
    weight: Value | None,
    *sizes: Any,
) -> list[Value | None]:
    *_, groups, wanted = sizes
    grouped, weight = _in_groups(ctx, source, groups, weight)
    inner = range(2, grouped.rank)
    grad = ctx.reshape(ctx.conform(grad, source.shape), grouped.shape)
    centre, scale = (ctx.reshape(x, [*x.shape, *[1] * len(inner)]) for x in (centre, scale))
    shared = [0, *inner[1:]]
    gradients = _norm_backward(ctx, grad, grouped, centre, scale, weight, inner, shared, wanted)
    pairs = zip(gradients, ctx.results)
    return [ctx.reshape(x, like.shape) if x and like else None for x, like in pairs]
