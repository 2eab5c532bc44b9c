"""Turns a traced step into a function that needs nothing from Python."""

from __future__ import annotations

from typing import Any

import sympy
import torch

from .. import _runtime
from .._ddp.plan import gradient_mark
from .._errors import ShiplapError
from .._ir import Raw, quote
from .._lower.boundary import Lowered, Seeds
from .._lower.graph import lower_graph, output_nodes
from .._torch import aot, core
from .requirements import requirements
from .trace import Trace, refusal

Tensors = dict[str, torch.Tensor]


def build(trace: Trace) -> tuple[str, Tensors, Tensors]:
    """The IR, the state and the inputs."""
    results = _keep_results(trace)
    lowered = lower_graph(trace.joint, "step", separate=range(len(results)), keeps_unread=True)
    if lowered.fallbacks:
        raise refusal(lowered.fallbacks[0])
    if lowered.host or lowered.communicators:
        raise ShiplapError("an exported step must compute on one device, with no send or recv")
    function = lowered.function
    for result, (name, parameter) in zip(function.results, results):
        result.name = name
        result.attributes["lap.gradient"] = parameter and gradient_mark(parameter)
    _name_arguments(trace, lowered)
    if lowered.device.type == "cuda":
        target = quote(_runtime.target_for(lowered.device))
        function.attributes["lap.target"] = Raw(f"#lap.target<{target}>")
    lowered.checks += [
        (sympy.Ne(size, 1), "") for size in trace.squeezed if not isinstance(size, int)
    ]
    function.attributes["lap.requires"] = requirements(lowered) or None
    return function.text(lowered.symbols.hint), trace.state, trace.inputs


def _keep_results(trace: Trace) -> list[tuple[str, str | None]]:
    """Gives each output's name, and the parameter of which it is the gradient, if any.

    The graph is left with those outputs, and starts its backward pass from a gradient of 1.
    """
    graph = trace.joint.graph
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for tangent in filter(aot.is_tangent, graph.find_nodes(op="placeholder")):
        with graph.inserting_before(first):
            # The rule takes the type from the fake tensor.
            seed = graph.call_function(
                torch.ops.aten.full.default, ([], int(aot.is_of_plain_output(tangent)))
            )
        seed.meta["val"] = core.fake_of(tangent)
        tangent.replace_all_uses_with(seed)
        graph.erase_node(tangent)
    kept: dict[tuple[str, str | None], Any] = {}
    for node, description in zip(output_nodes(trace.joint), aot.output_descriptions(trace.joint)):
        if node is None:
            continue
        if aot.is_plain_output(description):
            kept = {("loss", None): node, **kept}
        elif (index := aot.mutated_input(description)) is not None:
            kept[trace.names[index], None] = node
        elif (index := aot.differentiated_input(description)) is not None:
            name = trace.names[index]
            kept.update({(f"{name}.grad", name): node} if name in trace.parameters else {})
    graph.output_node().args = (list(kept.values()),)
    graph.eliminate_dead_code()
    return list(kept)


def _name_arguments(trace: Trace, lowered: Lowered) -> None:
    placeholders = trace.joint.graph.find_nodes(op="placeholder")
    for argument, slot in zip(lowered.function.arguments, lowered.inputs):
        if slot.kind == "argument":
            argument.name = trace.names[aot.input_of(placeholders[slot.index])]
        elif isinstance(held := lowered.held[slot.index], Seeds):
            argument.name = "random.seeds"
            trace.inputs[argument.name] = held.draw()
        else:
            argument.name = f"constants.{len(trace.names) + slot.index}"
            trace.state[argument.name] = held
