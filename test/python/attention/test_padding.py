"""Keys that no query keeps, and queries that keep no key, may hold anything."""

import itertools
import math

import dense
import pytest
import shiplap
import sweeps
import torch
from compare import assert_near
from shiplap._torch.fused_attention import FusedAttention
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.attention.varlen import varlen_attn

pytestmark = pytest.mark.gpu

QUERIES, KEYS = 150, 200


def spoilt(tensor, rows, dim=2):
    junk = torch.tensor([math.nan, math.inf, -math.inf]).to(tensor)
    junk = junk[torch.arange(tensor.shape[-1]) % 3]
    return torch.where(rows.view(-1, *[1] * (tensor.dim() - 1 - dim)), junk, tensor.detach())


def results(attend, q, k, v, gradient):
    torch.manual_seed(1)
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    output = attend(*inputs)
    return output, *torch.autograd.grad(output, inputs, gradient)


def assert_unaffected(attend, clean, padded):
    tolerance = 1e-4 if clean[0].dtype == torch.float32 else 2e-2
    pairs = zip("oqkv", results(attend, *padded), results(attend, *clean))
    for name, got, wanted in pairs:
        assert wanted.isfinite().all()
        assert_near(got, wanted, tolerance, name)


def masking(kind, device):
    """What attends, and the keys and queries that are padding."""
    sdpa = shiplap.scaled_dot_product_attention
    i, j = torch.arange(QUERIES, device=device), torch.arange(KEYS, device=device)
    keys, queries = (j < 3) | (j % 50 == 20) | (j >= 130), (i == 7) | (i >= 140)
    kept = ~keys & ~queries[:, None]
    if kind == "causal":
        return lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True), j >= QUERIES, i < 0
    if kind in ("boolean", "dropout"):
        rate = 0.3 * (kind == "dropout")
        return lambda *qkv: sdpa(*qkv, kept, rate, enable_gqa=True), keys, queries
    if kind in ("infinite bias", "finite bias"):
        bias = torch.where(keys, -math.inf if kind == "infinite bias" else -1e9, 0)[None]
        return lambda *qkv: sdpa(*qkv, bias, enable_gqa=True), keys, None
    if kind == "blocks":
        listed = torch.tensor([0, 2, 1, 3, 4, 5, 6], device=device).int().expand(1, 1, 5, 7)
        counts = listed.new_full((1, 1, 5), 2)
        mask = BlockMask.from_kv_blocks(counts, listed, BLOCK_SIZE=32, seq_lengths=(QUERIES, KEYS))
        keys, queries = (j // 32 != 0) & (j // 32 != 2), i < 0
    else:
        mask = create_block_mask(lambda b, h, i, j: kept[i, j], None, None, QUERIES, KEYS, device)
    cap = lambda s, *_: 5 * torch.tanh(s / 5)
    return lambda *qkv: shiplap.flex_attention(*qkv, cap, mask, enable_gqa=True), keys, queries


KINDS = ["boolean", "causal", "infinite bias", "flex", "finite bias", "dropout", "blocks"]
SETTINGS = [
    (torch.bfloat16, 64, False),
    (torch.float32, 24, False),
    (torch.float16, 64, True),
    (torch.float32, 64, True),
    (torch.bfloat16, 256, False),
    (torch.float16, 37, False),
]


@pytest.mark.parametrize("setting, kind", sweeps.every(5, [*itertools.product(SETTINGS, KINDS)]))
def test_padding_reaches_no_result(setting, kind, device, request):
    dtype, width, is_deterministic = setting
    torch.use_deterministic_algorithms(is_deterministic)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    attend, keys, queries = masking(kind, device)
    q, k, v = dense.inputs(device, 1, 2, QUERIES, width, keys=KEYS, groups=1, dtype=dtype)
    gradient = torch.randn_like(q)
    if queries is None:  # A bias is added to the key's score, so that must be a number.
        padded = q, k, spoilt(v, keys), gradient
    else:
        padded = spoilt(q, queries), spoilt(k, keys), spoilt(v, keys), spoilt(gradient, queries)
    assert_unaffected(attend, (q, k, v, gradient), padded)


@pytest.mark.parametrize("dtype, width", [(torch.float32, 16), (torch.bfloat16, 64)])
def test_rows_after_the_last_sequence(dtype, width, device):
    starts = torch.tensor([0, 9, 30], dtype=torch.int32, device=device)
    attend = shiplap.compile(lambda *qkv: varlen_attn(*qkv, starts, starts, 21, 21), strict=True)
    clean = [torch.randn(40, 2, width).to(device, dtype) for _ in range(4)]
    rows = torch.arange(40, device=device) >= 30
    assert_unaffected(attend, clean, [spoilt(x, rows, dim=0) for x in clean])
    first = [x[:9].transpose(0, 1)[None].double() for x in clean[:3]]
    assert_near(attend(*clean[:3])[:9], dense.attention(*first)[0][0].transpose(0, 1), 2e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_that_is_kept_is_never_hidden(dtype, device):
    attend, *_ = masking("boolean", device)
    for position, reached in enumerate(["oqkv", "oqkv", "oqk", "qkv"]):
        inputs = [*dense.inputs(device, 1, 2, QUERIES, 64, keys=KEYS, groups=1, dtype=dtype)]
        inputs = [x.detach() for x in (*inputs, torch.randn_like(inputs[0]))]
        inputs[position][0, 0, 10, 5] = math.nan
        for name, result in zip("oqkv", results(attend, *inputs)):
            assert result.isnan().any() or name not in reached, (position, name)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("kind", ["boolean", "causal"])
def test_pytorchs_kernels_never_meet_the_padding(kind, device):
    _, keys, queries = masking(kind, device)
    masks = [(~keys & ~queries[:, None]).expand(1, 2, -1, -1)] if kind == "boolean" else []
    options = 0.125, kind == "causal", bool(masks)

    def run(q, k, v, gradient):
        forward = [torch.empty_like(q), *q.new_empty(2, *q.shape[:3], dtype=torch.float32)]
        backward = [torch.empty_like(x) for x in (q, k, v)]
        FusedAttention(*options, False).run(2, [q, k, v, *masks], forward)
        FusedAttention(*options, True).run(2, [q, k, v, *forward, gradient, *masks], backward)
        return forward[0], *backward

    q, k, v = dense.inputs(device, 1, 2, QUERIES, 64, keys=KEYS, groups=1, dtype=torch.bfloat16)
    clean = q, k, v, torch.randn_like(q)
    padded = [spoilt(*pair) for pair in zip(clean, (queries, keys, keys, queries))]
    for got, wanted in zip(run(*padded), run(*clean)):
        assert wanted.isfinite().all()
        assert_near(got, wanted, 2e-2)
