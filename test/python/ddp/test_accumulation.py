"""One copy of the gradients, however they accumulate."""

import contextlib
import gc
import time
import weakref
from unittest import mock

import pytest
import ranks
import shiplap
import sweeps
import torch
import torch.distributed as dist
from compare import widen
from replicas import Replicas, batch, mlp
from torch import nn
from torch.profiler import ProfilerActivity, profile

WIDTH, LAYERS = 512, 8
LAYER_BYTES = 4 * WIDTH * WIDTH


def loss_of(model, rank, cast=lambda x: x):
    return model(cast(batch(rank))).square().sum()


def accumulate(replicas, microbatches, loss_of=loss_of):
    for _ in range(microbatches - 1):
        with replicas.model.no_sync():
            loss_of(replicas.model, replicas.rank).backward()
        for rank in range(replicas.size):
            (loss_of(replicas.reference, rank, widen) / replicas.size).backward()
    replicas.backward(loss_of)


@contextlib.contextmanager
def allocations():
    """Gives a list, which ends up with the bytes held beyond those at the start, over time."""
    levels = [0]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield levels
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    for event in sorted(events, key=lambda event: event.start_ns()):
        levels.append(levels[-1] + event.nbytes())


def storages_of(model):
    return {p.grad.untyped_storage().data_ptr() for p in model.parameters()}


def one_copy(rank, size, set_to_none, microbatches):
    widths = [6, *[WIDTH] * (LAYERS + 1), 3]
    replicas = Replicas(mlp(*widths), gradient_as_bucket_view=True, bucket_cap_mb=1)
    model = replicas.model
    accumulate(replicas, microbatches)
    storages = storages_of(model)
    assert len(storages) == 1
    for _ in range(2):
        compiles = shiplap.stats().compiles  # One module overwrites gradients, and another adds.
        replicas.zero_grad(set_to_none)
        accumulate(replicas, microbatches)
        assert storages_of(model) == storages
        (memory,) = model._reducer.state.spare_memory.values()
        assert {memory.untyped_storage().data_ptr()} == storages
        del memory
    with allocations() as levels:
        model.zero_grad(set_to_none)
        for left in reversed(range(microbatches)):
            with model.no_sync() if left else contextlib.nullcontext():
                loss_of(model, rank).backward()
    assert 0 < max(levels) < 3 * LAYER_BYTES
    assert shiplap.stats().compiles == compiles


@pytest.mark.parametrize("set_to_none, microbatches", [(False, 1), (True, 3), (False, 3)])
def test_accumulating_needs_no_second_copy(set_to_none, microbatches):
    ranks.run(one_copy, 2, set_to_none=set_to_none, microbatches=microbatches)


class Tied(nn.Module):
    """Its table travels in pieces. The other layer is in a graph of its own."""

    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(3000, 24), mlp(6, 3)

    def forward(self, x, both):
        tokens = (x.abs() * 500).long()
        loss = (self.table(tokens) @ self.table.weight.T).square().mean()
        torch._dynamo.graph_break()
        return loss + self.layer(x).sum() if both else loss


def pieces_and_absent_gradients(rank, size):
    replicas = Replicas(Tied(), bucket_cap_mb=0.0625)
    for set_to_none, both in ((True, True), (False, True), (True, False), (False, True)):
        replicas.zero_grad(set_to_none)
        tied = lambda model, rank, cast=lambda x: x, both=both: model(cast(batch(rank)), both)
        accumulate(replicas, 3, tied)
        if both:
            for model in (replicas.model.module, replicas.reference):
                model.layer[0].bias.grad = None
            accumulate(replicas, 2, tied)


def the_users_memory_stays_theirs(rank, size):
    replicas = Replicas(mlp(), gradient_as_bucket_view=True)
    parameters = list(replicas.model.parameters())
    flat = torch.zeros(sum(p.numel() for p in parameters), device=ranks.device)
    for p, part in zip(parameters, flat.split([p.numel() for p in parameters])):
        p.grad = part.view_as(p)
    for _ in range(2):
        accumulate(replicas, 2)
        assert torch.equal(flat, torch.cat([p.grad.flatten() for p in parameters]))

    replicas.zero_grad()
    accumulate(replicas, 2)
    view, saved = parameters[0].grad.view(-1), parameters[1].grad
    before = saved.clone()
    parameters[1].grad = replicas.reference[0].bias.grad = None
    accumulate(replicas, 2)
    assert torch.equal(view, parameters[0].grad.view(-1)) and torch.equal(saved, before)

    del view, saved
    accumulate(replicas, 2)
    assert len(storages_of(replicas.model)) == 1


def by_hand_inside_no_sync(rank, size):
    replicas = Replicas(mlp())
    replicas.backward(loss_of)
    with replicas.model.no_sync():
        loss = loss_of(replicas.model, rank)
    got = torch.autograd.grad(loss, list(replicas.model.parameters()))
    local = loss_of(replicas.reference, rank, widen)
    wanted = torch.autograd.grad(local, list(replicas.reference.parameters()))
    torch.testing.assert_close(got, [gradient.float() for gradient in wanted])
    replicas.check()


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = mlp(), mlp()

    def forward(self, x, is_left):
        return (self.left if is_left else self.right)(x)


def a_pass_that_turns_out_synchronised(rank, size):
    def both(model, rank, cast):
        first = model(cast(batch(rank)), True).sum()
        with getattr(model, "no_sync", contextlib.nullcontext)():
            return first + model(cast(batch(rank)), False).sum()

    replicas = Replicas(Either())
    for set_to_none in (True, True, False):
        replicas.zero_grad(set_to_none)
        replicas.backward(both)
        replicas.backward(both)


def an_error_while_buckets_travel(rank, size):
    def fail(_):
        raise MemoryError

    replicas = Replicas(mlp())
    replicas.backward(loss_of)
    x = batch(rank).requires_grad_()
    x.register_hook(fail)
    loss = replicas.model(x).sum()
    run = shiplap._runtime.Module.run
    # Rank 0's buckets arrive only after it has cleared its gradients.
    late = lambda *args, **options: (time.sleep(0.2 * rank), run(*args, **options))[1]
    with mock.patch.object(shiplap._runtime.Module, "run", late), pytest.raises(MemoryError):
        loss.backward()
    if x.is_cuda:  # Autograd's thread is done with the failed pass once it has run another.
        torch.ones(1, device=ranks.device, requires_grad=True).sin().backward()
    replicas.zero_grad(set_to_none=False)
    dist.barrier()
    replicas.backward(loss_of)


def a_joined_rank_keeps_its_gradients(rank, size):
    model = shiplap.DistributedDataParallel(mlp())
    with model.join():
        for _ in range(1 + 2 * rank):
            loss_of(model, rank).backward()
        before = [p.grad.clone() for p in model.parameters()]
    assert all(torch.equal(p.grad, old) for p, old in zip(model.parameters(), before))


def a_steps_locals_die_with_it(rank, size):
    def step():
        loss = loss_of(model, rank)
        loss.backward()
        return weakref.ref(loss)

    model = shiplap.DistributedDataParallel(mlp())
    step()
    gc.disable()
    try:
        assert step()() is None
        with model.no_sync():
            assert step()() is None
    finally:
        gc.enable()


SCENARIOS = [
    a_steps_locals_die_with_it,
    pieces_and_absent_gradients,
    the_users_memory_stays_theirs,
    by_hand_inside_no_sync,
    a_pass_that_turns_out_synchronised,
    an_error_while_buckets_travel,
    a_joined_rank_keeps_its_gradients,
]


@pytest.mark.parametrize("function", sweeps.on_gpus_every(3, SCENARIOS))
def test(function):
    ranks.run(function, 2)
