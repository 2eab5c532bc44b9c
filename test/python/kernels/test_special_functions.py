"""Functions that Shiplap approximates itself, over their whole ranges, against float64."""

import math

import pytest
import shiplap
import torch
from torch import special

pytestmark = pytest.mark.gpu

_MAGNITUDES = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0.01, 12, 599)])
_EDGES = torch.tensor([0, 1, -1, 2, -2, math.inf, math.nan])
REALS = torch.cat([_MAGNITUDES, -_MAGNITUDES, _EDGES])
SHARES = torch.cat([torch.logspace(-37, 0, 400), 1 - torch.logspace(-7, 0, 400), _EDGES])


@pytest.mark.parametrize(
    "function, x, floor",
    [
        # These six cross zero, where only the absolute error can be small.
        (torch.lgamma, REALS, 1),
        (torch.digamma, REALS, 1),
        (special.bessel_j0, REALS, 1),
        (special.bessel_j1, REALS, 1),
        (special.bessel_y0, REALS, 1),
        (special.bessel_y1, REALS, 1),
        (torch.angle, REALS[REALS != 0], 0),
        (torch.erfinv, torch.cat([SHARES, -SHARES]), 0),
        (special.ndtri, SHARES, 0),
        (special.erfcx, REALS, 0),
        (special.i0e, REALS, 0),
        (special.i1e, REALS, 0),
        (torch.i0, REALS[REALS.abs() < 80], 0),
        (special.i1, REALS[REALS.abs() < 80], 0),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_one_argument(device, function, x, floor):
    got = shiplap.compile(lambda x: function(x), strict=True)(x.to(device)).cpu()
    torch.testing.assert_close(
        got, function(x.double()).float(), rtol=1e-5, atol=1e-5 * floor, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_two_arguments(device, dtype):
    info = torch.finfo(dtype)
    x = [0, -1.5, 3, info.max / 2, -info.tiny * 4, -math.inf, math.nan]
    x = torch.tensor(x, dtype=dtype, device=device)
    both = lambda x, y: (torch.hypot(x, y), torch.fmax(x, y), torch.fmin(x, y), x.signbit())
    got = shiplap.compile(both, strict=True)(x[:, None], x)
    torch.testing.assert_close(got, both(x[:, None], x), rtol=4 * info.eps, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str
)
def test_neighbours(device, dtype):
    info = torch.finfo(dtype)
    x = [0, -1.5, 1, info.max, -info.tiny, info.tiny * info.eps, -math.inf, math.inf, math.nan]
    x = torch.tensor(x, dtype=dtype, device=device)
    got = shiplap.compile(lambda x, y: torch.nextafter(x, y), strict=True)(x[:, None], x)
    torch.testing.assert_close(got, torch.nextafter(x[:, None], x), rtol=0, atol=0, equal_nan=True)


def test_divisors(device):
    # The first two are neighbouring Fibonacci numbers, which take the most steps.
    x = torch.tensor([1836311903, 1134903170, 0, -12, 18, 7], dtype=torch.int32, device=device)
    both = lambda x, y: (torch.gcd(x, y), torch.lcm(x[2:], y[2:]))
    torch.testing.assert_close(
        shiplap.compile(both, strict=True)(x[:, None], x), both(x[:, None], x)
    )


def test_float64_is_left_to_pytorch(device):
    x = torch.rand(5, dtype=torch.float64, device=device)
    with pytest.warns(UserWarning, match="only in float32"):
        torch.testing.assert_close(shiplap.compile(lambda x: x.lgamma() + 1)(x), x.lgamma() + 1)
