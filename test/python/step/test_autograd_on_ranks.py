"""A step that is not one graph runs the wrapper's backward pass, and then its own update."""

import warnings

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from replicas import assert_identical
from shiplap._support.errors import FallbackWarning, OverlapWarning
from torch import nn, optim
from training import Pair, adam, breaks, near, plain, rows_of, with_many_buckets


def deep():
    layers = (layer for _ in range(4) for layer in (nn.Linear(6, 6), nn.Tanh()))
    return nn.Sequential(*layers).to(ranks.device)


def masked(model, x):
    return model(x)[x > 0].mean()


def hooked(model):
    model[0].bias.register_hook(lambda gradient: gradient * 2)
    return adam(model)


def overlap(rank, size, loss, optimizers_of, options):
    with_many_buckets()
    pair = Pair(deep(), optimizers_of, loss, size, strict=False, max_grad_norm=0.1, **options)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        pair.run(2, rows_of, rank)
    assert_identical(pair.model.parameters())
    if ranks.device.type == "cpu":
        with shiplap.record() as recording:
            pair.run(1, rows_of, rank)
        first = min(event.begin for event in recording.events if event.kind == "start")
        assert sum(e.kind == "matmul" and e.begin > first for e in recording.events) >= 2
        assert len(shiplap.explain(pair.step, *rows_of(0)).buckets[0].overlaps) >= 2
    return [str(w.message) for w in said if w.category in (FallbackWarning, OverlapWarning)]


@pytest.mark.parametrize(
    ("loss", "optimizers_of", "options"),
    [
        pytest.param(breaks, adam, {"shard": True}, marks=pytest.mark.gpu),
        (breaks, adam, {"shard": True, "overlap_gather": True, "skip_nonfinite": True}),
        (masked, adam, {}),
        (plain, hooked, {}),
    ],
    ids=["sharded", "late gathers", "size from data", "hook"],
)
def test_buckets_overlap_the_backward_pass(loss, optimizers_of, options):
    assert sum(map(len, ranks.run(overlap, 2, loss, optimizers_of, options))) == 1


def gather_in_other_modes(rank, size):
    """Rank 1 leaves out the head, whose bucket is so ready before the gather's backward pass."""
    with_many_buckets()
    warnings.simplefilter("ignore")

    def loss(model, x):
        y = torch.cat(differentiable.all_gather(model[:6](x)))
        return (y if rank else model[6:](y)).sin().mean()

    model, reference = deep(), deep()
    reference.load_state_dict(model.state_dict())
    step = shiplap.TrainingStep(model, optim.SGD(model.parameters(), 1), loss)
    for stance in ("default", "force_eager" if rank else "default"):
        with torch.compiler.set_stance(stance):
            step(*rows_of(0, rank))
        y = reference[:6](torch.cat([rows_of(0, r)[0] for r in range(size)]))
        ((reference[6:](y).sin().mean() + y.sin().mean()) / 2).backward()
        optim.SGD(reference.parameters(), 1).step()
        reference.zero_grad()
        near(model.state_dict(), reference.state_dict())


def test_buckets_follow_the_models_own_collectives():
    ranks.run(gather_in_other_modes, 2, timeout=60)


class Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(context, layer, x):
        context.layer, context.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(context, gradient):
        with torch.enable_grad():
            context.layer(context.x).backward(gradient)
        return None, context.x.grad


def unusual_gradients(rank, size):
    """One comes from a nested pass, one is sparse, and one is of a parameter outside the model."""
    model = nn.ModuleList([nn.Embedding(5, 6, sparse=True), nn.Linear(6, 6), nn.Linear(6, 6)])

    def optimizers_of(model):
        vars(model)["scale"] = nn.Parameter(torch.ones(()))
        return [optim.SGD([*model[:2].parameters(), model.scale], 0.5)]

    def loss(model, x):
        y = Recomputed.apply(model[1], model[0]((x[:, 0] > 0).long()) + x)
        return (model[2](y) * model.scale).sin().mean()

    pair = Pair(model, optimizers_of, loss, size, strict=False)
    with torch.compiler.set_stance("force_eager"):
        for number in range(2):
            pair.step(*rows_of(number, rank))
            pair.eager[0].zero_grad()
            sum(loss(pair.reference, *rows_of(number, r)) / size for r in range(size)).backward()
            pair.eager[0].step()
    near([model.scale, model.state_dict()], [pair.reference.scale, pair.reference.state_dict()])


def test_gradients_that_the_wrapper_would_refuse():
    ranks.run(unusual_gradients, 2)


def fail_once(rank, size):
    warnings.simplefilter("ignore")
    pair = Pair(deep(), adam, breaks, size, strict=False)
    pair.run(1, rows_of, rank)
    with pair.model[0].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        pair.step(*rows_of(0, rank))
    dist.barrier()
    pair.run(1, rows_of, rank)
    # The step leaves nothing behind that would change a backward pass of the user's.
    if rank == 0:
        plain(shiplap.compile(pair.model), *rows_of(0)).backward()
        wanted = torch.autograd.grad(plain(pair.reference, *rows_of(0)), pair.reference[0].weight)
        near(pair.model[0].weight.grad, wanted[0])


def test_an_error_in_the_backward_pass_changes_nothing():
    ranks.run(fail_once, 2)
