"""A kernel's first run on a card: it is checked against the CPU, and chosen by the clock."""

import copy
import math
import warnings

import dense
import pytest
import ranks
import shiplap
import sweeps
import torch
from compare import check
from shiplap import _runtime
from shiplap._programs import compiler_process
from shiplap._programs.trials import bench, choosing, families, samples, worker
from shiplap._programs.trials.trial import read_trials
from shiplap._support.errors import KernelError, KernelWarning
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

pytestmark = [
    pytest.mark.needs_gpu,
    pytest.mark.needs_emulator,
    pytest.mark.starts_program,
    pytest.mark.filterwarnings("error::shiplap._support.errors.KernelWarning"),
]


class Card:
    """A kind of card that no other test has met. Its bench is in this process, which is quicker."""

    def __init__(self, monkeypatch, name):
        self.patch, self.calls, self.name = monkeypatch, [], name
        self.start, call = worker.Worker._start, worker.Worker.call
        monkeypatch.setenv("SHIPLAP_CHECK_KERNELS", "1")
        monkeypatch.setattr(choosing, "describe_card", lambda _: self.name)
        monkeypatch.setattr(worker.Worker, "_start", lambda _: open("/no such interpreter"))  # noqa: SIM115
        monkeypatch.setattr(
            worker.Worker, "call", lambda *a, **k: self.calls.append(a[1]) or call(*a, **k)
        )
        self.takes(lambda candidate: 1.0)
        self.restart()

    def restart(self):
        """As a new process would find it."""
        torch.compiler.reset()
        self.patch.setattr(choosing, "_known", {})
        self.patch.setattr(choosing, "_warned", set())
        self.calls.clear()

    def isolate(self):
        self.patch.setattr(worker.Worker, "_start", self.start)

    def breaks(self, instructions):
        self.patch.setenv("SHIPLAP_EMULATOR_BREAKS", instructions)

    def takes(self, seconds):
        self.patch.setattr(choosing._Chooser, "measure", lambda _, t, left: seconds(str(left[0])))


@pytest.fixture
def card(monkeypatch, request):
    yield Card(monkeypatch, request.node.name)
    for name in ("cudnn", "flash", "mem_efficient"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def qkv(device, dtype=torch.bfloat16):
    return dense.inputs(device, 2, 2, 70, 64, dtype=dtype)


def attention_of(function, *args):
    """The kernels of the forward and of the backward op."""
    kernels = [k for k in shiplap.explain(function, *args).kernels if "attention" in k.name]
    return list({kernel.graph: kernel for kernel in kernels}.values())


def test_a_wrong_family_gives_way_with_one_warning_and_a_warm_start_checks_nothing(card, device):
    card.breaks("wgmma")
    for is_warm in (False, True):
        with pytest.warns(KernelWarning, match="wgmma.*test_trials.py.*shiplap.check.*mlir") as got:
            check(causal, *qkv(device), tolerance=2e-2)
        assert len(got) == 1 and bool(card.calls) != is_warm
        for kernel in attention_of(causal, *qkv(device)):
            assert "mma.sync" in kernel.variant and "wgmma failed its check" in kernel.choice
        card.restart()
    card.name += " with another driver"
    card.breaks("")
    assert all("wgmma" in kernel.variant for kernel in attention_of(causal, *qkv(device)))


def test_without_the_check_the_broken_instruction_shows(card, device, monkeypatch):
    card.breaks("wgmma")
    monkeypatch.setenv("SHIPLAP_CHECK_KERNELS", "0")
    with pytest.raises(AssertionError):
        check(causal, *qkv(device), tolerance=2e-2)
    assert not card.calls


def experts(x, weights):
    return F.grouped_mm(x, weights, offs=torch.tensor([5, 16], dtype=torch.int32, device=x.device))


@pytest.mark.parametrize(
    "breaks, name, function, shapes",
    [
        ("wgmma,mma", "attention at .*test_trials.py", causal, [(2, 2, 70, 64)] * 3),
        ("mma", "grouped matmul", experts, [(16, 32), (2, 32, 16)]),
        ("wgma", "lists 'wgma', which is no instruction", torch.sin, [(3, 100)]),
        ("shfl", "row reduction", lambda x: x.softmax(-1), [(3, 100)]),
    ],
)
def test_with_no_right_kernel_the_call_raises(card, device, breaks, name, function, shapes):
    card.breaks(breaks)
    with pytest.raises(KernelError, match=f"no right kernel for .*{name}"):
        shiplap.compile(function)(*(torch.randn(s, device=device).bfloat16() for s in shapes))


def test_a_failure_that_stops_the_call_is_not_remembered(card, device):
    x = torch.randn(3, 100, device=device)
    card.breaks("shfl")
    with pytest.raises(KernelError):
        shiplap.compile(lambda x: x.softmax(-1))(x)
    card.breaks("")
    card.restart()
    torch.testing.assert_close(shiplap.compile(lambda x: x.softmax(-1))(x), x.softmax(-1))


@pytest.mark.parametrize("how", ["faults", "hangs"])
def test_a_fault_or_a_hang_costs_only_the_workers_context(card, device, how, monkeypatch):
    card.isolate()
    card.breaks(f"wgmma:{how}")
    monkeypatch.setattr(choosing, "HANG_SECONDS", 5.0)
    words = {"faults": "wgmma", "hangs": "did not end in 5 s"}[how]
    with pytest.warns(KernelWarning, match=words), torch.no_grad():
        got = shiplap.compile(causal)(*(inputs := qkv(device)))
    torch.testing.assert_close(got, causal(*inputs), atol=2e-2, rtol=2e-2)


def test_the_fastest_candidate_runs_unless_the_mode_is_deterministic(card, device):
    card.takes(lambda candidate: {"mma.sync": 0.5, "mma.sync, warps = 8": 0.25}.get(candidate, 1))
    check(causal, *qkv(device), tolerance=2e-2)
    for kernel in attention_of(causal, *qkv(device)):
        assert "mma.sync" in kernel.variant
        assert kernel.choice.startswith("mma.sync, warps = 8: checked; 250 ms, against 1000 for")
    assert "warps = 8" in str(shiplap.explain(causal, *qkv(device)))
    card.takes(lambda candidate: pytest.fail("it read the clock"))
    torch.use_deterministic_algorithms(True)
    try:
        forward, _ = attention_of(causal, *qkv(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert forward.choice.startswith("wgmma: ") and "deterministic" in forward.choice


def test_timing_keeps_to_its_budget(card, device, monkeypatch):
    timed = []
    card.takes(lambda candidate: timed.append(candidate) or 1.0)
    monkeypatch.setattr(choosing, "KERNEL_SECONDS", 0)
    attention_of(causal, *qkv(device))
    assert timed == ["wgmma", "mma.sync"] * 2


def feed_forward(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")


@pytest.mark.parametrize("seconds, breaks", [(1, ""), (0.5, ""), (0.5, "gelu")])
def test_an_epilogue_must_be_faster_and_right(card, device, seconds, breaks):
    card.takes(lambda candidate: seconds if candidate == "epilogue" else 1)
    card.breaks(breaks)
    args = [torch.randn(s, device=device).bfloat16() / 4 for s in ((24, 16), (64, 16), (64,))]
    with warnings.catch_warnings(record=True) as got:
        warnings.simplefilter("always")
        torch.testing.assert_close(
            shiplap.compile(feed_forward)(*args), feed_forward(*args), atol=1e-2, rtol=1e-2
        )
        matmul = shiplap.explain(feed_forward, *args).kernels[0]
    assert matmul.variant.endswith("GELU") == (seconds < 1 and not breaks)
    assert sum(w.category is KernelWarning for w in got) == bool(breaks)


class Attends(nn.Linear):
    def forward(self, x, mask):
        q, k, v = super().forward(x).unflatten(2, (4, 64)).transpose(1, 2).split([2, 1, 1], 1)
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
        return y.square().mean()


@pytest.mark.parametrize(
    "method, is_masked, graphs",
    [
        ("flash", False, "forward backward"),
        ("mem_efficient", True, "forward"),
        ("mem_efficient", True, "backward"),
        ("cudnn", True, "forward backward"),
    ],
)
def test_pytorchs_kernel_is_a_candidate(card, device, method, is_masked, graphs, monkeypatch):
    model = Attends(16, 256, device=device, dtype=torch.bfloat16)
    x = torch.randn(2, 40, 16, device=device).bfloat16()
    mask = torch.rand(2, 1, 40, 40, device=device) > 0.5 if is_masked else None
    if is_masked:
        mask[0, 0, 3] = False
    ours = shiplap.compile(copy.deepcopy(model))
    ours(x, mask).backward()

    getattr(torch.backends.cuda, f"enable_{method}_sdp")(True)
    monkeypatch.setattr(
        choosing._Chooser,
        "measure",
        lambda _, trial, left: (
            1
            - 0.5
            * (
                left[0].method is not None
                and ("backward" if "backward" in trial.op else "forward") in graphs
            )
        ),
    )
    warnings.simplefilter("error")
    shiplap.compile(model, strict=True)(x, mask).backward()
    torch.testing.assert_close(model.weight.grad, ours.weight.grad, atol=2e-4, rtol=3e-2)
    report = shiplap.explain(model, x, mask)
    assert [k.graph for k in report.kernels if "PyTorch" in k.variant] == graphs.split()
    assert not report.fallbacks


def test_a_step_with_pytorchs_kernel_is_still_replayed(card, device, monkeypatch):
    torch.backends.cuda.enable_flash_sdp(True)
    card.takes(lambda candidate: 0.5 if "PyTorch" in candidate else 1)
    models = [Attends(16, 256, device=device, dtype=torch.bfloat16)]
    models.append(copy.deepcopy(models[0]))
    step = shiplap.TrainingStep(
        models[0], torch.optim.SGD(models[0].parameters(), 0.0), strict=True
    )
    batches = torch.randn(3, 2, 40, 16, device=device).bfloat16()
    assert sum("PyTorch" in k.variant for k in shiplap.explain(step, batches[0], None).kernels) == 2
    for index in (0, 1, 0):
        step(batches[index].clone(), None)
    monkeypatch.setattr(_runtime.Module, "run", None)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.testing.assert_close(step(batches[2].clone(), None), models[1](batches[2], None))


def test_dropout_keeps_shiplaps_kernel(card, device):
    torch.backends.cuda.enable_flash_sdp(True)
    card.takes(lambda candidate: 0.5 if "PyTorch" in candidate else 1)
    dropped = lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.1)
    assert all("wgmma" in kernel.variant for kernel in attention_of(dropped, *qkv(device)))


def train_with_other_times(rank, size, name):
    with pytest.MonkeyPatch.context() as patch:
        card = Card(patch, f"{name} {rank}")
        card.takes(lambda candidate: 1 + (-1) ** rank * len(candidate) / 100)
        model = nn.Sequential(nn.Linear(9000, 2, bias=False), nn.LayerNorm(2)).to(ranks.device)
        optimizers = [
            torch.optim.Muon(model[0].parameters()),
            torch.optim.SGD(model[1].parameters()),
        ]
        step = shiplap.TrainingStep(model, optimizers, lambda m, x: m(x.softmax(-1)).sin().sum())
        x = torch.randn(4, 9000, device=ranks.device) * (rank + 1)
        step(x)
        report = shiplap.explain(step, x)
    choices = {kernel.choice.partition(":")[0] for kernel in report.kernels}
    return choices, [b.parameters for b in report.buckets], [p.detach() for p in model.parameters()]


def test_times_change_neither_the_buckets_nor_an_updates_bits(card):
    first, second = ranks.run(train_with_other_times, 2, card.name)
    assert first[0] != second[0] and first[1] == second[1]
    assert all(map(torch.equal, first[2], second[2]))


def test_a_write_beside_a_result_is_caught(device):
    program = """func.func @f(%x: tensor<8xf32> {lap.name = "x"}) -> tensor<8xf32> {
      %y = lap.call 0 "copy"(%x) : (tensor<8xf32>) -> tensor<8xf32>
      return %y : tensor<8xf32> }"""
    code = compiler_process.compile_ir(program, _runtime.target_for(device)).module
    sample = samples.Sample(program, [], {"x": torch.ones(8)}, {})

    def run(write):
        return bench.GuardedModule(code, device).run_guarded(sample, [lambda x, y: write(*x, *y)])

    assert torch.equal(run(lambda x, y: y.copy_(x))["output0"], torch.ones(8))
    assert run(lambda x, y: y.as_strided([9], [1]).zero_()) is None
    assert run(lambda x, y: x.zero_()) is None


def test_each_family_of_loop_kernels_has_a_program_that_uses_it(device):
    for family in families.LOOPS:
        report = compiler_process.compile_ir(families.loops(family, 132), "sm_90a").report
        assert family in {trial["family"] for trial in report["trials"]}


def trials_of(function, *args):
    found = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHIPLAP_CHECK_KERNELS", "1")
        patch.setattr(
            shiplap._programs.program,
            "choose_kernels",
            lambda report, _, *rest: found.extend(read_trials(report, *rest).values()) or {},
        )
        shiplap.explain(function, *args)
    return [trial for trial in found if trial.is_attention]


def t5_bias(table):
    def score(s, b, h, i, j):
        far = (torch.log((i - j).abs().clamp(min=8) / 8) / math.log(16) * 8).long()
        return s + table[h, far.clamp(max=7)]

    return score


def functions_of(name, device):
    """A score function and a mask function."""
    floats, integers = torch.rand(2, 8, device=device), torch.arange(70, device=device) // 30
    learned, lengths = floats.clone().requires_grad_(), torch.tensor([70, 9], device=device)
    distances = torch.rand(139, device=device)
    return {
        "alibi": (lambda s, b, h, i, j: s + (j - i) * learned[h, 0], lambda b, h, i, j: i >= j),
        "documents": (None, lambda b, h, i, j: integers[i] == integers[j]),
        "t5": (t5_bias(learned), None),
        "padding": (None, lambda b, h, i, j: j < lengths[b]),
        "table": (lambda s, b, h, i, j: s + distances[i - j + 69], None),
        "constant": (lambda s, b, h, i, j: s + learned[h, 1], None),
        "huge": (lambda s, b, h, i, j: torch.where(i > j, s, -1e30), None),
        "rounded": (lambda s, b, h, i, j: (s * 3).round() / 3 + s / 7, None),
    }[name]


NAMES = ["documents", "t5", "padding", "alibi", "table", "constant", "huge", "rounded"]


@pytest.mark.parametrize("dtype", sweeps.every(2, [torch.bfloat16, torch.float32]))
@pytest.mark.parametrize("name", sweeps.every(3, NAMES))
def test_every_candidate_passes_with_the_users_own_functions(device, name, dtype, request):
    score, keep = functions_of(name, device)
    mask = keep and create_block_mask(keep, 2, None, 70, 70, device)
    trials = trials_of(lambda *qkv: shiplap.flex_attention(*qkv, score, mask), *qkv(device, dtype))
    assert len(trials) == 2
    runner = bench.Bench(device, _runtime.target_for(device))
    for trial in trials:
        for candidate in trial.candidates[: None if request.config.getoption("--slow") else 1]:
            runner.prepare_check(trial, candidate)
            assert runner.check() == "", candidate
        assert {sample.program for sample in runner._sampled[1]} == {trial.program}


def test_each_block_of_a_large_card_takes_several_tasks(device):
    forward, _ = trials_of(causal, *qkv(device))
    (sample,) = samples.make_samples(forward, 132)
    batch, heads, length, _ = sample.inputs["query"].shape
    assert batch * heads * math.ceil(length / 128) >= 3 * 132
