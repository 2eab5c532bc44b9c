"""Copies of `torch.nn.functional`'s functions, which depend on PyTorch's private names."""

from __future__ import annotations

import types
from typing import Any


def calling(function: Any, **replacements: Any) -> Any:
    """A copy of a function of `torch.nn.functional` that calls these in the place of the functions
    and the kernels with their names."""
    kernels = types.SimpleNamespace(**replacements)
    names = {**function.__globals__, **replacements, "_VF": kernels}
    # A mode would be handed the stock function. It still sees the ops within.
    names.update(
        {name: lambda *_: False for name in names if name.startswith("has_torch_function")}
    )
    # A graph's code would find the stock function by the name of its module.
    names["__name__"] = __name__
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)
