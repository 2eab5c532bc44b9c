"""A backward pass whose graphs add their terms straight into the buckets.

On its own it is a pass under `no_sync`: the same modules run, on a group of one rank.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from .. import _runtime
from .._compile.graphs import BackwardGraph
from .._distributed.plan import GROUP
from .._support.errors import ShiplapError
from .._torch import autograd, core
from .buffers import Buffers, gradient_dtype, is_plain
from .readiness import Progress
from .sources import GradientSources
from .streams import Streams
from .variant import Duty, program_for

if TYPE_CHECKING:
    from .reducer import Reducer


class Backward:
    def __init__(
        self,
        reducer: Reducer,
        sources: GradientSources,
        buffers: Buffers,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        assert reducer.plan
        self.task = autograd.current_task()
        self.written: Counter[str] = Counter()  # the terms that autograd will not see
        self._plan, self._parameters = reducer.plan, reducer.parameters
        self._sources, self._buffers = sources, buffers
        self._travelling = buffers.compressed(reduce_dtype)
        self._progress = Progress(self._plan, sources.terms, reduce_dtype)
        self._communicator: Any = _runtime.Alone()
        self._ranks = 1
        self._streams = Streams(reducer.device)
        self._movable = buffers.movable() if reducer.moves_gradients else set()
        # A gradient that existed before this pass stays the same tensor.
        self._had = {name for name in self._plan.offsets if self._parameters[name].grad is not None}

    def begin(self, arrived: set[str], written: Counter[str]) -> None:
        """Takes the terms that came before the pass reached the model, and the gradients that it
        will not reach."""
        missing = self._progress.missing
        missing.subtract(written)
        if not self._sources.doubt:
            self._finish_all(n for n in self._plan.offsets if n in arrived or missing[n] <= 0)

    def arrived(self, name: str) -> None:
        """Autograd has accumulated its terms of this gradient."""
        if name in self._plan.offsets and autograd.current_task() == self.task:
            self._finish_all([name])

    def _finish_all(self, names: Iterable[str]) -> None:
        self._progress.finished.update(names)
        self._progress.start_ready()

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        """The graph's outputs, or None if it is to run as it does without the wrapper."""
        terms = self._sources.outputs(autograd.current_node(), graph)
        direct = {position: name for position, name, cause in terms if not cause}
        if not direct or not all(_is_ordinary(self._parameters[name]) for name in direct.values()):
            return None
        duty, outputs = self._write(graph, args, direct)
        for name in direct.values():
            self._assign(name)
        return outputs

    def _write(
        self, graph: BackwardGraph, args: list[Any], direct: dict[int, str], **options: Any
    ) -> tuple[Duty, list[Any]]:
        self._streams.gather()
        adds = [name for name in direct.values() if self._parameters[name].grad is not None]
        # Which gradients a user has set to None must not decide which module runs.
        if not self._had.isdisjoint(adds):
            adds = list(direct.values())
        for name in adds:
            self._gather(name, self._buffers.slot(name))
        duty = self._progress.assign(direct, adds)
        self.written.update(direct.values())
        program = program_for(self._plan, graph, duty)
        graph.announce(program.fallbacks)
        dtypes = self._plan.elements
        args += [self._ranks, *map(self._buffers.memory.get, dtypes)]
        args += map(self._travelling.get, dtypes)
        outputs = program.run(args, communicators={GROUP: self._communicator}, **options)
        unfinished = set(direct.values()) - duty.finishes
        self._streams.guard(self._sources.accumulators[name] for name in unfinished)
        return duty, outputs

    @torch.no_grad()
    def _gather(self, name: str, target: torch.Tensor, divisor: int = 1) -> None:
        """Brings the gradient as it stands into `target`, one of its slots."""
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
        local, is_placed = core.local_of(gradient), self._buffers.holds(name)
        if divisor > 1 or not is_placed or local.dtype != target.dtype:
            torch.mul(local, 1 / divisor, out=target)
        if is_placed:
            return
        if local.is_cuda:  # It may be freed now, and be another stream's.
            local.record_stream(torch.cuda.current_stream(local.device))
        if name in self._movable and gradient.dtype == gradient_dtype(parameter):
            gradient.data = self._buffers.slot(name)
        elif name not in self._had and not isinstance(gradient, DTensor):
            parameter.grad = self._buffers.slot(name)

    @torch.no_grad()
    def _assign(self, name: str) -> None:
        """Makes the gradient what its slot holds."""
        parameter = self._parameters[name]
        if parameter.grad is None:
            if isinstance(parameter, DTensor):
                parameter.grad = torch.empty_like(parameter, dtype=gradient_dtype(parameter))
            else:
                parameter.grad = self._buffers.slot(name)
        if not self._buffers.holds(name):
            core.local_of(parameter.grad).copy_(self._buffers.slot(name))

    def finish(self) -> None:
        self._streams.gather()
        self._streams.release()


def _is_ordinary(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    return is_plain(parameter) and (
        gradient is None or (is_plain(gradient) and gradient.dtype == gradient_dtype(parameter))
    )
