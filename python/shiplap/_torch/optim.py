"""PyTorch's private names for optimizers."""

from __future__ import annotations

from typing import Any


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def note_step(optimizer: Any) -> None:
    """A scheduler would otherwise warn that it steps before its optimizer."""
    optimizer._opt_called = True
