"""Matrix products."""

from __future__ import annotations

from typing import Any

import torch

from .._ir import TensorType, Value
from .context import Context
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten


def _summed_products(ctx: Context, left: Value, right: Value, dim: int) -> Value:
    wide = compute_dtype(left.dtype)
    products = ctx.map(lambda a, b: a.to(wide) * b, left, right, dtype=wide)
    return ctx.reduce("sum", products, [dim], keep=False)


@lowers(aten.mm.default, aten.bmm.default)
def matmul(ctx: Context, left: Value, right: Value, bias: Value | None = None) -> Value:
    *batch, rows, inner = left.shape
    columns = right.shape[-1]
    right = ctx.conform(right, [*batch, inner, columns])
    result = TensorType([*batch, rows, columns], left.dtype)
    if inner == 0 or 0 in result.shape:
        return ctx.broadcast(bias or ctx.full([], 0, result.dtype), result.shape)
    if not left.dtype.is_floating_point:
        left = ctx.reshape(left, [*batch, rows, inner, 1])
        right = ctx.reshape(right, [*batch, 1, inner, columns])
        return _summed_products(ctx, left, right, len(batch) + 1)
    operands = [left, right, ctx.conform(bias, [columns])] if bias else [left, right]
    tf32 = ctx.allow_tf32 and left.dtype == torch.float32
    return ctx.builder.op1("lap.matmul", operands, result, {"allow_tf32": tf32})


@lowers(aten.addmm.default, aten.baddbmm.default)
def _add_matmul(
    ctx: Context, bias: Value, left: Value, right: Value, *, beta: Any = 1, alpha: Any = 1
) -> Value:
    is_row = bias.shape == right.shape[-1:] and bias.dtype.is_floating_point
    if is_row and beta == 1 and alpha == 1:
        return matmul(ctx, left, right, bias)
    product, wide = matmul(ctx, left, right), compute_dtype(left.dtype)
    scaled = lambda x, factor: x.to(wide) if factor == 1 else x.to(wide) * factor
    if beta == 0:  # The bias is then ignored, even where it is NaN.
        return product if alpha == 1 else ctx.map(lambda x: scaled(x, alpha), product)

    def body(x: Scalar, b: Scalar) -> Scalar:
        return scaled(x, alpha) + scaled(b, beta)

    return ctx.map(body, product, bias)


@lowers(aten.mv.default, aten.dot.default, aten.vdot.default)
def _vector_product(ctx: Context, left: Value, right: Value) -> Value:
    return _summed_products(ctx, left, right, left.rank - 1)
