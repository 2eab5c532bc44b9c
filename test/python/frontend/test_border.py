"""Inputs at the border with PyTorch, on which a compiler is easily wrong without a word."""

import re
from unittest import mock

import dense
import pytest
import shiplap
import torch
from compare import check
from modules import compile_ir
from shiplap._lower.registry import LOWERINGS
from shiplap._runtime import Module
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::shiplap._support.errors.FallbackWarning")


@pytest.mark.parametrize("budget", [0, 0.01, 0.5])
@pytest.mark.parametrize(
    "draw", [lambda x: F.dropout(x, 0.5), lambda x: x * torch.randperm(64).float()]
)
def test_backward_sees_the_draw_under_any_memory_budget(budget, draw):
    x = torch.ones(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        y = shiplap.compile(draw)(x)
    y.sum().backward()
    assert torch.equal(x.grad, y)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: torch.randperm(32, device=x.device).float(),
        lambda x: torch.poisson(x.detach() * 9),
        lambda x: torch.multinomial(x.detach(), 32, True).float(),
        lambda x: torch.rand_like(x),
    ],
)
def test_backward_sees_the_draw_inside_a_checkpoint(device, draw):
    x = torch.ones(32, device=device, requires_grad=True)
    y = shiplap.compile(lambda x: checkpoint(lambda x: x * draw(x), x, use_reentrant=False))(x)
    y.sum().backward()
    assert torch.equal(x.grad, y) and y.unique().numel() > 3


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_block_mask_whose_function_reads_a_broadcast_axis(device, axis, compiled):
    lengths = torch.tensor([10, 40], device=device)
    keeps = lambda b, h, i, j: j < lengths[(b, h)[axis]]
    blocks = create_block_mask(keeps, None, None, 40, 40, device, BLOCK_SIZE=16)
    attend = shiplap.compile(flex_attention) if compiled else shiplap.flex_attention
    dense.check(
        lambda *qkv: attend(*qkv, block_mask=blocks),
        lambda *qkv: dense.attention(*qkv, None, keeps)[0],
        *dense.inputs(device, 2, 2, 40, 8),
    )


@pytest.mark.gpu
def test_a_region_without_autocast_has_a_float32_gradient(device):
    def function(x, w):
        with torch.autocast(device.type, enabled=False):
            return x @ w

    x, w = (torch.randn(16, 16, device=device, requires_grad=True) for _ in range(2))
    with torch.autocast(device.type, torch.bfloat16):
        y = shiplap.compile(function, strict=True)(x, w)
    seed = torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(z, (x, w), seed) for z in (y, x @ w)))


@pytest.mark.parametrize(
    "function, view",
    [
        (lambda a: a + 1, lambda z: z.conj().imag),
        (lambda a: (a[1:], a * 2, a @ a), lambda z: z.conj().imag),
        (lambda a: a.imag + 1, lambda z: z.conj()),
        (lambda a: ((a * 2).conj().imag, a.conj().imag * 2, (a * 2).conj()), lambda z: z),
        (lambda a: (torch._neg_view(b := a.real * 2), b), lambda z: z),
    ],
)
def test_lazy_negation_and_conjugation(function, view):
    z, compiled = torch.tensor([1 + 2j, 3 + 4j]), shiplap.compile(function)
    for x in (view(z).resolve_neg().resolve_conj(), view(z)):
        torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.gpu
@pytest.mark.parametrize("first", [None, 2], ids=["apart", "overlapping"])
def test_inputs_that_overlap_in_another_way(device, first):
    def function(a, b):
        a.mul_(2)
        return a + b

    compiled = shiplap.compile(function)
    for offset in (first, 2, 1, 4, None, 0):
        results = []
        for run in (compiled, function):
            x, y = torch.arange(16.0, device=device).view(2, 8).clone().unbind()
            results.append((run(x[:4], y.clone()[:4] if offset is None else x[offset:][:4]), x))
        torch.testing.assert_close(*results)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "view", [lambda x: x[:, :2], lambda x: x[1:, 1:3], lambda x: x.T[::2], lambda x: x]
)
@pytest.mark.parametrize(
    "write",
    [
        lambda x: x[:, 1:].mul_(2),
        lambda x: x.T[1].add_(x.sum()),
        lambda x: x.diagonal().zero_() + x.sum(),
    ],
)
def test_writes_to_a_view_of_an_input(device, view, write):
    ours, theirs = (torch.arange(16.0, device=device).view(4, 4) for _ in range(2))
    got = shiplap.compile(write, strict=True)(view(ours))
    torch.testing.assert_close((got, ours), (write(view(theirs)), theirs))


def test_parts_of_one_tensor_that_do_not_overlap_are_compiled():
    def function(keys, values, new):
        keys[1].copy_(new)
        return keys, values.add_(new)

    ours, theirs, new = torch.zeros(2, 3, 4), torch.zeros(2, 3, 4), torch.arange(4.0)
    got = shiplap.compile(function, strict=True)(*ours, new)
    torch.testing.assert_close((got, ours), (function(*theirs, new), theirs))


class RunningScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)
        self.register_buffer("scale", torch.ones(8))

    def forward(self, x):
        with torch.no_grad():
            self.scale.lerp_(x.abs().mean(0), 0.1)
        return self.layer(x) * self.scale


@pytest.mark.gpu
def test_a_buffer_that_is_updated_and_then_saved(device):
    model, compiled = RunningScale().to(device), None
    for rows in (4, 4, 7):
        compiled = check(model, torch.randn(rows, 8, device=device), compiled=compiled)


@pytest.mark.parametrize("message", [(), ("it is zero",)])
def test_an_assertion_is_kept(message):
    compiled = shiplap.compile(lambda x: (torch._assert_async(x.sum() > 0, *message), x + 1)[1])
    assert compiled(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="zero"):
        compiled(torch.zeros(2))


@pytest.mark.filterwarnings("ignore:reduction=")
@pytest.mark.parametrize("loss", [F.cross_entropy, F.nll_loss])
def test_a_legacy_or_unknown_reduction(loss):
    x, target = torch.randn(5, 3), torch.tensor([0, 2, 1, 1, 0])
    compiled = shiplap.compile(lambda how: loss(x, target, reduction=how))
    torch.testing.assert_close(compiled("elementwise_mean"), loss(x, target))
    with pytest.raises((ValueError, RuntimeError), match="average"):
        compiled("average")


@pytest.mark.gpu
@pytest.mark.parametrize("attend", [flex_attention, F.scaled_dot_product_attention])
@pytest.mark.parametrize("order", [(1, 2, 0, 3), (2, 1, 0, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_attentions_output_has_the_querys_order_of_strides(device, attend, order):
    def function(q):
        return attend(q, q, q).permute([order.index(dim) for dim in range(4)]).view(16, 48)

    q = torch.randn(8, 2, 3, 16, device=device).permute(order)
    wanted = dense.attention(q, q, q)[0].permute([order.index(dim) for dim in range(4)])
    got = shiplap.compile(function, strict=True)(q)
    torch.testing.assert_close(got, wanted.reshape(16, 48).float())


@pytest.mark.gpu
def test_a_fallback_on_uint8(device):
    x = torch.tensor([[200, 3, 130], [255, 129, 7]], dtype=torch.uint8, device=device)
    function = lambda x: (torch.median(x), (x + 1).median(1).values // 2)
    torch.testing.assert_close(shiplap.compile(function)(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda w, ids: F.embedding(ids, w, sparse=True),
        lambda w, ids: F.embedding_bag(ids, w, sparse=True),
        lambda w, ids: w.gather(0, ids, sparse_grad=True),
        lambda w, ids: (w * 2).to_sparse().to_dense(),
    ],
)
def test_sparse_gradients_and_results(function):
    w, ids = torch.randn(7, 4, requires_grad=True), torch.tensor([[1, 3], [3, 6]])
    runs = shiplap.compile(function), function
    torch.testing.assert_close(*(torch.autograd.grad(run(w, ids).sin().sum(), w) for run in runs))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.bool], ids=str)
def test_adding_at_indices_in_a_narrow_dtype(device, dtype):
    x, index = torch.ones(3, dtype=dtype, device=device), torch.tensor([2, 2, 0], device=device)
    got = shiplap.compile(lambda x: x.index_add(0, index, x), strict=True)(x)
    assert got.tolist() == torch.tensor([2, 1, 3]).to(dtype).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("name, dtype", [("i8", torch.int8), ("bf16", torch.bfloat16)])
def test_a_narrow_scatter_stays_inside_its_tensor(device, name, dtype):
    text = f"""!x = tensor<3x{name}>
    func.func @f(%x: !x, %i: tensor<3xi64>) -> !x {{
      %y = lap.scatter %x into %x[%i] dims [-1] {{accumulate}} : (!x, !x, tensor<3xi64>) -> !x
      return %y : !x
    }}"""
    inputs = [torch.ones(3, dtype=dtype, device=device), torch.tensor([2, 2, 0], device=device)]
    assert Module(compile_ir(text), device).run(inputs)[0].tolist() == [2, 1, 3]


def test_a_second_derivative_is_refused_with_a_way_that_works():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(2, 3, requires_grad=True)
    compiled = shiplap.compile(model, strict=True)

    def penalty(model):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()

    with pytest.raises(RuntimeError, match="second derivative.*uncompiled model"):
        penalty(compiled).backward()
    runs = compiled, model
    losses = (run(x).sum() + penalty(model) for run in runs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, model[0].weight) for loss in losses))


@pytest.mark.parametrize(
    "broken",
    [
        mock.patch.dict(LOWERINGS, {torch.ops.aten.tanh.default: lambda *_: [][0]}),
        mock.patch("shiplap._compile.rewrites.one_hot.rewrite", side_effect=AssertionError),
        mock.patch("shiplap._lower.graph.Output", side_effect=TypeError),
        mock.patch("shiplap._programs.compiler_process._wait_for", return_value=(-11, "")),
    ],
    ids=["rule", "tracing", "lowering", "compiler"],
)
def test_an_internal_error_says_whose_it_is_and_what_to_do(broken):
    function = lambda x: x.tanh()
    line = re.escape(f"test_border.py:{function.__code__.co_firstlineno}")
    with broken, pytest.raises(RuntimeError, match=f"(?s)Shiplap.*{line}.*compiler.disable"):
        shiplap.compile(function)(torch.ones(3))


def test_dropout_in_a_checkpoint_without_gradients():
    function = lambda x: checkpoint(F.dropout, x, 0.5, use_reentrant=False)
    assert shiplap.compile(function, strict=True)(torch.ones(99)).unique().tolist() == [0, 2]


@pytest.mark.parametrize("inverse", [torch.linalg.pinv, torch.compiler.disable(torch.linalg.pinv)])
def test_a_kernel_that_conjugates_inside_is_right_at_the_first_call(inverse):
    x = torch.randn(4, 4, dtype=torch.complex64)
    torch.testing.assert_close(shiplap.compile(lambda x: inverse(x * 2))(x), inverse(x * 2))
