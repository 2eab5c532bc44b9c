"""The modules of a training step. Dynamo's graph has one for each thing that it may have to do."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import torch

from .._compile.fallbacks import Announcer
from .._compile.graphs import Graph
from .._compile.joint import Joint
from .._distributed import plan
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._lower.boundary import Drawn, Lowered
from .._lower.graph import output_nodes
from .._programs.program import Program
from .._support.errors import ShiplapError
from .._torch import core
from .exchange import Exchange, Transfer
from .function import StepFunction
from .optimizers import Optimizers

# A group of one sends nothing, so its buckets only say when updates run. These are of about 8 MB.
ALONE = Costs({"latency": 8e-11, "bandwidth": 1e15}, {})


@dataclasses.dataclass
class Variant:
    """extras, late: as in `StepFunction`.
    ports: for each parameter that the module uses, the position of that input.
    fresh: the positions of the inputs that are new tensors at each step. None if the run needs
        Python, and so cannot be replayed.
    """

    program: Program
    extras: list[str]
    late: dict[Transfer, list[int | None]]
    ports: dict[Any, int]
    names: list[str | None]  # of the inputs
    fresh: list[int] | None


class StepGraph:
    """A joint graph, with the parameters that it has been given as `roles`."""

    def __init__(
        self,
        joint: Joint,
        roles: tuple[int | None, ...],
        optimizers: Optimizers,
        announcer: Announcer | None,
    ) -> None:
        self.joint, self.roles, self._optimizers = joint, roles, optimizers
        self._graph = Graph(joint.module, "step", announcer)
        self._graph.keeps_unread = True
        self._gradients = {
            position: role
            for index, position in joint.gradients.items()
            if (role := roles[index]) is not None and optimizers.parameters[role].numel()
        }
        self.trained = frozenset(self._gradients.values())
        self.writes = bool(joint.written) or joint.outputs > 1
        self.loss_dtype = core.fake_of(output_nodes(joint.module)[joint.loss]).dtype
        self._variants: dict[Any, Variant] = {}
        self._read_sizes: Callable[[Sequence[Any]], Hashable] | None = None
        self._lasting: list[int] = []  # the arguments, besides parameters, that a replay reads
        if announcer and announcer.is_strict:  # Before any other rank waits for this one.
            announcer.announce(self._lower().fallbacks)

    def _lower(self) -> Lowered:
        separate = (*self.joint.written.values(), *self.joint.gradients.values())
        lowered = self._graph.lower_with({position: {} for position in separate})
        if lowered.communicators:
            raise ShiplapError("a TrainingStep cannot send or recv. Use shiplap.compile")
        return lowered

    def propose(self, used: Collection[int], costs: Costs) -> dict[str, list[Any]]:
        """The `buckets` and the `first_read` of an exchange."""
        names, parameters = self._optimizers.names, self._optimizers.parameters
        marks = {position: names[i] for position, i in self._gradients.items()}
        named = {names[i]: parameters[i] for i in sorted(used)}
        layout = plan.lay_out([(self._graph, marks)], named, costs, None)
        numbers = {name: i for i, name in enumerate(names)}
        order = {node: position for position, node in enumerate(self.joint.module.graph.nodes)}
        first = {
            self.roles[index]: min((order[user] for user in node.users), default=0)
            for node, index in zip(self.joint.module.graph.nodes, self.joint.inputs)
            if index is not None
        }
        return {
            "buckets": [[numbers[name] for name in b["parameters"]] for b in layout["buckets"]],
            "first_read": sorted(used, key=lambda i: (first.get(i, len(order)), i)),
        }

    def variant(self, exchange: Exchange | None, earlier: frozenset[int] = frozenset()) -> Variant:
        """Without an exchange it only accumulates. `earlier` are those that have been."""
        if (exchange, earlier) not in self._variants:
            lowered = self._lower()
            step = StepFunction(lowered, self.joint, self._optimizers, self.roles)
            if exchange:
                step.add_earlier(earlier)
                step.update(exchange)
            else:
                step.accumulate()
            arguments = lowered.function.arguments
            positions = {argument: position for position, argument in enumerate(arguments)}
            ports = {i: positions[port] for i, port in step.ports.items()}
            program, names = self._graph.compile(lowered), [port.name for port in arguments]
            groups = {c["group"] for c in program.report["commands"] if c["kind"] == "start"}
            needs_host = not all(call.can_be_captured for call in lowered.calls)
            fresh = None if needs_host or groups - {GROUP} else self._fresh_inputs(lowered)
            if fresh is not None and self._read_sizes is None:
                self._read_sizes, self._lasting = (
                    lowered.symbols.read,
                    self._lasting_arguments(lowered, fresh),
                )
            variant = Variant(program, step.extras, step.late, ports, names, fresh)
            self._variants[exchange, earlier] = variant
        return self._variants[exchange, earlier]

    def _fresh_inputs(self, lowered: Lowered) -> list[int]:
        def is_fresh(kind: str, index: int) -> bool:
            if kind != "argument":
                return kind == "host" or isinstance(lowered.held[index], Drawn)
            given = self.joint.inputs[index] if index < len(self.joint.inputs) else None
            if given is None or self.roles[given] is not None:
                return False
            return self.joint.sources[given].startswith(("L['args']", "L['kwargs']"))

        slots = enumerate(lowered.inputs)
        return [at for at, s in slots if at in lowered.converted or is_fresh(s.kind, s.index)]

    def _lasting_arguments(self, lowered: Lowered, fresh: Collection[int]) -> list[int]:
        given, count = self.joint.inputs, len(self.joint.module.graph.find_nodes(op="placeholder"))
        parameters = {
            at for at, i in enumerate(given) if i is not None and self.roles[i] is not None
        }
        slots = (slot for at, slot in enumerate(lowered.inputs) if at not in fresh)
        indices = (slot.index for slot in slots if slot.kind == "argument")
        return [index for index in indices if index < count and index not in parameters]

    def replay_key(
        self,
        earlier: frozenset[int] | None,
        arguments: Sequence[Any],
        others: Iterable[torch.Tensor],
    ) -> Hashable | None:
        """All that a CUDA graph of a run would fix, besides the exchange. It is None if the run
        cannot be replayed, and until there is a variant to tell.

        earlier: as in `variant`, or None for a run that only accumulates.
        others: the parameters, and whatever else the step adds to the arguments.
        """
        if self._read_sizes is None:
            return None
        tensors = itertools.chain(map(arguments.__getitem__, self._lasting), others)
        return self, earlier, self._read_sizes(arguments), *map(torch.Tensor.data_ptr, tensors)

    def arguments(self, values: Sequence[Any], seed: torch.Tensor | None) -> list[Any]:
        given = [None if index is None else values[index] for index in self.joint.inputs]
        return given if seed is None else [*given, seed]
