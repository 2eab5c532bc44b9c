"""Documents that are packed into one sequence, and change at each step."""

import dense
import pytest
import shiplap
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

pytestmark = pytest.mark.gpu


def compare(compiled, reference, *args):
    got, wanted = (
        outputs_and_gradients(compiled, args, {}, []),
        outputs_and_gradients(reference, widen(args), {}, []),
    )
    for ours, theirs in zip([*got[0], *got[1]], [*wanted[0], *wanted[1]], strict=True):
        assert_near(ours, theirs, 2e-5)


@pytest.mark.parametrize("window", [(-1, -1), (20, 0)])
def test_varlen(window, device):
    def one_by_one(q, k, v, starts, key_starts):
        parts = []
        for q_part, k_part, v_part in zip(
            *(
                x.tensor_split(s[1:-1].tolist())
                for x, s in ((q, starts), (k, key_starts), (v, key_starts))
            )
        ):
            distance = (
                torch.arange(len(q_part))[:, None]
                + len(k_part)
                - len(q_part)
                - torch.arange(len(k_part))
            )
            kept = (distance >= 0) & (distance <= window[0]) | (window[0] < 0)
            scores = torch.einsum("qhd,khd->hqk", q_part, k_part) / 4
            weights = scores.masked_fill(~kept.to(device), -torch.inf).softmax(-1)
            parts.append(torch.einsum("hqk,khd->qhd", weights, v_part))
        return torch.cat(parts)

    function = lambda q, k, v, *starts: varlen_attn(q, k, v, *starts, 300, 300, window_size=window)
    compiled, compiles = shiplap.compile(function, strict=True), []
    for starts, key_starts in (
        ([0, 5, 5, 290], [0, 9, 12, 300]),
        ([0, 30, 31, 50, 70], [0, 30, 33, 55, 81]),
    ):
        lengths = starts[-1], key_starts[-1], key_starts[-1]
        qkv = [torch.randn(n, 2, 16, device=device, requires_grad=True) for n in lengths]
        offsets = [torch.tensor(s, dtype=torch.int32, device=device) for s in (starts, key_starts)]
        compare(compiled, one_by_one, *qkv, *offsets)
        compiles.append(shiplap.stats().compiles)
    assert compiles[0] == compiles[1]


def test_a_block_mask_that_forward_makes(device):
    def rule(document):
        return lambda b, h, i, j: (document[b, i] == document[b, j]) & (i >= j)

    def attend(q, k, v, document):
        length = q.shape[2]
        mask = create_block_mask(rule(document), q.shape[0], None, length, length, q.device)
        return flex_attention(q, k, v, block_mask=mask)

    plain = lambda q, k, v, document: dense.attention(q, k, v, None, rule(document))[0]
    compiled, compiles = shiplap.compile(attend, strict=True), []
    for length in 300, 300, 411:
        document = (torch.rand(2, length, device=device) < 0.008).cumsum(1)
        compare(compiled, plain, *dense.inputs(device, 2, 1, length, 16), document)
        compiles.append(shiplap.stats().compiles)
    assert len(set(compiles)) == 1
    largest = max(
        kernel.bytes
        for kernel in shiplap.explain(
            attend, *dense.inputs(device, 2, 1, 4096, 16), document.new_zeros(2, 4096)
        ).kernels
    )
    assert largest < 4096**2


RULES = {
    "documents or a window": lambda t: lambda b, h, i, j: (t[i] == t[j]) | ((i - j).abs() < 9 * h),
    "flags": lambda t: lambda b, h, i, j: ((t[i] > 2) ^ (t[j] > 0)) & (t[i] - t[j] <= 3),
    "no bounds": lambda t: lambda b, h, i, j: (t[(i - j).abs()] < 1) & ((i ^ j) < 128),
}


@pytest.mark.parametrize("name", RULES)
def test_blocks_are_found_for_any_function(device, name):
    def attend(q, k, v, table):
        mask = create_block_mask(RULES[name](table), None, 2, 330, 330, q.device)
        return flex_attention(q, k, v, block_mask=mask)

    plain = lambda q, k, v, table: dense.attention(q, k, v, None, RULES[name](table))[0]
    table = torch.tensor([0, 5, 1, 4]).repeat_interleave(torch.tensor([70, 130, 3, 127]))
    compiled = shiplap.compile(attend, strict=True)
    compare(compiled, plain, *dense.inputs(device, 1, 2, 330, 16), table.to(device))


def test_a_block_mask_that_forward_edits(device):
    def attend(q, k, v):
        mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 256, 256, q.device)
        mask.full_kv_num_blocks.zero_()
        return flex_attention(q, k, v, block_mask=mask)

    within_blocks = lambda b, h, i, j: (i >= j) & (i // 128 == j // 128)
    plain = lambda q, k, v: dense.attention(q, k, v, None, within_blocks)[0]
    compare(shiplap.compile(attend, strict=True), plain, *dense.inputs(device, 1, 1, 256, 16))
