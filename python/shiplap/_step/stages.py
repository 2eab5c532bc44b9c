"""The modules that the compiler cuts a step into, run as one."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .._ir import Attribute
from .._lower.boundary import Lowered
from .._programs.program import Program, microbatch_symbols
from .._runtime import memory
from .._support.errors import MemoryLimitError

Arrivals = Mapping[int, Callable[[], object]]


class Limits:
    """The `lap.memory_limit` of each module. A pass goes by its number, and `main` by None."""

    def __init__(self, first: int) -> None:
        self._bytes = collections.defaultdict[int | None, int](lambda: first)
        self._are_least = set[int | None]()

    def meet(self, stage: int | None, compile: Callable[[int], Program]) -> Program:
        """A module whose limit is out of reach gets the least that it can meet."""
        try:
            return compile(max(1, self._bytes[stage]))
        except MemoryLimitError as error:
            assert error.least
            self._bytes[stage] = error.least
            self._are_least.add(stage)
        return compile(self._bytes[stage])

    def tighten(self, stages: Stages, workspace: int) -> bool:
        """Lowers the limit of each module that needs more than that. False if none can be."""
        lowered = False
        for stage, program in [(None, stages.main), *enumerate(stages.passes)]:
            own = program.footprint()
            if own.workspace <= workspace or stage in self._are_least:
                continue
            wanted, lowered = sum(own.inputs) + own.outputs + workspace, True
            if wanted >= self._bytes[stage]:  # The kernels that the card has chosen need more.
                wanted = self._bytes[stage] - (own.workspace - workspace)
            self._bytes[stage] = wanted
        return lowered


class Stages:
    """main: runs the last microbatch, or the whole batch, and then the update.
    balancer: says where a context group's shares lie, if masks read the batch.
    passes: each adds one microbatch's terms to sums that `main` takes as further arguments.
    gathers: makes the parameters whole, if `main` leaves that out and gives its shares instead.
    """

    def __init__(
        self, lowered: Lowered, compile: Callable[[Lowered], Program], limits: Limits | None = None
    ) -> None:
        function = lowered.function
        lines, attributes = function.builder.lines, function.attributes

        def stage(more: Mapping[str, Attribute]) -> Program:
            function.builder.lines, function.attributes = list(lines), {**attributes, **more}
            return compile(lowered)

        def limited(number: int | None) -> Program:
            own = {} if number is None else {"lap.pass": number}
            if limits is None:
                return stage(own)
            return limits.meet(number, lambda limit: stage({**own, "lap.memory_limit": limit}))

        self.balancer: Program | None = None
        if "lap.context" in attributes and limits is None:  # A limit is met for fixed shares.
            balancer = stage({"lap.balance": 0, "lap.microbatches": None})
            if block := balancer.report["stage"].get("block"):
                self.balancer, attributes = balancer, {**attributes, "lap.balance": block}
        self.main = main = limited(None)
        self.notes: dict[str, Any] = self.main.report["stage"]
        self.passes = list(map(limited, range(self.notes.get("passes", 0))))
        self.gathers = stage({"lap.gathers": "alone"}) if self.notes.get("gathers") else None
        self._describe = functools.lru_cache(maxsize=64)(lambda *s: main.module.describe(s).inputs)
        self._most_parts: Any = attributes.get("lap.microbatches")

    def in_order(self, rows: int) -> Iterator[tuple[Program, list[int]]]:
        """Each run up to the update, and its microbatch's symbols."""
        parts = microbatch_symbols(rows, self._most_parts) if self.passes else [[]]
        runs = list(itertools.product(self.passes, parts))
        yield from runs[:-1]
        yield self.main, parts[-1]

    def run(
        self,
        inputs: list[torch.Tensor],
        symbols: Sequence[int],
        arrivals: Arrivals | None = None,
        start_gathers: Callable[[Program, list[torch.Tensor], list[int]], None] | None = None,
        **options: Any,
    ) -> list[Any]:
        """As `Module.run`. `start_gathers` gets the program, its inputs and its symbols."""
        rows = len(inputs[self.notes["batch"]]) if self.passes else 0
        *earlier, (_, last) = self.in_order(rows)

        def run_early(program: Program, values: list[int]) -> list[Any]:
            kept = program.report["stage"]["arguments"]
            own = arrivals and {new: arrivals[at] for new, at in enumerate(kept) if at in arrivals}
            return program.module.run([inputs[at] for at in kept], values, arrivals=own, **options)

        shifts = run_early(self.balancer, list(symbols))[0].tolist() if self.balancer else []
        if self.passes:
            inputs = inputs + self._zero_sums(len(inputs), [*symbols, *last, *shifts])
        for program, part in earlier:
            run_early(program, [*symbols, *part, *shifts])
        symbols = [*symbols, *last, *shifts]
        outputs = self.main.module.run(inputs, symbols, arrivals=arrivals, **options)
        if self.gathers and start_gathers:
            inputs = inputs + outputs[len(outputs) - self.notes["messages"] :]
            kept = self.gathers.report["stage"]["arguments"]
            start_gathers(self.gathers, [inputs[at] for at in kept], symbols)
        return outputs

    def _zero_sums(self, first: int, symbols: Sequence[int]) -> list[torch.Tensor]:
        views = self._describe(*symbols)[first:]
        return [view.within(memory.allocate(view.span, self.main.device).zero_()) for view in views]
