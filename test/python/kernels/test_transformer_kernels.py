"""The kernels that transformers use, at sizes with and without tails."""

import pytest
import torch
import torch.nn.functional as F
from compare import check

pytestmark = pytest.mark.gpu

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


@pytest.mark.parametrize(
    ("width", "dtype"), [(768, torch.float32), (77, torch.float32), (256, torch.bfloat16)]
)
def test_norms_and_activations(width, dtype, device):
    def block(x, gain, bias):
        return (
            F.layer_norm(x, [width], gain, bias),
            F.rms_norm(x, [width], gain, 1e-6),
            F.gelu(x + bias),
            F.gelu(x, approximate="tanh"),
            x.softmax(-1),
        )

    gain, bias = (leaf(width, device=device, dtype=dtype) for _ in range(2))
    compiled = None
    for batch, length in (3, 37), (2, 5):
        x = leaf(batch, length, width, device=device, dtype=dtype)
        compiled = check(block, x, gain, bias, compiled=compiled, tolerance=TOLERANCES[dtype])


def test_cross_entropy_over_a_large_vocabulary(device):
    targets = torch.tensor([50256, -100, 0, 17, 31000], device=device)
    check(F.cross_entropy, leaf(5, 50257, device=device), targets, tolerance=1e-5)


def test_embedding_with_repeated_rows(device):
    tokens = torch.randint(11, (4, 33), device=device)
    check(F.embedding, tokens, leaf(11, 200, device=device), tolerance=1e-5)


def test_transposing_copies(device):
    def copies(x, y):
        return x.transpose(1, 2).contiguous(), x.permute(1, 0, 2).contiguous(), x + y.mT

    check(copies, leaf(3, 70, 131, device=device), leaf(3, 131, 70, device=device), tolerance=1e-6)


def test_sums_in_every_direction(device):
    def sums(x):
        return x.sum(), x.sum(0), x.sum(1), x.sum(2), x.sum((0, 2)), x.amax((0, 1)), x.softmax(1)

    check(sums, leaf(9, 130, 50, device=device), tolerance=1e-5)


@pytest.mark.parametrize("affine", [True, False])
def test_group_norm(affine, device):
    norm, compiled = torch.nn.GroupNorm(3, 12, affine=affine).to(device), None
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    for shape in (5, 12, 3, 7), (2, 12, 40, 7):
        x = (torch.randn(shape) + 3).to(device, memory_format=torch.channels_last)
        compiled = check(norm, x.requires_grad_(), compiled=compiled)
    check(norm, torch.randn(4, 12, device=device, requires_grad=True))
