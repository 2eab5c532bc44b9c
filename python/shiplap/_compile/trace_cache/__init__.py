"""Keeps what AOTAutograd makes of Dynamo's graph, since tracing it is most of a compile.

A trace that has just been stored runs from the stored form too. So a warm start runs exactly what
a cold one does.
"""

from __future__ import annotations

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ..._support import cache
from ..._torch import aot, core, traces
from . import key, storage

# The halves, and the names of the backward half's placeholders that it may overwrite.
Trace = tuple[aot.Halves, set[str]]


class Entry:
    """It must be made before the graph is rewritten, while its nodes are PyTorch's own."""

    def __init__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._graph = graph
        self._lines = key.source_lines(graph)
        self._text = key.describe(graph, inputs, self._lines) if traces.IS_SUPPORTED else None

    def get(self, trace: Callable[[], Trace], choices: Any) -> Trace:
        """`choices` is all else that `trace` depends on."""
        symbols = traces.Symbols() if self._text else None
        if symbols is None or not symbols.are_sizes():
            return trace()
        rewritten = [core.op_name(node.target) for node in key.nodes_of(self._graph)]
        text = f"{self._text} {choices} {rewritten} {symbols.magnitudes()} {symbols.facts()}"
        name = hashlib.sha256(text.encode()).hexdigest()
        if (data := cache.read(name)) and (found := self._restore(data, symbols)):
            return found
        traced = trace()
        if traced[0].wrappers and symbols.are_sizes():
            with contextlib.suppress(*traces.UNPICKLABLE):
                data = self._pack(traced, symbols)
                cache.write(name, data)
                return self._restore(data, symbols) or traced
        return traced

    def _pack(self, trace: Trace, symbols: traces.Symbols) -> bytes:
        halves, donated = trace
        graphs = storage.dumps((halves.forward, halves.backward), self._lines)
        parts = symbols.new_guards(), symbols.facts(), graphs, halves.wrappers, donated
        return zlib.compress(storage.dumps(parts, []), 1)

    def _restore(self, data: bytes, symbols: traces.Symbols) -> Trace | None:
        """None unless the sizes of this call meet all that tracing assumed."""
        guards, facts, graphs, wrappers, donated = storage.loads(zlib.decompress(data), [], symbols)
        if not symbols.assume(guards) or symbols.facts() != facts:
            return None
        forward, backward = storage.loads(graphs, self._lines, symbols)
        return aot.rejoin(forward, backward, wrappers), donated
