"""Sends the SDPA calls that a thread traces for Shiplap to Shiplap's op."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ..._torch import attention
from . import op, sdpa


class _Thread(threading.local):
    depth = 0  # of the calls that Shiplap is capturing or compiling


_thread = _Thread()


def _traced_sdpa(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """What no kernel of ours takes, such as float64, is left to PyTorch."""
    is_ours = (
        _thread.depth
        and min(query.dim(), value.dim()) >= 2
        and not query.is_nested
        and not op.limitation(query, value)
    )
    return (sdpa.fused if is_ours else attention.stock_sdpa)(query, key, value, *args, **kwargs)


def is_active() -> bool:
    return _thread.depth > 0


@contextlib.contextmanager
def to_shiplap() -> Iterator[None]:
    """Other threads see no change."""
    attention.route_sdpa(_traced_sdpa)
    _thread.depth += 1
    try:
        yield
    finally:
        _thread.depth -= 1
