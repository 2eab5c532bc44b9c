"""The less common ops of score functions, with their gradients."""

import dense
import pytest
import shiplap
import sweeps
import torch
from torch import special
from torch.nn import functional as F

pytestmark = pytest.mark.gpu


def in_place(s, i, j, table):
    t = s * 2
    t += table[i, 0]
    return t.clamp_(-1, 1) + torch.isclose(s, s + j)


SCORES = {
    "gamma": lambda s, i, j, table: (
        torch.lgamma(s.sigmoid() * 9 + 0.5) + torch.digamma(s.tanh() / 4 - 1.5)
    ),
    "inverses": lambda s, i, j, table: (
        torch.erfinv(s.tanh() * 0.999) + special.ndtri((s - j).sigmoid())
    ),
    "scaled": lambda s, i, j, table: special.log_ndtr(3 * s) + special.i1e(s * i) + torch.i0(s / 2),
    "bits": lambda s, i, j, table: s.frexp().mantissa * (s * j).frexp().exponent / 4 + s.angle(),
    "pairs": lambda s, i, j, table: torch.hypot(s, table[j, 1]) + torch.fmax(s, table[i, 2]),
    "divisors": lambda s, i, j, table: s * torch.gcd(i, j - 4) / (1 + torch.lcm(i, j)),
    "in place": in_place,
    "embedding": lambda s, i, j, table: s * F.embedding(abs(i - j), table)[1],
    "linear": lambda s, i, j, table: F.linear(s * table[j], table[:2], table[3, :2]).tanh().sum(),
    "stack": lambda s, i, j, table: (torch.stack([s, s * s, -s]) * table[j]).max(),
    "search": lambda s, i, j, table: s * table[torch.bucketize(j, torch.arange(3).to(j) * 4), 0],
}


@pytest.mark.filterwarnings("error:.*batching rule")
@pytest.mark.parametrize("name", sweeps.on_gpus_every(2, SCORES))
def test_a_score_function(device, name):
    score_of = lambda table: lambda s, b, h, i, j: SCORES[name](s, i, j, table)
    for stance in ("default", "force_eager"):
        with torch.compiler.set_stance(stance):
            dense.check(
                lambda q, k, v, table: shiplap.flex_attention(q, k, v, score_of(table)),
                lambda q, k, v, table: dense.attention(q, k, v, score_of(table))[0],
                *dense.inputs(device, 1, 2, 13, 16),
                torch.randn(13, 3).to(device).requires_grad_(),
            )


# Not every PyTorch differentiates these, so the reference takes differences.
@pytest.mark.parametrize("name", ["bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "nextafter"])
def test_slopes_against_differences(device, name):
    function = getattr(special, name, lambda x: torch.nextafter(x, -x))

    def by_differences(x):
        at = x.detach()
        return function(at) + (x - at) * (function(at + 1e-4) - function(at - 1e-4)) / 2e-4

    score_of = lambda f: lambda s, b, h, i, j: f(s.sigmoid() + j + 0.5)
    dense.check(
        lambda q, k, v: shiplap.flex_attention(q, k, v, score_of(function)),
        lambda q, k, v: dense.attention(q, k, v, score_of(by_differences))[0],
        *dense.inputs(device, 1, 2, 13, 16),
    )


def test_an_op_with_several_results_is_named(device):
    table = torch.randn(8, 3, device=device)
    score_mod = lambda s, b, h, i, j: (s * table[i]).sort().values[0]
    with pytest.raises(RuntimeError, match=r"cannot compile aten.sort .*test_mod_ops.py:\d+"):
        shiplap.flex_attention(*dense.inputs(device, 1, 1, 8, 8), score_mod)


def test_a_change_through_a_view_is_refused(device):
    table = torch.randn(8, 3, device=device)

    def score_mod(s, b, h, i, j):
        row = table[i] * s
        row[:2].mul_(2)
        return row.sum()

    with pytest.raises(RuntimeError, match="aten.mul_ .* has views"):
        shiplap.flex_attention(*dense.inputs(device, 1, 1, 8, 8), score_mod)
