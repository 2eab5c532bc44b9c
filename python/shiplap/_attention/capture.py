"""Redirects a model's stock attention calls while it is traced, and rewrites Dynamo's graph."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.nn.attention import flex_attention as stock
from torch.nn.attention import varlen as stock_varlen

from .._torch import attention, core, dynamo
from . import block_masks, flex, lowering, mods, op, sdpa  # noqa: F401  (lowering registers its rules)
from .regions import TracedRegion


class _Thread(threading.local):
    depth = 0  # of the calls that Shiplap is capturing or compiling


_thread = _Thread()


def _traced_sdpa(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    """What no kernel of ours takes, such as float64, is left to PyTorch."""
    is_ours = (
        _thread.depth
        and min(query.dim(), value.dim()) >= 2
        and not query.is_nested
        and not op.limitation(query, value)
    )
    return (sdpa.fused if is_ours else attention.stock_sdpa)(query, key, value, *args, **kwargs)


def _trust_causal_hint(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch's own test reads the mask's elements, which would break the graph. A mask that is not
    known to be causal is applied as it stands, with the same result."""
    return is_causal is True


def _take_any_device(*_: Any) -> None:
    """Where a graph starts at stock `flex_attention` itself, only its refusal of CPUs goes."""


def _has_no_fast_path() -> bool:
    """In evaluation, that of `nn.MultiheadAttention` would hide a whole layer in one op."""
    return False


@functools.cache
def _substitute() -> None:
    from .._lower import loss_head
    from .functions import flex_attention
    from .varlen import varlen_attn

    for function, replacement in (
        (stock.flex_attention, flex_attention),
        (stock.create_block_mask, block_masks.create_block_mask),
        (stock_varlen.varlen_attn, varlen_attn),
        (attention.DEVICE_TEST, _take_any_device),
        (attention.CAUSAL_TEST, _trust_causal_hint),
        (torch.backends.mha.get_fastpath_enabled, _has_no_fast_path),
        (
            getattr(torch.nn.functional, "linear_cross_entropy", None),
            loss_head.linear_cross_entropy,
        ),
    ):
        if function:
            dynamo.substitute(function, replacement, lambda: _thread.depth > 0)


@contextlib.contextmanager
def stock_calls() -> Iterator[None]:
    """Stock attention that this thread traces becomes Shiplap's. Other threads see no change."""
    _substitute()
    attention.route_sdpa(_traced_sdpa)
    _thread.depth += 1
    try:
        yield
    except Exception as error:
        _explain_stock_refusal(error)
        raise
    finally:
        _thread.depth -= 1


def _explain_stock_refusal(error: Exception) -> None:
    """When tracing our function fails, Dynamo calls the stock one, whose error hides the cause."""
    from .functions import flex_attention

    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is stock.flex_attention.__code__:
            names = inspect.signature(stock.flex_attention).parameters
            flex_attention(**{name: frame.f_locals[name] for name in names})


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
