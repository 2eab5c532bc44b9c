"""Reads from the autograd graph which gradients a backward pass will give, and from where."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import torch

from .._compile.backend import GRAPH_LABEL
from .._compile.graphs import BackwardGraph
from .._distributed.plan import Finishing
from .._torch import autograd, core
from .bucket_memory import gradient_dtype, is_plain

HAS_A_HOOK = "it has a hook, which must see the whole local gradient first"


class GradientSources:
    """
    terms: for each parameter, how many contributions its gradient will get.
    doubt: why the autograd graph may be wrong about that, or "". No gradient is then known to be
        final before the pass ends.
    last_opaque: the last node to run, of those that may communicate or start a backward pass of
        their own without Shiplap seeing it. It counts as a collective.
    """

    def __init__(
        self,
        task: autograd.Task | None,
        names: Mapping[int, str],
        hooked: Callable[[str], bool],
        finds_opaque: bool = False,
    ) -> None:
        """`names` is keyed by the id of each trainable parameter."""
        nodes = task.nodes if task else []
        self._hooked = hooked
        self._names = {
            node: names[id(node.variable)]
            for node in nodes
            if id(getattr(node, "variable", None)) in names
        }
        self.accumulators = {name: node for node, name in self._names.items()}
        self.inner = [node for node in nodes if not hasattr(node, "variable")]
        self.terms = Counter(name for node in self.inner for name in self._children(node) if name)
        unlabelled = (node for node in self.inner if GRAPH_LABEL not in node.metadata)
        opaque = filter(autograd.is_custom, unlabelled) if finds_opaque else ()
        self.last_opaque: autograd.Node = min(opaque, key=autograd.position_of, default=None)
        self.doubt = ""
        if task is None:
            self.doubt = "several threads are running this backward pass"
        elif task.inputs:
            self.doubt = "backward() was given inputs"
        elif any(node.name() == "CheckpointFunctionBackward" for node in self.inner):
            self.doubt = "a checkpoint has use_reentrant=True"

    def _children(self, node: autograd.Node) -> list[str | None]:
        return [self._names.get(child) for child, _ in node.next_functions]

    def outputs(self, node: autograd.Node, graph: BackwardGraph) -> Iterator[tuple[int, str, str]]:
        """The position, the parameter and the `obstacle` of each term that a graph gives."""
        if self.doubt or len(node.next_functions) != len(graph.traced.edges):
            return
        children = self._children(node)
        for position, index in graph.inputs.items():
            if name := children[graph.traced.edges[index]]:
                parameter, fake = self.accumulators[name].variable, graph.outputs[position]
                if core.local_of(parameter).numel():
                    hooked, terms = self._hooked(name), self.terms[name]
                    yield position, name, obstacle(parameter, fake, hooked, terms)

    def collectives_around(self, node: autograd.Node | None) -> tuple[int, int]:
        """How many collectives the node's graph has, and how many the graphs after it have."""
        position = autograd.position_of(node) if node else math.inf
        here = sum(count for at, count in self._collectives if at == position)
        return here, sum(count for at, count in self._collectives if at < position)

    @functools.cached_property
    def _collectives(self) -> list[tuple[int, int]]:
        graphs = ((node, node.metadata.get(GRAPH_LABEL)) for node in self.inner)
        counts = [(node, graph.collectives) for node, graph in graphs if graph]
        counts += [(self.last_opaque, 1)] if self.last_opaque else []
        return [(autograd.position_of(node), count) for node, count in counts]

    def events(self) -> list[Finishing | str]:
        """What `plan.BackwardGraphs` takes."""
        steps = []
        finishers: dict[str, autograd.Node] = {}
        put_off: set[str] = set()
        for node in sorted(self.inner, key=autograd.position_of, reverse=True):
            graph = node.metadata.get(GRAPH_LABEL)
            terms = self.outputs(node, graph) if graph else ()
            direct = {position: name for position, name, cause in terms if not cause}
            waits = graph and can_put_off(graph, direct)
            names = [name for name in self._children(node) if name]
            finishers.update({name: node for name in names if waits or name not in put_off})
            put_off.update(names if waits else ())
            steps.append((node, graph, direct, names))
        events: list[Finishing | str] = []
        for node, graph, direct, names in steps:
            outputs = {at: name for at, name in direct.items() if finishers[name] is node}
            if outputs or (graph and graph.collectives):
                events.append(graph.summing(outputs))
            events += [name for name in names if finishers[name] is node]
        return events


def obstacle(parameter: torch.Tensor, fake: torch.Tensor | None, hooked: bool, terms: int) -> str:
    """Why a graph cannot write this term where the gradient belongs. Empty if it can."""
    local = core.local_of(parameter)
    if hooked:
        return HAS_A_HOOK
    if not local.is_contiguous():
        return "the parameter is not contiguous"
    if terms > 1 and not is_plain(parameter):
        return "it is a DTensor that is used in several places"
    if (
        fake is None
        or not all(isinstance(size, int) for size in fake.shape)
        or (fake.shape, fake.device) != (local.shape, local.device)
        or fake.dtype not in (local.dtype, gradient_dtype(parameter))
        or (fake.dtype != gradient_dtype(parameter) and not is_plain(parameter))
    ):
        return "the graph gives it with a symbolic shape, or with another shape or dtype"
    return ""


def can_put_off(graph: BackwardGraph, direct: Mapping[int, str]) -> bool:
    """Whether nothing else in the pass needs the graph to have run."""
    return not graph.has_effects and len(direct) == sum(fake is not None for fake in graph.outputs)
