"""What a printed report says first, and what it says of each kernel."""

import collections

import pytest
import shiplap
import torch
import training
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        layer = lambda: nn.ModuleDict({"small": nn.Linear(8, 8), "mlp": nn.Linear(8, 2048)})
        self.layers = nn.ModuleList(layer() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer.mlp(layer.small(x))[:, :8]
        return torch.linalg.pinv(x) if x.sum() > -torch.inf else x


def test_kernels_name_their_modules_and_problems_come_first():
    report = shiplap.explain(Branching(), torch.randn(512, 8))
    for graph in "forward", "backward":
        matmuls = [k for k in report.kernels if k.name == "matmul" and k.graph == graph]
        assert {"layers.0.small", "layers.1.mlp"} <= {kernel.module for kernel in matmuls}
    first = next(kernel for kernel in report.kernels if kernel.name == "matmul")
    assert (first.flops, first.bytes) == (2 * 512 * 8 * 8, 4 * (2 * 512 * 8 + 8 * 8 + 8))

    _, fallbacks, breaks, modules, *_ = str(report).split("\n\n")
    assert "pinv" in fallbacks and "branches on a tensor's value" in breaks
    assert report.seconds > sum(kernel.seconds for kernel in report.kernels)  # with the fallback
    assert modules.splitlines()[2].startswith("layers.*.mlp")


@pytest.mark.parametrize("classes", [1000, 32000])
def test_a_meta_model_gets_the_report_of_a_real_one(classes):
    def flops(device):
        with torch.device(device):
            body, head = nn.TransformerEncoderLayer(16, 2, 32), nn.Linear(16, classes)
            x, labels = torch.randn(4, 8, 16), torch.zeros(32).long()

        def loss(x, labels):
            hidden = body(x).flatten(0, 1)
            return nn.functional.cross_entropy(head(torch.where(hidden > 0, hidden, 0)), labels)

        report = shiplap.explain(loss, x, labels)
        assert not report.fallbacks and not report.graph_breaks
        return sorted(k.flops for k in report.kernels if k.name == "matmul")

    assert flops("meta") == flops("cpu")
    with torch.autocast("cpu"):  # As in PyTorch, it leaves meta tensors alone.
        assert flops("meta")


def test_events_name_their_modules(tmp_path):
    layers = {"up": nn.Linear(8, 16), "squash": nn.Tanh(), "down": nn.Linear(16, 8)}
    model, x = shiplap.compile(nn.Sequential(collections.OrderedDict(layers))), torch.randn(4, 8)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with shiplap.record() as recording, profiler, torch.no_grad():
        model(x)
    assert [event.module for event in recording.events] == list(layers)
    assert "shiplap::matmul down: matmul" in [event.name for event in profiler.events()]
    for name in "step.json", "step.svg":
        recording.save(tmp_path / name)
        assert "down: matmul" in (tmp_path / name).read_text()


def attention_of(report):
    (kernel,) = [kernel for kernel in report.kernels if kernel.name.startswith("attention")]
    return kernel


def test_attention_is_priced_by_its_score_function_its_mask_and_its_length():
    table = torch.randn(64)

    def explain(length, score=None, documents=None):
        def attend(q):
            same = lambda b, h, i, j: documents[i] == documents[j]
            mask = (
                None if documents is None else create_block_mask(same, 1, 1, length, length, "cpu")
            )
            return flex_attention(
                q, q, q, score, mask
            ), None if mask is None else mask.kv_num_blocks

        return shiplap.explain(attend, torch.randn(1, 2, length, 64))

    plain = attention_of(explain(1024)).seconds
    buckets = lambda s, b, h, i, j: s + table[(i - j).abs().float().log1p().long()]
    assert attention_of(explain(1024, buckets)).seconds > 1.5 * plain
    assert attention_of(explain(768)).seconds == pytest.approx(plain * 9 / 16, rel=0.02)
    masked = explain(1024, documents=torch.arange(1024) // 256)
    assert attention_of(masked).variant.endswith("skips 75% of tiles")
    assert attention_of(masked).seconds == pytest.approx(plain / 4, rel=0.02)
    assert any(kernel.name.startswith("mask_sum_k") for kernel in masked.kernels)


def test_a_step_that_is_not_one_graph_is_explained():
    pair = training.pair_of(loss=training.breaks, strict=False)
    report = shiplap.explain(pair.step, *training.rows_of(0))
    assert {kernel.graph for kernel in report.kernels} == {"forward", "backward", "step"}
    assert {kernel.module for kernel in report.kernels if "adam" in kernel.name} == {"0", "2"}
    assert "branches on a tensor's value" in str(report) and len(report.graph_breaks) == 1
    hooked = training.pair_of(strict=False)
    hooked.model[0].bias.register_hook(lambda gradient: gradient)
    assert "hook on the gradient of '0.bias'" in str(
        shiplap.explain(hooked.step, *training.rows_of(0))
    )
