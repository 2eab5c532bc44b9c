"""The special functions that MLIR's `math` dialect lacks, to float32's precision.

Attention differentiates this very code. So each side of a choice gets an argument at which it is
finite, or the side that is not taken would make the gradient NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor, special

from .._support.errors import Unsupported
from .._torch import core
from .scalar import Scalar


class _Fit:
    """The Chebyshev series that interpolates a float64 function of PyTorch's on an interval."""

    def __init__(
        self, function: Callable[[Tensor], Tensor], low: float, high: float, terms: int
    ) -> None:
        self._function, self._terms = function, terms
        self._middle, self._radius = (high + low) / 2, (high - low) / 2

    @functools.cached_property
    def _coefficients(self) -> list[float]:
        with core.real_tensors():
            orders = torch.arange(self._terms, dtype=torch.float64, device="cpu")
            angles = (orders + 0.5) * (math.pi / self._terms)
            values = self._function(self._middle + self._radius * angles.cos())
            return ((orders[:, None] * angles).cos() @ values * (2 / self._terms)).float().tolist()

    def __call__(self, x: Scalar) -> Scalar:
        twice = (x - self._middle) * (2 / self._radius)
        first, *middle, last = self._coefficients
        near, far = x.like(last), x.like(0)
        for coefficient in reversed(middle):
            near, far = twice * near - far + coefficient, near
        return twice * near * 0.5 - far + first / 2


def _in_float32(rule: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    def checked(x: Scalar) -> Scalar:
        if x.dtype != torch.float32:
            raise Unsupported(f"Shiplap has this function only in float32, not in {x.dtype}")
        return rule(x)

    return checked


# Asymptotic series are exact enough from here on; recurrences bring smaller arguments there.
_SHIFT = 5


def _reflected(x: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """Whether x is negative, a positive argument in its place, and pi x less whole half turns."""
    is_negative = x < 0
    angle = is_negative.select(x - x.math("roundeven"), 0.25) * math.pi
    return is_negative, is_negative.select(1 - x, x), angle


@_in_float32
def lgamma(x: Scalar) -> Scalar:
    is_negative, y, angle = _reflected(x)
    is_small = y < _SHIFT
    product = small = is_small.select(y, 1)
    for step in range(1, _SHIFT):
        product = product * (small + step)
    z = is_small.select(y + _SHIFT, y)
    w = 1 / (z * z)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260))) / z + (math.log(2 * math.pi) - 1) / 2
    value = (z - 0.5) * (z.math("log") - 1) + series - is_small.select(product.math("log"), 0)
    mirrored = math.log(math.pi) - abs(angle.math("sin")).math("log") - value
    return abs(x).eq(math.inf).select(math.inf, is_negative.select(mirrored, value))


@_in_float32
def digamma(x: Scalar) -> Scalar:
    is_negative, y, angle = _reflected(x)
    z = y + _SHIFT
    w = 1 / (z * z)
    value = z.math("log") - 0.5 / z - w * (1 / 12 - w * (1 / 120 - w * (1 / 252)))
    for step in range(_SHIFT - 1, 0, -1):
        value = value - 1 / (y + step)
    value = value - 1 / y
    mirrored = angle.eq(0).select(math.nan, value - math.pi / angle.math("tan"))
    return is_negative.select(mirrored, value)


def _erfinv_over_x(w: Tensor) -> Tensor:
    x = (-(-w).expm1()).sqrt()
    return -special.ndtri((-w).exp() / (2 + 2 * x)) / (math.sqrt(2) * x)


_CENTRE = _Fit(_erfinv_over_x, 0, 5, 11)
_TAIL = _Fit(lambda root: _erfinv_over_x(root * root), math.sqrt(5), 10.2, 22)


def _erfinv(x: Scalar, rest: Scalar) -> Scalar:
    """`rest` is 1 - x * x, which the caller knows more exactly."""
    w = -rest.math("log")
    is_central = w < 5
    tail = _TAIL(is_central.select(5, w).math("sqrt"))
    ratio = is_central.select(_CENTRE(is_central.select(w, 0)), tail)
    return x * rest.eq(0).select(math.inf, ratio)


@_in_float32
def erfinv(x: Scalar) -> Scalar:
    return _erfinv(x, (1 - x) * (1 + x))


@_in_float32
def ndtri(p: Scalar) -> Scalar:
    return math.sqrt(2) * _erfinv(2 * p - 1, 4 * p * (1 - p))


# These are in t = 2 / (2 + x), which brings all positive x into (0, 1].
_ERFCX = _Fit(lambda t: special.erfcx(2 / t - 2) / t, 0, 1, 14)
_I0E = _Fit(lambda t: special.i0e(2 / t - 2) / t.sqrt(), 0, 1, 28)
_I1E = _Fit(lambda t: special.i1e(2 / t - 2) / (t.sqrt() * (1 - t)), 0, 1, 28)


def _folded(x: Scalar) -> tuple[Scalar, Scalar]:
    """The magnitude, with a slope of 1 at zero, and t."""
    size = (x < 0).select(-x, x)
    return size, 2 / (2 + size)


@_in_float32
def erfcx(x: Scalar) -> Scalar:
    _, t = _folded(x)
    value, negative = t * _ERFCX(t), (x < 0).select(x, 0)
    return (x < 0).select(2 * (negative * negative).math("exp") - value, value)


@_in_float32
def i0e(x: Scalar) -> Scalar:
    t = 2 / (2 + abs(x))
    return t.math("sqrt") * _I0E(t)


@_in_float32
def i1e(x: Scalar) -> Scalar:
    size, t = _folded(x)
    return size.eq(math.inf).select(0, x * t * 0.5 * t.math("sqrt") * _I1E(t))


def unscaled(bessel: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    return lambda x: bessel(x) * abs(x).math("exp")


# Hankel's expansion is exact enough from here on.
_FAR = 8
_HANKEL_TERMS = 10


class Bessel:
    """J and Y of order 0 or 1. Near zero they are series in x * x, once Y's poles are taken out."""

    def __init__(
        self, order: int, j: Callable[[Tensor], Tensor], y: Callable[[Tensor], Tensor]
    ) -> None:
        def smooth_y(x: Tensor) -> Tensor:
            return y(x) - 2 / math.pi * (x.log() * j(x) - order / x)

        def fit(function: Callable[[Tensor], Tensor]) -> _Fit:
            return _Fit(lambda w: function(w.sqrt()) / w ** (order / 2), 0, _FAR**2, 13)

        self._order, self._j, self._y = order, fit(j), fit(smooth_y)
        self.j, self.y = _in_float32(self._first_kind), _in_float32(self._second_kind)

    def _near(self, series: _Fit, x: Scalar) -> Scalar:
        return series(x * x) * x if self._order else series(x * x)

    def _far(self, x: Scalar) -> tuple[Scalar, Scalar]:
        parts, term, inverse = [x.like(0), x.like(0)], x.like(1), 1 / x
        for k in range(_HANKEL_TERMS):
            parts[k % 2] += -term if k & 2 else term
            term = term * inverse * ((4 * self._order - (2 * k + 1) ** 2) / (8 * k + 8))
        # The phase is x less an odd number of eighth turns, a difference that would round.
        cos, sin = x.math("cos") + x.math("sin"), x.math("sin") - x.math("cos")
        cos, sin = (sin, -cos) if self._order else (cos, sin)
        (p, q), size = parts, (inverse / math.pi).math("sqrt")
        return size * (p * cos - q * sin), size * (p * sin + q * cos)

    def _first_kind(self, x: Scalar) -> Scalar:
        is_near = abs(x) < _FAR
        far, _ = self._far(is_near.select(_FAR, abs(x)))
        far = (x < 0).select(-far, far) if self._order else far
        return is_near.select(self._near(self._j, is_near.select(x, 0)), far)

    def _second_kind(self, x: Scalar) -> Scalar:
        is_near = x < _FAR
        near = is_near.select(x, 1)
        poles = near.math("log") * self._near(self._j, near)
        poles = poles - 1 / near if self._order else poles
        value = x.eq(0).select(-math.inf, self._near(self._y, near) + poles * (2 / math.pi))
        return is_near.select(value, self._far(is_near.select(_FAR, x))[1])


BESSELS = (
    Bessel(0, special.bessel_j0, special.bessel_y0),
    Bessel(1, special.bessel_j1, special.bessel_y1),
)


def hypot(x: Scalar, y: Scalar) -> Scalar:
    """Scaled, so that the squares neither overflow nor vanish."""
    larger = abs(x).maximum(abs(y))
    limit, factor = (2.0**500, 2.0**600) if x.dtype == torch.float64 else (2.0**50, 2.0**90)
    scale = (larger > limit).select(1 / factor, (larger < 1 / limit).select(x.like(factor), 1))
    a, b = x * scale, y * scale
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)
    return is_infinite.select(math.inf, (a * a + b * b).math("sqrt") / scale)


def gcd(x: Scalar, y: Scalar) -> Scalar:
    """Euclid's algorithm, unrolled for its worst case: neighbouring Fibonacci numbers."""
    x, y = abs(x), abs(y)
    for _ in range(12 * x.dtype.itemsize + 1):
        is_done = y.eq(0)
        x, y = is_done.select(x, y), x.fmod(is_done.select(1, y))
    return x


def lcm(x: Scalar, y: Scalar) -> Scalar:
    divisor = gcd(x, y)
    return abs(x / divisor.eq(0).select(1, divisor) * y)
