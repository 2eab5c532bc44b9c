"""Finds the equal layers in Dynamo's graph, and makes each a call of one template."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._torch import core, dynamo, traces
from ..trace_cache import key
from .template import Template

# Below these, a trace of its own costs as much as it saves.
_FEWEST_LAYERS, _FEWEST_NODES = 4, 16
_DEEPEST_LIST = 3


class _Layer:
    """Consecutive nodes of one member of a list of modules."""

    def __init__(self, path: str, nodes: list[fx.Node]) -> None:
        self.path, self.nodes = path, nodes
        self.size = sum(1 + len(_inner_nodes(node)) for node in nodes)
        self.outputs = [node for node in nodes if node.users.keys() - set(nodes)]

    @property
    def inputs(self) -> list[fx.Node]:
        read = dict.fromkeys(source for node in self.nodes for source in node.all_input_nodes)
        return [node for node in read if node not in self.nodes]

    def describe(self) -> str:
        """The same for layers whose traces are the same."""
        outputs = list(map(dynamo.example_of, self.outputs))
        if not outputs or not all(map(torch.is_tensor, outputs)):
            raise key.Unknown
        inputs = [_describe_input(dynamo.example_of(node)) for node in self.inputs]
        nodes = self._describe_nodes(self.nodes, self.inputs)
        return repr((inputs, nodes, [self.nodes.index(node) for node in self.outputs]))

    def _describe_nodes(self, nodes: Sequence[fx.Node], given: Sequence[fx.Node] = ()) -> list[Any]:
        numbers = {node: number for number, node in enumerate((*given, *nodes))}

        def one(node: fx.Node) -> Any:
            description = key.describe_node(node, numbers)
            if node.op == "get_attr":
                return self._describe_nodes(_inner_nodes(node))
            return description, core.source_line(node), core.module_of(node).removeprefix(self.path)

        if any(map(dynamo.sets_grad_mode, nodes)):
            raise key.Unknown
        return list(map(one, nodes))


def _inner_nodes(node: fx.Node) -> list[fx.Node]:
    held = core.attribute_of(node) if node.op == "get_attr" else None
    return list(held.graph.nodes) if isinstance(held, fx.GraphModule) else []


def _describe_input(example: Any) -> str:
    if isinstance(example, torch.SymInt):
        return str(example)
    if not dynamo.is_plain_example(example):
        raise key.Unknown
    return key.describe_layout(example)


def _path_at(node: fx.Node, depth: int) -> str:
    """Of "stages.1.blocks.2.mlp", "stages.1" at depth 0 and "stages.1.blocks.2" at depth 1."""
    words = core.module_of(node).split(".") if node.op not in ("placeholder", "output") else []
    ends = [end for end, word in enumerate(words, 1) if word.isdigit()]
    return ".".join(words[: ends[depth]]) if depth < len(ends) else ""


def _find(graph: fx.GraphModule, depth: int) -> list[list[_Layer]]:
    groups: dict[str, list[_Layer]] = defaultdict(list)
    runs: list[tuple[str, list[fx.Node]]] = []
    everything = list(graph.graph.nodes)  # Its own iterator starts again after the end.
    for path, nodes in itertools.groupby(everything, lambda node: _path_at(node, depth)):
        # In between, the layer has called a module that is known by a name from outside it.
        if path and len(runs) > 1 and (runs[-2][0], runs[-1][0]) == (path, ""):
            between = runs.pop()[1]
            runs[-1][1].extend((*between, *nodes))
        else:
            runs.append((path, list(nodes)))
    for layer in (_Layer(*run) for run in runs if run[0]):
        if layer.size >= _FEWEST_NODES:
            with contextlib.suppress(key.Unknown):
                groups[layer.describe()].append(layer)
    return [group for group in groups.values() if len(group) >= _FEWEST_LAYERS]


def outline(graph: fx.GraphModule) -> list[Template]:
    """The templates become submodules of `graph`, so that passes over it reach them."""
    if not traces.IS_SUPPORTED or traces.global_state() is None:
        return []
    saved = lambda groups: sum(layer.size for group in groups for layer in group[1:])
    templates: list[Template] = []
    for group in max((_find(graph, depth) for depth in range(_DEEPEST_LIST)), key=saved):
        first = group[0]
        template = Template(_extract(graph, first), first.path, dynamo.autocasts_at(first.nodes[0]))
        graph.add_submodule(f"layer_{len(templates)}", template.module)
        templates.append(template)
        for layer in group:
            _replace(graph.graph, layer, template)
    return templates


def _extract(root: fx.GraphModule, layer: _Layer) -> fx.GraphModule:
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in layer.inputs:
        copies[node] = graph.placeholder(node.name)
        dynamo.set_example(copies[node], dynamo.example_of(node))
    for node in layer.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in layer.outputs))
    return fx.GraphModule(root, graph)


def _replace(graph: fx.Graph, layer: _Layer, template: Template) -> None:
    with graph.inserting_before(layer.nodes[0]):
        call = graph.call_function(template.caller(layer.path), tuple(layer.inputs))
        core.set_origin(call, core.source_line(layer.nodes[0]), layer.path)
        for position, node in enumerate(layer.outputs):
            result = graph.call_function(operator.getitem, (call, position))
            dynamo.set_example(result, dynamo.example_of(node))
            node.replace_all_uses_with(result, lambda user: user not in layer.nodes)
    for node in reversed(layer.nodes):
        graph.erase_node(node)
