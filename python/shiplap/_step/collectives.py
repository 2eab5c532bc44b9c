"""A sharded bucket's collectives, as IR.

A bucket of cut parameters is a matrix with a row for each rank, and columns for each parameter.
One of owned parameters goes to its owners in an all-to-all, and each comes back as a broadcast.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from .._distributed.plan import GROUP
from .._ir import Raw, Sizes, TensorType, Value, i32
from .._lower.collectives import communicate
from .._lower.context import Context
from .._lower.scalar import compute_dtype
from .exchange import Exchange, Transfer
from .shares import Share

Values = Mapping[int, Value]


def members_of(exchange: Exchange, transfer: Transfer) -> list[tuple[int, Share, int]]:
    """Each parameter's number, share and first column."""
    assert exchange.shares is not None
    shares = [exchange.shares[exchange.names[i]] for i in transfer.members]
    starts = itertools.accumulate((share.width for share in shares), initial=0)
    return list(zip(transfer.members, shares, starts))


def gather_label(exchange: Exchange, transfer: Transfer, i: int) -> str:
    return f"gather {exchange.names[i] if transfer.is_owned else transfer.label}"


def own_part(ctx: Context, whole: Value, share: Share) -> Value:
    is_cut = share.owner is None
    return ctx.slice(whole, share.dim, share.start, share.length) if is_cut else whole


def _padded(ctx: Context, value: Value, share: Share, size: int) -> Value:
    missing = size - int(value.shape[share.dim])
    zeros = [ctx.full(share.along(missing), 0, value.dtype)] if missing else []
    return ctx.concat([value, *zeros], share.dim)


def _start(ctx: Context, kind: str, source: Value, count: int, attributes: Any) -> Value:
    result = TensorType([count], source.dtype)
    return communicate(ctx, kind, [source], [result], GROUP, attributes)[0]


def reduce(ctx: Context, exchange: Exchange, transfer: Transfer, gradients: Values) -> Values:
    """This rank's part of each sum, if it has one."""
    members, label = members_of(exchange, transfer), {"label": transfer.label}
    rank, ranks = members[0][1].rank, members[0][1].ranks
    if transfer.is_owned:
        flat = ctx.concat([ctx.reshape(gradients[i], [s.width]) for i, s, _ in members], 0)
        sent = tuple(sum(s.width for _, s, _ in members if s.owner == to) for to in range(ranks))
        splits = {"input_splits": Sizes(sent), "output_splits": Sizes((sent[rank],) * ranks)}
        terms = _start(ctx, "all_to_all", flat, ranks * sent[rank], {**label, **splits})
        if not sent[rank]:
            return {}
        terms = ctx.cast(ctx.reshape(terms, [ranks, sent[rank]]), compute_dtype(flat.dtype))
        sums = ctx.cast(ctx.reduce("sum", terms, [0], keep=False), flat.dtype)
        return {
            i: ctx.reshape(ctx.slice(sums, 0, start - sum(sent[:rank]), share.width), share.shape)
            for i, share, start in members
            if share.owner == rank
        }
    columns = []
    for i, share, _ in members:
        padded = _padded(ctx, gradients[i], share, ranks * share.chunk)
        runs = ctx.reshape(padded, [share.outer, ranks, share.width // share.outer])
        columns.append(ctx.reshape(ctx.permute(runs, [1, 0, 2]), [ranks, share.width]))
    width = sum(share.width for _, share, _ in members)
    flat = ctx.reshape(ctx.concat(columns, 1), [ranks * width])
    row = _start(
        ctx, "reduce_scatter", flat, width, {**label, "reduction": Raw("#lap<reduction sum>")}
    )
    chunks = (
        (i, share, ctx.reshape(ctx.slice(row, 0, start, share.width), share.along(share.chunk)))
        for i, share, start in members
    )
    return {i: ctx.slice(chunk, s.dim, 0, s.length) for i, s, chunk in chunks if s.length}


def messages(
    ctx: Context, exchange: Exchange, transfer: Transfer, parts: Values, dtype: torch.dtype
) -> list[Value | None]:
    """What this rank puts into each of the bucket's gathers: its row, or a matrix that it owns."""
    members = members_of(exchange, transfer)
    if transfer.is_owned:
        return [ctx.reshape(parts[i], [s.width]) if i in parts else None for i, s, _ in members]
    columns = [
        ctx.reshape(_padded(ctx, parts[i], share, share.chunk), [share.width])
        if i in parts
        else ctx.full([share.width], 0, dtype)
        for i, share, _ in members
    ]
    return [ctx.concat(columns, 0)]


def gather(
    ctx: Context, exchange: Exchange, transfer: Transfer, parts: Values, olds: Values
) -> Values:
    """The whole new parameters."""
    members, wholes = members_of(exchange, transfer), {}
    if transfer.is_owned:
        for i, share, _ in members:
            source = parts.get(i, olds[i])
            attributes = {
                "label": gather_label(exchange, transfer, i),
                "peer": i32(share.owner or 0),
            }
            types = [source.tensor_type]
            (wholes[i],) = communicate(ctx, "broadcast", [source], types, GROUP, attributes)
        return wholes
    first, ranks = members[0][0], members[0][1].ranks
    (row,) = messages(ctx, exchange, transfer, parts, olds[first].dtype)
    assert row
    width, label = int(row.shape[0]), {"label": gather_label(exchange, transfer, first)}
    rows = ctx.reshape(_start(ctx, "all_gather", row, ranks * width, label), [ranks, width])
    for i, share, start in members:
        columns = ctx.slice(rows, 1, start, share.width)
        runs = ctx.reshape(columns, [ranks, share.outer, share.width // share.outer])
        padded = ctx.reshape(ctx.permute(runs, [1, 0, 2]), share.along(ranks * share.chunk))
        wholes[i] = ctx.slice(padded, share.dim, 0, share.shape[share.dim])
    return wholes
