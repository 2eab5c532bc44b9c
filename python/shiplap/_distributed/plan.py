"""The buckets that the compiler lays out and all ranks follow, keyed by parameter name."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .._compile.graphs import Graph
from .._ir import Function, Raw, TensorType, quote
from .._lower.boundary import Lowered
from .._programs.compiler_process import lay_out_buckets
from .._torch import core
from .costs import Costs

GROUP = "shiplap.data"  # what the IR calls the ranks that average gradients
# A graph, and the parameter of each output that finishes a gradient.
Finishing = tuple[Graph, dict[int, str]]


@dataclasses.dataclass(frozen=True)
class Bucket:
    label: str
    parameters: list[str]
    begin: int  # among the elements of the buffer of its dtype
    end: int
    others_before: int  # how many collectives of its graph precede it, besides buckets
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return (self.end - self.begin) * self.dtype.itemsize


class Plan:
    """`layout` is what `lay_out` gave. A parameter with no elements has no place in it."""

    def __init__(self, layout: Any, costs: Costs, parameters: Mapping[str, Any]) -> None:
        self.costs = costs
        self.buckets = [
            Bucket(**bucket, dtype=parameters[bucket["parameters"][0]].dtype)
            for bucket in layout["buckets"]
        ]
        self.offsets: dict[str, int] = {
            name: layout["offsets"][name] for bucket in self.buckets for name in bucket.parameters
        }
        self.types = {name: TensorType.of(core.local_of(parameters[name])) for name in self.offsets}
        self.elements = {bucket.dtype: bucket.end for bucket in self.buckets}
        self.programs: dict[Any, Any] = {}  # what has been compiled for this plan


def gradient_mark(name: str, reduction: str = "mean") -> Raw:
    return Raw(f"#lap.gradient<{quote(name)}, {reduction}>")


def messages(buckets: Iterable[tuple[Iterable[str], int]]) -> Raw:
    """`lap.messages`, from each bucket's `parameters` and `others_before`."""
    entries, listed = list[str](), 0
    for names, others in buckets:
        entries += [*['""'] * (others - listed), f"[{', '.join(map(quote, names))}]"]
        listed = max(listed, others)
    return Raw(f"#lap.messages<[{', '.join(entries)}]>")


def lay_out(
    events: Iterable[Finishing | str],
    parameters: Mapping[str, Any],
    costs: Costs | Sequence[Costs],
    cap: int | None,
    fixed: list[list[str]] | None = None,
) -> dict[str, Any]:
    """`events` are the graphs that a pass runs, and the gradients that autograd finishes, in order.

    The parameters that it does not reach come last. `costs` may differ from graph to graph.
    """
    graphs: list[tuple[Function, Any]] = []
    left = {name for name, parameter in parameters.items() if core.local_of(parameter).numel()}
    runs = itertools.groupby((*events, *parameters), lambda event: isinstance(event, str))
    run: Any
    for are_names, run in runs:
        if not are_names:
            for graph, outputs in run:
                marks = {at: {"lap.gradient": gradient_mark(n)} for at, n in outputs.items()}
                lowered = graph.lower_with(marks)
                for position, name in outputs.items():
                    _convert(lowered, position, parameters[name].dtype)
                graphs.append((lowered.function, lowered.symbols.hint))
                left -= set(outputs.values())
        elif names := [name for name in dict.fromkeys(run) if name in left]:
            graphs.append((_leftovers(names, parameters), int))
            left -= set(names)
    each = [costs] if isinstance(costs, Costs) else costs
    buckets = messages((names, 0) for names in fixed) if fixed else None
    for (function, _), own in zip(graphs, itertools.cycle(each)):
        function.attributes.update({**own.attributes(), "lap.bucket_cap": cap})
        function.attributes["lap.messages"] = buckets
    return lay_out_buckets([function.text(hint) for function, hint in graphs])


def _convert(lowered: Lowered, position: int, dtype: torch.dtype) -> None:
    """A gradient may be kept in another dtype than the graph gives."""
    result = lowered.function.results[lowered.outputs[position].slot.index]  # type: ignore[union-attr]
    if result.value.dtype != dtype:
        type = TensorType(result.value.shape, dtype)
        result.value = lowered.function.builder.op1("lap.scaled_sum", [result.value], type)


def _leftovers(names: Iterable[str], parameters: Mapping[str, Any]) -> Function:
    """The gradients that no graph finishes, as a graph that only copies them."""
    function = Function("leftovers")
    for name in names:
        gradient = function.add_argument(TensorType.of(core.local_of(parameters[name]))).value
        function.add_result(gradient).attributes["lap.gradient"] = gradient_mark(name)
    return function
