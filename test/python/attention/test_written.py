"""Attention that is written as matmuls around a softmax."""

import copy
import math
import random
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import shiplap
import spellings
import sweeps
import torch
from compare import assert_near, outputs_and_gradients
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def like_eager(function, *args, compiled=None, tolerance=1e-4):
    """In the same dtype, since how a mask rounds decides the rows that keep no key."""
    compiled = compiled or shiplap.compile(function, strict=True)
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    got, wanted = (outputs_and_gradients(f, args, {}, parameters) for f in (compiled, function))
    for kind, ours, theirs in zip(("output", "gradient"), got, wanted):
        for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
            assert a.dtype == b.dtype
            assert_near(a, b, tolerance, f"{kind} {index}", floor=0.1)
    return compiled


def attention_ops(report):
    return report.ir.count("= lap.attention_backward ")


@pytest.mark.parametrize("name", sweeps.every(7, spellings.FUSED))
def test_fused(name):
    function, ops = spellings.FUSED[name]
    args = spellings.inputs(function)
    like_eager(function, *args)
    report = shiplap.explain(function, *args)
    assert not report.unfused
    assert attention_ops(report) == ops
    assert not any("matmul" in k.name and k.flops >= 70 * 70 * 16 * 16 for k in report.kernels)


def heads_after_the_length(q, k, v):
    return (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).softmax(-1) @ v.transpose(1, 2)


def channels_first(q, k, v):
    return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q, k).softmax(-1), v)


@pytest.mark.parametrize(
    ("function", "shape"), [(heads_after_the_length, (3, 20, 2, 8)), (channels_first, (2, 8, 40))]
)
def test_heads_and_widths_that_were_taken_for_lengths(function, shape):
    args = [torch.randn(shape, requires_grad=True) for _ in range(3)]
    like_eager(function, *args)
    assert attention_ops(shiplap.explain(function, *args)) == 1


@pytest.mark.parametrize("name", sweeps.every(7, spellings.UNFUSED))
def test_left_alone(name):
    function, reason = spellings.UNFUSED[name]
    args = spellings.inputs(function)
    like_eager(function, *args)
    report = shiplap.explain(function, *args)
    (softmax,) = report.unfused
    assert reason in softmax.reason and "spellings.py:" in softmax.source
    assert softmax.reason in str(report) and not attention_ops(report)


@pytest.mark.parametrize("name", sweeps.every(27, spellings.FUSED))
def test_other_sizes_need_no_compile(name):
    function, compiled = spellings.FUSED[name][0], None
    for batch, length in (2, 70), (3, 135), (5, 205):
        before = shiplap.stats()
        compiled = like_eager(
            function, *spellings.inputs(function, batch, length), compiled=compiled
        )
    assert shiplap.stats() == before


@pytest.mark.parametrize(
    "name",
    sweeps.on_gpus_every(6, ["merged_heads", "tril", "sink", "masked_twice", "differential"]),
)
def test_in_bfloat16(name, device):
    function, ops = spellings.FUSED[name]
    args = spellings.inputs(function, dtype=torch.bfloat16, device=device)
    args[0] = (args[0].detach() / 4).requires_grad_()  # Eager PyTorch rounds large scores coarsely.
    like_eager(function, *args, tolerance=3e-2)
    assert attention_ops(shiplap.explain(function, *args)) == ops


def dropped(q, k, v, rate):
    return F.dropout((q @ k.mT).softmax(-1), rate) @ v


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_at_a_changing_rate(is_checkpointed):
    """With the identity for values, the output is the weights."""
    function = partial(checkpoint, dropped, use_reentrant=False) if is_checkpointed else dropped
    compiled = shiplap.compile(lambda *args: function(*args), strict=True)
    q, k = (torch.randn(2, 3, 64, 8, requires_grad=True) for _ in range(2))
    v = torch.eye(64).repeat(2, 3, 1, 1).requires_grad_()

    def check(rate):
        output = compiled(q, k, v, rate)
        assert abs((output == 0).float().mean() - rate) < 0.02
        same_draw = lambda q, k, v: (q @ k.mT).softmax(-1) * (output != 0) / (1 - rate) @ v
        like_eager(same_draw, q, k, v, compiled=lambda *_: output)

    for rate in (0.5, 0.25, 0.125):
        check(rate)
    assert attention_ops(shiplap.explain(compiled, q, k, v, 0.5)) == 1


class Block(nn.Module):
    """As nanoGPT writes it, with a soft cap that is learned."""

    def __init__(self):
        super().__init__()
        self.project, self.cap = nn.Linear(32, 96), nn.Parameter(torch.tensor(3.0))
        self.register_buffer("below", torch.ones(1, 1, 128, 128).tril())

    def forward(self, x):
        b, n, c = x.shape
        q, k, v = (t.view(b, n, 4, 8).transpose(1, 2) for t in self.project(x).split(c, 2))
        s = torch.tanh(q @ k.transpose(-2, -1) / self.cap) * self.cap
        weights = s.masked_fill(self.below[:, :, :n, :n] == 0, -math.inf).softmax(-1)
        return x + (weights @ v).transpose(1, 2).contiguous().view(b, n, c)


def test_equal_layers_in_a_training_step():
    ours = nn.Sequential(*(Block() for _ in range(4)))
    theirs, loss = copy.deepcopy(ours), lambda model, x: model(x[:, :-1]).square().mean()
    step = shiplap.TrainingStep(ours, torch.optim.SGD(ours.parameters(), 0.1), loss)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for length in (70, 100):
        x = torch.randn(2, length, 32)
        step(x)
        optimizer.zero_grad()
        loss(theirs, x).backward()
        optimizer.step()
    for a, b in zip(ours.parameters(), theirs.parameters()):
        assert_near(a, b, 1e-5)
    assert attention_ops(shiplap.explain(step, x)) == 4


def test_under_autocast():
    model, x = Block(), torch.randn(2, 70, 32)
    with torch.autocast("cpu", torch.bfloat16):
        like_eager(model, x, tolerance=3e-2)
        assert attention_ops(shiplap.explain(model, x)) == 1


def test_multihead_attention_whose_weights_are_dropped():
    layer, x = nn.MultiheadAttention(32, 4), torch.randn(70, 2, 32, requires_grad=True)
    function = lambda x: layer(x, x, x, key_padding_mask=x[..., 0].T > 1)[0]
    like_eager(function, x)
    assert attention_ops(shiplap.explain(function, x)) == 1


@pytest.mark.parametrize("name", sweeps.every(3, ["window", "buckets", "added_triu"]))
def test_nothing_has_an_element_for_each_pair(name):
    function = spellings.FUSED[name][0]
    with torch.device("meta"):
        args = spellings.inputs(function, 2, 4096, device="meta")
    assert max(k.bytes for k in shiplap.explain(function, *args).kernels) < 4096**2 * 1.5


def test_float64_is_left_alone():
    args = spellings.inputs(spellings.tril, dtype=torch.float64)
    like_eager(spellings.tril, *args, tolerance=1e-12)
    assert "float64" in shiplap.explain(spellings.tril, *args).unfused[0].reason


def random_attention(seed):
    """A chain of steps, in which masks of every depth meet scales, caps, sums and each other."""
    draw = random.Random(seed)

    def mask():
        return draw.choice(
            [
                lambda s, x: ~x["both"],
                lambda s, x: ~x["kept"][:, None, None],
                lambda s, x: ~x["kept"][:, None, :, None],
                lambda s, x: spellings.distance(s) < 0,
                lambda s, x: spellings.distance(s) <= 0,
                lambda s, x: spellings.distance(s).abs() > 66,
                lambda s, x: spellings.distance(s) % 3 == 1,
            ]
        )

    def step():
        hidden, factor = mask(), draw.choice([0.5, 2.0, 0.125])
        low = draw.choice([-math.inf, torch.finfo(torch.float32).min, -1e20, -(2.0**40)])
        fill = draw.choice([low, low, -1e4, -5.0])
        return draw.choice(
            [
                lambda s, x: s.masked_fill(hidden(s, x), fill),
                lambda s, x: torch.where(~hidden(s, x), s, fill),
                lambda s, x: s + torch.where(hidden(s, x), low, 0.0),
                lambda s, x: s - hidden(s, x).float() * 2.0**40,
                lambda s, x: s + x["added"],
                lambda s, x: s + x["bias"],
                lambda s, x: s - x["slopes"][:, None, None] * spellings.distance(s).abs() / 64,
                lambda s, x: s * factor,
                lambda s, x: s.clamp(min=fill),
                lambda s, x: torch.tanh(s / 4) * 4,
            ]
        )

    steps = [step() for _ in range(draw.randint(2, 4))]

    def attend(q, k, v, kept, both, added, bias, slopes):
        s = q @ k.mT / 4
        for each in steps:
            s = each(
                s, {"kept": kept, "both": both, "added": added, "bias": bias, "slopes": slopes}
            )
        return s.softmax(-1) @ v

    return attend


@pytest.mark.parametrize("seed", sweeps.every(40, range(80)))
def test_random_masks(seed):
    function = random_attention(seed)
    args = spellings.inputs(function, length=150)
    like_eager(function, *args)
    assert attention_ops(shiplap.explain(function, *args)) == 1


@pytest.mark.slow
def test_the_example(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["new_attention.py"])
    runpy.run_path(Path(__file__).parents[3] / "examples/new_attention.py", run_name="__main__")
    plain, forgetting = map(float, re.findall(r"loss (\S+)", capsys.readouterr().out))
    assert forgetting < plain


def test_what_is_detached_gets_no_gradient():
    """An optimizer leaves such a parameter alone, but decays one whose gradient is zero."""
    function = lambda q, k, v, bias: ((q @ k.mT).detach() + bias.detach().sin()).softmax(-1) @ v
    args = spellings.inputs(function)
    shiplap.compile(function, strict=True)(*args).sum().backward()
    assert [x.grad is None for x in args] == [True, True, False, True]


@pytest.mark.slow
def test_weights_that_are_read_far_below():
    def function(q, k, v):
        weights = far = (q @ k.mT).softmax(-1)
        for _ in range(1200):
            far = far.mT
        return weights @ v + far.sum()

    (softmax,) = shiplap.explain(function, *spellings.inputs(function)).unfused
    assert "read elsewhere" in softmax.reason
