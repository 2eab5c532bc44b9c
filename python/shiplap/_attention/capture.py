"""Redirects a model's stock attention calls while it is traced, and rewrites Dynamo's graph."""

from __future__ import annotations

import math
import threading
from typing import Any

import torch
from torch import fx
from torch.nn.attention import flex_attention as stock

from .._torch import attention, core, dynamo
from . import flex, lowering, mods, op, sdpa  # noqa: F401  (lowering registers its rules)
from .regions import TracedRegion


def _traced_sdpa(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """What no kernel of ours takes, such as float64, is left to PyTorch."""
    ours = query.dim() >= 2 and value.dim() >= 2 and not query.is_nested
    function = sdpa.fused if ours and not op.limitation(query, value) else attention.stock_sdpa
    return function(query, key, value, *args, **kwargs)


def _stand_in(
    query: Any,
    key: Any,
    value: Any,
    score_mod: Any,
    block_mask: Any,
    scale: Any,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: Any,
    *,
    return_aux: Any,
) -> Any:
    """This code runs with the globals and the defaults of the stock function."""
    import shiplap

    return shiplap.flex_attention(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options,
        return_aux=return_aux,
    )  # fmt: skip


def _trust_causal_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch's own test reads the mask's elements, which would break the graph. A mask that is not
    known to be causal is applied as it stands, with the same result."""
    return is_causal is True


def _exchange(flex_code: Any, sdpa_rule: Any, causal_test: Any, has_fast_path: bool) -> Any:
    code, had_fast_path = stock.flex_attention.__code__, torch.backends.mha.get_fastpath_enabled()
    stock.flex_attention.__code__ = flex_code
    torch.backends.mha.set_fastpath_enabled(has_fast_path)
    rule, test = attention.replace_sdpa(sdpa_rule), attention.replace_causal_test(causal_test)
    return code, rule, test, had_fast_path


class _StockCalls:
    """While any thread is inside it, stock attention that is traced becomes Shiplap's.

    Models import `flex_attention` by name, so it is the function's code that is exchanged. In
    evaluation, the fast path of `nn.MultiheadAttention` would hide a whole layer in one op.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._stock: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._depth += 1
            if self._depth == 1:
                self._stock = _exchange(_stand_in.__code__, _traced_sdpa, _trust_causal_hint, False)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                _exchange(*self._stock)


stock_calls = _StockCalls()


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

    traced = flex.Mods(trace(score, True, of_score), trace(blocks[-1], False, of_mask))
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
