"""Bilinear resizing and adaptive average pooling, one dimension at a time.

Along a dimension, each element of a result or of a gradient is a weighted sum of a few neighbours.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import sympy
import torch

from .._ir import Size, Value, size_of
from .._torch import core
from . import bilinear
from .context import Context
from .pooling import Image
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten

_MOST_UNROLLED = 8


class _Taps(NamedTuple):
    """Which elements along a dimension each of `length` new ones reads."""

    length: Size
    most: Size  # that one reads, from its first on
    first: Callable[[Scalar], Scalar]
    weight: Callable[[Scalar, Scalar], Scalar]  # for the new position and the one that it reads


class _Resizing(Protocol):
    def forward(self) -> _Taps: ...
    def backward(self) -> _Taps: ...


def _apply(ctx: Context, source: Value, dim: int, taps: _Taps) -> Value:
    """An element that has no weight is left out, even if it is not finite."""
    wide, last = compute_dtype(source.dtype), size_of(source.shape[dim] - 1)
    shape = [*source.shape[:dim], taps.length, *source.shape[dim + 1 :]]
    if 0 in source.shape:
        return ctx.full(shape, 0, wide)
    firsts = ctx.map(lambda: taps.first(ctx.position(0)), dtype=torch.int32, shape=[taps.length])

    def weigh() -> Scalar:
        read = ctx.load(firsts, [ctx.position(1)]).to(torch.int64) + ctx.position(0)
        return (read <= last).select(taps.weight(ctx.position(1), read).to(wide), 0)

    weights = ctx.map(weigh, dtype=wide, shape=[taps.most, taps.length])

    def term(tap: Scalar, place: list[Scalar]) -> Scalar:
        weight = ctx.load(weights, [tap, place[dim]])
        read = (ctx.load(firsts, [place[dim]]).to(torch.int64) + tap).minimum(last)
        element = ctx.load(source, [*place[:dim], read, *place[dim + 1 :]])
        return weight.eq(0).select(0, element.to(wide) * weight)

    place = lambda: [ctx.position(each) for each in range(source.rank)]
    if isinstance(taps.most, int) and taps.most <= _MOST_UNROLLED:
        terms = (term(ctx.scalar(tap, torch.int64), place()) for tap in range(taps.most))
        return ctx.map(lambda: functools.reduce(operator.add, terms), dtype=wide, shape=shape)
    body = lambda: term(ctx.position(source.rank), place())
    return ctx.reduce(
        "sum", ctx.map(body, dtype=wide, shape=[*shape, taps.most]), [len(shape)], False
    )


class _Linear:
    """With PyTorch's arithmetic, so that a position near a whole number rounds as it does there."""

    def __init__(self, ctx: Context, old: Size, new: Size, aligns: bool, factor: Any) -> None:
        self.ctx, self.old, self.new, self.aligns = ctx, old, new, aligns
        self.factor = factor
        self.wide = compute_dtype(ctx.result.dtype)

    def _step(self) -> Scalar:
        """From one new element to the next, in old ones."""
        old, new = (self.ctx.scalar(n, torch.int64).to(self.wide) for n in (self.old, self.new))
        if self.aligns:
            return (new > 1).select((old - 1) / (new - 1), 0)
        step = old.like(1 / self.factor) if self.factor else old / new
        return old.eq(new).select(1, step)

    def _locate(self, new: Scalar) -> tuple[Scalar, Scalar]:
        """The old element at or before a new one, and the weight of the next."""
        at = new.to(self.wide)
        at = self._step() * at if self.aligns else (self._step() * (at + 0.5) - 0.5).maximum(0)
        before = at.to(torch.int64).minimum(size_of(self.old - 1))
        share = (at - before.to(self.wide)).minimum(1)
        return before, before.eq(size_of(self.old - 1)).select(0, share)

    def _weight(self, new: Scalar, old: Scalar) -> Scalar:
        before, share = self._locate(new)
        return old.eq(before).select(1 - share, old.eq(before + 1).select(share, 0))

    def forward(self) -> _Taps:
        return _Taps(self.new, 2, lambda new: self._locate(new)[0], self._weight)

    def backward(self) -> _Taps:
        def first(old: Scalar) -> Scalar:
            """It lies at the old element before, or a little earlier."""
            at, half = (old - 1).to(self.wide), 0 if self.aligns else 0.5
            start = ((at + half) / self._step().maximum(1e-30) - half).maximum(0)
            return start.minimum(self.ctx.scalar(self.new, torch.int64).to(self.wide))

        most: Size
        if self.factor and not self.aligns:
            most = max(int(2 * self.factor), 2) + 2
        else:
            most = size_of(
                core.floor_div(2 * self.new, sympy.Max(self.old - int(self.aligns), 1)) + 2
            )
        return _Taps(self.old, most, first, lambda old, new: self._weight(new, old))


class _Adaptive:
    """Window i has the elements from `i * old / new` rounded down, to the next such rounded up."""

    def __init__(self, ctx: Context, old: Size, new: Size) -> None:
        self.ctx, self.old, self.new = ctx, old, new

    def _weight(self, new: Scalar, old: Scalar) -> Scalar:
        begin, end = new * self.old // self.new, ((new + 1) * self.old - 1) // self.new + 1
        share = 1 / (end - begin).to(compute_dtype(self.ctx.result.dtype))
        return ((old >= begin) & (old < end)).select(share, 0)

    @staticmethod
    def _taps(count: Size, others: Size, weight: Any) -> _Taps:
        most = size_of(core.floor_div(others + 2 * count - 2, sympy.Max(count, 1)))
        return _Taps(count, most, lambda own: own * others // count, weight)

    def forward(self) -> _Taps:
        return self._taps(self.new, self.old, self._weight)

    def backward(self) -> _Taps:
        return self._taps(self.old, self.new, lambda old, new: self._weight(new, old))


def _resize(ctx: Context, source: Value, both: Sequence[_Taps], shrinks: bool) -> Value:
    """Reads along the last dimension are the slow ones, so it is resized while rows are few."""
    image = Image(ctx, source, ctx.node.meta["val"])
    steps = [(image.order.index(source.rank - 2 + axis), taps) for axis, taps in enumerate(both)]
    result = image.enter(source)
    for dim, taps in steps if shrinks else steps[::-1]:
        result = _apply(ctx, result, dim, taps)
    return image.leave(result)


def _forward(ctx: Context, source: Value, make: Callable[[int, Size, Size], _Resizing]) -> Value:
    olds, news = source.shape[-2:], ctx.result.shape[-2:]
    both = [make(axis, olds[axis], news[axis]).forward() for axis in range(2)]
    return _resize(ctx, source, both, ctx.hint(news[0]) < ctx.hint(olds[0]))


def _backward(ctx: Context, grad: Value, make: Callable[[int, Size, Size], _Resizing]) -> Value:
    olds, news = ctx.result.shape[-2:], grad.shape[-2:]
    both = [make(axis, olds[axis], news[axis]).backward() for axis in range(2)]
    return _resize(ctx, grad, both, ctx.hint(olds[0]) < ctx.hint(news[0]))


@lowers(bilinear.FORWARD)
def _bilinear(ctx: Context, source: Value, size: Any, aligns: bool, *factors: Any) -> Value:
    return _forward(ctx, source, lambda at, old, new: _Linear(ctx, old, new, aligns, factors[at]))


@lowers(bilinear.BACKWARD)
def _bilinear_backward(ctx: Context, grad: Value, size: Any, aligns: bool, *factors: Any) -> Value:
    return _backward(ctx, grad, lambda at, old, new: _Linear(ctx, old, new, aligns, factors[at]))


@lowers(aten._adaptive_avg_pool2d.default)
def _adaptive(ctx: Context, source: Value, size: Any) -> Value:
    return _forward(ctx, source, lambda _, old, new: _Adaptive(ctx, old, new))


@lowers(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_backward(ctx: Context, grad: Value, source: Value) -> Value:
    return _backward(ctx, grad, lambda _, old, new: _Adaptive(ctx, old, new))
