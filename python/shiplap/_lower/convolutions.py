"""The two kinds of convolution that need no kernel of their own.

One whose stride is its kernel, such as a ViT's patch embedding, is a matmul. A short depthwise one
along a sequence, such as Mamba's, is a sum of shifted products.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .._ir import Size, Value
from .._support.errors import Unsupported
from .._torch import core
from .context import Context
from .matmul import matmul
from .reductions import widened
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten

_MOST_TAPS = 8


class _Patches:
    """An image as a matrix, with a row for each patch."""

    def __init__(self, ctx: Context, image: Value, weight: Value, grid: Sequence[Size]) -> None:
        self.ctx, self.image, self.grid, self.kernel = ctx, image, grid, weight.shape[2:]
        self.rows = image.shape[0] * math.prod(grid)
        self.weight = ctx.reshape(weight, [weight.shape[0], math.prod(weight.shape[1:])])
        # From (batch, channel, patch, pixel, patch, pixel...) to (batch, patches, channel, pixels).
        self.cut = [*image.shape[:2], *(size for pair in zip(grid, self.kernel) for size in pair)]
        self.order = [0, *range(2, len(self.cut), 2), 1, *range(3, len(self.cut), 2)]

    def gather(self) -> Value:
        ctx, covered = self.ctx, self.image
        for dim, (count, size) in enumerate(zip(self.grid, self.kernel), 2):
            covered = ctx.slice(covered, dim, 0, count * size)
        patches = ctx.permute(ctx.reshape(covered, self.cut), self.order)
        return ctx.reshape(patches, [self.rows, self.weight.shape[1]])

    def spread(self, rows: Value) -> Value:
        """The reverse. Pixels that no patch covers get zeros."""
        ctx, back = self.ctx, [self.order.index(dim) for dim in range(len(self.order))]
        cut = ctx.permute(ctx.reshape(rows, [self.cut[dim] for dim in self.order]), back)
        sides = [count * size for count, size in zip(self.grid, self.kernel)]
        image = ctx.reshape(cut, [*self.image.shape[:2], *sides])
        for dim, side in enumerate(sides, 2):
            if rest := self.image.shape[dim] - side:
                shape = [*image.shape[:dim], rest, *image.shape[dim + 1 :]]
                image = ctx.concat([image, ctx.full(shape, 0, image.dtype)], dim)
        return image


class _Taps:
    """A depthwise convolution. It works with the dimension last that is innermost in `model`."""

    def __init__(self, ctx: Context, model: Any, weight: Value, settings: Sequence[Any]) -> None:
        _, (self.padding,), (dilation,) = settings[:3]
        self.ctx, self.wide = ctx, compute_dtype(weight.dtype)
        self.shifts = [tap * dilation for tap in range(int(weight.shape[2]))]
        self.order = [0, 2, 1] if core.is_always_one(core.fake_of(model).stride(1)) else [0, 1, 2]
        self.along = self.order.index(2)
        by_tap = ctx.permute(weight, [2, 0, 1])
        self.weights = [self.turn(ctx.slice(by_tap, 0, tap, 1)) for tap in range(len(self.shifts))]

    @staticmethod
    def fit(signal: Value, weight: Value, settings: Sequence[Any]) -> bool:
        stride, padding, dilation, transposed, _, groups = settings[:6]
        return (
            weight.rank == 3
            and all(isinstance(n, int) for n in (weight.shape[2], *padding, *dilation))
            and weight.shape[2] <= _MOST_TAPS
            and weight.shape[0] == signal.shape[1] == groups != 1
            and (list(stride), transposed) == ([1], False)
            and weight.dtype.is_floating_point
        )

    def turn(self, x: Value) -> Value:
        return self.ctx.permute(x, self.order)

    def shifted(self, x: Value, starts: Sequence[int], margin: int, length: Size) -> list[Value]:
        """The windows of `x` that begin at `starts`. It has `margin` zeros beyond each end."""
        ctx, x = self.ctx, self.turn(x)
        if margin:
            shape = [margin if dim == self.along else n for dim, n in enumerate(x.shape)]
            zeros = ctx.full(shape, 0, x.dtype)
            x = ctx.concat([zeros, x, zeros], self.along)
        return [ctx.slice(x, self.along, margin + start, length) for start in starts]

    def windows(self, signal: Value, length: Size) -> list[Value]:
        starts = [shift - self.padding for shift in self.shifts]
        return self.shifted(signal, starts, self.padding, length)

    def weigh(self, windows: Sequence[Value], bias: Value | None = None) -> Value:
        def body(*elements: Scalar) -> Scalar:
            wide, count = [x.to(self.wide) for x in elements], len(windows)
            products = map(operator.mul, wide[:count], wide[count : 2 * count])
            return functools.reduce(operator.add, (*products, *wide[2 * count :]))

        biases = [self.turn(self.ctx.reshape(bias, [1, *bias.shape, 1]))] if bias else []
        return self.turn(self.ctx.map(body, *windows, *self.weights, *biases))

    def of_signal(self, grad: Value, length: Size) -> Value:
        starts = [self.padding - shift for shift in self.shifts]
        return self.weigh(self.shifted(grad, starts, max(0, -starts[-1]), length))

    def of_weight(self, grad: Value, signal: Value) -> Value:
        ctx, windows = self.ctx, self.windows(signal, grad.shape[2])
        times = lambda a, b: a.to(self.wide) * b.to(self.wide)
        products = (ctx.map(times, self.turn(grad), x, dtype=self.wide) for x in windows)
        sums = (ctx.reduce("sum", product, [0, self.along]) for product in products)
        return ctx.concat([ctx.reshape(total, [grad.shape[1], 1, 1]) for total in sums], 2)

    def of_bias(self, grad: Value) -> Value:
        return self.ctx.reduce("sum", widened(self.ctx, self.turn(grad)), [0, self.along], False)


def _check(weight: Value, stride: Any, padding: Any, dilation: Any, *rest: Any) -> None:
    transposed, _, groups = rest[:3]
    kernel = list(weight.shape[2:])
    if (
        list(stride) * (len(kernel) // len(stride)) != kernel
        or set(kernel) == {1}  # PyTorch's own keeps the layout that its neighbours want.
        or (set(padding), set(dilation), transposed, groups) != ({0}, {1}, False, 1)
        or not weight.dtype.is_floating_point
    ):
        raise Unsupported("Shiplap has no kernel for it")


@lowers(aten.convolution.default)
def _convolution(ctx: Context, image: Value, weight: Value, bias: Any, *settings: Any) -> Value:
    if _Taps.fit(image, weight, settings):
        taps = _Taps(ctx, ctx.node.args[0], weight, settings)
        return taps.weigh(taps.windows(image, ctx.result.shape[2]), bias)
    _check(weight, *settings)
    batch, channels, *grid = ctx.result.shape
    patches = _Patches(ctx, image, weight, grid)
    rows = matmul(ctx, patches.gather(), ctx.permute(patches.weight, [1, 0]), bias)
    return ctx.permute(
        ctx.reshape(rows, [batch, *grid, channels]), [0, len(grid) + 1, *range(1, len(grid) + 1)]
    )


@lowers(aten.convolution_backward.default)
def _convolution_backward(
    ctx: Context, grad: Value, image: Value, weight: Value, _: Any, *settings: Any
) -> list[Value | None]:
    grad = ctx.conform(grad, [image.shape[0], weight.shape[0]])
    if _Taps.fit(image, weight, settings):
        taps = _Taps(ctx, ctx.node.args[1], weight, settings)
        makers = (
            lambda: taps.of_signal(grad, image.shape[2]),
            lambda: taps.of_weight(grad, image),
            lambda: taps.of_bias(grad),
        )
    else:
        _check(weight, *settings)
        patches = _Patches(ctx, image, weight, grad.shape[2:])
        rows = ctx.permute(grad, [0, *range(2, grad.rank), 1])
        rows = ctx.reshape(rows, [patches.rows, weight.shape[0]])
        makers = (
            lambda: patches.spread(matmul(ctx, rows, patches.weight)),
            lambda: ctx.reshape(
                matmul(ctx, ctx.permute(rows, [1, 0]), patches.gather()), weight.shape
            ),
            lambda: ctx.reduce("sum", widened(ctx, rows), [0], keep=False),
        )
    return [make() if needed else None for make, needed in zip(makers, settings[-1])]
