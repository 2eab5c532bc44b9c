"""The ops on complex64 tensors that rotary embeddings are written with.

Such a tensor is lowered to float32, with a last dimension for its real and imaginary parts.
"""

from __future__ import annotations

from typing import Any

import torch

from .._ir import Value
from .._support.errors import Unsupported
from .._torch import core
from .context import Context
from .registry import LOWERINGS
from .scalar import Scalar

aten = torch.ops.aten


def _parts(ctx: Context, pairs: Value) -> list[Value]:
    last = pairs.rank - 1
    return [ctx.reshape(ctx.slice(pairs, last, part, 1), pairs.shape[:-1]) for part in (0, 1)]


def _pairs(ctx: Context, real: Value, imaginary: Value) -> Value:
    shape = ctx.result.shape
    parts = [ctx.reshape(ctx.broadcast(part, shape), [*shape, 1]) for part in (real, imaginary)]
    return ctx.concat(parts, len(shape))


def _is_complex(argument: Any) -> bool:
    fake = core.fake_of(argument) if isinstance(argument, torch.fx.Node) else None
    return isinstance(fake, torch.Tensor) and fake.is_complex()


def _operand(ctx: Context, position: int, given: Any) -> list[Value]:
    """The two parts of a tensor or a number, which may be real."""
    if _is_complex(ctx.node.args[position]):
        return _parts(ctx, given)
    if isinstance(given, Value):
        return [ctx.cast(given, torch.float32), ctx.full([], 0, torch.float32)]
    parts = (given.real, given.imag) if isinstance(given, complex) else (given, 0)
    return [ctx.full([], part, torch.float32) for part in parts]


def _multiply_rows(ctx: Context, left: Value, right: Value) -> Value:
    """Each row stays interleaved. Taken apart, a GPU's threads would store every second element."""
    *outer, count = ctx.result.shape
    rows = [ctx.reshape(x, [*x.shape[:-2], 2 * count]) for x in (left, right)]
    partners = [ctx.gather(x, x.shape, {x.rank - 1: lambda i: i ^ 1}) for x in rows]

    def body(a: Scalar, b: Scalar, beside_a: Scalar, beside_b: Scalar) -> Scalar:
        is_real = (ctx.position(len(outer)) & 1).eq(0)
        return is_real.select(a * b - beside_a * beside_b, beside_a * b + a * beside_b)

    return _reshape(ctx, ctx.map(body, *rows, *partners, shape=[*outer, 2 * count]))


def _multiply(ctx: Context, left: Any, right: Any) -> Value:
    row = (*ctx.result.shape[-1:], 2)
    is_both = len(row) == 2 and all(map(_is_complex, ctx.node.args))
    if (
        is_both
        and ctx.device.type != "cpu"
        and all(tuple(x.shape[-2:]) == row for x in (left, right))
    ):
        return _multiply_rows(ctx, left, right)
    parts = *_operand(ctx, 0, left), *_operand(ctx, 1, right)
    shape = ctx.result.shape

    def body(a: Scalar, b: Scalar, c: Scalar, d: Scalar) -> Scalar:
        return ctx.position(len(shape)).eq(0).select(a * c - b * d, a * d + b * c)

    return ctx.map(body, *(ctx.reshape(x, [*x.shape, 1]) for x in parts), shape=[*shape, 2])


def _polar(ctx: Context, radius: Value, angle: Value) -> Value:
    part = lambda name: ctx.map(lambda r, a: r * a.math(name), radius, angle)
    return _pairs(ctx, part("cos"), part("sin"))


def _conjugate(ctx: Context, source: Value) -> Value:
    real, imaginary = _parts(ctx, source)
    return _pairs(ctx, real, ctx.map(lambda x: -x, imaginary))


def _copy(ctx: Context, source: Value, **_: Any) -> Value:
    if not (_is_complex(ctx.node) and _is_complex(ctx.node.args[0])):
        raise Unsupported("it converts between real and complex numbers")
    return source


def _reshape(ctx: Context, source: Value, *_: Any) -> Value:
    return ctx.reshape(source, [*ctx.result.shape, 2])


def _rearrange(ctx: Context, source: Value, *args: Any, **kwargs: Any) -> Value:
    rule = LOWERINGS[ctx.node.target]
    return _pairs(ctx, *(rule(ctx, part, *args, **kwargs) for part in _parts(ctx, source)))


RULES: dict[Any, Any] = {
    overload: rule
    for rule, targets in {
        lambda ctx, source: source: (aten.view_as_complex, aten.view_as_real),
        _multiply: (aten.mul.Tensor, aten.mul.Scalar),
        _polar: (aten.polar.default,),
        _pairs: (aten.complex.default,),
        _conjugate: (aten._conj.default,),
        _copy: (aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default),
        _reshape: (aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze),
        _rearrange: (
            *(aten.permute, aten.transpose.int, aten.expand, aten.slice.Tensor, aten.select.int),
            *(aten.index.Tensor, aten.index_select.default),
        ),
    }.items()
    for target in targets
    for overload in core.functional_overloads(target)
}
