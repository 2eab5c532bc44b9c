"""CUDA graphs: a step's own, and one that the user captures."""

import copy

import pytest
import ranks
import shiplap
import torch
from shiplap import _runtime
from shiplap._runtime import library
from torch import nn
from training import Pair, Tied, near, tokens_of

pytestmark = pytest.mark.needs_gpu


def count_runs(patch):
    runs, run = [], _runtime.Module.run
    patch.setattr(_runtime.Module, "run", lambda *a, **k: runs.append(1) or run(*a, **k))
    return runs


def replay(rank, size, device=None):
    device = device or ranks.device
    pair = Pair(Tied().to(device), ranks=size, max_grad_norm=1.0, shard=size > 1)

    def lower_the_rate():
        for optimizer in (*pair.optimizers, *pair.eager):
            optimizer.param_groups[0]["lr"] *= 0.9

    # Three lengths take turns, so every one is captured by the ninth step.
    pair.run(9, rank=rank, after=lower_the_rate)
    with pytest.MonkeyPatch.context() as patch:
        runs = count_runs(patch)
        pair.run(4, rank=rank, after=lower_the_rate)
        assert not runs
    batch = tokens_of(0, rank, device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pair.step(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_warm_step_is_replayed_with_new_batches_and_rates(device):
    replay(0, 1, device)


def test_collectives_are_replayed_too():
    ranks.run(replay, 2)


def test_a_replay_draws_the_dropout_that_a_run_would(device, monkeypatch):
    model, x = nn.Linear(8, 8).to(device), torch.randn(16, 8, device=device)
    loss = lambda model, x: nn.functional.dropout(model(x), 0.5).square().mean()
    step = shiplap.TrainingStep(model, torch.optim.SGD(model.parameters(), 0.0), loss)
    torch.manual_seed(1)
    with shiplap.record():  # It keeps the step from being replayed.
        direct = [step(x).item() for _ in range(4)]
    step(x)
    torch.manual_seed(1)
    runs = count_runs(monkeypatch)
    assert [step(x).item() for _ in range(4)] == direct and len(set(direct)) == 4 and not runs


def test_a_replay_reports_a_bad_index(device):
    pair, (tokens,) = Pair(Tied().to(device)), tokens_of(0, 0, device)
    for _ in range(3):
        pair.step(tokens)
    pair.step(tokens + 11)
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        pair.step(tokens)


def stall_inside_a_replay(rank, size):
    pair, batch = Pair(Tied().to(ranks.device), ranks=size), tokens_of(0)
    for _ in range(3):
        pair.step(*batch).item()
    with pytest.MonkeyPatch.context() as patch:
        if rank == 1:  # It agrees to the step, and then sends nothing.
            patch.setattr(torch.cuda.CUDAGraph, "replay", lambda _: None)
        pair.step(*batch).item()
    if rank == 0:
        library.check(library.load().shiplap_synchronize(ranks.device.index, None))


def test_a_rank_that_stalls_inside_a_replay_is_reported():
    failure, _ = ranks.run(stall_inside_a_replay, 2, check=False, timeout=15)
    assert "'the replayed step'" in failure.message and "no answer" in failure.message


def test_a_users_own_graph_around_a_compiled_model(device):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 1)).to(device)
    compiled, x = shiplap.compile(model, strict=True), torch.randn(4, 8, device=device)
    twin = shiplap.compile(copy.deepcopy(model))
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        compiled(x).sum().backward()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph):
        (loss := compiled(x).sum()).backward()
    for seed in range(2):
        x.copy_(torch.randn(4, 8))
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        twin.zero_grad()
        (wanted := twin(x).sum()).backward()
        near(loss, wanted)
        near([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
