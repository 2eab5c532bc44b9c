"""Functional collectives, which is what DTensor's redistributions become in an ATen graph.

Each is waited for at once. The overlap pass then moves every wait down to its first reader.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._ir import Function, FutureType, Raw, Size, Sizes, TensorType, Value, i32, quote, size_of
from .._support.errors import Unsupported
from .context import Context
from .registry import Rule, lowers

_REDUCTIONS = {"sum": "sum", "avg": "mean", "min": "min", "max": "max", "product": "product"}


def _lowers(*names: str) -> Callable[[Rule], Rule]:
    """Leaves out the ops that this version of PyTorch lacks."""
    spaces = (torch.ops._c10d_functional, torch.ops._c10d_functional_autograd, torch.ops._dtensor)
    return lowers(*(getattr(space, n) for space in spaces for n in names if hasattr(space, n)))


def communicate(
    ctx: Context,
    kind: str,
    inputs: Sequence[Value],
    results: Sequence[TensorType],
    group: Any,
    attributes: Mapping[str, Any] | None = None,
) -> list[Value]:
    """Emits `lap.<kind>_start` and its wait."""
    if not isinstance(group, str):
        raise Unsupported("its process group is not known by name")
    attributes = {"group": group, **(attributes or {})}
    future = ctx.builder.op1(f"lap.{kind}_start", inputs, FutureType(tuple(results)), attributes)
    return ctx.builder.op("lap.wait", [future], results)


def declare_group(function: Function, name: str, size: Any, rank: Any) -> None:
    """Lists a group in `lap.groups`, once."""
    text = function.builder.symbols.text
    group = Raw(f"#lap.group<{quote(name)}, size = <{text(size)}>, rank = <{text(rank)}>>")
    listed: Any = function.attributes.get("lap.groups") or []
    function.attributes["lap.groups"] = listed if group in listed else [*listed, group]


def _reduction(name: Any) -> dict[str, Raw]:
    if not isinstance(name, str) or name not in _REDUCTIONS:
        raise Unsupported(f"Shiplap has no collective that reduces by {name}")
    return {"reduction": Raw(f"#lap<reduction {_REDUCTIONS[name]}>")}


def _with_rows(source: Value, rows: Size) -> TensorType:
    return TensorType([rows, *source.shape[1:]], source.dtype)


@_lowers("wait_tensor", "wait_tensors", "_wrap_tensor_autograd")
def _wait(ctx: Context, waited: Any) -> Any:
    return waited


@_lowers("all_reduce")
def _all_reduce(ctx: Context, source: Value, op: Any, group: Any, config: Any = None) -> Value:
    return communicate(ctx, "all_reduce", [source], [source.tensor_type], group, _reduction(op))[0]


@_lowers("all_reduce_coalesced")
def _all_reduce_each(
    ctx: Context, sources: list[Value], op: Any, group: Any, config: Any = None
) -> list[Value]:
    if len({source.dtype for source in sources}) > 1:
        return [_all_reduce(ctx, source, op, group) for source in sources]
    types = [source.tensor_type for source in sources]
    return communicate(ctx, "all_reduce", sources, types, group, _reduction(op))


@_lowers("all_gather_into_tensor")
def _all_gather(ctx: Context, source: Value, ranks: int, group: Any, config: Any = None) -> Value:
    source = ctx.reshape(source, source.shape or [1])
    result = _with_rows(source, source.shape[0] * ranks)
    return communicate(ctx, "all_gather", [source], [result], group)[0]


@_lowers("all_gather_into_tensor_coalesced")
def _all_gather_each(
    ctx: Context, sources: list[Value], ranks: int, group: Any, config: Any = None
) -> list[Value]:
    return [_all_gather(ctx, source, ranks, group) for source in sources]


def _scatter(ctx: Context, source: Value, op: Any, ranks: int, group: Any, rows: Size) -> Value:
    source = ctx.slice(source, 0, 0, rows * ranks)
    result = _with_rows(source, rows)
    return communicate(ctx, "reduce_scatter", [source], [result], group, _reduction(op))[0]


@_lowers("reduce_scatter_tensor")
def _reduce_scatter(
    ctx: Context, source: Value, op: Any, ranks: int, group: Any, config: Any = None
) -> Value:
    return _scatter(ctx, source, op, ranks, group, ctx.result.shape[0])


@_lowers("reduce_scatter_tensor_coalesced")
def _reduce_scatter_each(
    ctx: Context, sources: list[Value], op: Any, ranks: int, group: Any, config: Any = None
) -> list[Value]:
    rows = [result.shape[0] for result in ctx.results if result]
    return [_scatter(ctx, source, op, ranks, group, n) for source, n in zip(sources, rows)]


@_lowers("all_to_all_single")
def _all_to_all(
    ctx: Context,
    source: Value,
    received: Sequence[Size] | None,
    sent: Sequence[Size] | None,
    group: Any,
    config: Any = None,
) -> Value:
    if not received or not sent:
        return communicate(ctx, "all_to_all", [source], [source.tensor_type], group)[0]
    received, sent = tuple(map(size_of, received)), tuple(map(size_of, sent))
    splits = {"input_splits": Sizes(sent), "output_splits": Sizes(received)}
    source, result = ctx.slice(source, 0, 0, sum(sent)), _with_rows(source, sum(received))
    return communicate(ctx, "all_to_all", [source], [result], group, splits)[0]


@_lowers("shard_dim_alltoall")
def _reshard(ctx: Context, source: Value, gathered: int, sharded: int, group: Any) -> Value:
    """Cuts `sharded` into a piece for each rank, and joins what arrives along `gathered`."""
    result = ctx.result.shape
    gathered, sharded = gathered % source.rank, sharded % source.rank
    ranks = result[gathered] // source.shape[gathered] if source.shape[gathered] != 0 else 1
    if gathered == sharded:
        raise Unsupported("it gathers the dimension that it shards")
    piece = [result[dim] if dim == sharded else size for dim, size in enumerate(source.shape)]
    source = ctx.slice(source, sharded, 0, ranks * piece[sharded])
    pieces = ctx.reshape(source, [*piece[:sharded], ranks, *piece[sharded:]])
    pieces = ctx.permute(pieces, [sharded, *(d for d in range(pieces.rank) if d != sharded)])
    (pieces,) = communicate(ctx, "all_to_all", [pieces], [pieces.tensor_type], group)
    order = list(range(1, pieces.rank))
    order.insert(gathered, 0)
    return ctx.reshape(ctx.permute(pieces, order), result)


@_lowers("broadcast")
def _broadcast(ctx: Context, source: Value, root: int, group: Any) -> Value:
    peer = {"peer": i32(root)}
    return communicate(ctx, "broadcast", [source], [source.tensor_type], group, peer)[0]
