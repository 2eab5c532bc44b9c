"""Rewrites the flex attention nodes of Dynamo's graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx

from ..._torch import attention, core, dynamo
from . import flex, lowering, mods  # noqa: F401  (lowering registers its rules)
from .regions import TracedRegion


def rewrite(module: fx.GraphModule) -> None:
    """Traces the functions of each flex attention node, and makes it a call of the one op."""
    for node in list(module.graph.nodes):
        if node.target is flex.LIFT or node.target is attention.STOCK_FLEX:
            inputs = node.all_input_nodes
            _rewrite_node(node)
            for unread in inputs:
                if not unread.users and unread.op != "placeholder" and not unread.is_impure():
                    module.graph.erase_node(unread)


def _rewrite_node(node: Any) -> None:
    q, k, v, score, blocks, scale, options, of_score, of_mask = node.args
    sources: dict[str, list[Any]] = {"captures": [], "numbers": []}

    def trace(function: fx.Node, scores: bool, captured: Any) -> TracedRegion:
        places = []
        captured = [_as_operand(capture, node) for capture in captured]
        examples = [dynamo.example_of(c) if isinstance(c, fx.Node) else c for c in captured]
        for capture, example in zip(captured, examples):
            if not isinstance(capture, fx.Node):  # It is traced as a constant.
                places.append(("numbers", 0))
                continue
            kind = "captures" if torch.is_tensor(example) else "numbers"
            # The first two numbers are a shard's origin.
            places.append((kind, len(sources[kind]) + 2 * (kind == "numbers")))
            sources[kind].append(capture)
        model = dynamo.example_of(q)
        graph = mods.trace(core.attribute_of(function), scores, examples, model)
        return TracedRegion(graph, places)

    regions = trace(score, True, of_score), trace(blocks[-1], False, of_mask)
    positions = core.attribute_of(blocks[-1]).graph.find_nodes(op="placeholder")
    traced = flex.Mods(*regions, tuple(axis for axis in range(2) if positions[axis].users))
    is_stock = node.target is attention.STOCK_FLEX
    # The stock op gives its statistics in base 2.
    base = math.log2(math.e) if is_stock and options.get("BACKEND") != "FLASH" else 1

    def attend(qkv: Any, captures: Any, numbers: Any, blocks: Any, scale: Any) -> Any:
        if not is_stock:
            return traced(qkv, captures, numbers, blocks[0], blocks[1:3], scale, blocks[3])
        sizes, block_map = blocks[-2:], None
        if sizes[0] != attention.NO_BLOCKS:
            block_map = flex.map_lists(blocks[2:6], qkv[1].shape[2], sizes[1])
        output, lse, row_max = traced(qkv, captures, numbers, block_map, sizes, scale, 0.0)
        return output, lse * base, row_max * base

    node.target = attend
    qkv = q if is_stock else blocks[4], k, v
    node.args = qkv, sources["captures"], sources["numbers"], tuple(blocks[:-1]), scale


def _as_operand(capture: Any, user: fx.Node) -> Any:
    """A Python float that changes between calls becomes a 0-d tensor, so it needs no compile."""
    if not (isinstance(capture, fx.Node) and type(dynamo.example_of(capture)) is torch.SymFloat):
        return capture
    model = dynamo.example_of(user.args[0])  # type: ignore[arg-type]
    options = {"dtype": torch.float32, "device": model.device}
    with user.graph.inserting_before(user):
        # A product is one of the few uses of a float for which PyTorch does not specialise it.
        one = user.graph.call_function(torch.ones, ((),), options)
        operand = user.graph.call_function(torch.mul, (one, capture))
    with attention.fake_mode([model]):
        operand.meta["example_value"] = torch.empty((), **options)
    return operand
