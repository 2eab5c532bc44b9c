"""Splits a step's arguments along their first dimension."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

from .._torch import core


def split(arguments: Any, count: int) -> Iterator[tuple[float, Any]]:
    """Each microbatch's share of the rows, and its arguments. They differ by a row at most."""
    if count == 1:
        yield 1.0, arguments
        return
    sizes: set[int] = set()

    def note(value: Any) -> None:
        if isinstance(value, BlockMask) and len(value.shape) > 3 and value.shape[0] > 1:
            raise ValueError(
                "microbatches cannot split a BlockMask that differs within the batch: pass what it "
                "is made from, and call create_block_mask in forward"
            )
        if isinstance(value, torch.Tensor) and value.dim():
            sizes.add(len(value))

    core.map_leaves(note, arguments, BlockMask)
    rows = max(sizes, default=0)
    if sizes - {1, rows}:
        raise ValueError(
            "microbatches splits each tensor along its first dimension, unless that is 1, but the "
            f"arguments have the sizes {sorted(sizes)} there"
        )
    if not rows:
        raise ValueError("microbatches needs a tensor with rows among the arguments")
    count = min(count, rows)
    for begin, end in itertools.pairwise(rows * part // count for part in range(count + 1)):

        def cut(value: Any, begin: int = begin, end: int = end) -> Any:
            is_split = isinstance(value, torch.Tensor) and value.shape[:1] == (rows,)
            return value[begin:end].detach() if is_split else value

        yield (end - begin) / rows, core.map_leaves(cut, arguments, BlockMask)
