"""An exported step keeps a model's state as Python does, or the export is refused."""

import collections
import copy
import random
import re

import pytest
import shiplap
import torch
from modules import compile_ir
from tool_runs import launch
from torch import nn

calls = 0
pytestmark = pytest.mark.filterwarnings("ignore:the tensors that forward stores")


class Model(nn.Module):
    inherited = 0

    def __init__(self, code, **buffers):
        """`code` runs in forward, and may change `y`."""
        super().__init__()
        self.layer = nn.Linear(3, 3)
        for name, buffer in {"mean": torch.zeros(3), **buffers}.items():
            self.register_buffer(name, buffer)
        self.count, self.plain, self.lazy, self.flag = 0, torch.ones(3), None, True
        self.history, self.table = [], {"n": 1, "last": 0}
        self.pair, self.queue = [torch.ones(3), None], collections.deque([1.0, 2.0], 2)
        exec(f"def extra(self, x, y):\n  {code}\n  return y", globals(), scope := {})
        self.extra = scope["extra"]

    def forward(self, x):
        return self.extra(self, x, self.layer(x)).square().mean()


def step_of(model):
    return shiplap.TrainingStep(model, torch.optim.SGD(model.parameters(), lr=0.1))


@pytest.mark.parametrize(
    "code, name",
    [
        ("self.mean = 0.9 * self.mean + x.mean(0)", "mean"),
        ("self.mean = x.mean(0)", "mean"),
        ("self.plain = self.plain * 2", "plain"),
        ("self.count += 1; y = y * self.count", "count"),
        ("self.inherited += 1; y = y * self.inherited", "inherited"),
        ("self.new = getattr(self, 'new', 0) + 1; y = y * self.new", "new"),
        ("if not hasattr(self, 'first'): self.first = x.mean()", "first"),
        ("if self.lazy is None: self.lazy = x.mean(0)", "lazy"),
        ("if self.flag: self.flag = False; y = y * 2", "flag"),
        ("self.history.append(x.mean()); y = y - sum(self.history)", "history"),
        ("self.pair[0] = self.pair[0] + 1", "pair[0]"),
        ("self.table['n'] += 1", "table['n']"),
        ("self.table['m'] = self.table.get('m', 0) + 1", "table"),
        ("self.queue.append(self.queue[0] * 2)", "queue"),
        ("global calls; calls += 1; y = y * calls", "calls"),
    ],
)
def test_state_in_python_is_refused(tmp_path, code, name):
    model = Model(code)
    with pytest.raises(RuntimeError, match=f"{re.escape(name)}['`.]"):
        shiplap.export(step_of(model), tmp_path / "out", torch.randn(4, 3))
    assert not (tmp_path / "out").exists() and model.count == 0 and not model.mean.any()


def test_pythons_own_draws_are_refused(tmp_path):
    model = Model("pass")
    model.extra = lambda self, x, y: y * random.random()
    with pytest.raises(RuntimeError, match="would repeat one draw|it breaks at"):
        shiplap.export(model, tmp_path, torch.randn(4, 3))


def run_exported(folder, model, batches):
    """Three steps, on a rank for each batch."""
    shiplap.export(step_of(model), folder, batches[0])
    module = compile_ir((folder / "step.mlir").read_text())
    options = ["-i", folder / "state.safetensors", "--steps", "3"]
    return launch(folder, module, [{"x": x.cpu()} for x in batches], *options)


def run_in_python(model, batches):
    """As under DDP."""
    replicas = [model, *(copy.deepcopy(model) for _ in batches[1:])]
    for _ in range(3):
        for replica in replicas[1:]:
            replica.load_state_dict(model.state_dict())
        losses = [replica(x.clone()) for replica, x in zip(replicas, batches)]
        gradients = [
            torch.autograd.grad(y, [*r.layer.parameters()]) for y, r in zip(losses, replicas)
        ]
        for replica in replicas:
            for parameter, *terms in zip(replica.layer.parameters(), *gradients):
                parameter.data -= 0.1 * sum(terms) / len(terms)
    return [{"loss": loss, **r.state_dict()} for loss, r in zip(losses, replicas)]


def check(folder, model, batches):
    for got, wanted in zip(run_exported(folder, model, batches), run_in_python(model, batches)):
        assert isinstance(got, dict), got
        torch.testing.assert_close({name: got[name] for name in wanted}, wanted, check_device=False)


def test_state_that_needs_no_python(tmp_path):
    lines = [
        "self.mean += x.mean(0)",
        "self.plain *= 0.5",
        "self.last = self.table['last'] = self.pair[1] = y.detach()",
        "if self.flag: self.flag = False; y = y * 2; self.flag = True",
        "self.history.append(y); y = self.history.pop()",
        "if self.lazy is None: self.lazy = torch.arange(3.0)",
        "y = y * self.plain + self.mean + self.lazy + self.constants[0] + self.constants[4]",
    ]
    model, x = Model("\n  ".join(lines)), torch.randn(4, 3)
    model.constants = nn.ParameterList(torch.randn(3) for _ in range(12)).requires_grad_(False)
    with torch.no_grad():
        model(x)
    check(tmp_path, model, [x])


@pytest.mark.gpu
@pytest.mark.starts_program
def test_each_rank_keeps_its_batch_and_reads_rank_0s_buffer(tmp_path, device):
    model = Model("x.mul_(2); y = self.layer(x) - self.mean; self.mean.lerp_(x.mean(0), 0.5)")
    check(tmp_path, model.to(device), list(torch.randn(2, 4, 3, device=device)))


def test_a_choice_that_the_first_call_notes(tmp_path):
    model = Model("self.lazy = self.lazy or 'square'; y = y * y if self.lazy == 'square' else y")
    shiplap.export(model, tmp_path, torch.randn(4, 3))
    assert model.lazy is None
    check(tmp_path, model, [torch.randn(4, 3)])


def test_batch_norm_sends_no_statistics(tmp_path):
    model = Model("y = self.norm(y)")
    model.norm = nn.BatchNorm1d(3)
    shiplap.export(step_of(model), tmp_path, torch.randn(4, 3))
    assert "lap.broadcast_start" not in (tmp_path / "step.mlir").read_text()


@pytest.mark.parametrize("name", ["loss", "optimizer.steps", "random.seeds", "__metadata__"])
def test_a_buffer_with_a_name_that_the_step_uses(tmp_path, name):
    model = Model("y = torch.nn.functional.dropout(y)")
    *path, last = name.split(".")
    for part in path:
        model.add_module(part, nn.Module())
    model.get_submodule(".".join(path)).register_buffer(last, torch.zeros(2))
    with pytest.raises(ValueError, match=f"'{name}' itself"):
        shiplap.export(step_of(model), tmp_path, torch.randn(4, 3))


def test_a_buffer_or_an_argument_called_loss(tmp_path):
    model = Model("self.loss.copy_(y.detach().sum())", loss=torch.zeros(()))
    with pytest.raises(ValueError, match="'loss' itself"):
        shiplap.export(model, tmp_path, torch.randn(4, 3))
    model = Model("pass")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = shiplap.TrainingStep(model, optimizer, lambda model, x, loss: model(x) + loss)
    with pytest.raises(ValueError, match="'loss' itself"):
        shiplap.export(step, tmp_path, torch.randn(4, 3), torch.ones(()))


def test_a_hook_on_a_gradient_is_refused(tmp_path):
    model = Model("pass")
    model.layer.weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
    with pytest.raises(RuntimeError, match="hook on the gradient of 'layer.weight'"):
        shiplap.export(model, tmp_path, torch.randn(4, 3))
