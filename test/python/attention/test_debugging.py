"""The op's plain form, and what a mistake in a score function is told."""

import dense
import pytest
import shiplap
import torch
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

TABLE = torch.randn(2, 32)


@pytest.fixture
def eager():
    before = shiplap.stats()
    with torch.compiler.set_stance("force_eager"):
        yield
    assert shiplap.stats() == before


def below(length):
    return create_block_mask(lambda b, h, i, j: i > j, None, None, length, length, "cpu")


def test_a_score_function_can_be_watched(eager, capsys):
    q, k, v = dense.inputs("cpu", 1, 2, 3, 4)
    listed, grid = [], torch.zeros(1, 2, 3, 3)

    def score_mod(s, b, h, i, j):
        print(f"{(i - j).tolist()}")
        listed.append(s)
        grid[b, h, i, j] = s
        assert s.shape == () and not s.isnan()
        return s

    shiplap.flex_attention(q, k, v, score_mod, below(3))
    scores = (q @ k.mT / 2).tril(-1)
    assert capsys.readouterr().out == "[1, 2, 1, 1, 2, 1]\n"
    torch.testing.assert_close(grid, scores)
    torch.testing.assert_close(listed[0].sum(), scores.sum())


@pytest.mark.parametrize("is_stock", [False, True])
def test_gradcheck_in_float64(eager, is_stock):
    def attend(q, k, v, slopes, table):
        # At a masked pair the logarithm is NaN, and the index is out of range.
        score_mod = lambda s, b, h, i, j: s + slopes[h] * (i - j).log() + table[j - i + 4]
        function = flex_attention if is_stock else shiplap.flex_attention
        output, aux = function(
            q, k, v, score_mod, below(5), enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        return output, aux.lse[..., 1:]

    qkv = dense.inputs("cpu", 1, 2, 5, 2, groups=1, dtype=torch.float64)
    captures = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (2, 4)]
    compiled = shiplap.compile(attend, strict=True)
    assert torch.autograd.gradcheck(compiled, [*qkv, *captures], fast_mode=True)
    assert torch.autograd.gradgradcheck(compiled, [*qkv, *captures], fast_mode=True)
    assert not compiled(*qkv, *captures)[0][:, :, 0].any()


def test_anomaly_mode_names_the_line(eager):
    qkv = dense.inputs("cpu", 1, 2, 4, 4)
    in_forward = lambda s, b, h, i, j: s + (i - j).log()
    in_backward = lambda s, b, h, i, j: (s * 0).sqrt()
    with torch.autograd.set_detect_anomaly(True):
        with pytest.raises(
            RuntimeError, match="log gave NaN for batch 0, head 0, query 0 and key 1"
        ):
            shiplap.flex_attention(*qkv, in_forward)
        with pytest.warns(UserWarning, match=r"\(s \* 0\).sqrt"), pytest.raises(RuntimeError):
            shiplap.flex_attention(*qkv, in_backward).sum().backward()


def test_plain_block_lists(eager):
    indices = torch.arange(3, dtype=torch.int32).view(1, 1, 3, 1).repeat(1, 1, 1, 3)
    blocks = BlockMask.from_kv_blocks(torch.ones_like(indices[..., 0]), indices, BLOCK_SIZE=4)
    dense.check(
        lambda *qkv: shiplap.flex_attention(*qkv, block_mask=blocks),
        lambda *qkv: dense.attention(*qkv, None, lambda b, h, i, j: i // 4 == j // 4)[0],
        *dense.inputs("cpu", 2, 2, 12, 8),
    )


def test_plain_padding_may_be_nan(eager):
    is_real = torch.arange(6) < 4
    qkv = [x.where(is_real[:, None], torch.nan) for x in dense.inputs("cpu", 1, 2, 6, 4)]
    attend = lambda *qkv: shiplap.scaled_dot_product_attention(*qkv, is_real[:, None] & is_real)
    assert all(x.isfinite().all() for x in dense.results(attend, qkv))


@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (2, 1, 3)])
def test_plain_sdpa(eager, lead):
    q, k, v = (torch.randn(*lead, length, 4, dtype=torch.float64) for length in (5, 7, 7))
    bias = torch.randn(*lead, 1, 7, dtype=torch.float64)
    for options in (
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": bias},
        {"attn_mask": torch.rand(*lead, 5, 7) < 0.3},
        {"attn_mask": causal_lower_right(5, 7)},
    ):
        torch.testing.assert_close(
            shiplap.scaled_dot_product_attention(q, k, v, **options),
            F.scaled_dot_product_attention(q, k, v, **options),
        )


@pytest.mark.parametrize("kind", ["flex", "sdpa"])
def test_in_a_graph_that_runs_in_pytorch_whole(kind):
    blocks, rows = below(6), torch.arange(2)

    def model(q, table, is_reference=False):
        slopes = F.embedding(rows, table.detach().requires_grad_(), sparse=True)[:, 0] * table[0]
        score_mod = lambda s, b, h, i, j: s + slopes[h] * (j - i)
        if kind == "sdpa":
            attend = F if is_reference else shiplap
            return attend.scaled_dot_product_attention(q, q, q, slopes.view(2, 1, 1) * q[..., :6])
        if is_reference:
            return dense.attention(q, q, q, score_mod, blocks.mask_mod)[0]
        return flex_attention(q, q, q, score_mod, blocks)

    def second_derivatives(function, *options):
        (slope,) = torch.autograd.grad(
            function(q, table, *options).square().sum(), q, None, True, True
        )
        return torch.autograd.grad(slope.square().sum(), (q, table))

    q, table = torch.randn(1, 2, 6, 8, requires_grad=True), torch.randn(2, 1, requires_grad=True)
    with pytest.warns(UserWarning, match="whole graph"):
        got = second_derivatives(shiplap.compile(model))
    torch.testing.assert_close(got, second_derivatives(model, True), rtol=1e-4, atol=1e-3)


def forgets_to_return(s, b, h, i, j):
    s + 1


def branches(s, b, h, i, j):
    return s if i > j else -s


def writes(s, b, h, i, j):
    TABLE[h, j] = s


def prints(s, b, h, i, j):
    print(s)


SEEN, COMPLEX = [], torch.ones(2, dtype=torch.complex64)
# Each function, how far below its first line the mistake is, and what the error says.
MISTAKES = [
    (forgets_to_return, 0, "must return one number, not None"),
    (branches, 1, "use torch.where"),
    (prints, 1, "cannot print(?s:.*)force_eager"),
    (writes, 1, "writes to a tensor"),
    (lambda s, b, h, i, j: s + TABLE[h], 0, r"not a tensor of shape \(32,\)"),
    (lambda s, b, h, i, j: (s, s), 0, "not a tuple"),
    (lambda s, b, h, i, j: s + tabel[h], 0, "tabel"),  # noqa: F821
    (lambda s, i, j: s, 0, "[Aa]rgument"),
    (lambda s, b, h, i, j: SEEN.append(s) or s, 0, "changes a Python object"),
    (lambda s, b, h, i, j: s + TABLE[h, i, j], 0, "too many indices"),
    (lambda s, b, h, i, j: s + TABLE[5, 0], 0, "index 5 .* size 2"),
    (lambda s, b, h, i, j: s + [1.0, 2.0][h], 0, "index a tensor rather than a list"),
    (lambda s, b, h, i, j: s + COMPLEX[h].abs(), 0, "complex64"),
]


@pytest.mark.parametrize("number", range(len(MISTAKES)))
def test_a_mistake_is_named_with_its_line(number):
    score_mod, offset, words = MISTAKES[number]
    attend = shiplap.compile(flex_attention) if number % 2 else shiplap.flex_attention
    line = score_mod.__code__.co_firstlineno + offset
    with pytest.raises(RuntimeError, match=rf"test_debugging.py:{line}\b.*{words}"):
        attend(*dense.inputs("cpu", 1, 2, 8, 8), score_mod)


@pytest.mark.parametrize(
    "shift, words",
    [
        (26, "index 32 is out of range for a dimension of size 32"),
        (-33, "an index 1 before the start is out of range for a dimension of size 32"),
        (1 << 20, "index out of range"),
    ],
)
def test_an_index_out_of_range_is_given_with_the_size(shift, words):
    score_mod = lambda s, b, h, i, j: s + TABLE[h, j + shift]
    with pytest.raises(IndexError, match=f"^{words} in .* at .*test_debugging.py"):
        shiplap.flex_attention(*dense.inputs("cpu", 1, 2, 7, 8), score_mod)
