"""What Dynamo traces for PyTorch's `varlen_attn`: packed sequences as one masked attention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import attention_functions
from .attention import flex, sdpa

_BLOCK = 128


@torch.compiler.allow_in_graph
def _key_ranges(
    query: Tensor, key: Tensor, starts: Tensor, key_starts: Tensor, used: Any, window: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The first and last key of each query, and the block map that follows from those."""
    device, count = query.device, query.shape[0]
    positions = torch.arange(count, dtype=torch.int32, device=device)
    number = (positions[:, None] >= starts[1:]).sum(1).clamp(max=starts.shape[0] - 2)
    first = key_starts[number].int()
    last = (key_starts[number + 1] if used is None else first + used[number]).int() - 1
    # As in FlashAttention, a sequence's last query lies on its last key.
    diagonal = last - (starts[number + 1].int() - 1 - positions)
    if window[0] >= 0:
        first = torch.maximum(first, diagonal - window[0])
    if window[1] >= 0:
        last = torch.minimum(last, diagonal + window[1])
    last = torch.where(positions < starts[-1], last, -1)

    # With spare blocks no size is 1, which would take a compile of its own.
    rows, columns = (torch.arange(n // _BLOCK + 2, device=device) for n in (count, key.shape[0]))
    within = (_BLOCK * rows[:, None] + torch.arange(_BLOCK, device=device)).clamp(max=count - 1)
    low, high = _BLOCK * columns, _BLOCK * columns + _BLOCK - 1
    firsts, lasts = first[within], last[within]
    some = (firsts.amin(1, True) <= high) & (lasts.amax(1, True) >= low)
    every = (firsts.amax(1, True) <= low) & (lasts.amin(1, True) >= high)
    return first, last, (some.to(torch.int8) + every)[None, None]


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    if block_table is not None or cu_seq_k is None:
        raise NotImplementedError("Shiplap's varlen_attn needs cu_seq_k, and takes no block_table")
    q, k, v = sdpa.autocast(query, key, value)
    q, k, v = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    flex.check(q, k, v, None, enable_gqa, 0.0)
    first, last, blocks = _key_ranges(query, key, cu_seq_q, cu_seq_k, seqused_k, window_size)

    def keeps(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (first[i] <= j) & (j <= last[i])

    wants_lse = return_aux is not None and return_aux.lse
    options = (_BLOCK, _BLOCK), scale, 0.0, (wants_lse, False)
    output, lse, _ = attention_functions.lift(
        q, k, v, blocks, attention_functions.unchanged, keeps, *options
    )
    output = output[0].transpose(0, 1)
    return output if lse is None else (output, lse[0])
