"""The `_foreach` ops, which optimizers use on a GPU, as one op for each tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._torch import core

aten = torch.ops.aten

_SAME_NAME = """
    abs acos add asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
    frac lerp lgamma log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin
    sinh sqrt sub tan tanh trunc
"""
_OTHERS: dict[str, Callable[..., Any]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "addcmul": lambda x, a, b, value=1: x + value * (a * b),
    "maximum": aten.clamp_min,
    "minimum": aten.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    def decompose(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
        def at(index: int, argument: Any) -> Any:
            # A tensor is one factor for all, or a vector with a factor for each.
            is_vector = isinstance(argument, torch.Tensor) and argument.numel() > 1
            if isinstance(argument, list | tuple) or is_vector:
                return argument[index]
            return argument.reshape(()) if isinstance(argument, torch.Tensor) else argument

        count = next(len(argument) for argument in args if isinstance(argument, list | tuple))
        return [function(*(at(i, argument) for argument in args), **kwargs) for i in range(count)]

    return decompose


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    overload: _for_each(function)
    for name, function in ({n: getattr(aten, n) for n in _SAME_NAME.split()} | _OTHERS).items()
    if hasattr(aten, f"_foreach_{name}")
    for overload in core.functional_overloads(getattr(aten, f"_foreach_{name}"))
}
