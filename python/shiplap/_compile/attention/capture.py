"""Rewrites the flex attention nodes of Dynamo's graph."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import fx

from ..._ir import ELEMENTS
from ..._torch import attention, core, dynamo
from . import errors, flex, lowering, mods, plain, sdpa  # noqa: F401  (lowering registers its rules)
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
    functions = core.attribute_of(score), core.attribute_of(blocks[-1])
    for function in functions:
        for inner in function.graph.nodes:
            inner.target = operator.getitem if inner.target in attention.INDEXERS else inner.target
        function.recompile()
        result = fx.node.map_arg(function.graph.output_node().args[0], dynamo.example_of)
        errors.check_result(core.source_line(node), result)

    def trace(function: fx.GraphModule, scores: bool, captured: Any) -> TracedRegion:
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
        graph = mods.trace(function, scores, examples, model)
        for step in graph.nodes:
            if torch.is_tensor(fake := core.fake_of(step)) and fake.dtype not in ELEMENTS:
                line = core.source_line(next(iter(step.users), step))
                raise errors.at(line, f"no kernel takes {fake.dtype}")
        return TracedRegion(graph, places)

    regions = trace(functions[0], True, of_score), trace(functions[1], False, of_mask)
    positions = functions[1].graph.find_nodes(op="placeholder")
    traced = flex.Mods(*regions, tuple(axis for axis in range(2) if positions[axis].users))
    is_stock = node.target is attention.STOCK_FLEX
    # The stock op gives its statistics in base 2.
    base = math.log2(math.e) if is_stock and options.get("BACKEND") != "FLASH" else 1

    def attend(qkv: Any, captures: Any, numbers: Any, blocks: Any, scale: Any, closed: Any) -> Any:
        block_map, sizes, dropout = blocks[0], blocks[1:3], blocks[3]
        if is_stock:
            block_map, sizes, dropout = None, blocks[-2:], 0.0
            if sizes[0] != attention.NO_BLOCKS:
                block_map = flex.map_lists(blocks[2:6], qkv[1].shape[2], sizes[1])
        if core.is_fake(qkv[0]):
            results = traced(qkv, captures, numbers, block_map, sizes, scale, dropout)
        else:  # The graph runs in PyTorch.
            score_mod, mask_mod = map(_closed_over, functions, closed)
            qkv = sdpa.autocast(*qkv)
            results = plain.flex(qkv, score_mod, mask_mod, block_map, sizes, scale, dropout)
        return results if base == 1 else (results[0], results[1] * base, results[2] * base)

    node.target = attend
    qkv = q if is_stock else blocks[4], k, v
    node.args = qkv, *sources.values(), tuple(blocks[:-1]), scale, (of_score, of_mask)


def _closed_over(function: fx.GraphModule, captures: Any) -> Any:
    def call(*args: Any) -> Any:
        (result,) = core.leaves(function(*args, *captures))
        return result

    return call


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
