"""The sm_90a kernels, and what ptxas and the emulator's counters say of every GPU kernel."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import dense
import gpt
import pytest
import shiplap
import sweeps
import torch
from modules import NATIVE
from torch.nn.attention.flex_attention import create_block_mask

PTXAS = Path(__file__).parents[3] / ".venv/cuda/bin/ptxas"


def causal(b, h, i, j):
    return i >= j


def variant(name, device, length):
    """A score function, a mask function and a dropout rate."""
    slopes = torch.tensor([0.25, 0.03125], device=device)
    document = torch.arange(length, device=device) // 100
    return {
        "plain": (None, None, 0),
        "causal": (None, causal, 0),
        "alibi": (lambda s, b, h, i, j: s + (j - i) * slopes[h], causal, 0),
        "window": (None, lambda b, h, i, j: (i >= j) & (i - j < 90), 0),
        "document": (None, lambda b, h, i, j: document[i] == document[j], 0),
        "softcap": (lambda s, b, h, i, j: 20 * torch.tanh(s / 20), None, 0),
        "dropout": (None, causal, 0.1),
    }[name]


def attend(name, device, length):
    score_mod, mask_mod, rate = variant(name, device, length)
    blocks = mask_mod and create_block_mask(mask_mod, None, None, length, length, device)
    return lambda *qkv: shiplap.flex_attention(*qkv, score_mod, blocks, dropout_p=rate)


STANDARD = ["plain", "causal", "alibi", "window", "document", "softcap"]


@pytest.mark.gpu
@pytest.mark.parametrize("width, dtype", [(64, torch.float16), (128, torch.bfloat16)])
@pytest.mark.parametrize("name", STANDARD)
def test_standard_variants(device, name, width, dtype):
    plain = lambda *qkv: dense.attention(*qkv, *variant(name, device, 257)[:2])[0]
    dense.check(
        attend(name, device, 257), plain, *dense.inputs(device, 1, 2, 257, width, dtype=dtype)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width, value_width", [(40, 128), (96, 56), (256, 192)])
def test_shared_heads_learned_captures_and_many_tasks(device, width, value_width):
    options = {"groups": 3, "keys": 150, "value_width": value_width, "dtype": torch.bfloat16}
    score_of = lambda t: lambda s, b, h, i, j: s * t[h] + t[j % 6]
    dense.check(
        lambda q, k, v, t: shiplap.flex_attention(q, k, v, score_of(t), enable_gqa=True),
        lambda q, k, v, t: dense.attention(q, k, v, score_of(t))[0],
        *dense.inputs(device, 3, 6, 30, width, **options),
        torch.rand(6, device=device, requires_grad=True),
    )


@pytest.mark.gpu
def test_the_widest_heads(device):
    plain = lambda *qkv: dense.attention(*qkv, *variant("alibi", device, 200)[:2])[0]
    inputs = dense.inputs(device, 1, 2, 200, 256, dtype=torch.bfloat16)
    dense.check(attend("alibi", device, 200), plain, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "score",
    [
        lambda s, b, h, i, j: s - (i - j).abs() * 1e9,
        lambda s, b, h, i, j: (2 * j - i + 3) * (0.01 * h) + s,
        lambda s, b, h, i, j: 0.02 * (i - j) - s / 3,
        lambda s, b, h, i, j: 1e6 * torch.tanh(s / 1e6),
    ],
    ids=["steep", "uneven", "negated", "huge cap"],
)
def test_cheaper_arithmetic_keeps_the_scores(device, score):
    dense.check(
        lambda *qkv: shiplap.flex_attention(*qkv, score),
        lambda *qkv: dense.attention(*qkv, score)[0],
        *dense.inputs(device, 1, 2, 140, 64, keys=150, dtype=torch.bfloat16),
    )


@pytest.mark.gpu
def test_dropout_draws_the_same_on_every_target(device, monkeypatch):
    q, k, _ = dense.inputs(device, 1, 2, 128, 64, dtype=torch.bfloat16)
    v = torch.eye(128).to(q).repeat(1, 2, 1, 1).requires_grad_()

    # Each device has a generator of its own.
    draw = lambda seeds: torch.full((seeds.count,), 3**30, device=seeds.device)
    monkeypatch.setattr(shiplap._lower.boundary.Seeds, "draw", draw)

    def seeded(*qkv):
        return shiplap.scaled_dot_product_attention(*qkv, dropout_p=0.5)

    kept = seeded(q, k, v) != 0
    dense.check(seeded, lambda *qkv: dense.attention(*qkv, kept=2 * kept)[0], q, k, v)
    monkeypatch.setenv("SHIPLAP_TARGET", "sm_80")
    torch.compiler.reset()
    assert torch.equal(kept, seeded(q, k, v) != 0)
    assert torch.equal(kept.cpu(), seeded(q.cpu(), k.cpu(), v.cpu()) != 0)


@pytest.mark.gpu
@pytest.mark.needs_emulator
@pytest.mark.parametrize("width", [64, 128])
def test_no_bank_conflicts(device, width):
    from ptx_emulator import counting

    dtype = torch.float16 if width == 64 else torch.bfloat16
    with counting() as launches:
        dense.results(
            attend("alibi", device, 257), dense.inputs(device, 1, 2, 257, width, dtype=dtype)
        )
        torch.cuda.synchronize()
    assert len(launches) == 4 and not any(launch["bank_conflicts"] for launch in launches)


def assemble(function, inputs, target, folder, monkeypatch):
    """The PTX of each graph, and all that ptxas says of them."""
    monkeypatch.setenv("SHIPLAP_TARGET", target)
    texts, compile_ir = [], shiplap._programs.program.compile_ir
    monkeypatch.setattr(
        shiplap._programs.program,
        "compile_ir",
        lambda *a: texts.append(a[0]) or compile_ir(a[0], "cpu"),
    )
    monkeypatch.setattr(shiplap._api.explain, "_can_run", lambda *_: False)
    shiplap.explain(function, *inputs)
    ptx = log = ""
    for text in texts:
        options = ["--target", target, "-o", folder / "m.slap", "--emit-code", folder / "m.ptx"]
        subprocess.run([NATIVE / "bin/shiplap-compile", *options], input=text.encode(), check=True)
        command = [PTXAS, "-v", "-arch", target, folder / "m.ptx", "-o", folder / "m.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        ptx, log = ptx + (folder / "m.ptx").read_text(), log + result.stderr
    return ptx, log


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    "name, width",
    sweeps.every(5, [*itertools.product([*STANDARD, "dropout"], [64, 128]), ("alibi", 256)]),
)
def test_attention_assembles_without_spills(name, width, target, tmp_path, monkeypatch):
    inputs = dense.inputs("cpu", 2, 2, 512, width, dtype=torch.bfloat16)
    ptx, log = assemble(attend(name, "cpu", 512), inputs, target, tmp_path, monkeypatch)
    assert ("wgmma" in ptx) == (target == "sm_90a")
    frames = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(frames) >= 4 and set(frames) == {("0", "0")}, log
    assert "Performance Loss" not in log and "setmaxnreg" not in log, log


@pytest.mark.parametrize("target", ["sm_86", "sm_89", "sm_100", "sm_120"])
def test_attention_assembles_for_the_other_targets(target, tmp_path, monkeypatch):
    inputs = dense.inputs("cpu", 2, 2, 512, 128, dtype=torch.bfloat16)
    ptx, log = assemble(attend("alibi", "cpu", 512), inputs, target, tmp_path, monkeypatch)
    assert f".target {target}\n" in ptx and set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@pytest.mark.needs_gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
@pytest.mark.parametrize(
    "target, shared_kib",
    [("sm_120", 99), *sweeps.every(4, [("sm_100", 227), ("sm_86", 99), ("sm_89", 99)])],
)
def test_the_other_targets_run_within_their_shared_memory(target, shared_kib):
    script = """
import dense, shiplap, torch
from compare import check
from torch.nn import functional as F
shared = torch.cuda.get_device_properties().shared_memory_per_block_optin
print(shiplap._runtime.target_for("cuda"), shared >> 10)
def model(q, k, v, x):
    y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.gelu(F.layer_norm(y, [256])), x.log_softmax(-1)
x = torch.randn(2, 50257, device="cuda", requires_grad=True)
check(model, *dense.inputs("cuda", 1, 2, 70, 256, dtype=torch.bfloat16), x, tolerance=3e-2)
"""
    path = f"{os.environ['PYTHONPATH']}:{Path(dense.__file__).parent}"
    environment = {**os.environ, "SHIPLAP_EMULATOR_ARCH": target[3:], "PYTHONPATH": path}
    environment.pop("SHIPLAP_TARGET", None)
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == [target, str(shared_kib)]


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_a_whole_model_assembles(target, tmp_path, monkeypatch):
    tokens = torch.zeros(2, 64, dtype=torch.long)
    inputs = tokens, tokens + 1, gpt.causal_mask(64, "cpu")
    ptx, _ = assemble(gpt.Gpt(100, 1, 64, 2), inputs, target, tmp_path, monkeypatch)
    assert (".version 8.0" in ptx) == (
        len(target.strip("a")) == 5
    )  # Driver 525 takes no later one.
    assert all(text in ptx for text in ("tf32", "shfl.sync", ".add.f32"))
