"""Gradients of slices are joined when they cover their tensor, and are right when they do not."""

import pytest
import shiplap
import torch
from compare import check

pytestmark = pytest.mark.gpu

COVERING = {
    "rows": lambda x: x[0].sin() * x[1] + x[2].exp(),
    "rows out of order": lambda x: x[-1].sin() * x[0] + x[1].exp(),
    "a row and a slice": lambda x: x[:2].sin() * x[2],
    "halves": lambda x: x[..., :4].sin() * x[..., -4:],
    "rotary": lambda x: x.sin() + torch.cat([-x[..., 4:], x[..., :4]], -1).cos() + x.exp(),
    "two dimensions": lambda x: (x[0] * x[1:].sin(), x[..., :4].sin() * x[..., 4:]),
    "transposed": lambda x: (y := x.transpose(0, 2)).sin() * (y[:4] * y[4:]).repeat(2, 1, 1),
}
OTHERS = {
    "a gap": lambda x: x[0].sin() * x[2],
    "an overlap": lambda x: x[:2].sin() * x[1:],
    "a row twice": lambda x: x[0].sin() * x[1] + x[1].exp() * x[2],
    "steps": lambda x: x[..., ::2].sin() * x[..., 1::2],
    "an empty slice": lambda x: (x[:0].sin(), x[0:].cos()),
    "a base of ones": lambda x: (
        torch.ones_like(x).slice_scatter(x[:1], end=1)
        + torch.zeros_like(x).slice_scatter(x[1:], start=1)
    ),
}


@pytest.fixture
def fixed(device):
    """A parameter's sizes are not symbolic."""
    return torch.nn.Parameter(torch.randn(3, 5, 8, device=device))


@pytest.mark.parametrize("name", COVERING)
def test_slices_that_cover_write_no_zeros(fixed, name):
    check(COVERING[name], fixed)
    report = shiplap.explain(COVERING[name], fixed)
    assert "lap.concat" in report.ir
    assert not [kernel for kernel in report.kernels if "full" in kernel.name]


@pytest.mark.parametrize("name", OTHERS)
def test_other_slices(fixed, name):
    check(OTHERS[name], fixed)


def test_symbolic_sizes(device):
    def function(x):
        padded = torch.zeros_like(x).slice_scatter(x[..., :4], -1, 0, 4) + x.shape[1]
        return COVERING["rotary"](x), x[:, :2].sin().sum() * x[:, 2:], padded

    compiled = None
    for length in (5, 7):
        x = torch.randn(3, length, 8, device=device, requires_grad=True)
        compiled = check(function, x, compiled=compiled)
