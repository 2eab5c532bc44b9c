"""What each pointwise ATen op does to one element.

The table serves `linalg.generic` bodies and attention's score and mask regions alike.
"""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from .._ir import Builder, Value
from .._support.errors import Unsupported
from .._torch import core
from . import float_bits, special
from .scalar import Scalar, compute_dtype, scalar

aten = torch.ops.aten
prims = torch.ops.prims


class Promotion(enum.Enum):
    """The dtype in which a rule sees its operands."""

    RESULT = enum.auto()  # the one that the result is computed in
    COMMON = enum.auto()  # the one that the operands promote to
    NONE = enum.auto()  # each its own


_RULES: dict[Any, tuple[Callable[..., Scalar], Promotion]] = {}


def scalar_ops() -> list[Any]:
    """Every overload that `lower_scalar` accepts."""
    return list(_RULES)


def is_scalar_op(target: Any) -> bool:
    return target in _RULES


def lower_scalar(
    builder: Builder, node: fx.Node, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Value:
    """Computes one element of a pointwise node, in the dtype of `node.meta["val"]`.

    `args` and `kwargs` are the node's, with a scalar `Value` (an `index` will do) for each tensor
    and a sympy expression for each symbolic number.
    """
    if node.target not in _RULES:
        raise Unsupported(f"{node.target} is not a pointwise op")
    rule, promotion = _RULES[node.target]
    result = node.meta["val"].dtype

    def convert(operand: Any) -> Any:
        if not isinstance(operand, Value | bool | int | float | sympy.Basic):
            return operand
        if promotion is Promotion.RESULT:
            return scalar(builder, operand, compute_dtype(result))
        if promotion is Promotion.COMMON:
            common = _common_dtype(node)
            return scalar(builder, operand, common).to(compute_dtype(common))
        return scalar(builder, operand) if isinstance(operand, Value) else operand

    named = {name: convert(value) for name, value in kwargs.items() if name not in _PLACEMENT}
    return scalar(builder, rule(*map(convert, args), **named), result).value


_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


def _common_dtype(node: fx.Node) -> torch.dtype:
    operands: list[Any] = [a.meta["val"] if isinstance(a, fx.Node) else a for a in node.args[:2]]
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    left, right = (plain.get(type(operand), operand) for operand in operands)
    return torch.result_type(left, right)


def _define(names: str, rule: Callable[..., Any], promotion: Promotion = Promotion.RESULT) -> None:
    """Each name is an overload, or an op all of whose functional tensor overloads are meant."""
    for name in names.split():
        op, _, only = name.partition(".")
        packet = getattr(aten, op)
        for overload in core.functional_overloads(getattr(packet, only) if only else packet):
            if core.returns_one_tensor(overload):
                _RULES[overload] = rule, promotion


def _scaled(x: Scalar, factor: Scalar | None) -> Scalar:
    return x if factor is None or factor.constant == 1 else x * factor


def _rounding(name: str) -> Callable[[Scalar], Scalar]:
    return lambda x: x.math(name) if x.is_float else x


def _divide(x: Scalar, y: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode == "floor":
        return x // y
    return _rounding("trunc")(x / y) if rounding_mode == "trunc" else x / y


def _power(x: Scalar, y: Scalar) -> Scalar:
    exponent = y.constant
    if x.is_float and exponent in (0.5, -0.5):
        return x.math("sqrt" if exponent == 0.5 else "rsqrt")
    if exponent is not None and exponent in range(-4 if x.is_float else 0, 9):
        power = x if exponent else x.like(1)
        for _ in range(abs(int(exponent)) - 1):
            power = power * x
        return 1 / power if exponent < 0 else power
    if x.is_float:
        return x.math("powf", y)
    # By squaring. A power of two or more overflows before the exponent's eighth bit matters,
    # but the wrapped result still depends on every bit.
    power, square = x.like(1), x
    for bit in range(8 * x.dtype.itemsize):
        power = ((y >> bit) & 1).ne(0).select(power * square, power)
        square = square * square
    return ((y < 0) & abs(x).ne(1)).select(0, power)


def _clamp(x: Scalar, min: Scalar | None = None, max: Scalar | None = None) -> Scalar:
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


def _sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + (-x).math("exp"))


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


# Abramowitz and Stegun's formula 7.1.26, from its highest power down.
_TAIL_STEP = 0.3275911 * math.sqrt(0.5)
_TAIL_TERMS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


def _normal_cdf(x: Scalar) -> Scalar:
    """In float32 it is off by about as much as `1 + erf` would round, takes half of the work, and
    shares its exponential with the density."""
    if x.dtype == torch.float64:
        return 0.5 * (1 + (x * math.sqrt(0.5)).math("erf"))
    t = 1 / abs(x).math("fma", _TAIL_STEP, 1)
    series = x.like(_TAIL_TERMS[0] / 2)
    for term in _TAIL_TERMS[1:]:
        series = series.math("fma", t, term / 2)
    tail = series * t * (x * x * -0.5).math("exp")
    return (x < 0).select(tail, 1 - tail)


def _gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":
        return x * _sigmoid(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * (x * x)))
    return x * _normal_cdf(x)


def _gelu_backward(grad: Scalar, x: Scalar, approximate: str = "none") -> Scalar:
    square = x * x
    if approximate == "tanh":
        gate = _sigmoid(x * (2 * _GELU_SCALE + 2 * _GELU_SCALE * _GELU_CUBIC * square))
        slope = 2 * _GELU_SCALE + 6 * _GELU_SCALE * _GELU_CUBIC * square
        return grad * (gate + x * gate * (1 - gate) * slope)
    density = (square * -0.5).math("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * (_normal_cdf(x) + x * density)


def _silu_backward(grad: Scalar, x: Scalar) -> Scalar:
    gate = _sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    span = end - start
    return (abs(weight) < 0.5).select(start + weight * span, end - span * (1 - weight))


def _where(condition: Scalar, x: Any, y: Any) -> Scalar:
    return condition.to(torch.bool).select(x, y)


def _is_infinite(x: Scalar) -> Scalar | bool:
    return abs(x.to(compute_dtype(x.dtype))).eq(math.inf) if x.is_float else False


def _logical(combine: Callable[..., Scalar]) -> Callable[..., Scalar]:
    return lambda *operands: combine(*(operand.to(torch.bool) for operand in operands))


for _name in [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sqrt",
    "rsqrt",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "atan2",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
    "copysign",
]:
    _define(_name, lambda x, *rest, name=_name: x.math(name, *rest))
for _name in ("floor", "ceil", "trunc"):
    _define(_name, _rounding(_name))
_define("round.default", _rounding("roundeven"))


def _round_to(x: Scalar, decimals: Scalar) -> Scalar:
    assert decimals.constant is not None
    power = 10.0 ** abs(decimals.constant)
    if decimals.constant < 0:
        return (x / power).math("roundeven") * power
    return (x * power).math("roundeven") / power


_define("round.decimals", _round_to)

_define("add", lambda x, y, alpha=None: x + _scaled(y, alpha))
_define("sub", lambda x, y, alpha=None: x - _scaled(y, alpha))
_define("rsub", lambda x, y, alpha=None: y - _scaled(x, alpha))
_define("mul", operator.mul)
_define("div true_divide", _divide)
_define("floor_divide", operator.floordiv)
_define("remainder", operator.mod)
_define("fmod", Scalar.fmod)
_define("pow", _power)
_define("neg", operator.neg)
_define("abs", abs)
_define("reciprocal", lambda x: 1 / x)
_define("sign sgn", lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
_define("maximum", Scalar.maximum)
_define("minimum", Scalar.minimum)
_define("fmax", lambda x, y: ((x >= y) | y.ne(y)).select(x, y))
_define("fmin", lambda x, y: ((x <= y) | y.ne(y)).select(x, y))
_define("clamp", _clamp)
_define("clamp_min", Scalar.maximum)
_define("clamp_max", Scalar.minimum)
_define("lerp", _lerp)
_define("addcmul", lambda x, y, z, value=None: x + _scaled(y, value) * z)
_define("addcdiv", lambda x, y, z, value=None: x + _scaled(y, value) / z)

_define("ldexp", lambda x, y: x * y.math("exp2"))
for _name in ("hypot", "gcd", "lcm", "lgamma", "digamma", "erfinv"):
    _define(_name, getattr(special, _name))
for _name in ("ndtri", "erfcx", "i0e", "i1e"):
    _define(f"special_{_name}", getattr(special, _name))
_define("i0 special_modified_bessel_i0", special.unscaled(special.i0e))
_define("special_i1 special_modified_bessel_i1", special.unscaled(special.i1e))
for _order, _bessel in enumerate(special.BESSELS):
    _define(f"special_bessel_j{_order}", _bessel.j)
    _define(f"special_bessel_y{_order}", _bessel.y)

_define("relu", lambda x: x.maximum(0))
_define("threshold_backward", lambda grad, x, threshold: (x <= threshold).select(0, grad))
_define("sigmoid", _sigmoid)
_define("sigmoid_backward", lambda grad, y: grad * (1 - y) * y)
_define("tanh_backward", lambda grad, y: grad * (1 - y * y))
_define("gelu", _gelu)
_define("gelu_backward", _gelu_backward)
_define("silu", lambda x: x * _sigmoid(x))
_define("silu_backward", _silu_backward)

_define("bitwise_and __and__", operator.and_)
_define("bitwise_or __or__", operator.or_)
_define("bitwise_xor __xor__", operator.xor)
_define("bitwise_not", operator.invert)
_define("bitwise_left_shift __lshift__", operator.lshift)
_define("bitwise_right_shift __rshift__", operator.rshift)

_define("eq", Scalar.eq, Promotion.COMMON)
_define("ne", Scalar.ne, Promotion.COMMON)
for _name in ("lt", "le", "gt", "ge"):
    _define(_name, getattr(operator, _name), Promotion.COMMON)

_define("logical_and", _logical(operator.and_), Promotion.NONE)
_define("logical_or", _logical(operator.or_), Promotion.NONE)
_define("logical_xor", _logical(operator.xor), Promotion.NONE)
_define("logical_not", _logical(operator.invert), Promotion.NONE)
_define("isnan", lambda x: x.ne(x), Promotion.NONE)
_define("signbit", float_bits.has_sign_bit, Promotion.NONE)
_define("nextafter", float_bits.next_after, Promotion.NONE)
_define("angle", float_bits.angle)
_define("isinf", _is_infinite, Promotion.NONE)
_define("masked_fill", lambda x, mask, value: _where(mask, value, x), Promotion.NONE)
_define("_to_copy clone alias detach lift_fresh_copy", lambda x: x, Promotion.NONE)
_define("copy.default", lambda _, source, non_blocking=False: source, Promotion.NONE)
_define("fill full_like.default", lambda _, value: value, Promotion.NONE)
_define("zeros_like empty_like", lambda _: 0, Promotion.NONE)
_define("ones_like", lambda _: 1, Promotion.NONE)
_define("scalar_tensor", lambda value: value, Promotion.NONE)
_RULES[prims.convert_element_type.default] = (lambda x, dtype=None: x), Promotion.NONE


def _select(condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
    common = torch.promote_types(x.dtype, y.dtype)
    return _where(condition, x.to(common), y.to(common))


_define("where.self", _select, Promotion.NONE)
