"""Keeps a model's state the same in an exported step as in Python, or refuses the model."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterable
from unittest import mock

import torch
from torch import fx

from ..._compile.joint import Joint, spell
from ..._distributed.plan import GROUP
from ..._ir import Value, i32
from ..._lower.collectives import communicate
from ..._lower.context import Context
from ..._lower.registry import lowers
from ..._support.errors import ShiplapError
from ..._torch import side_effects

_LIBRARY = torch.library.Library("shiplap_export", "DEF")
_LIBRARY.define("from_rank0(Tensor own) -> Tensor")
_FROM_RANK0 = torch.ops.shiplap_export.from_rank0.default


@lowers(_FROM_RANK0)
def _from_rank0(ctx: Context, own: Value) -> Value:
    return communicate(ctx, "broadcast", [own], [own.tensor_type], GROUP, {"peer": i32(0)})[0]


def read_from_rank0(joint: Joint, buffers: Iterable[int]) -> None:
    """As under DDP, a forward pass starts from rank 0's value of these inputs of Dynamo's graph.

    Only those that the loss or a gradient depends on travel, so batch norm's statistics do not.
    """
    graph, written = joint.module.graph, set(buffers)
    outputs = graph.output_node().args[0]
    needed = {outputs[at] for at in (joint.loss, *joint.gradients.values())}  # type: ignore[index]
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    placeholders = graph.find_nodes(op="placeholder")
    for node, index in zip(placeholders, joint.inputs):
        if index in written and node in needed:
            with graph.inserting_before(placeholders[-1].next):
                shared = graph.call_function(_FROM_RANK0, (node,))
            shared.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(shared)
            shared.args = (node,)


class PythonState:
    """What a call does to Python's own state. Make it while Dynamo is tracing `graph`."""

    def __init__(self, graph: fx.GraphModule) -> None:
        self._draws = side_effects.draws_python_numbers()
        changes = side_effects.carried_state(graph)
        self._changes = [c for c in changes if not re.match(r"L\['(args|kwargs)'\]", c.source)]
        self._code = [m.code for m in graph.modules() if isinstance(m, fx.GraphModule)]

    def refuse_if_frozen(self, trace_again: Callable[[], PythonState]) -> None:
        """An exported step repeats its first call, so the second must do the same."""
        if self._draws:
            raise ShiplapError(
                "forward draws from Python's `random`, and an exported step would repeat one "
                "draw. Use torch.rand"
            )
        if self._changes and not self._settles(trace_again):
            raise ShiplapError(
                f"forward changes '{spell(self._changes[0].source)}', which an exported step "
                "would leave as it is. Keep it in a buffer and write that in place, as `copy_` and "
                "`+=` do. If only the first call changes it, call the model once before the export"
            )

    def _settles(self, trace_again: Callable[[], PythonState]) -> bool:
        """Whether the first call only notes a choice, as Transformers' `problem_type` is."""
        constants = [change.constant for change in self._changes if change.constant]
        if len(constants) < len(self._changes):
            return False
        with contextlib.ExitStack() as undo:
            for owner, name, value in constants:
                undo.enter_context(mock.patch.object(owner, name, value, create=True))
            second = trace_again()
        return not (second._changes or second._draws) and second._code == self._code
