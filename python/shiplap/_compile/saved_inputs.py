"""Keeps backward from reading an input that the program may write once forward has run.

Eager PyTorch saves `queue.clone()` or `queue * 2`, so `queue` is free to change. The partitioner
would rather save `queue`, which costs no memory, and compute the other again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import aot, core, dynamo

aten = torch.ops.aten


def likely_written(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[int]:
    """Buffers and data are. So are activations, if more of the model follows the graph."""
    is_whole = dynamo.is_whole_call(graph)
    return [
        position
        for position, x in enumerate(inputs)
        if isinstance(x, torch.Tensor)
        and not isinstance(x, torch.nn.Parameter)
        and not (is_whole and x.requires_grad)
    ]


def protect(joint: fx.GraphModule, exposed: Collection[int]) -> None:
    """The cut then saves the user's own copy of any input, and a copy of an exposed one."""
    backward = aot.backward_nodes(joint)
    for placeholder in joint.graph.find_nodes(op="placeholder"):
        if aot.is_tangent(placeholder) or not isinstance(core.fake_of(placeholder), torch.Tensor):
            continue
        reads = list(_reads(placeholder))
        # Eager PyTorch saves it too if backward, or a checkpoint, reads it.
        if any(reader in backward or aot.is_recomputed(reader) for _, reader in reads):
            continue
        copies: dict[fx.Node, fx.Node] = {}
        for view, reader in reads:
            if reader.target is aten.clone.default:
                aot.must_save(reader)
            elif aot.input_of(placeholder) in exposed and _can_copy_for(reader):
                while 0 in map(core.hint_of, core.fake_of(view).stride()) and view.all_input_nodes:
                    view, reader = view.all_input_nodes[0], view  # A copy would spell out repeats.
                copies[view] = copies.get(view) or _copy_of(view)
                reader.replace_input_with(view, copies[view])


def _is_view(node: fx.Node) -> bool:
    return isinstance(core.fake_of(node), torch.Tensor) and core.base_of(node) is not node


def _reads(source: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each op that reads its elements, and the view through which it does."""
    for user in source.users:
        if _is_view(user) or getattr(user.target, "is_view", False):
            yield from _reads(user)
        elif not isinstance(core.fake_of(user), core.SYMBOLIC) and user.op != "output":
            yield source, user


def _can_copy_for(reader: fx.Node) -> bool:
    """The cut repeats none but PyTorch's own ops."""
    return getattr(reader.target, "namespace", "") in ("aten", "prims")


def _copy_of(node: fx.Node) -> fx.Node:
    """The compiler drops it unless it is saved."""
    graph, place = node.graph, node.next
    while place.op == "placeholder":
        place = place.next
    with graph.inserting_before(place):
        copy = graph.call_function(aten.clone.default, (node,))
    with core.fake_of(node).fake_mode:
        copy.meta["val"] = core.fake_of(node).clone()
    aot.must_save(copy)
    return copy
