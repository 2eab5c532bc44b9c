"""PyTorch's private names for optimizers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle


def is_watched(optimizer: Any) -> bool:
    """Whether a hook, or a wrapper other than a scheduler's, is to see each call of `step`."""
    own = vars(optimizer).get("step")
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or (own and not (hasattr(own, "_wrapped_by_lr_sched") and is_pytorchs(own)))
    )


@functools.lru_cache(maxsize=16)
def is_pytorchs(function: Any) -> bool:
    """Whether the function, and each that it wraps, is PyTorch's own."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    inner = getattr(function, "__wrapped__", None)
    return file.startswith(torch.__path__[0] + "/") and (inner is None or is_pytorchs(inner))


def first_after_step(optimizer: Any, hook: Callable[..., None]) -> RemovableHandle:
    handle = optimizer.register_step_post_hook(hook)
    optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
    return handle


def note_step(optimizer: Any) -> None:
    """A scheduler would otherwise warn that it steps before its optimizer."""
    optimizer._opt_called = True
