"""The buckets and the modelled time of a step that is only being explained."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .._graphs import BackwardGraph, Graph
from .._program import Program
from . import costs, machine, plan
from .reducer import Reducer
from .survey import fits


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Seconds from the cost model, for forward and backward. Nothing here was measured."""

    step: float
    compute: float
    buckets: int

    def __repr__(self) -> str:
        return (
            f"Modelled, not measured: {1e3 * self.step:.1f} ms a step, of which "
            f"{1e3 * (self.step - self.compute):.1f} ms waits for {self.buckets} buckets"
        )


class Step:
    def __init__(
        self,
        model: Any,
        forwards: Sequence[Graph],
        backwards: Sequence[BackwardGraph],
        reducer: Reducer | None,
    ) -> None:
        """The graphs are in the order in which they run."""
        self._forwards, self._reducer = forwards, reducer
        named = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
        self._parameters = {name: p for name, p in named if p.requires_grad}
        if reducer:
            self._parameters = reducer.trainable()
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        given = [
            {
                position: names[id(graph.traced.parameters[index]())]
                for position, index in graph.inputs.items()
                if index in graph.traced.parameters
                and id(graph.traced.parameters[index]()) in names
            }
            for graph in backwards
        ]
        terms = Counter(name for gradients in given for name in gradients.values())
        self._backwards: list[plan.Direct] = []
        for graph, gradients in zip(backwards, given):
            is_direct = lambda at, n, g=graph: (
                terms[n] == 1 and fits(g.outputs[at], self._parameters[n])
            )
            direct = {at: name for at, name in gradients.items() if is_direct(at, name)}
            self._backwards.append((graph, direct))
        self._plan = reducer.plan if reducer else None
        if reducer and (self._plan is None or self._plan.offsets.keys() != self._parameters.keys()):
            self._plan = self._lay_out(reducer.costs().steadied())
        self._starts: dict[Program, list[list[str]]] = {}

    def _lay_out(self, measured: costs.Costs) -> plan.Plan:
        cap = self._reducer.cap if self._reducer else None
        layout = plan.lay_out(self._backwards, self._parameters, measured, cap)
        return plan.Plan(layout, measured, self._parameters)

    @property
    def buckets(self) -> list[plan.Bucket]:
        return self._plan.buckets if self._plan else []

    def backward_programs(self) -> list[Program]:
        programs = []
        for graph, direct in self._backwards:
            if self._plan and direct:
                variant = self._plan.variant(graph, direct)
                self._starts[variant.program] = variant.runs
                programs.append(variant.program)
            else:
                programs.append(graph.program)
        return programs

    def starts_of(self, program: Program) -> list[list[str]]:
        """The gradients that each of a program's all-reduces announces."""
        return self._starts.get(program, [])

    def predict(
        self, ranks: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction:
        if not self._parameters:
            raise ValueError("only a module with trainable parameters has a data-parallel step")
        if (ranks, bandwidth, latency) == (None, None, None) and self._reducer:
            measured = self._reducer.costs(machine.FOR_A_PREDICTION)
            burden = self._reducer.control.burden
        elif ranks is None or bandwidth is None or latency is None:
            raise ValueError("describe the cluster with all of ranks, bandwidth and latency")
        elif ranks < 2 or not bandwidth > 0 or not latency >= 0:
            raise ValueError(
                "a cluster has 2 ranks or more, some bandwidth and no negative latency"
            )
        else:
            # A ring passes 1/n of the data on, 2(n - 1) times.
            hops = 2 * (ranks - 1)
            link = {"latency": float(hops * latency), "bandwidth": bandwidth * ranks / hops}
            device = next(iter(self._parameters.values())).device
            device = torch.device("cpu") if device.type == "meta" else device
            rates = machine.measure(device, machine.FOR_A_PREDICTION)
            measured, burden = costs.Costs(link, rates), 0.0
        cap = self._reducer.cap if self._reducer else None
        compute = finish = 0.0
        for graph, direct in [*((graph, {}) for graph in self._forwards), *self._backwards]:
            times = plan.schedule(graph, direct, measured, cap)
            sending = sum(self._seconds(members, measured) for members in times["buckets"])
            if burden and sending:
                busy = min(1.0, sending / max(times["compute"] / 1e9, 1e-9))
                times = plan.schedule(graph, direct, measured.slowed(1 + burden * busy), cap)
            finish = max(finish + sending, compute + times["finish"] / 1e9)
            compute += times["compute"] / 1e9
        buckets = self._lay_out(measured).buckets
        direct_names = {name for _, direct in self._backwards for name in direct.values()}
        for bucket in buckets:
            loose = [(p.name, p.end - p.begin) for p in bucket.parts if p.name not in direct_names]
            finish += self._seconds(loose, measured) if loose else 0
        return Prediction(finish, compute, len(buckets))

    def _seconds(self, members: Sequence[tuple[str, int]], measured: costs.Costs) -> float:
        size = sum(count * self._parameters[name].element_size() for name, count in members)
        return measured.link["latency"] + size / measured.link["bandwidth"]
