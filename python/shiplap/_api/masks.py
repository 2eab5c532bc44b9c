"""Finds how much of attention the masks of one call skip. The compiler never sees their values."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .. import _runtime
from .._compile.attention import op
from .._compile.attention.lowering import located
from .._compile.graphs import Graph
from .._ir import Location, size_of
from .._programs.program import Program
from .._torch import core, traces

Skipped = dict[tuple[str, str], float]  # a share of the tiles, by source line and module
_BLOCK_MAP, _VARIANT = 5, 7  # among the op's arguments


def skipped_by_masks(module: fx.GraphModule, args: Sequence[Any]) -> Skipped:
    """Computes the graph's block maps, and nothing else. It is empty for fake or meta tensors."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    calls: list[Any] = [
        node
        for node in module.graph.find_nodes(op="call_function", target=op.FORWARD)
        if node.args[_BLOCK_MAP] is not None
    ]
    if not calls or core.fake_mode_of(tensors) or any(tensor.is_meta for tensor in tensors):
        return {}
    if not (maps := _only(module, [call.args[_BLOCK_MAP] for call in calls])):
        return {}
    lowered = Graph(maps, "inference", None).lower_with({})
    evaluate = lowered.symbols.evaluator(lowered.symbols.read(args))
    shares = defaultdict(list)
    for call, blocks in zip(
        calls, Program(lowered, _runtime.target_for(lowered.device)).run([*args])
    ):
        lengths = (evaluate(size_of(core.fake_of(x).shape[2])) for x in call.args[:2])
        variant = op.VARIANTS[call.args[_VARIANT]]
        sides = variant.block_size or ()
        rows, columns = (-(-length // side) for length, side in zip(lengths, sides))
        if (blocks := blocks[..., :rows, :columns].cpu()).numel():
            place = located(variant, Location("", *core.source_line(call), core.module_of(call)))
            shares[str(place), place.module].append((blocks == 0).float().mean().item())
    return {place: statistics.fmean(each) for place, each in shares.items()}


def _only(module: fx.GraphModule, results: list[fx.Node]) -> fx.GraphModule | None:
    """A graph with the same inputs. It is None if it would have to communicate."""
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    if any(core.is_ordered(node.target) for node in needed):
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, results)))
    return traces.module_around(module, graph)
