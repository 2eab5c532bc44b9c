"""Makes a call's batch sizes and lengths symbolic from the first trace on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from .._torch import core, dynamo


@contextlib.contextmanager
def symbolic(arguments: Any) -> Iterator[None]:
    """Any other size becomes a symbol when it first changes."""
    marked = [
        tensor
        for tensor in core.leaves(arguments)
        if isinstance(tensor, torch.Tensor)
        # AOTAutograd miscounts a DTensor's sizes if one that is marked turns out to be fixed.
        and not isinstance(tensor, nn.Parameter | DTensor)
        and dynamo.mark_symbolic(tensor, _varying_dims(tensor))
    ]
    try:
        yield
    finally:
        for tensor in marked:
            dynamo.unmark(tensor)


def _varying_dims(tensor: torch.Tensor) -> list[int]:
    """Those that are likely a batch or a length, rather than a width or a count of heads."""
    rank = tensor.dim()
    if not tensor.is_floating_point():
        return list(range(rank))
    return [0, rank - 2] if rank >= 2 else []
