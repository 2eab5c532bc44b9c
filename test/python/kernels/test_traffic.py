"""How much memory the kernels of transformers move, and that they are right."""

import functools

import pytest
import shiplap
import torch
import torch.nn.functional as F
from compare import check, outputs_and_gradients
from shiplap._programs import program

pytestmark = pytest.mark.gpu


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape).to(device, dtype).requires_grad_()


def loops(function, *args):
    """Each graph's loop kernels, without those that only add up partial sums."""
    kernels = shiplap.explain(function, *args).kernels
    kept = [k for k in kernels if k.name != "matmul" and "_finish" not in k.name]
    return [[k for k in kept if k.graph == graph] for graph in ("forward", "backward")]


def launches(function, *args):
    """The emulator's counters for a forward pass, or for both."""
    from ptx_emulator import counting

    compiled = shiplap.compile(function, strict=True)
    with counting() as counted:
        outputs_and_gradients(compiled, args, {}, [])
        torch.cuda.synchronize()
    return counted


def test_fusion_crosses_reshapes_and_casts(device):
    def flattening(x, gain):
        rows = F.layer_norm(x, [64], gain).flatten(0, 1)
        return (rows.sin() + torch.arange(len(rows), device=x.device)[:, None]).view(x.shape).cos()

    args = leaf(3, 9, 64, device=device), leaf(64, device=device)
    check(flattening, *args)
    assert [len(kernels) for kernels in loops(flattening, *args)] == [1, 1]


def test_a_rotary_embedding_is_one_kernel(device):
    def rotate(x, cos, sin):
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    angles = torch.randn(9, 32, device=device)
    args = leaf(2, 3, 9, 32, device=device), angles.cos(), angles.sin()
    check(rotate, *args, tolerance=1e-6)
    assert [len(kernels) for kernels in loops(rotate, *args)] == [1, 1]


def layer_norm(x, gain, bias):
    return F.layer_norm(x + bias, gain.shape, gain, bias)


def rms_norm(x, gain, bias):
    return gain * (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)) + bias


@pytest.mark.parametrize("norm, width", [(layer_norm, 40), (layer_norm, 776), (rms_norm, 2056)])
def test_a_norms_backward_makes_one_pass(norm, width, device):
    weights, compiled = [leaf(width, device=device) for _ in range(2)], None
    # With 40 rows, only what a sum depends on tells rows from columns.
    for rows in (2, 20), (3, 7), (3, 800 if width == 40 else 11), (0, 5):
        x = leaf(*rows, width, device=device)
        compiled = check(norm, x, *weights, compiled=compiled, tolerance=1e-5)
    (kernel,) = loops(norm, leaf(2, 20, width, device=device), *weights)[1]
    assert kernel.variant == "row reduction and column sums"


def test_a_bias_gradient_joins_the_activations(device):
    function = lambda x, weight, bias: F.gelu(F.linear(x, weight, bias))
    args = [leaf(*shape, device=device) for shape in ((3, 190, 8), (96, 8), (96,))]
    check(function, *args)
    assert len(loops(function, *args)[1]) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_weights_gradient_comes_from_the_matmul_in_float32(dtype, device):
    x, weight = torch.randn(50, 24, device=device), leaf(40, 24, device=device)
    with torch.autocast(device.type, dtype):
        check(F.linear, x, weight, tolerance=1e-2)
        assert loops(lambda x, weight: F.linear(x, weight), x, weight)[1] == []


def spelled_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


@pytest.mark.needs_gpu
@pytest.mark.parametrize("refuses", ["", pytest.param("options", marks=pytest.mark.needs_emulator)])
@pytest.mark.parametrize(
    "activation, epilogues",
    [(lambda x: F.gelu(x, approximate="tanh"), 2), (spelled_out_gelu, 2), (F.gelu, 1)],
)
def test_epilogues_where_the_function_is_the_same(
    activation, epilogues, refuses, device, monkeypatch
):
    def layers(x, up, down, *biases):
        hidden = activation(F.linear(x, up, biases[0])).flatten(0, 1)
        return (
            torch.addmm(biases[1], hidden, down)
            if epilogues == 1
            else F.linear(hidden, down.T.contiguous(), biases[1])
        )

    monkeypatch.setenv("SHIPLAP_EMULATOR_MATMUL_REFUSES", refuses)
    with_epilogues = functools.partial(program.compile_ir, kernels=['#lap.kernel<"epilogue">'])
    monkeypatch.setattr(program, "compile_ir", with_epilogues)
    args = [leaf(*shape, device=device) for shape in ((3, 9, 16), (64, 16), (64, 24), (64,), (24,))]
    with torch.autocast("cuda", torch.bfloat16):
        check(layers, *args, tolerance=2e-2)
        with torch.no_grad():
            check(layers, *args, tolerance=2e-2)
        variants = [kernel.variant for kernel in shiplap.explain(layers, *args).kernels]
    assert sum(v.endswith(("GELU", "bias gradient")) for v in variants) == epilogues, variants


def test_odd_matmuls_are_right(device):
    """On a GPU, large ones are padded."""
    function = lambda x, weight, bias: F.linear(x, weight, bias).tanh()
    shapes = (3, 43, 131), (1021, 131), (1021,)
    args = [leaf(*shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    check(function, args[0] / 8, *args[1:], tolerance=3e-2)
    if device.type == "cuda":
        variants = [
            k.variant for k in shiplap.explain(function, *args).kernels if k.name == "matmul"
        ]
        assert len(variants) == 3 and all("1024" in v and "136" in v for v in variants), variants


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_of_every_length_and_alignment(dtype, device):
    def function(x, shift):
        return x.softmax(-1), x[..., 1:].sin() + shift[1:], x.square().sum(-1), x.amax()

    compiled = None
    for length in 67, 64, 33, 9, 2:
        args = (
            leaf(2, 5, length, device=device, dtype=dtype),
            leaf(length, device=device, dtype=dtype),
        )
        tolerance = 1e-5 if dtype == torch.float32 else 2e-2
        compiled = check(function, *args, compiled=compiled, tolerance=tolerance)


def test_a_row_longer_than_its_cache(device):
    compiled = None
    for length in 9001, 40003:
        x = leaf(2, 2, length, device=device)
        compiled = check(lambda x: x.log_softmax(-1), x, compiled=compiled, tolerance=1e-5)


def test_a_repeatable_embedding_gradient_keeps_its_order(device):
    tokens, table = torch.randint(37, (5, 131), device=device), leaf(37, 45, device=device)
    grad = torch.randn(5, 131, 45, device=device)
    wanted = torch.zeros(37, 45)
    for token, row in zip(tokens.flatten().tolist(), grad.flatten(0, 1).cpu()):
        wanted[token] += row
    torch.use_deterministic_algorithms(True)
    try:
        shiplap.compile(F.embedding, strict=True)(tokens, table).backward(grad)
        variants = [k.variant for k in loops(F.embedding, tokens, table)[1]]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(table.grad.cpu(), wanted)
    assert ("ordered scatter" in variants) == (device.type == "cuda")


@pytest.mark.needs_gpu
@pytest.mark.needs_emulator
def test_a_long_odd_softmax_reads_its_row_once(device):
    x = torch.randn(4, 20011, device=device).bfloat16()
    (launch,) = launches(lambda x: x.softmax(-1), x)
    assert x.nbytes <= launch["global_read_bytes"] < 1.01 * x.nbytes


@pytest.mark.needs_gpu
@pytest.mark.needs_emulator
def test_a_transpose_is_coalesced(device):
    (launch,) = launches(lambda x: x.mT.contiguous(), torch.randn(2, 96, 160, device=device))
    assert launch["uncoalesced"] == launch["bank_conflicts"] == 0


@pytest.mark.needs_gpu
@pytest.mark.needs_emulator
def test_explain_counts_the_bytes_that_the_emulator_does(device):
    """A kernel that reads each element once. Passes over a short row read it from the L1 cache."""
    function = lambda x, y: ((z := F.gelu(x) * y), z.detach().sum(0))
    args = leaf(512, 256, device=device), leaf(512, 256, device=device, dtype=torch.bfloat16)
    counted = [
        each["global_read_bytes"] + each["global_write_bytes"] for each in launches(function, *args)
    ]
    kernels = shiplap.explain(function, *args).kernels
    assert [k.bytes for k in kernels] == pytest.approx(counted, rel=0.02)
    assert all(k.seconds > k.bytes / 4e12 and k.flops for k in kernels)
