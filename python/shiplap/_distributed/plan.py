"""The buckets that the compiler lays out and all ranks follow, keyed by parameter name."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._compile.graphs import Graph
from .._ir import Function, Raw, TensorType, quote
from .._lower.boundary import Lowered
from .._programs.compiler_process import fingerprint, lay_out_buckets
from .._torch import core
from .costs import Costs

GROUP = "shiplap.data"  # what the IR calls the ranks that average gradients
# A graph, and the parameter of each output that finishes a gradient.
Finishing = tuple[Graph, dict[int, str]]
Layout = dict[str, Any]  # the JSON of `BucketLayout::describe`


@dataclasses.dataclass(frozen=True)
class Bucket:
    label: str
    parameters: list[str]
    begin: int  # among the elements of the buffer of its dtype
    end: int
    # Its place among the backward pass's other collectives, such as those of tensor parallelism.
    others_before: int
    others_after: int
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return (self.end - self.begin) * self.dtype.itemsize


class Plan:
    """A parameter with no elements has no place in it."""

    def __init__(
        self, layout: Layout, costs: Costs, parameters: Mapping[str, Any], sends_last: bool = False
    ) -> None:
        """With `sends_last`, every bucket follows all other collectives, however many come."""
        self.layout, self.costs = layout, costs
        place = {"others_after": 0} if sends_last else {}
        self.buckets = [
            Bucket(**bucket | place, dtype=parameters[bucket["parameters"][0]].dtype)
            for bucket in layout["buckets"]
        ]
        self.offsets: dict[str, int] = {
            name: layout["offsets"][name] for bucket in self.buckets for name in bucket.parameters
        }
        self.types = {name: TensorType.of(core.local_of(parameters[name])) for name in self.offsets}
        self.elements = {bucket.dtype: bucket.end for bucket in self.buckets}
        self.has_other_collectives = sends_last or any(
            b.others_before or b.others_after for b in self.buckets
        )
        self.programs: dict[Any, Any] = {}  # what has been compiled for this plan


def gradient_mark(name: str, reduction: str = "mean") -> Raw:
    return Raw(f"#lap.gradient<{quote(name)}, {reduction}>")


def messages(buckets: Iterable[tuple[Iterable[str], int]]) -> Raw:
    """`lap.messages`, from each bucket's parameters and how many other collectives precede it."""
    entries, listed = list[str](), 0
    for names, others in buckets:
        entries += [*['""'] * (others - listed), f"[{', '.join(map(quote, names))}]"]
        listed = max(listed, others)
    return Raw(f"#lap.messages<[{', '.join(entries)}]>")


class BackwardGraphs:
    """A backward pass as the planner sees it: a function for each graph, in order."""

    def __init__(
        self, events: Iterable[Finishing | str], parameters: Mapping[str, Any], cap: int | None
    ) -> None:
        """`events` are the graphs that the pass runs, and the gradients that autograd finishes.

        The parameters that it does not reach come last. `cap` is the most bytes in a bucket.
        """
        # Each with the hints of its symbols, and the number of its own collectives.
        self._graphs: list[tuple[Function, Any, int]] = []
        left = {name for name, p in parameters.items() if core.local_of(p).numel()}
        runs = itertools.groupby((*events, *parameters), lambda event: isinstance(event, str))
        run: Any
        for are_names, run in runs:
            if not are_names:
                for graph, outputs in run:
                    marks = {at: {"lap.gradient": gradient_mark(n)} for at, n in outputs.items()}
                    lowered = graph.lower_with(marks)
                    for position, name in outputs.items():
                        _convert(lowered, position, parameters[name].dtype)
                    self._graphs.append((lowered.function, lowered.symbols.hint, graph.collectives))
                    left -= set(outputs.values())
            elif names := [name for name in dict.fromkeys(run) if name in left]:
                self._graphs.append((_leftovers(names, parameters), int, 0))
                left -= set(names)
        self._cap = cap

    def lay_out(
        self, costs: Costs, following: Layout | None = None, link_cpu_share: float = 0.0
    ) -> Layout:
        """The best buckets for these costs, with their modelled times.

        following: buckets to keep instead, so that only their times are new.
        link_cpu_share: as in `Control`. It changes only the times.
        """
        return lay_out_buckets(self._texts(costs.attributes(), following), link_cpu_share)

    def fingerprint(self) -> str:
        """The same for the same graphs, wherever their source lines are."""
        return fingerprint("\0".join(self._texts({}, None)))

    def _texts(self, costs: Mapping[str, Any], following: Layout | None) -> list[str]:
        others_left = sum(count for _, _, count in self._graphs)
        if following and (first := following["buckets"][:1]):  # Passes may have added some.
            others_left = max(others_left, first[0]["others_before"] + first[0]["others_after"])
        for function, _, count in self._graphs:
            kept = following["buckets"] if following else []
            places = [(b["parameters"], others_left - b["others_after"]) for b in kept]
            buckets = messages(places) if following else None
            function.attributes.update({"lap.link": None, "lap.machine": None, **costs})
            function.attributes.update({"lap.bucket_cap": self._cap, "lap.messages": buckets})
            others_left -= count
        return [function.text(hint) for function, hint, _ in self._graphs]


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
