"""Finds the ops that PyTorch runs between compiled graphs, where Dynamo gave up."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

from .._ir import Location
from .._lower.boundary import Fallback
from .._torch import core, dynamo, frames, watcher
from .breaks import plainly

_COMMUNICATION = ("c10d", "_c10d_functional", "profiler")
_ALLOCATION = ("aten.empty", "aten.new_empty", "aten._unsafe_view")


def _find_cause(stack: Sequence[CodeType]) -> str:
    """It is the same for all the ops of one function. `stack` has the innermost first."""
    broken = next((code for code in stack if code in frames.BREAKS), None)
    if broken is None or broken.co_name.startswith(frames.CODE_NAME):
        return "Dynamo could not capture it in a graph"
    return (
        f"Dynamo could not capture `{broken.co_name}`: {plainly(frames.BREAKS[broken])}. Move that "
        "into a function of its own, under torch.compiler.disable"
    )


def watch(report: Callable[[list[Fallback]], None]) -> AbstractContextManager[Any]:
    def see(op: Any) -> None:
        name = core.op_name(op)
        if op.namespace in _COMMUNICATION or name.startswith(_ALLOCATION):
            return
        # Inside PyTorch's data-parallel wrapper, Dynamo does not hide its own tracing.
        if not watcher.is_metadata_only(op) and not dynamo.is_tracing():
            stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
            lines = [(code.co_filename, line) for code, line in reversed(stack)]
            place = Location(name, *core.innermost_user_line(lines))
            report([Fallback(name, _find_cause([code for code, _ in stack]), place)])

    return watcher.OpWatcher(see)
