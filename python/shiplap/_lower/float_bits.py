"""Functions of the bits of a floating-point number."""

from __future__ import annotations

import math

import torch

from .._support.errors import Unsupported
from .scalar import Scalar, compute_dtype

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(x: Scalar) -> Scalar:
    return x.bitcast(_INTEGERS[x.dtype.itemsize])


def has_sign_bit(x: Scalar) -> Scalar:
    return (_bits(x) if x.is_float else x) < 0


def angle(x: Scalar) -> Scalar:
    return x.ne(x).select(x, has_sign_bit(x).select(math.pi, x.like(0)))


def next_after(x: Scalar, y: Scalar) -> Scalar:
    if x.dtype != y.dtype or not x.is_float:
        raise Unsupported(f"its operands are {x.dtype} and {y.dtype}, not of one floating type")
    bits, (a, b) = _bits(x), (z.to(compute_dtype(z.dtype)) for z in (x, y))
    sign = torch.iinfo(bits.dtype).min
    stepped = ((b > a) ^ (bits < 0)).select(bits + 1, bits - 1)
    stepped = a.eq(0).select((_bits(y) & sign) | 1, stepped)
    moved = stepped.bitcast(x.dtype).to(a.dtype)
    return (a.ne(a) | b.ne(b)).select(math.nan, a.eq(b).select(b, moved))


def frexp(x: Scalar) -> tuple[Scalar, Scalar]:
    """The mantissa is x times powers of two, which gives it a slope."""
    x = x.to(compute_dtype(x.dtype))
    info = torch.finfo(x.dtype)
    digits, bias = -round(math.log2(info.eps)), 1 - round(math.log2(info.tiny))
    is_subnormal = abs(x) < info.tiny
    normal = x * is_subnormal.select(2.0**digits, x.like(1))
    is_ordinary = x.ne(0) & (abs(x) < math.inf)
    exponent = is_ordinary.select((_bits(abs(normal)) >> digits) - (bias - 1), 0)
    # The whole power of two can be out of range.
    half = exponent >> 1
    first, second = (((bias - e) << digits).bitcast(x.dtype) for e in (half, exponent - half))
    shift = (is_ordinary & is_subnormal).select(digits, exponent.like(0))
    return normal * first * second, exponent - shift
