"""What Dynamo traces for `create_block_mask`. It needs no sort, and the mask is never stored."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ..._torch import core, dynamo
from .flex import lists_of


def _listed(marked: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of marked blocks, and its columns with those first."""
    count, before = marked.sum(-1, keepdim=True), marked.cumsum(-1)
    columns = torch.arange(marked.shape[-1], device=marked.device).expand(marked.shape)
    places = torch.where(marked, before - 1, count + columns - before)
    indices = torch.zeros_like(places, dtype=torch.int32).scatter(-1, places, columns.int())
    return count.squeeze(-1).int(), indices


def create_block_mask(
    mask_mod: Any,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """The last two arguments concern other kernels than Shiplap's."""
    device = (torch.accelerator.current_accelerator() or "cpu") if device is None else device
    height, width = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    rows, columns = (Q_LEN + height - 1) // height, (KV_LEN + width - 1) // width

    def padded(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        kept = mask_mod(b, h, i.clamp(max=Q_LEN - 1), j.clamp(max=KV_LEN - 1))
        return kept & (i < Q_LEN) & (j < KV_LEN)

    pairs = create_mask(padded, B, H, rows * height, columns * width, device)
    counts = (
        pairs.unflatten(3, (columns, width))
        .unflatten(2, (rows, height))
        .sum((3, 5), dtype=torch.int32)
    )
    full = (counts == height * width) & separate_full_blocks
    partial = (counts > 0) & ~full
    lists = *_listed(partial), *_listed(full), *_listed(partial.mT), *_listed(full.mT)
    mask = BlockMask((Q_LEN, KV_LEN), *lists, (height, width), mask_mod)  # type: ignore[call-arg]
    mask.shiplap_source = dynamo.number_of_trace(), mask_mod, lists_of(mask)  # type: ignore[attr-defined]
    return mask


@torch.compiler.allow_in_graph
def _find_written(*tensors: Tensor) -> Tensor | None:
    return next((tensor for tensor in tensors if core.version_of(tensor)), None)


def follows_from_function(mask: BlockMask) -> bool:
    """Whether the graph that is being traced has made the mask, and left it as it was.

    Attention then needs none of its lists, which take a look at every pair.
    """
    trace, function, lists = getattr(mask, "shiplap_source", (None, None, ()))
    if trace != dynamo.number_of_trace() or function is not mask.mask_mod:
        return False
    is_same = all([made is now for made, now in zip(lists, lists_of(mask))])  # noqa: C419
    return is_same and _find_written(*lists) is None
