"""Scalars with PyTorch's arithmetic: each operator appends `arith` or `math` ops."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import sympy
import torch

from .._ir import INDEX, Builder, Value
from .._support.errors import Unsupported

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Scalar | Number | sympy.Expr"

# The numbers of `arith.cmpf` and `arith.cmpi` predicates: float, signed, unsigned.
_PREDICATES = {
    "eq": (1, 0, 0),
    "ne": (13, 1, 1),
    "lt": (4, 2, 6),
    "le": (5, 3, 7),
    "gt": (2, 4, 8),
    "ge": (3, 5, 9),
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half-precision arithmetic is done in float32 and rounded once, as PyTorch does it."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _bits(dtype: torch.dtype) -> int:
    return 1 if dtype == torch.bool else 8 * dtype.itemsize


def _is_unsigned(dtype: torch.dtype) -> bool:
    return dtype in (torch.bool, torch.uint8)


def scalar(builder: Builder, operand: Operand | Value, dtype: torch.dtype | None = None) -> Scalar:
    """A value, a number or a symbolic number as a `Scalar`, converted to `dtype` if given."""
    if isinstance(operand, sympy.Basic):
        operand = _symbolic(builder, operand)
    if isinstance(operand, Value):
        if operand.type == INDEX:
            integer = dtype if dtype in (torch.int32, torch.int64) else torch.int64
            operand = builder.op1("arith.index_cast", [operand], integer)
        operand = Scalar(builder, operand)
    if isinstance(operand, Scalar):
        return operand.to(dtype or operand.dtype)
    if not isinstance(operand, bool | int | float):
        raise Unsupported(f"an operand is a {type(operand).__name__}")
    natural = torch.bool if isinstance(operand, bool) else torch.int64
    dtype = dtype or (torch.float64 if isinstance(operand, float) else natural)
    return Scalar(builder, builder.constant(operand, dtype), operand)


def _symbolic(builder: Builder, expression: Any) -> Value | Number:
    if expression.is_Boolean and not expression.free_symbols:
        return bool(expression)
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if getattr(expression, "is_integer", False):
        return builder.size(expression)
    kind = type(expression).__name__.removeprefix("OpaqueUnaryFn_")
    if kind not in _SYMBOLIC:
        raise Unsupported(f"the symbolic number {expression} cannot be computed in a kernel")
    dtype = torch.bool if kind in ("And", "Or", "Not") else torch.float64
    operands = [scalar(builder, argument, dtype) for argument in expression.args]
    if len(operands) == 1:
        return _SYMBOLIC[kind](operands[0]).value
    return functools.reduce(_SYMBOLIC[kind], operands).value


_SYMBOLIC: dict[str, Any] = {
    "ToFloat": lambda x: x,
    "Add": lambda x, y: x + y,
    "Mul": lambda x, y: x * y,
    "IntTrueDiv": lambda x, y: x / y,
    "FloatTrueDiv": lambda x, y: x / y,
    "Pow": lambda x, y: x.math("powf", y),
    "FloatPow": lambda x, y: x.math("powf", y),
    "Min": lambda x, y: x.minimum(y),
    "Max": lambda x, y: x.maximum(y),
    "Equality": lambda x, y: x.eq(y),
    "Unequality": lambda x, y: x.ne(y),
    "StrictLessThan": lambda x, y: x < y,
    "LessThan": lambda x, y: x <= y,
    "StrictGreaterThan": lambda x, y: x > y,
    "GreaterThan": lambda x, y: x >= y,
    "And": lambda x, y: x & y,
    "Or": lambda x, y: x | y,
    "Not": lambda x: ~x,
    **{
        name: lambda x, name=name: x.math(name)
        for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tanh")
    },
}


class Scalar:
    """One element. The other operand of an operator is converted to this one's dtype."""

    def __init__(self, builder: Builder, value: Value, constant: Number | None = None) -> None:
        self.builder = builder
        self.value = value
        self.dtype = value.dtype
        self.constant = constant

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no value until the module runs")

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point

    def like(self, other: Operand) -> Scalar:
        return scalar(self.builder, other, self.dtype)

    def _op(self, name: str, *others: Operand, result: torch.dtype | None = None) -> Scalar:
        operands = [self.value, *(self.like(other).value for other in others)]
        return Scalar(self.builder, self.builder.op1(name, operands, result or self.dtype))

    def _arith(self, other: Operand, real: str, signed: str, unsigned: str = "") -> Scalar:
        integer = unsigned if unsigned and _is_unsigned(self.dtype) else signed
        return self._op(f"arith.{real if self.is_float else integer}", other)

    def math(self, name: str, *others: Operand) -> Scalar:
        return self._op(f"math.{name}", *others)

    def to(self, dtype: torch.dtype) -> Scalar:
        source = self.dtype
        if dtype == source:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if self.is_float and dtype.is_floating_point:
            if _bits(source) != 32 and _bits(dtype) != 32:
                return self.to(torch.float32).to(dtype)
            name = "extf" if _bits(dtype) > _bits(source) else "truncf"
        elif self.is_float:
            if source != compute_dtype(source):
                return self.to(torch.float32).to(dtype)
            if _bits(dtype) < 32:
                return self.to(torch.int32).to(dtype)
            name = "fptosi"
        elif dtype.is_floating_point:
            if dtype != compute_dtype(dtype):
                return self.to(torch.float32).to(dtype)
            name = "uitofp" if _is_unsigned(source) else "sitofp"
        elif _bits(dtype) == _bits(source):
            return Scalar(self.builder, Value(self.value.name, dtype))
        elif _bits(dtype) < _bits(source):
            name = "trunci"
        else:
            name = "extui" if _is_unsigned(source) else "extsi"
        return self._op(f"arith.{name}", result=dtype)

    def bitcast(self, dtype: torch.dtype) -> Scalar:
        return self._op("arith.bitcast", result=dtype)

    def as_index(self) -> Value:
        wide = self if self.dtype in (torch.int32, torch.int64) else self.to(torch.int64)
        return self.builder.op1("arith.index_cast", [wide.value], INDEX)

    def _compare(self, predicate: str, other: Operand, unsigned: bool = False) -> Scalar:
        kind = 0 if self.is_float else 2 if unsigned or _is_unsigned(self.dtype) else 1
        result = self.builder.op1(
            "arith.cmpf" if self.is_float else "arith.cmpi",
            [self.value, self.like(other).value],
            torch.bool,
            {"predicate": _PREDICATES[predicate][kind]},
        )
        return Scalar(self.builder, result)

    def eq(self, other: Operand) -> Scalar:
        return self._compare("eq", other)

    def ne(self, other: Operand) -> Scalar:
        return self._compare("ne", other)

    def __lt__(self, other: Operand) -> Scalar:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Scalar:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Scalar:
        return self._compare("gt", other)

    def __ge__(self, other: Operand) -> Scalar:
        return self._compare("ge", other)

    def select(self, if_true: Operand, if_false: Operand) -> Scalar:
        """One of two values, of which at least one is a `Scalar`, by this condition."""
        model = if_true if isinstance(if_true, Scalar) else if_false
        assert isinstance(model, Scalar)
        operands = [self.value, model.like(if_true).value, model.like(if_false).value]
        return Scalar(self.builder, self.builder.op1("arith.select", operands, model.dtype))

    def __add__(self, other: Operand) -> Scalar:
        return self._arith(other, "addf", "ori" if self.dtype == torch.bool else "addi")

    def __sub__(self, other: Operand) -> Scalar:
        return self._arith(other, "subf", "subi")

    def __rsub__(self, other: Operand) -> Scalar:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Scalar:
        return self._arith(other, "mulf", "andi" if self.dtype == torch.bool else "muli")

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Scalar:
        """For integers, the quotient rounded towards zero."""
        return self._arith(other, "divf", "divsi", "divui")

    def __rtruediv__(self, other: Operand) -> Scalar:
        return self.like(other) / self

    def fmod(self, other: Operand) -> Scalar:
        return self._arith(other, "remf", "remsi", "remui")

    def __mod__(self, other: Operand) -> Scalar:
        divisor = self.like(other)
        rest = self.fmod(divisor)
        if _is_unsigned(self.dtype):
            return rest
        if divisor.constant is not None and divisor.constant > 0:
            return (rest < 0).select(rest + divisor, rest)
        return (rest.ne(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)

    def __floordiv__(self, other: Operand) -> Scalar:
        if not self.is_float:
            return self._arith(other, "", "floordivsi", "divui")
        # floor(a / b) is wrong where the quotient rounds up to an integer, as 1 / 0.1 does.
        divisor = self.like(other)
        rest = self.fmod(divisor)
        exact = (self - rest) / divisor
        exact = (rest.ne(0) & ((rest < 0) ^ (divisor < 0))).select(exact - 1, exact)
        return divisor.eq(0).select(self / divisor, exact.math("roundeven"))

    def __neg__(self) -> Scalar:
        return self._op("arith.negf") if self.is_float else 0 - self

    def __abs__(self) -> Scalar:
        if _is_unsigned(self.dtype):
            return self
        return self.math("absf" if self.is_float else "absi")

    def __and__(self, other: Operand) -> Scalar:
        return self._op("arith.andi", other)

    def __or__(self, other: Operand) -> Scalar:
        return self._op("arith.ori", other)

    def __xor__(self, other: Operand) -> Scalar:
        return self._op("arith.xori", other)

    def __invert__(self) -> Scalar:
        return self ^ -1

    def _shift(self, name: str, other: Operand) -> Scalar:
        """MLIR leaves a shift by the width or more undefined; PyTorch shifts every bit out."""
        amount, bits = self.like(other), _bits(self.dtype)
        if amount.constant is not None and 0 <= amount.constant < bits:
            return self._op(name, amount)
        shifted = self._op(name, amount._op("arith.minui", bits - 1))
        if name == "arith.shrsi":
            return shifted
        return amount._compare("lt", bits, unsigned=True).select(shifted, 0)

    def __lshift__(self, other: Operand) -> Scalar:
        return self._shift("arith.shli", other)

    def __rshift__(self, other: Operand) -> Scalar:
        return self._shift("arith.shrui" if _is_unsigned(self.dtype) else "arith.shrsi", other)

    def shift_in_zeros(self, other: Operand) -> Scalar:
        return self._shift("arith.shrui", other)

    def maximum(self, other: Operand) -> Scalar:
        return self._arith(other, "maximumf", "maxsi", "maxui")

    def minimum(self, other: Operand) -> Scalar:
        return self._arith(other, "minimumf", "minsi", "minui")
