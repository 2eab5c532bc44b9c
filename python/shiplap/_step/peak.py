"""What a step holds in memory at its peak."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._programs.program import Footprint, Program
from .._torch import core
from .function import Update
from .optimizers import Optimizers
from .variants import Variant

_MODULES_SHOWN = 6


def spell_bytes(count: int) -> str:
    if count >= 10 << 30:
        return f"{count / 2**30:,.1f} GiB"
    return f"{count / 2**20:,.1f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


@dataclasses.dataclass(frozen=True)
class Peak:
    """In bytes.

    activations: by the module that has made them.
    other: the batch, the model's buffers, the results, scratch memory and the gaps between tensors.
    workspace: how much of all that recomputing could lower.
    """

    parameters: int
    state: int
    gradients: int
    activations: dict[str, int]
    other: int
    workspace: int

    @property
    def total(self) -> int:
        named = self.parameters + self.state + self.gradients
        return named + sum(self.activations.values()) + self.other

    def rows(self) -> list[tuple[str, str]]:
        """Equal layers share a row."""
        families = Counter[str]()
        for module, size in self.activations.items():
            families[re.sub(r"(?<![^.])\d+\b", "*", module) or "(the model itself)"] += size
        shown = families.most_common(_MODULES_SHOWN)
        if rest := families.total() - sum(size for _, size in shown):
            shown.append(("(the others)", rest))
        rows = [
            ("Parameters", self.parameters),
            ("Optimizer state", self.state),
            ("Gradients", self.gradients),
            ("Activations", families.total()),
            *((f"  {name}", size) for name, size in shown),
            ("Batch, buffers, scratch and gaps", self.other),
            ("Total", self.total),
        ]
        return [(name, spell_bytes(size)) for name, size in rows]

    def __str__(self) -> str:
        rows = self.rows()
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"  {name:{width}}  {size:>12}" for name, size in rows)


def _bytes_of(tensors: Iterable[Any]) -> int:
    local = (core.local_of(t) for t in tensors if isinstance(t, torch.Tensor))
    return sum(t.numel() * t.element_size() for t in local)


class Resident:
    """The tensors of the model and its optimizers, which exist whether or not a run reads them."""

    def __init__(self, model: nn.Module, optimizers: Optimizers, update: Update) -> None:
        here = lambda tensors: {id(t): t for t in tensors if t.device == optimizers.device}
        parameters = here([*model.parameters(), *optimizers.parameters])
        buffers = here(model.buffers())
        self._ids, self._optimizers, self._update = {*parameters, *buffers}, optimizers, update
        self._parameters, self._buffers = (_bytes_of(t.values()) for t in (parameters, buffers))
        self._state = state_beside_runs(optimizers, update)
        self.bytes = self._parameters + self._buffers + self._state

    def unread_by(self, arguments: Sequence[Any]) -> int:
        """Their bytes, but for those that are among the arguments."""
        given = {id(value): value for value in arguments if id(value) in self._ids}
        return self.bytes - _bytes_of(given.values())

    def peak(
        self, variant: Variant, arguments: Sequence[Any], measure: Callable[[Program], Footprint]
    ) -> Peak:
        """`arguments` are the graph's own. `measure` tells of each module at their sizes."""
        stages, names = variant.stages, set(self._optimizers.names)
        main = measure(stages.main)
        state, other = self._state, self._buffers
        for size, index in zip(main.inputs, variant.given):
            if index is not None and index >= len(arguments):
                state += 0 if variant.extras[index - len(arguments)] in names else size
            elif index is None or id(arguments[index]) not in self._ids:
                other += size
        gradients = sum(main.inputs[len(variant.given) :])  # the sums over microbatches
        outputs = main.outputs
        if variant.fresh is not None and self._optimizers.device.type == "cuda":
            outputs *= 2  # A CUDA graph has its own, and its own copy of the batch.
            other += sum(main.inputs[at] for at in variant.fresh)
        if stages.gathers:  # Those of the step before are still on their way.
            gathers = measure(stages.gathers)
            other += main.outputs + gathers.outputs + gathers.workspace
        if self._update.applies:
            other += outputs
        else:
            gradients += outputs
        fullest = max([main, *map(measure, stages.passes)], key=lambda own: own.workspace)
        other += fullest.workspace - fullest.gradients - sum(fullest.activations.values())
        gradients += fullest.gradients
        return Peak(
            self._parameters, state, gradients, fullest.activations, other, fullest.workspace
        )


def state_beside_runs(optimizers: Optimizers, update: Update) -> int:
    """The bytes of the state that is no argument of the step's module.

    That of an optimizer without a rule is known only once its first step has made it.
    """
    states = {id(p): state for o in optimizers.all for p, state in o.state.items()}
    shares = (update.ranks or 1) if update.shard is not None else 1
    total = 0
    for i, parameter in enumerate(optimizers.parameters):
        if i in update.used and update.applies:
            continue
        if state := states.get(id(parameter)):
            total += _bytes_of(core.leaves(state))
        elif i in update.used:
            total += len(optimizers.group_of[i].rule.keys) * _bytes_of([parameter]) // shares
    return total
