"""What a second start takes from the cache, and what it must not."""

import functools
import importlib.util
import sys
import time
from unittest import mock

import pytest
import shiplap
import torch
from compare import check
from shiplap._support import progress
from shiplap._torch import aot
from torch import nn
from torch._functorch._aot_autograd import graph_compile
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIPLAP_CACHE_DIR", str(tmp_path / "cache"))


def start(run):
    """Runs it as a new process would. Gives how many graphs were traced, and compiled."""
    torch.compiler.reset()
    before = shiplap.stats().compiles
    with mock.patch.object(aot, "split", wraps=aot.split) as split:
        run()
    return split.call_count, shiplap.stats().compiles - before


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(8, 24), nn.BatchNorm1d(8)

    def forward(self, x):
        q, k, v = checkpoint(self.qkv, x, use_reentrant=False).view(1, -1, 3, 8).split(1, 2)
        y = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        return self.norm(y[0, 0]) * torch.tensor([2.0]), x[1:]


def test_a_second_start_traces_and_compiles_nothing():
    def run(rows):
        model, x = Block(), torch.randn(rows, 8, requires_grad=True)
        compiled = check(model, x)
        check(model, torch.randn(30, 8, requires_grad=True), compiled=compiled)
        assert model.norm.num_batches_tracked == 2
        assert shiplap.explain(model, x).kernels

    assert [start(lambda: run(7)), start(lambda: run(6))] == [(1, 2), (0, 0)]


def test_a_score_function_is_part_of_the_key():
    q = torch.randn(1, 1, 5, 8)

    def run(slope):
        score_mod = lambda s, b, h, i, j: s + slope * j
        got = shiplap.compile(lambda q: flex_attention(q, q, q, score_mod), strict=True)(q)
        bias = slope * torch.arange(5.0)[None]
        torch.testing.assert_close(got, F.scaled_dot_product_attention(q, q, q, bias))

    assert [start(lambda slope=slope: run(slope))[0] for slope in (1, 2, 1)] == [1, 1, 0]


def test_moved_lines_compile_nothing_and_are_reported_where_they_now_are(tmp_path):
    def run(name, blank_lines):
        path = tmp_path / name
        path.write_text("\n" * blank_lines + "def pick(x, i):\n    y = x + 1\n    return y[i]\n")
        spec = importlib.util.spec_from_file_location("moved", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        args, line = (torch.ones(4), torch.tensor([1, 9])), f"{path}:{blank_lines + 3}"
        with pytest.raises(IndexError) as caught:
            shiplap.compile(module.pick)(*args)
        assert str(caught.value).endswith(line)
        assert shiplap.explain(module.pick, args[0], args[1] % 4).kernels[-1].source == line

    assert [start(lambda: run("a.py", 0)), start(lambda: run("ä b.py", 40))] == [(1, 1), (0, 0)]


def test_what_tracing_assumed_of_sizes_is_guarded_again():
    def attend(x):  # Only the gradients' trace fixes the number of heads.
        return F.scaled_dot_product_attention(*[x.permute(1, 0, 2)[None].transpose(1, 2)] * 3)

    def run(*heads):
        compiled = shiplap.compile(attend, strict=True)
        for count in heads:
            check(attend, torch.randn(count, 5, 8), compiled=compiled)

    assert start(lambda: run(3))[0] == 1
    assert start(lambda: run(3, 6))[0] == 1
    assert start(lambda: run(4))[0] == 1


def test_the_mode_and_the_inputs_are_part_of_the_key():
    def update(a, b):
        return a.mul_(2) @ b

    def run(make, enabled=False):
        with torch.autocast("cpu", enabled=enabled):
            got, wanted = shiplap.compile(update)(*make()), update(*make())
        torch.testing.assert_close(got, wanted)

    apart, same = lambda: (torch.eye(3), torch.eye(3)), lambda: [torch.eye(3)] * 2
    overlapping = lambda: ((x := torch.ones(4, 3))[:3], x[1:])
    for case in ((apart,), (apart, True), (same,), (overlapping,)):
        assert start(lambda case=case: run(*case))[0] == 1


def test_a_graph_that_runs_the_users_code_is_always_traced():
    factor = 2

    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factor

    def run():
        assert shiplap.compile(lambda x: scale(x))(torch.ones(1)).item() == factor

    assert start(run)[0] == 1
    factor = 3
    assert start(run)[0] == 1


@pytest.mark.parametrize("setting, is_heard", [("1", True), ("0", False)])
def test_progress_covers_tracing(monkeypatch, capsys, setting, is_heard):
    monkeypatch.setenv("SHIPLAP_PROGRESS", setting)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_MOST_SECONDS_APART", 0.01)
    monkeypatch.setattr(progress, "_wait", progress._Wait())
    pause = torch.compiler.assume_constant_result(lambda: time.sleep(0.2) or 1)
    shiplap.compile(lambda x: x + pause())(torch.ones(2))
    assert ("shiplap: tracing the model: " in capsys.readouterr().err) == is_heard


@pytest.mark.parametrize(
    "owner, name, patch",
    [
        (F, "softmax", lambda x, dim: x.sigmoid()),
        (F, "softmax", F.log_softmax),
        (F, "softmax", torch.no_grad()(lambda x, dim: x.sigmoid())),
        (torch, "bmm", functools.partial(lambda factor, a, b: factor * a @ b, 2)),
        (torch.Tensor, "mean", torch.Tensor.sum),
    ],
)
def test_a_patched_pytorch_shares_no_trace(owner, name, patch):
    model, x = nn.MultiheadAttention(8, 2).requires_grad_(False), torch.randn(5, 2, 8)
    run = lambda: torch.testing.assert_close(shiplap.compile(model)(x, x, x), model(x, x, x))
    for _ in range(2):
        with mock.patch.object(owner, name, patch):
            start(run)
        start(run)
    assert start(run) == (0, 0)


def test_a_trace_needs_no_module_of_the_program_that_stored_it(monkeypatch):
    function = lambda x: x.sin().contiguous(memory_format=torch.channels_last)
    run = lambda: check(function, torch.randn(2, 3, 4, 5, requires_grad=True))
    users = [
        module for module in sys.modules.values() if getattr(module, "__dict__", {}).get("torch")
    ]
    first = next(module for module in users if module.__name__ != "__main__")
    assert start(run)[0] == 1
    monkeypatch.delattr(first, "torch")
    assert start(run) == (0, 0)


def test_pytorchs_logs_still_show_the_graphs():
    log = graph_compile.aot_graphs_log
    with mock.patch.object(log, "isEnabledFor"), mock.patch.object(log, "handle") as handle:
        check(torch.cos, torch.randn(3, requires_grad=True))
    assert any("aten.sin" in call.args[0].getMessage() for call in handle.call_args_list)


def test_equal_nodes_are_saved_once():
    def twice(x, w):
        return (x @ w).sin() + (x @ w).cos()

    x, w = (torch.randn(4, 4, requires_grad=True) for _ in range(2))
    y = shiplap.compile(twice, strict=True)(x, w)
    assert len(y.grad_fn.saved_tensors) == 3
