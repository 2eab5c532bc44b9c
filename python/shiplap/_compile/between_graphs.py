"""The collectives of `torch.distributed.nn`, as calls that run between two graphs.

Some releases' own raise an error while they are traced, which leaves all of the caller uncompiled.
They are not compiled either, so a rank that runs them eagerly sends the same messages.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.nn import functional as stock

from .._torch import groups

_NAMES = (
    "all_gather all_reduce all_to_all all_to_all_single broadcast gather reduce reduce_scatter "
    "scatter"
)


def _untraced(name: str) -> Callable[..., Any]:
    reason = f"torch.distributed.nn's {name} runs between two graphs"
    function = torch.compiler.disable(getattr(stock, name), reason=reason)
    function.__module__, globals()[name] = __name__, function  # Dynamo finds it by these.
    return function


COLLECTIVES = {
    getattr(stock, name): _untraced(name) for name in _NAMES.split() if groups.NN_REFUSES_TRACING
}
