"""A Python number that changes at each step takes a few compiles, or one warning and PyTorch."""

import copy
import warnings

import dense
import pytest
import shiplap
import torch
from compare import assert_near, check
from shiplap._compile.api import Captured
from shiplap._compile.backend import Backend
from shiplap._compile.changing_numbers import ChangingNumberError
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

RATES = [0.05 * step for step in range(1, 9)]


@pytest.fixture
def graphs(monkeypatch):
    """Gets each graph that Dynamo hands over, and that is traced to its end."""
    seen, stock = [], Backend.wrap
    monkeypatch.setattr(Backend, "wrap", lambda *args: seen.append(args[1]) or stock(*args))
    return seen


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, lambda: nn.Dropout(inplace=True)])
def test_a_scheduled_dropout(kind, graphs, device):
    model = nn.Sequential(nn.Softplus(), kind())
    compiled = shiplap.compile(model, strict=True)
    x = torch.ones(60, 50, 4, device=device, requires_grad=True)
    for model[1].p in RATES:
        y = compiled.train()(x)
        kept, scale = y != 0, 1 / (1 - model[1].p)
        assert kept.float().mean().item() == pytest.approx(1 - model[1].p, abs=0.04)
        assert (kept == kept[..., :1]).all() == (kind is nn.Dropout1d)
        torch.testing.assert_close(y, F.softplus(x) * kept * scale)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], x.sigmoid() * kept * scale)
        torch.testing.assert_close(compiled.eval()(x), F.softplus(x))
    assert len(graphs) <= 4


ATTENTIONS = {
    "stock": lambda: shiplap.compile(
        lambda q, k, v, p: F.scaled_dot_product_attention(q, k, v, dropout_p=p), strict=True
    ),
    "own": lambda: lambda q, k, v, p: shiplap.scaled_dot_product_attention(q, k, v, dropout_p=p),
    "flex": lambda: lambda q, k, v, p: shiplap.flex_attention(q, k, v, dropout_p=p),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "kind, dtype", [("stock", torch.float32), ("own", torch.bfloat16), ("flex", torch.float32)]
)
def test_a_scheduled_dropout_of_attention(kind, dtype, graphs, device):
    def seeded(q, k, v):
        torch.manual_seed(1)
        return attend(q, k, v, rate)

    attend, (q, k, v) = ATTENTIONS[kind](), dense.inputs(device, 2, 2, 64, 64, dtype=dtype)
    identity = torch.eye(64).to(v).expand_as(v).clone().requires_grad_()
    for rate in RATES[::2]:
        kept = seeded(q, k, identity) != 0
        assert kept.float().mean().item() == pytest.approx(1 - rate, abs=0.02)
        plain = lambda q, k, v: dense.attention(q, k, v, kept=kept.to(q) / (1 - rate))[0]  # noqa: B023
        dense.check(seeded, plain, q, k, v)
    assert not attend(q, k, v, 1.0).any()
    assert len(graphs) == 2


def test_a_schedule_for_every_layer_of_a_transformer(graphs):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 4)
    compiled, x = shiplap.compile(model, strict=True), torch.randn(3, 5, 8)
    for rate in (1e-9, 2e-9, 3e-9, 4e-9, 5e-9, 6e-9):
        for layer in model.layers:
            layer.dropout.p = layer.dropout1.p = layer.dropout2.p = layer.self_attn.dropout = rate
        check(model, x, compiled=compiled, tolerance=1e-3)
    assert len(graphs) == 2


def test_equal_layers_each_read_their_own_changing_float(graphs):
    class Layer(nn.Linear):
        def forward(self, x):
            for _ in range(6):
                x = super().forward(x).tanh() * self.gain
            return x

    model, compiled = nn.Sequential(*(Layer(3, 3) for _ in range(4))), None
    for rate in RATES[:4]:
        for depth, layer in enumerate(model):
            layer.gain = 1 + rate * (depth + 1)
        compiled = check(model, torch.randn(2, 3), compiled=compiled)
    assert len(graphs) == 2


LABELS = torch.tensor([1, 0, -100, 3, 2, 2])
FUNCTIONS = {
    "smoothing": lambda x, p: F.cross_entropy(x, LABELS, label_smoothing=p),
    "weighted smoothing": lambda x, p: F.cross_entropy(
        x, LABELS, x[0].detach().abs(), reduction="none", label_smoothing=p
    ),
    "clamp": lambda x, p: x.clamp(1 - 3 * p, 2) + torch.clip(x, max=p),
    "lerp and pow": lambda x, p: x.lerp(x.abs() ** p, p).masked_fill(x > 1, p),
    "alpha": lambda x, p: x.sin().add_(x, alpha=1 - p).div_(1 + p),
    "checkpoint": lambda x, p: checkpoint(F.dropout, x.sin(), p * 1e-9, use_reentrant=False),
    "drop path": lambda x, p: x * x.new_empty(6, 1).bernoulli_(1 - p * 1e-9),
    "slope": lambda x, p: F.leaky_relu(x, p),
    "scale": lambda x, p: F.scaled_dot_product_attention(x, x, x, scale=p),
    "branch": lambda x, p: x.sin() if p < 10 else x,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_float_becomes_an_input(name, graphs):
    compiled, x = None, torch.randn(6, 4, requires_grad=True)
    for rate in RATES:
        compiled = check(FUNCTIONS[name], x, rate, compiled=compiled)
    assert len(graphs) == 2


def test_a_scheduled_smoothing_keeps_the_loss_head(graphs):
    loss = lambda x, w, y, p: F.cross_entropy(F.linear(x, w), y, label_smoothing=p)
    x, w = torch.randn(6, 8, requires_grad=True), nn.Parameter(torch.randn(4096, 8))
    compiled = None
    for rate in RATES[:4]:
        compiled = check(loss, x, w, LABELS, rate, compiled=compiled)
    assert len(graphs) == 2
    result = compiled(x, w, LABELS, 0.3)
    assert (6, 4096) not in [tensor.shape for tensor in result.grad_fn.saved_tensors]


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1, self.calls / 100) + global_step


global_step = 0


def test_counters_become_inputs(graphs):
    global global_step
    model = nn.Sequential(*(Counting(3, 3) for _ in range(6)))
    reference, compiled = copy.deepcopy(model), shiplap.compile(model, strict=True)
    x = torch.randn(2, 3)
    for global_step in range(12):  # noqa: B007
        torch.testing.assert_close(compiled(x), reference(x))
    assert model[5].calls == 12 and len(graphs) <= 4


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(3, 3), nn.LayerNorm(3)

    def forward(self, x):
        return self.norm(self.linear(x))


def test_a_number_that_must_be_a_constant_gets_one_warning_until_it_settles(graphs):
    model, x = Normalised(), torch.randn(2, 3)
    compiled = shiplap.compile(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(300):
            model.norm.eps = 1 + step / 100
            torch.testing.assert_close(compiled(x), model(x))
        assert len(graphs) == 4
        for _ in range(20):
            with shiplap.record() as recording:
                check(model, x, compiled=compiled)
    assert recording.events and len(graphs) == 5
    (warning,) = caught
    assert "`model.norm.eps`" in str(warning.message)
    assert "test_changing_numbers.py" in str(warning.message)


def repeat(x, times):
    for _ in range(times):
        x = x.sin()
    return x


@pytest.mark.filterwarnings("ignore:.*`times`")
def test_values_that_take_turns_all_get_graphs(graphs):
    compiled, x = shiplap.compile(repeat), torch.randn(3)
    for times in [1, 2, 3, 4, 5, 6] * 3:
        torch.testing.assert_close(compiled(x, times), repeat(x, times))
    assert len(graphs) == 6


def test_a_whole_graph_names_the_number():
    captured, x = Captured(Backend(None), whole=True), torch.randn(3)
    with pytest.raises(ChangingNumberError, match="`times` at .*test_changing_numbers.py"):
        for times in range(1, 6):
            captured.call(repeat, (x, times), {})
    torch.testing.assert_close(captured.call(repeat, (x, 2), {}), repeat(x, 2))


def test_layers_that_differ_are_no_changing_number():
    class Layer(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return repeat(x, self.times)

    model = nn.Sequential(*(Layer() for _ in range(6)))
    for times, layer in enumerate(model, 1):
        layer.times = times
    compiled, x = shiplap.compile(model), torch.randn(3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for grad in (True, False, True):
            with torch.set_grad_enabled(grad):
                torch.testing.assert_close(compiled(x), model(x))


def test_flex_attention_still_trains_when_the_rest_runs_in_pytorch():
    q = torch.randn(1, 1, 5, 8, requires_grad=True)
    compiled = shiplap.compile(lambda q, times: flex_attention(repeat(q, times), q, q))
    with pytest.warns(UserWarning, match="`times`"):
        for times in range(1, 7):
            got = compiled(q, times)
    wanted = dense.attention(repeat(q, times), q, q)[0]
    assert_near(*(torch.autograd.grad(y.square().sum(), q)[0] for y in (got, wanted)), 1e-4)
