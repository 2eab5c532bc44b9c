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
from .._ir import Location, Value, size_of
from .._lower import Context, Scalar
from .._lower.registry import LOWERINGS
from .._programs.program import Program
from .._torch import core, traces

Skipped = dict[tuple[str, str], float]  # a share of the tiles, by source line and module
_CAPTURES, _BLOCK_MAP, _VARIANT = 3, 5, 7  # among the op's arguments
_SAMPLES, _SIDE = 64, 64


def skipped_by_masks(module: fx.GraphModule, args: Sequence[Any]) -> Skipped:
    """Computes the graph's block maps, and nothing else. It is empty for fake or meta tensors."""
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    calls: list[Any] = [
        node
        for node in module.graph.find_nodes(op="call_function", target=op.FORWARD)
        if node.args[_BLOCK_MAP] is not None or _finds_own_blocks(node)
    ]
    if not calls or core.fake_mode_of(tensors) or any(tensor.is_meta for tensor in tensors):
        return {}
    if not (maps := _maps_of(module, calls)):
        return {}
    lowered = Graph(maps, "inference", None).lower_with({})
    evaluate = lowered.symbols.evaluator(lowered.symbols.read(args))
    shares = defaultdict(list)
    for call, blocks in zip(
        calls, Program(lowered, _runtime.target_for(lowered.device)).run([*args])
    ):
        lengths = (evaluate(size_of(core.fake_of(x).shape[2])) for x in call.args[:2])
        variant = op.VARIANTS[call.args[_VARIANT]]
        if call.args[_BLOCK_MAP] is not None:
            sides = variant.block_size or ()
            rows, columns = (-(-length // side) for length, side in zip(lengths, sides))
            blocks = blocks[..., :rows, :columns]
        if (blocks := blocks.cpu()).numel():
            place = located(variant, Location("", *core.source_line(call), core.module_of(call)))
            shares[str(place), place.module].append((blocks == 0).float().mean().item())
    return {place: statistics.fmean(each) for place, each in shares.items()}


def _finds_own_blocks(call: Any) -> bool:
    """Whether the compiler makes the map of a mask that reads tensors."""
    variant = op.VARIANTS[call.args[_VARIANT]]
    return variant.masks is not None and variant.mask is not None and bool(call.args[_CAPTURES])


def _sample_blocks(*_: Any) -> Any:
    """Stands in a graph for some rows of such a map."""


def _lower_samples(ctx: Context, shape: Any, captures: Any, numbers: Any, variant: int) -> Value:
    """The rows are spread over the queries, and take the batches and the heads in turn."""
    batch, heads, queries, keys = shape

    def is_kept() -> Scalar:
        sample, column, row_offset, column_offset = map(ctx.position, range(4))
        row = sample * ctx.ceil_div(queries, _SIDE) // _SAMPLES
        query = (row * _SIDE + row_offset).minimum(size_of(queries - 1))
        key = (column * _SIDE + column_offset).minimum(size_of(keys - 1))
        pair = [index.as_index() for index in (sample % batch, sample % heads, query, key)]
        mask: Any = op.VARIANTS[variant].mask
        return ctx.scalar(mask(op.Scope(ctx.builder, None, pair, captures, numbers)), torch.bool)

    if 0 in map(ctx.hint, shape):
        return ctx.full(ctx.result.shape, 1, torch.int32)
    pairs = ctx.map(is_kept, dtype=torch.int32, shape=[*ctx.result.shape, _SIDE, _SIDE])
    return ctx.reduce("max", pairs, [2, 3], keep=False)


LOWERINGS[_sample_blocks] = _lower_samples


def _maps_of(module: fx.GraphModule, calls: list[Any]) -> fx.GraphModule | None:
    """A graph with the same inputs. It is None if it would have to communicate."""
    needed: set[fx.Node] = set()
    for call in calls:
        fx.node.map_arg(call.args[_BLOCK_MAP] or call.args[_CAPTURES:_BLOCK_MAP], needed.add)
    for node in reversed(module.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    if any(core.is_ordered(node.target) for node in needed):
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node in needed or node.op == "placeholder":
            copies[node] = graph.node_copy(node, copies.__getitem__)

    def map_of(call: Any) -> fx.Node:
        if call.args[_BLOCK_MAP] is not None:
            return copies[call.args[_BLOCK_MAP]]
        q, k = map(core.fake_of, call.args[:2])
        shape = [size_of(size) for size in (*q.shape[:3], k.shape[2])]
        given: Any = fx.node.map_arg(call.args[_CAPTURES:_BLOCK_MAP], copies.__getitem__)
        node = graph.call_function(_sample_blocks, (shape, *given, call.args[_VARIANT]))
        with q.fake_mode:
            columns = (k.shape[2] + _SIDE - 1) // _SIDE
            node.meta["val"] = q.new_empty((_SAMPLES, columns), dtype=torch.int32)
        return node

    graph.output(tuple(map(map_of, calls)))
    return traces.module_around(module, graph)
