"""Score functions whose gradient is not the derivative of their scalar code."""

import functools

import dense
import pytest
import shiplap
import sweeps
import torch
from torch import special
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x + 0.25).round()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 2)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return -grad * y, grad * x / 2


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


def without_gradients(s, t):
    with torch.no_grad():
        factor = (s * t).tanh()
    return s * factor + t * s.sin()


def three(s, t):
    return torch.stack([s, t * 1, 2 * s - t], -1)


# Each takes a score and an element of a learned table. Both are often exactly at a kink.
SCORES = {
    "detach": lambda s, t: s * s.detach().tanh() + t.detach() * s + t * s.data.cos(),
    "straight through": lambda s, t: s + ((s + 0.25).round() - s).detach() + t,
    "no_grad": without_gradients,
    "custom backward": lambda s, t: Rounded.apply(s) + Reversed.apply(s.sin(), t),
    "rectifiers": lambda s, t: F.relu(s) - F.relu6(2 * s) / 4 + F.leaky_relu(s - t, 0.25),
    "hard": lambda s, t: F.hardtanh(s + t) + F.hardswish(3 * s) / 8 + F.hardsigmoid(3 * s),
    "clamps": lambda s, t: s.clamp(-1, 1) + s.clamp_min(t) / 2 + (s + t).clamp_max(0) / 4,
    "tensor bounds": lambda s, t: s.clamp(t - 1, t) + s.clamp(t, -t) / 2,
    "pairs": lambda s, t: torch.fmax(s, t) + torch.fmin(s, -t) / 2 + torch.maximum(s, 2 * t) / 4,
    "ties": lambda s, t: three(s, t).amax(-1) + three(s, -t).amin(-1) / 2,
    "zero factors": lambda s, t: torch.xlogy(s, 2 + t.tanh()) + special.xlog1py(t, s * s),
    "norm": lambda s, t: torch.linalg.vector_norm(three(s, t), dim=-1) / 2,
    "softmax": lambda s, t: three(s, t).softmax(-1)[..., 0] + three(s, t).log_softmax(-1)[..., 1],
    "logsumexp": lambda s, t: three(s, t).logsumexp(-1),
}


def whole_numbers(device, *shape):
    return torch.randint(-1, 2, shape).to(device, torch.float32).requires_grad_()


def check(function, tensors, attend=shiplap.flex_attention):
    def fused(q, k, v, table):
        return attend(q, k, v, lambda s, b, h, i, j: function(s, table[i, j]), scale=0.5)

    def plain(q, k, v, table):
        scores = q @ k.mT * 0.5
        return function(scores, table.expand_as(scores)).softmax(-1) @ v

    dense.check(fused, plain, *tensors)


def operands(device):
    return [*(whole_numbers(device, 1, 2, 13, 8) for _ in "qkv"), whole_numbers(device, 13, 13)]


@pytest.mark.parametrize("name", sweeps.on_gpus_every(2, SCORES))
def test_gradients_are_those_of_autograd(device, name):
    for stance in ("default", "force_eager"):
        with torch.compiler.set_stance(stance):
            check(SCORES[name], operands(device))


@pytest.mark.parametrize("frozen", [(0,), (0, 1), (1, 2, 3)])
def test_a_custom_backward_holds_whatever_is_frozen(device, frozen):
    tensors = [x.requires_grad_(i not in frozen) for i, x in enumerate(operands(device))]
    check(SCORES["custom backward"], tensors)


@pytest.mark.parametrize("name", ["detach", "no_grad", "custom backward"])
def test_inside_a_compiled_function(device, name):
    check(SCORES[name], operands(device), shiplap.compile(shiplap.flex_attention, strict=True))


def test_inside_a_checkpoint(device):
    attend = functools.partial(checkpoint, shiplap.flex_attention, use_reentrant=False)
    check(SCORES["rectifiers"], operands(device), attend)


def test_under_anomaly_detection(device):
    with torch.autograd.set_detect_anomaly(True):
        check(SCORES["clamps"], operands(device))


def test_a_backward_that_is_not_linear_is_refused(device):
    q, k, v, _ = operands(device)
    with pytest.raises(RuntimeError, match="aten.clamp.* must be linear in its gradient"):
        shiplap.flex_attention(q, k, v, lambda s, b, h, i, j: Clipped.apply(s))
