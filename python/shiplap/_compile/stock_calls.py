"""Has Dynamo trace Shiplap's functions in the place of a model's stock calls."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import flex_attention as stock
from torch.nn.attention import varlen as stock_varlen

from .._torch import attention, frames, patches
from . import between_graphs
from .attention import block_masks, routing
from .attention_functions import flex_attention
from .rewrites import cross_entropy
from .varlen import varlen_attn

_STOCK_CODE = stock.flex_attention.__code__


def _trust_causal_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch's own test reads the mask's elements, which would break the graph. A mask that is not
    known to be causal is applied as it stands, with the same result."""
    return is_causal is True


def _take_any_device(*_: Any) -> None:
    """Where a graph starts at stock `flex_attention` itself, only its refusal of CPUs goes."""


def _has_no_fast_path() -> bool:
    """In evaluation, that of `nn.MultiheadAttention` would hide a whole layer in one op."""
    return False


def _may_be_padded(_: Any) -> bool:
    """Transformers reads a padding mask to leave out one that is all ones, which would break the
    graph. Applying it gives the same result."""
    return False


@functools.cache
def _substitute_in_transformers(test: Any) -> None:
    patches.substitute(test, _may_be_padded, routing.is_active)


@functools.cache
def _substitute() -> None:
    for function, replacement in between_graphs.COLLECTIVES.items():
        patches.substitute(function, replacement, routing.is_active)
    for function, replacement in (
        (stock.flex_attention, flex_attention),
        (stock.create_block_mask, block_masks.create_block_mask),
        (stock_varlen.varlen_attn, varlen_attn),
        (attention.DEVICE_TEST, _take_any_device),
        (attention.CAUSAL_TEST, _trust_causal_hint),
        (torch.backends.mha.get_fastpath_enabled, _has_no_fast_path),
        (
            getattr(torch.nn.functional, "linear_cross_entropy", None),
            cross_entropy.linear_cross_entropy,
        ),
    ):
        if function:
            patches.substitute(function, replacement, routing.is_active)


@contextlib.contextmanager
def stock_calls() -> Iterator[None]:
    """Stock attention that this thread traces becomes Shiplap's. Other threads see no change."""
    _substitute()
    if test := getattr(sys.modules.get("transformers.masking_utils"), "fast_all", None):
        _substitute_in_transformers(test)
    redirects = frames.is_dynamo_off() and not routing.is_active()
    if redirects:
        stock.flex_attention.__code__ = _redirected.__code__
    try:
        with routing.to_shiplap():
            yield
    finally:
        if redirects:
            stock.flex_attention.__code__ = _STOCK_CODE


def _redirected(*args: Any, **kwargs: Any) -> Any:
    """With Dynamo off, nothing else can replace a function that a model has imported by name. This
    code runs with the stock function's globals."""
    return __import__("shiplap").flex_attention(*args, **kwargs)


def explain_stock_refusal(error: Exception) -> None:
    """When tracing our function fails, Dynamo calls the stock one, whose error hides the cause."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is _STOCK_CODE:
            names = inspect.signature(stock.flex_attention).parameters
            flex_attention(**{name: frame.f_locals[name] for name in names})
