"""Finds the ops that PyTorch runs between compiled graphs, where Dynamo gave up."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .._ir import Location
from .._lower.boundary import Fallback
from .._torch import core, dynamo, watcher

_COMMUNICATION = ("c10d", "_c10d_functional", "profiler")
_ALLOCATION = ("aten.empty", "aten.new_empty", "aten._unsafe_view")


def watch(report: Callable[[list[Fallback]], None]) -> AbstractContextManager[Any]:
    def see(op: Any) -> None:
        name = core.op_name(op)
        if op.namespace in _COMMUNICATION or name.startswith(_ALLOCATION):
            return
        # Inside PyTorch's data-parallel wrapper, Dynamo does not hide its own tracing.
        if not watcher.is_metadata_only(op) and not dynamo.is_tracing():
            frames = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(None)]
            place = Location(name, *core.innermost_user_line(frames[::-1]))
            report([Fallback(name, "Dynamo could not capture it in a graph", place)])

    return watcher.OpWatcher(see)
