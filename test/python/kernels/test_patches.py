"""A convolution whose stride is its kernel."""

import pytest
import shiplap
import torch
from compare import check
from torch import nn


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layer, shapes",
    [
        (lambda: nn.Conv2d(3, 8, (4, 2), (4, 2)), [(2, 3, 8, 6), (3, 3, 14, 7)]),
        (lambda: nn.Conv3d(2, 5, 2, 2, bias=False), [(2, 2, 4, 5, 6)]),
    ],
)
def test_it_needs_no_fallback(layer, shapes, device):
    model, compiled = layer().to(device), None
    for shape in shapes:
        x = torch.randn(shape, device=device, requires_grad=True)
        compiled = check(model, x, compiled=compiled, tolerance=1e-5)


def test_other_convolutions_still_fall_back():
    report = shiplap.explain(nn.Conv2d(3, 8, 4, 2), torch.randn(2, 3, 8, 8))
    assert {"aten.convolution"} <= {fallback.op for fallback in report.fallbacks}
