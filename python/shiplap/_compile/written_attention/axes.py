"""Follows the batch, the heads and the two lengths through views.

Each dimension of a tensor is a list of axes, outermost first. A dimension of size 1 has none.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._ir import size_of
from ..._torch import core


class Unfusable(Exception):
    """The message tells the user why."""


@dataclasses.dataclass(eq=False)
class Axis:
    traced_size: Any
    index: int | None = None  # the only position along it that is read
    is_whole: bool = False  # no view may split it
    parts: Sequence[Axis] = ()  # into which some view has split it

    @property
    def size(self) -> Any:
        return settled(self.traced_size)

    def split(self, outer: Any) -> Sequence[Axis]:
        if self.is_whole or self.index is not None:
            raise Unfusable(_MIXED)
        self.parts = Axis(outer), Axis(_quotient(self.size, outer))
        return self.parts


Dims = Sequence[Sequence[Axis]]

_MIXED = "a reshape mixes its batch, heads, queries or keys"
RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
# These give the same elements, in another arrangement or dtype.
REARRANGEMENTS = RESHAPES | {"permute", "transpose", "t", "expand", "clone", "alias", "_to_copy"}


def kind_of(node: Any) -> str:
    return core.op_name(node.target).removeprefix("aten.") if isinstance(node, fx.Node) else ""


def shape_of(node: Any) -> Sequence[Any]:
    return core.fake_of(node).shape


def new(size: Any) -> list[Axis]:
    return [] if size_of(size) == 1 else [Axis(size)]


def is_fixed(axis: Axis) -> bool:
    return isinstance(size_of(axis.size), int)


def leaves(*dims: Sequence[Axis]) -> list[Axis]:
    """The axes that have not been split."""
    axes = (axis for dim in dims for axis in dim)
    return [leaf for axis in axes for leaf in (leaves(axis.parts) if axis.parts else [axis])]


def size(dim: Sequence[Axis]) -> Any:
    return math.prod(axis.size for axis in dim)


def overlap(first: Sequence[Axis], second: Sequence[Axis]) -> bool:
    return not set(leaves(first)).isdisjoint(leaves(second))


def settled(size: Any) -> Any:
    """An int, once guards have fixed it. A later trace cannot follow such a symbol."""
    known = size_of(size)
    return known if isinstance(known, int) else size


def _quotient(whole: Any, part: Any) -> Any:
    return settled(whole // part)


def _always_divides(part: Any, whole: Any) -> bool:
    part, whole = size_of(part), size_of(whole)
    return whole % part == 0 if isinstance(whole + part, int) else bool((whole / part).is_integer)


def regroup(dims: Dims, shape: Sequence[Any]) -> Dims:
    """The same axes in the same order, as dimensions of other sizes."""
    waiting, result = leaves(*dims), list[list[Axis]]()
    for left in shape:
        result.append([])
        while size_of(left) != 1:
            if not waiting:
                raise Unfusable(_MIXED)
            axis = waiting.pop(0)
            # Only where the symbols do not decide is a guard added.
            if not _always_divides(axis.size, left) and (
                _always_divides(left, axis.size) or left % axis.size != 0
            ):
                if axis.size % left != 0:
                    raise Unfusable(_MIXED)
                axis, waiting[:0] = (parts := axis.split(left))[0], parts[1:]
            result[-1].append(axis)
            is_last = core.hint_of(left) == core.hint_of(axis.size)
            is_last &= not _always_divides(axis.size, left) and left == axis.size
            left = 1 if is_last else _quotient(left, axis.size)
    if waiting:
        raise Unfusable(_MIXED)
    return result


def of_operand(operand: Any, dims: Dims) -> Dims:
    """For an operand that is broadcast to `dims`."""
    shape = shape_of(operand)
    pairs = zip(shape, dims[len(dims) - len(shape) :])
    return [[] if core.is_always_one(size) else dim for size, dim in pairs]


def of_source(node: Any, dims: Dims) -> Dims | None:
    """Those of a view's first argument. None if the node is no view."""
    kind, source, rest = kind_of(node), node.args[0] if node.args else None, node.args[1:]
    if kind in RESHAPES:
        return regroup(dims, shape_of(source))
    if kind == "permute":
        order = [dim % len(dims) for dim in rest[0]]
        return [dims[order.index(dim)] for dim in range(len(dims))]
    if kind in ("transpose", "t") and dims:
        swapped, (a, b) = list(dims), rest or (0, -1)
        swapped[a], swapped[b] = dims[b], dims[a]
        return swapped
    if kind in REARRANGEMENTS:
        return of_operand(source, dims)
    if kind not in ("select", "slice"):
        return None
    dim, start = (rest[0], rest[1] or 0) if len(rest) > 1 else (rest[0] if rest else 0, 0)
    whole, dim = shape_of(source)[dim], dim % len(shape_of(source))
    length, inner = (1, []) if kind == "select" else (shape_of(node)[dim], dims[dim])
    if size_of(whole) != size_of(length):
        # One of several equal parts, such as every second head.
        if not all(type(n) is int for n in (whole, length, start)) or tuple(rest[3:]) > (1,):
            return None
        if whole % length or start % length:
            return None
        inner = [Axis(whole // length, start % whole // length), *inner]
    return [*dims[:dim], inner, *dims[dim + (kind == "slice") :]]


def arrange(tensor: Tensor, dims: Dims, wanted: Dims) -> Tensor:
    """The tensor with the wanted dimensions, repeated along any axis that it lacks."""
    present, order = leaves(*dims), leaves(*wanted)
    tensor = tensor.reshape([axis.size for axis in present])
    for dim, axis in reversed(list(enumerate(present))):
        if axis.index is not None:
            tensor = tensor.select(dim, axis.index)
            del present[dim]
    tensor = tensor.permute([present.index(axis) for axis in order if axis in present])
    if len(present) < len(order):
        tensor = tensor[tuple(slice(None) if axis in present else None for axis in order)]
        tensor = tensor.expand([axis.size for axis in order])
    return torch.reshape(tensor, [size(leaves(dim)) for dim in wanted])
