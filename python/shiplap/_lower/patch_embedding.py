"""A convolution whose stride is its kernel, such as a ViT's patch embedding, as a matmul."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._ir import Size, Value
from .._support.errors import Unsupported
from .context import Context
from .matmul import matmul
from .reductions import widened
from .registry import lowers

aten = torch.ops.aten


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
    _check(weight, *settings)
    patches, wanted = _Patches(ctx, image, weight, grad.shape[2:]), settings[-1]
    grad = ctx.conform(grad, [image.shape[0], weight.shape[0]])
    grad = ctx.reshape(
        ctx.permute(grad, [0, *range(2, grad.rank), 1]), [patches.rows, weight.shape[0]]
    )
    makers = (
        lambda: patches.spread(matmul(ctx, grad, patches.weight)),
        lambda: ctx.reshape(matmul(ctx, ctx.permute(grad, [1, 0]), patches.gather()), weight.shape),
        lambda: ctx.reduce("sum", widened(ctx, grad), [0], keep=False),
    )
    return [make() if needed else None for make, needed in zip(makers, wanted)]
