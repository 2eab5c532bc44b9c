"""A step is the plain loop, whatever the caller, the model and the optimizer do."""

import contextlib
import copy
import dataclasses
import math
import os
import re
import signal
import warnings

import pytest
import shiplap
import torch
from shiplap._compile import api
from shiplap._runtime import execution
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import Pair, breaks, near, pair_of, plain, rows_of, watch_by_hooks


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("stance", ["force_eager", "eager_on_recompile"])
def test_it_trains_while_compiling_is_off(stance):
    pair = pair_of(max_grad_norm=0.1, microbatches=2)
    for _ in range(2):
        with torch.compiler.set_stance(stance):
            pair.run(1, rows_of)
            pair.run(1, lambda *_: (torch.ones(2, 3, 6),))
        pair.run(1, rows_of)
    pair.check_state()


def test_it_trains_while_dynamo_is_disabled(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    pair_of().run(2, rows_of)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_is_refused(mode):
    pair = pair_of()
    with mode(), pytest.raises(RuntimeError, match="no_grad"):
        pair.step(*rows_of(0))
    pair.run(1, rows_of)


@pytest.mark.filterwarnings("ignore:Anomaly", "ignore:Error detected")
def test_anomaly_mode_names_the_op():
    pair = pair_of(loss=lambda model, x: (model(x) * x).square().sum().sqrt())
    pair.run(1, rows_of)
    with torch.autograd.detect_anomaly():
        pair.run(1, rows_of)
        with pytest.raises(RuntimeError, match="PowBackward0.* nan"):
            pair.step(torch.zeros(8, 6))
    pair.run(1, rows_of)


def test_hooks_on_saved_tensors_see_them():
    pair, packed = pair_of(), []
    pair.run(1, rows_of)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        pair.step(*rows_of(0))
    assert packed


def hooked(model):
    model[0].bias.register_hook(lambda gradient: gradient * 2 + 1)
    return [optim.SGD(model.parameters(), 0.1)]


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("graph break at .*training.py", {"loss": breaks}),
        ("depends on data|graph break", {"loss": lambda m, x: m(x)[x > 0].mean()}),
        ("hook on the gradient of '0.bias'", {"optimizers_of": hooked}),
    ],
)
def test_what_is_not_one_graph_goes_through_autograd(words, options):
    pair = pair_of(max_grad_norm=0.1, strict=False, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        pair.run(4, rows_of)
    (told,) = [str(w.message) for w in said if "autograd" in str(w.message)]
    assert re.search(words, told)


@dataclasses.dataclass
class Encoded:
    states: torch.Tensor


@pytest.mark.filterwarnings("ignore:.*grad attribute")
def test_gradients_reach_what_was_computed_before_the_call():
    def prepare(model):
        model.scale = model[2].bias.exp()
        return (Encoded(model[0](*rows_of(0))),)

    loss = lambda model, batch: (batch.states @ model[2].weight * model.scale).sin().mean()
    pair = pair_of(loss=loss, strict=False)
    models = iter((pair.model, pair.reference) * 2)
    with pytest.warns(UserWarning, match="computed before the call"):
        pair.run(2, lambda *_: prepare(next(models)))
    strict = pair_of(loss=loss)
    with pytest.raises(ValueError, match="no gradient back"):
        strict.step(*prepare(strict.model))


def test_a_number_that_changes_at_each_step():
    def loss(model, x):
        model.calls = getattr(model, "calls", 0) + 1
        return plain(model, x) * sum(1 / (n + 1) for n in range(model.calls))

    pair = pair_of(loss=loss, strict=False)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        pair.run(8, rows_of)
        before = shiplap.stats().compiles
        pair.run(8, rows_of)
    assert shiplap.stats().compiles == before and len(said) == 1
    assert "calls" in str(said[0].message)


def test_weights_that_are_tied_and_untied_between_steps():
    pair = pair_of()
    pair.run(1, rows_of)
    kept = [model[2].weight for model in (pair.model, pair.reference)]
    for model in (pair.model, pair.reference):
        model[2].weight = model[0].weight
    pair.run(2, rows_of)
    pair.model[2].weight, pair.reference[2].weight = kept
    pair.run(1, rows_of)


@pytest.mark.filterwarnings("ignore:.*shares its memory")
def test_parameters_may_interleave_but_not_overlap():
    pair, memory = pair_of(strict=False), torch.randn(6, 12)
    pair.run(1, rows_of)
    for model, own in ((pair.model, memory), (pair.reference, memory.clone())):
        model[0].weight.data, model[2].weight.data = own[:, :6], own[:, 6:]
    pair.run(1, rows_of)
    pair.model[2].weight.data = memory[:, 5:11]
    with pytest.raises(ValueError, match="'2.weight' would be updated twice"):
        pair.step(*rows_of(0))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW])
def test_an_infinite_weight_stays(kind):
    model = nn.Linear(6, 4)
    model.bias.data[2] = -math.inf
    make = lambda model: [kind(model.parameters(), 0.1, weight_decay=0)]
    Pair(model, make, lambda model, x: model(x).softmax(-1)[:, 0].mean()).run(2, rows_of)


def test_the_state_has_its_parameters_strides():
    model = nn.Linear(6, 4)
    model.weight.data = model.weight.data.T.contiguous().T
    pair = Pair(model, lambda model: [optim.Adam(model.parameters(), 0.1, fused=True)], plain)
    pair.run(2, rows_of)
    for model, (optimizer,) in ((pair.model, pair.optimizers), (pair.reference, pair.eager)):
        model.zero_grad()
        plain(model, *rows_of(5)).backward()
        optimizer.step()
        model.zero_grad()
    pair.run(1, rows_of)


def test_a_loaded_momentum_of_zero_is_no_first_step():
    pair = pair_of(lambda model: [optim.SGD(model.parameters(), 0.5, 0.9, dampening=0.5)])
    for model, (optimizer,) in ((pair.model, pair.optimizers), (pair.reference, pair.eager)):
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    pair.run(2, rows_of)


def watch_all(optimizer, note):
    return register_optimizer_step_post_hook(
        lambda which, *_: note() if which is optimizer else None
    )


def wrap(optimizer, note):
    optim.lr_scheduler.StepLR(optimizer, 1)
    inner = optimizer.step
    optimizer.step = lambda: (note(), inner(), note())


@pytest.mark.parametrize("watch", [watch_by_hooks, watch_all, wrap])
def test_an_optimizers_hooks_see_what_the_plain_loops_do(watch):
    pair, seen, handles = pair_of(max_grad_norm=0.1), ([], []), []
    pair.run(1, rows_of)
    for model, (optimizer,), notes in zip(
        (pair.model, pair.reference), (pair.optimizers, pair.eager), seen
    ):
        note = lambda *_, p=model[0].weight, notes=notes: notes.append((p.clone(), p.grad.clone()))
        handles.append(watch(optimizer, note))
    try:
        pair.run(2, rows_of)
    finally:
        for handle in filter(None, handles):
            handle.remove()
    assert seen[0]
    near(*seen)
    pair.check_state()


class Doubled(optim.AdamW):
    def step(self):
        super().step()
        super().step()


@pytest.mark.parametrize("kind", [optim.Adafactor, Doubled])
def test_any_optimizer_runs_its_own_step(kind):
    make = lambda model: [kind(model[0].parameters()), optim.SGD(model[2].parameters(), 0.1, 0.9)]
    pair = pair_of(make, max_grad_norm=0.1)
    pair.run(3, rows_of)
    pair.check_state()


def test_a_loss_may_have_dimensions_of_size_one():
    pair_of(loss=lambda model, x: plain(model, x).reshape(1)).run(2, rows_of)


@pytest.fixture
def ctrl_c():
    """A job that a shell has put in the background ignores it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_ctrl_c_in_a_guard_is_not_lost(ctrl_c, monkeypatch):
    pair, stock = pair_of(), api.prepare
    pair.run(1, rows_of)

    def swallow():
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        stock()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(api, "prepare", swallow)
        pair.step(*rows_of(0))
    pair.run(1, rows_of)


def test_metrics_come_back_detached():
    pair = pair_of(loss=lambda m, x: (plain(m, x), m(x).argmax(-1), {"bias": m[0].bias * 1}))
    pair.run(2, rows_of)
    loss, _, more = pair.step(*rows_of(0))
    assert not loss.requires_grad and not more["bias"].requires_grad


@pytest.mark.parametrize("kind", [pytest.param(optim.Adam, marks=pytest.mark.gpu), optim.RMSprop])
def test_a_step_that_is_not_finite_is_left_out(kind, device):
    make = lambda model: [kind(model.parameters(), 0.01)]
    pair = pair_of(make, device=device, skip_nonfinite=True, max_grad_norm=math.inf)
    for bad in (math.nan, math.inf, math.nan):
        pair.step(torch.full((8, 6), bad, device=device))
        assert not pair.step.grad_norm.isfinite()
        pair.run(1, rows_of)
    assert pair.step.skipped == 3
    pair.check_state()


@pytest.mark.parametrize("pauses_before", [0, 1])
def test_ctrl_c_leaves_a_whole_step_or_none(pauses_before, ctrl_c, monkeypatch):
    """The run pauses once, just before the updates."""
    pair = pair_of()
    pair.run(1, rows_of)
    twin, proceed, calls = copy.deepcopy(pair.model), execution.Run.proceed, []

    def interrupted(run, until):
        calls.append(until)
        if len(calls) == pauses_before + 1:
            os.kill(os.getpid(), signal.SIGINT)
        proceed(run, until)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execution.Run, "proceed", interrupted)
        pair.step(*rows_of(1))
    moved = [not torch.equal(p, q) for p, q in zip(pair.model.parameters(), twin.parameters())]
    counts = {int(state["step"]) for state in pair.optimizers[0].state.values()}
    assert moved == [bool(pauses_before)] * 4 and counts == {1 + pauses_before}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
