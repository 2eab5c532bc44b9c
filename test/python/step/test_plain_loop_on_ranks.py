"""A step is the plain loop on several ranks too, whatever happens to it between steps."""

import copy
import functools
import io
import os
import warnings

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import assert_identical
from shiplap._runtime import communicator_for
from shiplap._torch.dtensor import from_part
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as checkpoints
from torch.distributed.tensor import DeviceMesh, Replicate
from torch.optim.swa_utils import AveragedModel
from training import (
    Pair,
    Tied,
    adam,
    breaks,
    muon,
    near,
    pair_of,
    plain,
    rows_of,
    through_a_file,
    tokens_of,
    watch_by_hooks,
)

OVERLAPPED = {"shard": True, "overlap_gather": True}


class WithSideLoss(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient.clamp(-0.01, 0.01) + 0.02


def inject(rank, size):
    make = lambda model: [optim.SGD(model.parameters(), 0.1)]
    loss = lambda model, x: WithSideLoss.apply(model(x)).sin().mean()
    pair_of(make, loss, ranks=size).run(2, rows_of, rank)


def test_a_backward_that_is_not_linear_gives_the_mean_of_the_ranks_gradients():
    ranks.run(inject, 2)


class Counts(nn.Linear):
    def __init__(self):
        super().__init__(6, 4)
        self.register_buffer("load", torch.zeros(4))
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        y = super().forward(x) + self.shift
        self.load += (y > 0).sum(0)
        return y.sin().mean()


def count(rank, size):
    model = Counts()
    step = shiplap.TrainingStep(model, adam(model))
    for number in range(3):
        (x,) = rows_of(number, rank)
        own = nn.functional.linear(x, model.weight, model.bias) + number
        if rank == 0:
            model.shift.data.fill_(number)
        near(step(x), own.sin().mean())
        near(model.load, (own > 0).sum(0).float())
        dist.all_reduce(model.load)
        model.load.zero_()


def test_each_rank_reads_its_own_buffers_and_starts_from_the_firsts():
    ranks.run(count, 2)


def mix(rank, size):
    """Rank 0 alone has a hook on the optimizer, and then rank 1 alone is not compiled."""
    warnings.simplefilter("ignore")
    pair, calls = pair_of(ranks=size, max_grad_norm=0.1, strict=False, **OVERLAPPED), []
    pair.run(1, rows_of, rank)
    with pair.optimizers[0].register_step_post_hook(lambda *_: calls.append(1)) as hook:
        if rank:
            hook.remove()
        pair.run(2, rows_of, rank)
    with torch.compiler.set_stance("force_eager" if rank else "default"):
        pair.run(2, rows_of, rank)
    pair.run(1, rows_of, rank)
    assert len(calls) == 2 * (rank == 0)
    assert_identical(pair.model.parameters())

    make = lambda model: [optim.Adafactor(model[0].parameters()), *adam(model[2])]
    pair = pair_of(make, breaks, ranks=size, shard=True, strict=False)
    for optimizers in (pair.optimizers, pair.eager):
        watch_by_hooks(optimizers[1], lambda *_: None)
    pair.run(3, rows_of, rank)
    assert_identical(pair.model.parameters())


def test_ranks_may_differ_in_hooks_and_modes():
    ranks.run(mix, 2)


def skip(rank, size):
    pair = pair_of(ranks=size, shard=True, skip_nonfinite=True)
    pair.step(torch.full((8, 6), torch.nan if rank else 1.0))
    pair.run(2, rows_of, rank)
    assert pair.step.skipped == 1


def test_all_ranks_skip_the_step_that_one_has_spoiled():
    ranks.run(skip, 2)


def resume(rank, size):
    pair = Pair(Tied(), muon, ranks=size, shard=True)
    run = lambda: pair.run(1, rank=rank, tolerance=2e-2)
    run()
    own = [through_a_file(optimizer.state_dict()) for optimizer in pair.optimizers]
    torch.save(own[1], file := io.BytesIO())
    dist.broadcast_object_list(box := [file.getvalue()])
    pair.optimizers[1].load_state_dict(torch.load(io.BytesIO(box[0]), weights_only=False))
    with pytest.raises(ValueError, match="share of rank 0, and this is rank 1"):
        run()
    with pytest.raises(ValueError, match="share of rank 0, and this is rank 1"):
        shiplap.TrainingStep(pair.model, pair.optimizers, shard=True)
    pair.optimizers[1].load_state_dict(own[1])
    run()

    options = checkpoints.StateDictOptions(full_state_dict=True)
    whole = checkpoints.get_optimizer_state_dict(pair.model, pair.optimizers, options=options)
    wanted = checkpoints.get_optimizer_state_dict(pair.reference, pair.eager)["state"]
    near({name: whole["state"][name] for name in wanted}, wanted, 2e-2)
    checkpoints.set_optimizer_state_dict(pair.model, pair.optimizers, whole, options=options)
    run()

    # In format version 2, one rank has all of a Muon matrix's state.
    for owner, state in enumerate(pair.optimizers[0].state.values()):
        whole = state["momentum_buffer"].full_tensor()
        mesh = DeviceMesh("cpu", torch.tensor([owner]), _init_backend=False)
        part = whole if rank == owner else torch.empty(0)
        state["momentum_buffer"] = from_part(part, mesh, (Replicate(),), whole.shape)
    run()


def test_sharded_state_resumes_as_the_same_run_or_is_refused():
    ranks.run(resume, 2)


def read_between_steps(rank, size):
    pair = pair_of(ranks=size, **OVERLAPPED)
    model, reference = pair.model, pair.reference
    average, (x,) = AveragedModel(model), rows_of(0)
    compiled = torch.compile(model, backend="eager")

    def averaged():
        average.n_averaged.zero_()
        average.update_parameters(model)
        return average.module

    def clamp():
        for parameter in (*model.parameters(), *reference.parameters()):
            parameter.data.clamp_(-0.2, 0.2)

    readers = [
        lambda: near(averaged().state_dict(), reference.state_dict()),
        lambda: near(copy.deepcopy(model).state_dict(), reference.state_dict()),
        lambda: near(through_a_file(model).state_dict(), reference.state_dict()),
        lambda: near(compiled(x), reference(x)),
        lambda: near(compiled(x), reference(x)),
        clamp,
    ]
    for read in readers:
        pair.run(2, rows_of, rank, after=lambda read=read: pair.count % 2 and read())
    kept = model.state_dict()
    pair.run(1, rows_of, rank, after=lambda: near(kept, reference.state_dict()))
    assert {type(parameter) for parameter in copy.deepcopy(model).parameters()} == {nn.Parameter}


def test_whatever_uses_the_parameters_waits_for_late_gathers():
    ranks.run(read_between_steps, 2)


def construct_between_steps(rank, size):
    pair = pair_of(ranks=size, **OVERLAPPED)
    weight, wanted = pair.model[2].weight, pair.reference[2].weight

    def differentiate():
        torch.as_tensor(weight, dtype=torch.float64).sum().backward()
        near(weight.grad, torch.ones(6, 6))
        weight.grad = None

    def take_memory():
        with pytest.raises(RuntimeError, match=r"Call step.finish\(\)"):
            torch.utils.dlpack.to_dlpack(weight)

    def read(construct):
        assert type(weight) is not nn.Parameter
        near(construct(weight).float(), wanted)

    constructors = [
        torch.tensor,
        torch.ones(1).new_tensor,
        functools.partial(torch.as_tensor, dtype=torch.float64),
        functools.partial(torch.asarray, copy=True),
        torch.Tensor,
    ]
    for use in (*(functools.partial(read, c) for c in constructors), differentiate, take_memory):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            pair.run(1, rows_of, rank, after=use)
    with torch.autocast("cpu"):  # Its cache refers to the weights.
        pair.model(*rows_of(0))
        pair.step(*rows_of(0))
        assert torch.equal(torch.asarray(weight, copy=True), weight)


def test_constructors_wait_for_late_gathers():
    ranks.run(construct_between_steps, 2)


def lose_a_rank(rank, size, kind, options):
    pair = pair_of(ranks=size, **options)
    pair.run(1, rows_of, rank)
    engine = type(communicator_for(dist.group.WORLD, ranks.device))
    start = engine.start
    if rank:
        engine.start = lambda self, sent: os._exit(0) if sent.kind == kind else start(self, sent)
    with pytest.raises(RuntimeError, match="rank 1"):
        pair.step(*rows_of(1))
        pair.step.finish()
    if kind == "all_gather":
        for saved in (pair.model.state_dict, pair.optimizers[0].state_dict):
            with pytest.raises(RuntimeError, match="half of it"):
                saved()
        pair.model.load_state_dict(pair.reference.state_dict())
    near(pair.model.state_dict(), pair.reference.state_dict())
    return "checked"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("all_reduce", {}),
        ("reduce_scatter", OVERLAPPED),
        ("all_gather", {"shard": True}),
        ("all_gather", OVERLAPPED),
    ],
    ids=str,
)
def test_a_lost_rank_leaves_no_half_step_to_be_saved(kind, options):
    assert ranks.run(lose_a_rank, 2, kind, options, check=False)[0] == "checked"


def convolve(rank, size):
    warnings.simplefilter("ignore")
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 4)
    )
    batch_of = lambda step, rank, _: (
        tokens_of(step, rank)[0][:4, :4].sin().expand(4, 3, 4, 4) * 1,
    )
    Pair(model, adam, plain, size, shard=True, strict=False).run(2, batch_of, rank)


def test_sharded_weights_that_get_symbolic_sizes():
    ranks.run(convolve, 2)
