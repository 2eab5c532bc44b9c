"""Replays a step's run as a CUDA graph, once its sizes and addresses have come up twice.

NCCL pairs a captured collective only with the other ranks' replays of that same capture. So ranks
run, capture and replay together: each makes an offer that stands for its own run, and all decide
alike from all the offers. A graph belongs to one combination of the ranks' runs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from .._distributed.plan import GROUP
from .._runtime import Alone, devices, library, memory, recording
from .._torch import core
from .stages import Stages

_MOST_GRAPHS, _MOST_REMEMBERED = 64, 1024
# An offer is the serial number of a run's key, above these two flags.
_MUST_RUN_DIRECTLY, _HAS_DROPPED_GRAPHS, _FLAG_BITS = 1, 2, 2
NO_OFFER = _MUST_RUN_DIRECTLY


@dataclasses.dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: dict[int, torch.Tensor]
    outputs: list[Any]


@dataclasses.dataclass
class _Table:
    """Its keys are each rank's serial number. Ranks that share runs have the same keys."""

    rank: int
    seen: set[tuple[int, ...]] = dataclasses.field(default_factory=set)
    graphs: dict[tuple[int, ...], _Captured] = dataclasses.field(default_factory=dict)

    def note_run(self, serials: tuple[int, ...]) -> None:
        if 0 in serials:  # A rank that made no offer may not come here, and its table would differ.
            return
        if len(self.seen) >= _MOST_REMEMBERED:
            self.seen.clear()
        self.seen.add(serials)


class Choice(NamedTuple):
    serials: tuple[int, ...]
    uses_graph: bool


class Replays:
    """All runs share one workspace, which is kept because the graphs hold its address."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self.device = device
        self._workspace = memory.allocate(0, device)
        self._stream = torch.cuda.Stream(device)
        self._table = _Table(rank)
        self._new_serials = itertools.count(1)
        self.forget()

    def forget(self) -> None:
        """From now on, no run counts as one that has come up before."""
        self._serials: dict[Hashable, int] = {}
        self._drop_graphs()

    def _drop_graphs(self) -> None:
        self._table.graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()  # PyTorch frees a pool with its last graph.
        self._has_dropped = True

    def _take(self, size: int, device: torch.device) -> torch.Tensor:
        if size > len(self._workspace):
            self._drop_graphs()
            self._workspace = memory.allocate(0, device)
            self._workspace = memory.allocate(size, device)
        return self._workspace

    def offer(self, key: Hashable | None) -> int:
        """Runs with equal keys can use one graph. None is for a run that can use none."""
        is_watched = recording.active or core.is_profiling() or devices.launches_block()
        flags = _HAS_DROPPED_GRAPHS if self._has_dropped else 0
        if key is None:
            return NO_OFFER | flags
        flags |= _MUST_RUN_DIRECTLY if is_watched else 0
        return (self._serials.get(key) or self._number(key)) << _FLAG_BITS | flags

    def _number(self, key: Hashable) -> int:
        if len(self._serials) >= _MOST_REMEMBERED:
            captured = {serials[self._table.rank] for serials in self._table.graphs}
            self._serials = {k: serial for k, serial in self._serials.items() if serial in captured}
        self._serials[key] = next(self._new_serials)
        return self._serials[key]

    def choose(self, offers: Sequence[int]) -> Choice:
        """From each rank's latest offer. All ranks get the same answer."""
        if any(offer & _HAS_DROPPED_GRAPHS for offer in offers):
            self._drop_graphs()
        table, self._has_dropped = self._table, False
        serials = tuple([offer >> _FLAG_BITS for offer in offers])
        may_capture = serials in table.seen and len(table.graphs) < _MOST_GRAPHS
        may_replay = not any(offer & _MUST_RUN_DIRECTLY for offer in offers)
        return Choice(serials, may_replay and (may_capture or serials in table.graphs))

    def run(
        self,
        choice: Choice,
        fresh: Collection[int],
        stages: Stages,
        inputs: list[torch.Tensor],
        symbols: Sequence[int],
        **options: Any,
    ) -> list[Any]:
        """As `Stages.run`. The inputs in `fresh` are new at each step, and are not written."""
        table, serials = self._table, choice.serials
        try:
            if not choice.uses_graph:
                outputs = stages.run(inputs, symbols, take=self._take, **options)
                table.note_run(serials)
                return outputs
            if serials not in table.graphs:
                table.graphs[serials] = self._capture(fresh, stages, inputs, symbols, options)
        except BaseException:
            self.forget()  # The other ranks may have got further.
            raise
        return self._replay(table.graphs[serials], inputs, options["communicators"][GROUP])

    def _replay(
        self, captured: _Captured, inputs: list[torch.Tensor], communicator: Any
    ) -> list[Any]:
        for index, kept in captured.inputs.items():
            _elements(kept).copy_(_elements(inputs[index]))
        watch = library.load().shiplap_internal_watch_replay
        handle = None if type(communicator) is Alone else communicator.handle
        ordinal, stream = self.device.index, devices.current_stream(self.device.index)
        library.check(watch(ordinal, handle, b"the replayed step", stream))
        try:
            captured.graph.replay()
        finally:
            library.check(watch(ordinal, handle, None, stream))
        return [None if output is None else output.clone() for output in captured.outputs]

    def _capture(
        self,
        fresh: Collection[int],
        stages: Stages,
        inputs: list[torch.Tensor],
        symbols: Sequence[int],
        options: dict[str, Any],
    ) -> _Captured:
        kept = {i: inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride()) for i in fresh}
        fixed = [kept.get(index, tensor) for index, tensor in enumerate(inputs)]
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self._stream.wait_stream(current)
        collects = gc.isenabled()
        gc.disable()  # Unloading some other module would wait for the device, and spoil this.
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
                try:
                    outputs = stages.run(fixed, symbols, take=self._take, **options)
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # It would hide the cause.
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
            current.wait_stream(self._stream)
        return _Captured(graph, kept, outputs)


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """Its memory from the first element to the last, since an expanded tensor cannot be written."""
    tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided((span,), (1,))
