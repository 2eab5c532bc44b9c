"""Whole attention models on two ranks, in strict mode."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import dense
import gpt
import pytest
import ranks
import shiplap
import torch
from replicas import Replicas, assert_identical, batch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

ROOT = Path(__file__).parents[3]


def in_plain_pytorch(model):
    model = copy.deepcopy(model)
    for block in model.blocks:
        block.attention.attend = lambda q, k, v, mask, alibi=block.attention.alibi: dense.attention(
            q, k, v, alibi, mask.mask_mod
        )[0]
    return model


def train_gpt(rank, size, steps):
    model = gpt.Gpt(vocabulary=50, layers=2, width=32, heads=2)
    replicas = Replicas(model, in_plain_pytorch(model), strict=True, bucket_cap_mb=0.02)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []

    def loss_of(model, rank, cast, step):
        generator = torch.Generator().manual_seed(rank + size * step)
        length = 20 + 3 * rank
        tokens = torch.randint(50, (2 + rank, length), generator=generator)
        return model(tokens, (tokens + 1) % 50, gpt.causal_mask(length, "cpu"))

    for step in range(steps):
        replicas.reference.load_state_dict(model.state_dict())
        replicas.zero_grad()
        replicas.backward(lambda *args, step=step: loss_of(*args, step))
        optimizer.step()
        assert_identical(model.parameters())
        with torch.no_grad():
            losses.append(loss_of(replicas.reference, 0, None, 1000).item())
    assert losses[-1] < losses[0]
    tokens = torch.zeros(2, 20, dtype=torch.long)
    report = shiplap.explain(replicas.model, tokens, tokens + 1, gpt.causal_mask(20, "cpu"))
    planned = [name for bucket in report.buckets for name in bucket.parameters]
    assert sorted(planned) == sorted(name for name, _ in model.named_parameters())
    assert max(bucket.bytes for bucket in report.buckets) <= 0.02 * 2**20
    assert any("attention" in kernel.name for kernel in report.buckets[0].overlaps)
    assert "lap.all_reduce_start" in report.ir and "Overlaps" in str(report)
    near, far = (report.predict(64, bandwidth, 5e-6) for bandwidth in (1e11, 1e6))
    assert near.compute <= near.step < far.step and "Modelled" in str(far)
    return [(bucket.name, bucket.bytes) for bucket in report.buckets]


@pytest.mark.gpu
def test_a_gpt_has_the_gradients_of_one_process_and_stays_identical():
    first, second = ranks.run(train_gpt, 2, 20)
    assert first == second


class Alibi(nn.Module):
    """Its q and k are permuted views of one projection, and its score function is a method."""

    def __init__(self, heads, width):
        super().__init__()
        self.heads, self.attend = heads, flex_attention
        self.project_qk, self.project_v = (nn.Linear(width, n * heads * width) for n in (2, 1))
        self.register_buffer("alibi_bias", -torch.exp2(-torch.arange(1.0, heads + 1)))

    def score_mod(self, score, b, h, q_idx, kv_idx):
        return score + (q_idx - kv_idx) * self.alibi_bias[h]

    def forward(self, x):
        parts = (*self.project_qk(x).chunk(2, -1), self.project_v(x))
        q, k, v = (p.view(*x.shape[:2], self.heads, -1).permute(0, 2, 1, 3) for p in parts)
        return self.attend(q, k, v, score_mod=self.score_mod)


def alibi(rank, size):
    model = Alibi(3, 16)
    reference = copy.deepcopy(model)
    reference.attend = lambda *args, **options: dense.attention(*args, **options)[0]
    replicas = Replicas(model, reference, strict=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def loss_of(model, rank, cast, step):
        return model(cast(batch(rank + size * step, 80, 16).view(2, 40, 16))).square().sum()

    for step in range(20):
        replicas.reference.load_state_dict(model.state_dict())
        replicas.zero_grad()
        replicas.backward(lambda *args, step=step: loss_of(*args, step))
        optimizer.step()
        assert_identical(model.parameters())


@pytest.mark.gpu
def test_alibi_from_a_bound_method():
    ranks.run(alibi, 2)


def test_the_demo_prints_buckets_and_a_falling_loss():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command = [*torchrun, *options, ROOT / "examples/train_gpt.py", "--steps", "30"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert "KiB, beside" in result.stdout and last < 0.75 * first
