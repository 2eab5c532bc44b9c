"""Flex attention, while a graph is traced."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from ..._torch import attention
from . import op, sdpa
from .shards import Shards


def has_blocks(block_mask: BlockMask | None) -> bool:
    return block_mask is not None and block_mask.BLOCK_SIZE[0] != attention.NO_BLOCKS


def check(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask | None, gqa: bool, p: float) -> None:
    if q.dim() != 4 or k.dim() != 4 or v.dim() != 4:
        raise ValueError(
            f"query, key and value must have 4 dimensions, but have {q.dim()}, {k.dim()} and "
            f"{v.dim()}"
        )
    sdpa.check_pairing(q, k, v)
    sdpa.check_dropout(p)
    (batch, heads, queries, _), (key_batch, groups, keys, _) = q.shape, k.shape
    if v.shape[:2] != k.shape[:2] or (key_batch != batch and key_batch != 1):
        raise ValueError(
            f"the batches and heads of query, key and value do not match: {tuple(q.shape)}, "
            f"{tuple(k.shape)} and {tuple(v.shape)}"
        )
    if heads != groups and (not gqa or groups == 0 or heads % groups != 0):
        hint = "" if gqa else " without enable_gqa=True"
        raise ValueError(f"{heads} query heads cannot share {groups} key heads{hint}")
    if mask is None or not has_blocks(mask):
        return
    if mask.seq_lengths[0] != queries or mask.seq_lengths[1] != keys:
        raise ValueError(
            f"the block mask was made for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} "
            f"keys, but there are {queries} queries and {keys} keys"
        )
    made_for = (1, 1, *mask.kv_num_blocks.shape[:-1])[-2:]
    if (made_for[0] != 1 and made_for[0] != batch) or (made_for[1] != 1 and made_for[1] != heads):
        raise ValueError(
            f"the block mask was made for a batch of {made_for[0]} and {made_for[1]} heads, but "
            f"the query has a batch of {batch} and {heads} heads"
        )
    if mask.kv_num_blocks.device != q.device:
        raise ValueError(
            f"the block mask is on {mask.kv_num_blocks.device}, but the query is on {q.device}"
        )


def lists_of(mask: BlockMask) -> tuple[Any, ...]:
    return mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices


def map_lists(lists: Sequence[Any], keys: Any, block: int) -> Tensor:
    """The block map of `lap.attention`, from a BlockMask's lists. It has a spare last column."""
    spare = (keys + block - 1) // block
    marks = lists[0].new_zeros((*lists[0].shape, spare + 1), dtype=torch.int8)
    for mark, (counts, indices) in enumerate((lists[:2], lists[2:]), 1):
        if counts is not None:
            listed = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
            columns = torch.where(listed, indices.long().clamp(max=spare), spare)
            marks = marks.scatter(-1, columns, mark)
    return marks[(None,) * (4 - marks.dim())]


def without_blocks(mask: BlockMask) -> BlockMask:
    """A mask for any lengths, if this one's blocks say no more than its function does."""
    if not has_blocks(mask):
        return mask
    batch, heads = (1, 1, *mask.kv_num_blocks.shape[:-1])[-2:]
    device, (_, keys), block = mask.kv_indices.device, mask.seq_lengths, mask.BLOCK_SIZE
    again = create_block_mask(mask.mask_mod, batch, heads, *mask.seq_lengths, device, block)
    given, implied = (map_lists(lists_of(m), keys, block[1])[..., :-1] for m in (mask, again))
    if not torch.equal(given, implied):
        return mask
    one = torch.ones(1, 1, 1, dtype=torch.int32, device=device)
    return BlockMask.from_kv_blocks(
        one, (one - 1)[..., None], BLOCK_SIZE=attention.NO_BLOCKS, mask_mod=mask.mask_mod
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Mods:
    """The traced functions of one call. Calling it while tracing gives the op's three results."""

    score: op.Region | None = None
    mask: op.Region | None = None
    mask_axes: tuple[int, ...] = ()  # which of the batch and the head the mask reads

    def __call__(
        self,
        qkv: Sequence[Tensor],
        captures: Sequence[Tensor],
        numbers: Sequence[Any],
        block_map: Tensor | None,
        block_size: Sequence[int],
        scale: float | None,
        dropout: float,
    ) -> tuple[Tensor, ...]:
        q, k, v = sdpa.autocast(*qkv)
        k, v = (op.expanded(x.to(q.dtype), (q.shape[0], *x.shape[1:])) for x in (k, v))
        # Blocks that were found for the first batch or head alone do not hold for the others.
        if block_map is not None and any(
            block_map.shape[axis] == 1 and q.shape[axis] != 1 for axis in self.mask_axes
        ):
            block_map = None
        shards = Shards(q, k, v)
        variant = op.Variant(
            1 / math.sqrt(int(q.shape[3])) if scale is None else scale,
            dropout,
            self.score,
            self.mask,
            (int(block_size[0]), int(block_size[1])),
            masks=() if block_map is None and self.mask else None,
        )
        parts = shards.parts(q, k, v)
        captures = [shards.whole(capture) for capture in captures]
        block_map = None if block_map is None else shards.local(block_map)
        numbers = [*shards.origin, *numbers]
        results = shards.attend(parts, variant, captures, numbers, block_map)
        return tuple(map(shards.joined, results))


def _examples(
    model: Tensor, k: Tensor, v: Tensor, score: Any, blocks: Any, scale: Any, _: Any, *captures: Any
) -> tuple[Tensor, ...]:
    learned = [c for c in captures[0] if isinstance(c, Tensor) and c.requires_grad]
    return Mods()((blocks[4], k, v), learned, (), None, (1, 1), 1.0, 0.0)


# Takes a plain tensor like q, then k, v, score_mod, (block map, two block sizes, dropout, q,
# mask_mod), the scale and a dictionary.
LIFT = attention.closure_lifting_op(_examples)
