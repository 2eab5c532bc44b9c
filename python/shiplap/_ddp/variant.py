"""Compiles a backward graph to update its gradients in their buckets, and to start those."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from .._compile.graphs import BackwardGraph
from .._distributed.plan import Plan, gradient_mark, messages
from .._ir import Location, Raw, TensorType, Value, i64_array
from .._lower.boundary import Slot
from .._programs.program import Program


class BackwardVariant(NamedTuple):
    """What one run of a graph does for its backward pass."""

    outputs: tuple[tuple[int, str], ...]  # the position and parameter of each term that it writes
    adds: frozenset[str]  # gradients whose slots already hold a value
    finishes: frozenset[str]  # gradients whose last term it has, and which it therefore divides
    buckets: range  # those that it starts
    reduce_dtype: torch.dtype | None
    others_left: int  # the collectives besides buckets in this graph and in those that follow it


def program_for(plan: Plan, graph: BackwardGraph, variant: BackwardVariant) -> Program:
    """The program takes the graph's own arguments, the number to divide by, a buffer for each dtype
    of the plan, and then the buffers in which the buckets travel. It gives None for the outputs
    that `variant` lists."""
    if (graph, variant) not in plan.programs:
        plan.programs[graph, variant] = _compile(plan, graph, variant)
    return plan.programs[graph, variant]


def _compile(plan: Plan, graph: BackwardGraph, variant: BackwardVariant) -> Program:
    graph, outputs = graph.summing(dict(variant.outputs))
    lowered = graph.lower_with({position: {} for position in outputs})
    function, builder = lowered.function, lowered.function.builder
    builder.location = Location("scaled_sum")
    ranks = lowered.symbols.add(graph.argument_count, "ranks", hint=2)

    @functools.cache
    def buffer(own: torch.dtype, dtype: torch.dtype) -> tuple[int, Value]:
        number = list(plan.elements).index(own) + (dtype != own) * len(plan.elements)
        type = TensorType([plan.elements[own]], dtype)
        argument = function.add_argument(type, f"buckets.{number}")
        argument.attributes["lap.storage"] = i64_array([number, 0])
        lowered.inputs.append(Slot("argument", graph.argument_count + 1 + number))
        return number, argument.value

    def slot(name: str, travels: bool) -> tuple[TensorType, Raw]:
        own = plan.types[name]
        type = TensorType(own.shape, travels and variant.reduce_dtype or own.dtype)
        return type, i64_array([buffer(own.dtype, type.dtype)[0], plan.offsets[name]])

    def contents(name: str, type: TensorType) -> Value:
        whole = buffer(plan.types[name].dtype, type.dtype)[1]
        flat = builder.slice(whole, 0, plan.offsets[name], math.prod(type.shape))
        return builder.op1("lap.reshape", [flat], type)

    results: dict[str, Any] = {}
    for position, name in outputs.items():
        result = results[name] = function.results[lowered.outputs[position].slot.index]  # type: ignore[union-attr]
        type, result.attributes["lap.storage"] = slot(name, name in variant.finishes)
        terms = [
            result.value,
            *([contents(name, plan.types[name])] if name in variant.adds else []),
        ]
        divisor = Raw(f"#lap.size<{builder.symbols.text(ranks)}>")
        options = {"divisor": divisor if name in variant.finishes else None}
        result.value = builder.op1("lap.scaled_sum", terms, type, options)

    buckets = [plan.buckets[index] for index in variant.buckets]
    for name in dict.fromkeys(name for bucket in buckets for name in bucket.parameters):
        if name not in results:  # It was finished before this graph, which only sends it.
            type, storage = slot(name, travels=True)
            results[name] = function.add_result(contents(name, type))
            results[name].attributes["lap.storage"] = storage
        results[name].attributes["lap.gradient"] = gradient_mark(name, "sum")
    # The bucket before these may have started just now.
    earlier = plan.buckets[: variant.buckets.start][-1:]
    backlog = sum(bucket.bytes for bucket in earlier) / plan.costs.link["bandwidth"]
    function.attributes.update(plan.costs.attributes(backlog))
    function.attributes["lap.messages"] = messages(
        (bucket.parameters, variant.others_left - bucket.others_after) for bucket in buckets
    )
    return graph.compile(lowered)
