import dense
import pytest
import shiplap
import torch
from compare import check
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

pytestmark = pytest.mark.gpu


def plain(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    if enable_gqa:
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    if mask is not None:
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -torch.inf) if is_boolean else scores + mask
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0).to(v.dtype) @ v


def compare(*tensors, **options):
    return dense.check(
        lambda *tensors: shiplap.scaled_dot_product_attention(*tensors, **options),
        lambda *tensors: plain(*tensors, **options),
        *tensors,
    )


def leaves(device, *shapes):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def test_causal_is_anchored_at_the_top_left(device):
    compare(*dense.inputs(device, 2, 2, 2, 8, keys=5), is_causal=True)


@pytest.mark.parametrize(
    "query, key, mask",
    [
        ((), (), (9, 11)),
        ((3,), (3,), (11,)),
        ((2, 3), (1, 1), (3, 1, 11)),
        ((2, 3, 2), (3, 2), (2, 1, 2, 9, 11)),
    ],
)
def test_ranks_and_broadcasting(device, query, key, mask):
    compare(*leaves(device, (*query, 9, 8), (*key, 11, 8), (*key, 11, 4), mask), scale=0.3)


def test_shared_heads(device):
    compare(*leaves(device, (2, 6, 9, 8), (2, 2, 11, 8), (2, 3, 11, 8)), enable_gqa=True)


@pytest.mark.parametrize("shape", [(2, 1, 1, 200), (2, 2, 130, 200), (130, 1)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_boolean_masks(device, shape, is_causal):
    mask = torch.rand(shape, device=device) < 0.7
    mask[..., :64], mask[..., 64:128] = True, False
    compare(*dense.inputs(device, 2, 2, 130, 8, keys=200), mask, is_causal=is_causal)


def test_a_mask_of_another_dtype_that_alone_needs_a_gradient(device):
    qkv = [x.detach() for x in dense.inputs(device, 2, 2, 20, 8)]
    compare(*qkv, torch.randn(20, 20, dtype=torch.float64, device=device, requires_grad=True))


def test_a_row_masked_with_a_huge_number_is_uniform(device):
    q, k, v = dense.inputs(device, 1, 1, 8, 8)
    mask = torch.zeros(8, 8, device=device)
    mask[3] = torch.finfo(torch.float32).min
    output = compare(q, k, v, mask)[0]
    torch.testing.assert_close(output[0, 0, 3], v[0, 0].mean(0))


@pytest.mark.parametrize("queries, keys", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    qkv = dense.inputs(device, 2, 2, queries, 8, keys=keys)
    got = dense.results(shiplap.scaled_dot_product_attention, qkv)
    assert [x.shape for x in got] == [x.shape for x in (qkv[0], *qkv)]
    assert not any(x.any() for x in got)


def test_autocast(device):
    q, k, v = dense.inputs(device, 1, 2, 30, 16)
    stock = shiplap.compile(F.scaled_dot_product_attention, strict=True)
    for function in (shiplap.scaled_dot_product_attention, stock):
        with torch.autocast(device.type, torch.bfloat16):
            output = function(q, k, v.bfloat16())
        wanted = shiplap.scaled_dot_product_attention(*(x.bfloat16() for x in (q, k, v)))
        torch.testing.assert_close(output, wanted, rtol=0, atol=0)


def test_a_mask_and_dropout_are_fused_where_only_flash_is_allowed(device):
    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.2)

    q, k, _ = dense.inputs(device, 2, 2, 64, 64, dtype=torch.float16)
    v = torch.eye(64).to(q).repeat(2, 2, 1, 1).requires_grad_()
    mask = torch.rand(2, 1, 64, 64, device=device) < 0.5
    output = shiplap.compile(attend, strict=True)(q, k, v, mask)
    weights = plain(q.float(), k.float(), v.float(), mask)
    torch.testing.assert_close(output.float(), weights * (output != 0) / 0.8, rtol=2e-3, atol=1e-6)
    assert abs((output != 0).sum() / (weights != 0).sum() - 0.8) < 0.02
    report = shiplap.explain(attend, q, k, v, mask)
    assert {k.graph for k in report.kernels if "fused" in k.variant} == {"forward", "backward"}
    assert not report.fallbacks and not report.graph_breaks


def test_transformer_encoder(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to(device)
    padding = torch.arange(12, device=device) >= torch.tensor([[12], [7], [9]], device=device)
    (x,) = leaves(device, (3, 12, 16))
    check(model, x, src_key_padding_mask=padding)
    assert "lap.attention_backward" in shiplap.explain(model, x).ir


def test_an_encoder_is_compiled_in_evaluation_too(device):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).eval().to(device)
    x = torch.randn(2, 7, 32, device=device)
    padding = (torch.arange(7) >= torch.tensor([[7], [4]])).to(device)
    wanted = model(x, src_key_padding_mask=padding)
    compiled = shiplap.compile(model, strict=True)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x, src_key_padding_mask=padding), wanted)
        torch.testing.assert_close(compiled(x[:1]), wanted[:1])
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    "bias, queries, keys",
    [
        (causal_lower_right, 3, 7),
        (causal_lower_right, 70, 200),
        (causal_lower_right, 9, 9),
        (causal_upper_left, 3, 7),
    ],
)
def test_a_causal_bias_stands_for_its_mask(device, bias, queries, keys):
    shift = keys - queries if bias is causal_lower_right else 0
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(shift)
    qkv = dense.inputs(device, 2, 2, queries, 16, keys=keys)
    ours = lambda *qkv: shiplap.scaled_dot_product_attention(*qkv, bias(queries, keys))
    dense.check(ours, lambda *qkv: plain(*qkv, mask), *qkv)
    dense.check(shiplap.compile(ours, strict=True), lambda *qkv: plain(*qkv, mask), *qkv)


def test_a_causal_bias_for_other_lengths(device):
    qkv = dense.inputs(device, 1, 1, 3, 8, keys=7)
    with pytest.raises(ValueError, match="for 2 queries and 7 keys, but there are 3 and 7"):
        shiplap.scaled_dot_product_attention(*qkv, causal_lower_right(2, 7))


def test_a_transformer_takes_a_causal_mask_without_a_hint(device):
    model = nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True).to(device)
    source, target = leaves(device, (2, 5, 16), (2, 4, 16))
    causal = lambda length: torch.ones(length, length, dtype=torch.bool, device=device).triu(1)
    check(model, source, target, causal(5), causal(4))


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("is_whole_graph", [False, True])
@pytest.mark.parametrize(
    "dtype, width, mask_dtype, scale",
    [
        (torch.float64, 8, torch.float32, None),
        (torch.float64, 8, None, -0.3),
        (torch.float32, 520, None, 0.0),
        (torch.float32, 520, torch.float64, None),
    ],
)
def test_what_is_left_to_pytorch_is_right(dtype, width, mask_dtype, scale, is_whole_graph, device):
    def attend(q, k, v):
        if is_whole_graph:
            v = v + 0 * F.embedding(q.new_zeros((), dtype=torch.long), table, sparse=True).to(v)
        options = {"is_causal": mask is None, "scale": scale}
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    table = torch.ones(1, 1, device=device, requires_grad=True)
    mask = mask_dtype and torch.randn(32, 32).to(device, mask_dtype)
    score = lambda s, b, h, i, j: (
        s + (torch.where(i >= j, 0, -torch.inf) if mask is None else mask[i, j])
    )
    plain = lambda q, k, v: dense.attention(q, k, v, score, scale=scale)[0]
    dense.check(shiplap.compile(attend), plain, *dense.inputs(device, 1, 1, 32, width, dtype=dtype))


def test_keys_that_a_model_repeats_are_not_copied(device):
    def attend(q, k, v):
        repeat = lambda x: x[:, :, None].expand(2, 2, 3, 40, 8).reshape(2, 6, 40, 8)
        keys, values = repeat(k * 1), repeat(doubled := v * 2)
        doubled.zero_()
        return torch.nn.functional.scaled_dot_product_attention(q, keys, values, is_causal=True)

    inputs = [
        torch.randn(2, heads, 40, 8, device=device, requires_grad=True) for heads in (6, 2, 2)
    ]
    results = [f(*inputs) for f in (shiplap.compile(attend, strict=True), attend)]
    ours, eager = ((y, *torch.autograd.grad(y.sin().sum(), inputs)) for y in results)
    torch.testing.assert_close(ours, eager)
    (line,) = (x for x in shiplap.explain(attend, *inputs).ir.splitlines() if "lap.attention " in x)
    assert line.count("x2x40x8xf32") == 2
