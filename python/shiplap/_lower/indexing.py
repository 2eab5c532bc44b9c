"""Ops that read or write at positions which tensors give. One out of range is an error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from .._ir import Size, Value
from .._support.errors import Unsupported
from .context import Context, axis, broadcast_shape
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten


def _at_least_1d(ctx: Context, value: Value) -> Value:
    return value if value.rank else ctx.reshape(value, [1])


def _placed(ctx: Context, index: Value, before: int, after: int) -> Value:
    return ctx.reshape(index, [*[1] * before, *index.shape, *[1] * after])


@lowers(aten.embedding)
def _embedding(ctx: Context, table: Value, ids: Value, *_: Any) -> Value:
    row = lambda id: ctx.load(table, [id, ctx.builder.index(ids.rank)])
    return ctx.map(row, _placed(ctx, ids, 0, 1), dtype=table.dtype, shape=ctx.result.shape)


@lowers(aten.embedding_dense_backward)
def _embedding_backward(
    ctx: Context, grad: Value, ids: Value, rows: Size, padding: Size, by_frequency: bool
) -> Value:
    ids, grad = _placed(ctx, ids, 0, 1), ctx.cast(grad, compute_dtype(grad.dtype))
    if by_frequency:
        ones = ctx.full(ids.shape, 1, grad.dtype)
        counts = ctx.scatter(ctx.full([rows], 0, grad.dtype), ones, [ids], accumulate=True)
        grad = ctx.map(lambda g, id: g / ctx.load(counts, [id]), grad, ids)
    if padding != -1:
        grad = ctx.map(lambda g, id: id.eq(padding).select(0, g), grad, ids)
    zeros = ctx.full([rows, grad.shape[-1]], 0, grad.dtype)
    return ctx.scatter(zeros, grad, [ids, grad.rank - 1], accumulate=True)


def _spelled_like(ctx: Context, index: Value, table: Value, dim: int) -> Value:
    """Passes can follow a dimension from one to the other only if its sizes are spelled alike."""
    is_same = lambda d: d != dim and ctx.knows(sympy.Eq(index.shape[d], table.shape[d]))
    return ctx.conform(
        index, [(table if is_same(d) else index).shape[d] for d in range(index.rank)]
    )


@lowers(aten.gather.default)
def _gather(ctx: Context, source: Value, dim: int, index: Value, **_: Any) -> Value:
    if 0 in index.shape:
        return ctx.full(ctx.result.shape, 0, source.dtype)
    source, index = _at_least_1d(ctx, source), _at_least_1d(ctx, index)
    dim = axis(source, dim)

    def body(i: Scalar) -> Scalar:
        return ctx.load(
            source, [i if d == dim else ctx.builder.index(d) for d in range(index.rank)]
        )

    gathered = ctx.map(body, _spelled_like(ctx, index, source, dim), dtype=source.dtype)
    return ctx.reshape(ctx.conform(gathered, index.shape), ctx.result.shape)


@lowers(aten.index_select.default)
def _index_select(ctx: Context, source: Value, dim: int, index: Value) -> Value:
    source, index = _at_least_1d(ctx, source), _at_least_1d(ctx, index)
    dim = axis(source, dim)
    shape = [*source.shape[:dim], *index.shape, *source.shape[dim + 1 :]]
    index = ctx.broadcast(_placed(ctx, index, dim, source.rank - dim - 1), shape)
    return _gather(ctx, source, dim, index)


@dataclass
class _Selection:
    """What `tensor[indices]` selects. Each dimension's place is an index tensor or a loop."""

    shape: list[Size]
    places: list[Value | int]


def _select(ctx: Context, source: Value, indices: Sequence[Value | None]) -> _Selection:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("the number of elements that a mask selects depends on data")
    block = broadcast_shape(index.shape for index in given.values())
    others = [dim for dim in range(source.rank) if dim not in given]
    # As in NumPy, the indices' dimensions go first unless the indexed ones are adjacent.
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    shape = [source.shape[dim] for dim in others]
    shape[first:first] = block
    places: dict[int, Value | int] = {
        dim: loop if loop < first else loop + len(block) for loop, dim in enumerate(others)
    }
    for dim, index in given.items():
        wrap = lambda i, dim=dim: (i < 0).select(i + source.shape[dim], i)
        wrapped = ctx.map(wrap, ctx.cast(index, torch.int64))
        places[dim] = _placed(ctx, wrapped, first + len(block) - index.rank, len(others) - first)
    return _Selection(shape, [places[dim] for dim in range(source.rank)])


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(ctx: Context, source: Value, indices: Sequence[Value | None]) -> Value:
    selection = _select(ctx, source, indices)

    def body(*elements: Scalar) -> Scalar:
        read = iter(elements)
        position = lambda place: ctx.builder.index(place) if isinstance(place, int) else next(read)
        return ctx.load(source, [position(place) for place in selection.places])

    tensors = [place for place in selection.places if isinstance(place, Value)]
    return ctx.map(body, *tensors, dtype=source.dtype, shape=selection.shape)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def _index_put(
    ctx: Context,
    base: Value,
    indices: Sequence[Value | None],
    values: Value,
    accumulate: bool = False,
) -> Value:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    dim, mask = given[0]
    if len(given) == 1 and mask.dtype == torch.bool:
        after = base.rank - dim - mask.rank
        split = max(0, values.rank - after)
        if all(size == 1 for size in values.shape[:split]):
            return ctx.map(
                lambda old, chosen, new: chosen.select(old + new if accumulate else new, old),
                base,
                _placed(ctx, mask, dim, after),
                ctx.cast(ctx.reshape(values, values.shape[split:]), base.dtype),
            )
    selection = _select(ctx, base, indices)
    values = ctx.reshape(values, values.shape[max(0, values.rank - len(selection.shape)) :])
    return ctx.scatter(base, ctx.broadcast(values, selection.shape), selection.places, accumulate)


def _scatter_along(
    ctx: Context, base: Value, dim: int, index: Value, source: Any, accumulate: bool
) -> Value:
    if 0 in index.shape:
        return base
    table, index = _at_least_1d(ctx, base), _at_least_1d(ctx, index)
    index = _spelled_like(ctx, index, table, axis(table, dim))
    if isinstance(source, Value):
        updates = ctx.conform(_at_least_1d(ctx, source), index.shape)
    else:
        updates = ctx.full(index.shape, source, base.dtype)
    places = [index if d == axis(table, dim) else d for d in range(table.rank)]
    return ctx.reshape(ctx.scatter(table, updates, places, accumulate), base.shape)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    ctx: Context, base: Value, dim: int, index: Value, source: Any, reduce: str | None = None
) -> Value:
    if reduce not in (None, "add"):
        raise Unsupported(f"it combines by {reduce!r}, and Shiplap's scatter can only add")
    return _scatter_along(ctx, base, dim, index, source, reduce == "add")


@lowers(aten.scatter_add.default)
def _scatter_add(ctx: Context, base: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_along(ctx, base, dim, index, source, True)


@lowers(aten.scatter_reduce.two)
def _scatter_reduce(
    ctx: Context,
    base: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str,
    include_self: bool = True,
) -> Value:
    if reduce != "sum":
        raise Unsupported(f"it combines by {reduce!r}, and Shiplap's scatter can only add")
    if not include_self:
        base = _scatter_along(ctx, base, dim, index, 0, False)
    return _scatter_along(ctx, base, dim, index, source, True)


def _scatter_slices(
    ctx: Context, base: Value, dim: int, index: Value, source: Value, accumulate: bool
) -> Value:
    source = _at_least_1d(ctx, source)
    dim = axis(source, dim)
    index = _placed(ctx, _at_least_1d(ctx, index), dim, source.rank - dim - 1)
    return _scatter_along(ctx, base, dim, ctx.broadcast(index, source.shape), source, accumulate)


@lowers(aten.index_add.default)
def _index_add(
    ctx: Context, base: Value, dim: int, index: Value, source: Value, alpha: Any = 1
) -> Value:
    if alpha != 1:
        source = ctx.map(lambda x: x.to(compute_dtype(x.dtype)) * alpha, source)
    return _scatter_slices(ctx, base, dim, index, source, True)


@lowers(aten.index_copy.default)
def _index_copy(ctx: Context, base: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_slices(ctx, base, dim, index, source, False)
