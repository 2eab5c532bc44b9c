"""Gives SDPA grouped keys and values where the model repeats them, as Transformers does.

The copies would be saved for backward, and would travel between the ranks of a context group.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from ..._ir import size_of
from ..._torch import dynamo

_SDPA = torch.nn.functional.scaled_dot_product_attention
_ENABLE_GQA = 7  # its position among SDPA's arguments


def _is_method(node: Any, *names: str) -> bool:
    return isinstance(node, fx.Node) and node.op == "call_method" and node.target in names


def _shape(node: Any) -> list[Any]:
    """Equal expressions are equal for all sizes, so comparing these adds no guard."""
    example = dynamo.example_of(node) if isinstance(node, fx.Node) else None
    is_plain = isinstance(example, torch.Tensor) and not isinstance(example, DTensor)
    return list(map(size_of, example.shape)) if is_plain else []  # type: ignore[union-attr]


def _unrepeated(node: Any) -> fx.Node | None:
    """The [batch, groups, 1, length, width] of which `node` is a copy for each head."""
    if not (_is_method(node, "reshape") and len(node.users) == 1):
        return None
    expanded = node.args[0]
    if not (_is_method(expanded, "expand") and len(sizes := _shape(expanded)) == 5):
        return None
    batch, groups, copies, *rest = sizes
    source = expanded.args[0]
    is_repeat = _shape(source) == [batch, groups, 1, *rest]
    return source if is_repeat and _shape(node) == [batch, groups * copies, *rest] else None


def _replace(repeated: Any, source: Any) -> None:
    graph = repeated.graph
    with graph.inserting_before(repeated):
        view = graph.call_method("squeeze", (source, 2))
        grouped = graph.call_method("clone", (view,))  # The source may be written afterwards.
    for node in (view, grouped):
        node.meta = dict(repeated.meta)
        dynamo.set_example(node, dynamo.example_of(source).squeeze(2))
    repeated.replace_all_uses_with(grouped)


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=_SDPA):
        sources = list(map(_unrepeated, node.args[1:3]))
        if not (3 <= len(node.args) <= _ENABLE_GQA and all(sources)):
            continue
        query, key, value = map(_shape, node.args[:3])
        is_alike = len(query) == 4 and query[1] == key[1] == value[1]
        if is_alike and _shape(sources[0])[1] == _shape(sources[1])[1]:
            for repeated, source in zip(node.args[1:3], sources):
                _replace(repeated, source)
            node.update_kwarg("enable_gqa", True)
