"""CUDA graphs: a step's own, and one that the user captures."""

import contextlib
import copy
import ctypes
import os

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import assert_identical
from shiplap import _runtime
from shiplap._distributed.control import Control
from shiplap._runtime import library
from torch import nn
from torch.profiler import ProfilerActivity
from training import Pair, Tied, near, tokens_of

pytestmark = pytest.mark.needs_gpu


def count_calls(patch, owner, name):
    calls, function = [], getattr(owner, name)
    patch.setattr(owner, name, lambda *a, **k: calls.append(1) or function(*a, **k))
    return calls


def count_runs(patch):
    return count_calls(patch, _runtime.Module, "run")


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


class Forked(Tied):
    def forward(self, tokens, branch):
        loss = super().forward(tokens)
        if branch == "more parameters":
            return loss + self.unused.weight.square().sum()
        if branch == "fallback":
            return (
                loss
                * torch.linalg.inv(
                    self.up.weight[:2, :2].detach() * 0 + 2 * torch.eye(2, device=loss.device)
                ).sum()
            )
        return 2 * loss if branch == "same parameters" else loss


def follow(rank, size, lengths, branch=None, profiled=()):
    """Each rank has its row of `lengths`. The last one takes `branch` in every other step, and
    the first is under the profiler in the steps `profiled`. It gives a letter for each step: run
    directly, captured or replayed."""

    def batch_of(step, rank, device):
        generator = torch.Generator().manual_seed(100 * step + rank)
        tokens = torch.randint(11, (3, lengths[rank][step]), generator=generator).to(device)
        torch._dynamo.mark_dynamic(tokens, 1)
        return tokens, branch if rank == size - 1 and step % 2 else None

    pair, letters = Pair(Forked().to(ranks.device), ranks=size, strict=branch != "fallback"), ""
    for step in range(len(lengths[rank])):
        with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
            if rank == 0 and step in profiled:
                stack.enter_context(torch.profiler.profile(activities=[ProfilerActivity.CPU]))
            runs, replays = count_runs(patch), count_calls(patch, torch.cuda.CUDAGraph, "replay")
            pair.run(1, batch_of, rank)
            letters += "d" if not replays else "c" if runs else "r"
    assert_identical(parameter.contiguous() for parameter in pair.model.parameters())
    return letters


@pytest.mark.parametrize(
    ("lengths", "options", "wanted"),
    [
        ([[6, 6, 6, 5, 6, 5, 6, 5, 6, 6], [6, 6, 5, 5, 6, 5, 5, 5, 5, 6]], {}, "ddddcccrrr"),
        ([[4] * 9, [4, 4, 4, 4, 400, 4, 4, 400, 400]], {}, "ddcrdcrcr"),
        ([[4] * 8] * 2, {"branch": "same parameters"}, "ddddccrr"),
        ([[4] * 8] * 2, {"branch": "more parameters"}, "ddddccrr"),
        ([[4] * 8] * 2, {"branch": "fallback"}, "ddddcdrd"),
        ([[4] * 7] * 2, {"profiled": [2, 5]}, "dddcrdr"),
    ],
    ids=[
        "independent lengths",
        "one long batch",
        "a branch",
        "a branch with parameters",
        "a fallback",
        "one profiler",
    ],
)
def test_ranks_that_differ_capture_and_replay_together(lengths, options, wanted):
    assert ranks.run(follow, 2, lengths, **options) == [wanted] * 2


def outlast_the_tables(rank, size):
    lengths = [[4] * 17, [9, 9, 9, 8, 7, 6, 5, 4, 9, 8, 8, 8, 8, 7, 7, 7, 9]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shiplap._step.replay, "_MOST_GRAPHS", 2)
        patch.setattr(shiplap._step.replay, "_MOST_REMEMBERED", 3)
        return follow(rank, size, lengths)


def test_ranks_stay_together_when_their_tables_are_full():
    first, second = ranks.run(outlast_the_tables, 2)
    assert first == second and first.count("c") == 2 and first.endswith("rdddr")


def count_exchanges(rank, size):
    pair = Pair(Tied().to(ranks.device), ranks=size)
    pair.run(9, rank=rank)
    with pytest.MonkeyPatch.context() as patch:
        calls = [count_calls(patch, Control, name) for name in ("maximum", "table")]
        pair.run(3, rank=rank)
    return list(map(len, calls))


def test_ranks_agree_on_a_replay_in_the_steps_one_exchange():
    assert ranks.run(count_exchanges, 2) == [[3, 0]] * 2


def register_by_choice(rank, size):
    os.environ["NCCL_GRAPH_REGISTER"] = "1"
    pair, batch = Pair(Tied().to(ranks.device), ranks=size), tokens_of(0)
    for _ in range(3):
        pair.step(*batch).item()  # Or a rank could fail while the other is a step behind.


@pytest.mark.needs_emulator
def test_the_users_own_setting_stands_and_an_error_has_nccls_reason():
    for failure in ranks.run(register_by_choice, 2, check=False):
        assert "NCCL_GRAPH_REGISTER is not 0" in failure.message


def connect_with_a_limit(rank, size, limit):
    options = dist.ProcessGroupNCCL.Options()
    unset = options.config.max_ctas
    options.config.max_ctas = limit or unset
    group, model = dist.new_group(pg_options=options), nn.Linear(4, 4).to(ranks.device)
    dist.all_reduce(model.bias.detach(), group=group)
    latest = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "shiplapEmulatorLatestMaxCtas")
    latest.value = 0
    with pytest.MonkeyPatch.context() as patch:
        through_the_group = count_calls(patch, dist, "all_reduce")
        step = shiplap.TrainingStep(model, torch.optim.SGD(model.parameters()), process_group=group)
    assert latest.value == (limit or unset)
    assert step._runner.peers.communicator.started and not through_the_group


@pytest.mark.needs_emulator
@pytest.mark.parametrize("limit", [None, 1])
def test_the_graphs_communicator_has_the_groups_options_and_is_the_one_timed(limit):
    ranks.run(connect_with_a_limit, 2, limit)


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
