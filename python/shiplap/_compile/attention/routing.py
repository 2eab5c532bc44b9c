"""Sends the SDPA calls that a thread traces for Shiplap to Shiplap's op."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ..._torch import attention, core
from . import op, sdpa


class _Thread(threading.local):
    depth = 0  # of the calls that Shiplap is capturing or compiling


_thread = _Thread()


def traced_sdpa(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """What no kernel of ours takes, such as float64, is left to PyTorch."""
    if not _thread.depth:
        return attention.stock_sdpa(query, key, value, *args, **kwargs)
    is_ours = (
        core.is_fake(query)
        and min(query.dim(), value.dim()) >= 2
        and not query.is_nested
        and not op.limitation(query, value)
    )
    return (sdpa.fused if is_ours else in_pytorch)(query, key, value, *args, **kwargs)


def in_pytorch(
    query: Any, key: Any, value: Any, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """PyTorch's CPU kernel takes a float32 mask beside float64 queries, and misreads it."""
    if attn_mask is not None and attn_mask.is_floating_point() and query.dtype == torch.float64:
        attn_mask = attn_mask.double()
    return attention.stock_sdpa(query, key, value, attn_mask, *args, **kwargs)


def is_active() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def to_shiplap() -> Iterator[None]:
    """Other threads see no change."""
    attention.route_sdpa(traced_sdpa)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
