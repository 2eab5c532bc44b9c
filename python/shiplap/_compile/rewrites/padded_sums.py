"""Joins the gradients of slices that together cover a tensor, as `qkv[0]` to `qkv[2]` do.

Autograd pads each with zeros and adds them all. The parts of a concatenation are written in place.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._torch import core

aten = torch.ops.aten


class _Piece(NamedTuple):
    """`padded` holds its second argument from `start` to `end` along `dim`, and zeros elsewhere."""

    start: int
    end: int
    dim: int
    padded: fx.Node


def rewrite(module: fx.GraphModule) -> None:
    order = {node: position for position, node in enumerate(module.graph.nodes)}
    sums: dict[tuple[fx.Node, int], list[_Piece]] = defaultdict(list)
    for node in order:
        if piece := _as_piece(node):
            sums[_whole_sum(node), piece.dim].append(piece)
    for pieces in sums.values():
        pieces.sort(key=lambda piece: piece.start)
        size = core.fake_of(pieces[0].padded).shape[pieces[0].dim]
        covers = [0, *(piece.end for piece in pieces)] == [*(piece.start for piece in pieces), size]
        if covers and len(pieces) > 1:
            _join(pieces, max((piece.padded for piece in pieces), key=order.__getitem__))
    module.graph.eliminate_dead_code()


def _as_piece(node: fx.Node) -> _Piece | None:
    if node.target not in (aten.select_scatter.default, aten.slice_scatter.default) or node.kwargs:
        return None
    base, part, *place = list[Any](node.args)
    dim, *bounds = place or [0]
    whole = core.fake_of(node)
    if base.target is not aten.full.default or base.args[1] != 0:
        return None
    size = whole.shape[dim]
    if not all(isinstance(number, int | None) for number in (size, *bounds)):
        return None
    if node.target is aten.select_scatter.default:
        start, end, step = bounds[0] % size, bounds[0] % size + 1, 1
    else:
        start, end, step = slice(*bounds, *[None] * (3 - len(bounds))).indices(size)
    is_plain = step == 1 and start < end and core.fake_of(part).dtype == whole.dtype
    return _Piece(start, end, dim % whole.dim(), node) if is_plain else None


def _whole_sum(term: fx.Node) -> fx.Node:
    """The last of the additions that `term` goes through before anything else sees it."""
    while len(term.users) == 1:
        (user,) = term.users
        if user.target is not aten.add.Tensor or user.kwargs or len(user.all_input_nodes) != 2:
            break
        if any(_type_of(operand) != _type_of(user) for operand in user.all_input_nodes):
            break
        term = user
    return term


def _type_of(node: fx.Node) -> tuple[str, torch.dtype] | None:
    """Symbolic sizes are compared as text, which adds no guard."""
    fake = core.fake_of(node)
    return (str(fake.shape), fake.dtype) if isinstance(fake, torch.Tensor) else None


def _join(pieces: list[_Piece], last: fx.Node) -> None:
    """`last` becomes the concatenation, and the other pieces leave the sum."""
    graph, dim, total, parts = last.graph, pieces[0].dim, _whole_sum(last), []
    for piece in pieces:
        given: Any = piece.padded.args[1]  # An earlier join may have replaced it.
        part = given
        if piece.padded.target is aten.select_scatter.default:
            with graph.inserting_before(last):
                part = graph.call_function(aten.unsqueeze.default, (part, dim))
            part.meta = {**piece.padded.meta, "val": core.fake_of(given).unsqueeze(dim)}
        parts.append(part)
    last.target, last.args = aten.cat.default, (parts, dim)
    for piece in pieces:
        if piece.padded is not last:
            (addition,) = piece.padded.users
            (rest,) = (node for node in addition.all_input_nodes if node is not piece.padded)
            if addition is total:  # Its users count on its strides.
                total, rest.meta["val"] = rest, addition.meta["val"]
            addition.replace_all_uses_with(rest)
            graph.erase_node(addition)
