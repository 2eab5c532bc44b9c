"""A backward graph trades activations for gradients as it runs, and never holds all of both."""

import json
import mmap
from pathlib import Path

import pytest
import shiplap
import torch
from compare import check
from shiplap._runtime import memory, staging
from torch import nn
from torch.nn.functional import cross_entropy


def layers(count, width):
    return nn.Sequential(*(m for _ in range(count) for m in (nn.Linear(width, width), nn.Tanh())))


def test_the_peak_is_near_the_larger_of_activations_and_gradients(tmp_path):
    count, width = 12, 512
    model, x = shiplap.compile(layers(count, width), strict=True), torch.randn(width, width)
    model(x).sum().backward()
    model.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profile:
        model(x).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    totals = [event["args"]["Total Allocated"] for event in events if event["name"] == "[memory]"]
    # Each layer has one activation and one gradient of x's size.
    assert count <= (max(totals) - min(totals)) / x.nbytes < 1.5 * count


def test_the_first_backward_pass_returns_the_holes_in_the_heap():
    loss = shiplap.compile(layers(1, 7), strict=True)(torch.randn(3, 7)).sum()
    size, count = 1 << 16, 4096  # Too small for malloc to map each alone.
    blocks = [b"x" * size for _ in range(count)]
    blocks = blocks[31::32]
    before = resident()
    loss.backward()
    assert before - resident() > size * count / 2


def test_an_activation_is_computed_again_in_the_kernel_of_its_derivative():
    model, x = nn.Sequential(nn.Linear(8, 40), nn.GELU(), nn.Linear(40, 8)), torch.randn(6, 8)
    saved = check(model, x)(x).grad_fn.saved_tensors
    assert [tensor.shape for tensor in saved].count((6, 40)) == 1
    kernels = [k.name for k in shiplap.explain(model, x).kernels if k.graph == "backward"]
    # The launch that finishes the bias's sum only shares the kernel's name.
    assert sum("gelu" in name and "finish" not in name for name in kernels) == 1


@pytest.mark.gpu
def test_stages_give_right_gradients(device, monkeypatch):
    monkeypatch.setattr(staging, "LEAST_STAGE_BYTES", 1)
    model = nn.Sequential(layers(2, 16), nn.TransformerEncoderLayer(16, 2, 32, 0.0), layers(2, 16))
    x = torch.randn(5, 3, 16, device=device, requires_grad=True)
    compiled = check(model.to(device), x)

    loss = compiled(x).sum()
    first = torch.autograd.grad(loss, x, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, x), first)


@pytest.mark.filterwarnings("ignore:.*PyTorch")
def test_a_stage_may_begin_with_a_fallback(monkeypatch):
    monkeypatch.setattr(staging, "LEAST_STAGE_BYTES", 1)
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Conv1d(4, 4, 3), nn.Tanh())))
    check(model, torch.randn(2, 4, 12, requires_grad=True), strict=False)


@pytest.mark.gpu
def test_a_loss_with_sizes_of_its_own_stores_only_the_gradient(device):
    def loss(logits, labels):
        return cross_entropy(logits.view(-1, 11), labels.view(-1))

    logits = torch.randn(3, 5, 11, device=device, requires_grad=True)
    labels = torch.randint(11, (5, 3), device=device)
    check(loss, logits, labels)
    kernels = shiplap.explain(loss, logits, labels).kernels
    (kernel,) = [k for k in kernels if k.graph == "backward" and "exp" in k.name.split("_")]
    assert kernel is kernels[-1]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def wide(kind):
    model = nn.Sequential(nn.Linear(4, 2048), nn.Softmax(0), nn.Linear(2048, 4))
    if kind == "step":
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return shiplap.TrainingStep(model, optimizer, lambda model, x: model(x).square().mean())
    model.requires_grad_(False)
    return shiplap.compile(model if kind == "module" else lambda x: model(x))


@pytest.mark.parametrize("kind", ["step", "module", "function"])
def test_the_memory_of_a_long_batch_comes_back(kind):
    run, short, long = wide(kind), torch.randn(8, 4), torch.randn(8192, 4)
    hidden = len(long) * 2048 * 4
    run(short), run(long)
    before = resident()
    for _ in range(20):
        run(short)
    assert before - resident() > 0.9 * hidden
    run(long)
    before = resident()
    del run
    assert before - resident() > 0.9 * hidden


def test_a_rare_long_batch_soon_keeps_its_workspace():
    shelf, cpu, made = memory._Shelf(), torch.device("cpu"), []
    for run in range(1000):
        shelf.kept = shelf.take(1000 if run % 50 == 0 else 10, cpu)
        made.append(shelf.kept)
    assert len(set(map(id, made))) <= 5
