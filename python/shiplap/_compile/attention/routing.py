"""Sends the SDPA calls that a thread traces for Shiplap to Shiplap's op."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from ..._torch import attention, core, patches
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
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    *args: Any,
    scale: float | None = None,
    **kwargs: Any,
) -> Any:
    """Stock SDPA, but for the inputs that its CPU kernel gets wrong."""
    query, key, value = sdpa.autocast(query, key, value)
    if attn_mask is not None and attn_mask.is_floating_point():
        is_readable = attn_mask.dtype == torch.float32 and query.dtype != torch.float64
        attn_mask = attn_mask if is_readable else attn_mask.to(query.dtype)
    if scale is not None and scale <= 0:  # It would scale the causal mask's infinities too.
        query, scale = (-query, -scale) if scale < 0 else (query * 0, 1.0)
    return attention.stock_sdpa(query, key, value, attn_mask, *args, scale=scale, **kwargs)


def leave_to_pytorch(module: fx.GraphModule) -> None:
    """A pass over a graph of Dynamo's that is never compiled."""
    stock = torch.nn.functional.scaled_dot_product_attention
    for node in module.graph.find_nodes(op="call_function", target=stock):
        node.target = in_pytorch


def is_active() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def to_shiplap() -> Iterator[None]:
    """Other threads see no change."""
    patches.route_sdpa(traced_sdpa)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
