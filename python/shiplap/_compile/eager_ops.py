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
# They pack and unpack messages, which is no part of the model.
_COMMUNICATORS = ("/torch/distributed/fsdp/_fully_shard/", "/torch/distributed/nn/functional.py")
_ALLOCATION = ("aten.empty", "aten.new_empty", "aten._unsafe_view")


def _find_cause(stack: Sequence[CodeType]) -> str:
    """It is the same for all the ops of one function. `stack` has the innermost first."""
    named = (code for code in stack if not code.co_name.startswith("<genexpr"))
    broken = next((code for code in named if code in frames.BREAKS), None)
    if broken is None or broken.co_name.startswith(frames.CODE_NAME):
        return "Dynamo could not capture it in a graph"
    cause = f"Dynamo could not capture `{frames.name_of(broken)}`: {plainly(frames.BREAKS[broken])}"
    if library := core.library_of(broken.co_filename):
        return f"{cause}. That is {library}'s own code; the result is the same"
    return f"{cause}. Move that into a function of its own, under torch.compiler.disable"


def watch(report: Callable[[list[Fallback]], None]) -> AbstractContextManager[Any]:
    def see(op: Any) -> None:
        name = core.op_name(op)
        if op.namespace in _COMMUNICATION or name.startswith(_ALLOCATION):
            return
        # Inside PyTorch's data-parallel wrapper, Dynamo does not hide its own tracing.
        if not watcher.is_metadata_only(op) and not dynamo.is_tracing():
            stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
            if any(folder in code.co_filename for code, _ in stack for folder in _COMMUNICATORS):
                return
            lines = [(code.co_filename, line) for code, line in reversed(stack)]
            place = Location(name, *core.innermost_user_line(lines))
            report([Fallback(name, _find_cause([code for code, _ in stack]), place)])

    return watcher.OpWatcher(see)
