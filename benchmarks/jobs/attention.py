"""Each feature of attention. The peers use SDPA: stock `flex_attention` cannot train on a CPU."""

from collections.abc import Callable
from typing import Any

import shiplap
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .job import Contest, Draw, call, call_random, job


def inputs(draw: Draw, group: int = 1, queries: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    keys = draw.size(256, 8192) if queries else draw.size(48, 1536)
    batch, heads, width = draw.size(1, 4), draw.size(2, 8), draw.choose(32, 64, 72, 128)
    draw.sizes.append(width)
    k, v = (draw.tensor(batch, heads, keys, width) for _ in range(2))
    return draw.tensor(batch, heads * group, queries or keys, width), k, v


def distances(q: Tensor) -> Tensor:
    return torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])


def padding(q: Tensor) -> Tensor:
    batch, _, length, _ = q.shape
    return torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1, 1, 1))


def sdpa(**options: Any) -> Callable[..., Tensor]:
    return lambda *args: F.scaled_dot_product_attention(*args, **options)


@job
def attention_plain(draw: Draw) -> Contest:
    return call(draw, sdpa(), *inputs(draw))


@job
def attention_causal(draw: Draw) -> Contest:
    return call(draw, sdpa(is_causal=True), *inputs(draw))


@job
def attention_grouped(draw: Draw) -> Contest:
    return call(draw, sdpa(is_causal=True, enable_gqa=True), *inputs(draw, group=4))


@job
def attention_one_query(draw: Draw) -> Contest:
    draw.backward = False
    return call(draw, sdpa(), *inputs(draw, queries=1))


@job
def attention_few_queries(draw: Draw) -> Contest:
    draw.backward = False
    return call(draw, sdpa(enable_gqa=True), *inputs(draw, 4, draw.size(1, 8)))


@job
def attention_dropout(draw: Draw) -> Contest:
    q, k, v = inputs(draw)
    return call_random(draw, sdpa(dropout_p=0.1), q, k, v, padding(q))


@job
def attention_learned_bias(draw: Draw) -> Contest:
    q, k, v = inputs(draw)
    return call(draw, sdpa(), q, k, v, draw.tensor(q.shape[1], q.shape[2], q.shape[2]))


@job
def attention_soft_cap(draw: Draw) -> Contest:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = 20 * torch.tanh(q @ k.mT * q.shape[-1] ** -0.5 / 20)
        return scores.masked_fill(distances(q) < 0, -torch.inf).softmax(-1) @ v

    return call(draw, attend, *inputs(draw))


@job
def attention_documents(draw: Draw) -> Contest:
    """The mask is made in each call."""
    q, k, v = inputs(draw)
    length = q.shape[2]
    documents = torch.randint(5, (length,)).sort().values

    def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = (documents[:, None] == documents) & (distances(q) >= 0)
        return F.scaled_dot_product_attention(q, k, v, mask)

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (documents[i] == documents[j]) & (i >= j)

    def sparse(q: Tensor, k: Tensor, v: Tensor) -> Any:
        blocks = create_block_mask(keeps, None, None, length, length, "cpu")
        return flex_attention(q, k, v, block_mask=blocks)

    return call(draw, dense, q, k, v, Shiplap=shiplap.compile(sparse))


@job
def function_flex_attention(draw: Draw) -> Contest:
    """ALiBi in a sliding window."""
    q, k, v = inputs(draw)
    length, slopes = q.shape[2], torch.rand(q.shape[1]) / 8
    window, far = draw.size(16, length), distances(q)
    bias = (-slopes[:, None, None] * far).masked_fill((far < 0) | (far > window), -torch.inf)
    blocks = create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j <= window), None, None, length, length, "cpu"
    )

    def alibi(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - slopes[h] * (i - j)

    def ours(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Any:
        return shiplap.flex_attention(q, k, v, alibi, blocks)

    return call(draw, sdpa(), q, k, v, bias[None].to(q.dtype), Shiplap=ours)


@job
def function_sdpa(draw: Draw) -> Contest:
    q, k, v = inputs(draw)
    return call(draw, sdpa(), q, k, v, padding(q), Shiplap=shiplap.scaled_dot_product_attention)
