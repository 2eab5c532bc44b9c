"""Whole attention models on two ranks, in strict mode."""

import copy
import os
import re
import socket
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
from shiplap import _runtime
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
        tokens = torch.randint(50, (2 + rank, length), generator=generator).to(ranks.device)
        return model(tokens, (tokens + 1) % 50, gpt.causal_mask(length, ranks.device))

    for step in range(steps):
        replicas.reference.load_state_dict(model.state_dict())
        replicas.zero_grad()
        replicas.backward(lambda *args, step=step: loss_of(*args, step))
        optimizer.step()
        assert_identical(model.parameters())
        with torch.no_grad():
            losses.append(loss_of(replicas.reference, 0, None, 1000).item())
    assert losses[-1] < losses[0]
    tokens = torch.zeros(2, 20, dtype=torch.long, device=ranks.device)
    report = shiplap.explain(replicas.model, tokens, tokens + 1, gpt.causal_mask(20, ranks.device))
    planned = [name for bucket in report.buckets for name in bucket.parameters]
    assert sorted(planned) == sorted(name for name, _ in model.named_parameters())
    assert max(bucket.bytes for bucket in report.buckets) <= 0.02 * 2**20
    assert any("attention" in kernel.name for kernel in report.buckets[0].overlaps)
    assert "lap.all_reduce_start" in report.ir and "Overlaps" in str(report)
    near, far = (report.predict(64, bandwidth, 5e-6) for bandwidth in (1e11, 1e6))
    assert near.compute <= near.step < far.step and "Modelled" in str(far)
    return [(bucket.name, bucket.bytes) for bucket in report.buckets]


@pytest.mark.gpu(slow=True)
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


def run_demo(*options, **environment):
    """What it prints, and the losses in that."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    launches = [(["--standalone", "--nproc-per-node", "2"], environment)]
    if torch.cuda.device_count() == 1 and "CUDA_VISIBLE_DEVICES" not in environment:
        # Two nodes then share the card.
        with socket.create_server(("127.0.0.1", 0)) as probe:
            nodes = ["--nnodes", "2", "--master-port", str(probe.getsockname()[1]), "--node-rank"]
        launches = [
            ([*nodes, str(rank)], environment | ranks.sharing_gpus(rank)) for rank in range(2)
        ]
    processes = [
        subprocess.Popen(
            [*torchrun, *flags, ROOT / "examples/train_gpt.py", *options],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for flags, variables in launches
    ]
    text = "".join(process.communicate()[0] for process in processes)
    assert not any(process.returncode for process in processes), text
    return text, list(map(float, re.findall(r"loss (\S+)", text)))


def test_the_demo_prints_buckets_and_a_falling_loss():
    text, (first, last) = run_demo("--steps", "30", CUDA_VISIBLE_DEVICES="")
    assert "KiB, beside" in text and last < 0.75 * first


@pytest.mark.needs_gpu
@pytest.mark.starts_program
def test_the_demo_on_gpus_follows_the_cpu(tmp_path):
    sizes = {"steps": 12, "batch": 2, "length": 48, "layers": 2, "width": 64, "heads": 1}
    options = [f"--{name}={size}" for name, size in sizes.items()] + ["--log-every=1"]
    checked = {"SHIPLAP_CHECK_KERNELS": "1", "SHIPLAP_CACHE_DIR": str(tmp_path / "cache")}
    text, losses = run_demo(*options, "--save", tmp_path / "{rank}.pt", **checked)
    _, wanted = run_demo(*options, CUDA_VISIBLE_DEVICES="")
    target = _runtime.target_for("cuda")
    assert f"kernels for {target}" in text and ("wgmma" in text) == (target == "sm_90a")
    # The CPU trains in float32, and bfloat16 has eight bits.
    assert losses == pytest.approx(wanted, rel=2**-8) and losses != wanted
    assert len(losses) == 12 and losses[-1] < losses[0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert all(weight.is_cuda for state in (first, second) for weight in state.values())
    assert all(torch.equal(first[name].cpu(), second[name].cpu()) for name in first)


@pytest.mark.slow
@pytest.mark.needs_gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_the_demo_survives_a_broken_wgmma(tmp_path):
    sizes = {"steps": 12, "batch": 2, "length": 48, "layers": 2, "width": 64, "heads": 1}
    options = [f"--{name}={size}" for name, size in sizes.items()] + ["--log-every=1"]
    checked = {"SHIPLAP_CHECK_KERNELS": "1", "SHIPLAP_CACHE_DIR": str(tmp_path)}
    text, losses = run_demo(*options, **checked, SHIPLAP_EMULATOR_BREAKS="wgmma")
    assert text.count("KernelWarning") == 2 and "Attention: fused, mma.sync" in text
    assert losses == pytest.approx(run_demo(*options)[1], rel=2**-8)
