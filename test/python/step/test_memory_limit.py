"""A step's peak memory, and the limit on it."""

import copy
import math
import re

import pytest
import ranks
import shiplap
import torch
import torch.nn.functional as F
from shiplap._runtime import memory
from shiplap._support.errors import MemoryLimitError
from torch import nn, optim
from training import Pair, adam, breaks, pair_of, rows_of

WIDTH = 32


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), dropout
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        q = torch.cat([-q[..., 8:], q[..., :8]], -1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=self.dropout)
        x = x + mixed.transpose(1, 2).flatten(2)
        return x + F.dropout(self.down(F.gelu(self.up(x))), self.dropout)


def transformer(dropout=0.0, layers=2):
    return nn.Sequential(nn.Embedding(11, WIDTH), *(Block(dropout) for _ in range(layers)))


def loss(model, tokens):
    return model(tokens).sin().mean()


def sgd(model):
    return [optim.SGD(model.parameters(), 0.1, momentum=0.9)]


def step_of(model, optimizers_of=sgd, **options):
    return shiplap.TrainingStep(model, optimizers_of(model), loss, strict=True, **options)


def tokens(length, device="cpu", rows=4):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(11, (rows, length), generator=generator).to(device)


def status(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(field)) * 1024


def held_by(step):
    """The bytes of the model and the state."""
    runner = step._runner
    states = [t for o in runner.optimizers.all for s in o.state.values() for t in s.values()]
    local = [getattr(t, "_local_tensor", t) for t in (*runner.optimizers.parameters, *states)]
    return sum(t.nbytes for t in local)


def allocated_by(step, batch):
    """The most that PyTorch's allocator has out for one more step, with what the step holds."""
    if batch.is_cuda:
        step._runner._replays = None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(batch)
        return torch.cuda.max_memory_allocated() - before + held_by(step) + batch.nbytes
    memory.cpu_workspace.shelf.clear()
    with torch.profiler.profile(profile_memory=True) as profile:
        step(batch)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    return int(changes.cumsum(0).max()) + held_by(step) + batch.nbytes


def test_the_peak_is_the_process_s_and_needs_no_memory_to_find():
    model, batch = transformer(), tokens(250, rows=96)
    step = step_of(model)
    step(batch)
    memory.cpu_workspace.shelf.clear()
    memory.return_free_pages()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status("VmRSS")
    step(batch)
    measured = status("VmHWM") - before + held_by(step)

    report = shiplap.explain(step_of(model.to("meta")), batch.to("meta"))
    assert report.peak_bytes == pytest.approx(measured, rel=0.1)
    for row in "Parameters", "Optimizer state", "Gradients", "Activations", r"  \*\.up":
        assert re.search(rf"^{row} +[\d.]+ [KM]iB$", str(report), re.MULTILINE)
    with pytest.raises(AttributeError, match="only for a TrainingStep"):
        _ = shiplap.explain(torch.sin, torch.ones(3)).peak_bytes


@pytest.mark.gpu
def test_a_limit_holds_and_changes_no_result_and_no_draw(device):
    model, batch = transformer(dropout=0.2).to(device), tokens(40, device)
    free = step_of(twin := copy.deepcopy(model))
    peak = shiplap.explain(free, batch).peak_bytes
    with pytest.raises(MemoryLimitError, match=r"the least .* is \d+ bytes") as refusal:
        step_of(model, memory_limit=1000)(batch)
    least = refusal.value.least
    limited = step_of(model, memory_limit=least)
    assert least < peak - 150_000

    results = []
    for step in free, limited:
        torch.manual_seed(1)
        results.append([step(batch), step(batch), torch.rand(2, device=device)])
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-7)
    assert allocated_by(free, batch) == pytest.approx(peak, rel=0.1)
    assert 0.9 * least < allocated_by(limited, batch) <= least


@pytest.mark.parametrize(
    "optimizers_of, options",
    [(sgd, {"microbatches": 2}), (lambda m: [optim.RMSprop(m.parameters(), 1e-3, eps=1e-2)], {})],
    ids=["microbatches", "a foreign optimizer"],
)
def test_a_longer_batch_is_planned_again(optimizers_of, options):
    limit = 1_600_000 // options.get("microbatches", 1) + 200_000
    pair = Pair(transformer(), optimizers_of, loss, memory_limit=limit, **options)
    lengths, compiles = [30, 40, 120, 125, 30], []
    batch_of = lambda step, *_: (tokens(lengths[step]),)
    pair.run(len(lengths), batch_of, after=lambda: compiles.append(shiplap.stats()))
    counts = [stats.compiles + stats.cache_hits for stats in compiles]
    assert counts[0] == counts[1] < counts[2] == counts[4]
    assert 0.8 * limit < allocated_by(pair.step, tokens(125)) <= limit
    with pytest.raises(MemoryLimitError):
        pair.step(tokens(1000))
    pair.step(tokens(30))


def train_on_ranks(rank, size, limit, options):
    pair = Pair(transformer(), sgd, loss, size, memory_limit=limit, **options)
    lengths = [(20, 80), (80, 20), (20, 20)]
    batch_of = lambda step, rank, device: (tokens(lengths[step % 3][rank], device),)
    pair.run(3, batch_of, rank)
    memory.cpu_workspace.shelf.clear()
    pair.step(tokens(80))
    held = len(memory.cpu_workspace.shelf.kept) + held_by(pair.step)
    with pytest.raises(MemoryLimitError, match="the least" if rank else "on rank 1, .* the least"):
        pair.step(tokens(900 if rank else 20))
    pair.step(tokens(20))
    return held, shiplap.explain(pair.step, tokens(80)).peak_bytes


def test_ranks_with_other_lengths_stay_together():
    limit, options = 1_400_000, {"shard": True, "overlap_gather": True}
    for held, peak in ranks.run(train_on_ranks, 2, limit, options):
        assert 0.5 * limit < held <= limit and peak <= limit


def test_a_step_that_is_not_one_graph_refuses_a_limit():
    pair = pair_of(adam, breaks, strict=False, memory_limit=1e9)
    for _ in range(2):
        with pytest.raises(MemoryLimitError, match=r"one graph.*a graph break.*training.py"):
            pair.step(*rows_of(0))
    torch.testing.assert_close(pair.model.state_dict(), pair.reference.state_dict())


def test_an_export_refuses_a_limit(tmp_path):
    with pytest.raises(ValueError, match="must have no memory_limit"):
        shiplap.export(pair_of(memory_limit=1e9).step, tmp_path, *rows_of(0))


@pytest.mark.parametrize("limit", [0, -5, 0.5, 1, math.nan, math.inf, "8GB", True])
def test_a_limit_is_a_number_of_bytes(limit):
    with pytest.raises((TypeError, ValueError), match="memory_limit must be a number of bytes"):
        pair_of(memory_limit=limit)


def test_running_out_of_memory_says_what_is_live():
    wide = lambda model, x: model(x.repeat(1, 1)).sin().mean()
    pair = pair_of(adam, wide)
    huge = torch.ones(1, 6).expand(2**38, 6)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)Activations +[\d,.]+ GiB.*memory_limit"):
        pair.step(huge)
    pair.run(1, rows_of)
