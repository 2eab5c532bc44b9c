"""The buckets that all ranks agree on, keyed by parameter name, and where their elements lie."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .._compiler import plan_buckets
from .._graphs import BackwardGraph
from .._torch import core
from .costs import Costs
from .variant import Variant

# The compiler expects this between the gradients of a bucket.
_ALIGNMENT = 256
# For the gradients that no compiled graph gives, whose times are unknown.
_LOOSE_BYTES = 25 << 20

# The buckets, each a list of a parameter's name and how many of its elements go there.
Layout = list[list[tuple[str, int]]]
# A backward graph and the name of each output that is a parameter's whole gradient.
Direct = tuple[BackwardGraph, dict[int, str]]


@dataclasses.dataclass(frozen=True)
class Part:
    name: str
    begin: int  # among the parameter's elements
    end: int


@dataclasses.dataclass(frozen=True)
class Bucket:
    label: str
    dtype: torch.dtype
    begin: int  # among the elements of the buffer of that dtype
    end: int
    parts: list[Part]

    @property
    def bytes(self) -> int:
        return (self.end - self.begin) * self.dtype.itemsize


class Plan:
    def __init__(self, layout: Layout, costs: Costs, parameters: Mapping[str, Any]) -> None:
        self.costs = costs
        self.buckets: list[Bucket] = []
        self.offsets: dict[str, int] = {}
        self.elements: dict[torch.dtype, int] = defaultdict(int)
        self._variants: dict[Any, Variant] = {}
        placed: dict[str, int] = defaultdict(int)
        for members in layout:
            parts = []
            for name, count in members:
                whole, dtype = core.local_of(parameters[name]).numel(), parameters[name].dtype
                if name not in self.offsets:
                    step = _ALIGNMENT // dtype.itemsize
                    self.offsets[name] = -(-self.elements[dtype] // step) * step
                    self.elements[dtype] = self.offsets[name] + whole
                parts.append(Part(name, placed[name], placed[name] + count))
                placed[name] += count
            first, last = parts[0], parts[-1]
            label = first.name
            if len(parts) > 1:
                label += f" and {len(parts) - 1} more"
            elif count < whole:
                label += f"[{first.begin}:{first.end}]"
            ends = self.offsets[first.name] + first.begin, self.offsets[last.name] + last.end
            self.buckets.append(Bucket(label, dtype, *ends, parts))

    def variant(self, graph: BackwardGraph, direct: Mapping[int, str]) -> Variant:
        """The graph, compiled to give these gradients in this plan's order."""
        key = graph, tuple(direct.items())
        if key not in self._variants:
            # Only gradients that lie side by side can be announced together.
            names, runs = set(direct.values()), list[list[str]]()
            for bucket in self.buckets:
                runs.append([])
                for part in bucket.parts:
                    if part.name in names:
                        runs[-1].append(part.name)
                    else:
                        runs.append([])
            runs = [run for run in runs if run]
            self._variants[key] = Variant(graph, direct, runs, self.offsets, self.costs)
        return self._variants[key]


def schedule(graph: Any, direct: Mapping[int, str], costs: Costs, cap: int | None) -> Any:
    """The compiler's buckets and times for one graph, at the sizes that it was traced with."""
    lowered = graph.lower_with({at: {"lap.gradient": name} for at, name in direct.items()})
    lowered.function.attributes.update({**costs.attributes(), "lap.bucket_cap": cap})
    return plan_buckets(lowered.function.text(lowered.symbols.hint), "bucket plan")


def lay_out(
    events: Iterable[Direct | str], parameters: Mapping[str, Any], costs: Costs, cap: int | None
) -> Layout:
    """`events` are the graphs that a backward pass runs, and the other gradients that it finishes,
    in order. The parameters that it does not reach come last."""
    layout: Layout = []
    placed: set[str] = set()
    # The limit up to which the last bucket may grow.
    room = 0

    def add(members: list[tuple[str, int]], limit: int) -> None:
        nonlocal room
        dtype = parameters[members[0][0]].dtype
        limit = min(limit, cap or limit)
        if layout and parameters[layout[-1][0][0]].dtype == dtype:
            padded = (-(-count * dtype.itemsize // _ALIGNMENT) for _, count in layout[-1] + members)
            if sum(padded) * _ALIGNMENT <= min(room, limit):
                layout[-1] += members
                return
        layout.append(members)
        room = limit

    def add_loose(name: str) -> None:
        parameter = core.local_of(parameters[name])
        count, most = parameter.numel(), max(cap or 0, 64 << 10) // parameter.element_size()
        if cap is None or count <= most:
            return add([(name, count)], _LOOSE_BYTES)
        for begin in range(0, count, most):
            add([(name, min(most, count - begin))], 0)

    for event in (*events, *parameters):
        if isinstance(event, str):
            if event not in placed:
                add_loose(event)
            placed.add(event)
        elif event[1]:
            buckets = schedule(*event, costs, cap)["buckets"]
            for index, members in enumerate(buckets):
                name, count = members[0]
                is_piece = count < core.local_of(parameters[name]).numel()
                # A graph's plan ends in small buckets, which need not be if another graph follows.
                joins = index in (0, len(buckets) - 1) and not is_piece
                room = room if index == 0 else 0
                add(members, int(costs.link["latency"] * costs.link["bandwidth"]) if joins else 0)
            placed.update(event[1].values())
    return layout


def regroup(layout: Layout, parameters: Mapping[str, Any], size: int) -> Layout:
    """The same order, in whole gradients of one dtype. A bucket closes once it has `size` bytes."""
    buckets: Layout = [[]]
    for name in dict.fromkeys(name for members in layout for name, _ in members):
        if sum(parameters[other].nbytes for other, _ in buckets[-1]) >= size:
            buckets.append([])
        buckets[-1].append((name, parameters[name].numel()))
    return buckets
