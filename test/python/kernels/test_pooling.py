"""Average and maximum pooling, in both memory formats."""

import pytest
import shiplap
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

pytestmark = pytest.mark.gpu
FORMATS = [torch.contiguous_format, torch.channels_last]


def averages(x):
    return [
        F.avg_pool2d(x, 2),
        F.avg_pool2d(x, (3, 4), (2, 3), 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        F.avg_pool2d(x, (1, 2), (3, 5), divisor_override=3),
    ]


def maxima(x):
    return [
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), (3, 4), ceil_mode=True, return_indices=True),
    ]


@pytest.mark.parametrize("memory_format", FORMATS, ids=["rows", "channels last"])
@pytest.mark.parametrize("pool", [averages, maxima])
def test_images_of_any_size(device, pool, memory_format):
    compiled = shiplap.compile(pool, strict=True)
    for shape in (2, 3, 9, 37), (3, 3, 12, 70):
        x = torch.randn(shape).to(memory_format=memory_format).requires_grad_()
        wanted = outputs_and_gradients(pool, widen((x,)), {}, [])
        got = outputs_and_gradients(compiled, (x.detach().to(device).requires_grad_(),), {}, [])
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            assert_near(ours.cpu(), theirs, 1e-5, floor=0.1)


def test_the_position_of_a_maximum_among_ties_and_nan(device):
    x = torch.randint(3, (4, 9, 21)).bfloat16()
    x[0] = -torch.inf
    x[1, torch.rand(9, 21) < 0.3] = torch.nan
    got = [y.cpu() for y in tree_leaves(shiplap.compile(maxima, strict=True)(x.to(device)))]
    torch.testing.assert_close(got, tree_leaves(maxima(x)), rtol=0, atol=0, equal_nan=True)


def bilinear(x):
    return [
        F.interpolate(x, scale_factor=2, mode="bilinear"),
        F.interpolate(x, scale_factor=(0.4, 1.7), mode="bilinear"),
        F.interpolate(x, (31, 5), mode="bilinear", align_corners=True),
        F.interpolate(x, (1, 90), mode="bilinear"),
    ]


def adaptive(x):
    return [F.adaptive_avg_pool2d(x, size) for size in (7, (2, 90))]


@pytest.mark.parametrize(
    "resize, memory_format", [(bilinear, FORMATS[0]), (adaptive, FORMATS[1])], ids=["bi", "adapt"]
)
def test_resizing(device, resize, memory_format):
    compiled = shiplap.compile(resize, strict=True)
    for height in 9, 44:
        x = torch.randn(2, 3, height, 37).to(memory_format=memory_format).requires_grad_()
        wanted = outputs_and_gradients(resize, (x,), {}, [])
        got = outputs_and_gradients(compiled, (x.detach().to(device).requires_grad_(),), {}, [])
        for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
            assert_near(ours.cpu(), theirs, 1e-5, floor=0.1)
