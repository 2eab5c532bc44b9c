"""PyTorch's private names for optimizers."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.hooks import RemovableHandle

from .._support.wrappers import files_of


def is_watched(optimizer: Any) -> bool:
    """Whether a hook, or a wrapper other than a scheduler's, is to see each call of `step`."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or is_wrapped(optimizer)
    )


def is_wrapped(optimizer: Any) -> bool:
    """Whether something other than a scheduler has replaced this one optimizer's `step`."""
    own = vars(optimizer).get("step")
    return bool(own and not (hasattr(own, "_wrapped_by_lr_sched") and is_pytorchs(own)))


@functools.lru_cache(maxsize=16)
def is_pytorchs(function: Any) -> bool:
    """Whether the function, and each that it wraps, is PyTorch's own."""
    return all(file.startswith(torch.__path__[0] + "/") for file in files_of(function))


def runs_hooks(optimizer: Any) -> bool:
    """A subclass that wraps another optimizer may not have called the constructor."""
    has_hooks = "_optimizer_step_pre_hooks" in vars(optimizer)
    return has_hooks and hasattr(type(optimizer).step, "hooked")


def attributes_without_hooks(optimizer: Any) -> dict[str, Any]:
    """Also without a wrapper around `step`, and without what Shiplap has added."""
    return {
        name: OrderedDict() if name.startswith("_optimizer_") and name.endswith("_hooks") else value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.startswith("_shiplap")
    }


@contextlib.contextmanager
def without_global_hooks() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for hooks in (_global_optimizer_pre_hooks, _global_optimizer_post_hooks):
            stack.callback(operator.ior, hooks, dict(hooks))
            hooks.clear()
        yield


def make_innermost(optimizer: Any, before: RemovableHandle, after: RemovableHandle) -> None:
    """No other hook then runs between these two of `step`."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before.id)
    optimizer._optimizer_step_post_hooks.move_to_end(after.id, last=False)


def make_outermost(optimizer: Any, before: RemovableHandle, after: RemovableHandle) -> None:
    """All the optimizer's other hooks of `step` then run between these two."""
    optimizer._optimizer_step_pre_hooks.move_to_end(before.id, last=False)
    optimizer._optimizer_step_post_hooks.move_to_end(after.id)


def count_step_hooks(optimizer: Any) -> int:
    return len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)


def has_state_dict_hook(optimizer: Any, hook: Callable[..., None]) -> bool:
    return hook in optimizer._optimizer_state_dict_post_hooks.values()


def is_making_a_checkpoint() -> bool:
    """Whether `get_state_dict` or `get_optimizer_state_dict` is among the callers."""
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    return "_get_optim_state_dict" in callers


def note_step(optimizer: Any) -> None:
    """A scheduler would otherwise warn that it steps before its optimizer."""
    optimizer._opt_called = True
