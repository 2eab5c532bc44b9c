"""Reads from the autograd graph which gradients a backward pass will give, and from where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from .._backend import GRAPH_LABEL
from .._graphs import BackwardGraph
from .._torch import autograd, core
from .plan import Direct


class Survey:
    """`is_exact` is False if gradients may come that the graph does not show, or that it shows
    may not. Then nothing is known to be final before the pass ends."""

    def __init__(
        self, task: autograd.Task | None, names: Mapping[int, str], hooked: Callable[[str], bool]
    ) -> None:
        """`names` is keyed by the id of each trainable parameter."""
        self.nodes = task.nodes if task else []
        self.is_exact = task is not None and not task.inputs
        self._hooked = hooked
        self._names = {
            node: names[id(node.variable)]
            for node in self.nodes
            if id(getattr(node, "variable", None)) in names
        }
        self.inner = [node for node in self.nodes if not hasattr(node, "variable")]
        # Reentrant checkpointing runs backward passes of its own.
        self.is_exact &= not any(node.name() == "CheckpointFunctionBackward" for node in self.inner)
        self.terms = Counter(name for node in self.inner for name in self._children(node) if name)

    def _children(self, node: autograd.Node) -> list[str | None]:
        return [self._names.get(child) for child, _ in node.next_functions]

    def direct(self, node: autograd.Node, graph: BackwardGraph) -> dict[int, str]:
        """The outputs that are a parameter's only term, and that nothing has to see first."""
        if not self.is_exact or len(node.next_functions) != len(graph.traced.edges):
            return {}
        children, edges, found = self._children(node), node.next_functions, {}
        for position, index in graph.inputs.items():
            edge = graph.traced.edges[index]
            name = children[edge]
            is_whole = name and self.terms[name] == 1 and not self._hooked(name)
            if name and is_whole and fits(graph.outputs[position], edges[edge][0].variable):
                found[position] = name
        return found

    def events(self) -> list[Direct | str]:
        """What `plan.lay_out` takes."""
        events: list[Direct | str] = []
        left = self.terms.copy()
        for node in sorted(self.inner, key=autograd.position_of, reverse=True):
            if graph := node.metadata.get(GRAPH_LABEL):
                events.append((graph, self.direct(node, graph)))
            for name in filter(None, self._children(node)):
                left[name] -= 1
                if not left[name]:
                    events.append(name)
        return events


def fits(fake: torch.Tensor | None, parameter: torch.Tensor) -> bool:
    """Whether a graph's output can be written where the parameter's gradient belongs."""
    local = core.local_of(parameter)
    return (
        fake is not None
        and all(isinstance(size, int) for size in fake.shape)
        and (fake.shape, fake.dtype, fake.device) == (local.shape, local.dtype, local.device)
        and local.is_contiguous()
        and local.numel() > 0
    )
