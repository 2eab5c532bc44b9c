"""Orders a backward pass's use of its buckets, which may be written on any number of streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._runtime import devices


class Streams:
    """Autograd runs each node on the stream of its forward op. On a CPU this does nothing."""

    def __init__(self, device: torch.device) -> None:
        """Call it on the stream that has just prepared the buckets' memory."""
        self._device = device
        self._seen: dict[int, Any] = {}
        self._prepared: Any = None
        self._guards: list[Any] = []
        if device.type == "cuda":
            stream = torch.cuda.current_stream(device)
            self._seen[stream.cuda_stream], self._prepared = stream, stream.record_event()

    def enter(self) -> None:
        """Call it before the current stream uses the buckets."""
        if self._seen and devices.current_stream(self._device.index) not in self._seen:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._prepared)
            self._seen[stream.cuda_stream] = stream

    def join(self) -> None:
        """The current stream waits for all that the pass has queued."""
        for other in self._others():
            torch.cuda.current_stream(self._device).wait_stream(other)

    def guard(self, nodes: Iterable[Any]) -> None:
        """Makes each of these nodes `join` before it runs. Autograd itself orders a node only after
        the terms that it hands to that node, and not after those written into the buckets."""
        if self._seen:
            self._guards += [node.register_prehook(lambda _: self.join()) for node in nodes]

    def bookmark(self) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        """Gives a context that returns to the current stream."""
        self.enter()
        if not self._seen:
            return contextlib.nullcontext
        stream = torch.cuda.current_stream(self._device)
        return lambda: torch.cuda.stream(stream)

    def release(self) -> None:
        """The other streams wait for the current one, so that they may reuse memory it has read."""
        while self._guards:
            self._guards.pop().remove()
        for other in self._others():
            other.wait_stream(torch.cuda.current_stream(self._device))

    def _others(self) -> list[Any]:
        self.enter()
        if len(self._seen) < 2:
            return []
        current = devices.current_stream(self._device.index)
        return [stream for handle, stream in self._seen.items() if handle != current]
