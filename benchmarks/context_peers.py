"""Two ways to spread a sequence over ranks by hand, since stock PyTorch has none on a CPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from data_parallel import gpt
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

# Attention of some consecutive queries over all the keys up to their last.
Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]
# SDPA's own kernel. Unlike the function, it takes a bias and skips the causal tiles too.
_SDPA = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def mask_of(ends: Sequence[int], queries: range) -> BlockMask:
    """Causal within each of the documents that have those ends."""
    documents = torch.bucketize(torch.arange(ends[-1]), torch.tensor(ends), right=True)
    first = queries.start

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        is_past = i + first >= j
        return is_past if len(ends) == 1 else is_past & (documents[i + first] == documents[j])

    return create_block_mask(keeps, None, None, len(queries), queries.stop, "cpu")


def flex_kernel(slopes: Tensor, ends: Sequence[int], queries: range) -> Kernel:
    mask, first = mask_of(ends, queries), queries.start
    alibi = lambda score, b, h, i, j: score + (j - i - first) * slopes[h]
    return lambda q, k, v: flex_attention(q, k, v, alibi, mask)


def sdpa_kernel(slopes: Tensor, ends: Sequence[int], queries: range) -> Kernel:
    """One call for each document. A row's softmax ignores the query's part of ALiBi, so a mask is
    dense only where the queries begin inside a document."""
    calls = []
    for begin, end in itertools.pairwise([0, *ends]):
        first, end = max(begin, queries.start), min(end, queries.stop)
        if first >= end:
            continue
        bias = (slopes[:, None] * torch.arange(begin - end, 0))[None, :, None]
        if first > begin:
            is_future = torch.arange(first, end)[:, None] < torch.arange(begin, end)
            bias = bias.masked_fill(is_future, -torch.inf)
        rows = slice(first - queries.start, end - queries.start)
        calls.append((rows, slice(begin, end), {"attn_mask": bias, "is_causal": first == begin}))
    return lambda q, k, v: torch.cat(
        [
            _SDPA(q[:, :, rows], k[:, :, keys], v[:, :, keys], **options)[0]
            for rows, keys, options in calls
        ],
        2,
    )


def gather_keys(model: nn.Module, ends: Sequence[int], make: Callable[..., Kernel]) -> Tensor:
    """Each rank has a chunk from each end, and gathers all keys. Gives this rank's positions."""
    rank, size, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    chunks = torch.arange(ends[-1]).view(2 * size, -1)
    owned = torch.stack([chunks[:size], chunks[size:].flip(0)], 1)
    order = owned.flatten().argsort()
    ranges = [range(int(chunk[0]), int(chunk[-1]) + 1) for chunk in owned[rank]]
    kernels = [make(model.blocks[0].attention.slopes, ends, own) for own in ranges]  # type: ignore

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Any) -> Tensor:
        both = torch.stack([k, v]).movedim(3, 0).contiguous()
        k, v = collectives.all_gather_single_autograd(both, 0, group)[order].movedim(0, 3)
        pieces = zip(kernels, q.chunk(2, 2), ranges)
        return torch.cat([f(x, k[:, :, : r.stop], v[:, :, : r.stop]) for f, x, r in pieces], 2)

    _replace_attention(model, attend)
    return owned[rank].flatten()


def exchange_heads(model: nn.Module, ends: Sequence[int], make: Callable[..., Kernel]) -> Tensor:
    """Ulysses: each rank attends with some heads over all tokens. Gives this rank's positions."""
    rank, size = dist.get_rank(), dist.get_world_size()
    slopes = model.blocks[0].attention.slopes.chunk(size)[rank]  # type: ignore
    kernel = make(slopes, ends, range(ends[-1]))
    exchange = functools.partial(
        collectives.all_to_all_single_autograd,
        output_split_sizes=None,
        input_split_sizes=None,
        group=dist.group.WORLD,
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Any) -> Tensor:
        sent = torch.stack([q, k, v]).unflatten(2, (size, -1)).movedim(2, 0).contiguous()
        q, k, v = exchange(sent).movedim(0, 3).flatten(3, 4)
        sent = kernel(q, k, v).unflatten(2, (size, -1)).movedim(2, 0).contiguous()
        return exchange(sent).movedim(0, 1).flatten(1, 2)

    _replace_attention(model, attend)
    return torch.arange(ends[-1]).chunk(size)[rank]


def _replace_attention(model: nn.Module, attend: Callable[..., Tensor]) -> None:
    for module in model.modules():
        if isinstance(module, gpt.Attention):
            module.attend = attend  # type: ignore[method-assign]
