"""A backward pass whose graphs add their terms straight into the buckets.

On its own it is a pass under `no_sync`: the same modules run, on a group of one rank.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _runtime
from .._compile.graphs import BackwardGraph
from .._distributed.plan import GROUP
from .._programs.program import Program
from .._support.errors import ShiplapError
from .._torch import autograd, core
from .bucket_memory import BucketMemory, gradient_dtype, is_plain
from .readiness import BucketReadiness
from .sources import GradientSources
from .state import WrapperState
from .streams import Streams
from .variant import BackwardVariant, program_for


class Backward:
    def __init__(
        self,
        wrapper: WrapperState,
        sources: GradientSources,
        buckets: BucketMemory,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        assert wrapper.plan
        self.task = autograd.current_task()
        self.written: Counter[str] = Counter()  # terms that graphs put straight into slots
        self._plan, self._parameters = wrapper.plan, wrapper.parameters
        self._sources, self._buckets = sources, buckets
        self._travelling = buckets.compressed(reduce_dtype)
        self._readiness = BucketReadiness(self._plan, sources.terms, reduce_dtype)
        self._ranks = 1
        self._streams = Streams(wrapper.device)
        self._movable = buckets.movable() if wrapper.moves_gradients else set()
        # A gradient that existed before this pass stays the same tensor.
        self._existing = {
            name for name in self._plan.offsets if self._parameters[name].grad is not None
        }

    def begin(self, arrived: set[str], written: Counter[str]) -> None:
        """Finishes the gradients that are already complete, or that this pass will not reach.

        arrived: those that autograd accumulated before the pass reached the model.
        written: the terms that graphs have written by then.
        """
        missing = self._readiness.missing
        missing.subtract(written)
        self._expect_others(runs_graph=False)
        if self._sources.doubt:
            return
        unreached = [name for name in self._plan.offsets if name in arrived or missing[name] <= 0]
        if self._sources.last_opaque:
            self._finish_after_opaque(unreached)
        else:
            self._finish_all(unreached)

    def _finish_after_opaque(self, names: list[str]) -> None:
        """A backward pass inside that node may still give these gradients."""
        backward = weakref.ref(self)  # This keeps the node, and the node keeps its hooks.

        def passed(*_: Any) -> None:
            if (alive := backward()) and autograd.current_task() == alive.task:
                alive._pass_opaque(names)

        self._sources.last_opaque.register_hook(passed)

    def _pass_opaque(self, unreached: list[str]) -> None:
        _, later = self._sources.collectives_around(self._sources.last_opaque)
        self._readiness.expect_others(0, later)
        self._finish_all(name for name in unreached if name not in self._readiness.finished)

    def _expect_others(self, runs_graph: bool = True) -> None:
        """Finds how many other collectives are still to come, from autograd's current node on."""
        if self._plan.has_other_collectives:
            here, later = self._sources.collectives_around(autograd.current_node())
            self._readiness.expect_others(*((here, later) if runs_graph else (0, here + later)))

    def arrived(self, name: str) -> None:
        """Autograd has accumulated its terms of this gradient."""
        if name in self._plan.offsets and autograd.current_task() == self.task:
            self._finish_all([name])

    def _finish_all(self, names: Iterable[str]) -> None:
        self._readiness.finished.update(names)
        self._readiness.start_ready()

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        """The graph's outputs, or None if it is to run as it does without the wrapper."""
        self._expect_others()
        terms = self._sources.outputs(autograd.current_node(), graph)
        direct = {position: name for position, name, cause in terms if not cause}
        if not direct or not all(_is_ordinary(self._parameters[name]) for name in direct.values()):
            return None
        _, outputs = self._write(graph, args, direct)
        for name in direct.values():
            self._assign(name)
        return outputs

    def _write(
        self, graph: BackwardGraph, args: list[Any], direct: dict[int, str], **options: Any
    ) -> tuple[BackwardVariant, list[Any]]:
        self._streams.join()
        adds = [name for name in direct.values() if self._parameters[name].grad is not None]
        # If any gradient is left from an earlier pass, add to all. Otherwise each set of gradients
        # that the user has set to None would compile a module of its own.
        if not self._existing.isdisjoint(adds):
            adds = list(direct.values())
        for name in adds:
            self._copy_to_slot(name, self._buckets.slot(name))
        variant = self._readiness.assign(direct, adds)
        self.written.update(direct.values())
        program = program_for(self._plan, graph, variant)
        graph.announce(program.fallbacks)
        dtypes = self._plan.elements
        args += [self._ranks, *map(self._buckets.memory.get, dtypes)]
        args += map(self._travelling.get, dtypes)
        outputs = self._run_program(program, args, **options)
        unfinished = set(direct.values()) - variant.finishes
        self._streams.guard(self._sources.accumulators[name] for name in unfinished)
        return variant, outputs

    def _run_program(self, program: Program, args: list[Any], **options: Any) -> list[Any]:
        return program.run(args, communicators={GROUP: _runtime.Alone()}, **options)

    @torch.no_grad()
    def _copy_to_slot(self, name: str, target: torch.Tensor, divisor: int = 1) -> None:
        """Copies the `.grad` so far into `target`, which is its slot or its compressed slot."""
        parameter = self._parameters[name]
        gradient = parameter.grad
        if gradient is None:
            target.zero_()
            return
        if gradient.layout != torch.strided:
            raise ShiplapError(f"sparse gradients are not supported, and '{name}' has one")
        if core.local_of(gradient).shape != target.shape:
            assert isinstance(gradient, DTensor)
            parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
        local, is_placed = core.local_of(gradient), self._buckets.holds(name)
        if divisor > 1 or not is_placed or local.dtype != target.dtype:
            torch.mul(local, 1 / divisor, out=target)
        if is_placed:
            return
        if local.is_cuda:  # The allocator must not give its memory to another stream yet.
            local.record_stream(torch.cuda.current_stream(local.device))
        if name in self._movable and gradient.dtype == gradient_dtype(parameter):
            gradient.data = self._buckets.slot(name)
        elif name not in self._existing and not isinstance(gradient, DTensor):
            parameter.grad = self._buckets.slot(name)

    @torch.no_grad()
    def _assign(self, name: str) -> None:
        """Sets the `.grad` to what its slot holds."""
        parameter = self._parameters[name]
        if parameter.grad is None:
            if isinstance(parameter, DTensor):
                parameter.grad = torch.empty_like(parameter, dtype=gradient_dtype(parameter))
            else:
                parameter.grad = self._buckets.slot(name)
        if not self._buckets.holds(name):
            core.local_of(parameter.grad).copy_(self._buckets.slot(name))

    def finish(self) -> None:
        self._streams.join()
        self._streams.release()


def _is_ordinary(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return is_plain(parameter) and (
        gradient is None or (is_plain(gradient) and gradient.dtype == gradient_dtype(parameter))
    )
