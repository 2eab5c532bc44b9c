"""Replays a module's run as a CUDA graph, once its sizes and addresses have come up twice."""

from __future__ import annotations

import dataclasses
import gc
from collections.abc import Collection, Sequence
from typing import Any

import torch

from .._distributed.plan import GROUP
from .._runtime import Alone, Module, devices, library, memory, recording
from .._torch import core

_MOST_GRAPHS, _MOST_REMEMBERED = 64, 1024


@dataclasses.dataclass
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: dict[int, torch.Tensor]
    outputs: list[Any]


class Replays:
    """All runs share one workspace, which is kept because the graphs hold its address."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workspace = memory.allocate(0, device)
        self._stream = torch.cuda.Stream(device)
        self._seen: set[Any] = set()
        self._forget()

    def _forget(self) -> None:
        self._graphs: dict[Any, _Captured] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def _take(self, size: int, device: torch.device) -> torch.Tensor:
        if size > len(self._workspace):
            self._forget()
            self._workspace = memory.allocate(0, device)
            self._workspace = memory.allocate(size, device)
        return self._workspace

    def run(
        self,
        fresh: Collection[int],
        module: Module,
        inputs: list[torch.Tensor],
        symbols: Sequence[int],
        **options: Any,
    ) -> list[Any]:
        """As `Module.run`. The inputs in `fresh` are new at each step, and are not written."""
        communicator = options.get("communicators", {}).get(GROUP)
        addresses = list(map(torch.Tensor.data_ptr, inputs))
        for index in fresh:
            addresses[index] = 0
        key = module, *symbols, *addresses
        is_watched = recording.active or core.is_profiling() or module.blocks
        captured = None if is_watched else self._graphs.get(key)
        if captured is None:
            has_room = len(self._graphs) < _MOST_GRAPHS
            if is_watched or key not in self._seen or not has_room:
                if len(self._seen) >= _MOST_REMEMBERED:
                    self._seen.clear()
                outputs = module.run(inputs, symbols, take=self._take, **options)
                self._seen.add(key)
                return outputs
            captured = self._graphs[key] = self._capture(fresh, module, inputs, symbols, options)
        for index, kept in captured.inputs.items():
            _elements(kept).copy_(_elements(inputs[index]))
        watch = library.load().shiplap_internal_watch_replay
        handle = (
            None if communicator is None or type(communicator) is Alone else communicator.handle
        )
        ordinal, stream = self._device.index, devices.current_stream(self._device.index)
        library.check(watch(ordinal, handle, b"the replayed step", stream))
        try:
            captured.graph.replay()
        finally:
            library.check(watch(ordinal, handle, None, stream))
        return [None if output is None else output.clone() for output in captured.outputs]

    def _capture(
        self,
        fresh: Collection[int],
        module: Module,
        inputs: list[torch.Tensor],
        symbols: Sequence[int],
        options: dict[str, Any],
    ) -> _Captured:
        kept = {i: inputs[i].new_empty_strided(inputs[i].shape, inputs[i].stride()) for i in fresh}
        fixed = [kept.get(index, tensor) for index, tensor in enumerate(inputs)]
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        collects = gc.isenabled()
        gc.disable()  # Unloading some other module would wait for the device, and spoil this.
        try:
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="relaxed")
                try:
                    outputs = module.run(fixed, symbols, take=self._take, **options)
                finally:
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
