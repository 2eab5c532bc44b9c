"""What Dynamo's graph calls in the place of a function that would make a constant of a float.

A float that changes between calls is an input of the graph, as long as only arithmetic and
comparisons with tensors use it. These functions use it in no other way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._lower.scalar import compute_dtype
from ..._torch import core
from ..._torch.functional import calling
from ..attention import routing
from . import cross_entropy


def replacement_for(kind: str, target: Any) -> Callable[..., Any] | None:
    if kind == "call_method":
        return _METHODS.get(target)
    return _FUNCTIONS.get(target)


def _as_tensor(number: Any, like: Tensor) -> Tensor:
    """An op that takes the float itself would forget its line, and that it is checkpointed."""
    return torch.ones((), dtype=compute_dtype(like.dtype), device=like.device) * number


def _drop(x: Tensor, noise_like: Tensor, p: Any, train: bool, in_place: bool) -> Tensor:
    if not train or p == 0:
        return x
    rate = _as_tensor(p, x)
    kept = torch.rand_like(noise_like, dtype=torch.float32) >= rate
    scale = torch.where(rate == 1, 0, 1 / (1 - rate))
    return x.mul_(kept).mul_(scale) if in_place else (x * kept * scale).to(x.dtype)


def _of_channels(x: Tensor) -> Tensor:
    return x[(slice(None), slice(None), *[slice(1)] * (x.dim() - 2))]


_KERNELS = {
    "dropout": lambda input, p, train: _drop(input, input, p, train, False),
    "dropout_": lambda x, p, train: _drop(x, x, p, train, True),
    "feature_dropout": lambda x, p, train: _drop(x, _of_channels(x), p, train, False),
    "feature_dropout_": lambda x, p, train: _drop(x, _of_channels(x), p, train, True),
}
_DROPOUTS = {
    stock: calling(stock, **_KERNELS)
    for stock in (
        functional.dropout,
        functional.dropout1d,
        functional.dropout2d,
        functional.dropout3d,
    )
}


def _bernoulli_(x: Tensor, p: Any, generator: Any = None) -> Tensor:
    return x.bernoulli_(torch.ones_like(x, dtype=torch.float32) * p, generator=generator)


def _taking_tensors(name: str) -> Callable[..., Tensor]:
    """For a method that takes a tensor wherever it takes a number."""

    def call(*args: Any, **kwargs: Any) -> Tensor:
        x = next(leaf for leaf in core.leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if not x.is_floating_point():
            return getattr(torch, name, getattr(Tensor, name))(*args, **kwargs)

        def as_tensor(value: Any) -> Any:
            if not isinstance(value, int | float | torch.SymInt | torch.SymFloat):
                return value
            # Beside a tensor that has dimensions, the number keeps more precision than that has.
            return _as_tensor(value, x) if x.dim() else _as_tensor(value, x).to(x.dtype)

        given = {key: as_tensor(value) for key, value in kwargs.items()}
        return getattr(torch, name, getattr(Tensor, name))(*map(as_tensor, args), **given)

    return call


def _with_alpha(name: str) -> Callable[..., Tensor]:
    def call(input: Any, other: Any, *, alpha: Any = None, **options: Any) -> Tensor:
        function = getattr(torch, name, getattr(Tensor, name))
        return function(input, other if alpha is None else other * alpha, **options)

    return call


_METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: _taking_tensors(name)
        for base in ("clamp", "clip", "lerp", "masked_fill", "pow")
        for name in (base, f"{base}_")
    },
    **{name: _with_alpha(name) for name in ("add", "add_", "sub", "sub_")},
    "div_": _taking_tensors("div_"),
    "bernoulli_": _bernoulli_,
}
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **_DROPOUTS,
    **{getattr(torch, name): f for name, f in _METHODS.items() if hasattr(torch, name)},
    torch.dropout: _KERNELS["dropout"],
    functional.cross_entropy: cross_entropy.smoothed,
    functional.scaled_dot_product_attention: routing.traced_sdpa,
    functional.multi_head_attention_forward: calling(
        functional.multi_head_attention_forward,
        dropout=_DROPOUTS[functional.dropout],
        scaled_dot_product_attention=routing.traced_sdpa,
    ),
    operator.pow: lambda base, exponent: (
        _METHODS["pow"](base, exponent) if torch.is_tensor(base) else base**exponent
    ),
}
