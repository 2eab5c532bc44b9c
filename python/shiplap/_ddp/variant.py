"""A backward graph that announces its parameters' gradients as it finishes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._graphs import BackwardGraph
from .._ir import Attribute, i64_array
from .._runtime import Collective
from .costs import Costs

GROUP = "shiplap.data"

# Takes a parameter's name, and how many of its gradient's elements are now in place.
Listener = Callable[[str, int], None]


class Variant:
    """Each of the `runs` names gradients that lie side by side, or one that gives its next piece.

    A run is an output buffer of its own, so one module can write it in place or hand it over.
    """

    def __init__(
        self,
        graph: BackwardGraph,
        direct: Mapping[int, str],
        runs: list[list[str]],
        offsets: Mapping[str, int],
        costs: Costs,
    ) -> None:
        self.runs, self._graph = runs, graph
        self._positions = {name: at for at, name in direct.items()}
        self._places = {
            name: (number, offsets[name] - offsets[run[0]])
            for number, run in enumerate(runs)
            for name in run
        }

        def attributes(name: str) -> dict[str, Attribute]:
            return {"lap.gradient": name, "lap.storage": i64_array(self._places[name])}

        lowered = graph.lower_with({at: attributes(name) for at, name in direct.items()})
        lowered.function.attributes.update({**costs.attributes(), "lap.buckets": runs})  # type: ignore[dict-item]
        self.program = graph.compile(lowered)
        self._sizes = {name: int(graph.outputs[at].numel()) for at, name in direct.items()}  # type: ignore[union-attr]

    def write(
        self, args: list[Any], memory_from: Callable[[str], torch.Tensor], listener: Listener
    ) -> list[Any]:
        """Runs the graph so that it overwrites its gradients' places, which its outputs view."""
        results = self.program.result_of
        out = {results[self._positions[first]]: memory_from(first) for first, *_ in self.runs}
        return self._run(args, lambda name, begin, new: listener(name, begin + len(new)), out=out)

    def add(
        self, args: list[Any], sums: Mapping[str, torch.Tensor], listener: Listener
    ) -> list[Any]:
        """Runs the graph so that it adds to these contiguous tensors, and gives None for them.

        A run's new values last only until they have been added.
        """

        @torch.no_grad()
        def add(name: str, begin: int, new: torch.Tensor) -> None:
            sums[name].view(-1)[begin : begin + len(new)].add_(new)
            listener(name, begin + len(new))

        return self._run(args, add, taker=GROUP)

    def _run(
        self, args: list[Any], receive: Callable[[str, int, torch.Tensor], None], **options: Any
    ) -> list[Any]:
        runs, given = iter(self.runs), dict.fromkeys(self._sizes, 0)

        def announce(data: torch.Tensor) -> None:
            for name in next(runs):
                begin, offset = given[name], self._places[name][1]
                new = data[offset : offset + self._sizes[name] - begin]
                given[name] += len(new)
                receive(name, begin, new)

        self._graph.announce(self.program.fallbacks)
        return self.program.run(args, communicators={GROUP: _Announcer(announce)}, **options)


class _Announcer:
    """What a module takes for its communicator. The pass, not the graph, waits for the buckets, so
    they go on travelling beside whatever runs next."""

    def __init__(self, announce: Callable[[torch.Tensor], None]) -> None:
        self._announce = announce

    def start(self, collective: Collective) -> None:
        assert collective.input is not None
        self._announce(collective.input)

    def wait(self, handle: None) -> None:
        pass
