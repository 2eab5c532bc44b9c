"""The modules of a training step. Dynamo's graph has one for each thing that it may have to do."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import torch

from .._compile.attention.op import FORWARD
from .._compile.fallbacks import Announcer, warn
from .._compile.graphs import Graph, first_line
from .._compile.joint import Joint
from .._distributed import plan
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._distributed.plan_cache import stable_layout
from .._ir import Raw
from .._lower.boundary import Drawn, Fallback, Lowered, SymbolValues
from .._programs.compiler_process import fingerprint
from .._support import collector
from .._support.errors import ShiplapError
from .context import ContextGroup
from .function import Positions, StepFunction, Update
from .optimizers import STEPS, Optimizers
from .stages import Limits, Stages

_NO_ATTENTION = (
    "this step has no attention that Shiplap fuses, so each rank of the context group computes the "
    "whole batch. shiplap.explain lists the attention that is left unfused"
)


@dataclasses.dataclass
class Variant:
    """extras, positions: as in `StepFunction`.
    given: for each input of the function, its position among the arguments, if it is one.
    first_written: the position of the input that the updates begin with, if there are any.
    fresh: the positions of the inputs that are new tensors at each step. None if the run needs
        Python, and so cannot be replayed.
    """

    stages: Stages
    extras: list[str]
    positions: Positions
    given: list[int | None]
    first_written: int | None
    fresh: list[int] | None


class StepGraph:
    """A joint graph, with the parameters that it has been given as `roles`."""

    def __init__(
        self,
        joint: Joint,
        roles: tuple[int | None, ...],
        optimizers: Optimizers,
        announcer: Announcer | None,
        microbatches: int = 1,
        context: ContextGroup | None = None,
    ) -> None:
        self.joint, self.roles, self._optimizers = joint, roles, optimizers
        self._microbatches = microbatches
        self._graph = Graph(joint.module, "step", announcer)
        self._graph.keeps_unread = True
        if context:
            self._graph.mark = context.mark
        if (
            context
            and announcer
            and not joint.module.graph.find_nodes(op="call_function", target=FORWARD)
        ):
            warn(_NO_ATTENTION, Fallback("attention", "", first_line(joint.module)))
        self._gradients = {
            position: role
            for index, position in joint.gradients.items()
            if (role := roles[index]) is not None and optimizers.parameters[role].numel()
        }
        self.trained = frozenset(self._gradients.values())
        self.described = optimizers.described()
        self._variants: dict[Update, Variant] = {}
        self._symbols: SymbolValues | None = None
        self._unchanged: Lowered | None = None  # what the next variant is built on
        # The arguments, besides parameters, that a replay reads.
        self._lasting: list[int] | None = None
        if announcer and announcer.is_strict:  # Before any other rank waits for this one.
            announcer.announce(self._lowered().fallbacks)

    def _lowered(self) -> Lowered:
        """Only `compile` may change it."""
        if self._unchanged:
            return self._unchanged
        separate = (*self.joint.written.values(), *self.joint.gradients.values())
        lowered = self._graph.lower_with({position: {} for position in separate})
        if lowered.communicators:
            raise ShiplapError("a TrainingStep cannot send or recv. Use shiplap.compile")
        self._symbols, self._unchanged = self._symbols or lowered.symbols, lowered
        return lowered

    @functools.cached_property
    def fingerprint(self) -> str:
        """The same on ranks that compute the same, whatever sizes they first saw."""
        function = copy.copy(self._lowered().function)
        function.attributes = {}
        # The model's own collectives may be on another group on each rank.
        return fingerprint(re.sub(r'\bgroup = "[^"]*"', "", function.text()))

    def propose(
        self, used: Collection[int], costs: Costs, may_reuse: bool = True
    ) -> tuple[Costs, Raw]:
        """The `lap.messages` that this rank would choose, and the costs to compile them with.

        With `may_reuse`, both are an earlier run's if its plan is still a good one.
        """
        names, parameters = self._optimizers.names, self._optimizers.parameters
        marks = {position: names[i] for position, i in self._gradients.items()}
        named = {names[i]: parameters[i] for i in sorted(used)}
        graphs = plan.BackwardGraphs([(self._graph, marks)], named, None)
        costs = costs.with_faster_compute(self._microbatches)  # Only the last one communicates.
        if may_reuse:
            layout, costs = stable_layout(graphs, costs, self._optimizers.device)
        else:
            layout = graphs.lay_out(costs)
        messages = plan.messages((b["parameters"], b["others_before"]) for b in layout["buckets"])
        return costs.with_faster_compute(1 / self._microbatches), messages

    def variant(self, update: Update) -> Variant:
        if update not in self._variants:
            self._variants[update] = self.compile(update)
        return self._variants[update]

    def read_sizes(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The numbers that decide all sizes."""
        self._symbols = self._symbols or self._lowered().symbols
        return self._symbols.read(arguments)

    @collector.paused()
    def compile(
        self, update: Update, sizes: Sequence[Any] | None = None, limits: Limits | None = None
    ) -> Variant:
        """For exactly those `sizes` of `read_sizes`, or else for about the traced ones."""
        lowered, self._unchanged = self._lowered(), None
        if sizes is not None:
            lowered.symbols.pin(sizes)
        function = lowered.function
        step = StepFunction(lowered, self.joint, self._optimizers, self.roles)
        step.append(update)
        if self._microbatches > 1:
            function.attributes["lap.microbatches"] = self._microbatches
            for argument, slot in zip(function.arguments, lowered.inputs):
                is_given = slot.kind == "argument" and self._is_of_the_batch(slot.index)
                argument.attributes["lap.batch"] = is_given or slot.kind == "host"
        stages = Stages(lowered, self._graph.compile, limits)
        groups = {c["group"] for c in stages.main.report["commands"] if c["kind"] == "start"}
        needs_host = not all(call.can_be_captured for call in lowered.calls)
        fresh = None if needs_host or groups - {GROUP} else self._fresh_inputs(lowered)
        if limits and not update.applies:  # Each CUDA graph would keep gradients of its own.
            fresh = None
        if fresh is not None and self._lasting is None:
            self._lasting = self._lasting_arguments(lowered, fresh)
        names = [argument.name for argument in function.arguments]
        first_written = names.index(STEPS) if update.applies else None
        given = [slot.index if slot.kind == "argument" else None for slot in lowered.inputs]
        return Variant(stages, step.extras, step.positions, given, first_written, fresh)

    def _is_of_the_batch(self, index: int) -> bool:
        given = self.joint.inputs[index] if index < len(self.joint.inputs) else None
        if given is None or self.roles[given] is not None:
            return False
        return self.joint.sources[given].startswith(("L['args']", "L['kwargs']"))

    def _fresh_inputs(self, lowered: Lowered) -> list[int]:
        def is_fresh(kind: str, index: int) -> bool:
            if kind == "argument":
                return self._is_of_the_batch(index)
            return kind == "host" or isinstance(lowered.held[index], Drawn)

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
        self, arguments: Sequence[Any], others: Iterable[torch.Tensor]
    ) -> Hashable | None:
        """All that a CUDA graph of a run would fix, besides the update. It is None if the run
        cannot be replayed, and until there is a variant to tell.

        others: the parameters, and whatever else the step adds to the arguments.
        """
        if self._lasting is None:
            return None
        tensors = itertools.chain(map(arguments.__getitem__, self._lasting), others)
        return self, self.read_sizes(arguments), *map(torch.Tensor.data_ptr, tensors)

    def arguments(self, values: Sequence[Any]) -> list[Any]:
        return [None if index is None else values[index] for index in self.joint.inputs]
