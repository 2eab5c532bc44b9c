"""Copies of a backward graph that take fewer gradients, or give fewer."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import aot, core, traces

aten = torch.ops.aten


def without_tangents(module: fx.GraphModule, absent: Collection[int]) -> fx.GraphModule:
    """A copy that never reads the placeholders at these positions, the gradients of unused outputs.

    Multiplying through with zeros would waste the work, and make NaN of an infinite slope.
    """
    graph = fx.Graph()
    placeholders = module.graph.find_nodes(op="placeholder")
    # A backward pass is linear in its tangents, so what absent ones alone reach is zero.
    zero = {placeholders[position] for position in absent}
    live = {node for node in placeholders if aot.is_tangent(node)} - zero
    copies: dict[fx.Node, Any] = {}

    def copy_of(node: fx.Node) -> Any:
        if node not in copies:
            fake = core.fake_of(node)
            options = {"dtype": fake.dtype, "device": fake.device}
            # The rule takes the shape from the fake tensor.
            copies[node] = graph.call_function(aten.full.default, ([], 0), options)
            copies[node].meta["val"] = fake
        return copies[node]

    for node in module.graph.nodes:
        inputs = node.all_input_nodes
        if node.op == "output":
            results = fx.node.map_arg(node.args[0], lambda n: None if n in zero else copies[n])
            graph.output(results).meta.update(node.meta)
        elif node in zero:
            graph.placeholder(node.name)
        elif not _reads_elements(node) or zero.isdisjoint(inputs):
            copies[node] = graph.node_copy(node, copy_of)
            if _reads_elements(node) and not live.isdisjoint(inputs):
                live.add(node)
        elif live.isdisjoint(inputs) and not node.is_impure():
            zero.add(node)
        elif _adds_zero(node, zero):
            copies[node] = copies[next(other for other in inputs if other not in zero)]
            live.add(node)
        else:
            copies[node] = graph.node_copy(node, copy_of)
            live.add(node)
    pruned = traces.module_around(module, graph)
    pruned.graph.eliminate_dead_code()
    return pruned


def with_sums(module: fx.GraphModule, groups: Iterable[Sequence[int]]) -> fx.GraphModule:
    """A copy in which the first output of each group is their sum, and the others are None."""
    graph = fx.Graph()
    results: list[Any] = list(graph.graph_copy(module.graph, {}))  # type: ignore[arg-type]
    for first, *others in groups:
        for other in others:
            total = graph.call_function(aten.add.Tensor, (results[first], results[other]))
            terms = [core.fake_of(node) for node in (results[first], results[other])]
            with terms[0].fake_mode:
                total.meta["val"] = terms[0] + terms[1]
            results[first], results[other] = total, None
    graph.output(tuple(results)).meta.update(module.graph.output_node().meta)
    return traces.module_around(module, graph)


def _reads_elements(node: fx.Node) -> bool:
    name = core.op_name(node.target)
    makes_tensors = any(map(torch.is_tensor, core.leaves(node.meta.get("val"))))
    return makes_tensors and not (name.endswith("_like") or name.startswith("aten.new_"))


def _adds_zero(node: fx.Node, zero: Collection[fx.Node]) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    ours, *theirs = (core.fake_of(n) for n in (node, *node.all_input_nodes) if n not in zero)
    describe = lambda fake: (str(fake.shape), str(fake.stride()), fake.dtype)
    return len(theirs) == 1 and describe(ours) == describe(theirs[0])
