"""The ways in which a CPU cuts and joins attention's work."""

import dense
import pytest
import shiplap
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def inputs(dtype, queries, width):
    shapes = (2, 6, queries, width), (2, 2, 200, width), (2, 2, 200, width + 16)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def attend(q, k, v, mask):
    return shiplap.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def plain(q, k, v, mask):
    k, v = (x.repeat_interleave(3, 1) for x in (k, v))
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -torch.inf)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("dtype, width", [(torch.float32, 144), (torch.bfloat16, 72)])
def test_few_queries_and_many(dtype, width):
    for queries in 2, 4, 5, 150:
        mask = torch.rand(2, 6, queries, 200) < 0.7
        mask[:, ::2, :, 64:128] = False
        dense.check(attend, plain, *inputs(dtype, queries, width), mask)


@pytest.mark.parametrize("queries", [3, 700])
def test_results_repeat_on_any_number_of_threads(queries):
    q, k, v = inputs(torch.float32, queries, 144)
    mask = (torch.rand(2, 6, queries, 200) < 0.7) & (torch.arange(200) < 150)
    padded = [x.detach().index_fill(2, torch.arange(150, 200), torch.nan) for x in (k, v)]
    threads, results = torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(attend(q, *(x.requires_grad_() for x in padded), mask))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], attend(q, k, v, mask))


def test_one_module_serves_lengths_on_both_sides_of_a_block():
    attend_to_all = shiplap.compile(torch.nn.functional.scaled_dot_product_attention)
    compiles = []
    for length in 40, 100:
        q = torch.randn(2, 2, length, 8)
        attend_to_all(q, q.clone(), q.clone(), torch.ones(2, 1, length, length, dtype=torch.bool))
        compiles.append(shiplap.stats().compiles)
    assert compiles[0] == compiles[1]


def test_a_mask_that_forward_makes_costs_little_at_any_length():
    def attend(q, k, v, document):
        keeps = lambda b, h, i, j: (document[i] == document[j]) & (i >= j)
        mask = create_block_mask(keeps, None, None, len(document), len(document), q.device)
        return flex_attention(q, k, v, block_mask=mask)

    length = 262_144
    qkv = (torch.empty(1, 8, length, 64, device="meta") for _ in range(3))
    document = torch.empty(length, dtype=torch.long, device="meta")
    *mask, _ = shiplap.explain(attend, *qkv, document).kernels
    # The map has a byte for each block. Counting each block's pairs would take four more.
    assert 0 < sum(kernel.bytes for kernel in mask) < 2 * (length // 64) ** 2
