"""Looks through decorators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any


def files_of(function: Any) -> Iterator[str]:
    """Where the function is written, and then each function that it wraps."""
    while function is not None:
        yield getattr(getattr(function, "__code__", None), "co_filename", "")
        function = getattr(function, "__wrapped__", None)
