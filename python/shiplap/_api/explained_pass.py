"""`shiplap.explain` of a model, with or without the wrapper: what would run, and its buckets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from .._compile.graphs import BackwardGraph, Graph
from .._ddp.bucket_memory import gradient_layouts
from .._ddp.readiness import BucketReadiness
from .._ddp.reducer import Reducer
from .._ddp.sources import obstacle
from .._ddp.variant import program_for
from .._distributed import machine, plan
from .._distributed.plan_cache import stable_layout
from .._programs.program import Program
from .._torch import core
from .prediction import Prediction, costs_of_ring


class ExplainedPass:
    """The programs and the buckets of a forward and a backward pass."""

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
            self._parameters = reducer.state.trainable()
        self._parameters = {n: p for n, p in self._parameters.items() if core.local_of(p).numel()}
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
        self._terms = Counter(name for gradients in given for name in gradients.values())
        # Only a pass that has run can tell of terms from outside the model.
        seen = (
            {n: why for n, why in reducer.overlap_losses.items() if "hook" not in why}
            if reducer
            else {}
        )
        self.late: dict[str, str] = {}
        for graph, gradients in zip(backwards, given):
            for at, name in gradients.items():
                hooked, terms = (
                    bool(reducer and reducer.state.has_user_hook(name)),
                    self._terms[name],
                )
                cause = obstacle(self._parameters[name], graph.outputs[at], hooked, terms)
                if cause := cause or seen.get(name, ""):
                    self.late[name] = cause
        self._backwards = list(zip(backwards, given))
        self._plan = reducer.state.plan if reducer else None
        if reducer and (self._plan is None or self._plan.offsets.keys() != self._parameters.keys()):
            layout, planned = stable_layout(self._graphs([]), reducer.state.costs(), reducer.device)
            self._plan = reducer.state.plan_from(layout, planned)
        self.forward_programs = list(map(self._priced, forwards))
        self.backward_programs: list[Program] = []
        self.started_before = 0  # how many buckets start before the first backward graph
        self.started_by: dict[Program, int] = {}  # how many have started when each has ended
        self._compile_backward()

    def _direct(self, gradients: dict[int, str]) -> dict[int, str]:
        return {at: name for at, name in gradients.items() if name not in self.late}

    def _graphs(self, forwards: Sequence[Graph]) -> plan.BackwardGraphs:
        events: list[Any] = [(graph, {}) for graph in forwards]
        missing = self._terms.copy()
        for graph, gradients in self._backwards:
            missing.subtract(gradients.values())
            last = {at: name for at, name in gradients.items() if not missing[name]}
            events += [(graph, self._direct(last)), *last.values()]
        cap = self._reducer.state.cap if self._reducer else None
        return plan.BackwardGraphs(events, gradient_layouts(self._parameters), cap)

    def _priced(self, graph: Graph) -> Program:
        """Under the wrapper, all graphs' kernels are timed on the machine that the plan has."""
        if not self._plan:
            return graph.program
        lowered = graph.lower_with({})
        lowered.function.attributes["lap.machine"] = self._plan.costs.attributes()["lap.machine"]
        return graph.compile(lowered)

    def _compile_backward(self) -> None:
        """Gives each graph the variant that the wrapper would run, and notes its buckets."""
        if not (self._plan and self._reducer):
            self.backward_programs = [graph.program for graph, _ in self._backwards]
            return
        readiness = BucketReadiness(self._plan, self._terms, self._reducer.state.reduce_dtype)
        readiness.finished.update(name for name in self._plan.offsets if not self._terms[name])
        later = sum(graph.collectives for graph, _ in self._backwards)
        readiness.expect_others(0, later)
        readiness.start_ready()
        self.started_before = readiness.started
        for graph, gradients in self._backwards:
            later -= graph.collectives
            readiness.expect_others(graph.collectives, later)
            if direct := self._direct(gradients):
                adds = [n for n in direct.values() if readiness.missing[n] < self._terms[n]]
                program = program_for(self._plan, graph, readiness.assign(direct, adds))
            else:
                program = self._priced(graph)
            readiness.missing.subtract(name for name in gradients.values() if name in self.late)
            readiness.finished.update(n for n in gradients.values() if not readiness.missing[n])
            readiness.start_ready()
            self.backward_programs.append(program)
            self.started_by[program] = readiness.started

    @property
    def buckets(self) -> list[plan.Bucket]:
        return self._plan.buckets if self._plan else []

    def predict(
        self, ranks: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction:
        if not self._parameters:
            raise ValueError("only a module with trainable parameters has a data-parallel step")
        graphs = self._graphs(self._forwards)
        if (ranks, bandwidth, latency) == (None, None, None) and self._reducer and self._plan:
            state = self._reducer.state
            measured, share = (
                state.costs(machine.FOR_A_PREDICTION),
                state.replicas.control.link_cpu_share,
            )
            replayed = graphs.lay_out(measured, self._plan.layout, share)
            return Prediction(replayed["finish"], replayed["compute"], len(self.buckets))
        device = next(iter(self._parameters.values())).device
        replayed = graphs.lay_out(costs_of_ring(device, ranks, bandwidth, latency))
        return Prediction(replayed["finish"], replayed["compute"], len(replayed["buckets"]))
