"""`TrainingStep` on several ranks, whole and sharded."""

import copy
import os
import time

import gpt
import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import assert_identical
from shiplap._distributed import machine
from shiplap._distributed.control import control_of
from torch import nn
from training import (
    Pair,
    Tied,
    adamw,
    load,
    muon,
    near,
    rows_of,
    same_batches,
    save,
    tokens_of,
    with_many_buckets,
)

SHARDED = {"shard": True}
OVERLAPPED = {"shard": True, "overlap_gather": True}


def train(rank, size, optimizers_of, options):
    with_many_buckets()
    pair = Pair(Tied().to(ranks.device), optimizers_of, ranks=size, **options)
    pair.run(6, rank=rank, tolerance=2e-2 if optimizers_of is muon else 1e-4)
    assert_identical(parameter.contiguous() for parameter in pair.model.parameters())


@pytest.mark.parametrize(
    ("size", "optimizers_of", "options"),
    [
        pytest.param(2, adamw, {"max_grad_norm": 0.5, "microbatches": 2}, marks=pytest.mark.gpu),
        pytest.param(2, muon, SHARDED, marks=pytest.mark.gpu),
        pytest.param(2, adamw, OVERLAPPED, marks=pytest.mark.gpu),
        (3, muon, {**OVERLAPPED, "max_grad_norm": 0.5}),
        (3, adamw, {**SHARDED, "max_grad_norm": 0.5, "microbatches": 2}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_it_equals_one_process_that_has_every_batch(size, optimizers_of, options):
    ranks.run(train, size, optimizers_of, options)


def orthogonalise_after_unequal_batches(rank, size):
    """At these speeds, the link is busy beside other parts of the update on each rank."""
    control_of(dist.group.WORLD, ranks.device).link = {"latency": 1e-9, "bandwidth": 3e6}
    rates = {"flops": 1e9, "half_flops": 1e9, "bandwidth": 1e9, "launch": 1e-6}
    model = nn.Sequential(*(nn.Linear(96, 96, bias=False) for _ in range(3))).to(ranks.device)
    optimizer = torch.optim.Muon(model.parameters(), 0.01)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "measure", lambda *_: rates)
        step = shiplap.TrainingStep(model, optimizer, lambda m, x: m(x).square().mean())
        for _ in range(2):
            step(torch.randn((8, 2048)[rank], 96, device=ranks.device))
    assert_identical(model.parameters())


@pytest.mark.needs_gpu
def test_muon_gives_equal_bits_on_ranks_whose_schedules_differ():
    ranks.run(orthogonalise_after_unequal_batches, 2)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads, self.norm = nn.ModuleList(nn.Linear(6, 4) for _ in range(3)), nn.BatchNorm1d(6)

    def forward(self, x, head):
        return self.heads[head](self.norm(x)).sin().mean()


def take_branches(rank, size, options):
    def batch_of(step, rank, device):
        generator = torch.Generator().manual_seed(step + 9 * rank)
        return torch.randn(5, 6, generator=generator), rank * (step % 2)

    pair = Pair(Branches(), ranks=size, **options)
    pair.run(4, batch_of, rank)


@pytest.mark.parametrize("options", [{}, OVERLAPPED], ids=str)
def test_ranks_may_use_different_parameters(options):
    ranks.run(take_branches, 2, options)


def take_other_matrices(rank, size):
    model = nn.ModuleList(nn.Linear(6, 6 + 3 * at, bias=False) for at in range(3))
    loss = lambda model, x, head: model[head](x).sin().mean()
    make = lambda model: [torch.optim.Muon(model.parameters(), 0.01)]
    pair = Pair(model, make, loss, size, shard=True, max_grad_norm=0.1)
    pair.run(2, lambda step, rank, _: (*rows_of(step, rank), 2 * rank), rank, 2e-2)
    assert_identical(model.parameters())


def test_ranks_that_use_different_matrices_agree_on_who_updates_them():
    ranks.run(take_other_matrices, 2)


def overlap(rank, size, options):
    with_many_buckets()
    model = gpt.Gpt(32, 3, 32, 2)
    step = shiplap.TrainingStep(model, adamw(model), strict=True, **options)
    batch = *torch.randint(32, (2, 2, 16)), gpt.causal_mask(16, "cpu")
    step(*batch)
    with shiplap.record() as recording:
        step(*batch)
    events = sorted(recording.events, key=lambda event: event.begin)
    attention = [event for event in events if event.name.startswith("attention")]
    starts = [event for event in events if event.kind == "start"]
    assert sum(start.begin < attention[-1].begin for start in starts) > 2
    report = shiplap.explain(step, *batch)
    reduced = [b for b in report.buckets if not b.name.startswith("gather")]
    assert sum(b.bytes for b in reduced) == sum(p.nbytes for p in model.parameters())
    assert any("attention" in kernel.name for bucket in reduced for kernel in bucket.overlaps)
    if options:
        waits = [e for e in events if e.kind == "wait" and e.name.startswith("gather")]
        assert waits[0].begin < attention[0].begin < waits[-1].begin
        assert any(attention[0].end < wait.begin < attention[2].begin for wait in waits)


@pytest.mark.parametrize("options", [{}, OVERLAPPED], ids=str)
def test_collectives_run_beside_attention(options):
    ranks.run(overlap, 2, options)


def read_alone(rank, size):
    pair, (tokens,) = Pair(Tied(), ranks=size, **OVERLAPPED), tokens_of(0)
    model, compiled = pair.model, shiplap.compile(pair.model, strict=True)
    readers = [
        lambda: near(model(tokens), pair.reference(tokens)),
        lambda: near(model.up(torch.ones(16)), pair.reference.up(torch.ones(16))),
        lambda: near(compiled(tokens), pair.reference(tokens)),
        lambda: (pair.step.finish(), near(model.up.weight, pair.reference.up.weight)),
    ]
    for read in readers:
        pair.run(1, rank=rank, after=lambda read=read: rank or read())
    pair.step(tokens)
    model.load_state_dict(pair.reference.state_dict())
    pair.step.finish()
    near(model.state_dict(), pair.reference.state_dict(), 0)


def test_one_rank_reads_the_model_alone_while_it_is_gathered():
    ranks.run(read_alone, 2)


def write(rank, size, folder):
    pair = Pair(Tied(), muon, **SHARDED)
    pair.run(3, same_batches, tolerance=2e-2)
    save(folder, pair.model, pair.optimizers)
    states = (state for optimizer in pair.optimizers for state in optimizer.state.values())
    return sum(t.to_local().numel() for state in states for t in state.values() if t.dim())


def resume(rank, size, folder):
    """The reference is a stock optimizer that has loaded the same files."""
    pair = Pair(Tied(), muon, **SHARDED)
    load(folder, pair.model, pair.optimizers)
    load(folder, pair.reference, pair.eager)
    assert pair.eager[1].state[pair.reference.embedding.weight]["step"] == 3
    assert pair.eager[0].state[pair.reference.up.weight]["momentum_buffer"].all()
    pair.run(1, same_batches, tolerance=2e-3)
    # The stock optimizer's whole tensors load too.
    for ours, theirs in zip(pair.optimizers, pair.eager):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    pair.run(1, same_batches, tolerance=2e-3)


def test_the_state_is_shared_out_and_resumes_on_other_ranks(tmp_path):
    held = ranks.run(write, 2, tmp_path)
    assert max(held) < 0.51 * sum(held)
    ranks.run(resume, 3, tmp_path)


def differ(rank, size, how):
    model = nn.Linear(6, 3 + (how == "model" and rank))
    optimizer = torch.optim.SGD(model.parameters())
    options = {"shard": how == "options" and rank == 1}
    step = shiplap.TrainingStep(model, optimizer, lambda m, x: m(x).sum(), **options)
    step(torch.randn(4, 6))
    model.bias.requires_grad_(rank == 0)
    step(torch.randn(4, 6))


@pytest.mark.parametrize(
    ("how", "words"), [("model", "'weight' of"), ("options", "shard=True"), ("frozen", "'bias'")]
)
def test_every_rank_is_told_what_differs(how, words):
    for failure in ranks.run(differ, 2, how, check=False):
        assert failure.kind == "DisagreementError" and words in failure.message


def lose_a_rank(rank, size, how):
    model = nn.Linear(6, 3).to(ranks.device)
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(4, 6, device=ranks.device)
    step = shiplap.TrainingStep(model, optimizer, lambda m, x: m(x).sum())
    for _ in range(4):
        step(x).item()
    if rank == 1 and how == "died":
        os._exit(1)
    if rank == 1:
        return time.sleep(12)
    step(x)


@pytest.mark.parametrize("how", [pytest.param("died", marks=pytest.mark.gpu), "stalled"])
def test_a_lost_rank_is_an_error_that_names_it(how):
    failure, _ = ranks.run(lose_a_rank, 2, how, check=False, timeout=8 if how == "stalled" else 60)
    assert failure.kind == "CommunicationError"
    assert "in step 5" in failure.message and "no answer from rank 1" in failure.message
