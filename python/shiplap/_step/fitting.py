"""Finds the modules with which a step keeps to its memory limit, at the sizes of each batch."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._programs.program import Program
from .._support.errors import MemoryLimitError
from .function import Update
from .optimizers import Optimizers
from .options import Options
from .peak import Peak, Resident, spell_bytes, state_beside_runs
from .rules import FOREIGN
from .stages import Limits
from .variants import StepGraph, Variant

# A plan for a longer batch leaves this share of the workspace free, for still longer ones.
_HEADROOM = 1 / 8
_MOST_REMEMBERED = 4096


class Fitter:
    def __init__(self, model: nn.Module, optimizers: Optimizers, options: Options) -> None:
        self._model, self._optimizers, self._options = model, optimizers, options
        # Each was made for a batch that those before it could not take.
        self._plans = collections.defaultdict[Hashable, list[Variant]](list)
        self._chosen: dict[Hashable, Variant] = {}

    def _key(self, graph: StepGraph, update: Update, arguments: Sequence[Any]) -> Hashable:
        state = 0 if update.applies else state_beside_runs(self._optimizers, update)
        return graph, update, graph.read_sizes(arguments), state

    def is_new(self, graph: StepGraph, updates: Iterable[Update], arguments: Sequence[Any]) -> bool:
        """Whether `variant` may yet fail for one of these updates."""
        return any(self._key(graph, update, arguments) not in self._chosen for update in updates)

    def variant(self, graph: StepGraph, update: Update, arguments: Sequence[Any]) -> Variant:
        """One that fits the limit with these arguments."""
        key = self._key(graph, update, arguments)
        if key not in self._chosen:
            if len(self._chosen) >= _MOST_REMEMBERED:
                self._chosen.clear()
            self._chosen[key] = self._choose(graph, update, arguments)
        return self._chosen[key]

    def _choose(self, graph: StepGraph, update: Update, arguments: Sequence[Any]) -> Variant:
        limit, plans = self._options.memory_limit, self._plans[graph, update]
        assert limit
        resident, sizes = (
            Resident(self._model, self._optimizers, update),
            graph.read_sizes(arguments),
        )
        spare = 0
        for variant in plans:
            peak = resident.peak(variant, arguments, lambda program: program.footprint_at(sizes))
            if peak.total <= limit:
                return variant
            spare = int(_HEADROOM * max(0, limit - peak.total + peak.workspace))
        plans.append(self.plan(graph, update, arguments, spare)[0])
        return plans[-1]

    def plan(
        self, graph: StepGraph, update: Update, arguments: Sequence[Any], spare: int = 0
    ) -> tuple[Variant, Peak]:
        """Compiles for exactly these sizes, and if it can, `spare` bytes below the limit."""
        limit, sizes = self._options.memory_limit, graph.read_sizes(arguments)
        resident = Resident(self._model, self._optimizers, update)
        if limit is None:
            variant = graph.compile(update, sizes)
            return variant, resident.peak(variant, arguments, Program.footprint)
        limits = Limits(limit - spare - resident.unread_by(arguments))
        while True:
            variant = graph.compile(update, sizes, limits)
            peak = resident.peak(variant, arguments, Program.footprint)
            # Only the modules tell how much lies beside their workspaces.
            if not limits.tighten(variant.stages, limit - spare - peak.total + peak.workspace):
                break
        if peak.total > limit:
            raise MemoryLimitError(
                f"memory_limit is {limit} bytes ({spell_bytes(limit)}), but the least that this "
                f"step can keep to with this batch is {peak.total} bytes. It would then hold:\n"
                f"{peak}\n{self._warn_of_state()}{self._advise(peak, update)}",
                peak.total,
            )
        return variant, peak

    def out_of_memory(
        self, graph: StepGraph, update: Update, arguments: Sequence[Any], cause: Exception
    ) -> torch.OutOfMemoryError:
        peak = self.plan(graph, update, arguments)[1]
        first = "a lower memory_limit" if self._options.memory_limit else "memory_limit=bytes"
        return torch.OutOfMemoryError(
            f"this TrainingStep ran out of memory. With this batch it needs {peak.total} bytes, "
            f"and at its peak holds:\n{peak}\n"
            f"{self._advise(peak, update, f'{first}, which recomputes activations to fit')}\n"
            f"PyTorch said: {cause}"
        )

    def _warn_of_state(self) -> str:
        groups = self._optimizers.group_of
        is_unknown = any(group.rule is FOREIGN for group in groups)
        if not is_unknown or all(optimizer.state for optimizer in self._optimizers.all):
            return ""
        return "The optimizer has yet to make its state, and later steps need that much more. "

    def _advise(self, peak: Peak, update: Update, *first: str) -> str:
        ways = list(first)
        if peak.state and update.shard is None:
            ranks = "" if (update.ranks or 1) > 1 else " on several ranks"
            ways.append(f"shard=True{ranks}, which divides the optimizer's state")
        more = "more microbatches" if self._options.microbatches > 1 else "microbatches=n"
        ways += [
            f"{more}, which divides the activations",
        ]
        ways += ["context_group, which divides the tokens among ranks", "a smaller batch or model"]
        return f"Try, in this order: {'; '.join(ways)}."


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, PyTorch has no class for it."""
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)
