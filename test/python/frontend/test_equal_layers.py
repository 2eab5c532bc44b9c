"""Equal layers are traced once, to the same effect as tracing each."""

import contextlib
import importlib
from unittest import mock

import pytest
import shiplap
import torch
import transformers
from compare import check
from shiplap._compile.equal_layers import stamping
from shiplap._support import cache
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

outline = importlib.import_module("shiplap._compile.equal_layers.outline")


@contextlib.contextmanager
def counting_copies():
    """Gives a list that gets each layer whose forward pass is a copy."""
    copied, replace = [], stamping._Copy.replace

    def spy(self, op):
        copied.extend([op] * (op.target is stamping.FORWARD))
        replace(self, op)

    with (
        mock.patch.object(stamping._Copy, "replace", spy),
        mock.patch.object(cache, "read", return_value=None),
    ):
        yield copied


class Layer(nn.Module):
    """Enough ops to be worth it, with a tensor constant, a score function and a shared input."""

    def __init__(self, slope=0.5):
        super().__init__()
        self.norm, self.qkv, self.slope = nn.LayerNorm(8), nn.Linear(8, 24), slope

    def attend(self, x, bias):
        q, k, v = self.qkv(self.norm(x)).view(1, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = flex_attention(q, k, v, lambda s, b, h, i, j: s + self.slope * (j - i))
        y = y.transpose(1, 2).reshape(x.shape) * torch.tensor([0.25])
        return (y.tanh() + bias).sin()

    def forward(self, x, bias):
        return x + self.attend(x, bias), None


class Writes(Layer):
    def forward(self, x, bias):
        return x.add_(self.attend(x.clone(), bias)), None


class Views(Layer):
    def forward(self, x, bias):
        y = x + self.attend(x, bias)
        return y, y[1:]


class Logs(Layer):
    """The second result gets no gradient, so neither does the gate."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(8))

    def forward(self, x, bias):
        return x + self.attend(x, bias), x * self.gate.sqrt()


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.bias = nn.ModuleList(layers), nn.Parameter(torch.randn(8))

    def forward(self, x):
        x, extras = x * 2, []
        for layer in self.layers:
            x, extra = layer(x, self.bias)
            extras += [] if extra is None else [extra.detach()]
        return x.sum(0), extras


def frozen(layer):
    return layer.requires_grad_(False)


@pytest.mark.parametrize(
    "layers, copies",
    [
        (lambda: [Layer(), Layer(), Layer(0.25), Layer(), frozen(Layer()), Layer()], 4),
        (lambda: [Writes() for _ in range(4)], 0),
        (lambda: [Views() for _ in range(4)], 0),
        (lambda: [Logs() for _ in range(4)], 0),
    ],
    ids=["some differ", "writes", "views", "unused output"],
)
def test_gradients_are_eagers(layers, copies, monkeypatch):
    def dense(q, k, v, score_mod):
        places = torch.arange(q.shape[2])
        return score_mod(q @ k.mT / 2, 0, 0, places[:, None], places).softmax(-1) @ v

    stock = flex_attention
    either = lambda *args: (stock if torch.compiler.is_compiling() else dense)(*args)
    monkeypatch.setitem(globals(), "flex_attention", either)
    with counting_copies() as copied:
        check(Stack(layers()), torch.randn(5, 8, requires_grad=True))
    assert len(copied) == copies


@pytest.mark.parametrize("checkpoints", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_same_kernels_and_the_same_dropout(checkpoints, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=4, vocab_size=31, attention_dropout=0.3, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(31, (2, 7))
    if checkpoints:
        model.gradient_checkpointing_enable()

    def step(ids):
        with torch.autocast("cpu", torch.bfloat16):
            return model(input_ids=ids, labels=ids, use_cache=False).loss

    def run():
        torch.compiler.reset()
        torch.manual_seed(1)
        with counting_copies() as copied, shiplap.record() as recording:
            gradients = torch.autograd.grad(shiplap.compile(step)(ids), model.parameters())
        return len(copied), len(recording.events), gradients

    copies, commands, gradients = run()
    monkeypatch.setattr(outline, "_FEWEST_LAYERS", 99)
    assert copies == 4
    torch.testing.assert_close(run(), (0, commands, gradients), rtol=0, atol=0)


def test_each_copy_keeps_its_modules_name_without_gradients_too():
    with counting_copies() as copied, torch.no_grad():
        report = shiplap.explain(Stack([Layer() for _ in range(4)]), torch.randn(5, 8))
    attention = [kernel.module for kernel in report.kernels if "attention" in kernel.name]
    assert len(copied) == 4 and attention == [f"layers.{n}" for n in range(4)]
