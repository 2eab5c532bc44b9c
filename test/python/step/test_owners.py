"""With `shard=True`, each parameter of an optimizer that runs its own `step()` has one owner."""

import copy
import math
import warnings

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import assert_identical
from shiplap._step.twins import why_inseparable
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as checkpoints
from training import (
    Pair,
    Tied,
    load,
    near,
    pair_of,
    rows_of,
    same_batches,
    save,
    through_a_file,
    watch_by_hooks,
)


class Lion(optim.Optimizer):
    """Its state has a list and an int, as many optimizers outside PyTorch do."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr})

    def scale(self, parameter):
        return 1

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                if not state:
                    state.update(step=0, means=[torch.zeros_like(p)])
                state["step"] += 1
                change = state["means"][0].lerp_(p.grad, 1 / state["step"]).tanh()
                p.sub_(change * self.scale(p), alpha=group["lr"])


def gradients_of(optimizer):
    return [p.grad for g in optimizer.param_groups for p in g["params"] if p.grad is not None]


class Clipped(Lion):
    limit = 0.01

    def scale(self, parameter):
        norm = math.sqrt(sum(g.square().sum().item() for g in gradients_of(self)))
        return self.limit / max(norm, self.limit)


class SeldomClipped(Clipped):
    limit = 500


class ClippedAfterWarmUp(Clipped):
    def scale(self, parameter):
        return super().scale(parameter) if self.state[parameter]["step"] > 1000 else 1


class Adaptive(Lion):
    """As in Prodigy, one estimate for all parameters, which takes effect only later."""

    def step(self, closure=None):
        super().step()
        self.param_groups[0]["d"] = sum(g.abs().sum().item() for g in gradients_of(self))


class Noisy(Lion):
    def scale(self, parameter):
        return torch.rand(())


class ScheduleFree(Lion):
    def eval(self):
        for parameter, state in self.state.items():
            parameter.data.add_(state["means"][0])


class Lookahead(optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure=None):
        self.inner.step()


class Decays(Lion):
    def step(self, closure=None):
        super().step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.99)


class Counts(Lion):
    def step(self, closure=None):
        self.count = getattr(self, "count", 0) + bool(gradients_of(self))
        super().step()


class Twice(optim.AdamW):
    def step(self, closure=None):
        super().step()
        super().step()


class Eager(Lion):
    def __init__(self, parameters, lr):
        super().__init__(parameters, lr)
        for p in self.param_groups[0]["params"]:
            self.state[p] = {"step": 0, "means": [torch.zeros_like(p)], "scale": 2}

    def scale(self, parameter):
        return self.state[parameter]["scale"]


@pytest.mark.parametrize("kind", [Lion, Twice, Eager, optim.Adafactor])
def test_an_optimizer_that_treats_each_parameter_alone_is_sharded(kind):
    assert why_inseparable(kind(Tied().parameters(), 0.01)) == ""


@pytest.mark.parametrize(
    "kind",
    [
        Clipped,
        SeldomClipped,
        ClippedAfterWarmUp,
        Adaptive,
        Noisy,
        ScheduleFree,
        Lookahead,
        Decays,
        Counts,
    ],
)
def test_any_other_is_found_out_and_left_as_it_was(kind):
    model = Tied()
    optimizer, before = kind(model.parameters(), 0.0), copy.deepcopy(model.state_dict())
    seed = torch.get_rng_state()
    assert why_inseparable(optimizer)
    assert not optimizer.state and seed.equal(torch.get_rng_state())
    near(model.state_dict(), before, 0)


def test_an_optimizer_that_needs_a_closure_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match="LBFGS needs a closure"):
        shiplap.TrainingStep(model, optim.LBFGS(model.parameters()))


def elements_of(optimizer):
    leaves = torch.utils._pytree.tree_leaves(list(optimizer.state.values()))
    return sum(t.numel() for t in leaves if torch.is_tensor(t) and t.dim())


def own(rank, size, kinds):
    shares = []
    optim.AdamW([torch.zeros(1)])  # From now on, its `step` runs the hooks for a subclass too.
    for kind in kinds:
        make = lambda model, kind=kind: [kind(model.parameters(), 0.01)]
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            pair = pair_of(make, device=ranks.device, ranks=size, shard=True, max_grad_norm=0.1)
            pair.run(2, rows_of, rank)
        for (optimizer,) in (pair.optimizers, pair.eager):
            watch_by_hooks(optimizer, lambda *_: None)
        pair.run(1, rows_of, rank)
        assert_identical(pair.model.parameters())
        share = elements_of(pair.optimizers[0]) / elements_of(pair.eager[0])
        shares.append((share, sum("shard=True" in str(w.message) for w in said)))
        pair.optimizers[0].state_dict()
        pair.run(1, rows_of, rank)
    return shares


@pytest.mark.gpu
def test_each_rank_keeps_half():
    assert ranks.run(own, 2, [optim.RMSprop]) == [[(0.5, 0)]] * 2


def test_only_a_separable_optimizer_is_sharded_and_all_equal_the_plain_loop():
    *separable, coupled = zip(*ranks.run(own, 2, [Lion, Twice, optim.Adagrad, Clipped]))
    assert separable == [((0.5, 0), (0.5, 0))] * 3
    assert sorted(coupled) == [(1, 0), (1, 1)]


def foreign(model):
    matrices = [model.up.weight, model.down.weight, model.unused.weight]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [optim.Adafactor(matrices), Lion(others)]


def state_of(model, optimizers):
    options = checkpoints.StateDictOptions(full_state_dict=True)
    return checkpoints.get_optimizer_state_dict(model, optimizers, options=options)


def write(rank, size, folder):
    pair = Pair(Tied(), foreign, shard=True)
    pair.run(2, same_batches)
    save(folder, pair.model, pair.optimizers)
    whole = copy.deepcopy(state_of(pair.model, pair.optimizers))
    wanted = state_of(pair.reference, pair.eager)["state"]
    near({name: whole["state"][name] for name in wanted}, wanted)

    files = [through_a_file(optimizer.state_dict()) for optimizer in pair.optimizers]
    pair.optimizers[0].load_state_dict(pair.eager[0].state_dict() if rank else files[0])
    with pytest.raises(ValueError, match="on some ranks only"):
        pair.step(*same_batches(0, rank, "cpu"))
    for optimizer, file in zip(pair.optimizers, files):
        optimizer.load_state_dict(file)
    pair.run(1, same_batches)
    return copy.deepcopy(pair.model.state_dict())


def read(rank, size, folder):
    """The reference is a stock optimizer that has loaded the same files."""
    pair = Pair(Tied(), foreign, shard=True)
    load(folder, pair.model, pair.optimizers)
    load(folder, pair.reference, pair.eager)
    pair.count = 2
    pair.run(1, same_batches)
    return pair.model.state_dict()


def test_checkpoints_lose_nothing(tmp_path):
    wanted, _ = ranks.run(write, 2, tmp_path)
    for got in ranks.run(read, 3, tmp_path):
        near(got, wanted)


def save_alone(rank, size):
    pair = pair_of(lambda model: [Lion(model.parameters())], ranks=size, shard=True)
    pair.run(1, rows_of, rank)
    with pytest.raises(RuntimeError, match=r"every rank must call .* only rank 0 did"):
        pair.step(*rows_of(0)) if rank else pair.optimizers[0].state_dict()
    dist.barrier()


def test_one_rank_cannot_save_the_state_alone():
    ranks.run(save_alone, 2)


class Sometimes(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.late = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x, is_late=False):
        return (self.late(self.always(x)) if is_late else self.always(x)).sin().mean()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "make",
    [optim.AdamW, lambda ps: optim.SGD(ps, 0.1, 0.9, dampening=0.5), optim.NAdam, Lion],
    ids=["AdamW", "SGD", "NAdam", "Lion"],
)
def test_a_layer_that_has_never_run_resumes(make, tmp_path):
    first, second = (Pair(Sometimes(), lambda model: [make(model.parameters())]) for _ in range(2))
    first.run(2, rows_of)
    save(tmp_path, first.model, first.optimizers)
    first.check_state()
    load(tmp_path, second.model, second.optimizers)
    second.reference, second.eager = first.reference, first.eager
    second.run(2, lambda *args: (*rows_of(*args), True))
    second.check_state()
