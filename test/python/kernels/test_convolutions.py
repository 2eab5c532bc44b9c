"""Convolutions whose stride is their kernel, and short depthwise ones."""

import pytest
import shiplap
import sweeps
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


DEPTHWISE = [
    ({"kernel_size": 4, "padding": 3}, True),
    ({"kernel_size": 3, "dilation": 2, "bias": False}, False),
    ({"kernel_size": 2, "padding": 5}, False),
    ({"kernel_size": 7, "padding": "same", "padding_mode": "zeros"}, True),
    ({"kernel_size": 1}, True),
]


@pytest.mark.parametrize("options, channels_last", sweeps.on_gpus_every(5, DEPTHWISE))
def test_a_short_depthwise_one_needs_no_fallback(options, channels_last, device):
    model, compiled = nn.Conv1d(19, 19, groups=19, **options).to(device), None
    for batch, length in (2, 11), (3, 40):
        x = torch.randn(batch, 19, length, device=device)
        x = x.mT.contiguous().mT if channels_last else x
        compiled = check(model, x.requires_grad_(), compiled=compiled, tolerance=1e-5)


def test_other_convolutions_still_fall_back():
    report = shiplap.explain(nn.Conv2d(3, 8, 4, 2), torch.randn(2, 3, 8, 8))
    assert {"aten.convolution"} <= {fallback.op for fallback in report.fallbacks}
