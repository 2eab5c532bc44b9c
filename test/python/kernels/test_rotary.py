"""Rotary embeddings that are written with complex numbers."""

import pytest
import shiplap
import torch
from compare import assert_near, check, outputs_and_gradients


def rotate(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def from_angles(x, angles, table):
    return rotate(x, (torch.polar(torch.ones_like(angles), angles) * 1.5)[: x.shape[1], None])


def from_a_table(x, angles, table):
    return rotate(x, table[: x.shape[1]].view(1, x.shape[1], 1, -1).conj())


def from_positions(x, angles, table):
    turns = (torch.complex(angles.cos(), angles.sin()) * table * 1j)[
        torch.arange(x.shape[1], device=x.device) // 2
    ]
    return rotate(x.transpose(1, 2).contiguous(), turns)


@pytest.mark.parametrize(
    "function", [pytest.param(from_angles, marks=pytest.mark.gpu), from_a_table, from_positions]
)
def test_they_need_no_fallback(function, device):
    angles, compiled = torch.randn(20, 4, device=device), shiplap.compile(function, strict=True)
    table = torch.randn(20, 4, dtype=torch.complex64).to(device)
    for length in (7, 12):
        args = torch.randn(2, length, 3, 8, device=device, requires_grad=True), angles, table
        got, wanted = (outputs_and_gradients(f, args, {}, []) for f in (compiled, function))
        for ours, theirs in zip(got, wanted):
            assert_near(ours[0], theirs[0], 1e-6)


def test_a_saved_conjugate_of_an_input_keeps_its_sign(device):
    def multiply(x, y):
        return torch.view_as_real(torch.view_as_complex(x) * torch.view_as_complex(y))

    check(multiply, *(torch.randn(5, 6, 2, device=device, requires_grad=True) for _ in range(2)))
