"""The graphs that AOTAutograd hands over. Each is compiled when it first runs.

So a graph that Dynamo traces and then discards costs nothing, an error reaches the user as itself,
and a backward graph is compiled only in the variants that are used.
"""

from __future__ import annotations

import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .. import _runtime
from .._ir import Attribute, Location
from .._lower.boundary import Lowered
from .._lower.graph import lower_graph, output_nodes
from .._programs.program import Program
from .._support import progress, settings
from .._support.errors import ShiplapError, raise_as_internal
from .._torch import aot, autograd, core
from .attention.op import count_exchanges
from .fallbacks import Announcer
from .pruning import with_sums, without_tangents

# Asked, in order, at each run of a backward graph. A hook that runs the graph itself returns its
# outputs; None passes.
BACKWARD_HOOKS: list[Callable[[BackwardGraph, list[Any]], list[Any] | None]] = []
_START = re.compile(r'^%\S+ = "?lap\.\w+_start\b', re.MULTILINE)


def first_line(graph: fx.GraphModule) -> Location:
    """Of the user's program."""
    lines = (core.source_line(node) for node in graph.graph.nodes if node.op.startswith("call"))
    return Location("", *next((line for line in lines if line[0]), ("", 0)))


class Traced:
    """What the inputs of Dynamo's graph were while it was traced."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        tensors = [index for index, value in enumerate(inputs) if isinstance(value, torch.Tensor)]
        # The backward node has an edge for each tensor.
        self.edges = {index: edge for edge, index in enumerate(tensors)}
        self.parameters = {
            index: weakref.ref(inputs[index])
            for index in tensors
            if isinstance(inputs[index], torch.nn.Parameter)
        }


class Graph:
    """A forward or an inference graph. Without an announcer it is only being explained."""

    def __init__(self, module: fx.GraphModule, name: str, announcer: Announcer | None) -> None:
        self.module = module
        self.name = name
        self._announcer = announcer
        self._donated: set[int] = set()  # the arguments that the module may overwrite
        self.keeps_unread = False  # as in `lower_graph`
        self.mark: Callable[[Lowered], None] = lambda _: None  # adds to what `lower_with` gives
        core.takes_list(self)

    @functools.cached_property
    def program(self) -> Program:
        return self.compile(self._lower())

    @functools.cached_property
    def collectives(self) -> int:
        """How many the graph starts of its own, as in tensor parallelism."""
        exchanges = sum(map(count_exchanges, self.module.graph.nodes))
        if not any(core.is_ordered(node.target) for node in self.module.graph.nodes):
            return exchanges
        return exchanges + len(_START.findall("\n".join(self._lower().function.builder.lines)))

    def __call__(self, args: list[Any]) -> list[Any]:
        program = self.program
        if program.fallbacks:
            self.announce(program.fallbacks)
        return program.run(args)

    def _lower(self, separate: Collection[int] = ()) -> Lowered:
        try:
            with progress.stage(f"lowering the {self.name} graph"):
                return lower_graph(
                    self.module,
                    self.name,
                    separate=separate,
                    donated=self._donated,
                    keeps_unread=self.keeps_unread,
                )
        except Exception as error:
            raise_as_internal(error, "compiling the graph that begins", first_line(self.module))

    def lower_with(self, gradients: Mapping[int, Mapping[str, Attribute]]) -> Lowered:
        """The outputs in `gradients` become row-major results of their own, with attributes."""
        lowered = self._lower(gradients.keys())
        for position, attributes in gradients.items():
            slot = lowered.outputs[position].slot
            assert slot is not None
            lowered.function.results[slot.index].attributes.update(attributes)
        self.mark(lowered)
        return lowered

    def compile(self, lowered: Lowered) -> Program:
        self.announce(lowered.fallbacks)
        program = Program(lowered, self._target(lowered.device))
        if self._announcer and {"lap.microbatches", "lap.context"} & {*lowered.function.attributes}:
            self._announcer.pass_on(program.report["warnings"])
        return program

    def announce(self, fallbacks: list[Any]) -> None:
        if fallbacks and self._announcer:
            self._announcer.announce(fallbacks)

    def _target(self, device: torch.device) -> str:
        if self._announcer is None:
            if chosen := settings.target():  # Any tensors can stand for that target's.
                return chosen
            if device.type == "meta":
                return _runtime.target_for("cpu")
            if device.type == "cuda" and not torch.cuda.is_available():
                return "sm_80"
        return _runtime.target_for(device)


class BackwardGraph(Graph):
    """A backward graph, which `BACKWARD_HOOKS` may run in a variant of their own.

    outputs: the fake tensor of each output, or None.
    inputs: for each output that is a gradient, the position of its input in Dynamo's graph.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        announcer: Announcer | None,
        traced: Traced,
        donated: Collection[str],
    ) -> None:
        """`donated` names placeholders."""
        super().__init__(module, "backward", announcer)
        nodes = output_nodes(module)
        self.traced = traced
        self.outputs = [core.fake_of(n) if isinstance(n, fx.Node) else None for n in nodes]
        inputs = map(aot.differentiated_input, aot.output_descriptions(module))
        self.inputs = {
            position: index
            for position, index in enumerate(inputs)
            if index is not None and isinstance(self.outputs[position], torch.Tensor)
        }
        placeholders = module.graph.find_nodes(op="placeholder")
        self.argument_count = len(placeholders)
        self.has_effects = any(
            core.is_ordered(node.target) or count_exchanges(node) for node in module.graph.nodes
        )
        self.tangents = [i for i, node in enumerate(placeholders) if aot.is_tangent(node)]
        self._donated_names = donated
        self._donated = {i for i, node in enumerate(placeholders) if node.name in donated}
        self._pruned: dict[tuple[int, ...], BackwardGraph] = {}

    def __call__(self, args: list[Any]) -> list[Any]:
        absent = [i for i in self.tangents if args[i] is None]
        graph = self._without(tuple(absent)) if absent else self
        for hook in BACKWARD_HOOKS:
            outputs = hook(graph, args)
            if outputs is not None:
                return outputs
        outputs = Graph.__call__(graph, args)
        if core.keeps_graph():
            _explain_second_derivatives(outputs)
        return outputs

    def summing(self, names: Mapping[int, str]) -> tuple[BackwardGraph, dict[int, str]]:
        """A graph with one output for each of these names, and where those are.

        Parameters that are tied after tracing stay two inputs of the graph, with two gradients.
        """
        positions: dict[str, list[int]] = defaultdict(list)
        for position, name in names.items():
            positions[name].append(position)
        if len(positions) == len(names):
            return self, dict(names)
        module = with_sums(self.module, positions.values())
        graph = BackwardGraph(module, self._announcer, self.traced, self._donated_names)
        return graph, {first: name for name, (first, *_) in positions.items()}

    def _without(self, tangents: tuple[int, ...]) -> BackwardGraph:
        if tangents not in self._pruned:
            module = without_tangents(self.module, tangents)
            graph = BackwardGraph(module, self._announcer, self.traced, self._donated_names)
            self._pruned[tangents] = graph
        return self._pruned[tangents]


def _explain_second_derivatives(gradients: Sequence[Any]) -> None:
    """With `create_graph`, AOTAutograd gives them a node that only raises, and names no way out."""

    def refuse(_: Any) -> None:
        raise ShiplapError(
            "a compiled graph has no second derivative (double backward). For a gradient penalty, "
            "call the uncompiled model for that term: the one given to shiplap.compile, which "
            "shares its parameters, or the wrapper's .module"
        )

    def guard() -> None:
        for node in {tensor.grad_fn for tensor in tensors if tensor.grad_fn}:
            node.register_prehook(refuse)

    tensors = [gradient for gradient in gradients if isinstance(gradient, torch.Tensor)]
    if tensors and autograd.current_task() >= 0:
        autograd.after_backward(guard)
