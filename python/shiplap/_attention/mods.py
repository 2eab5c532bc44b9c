"""Traces a score function or a mask function, as Dynamo has captured it, down to ATen ops."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._errors import ShiplapError
from .._ir import Location
from .._lower.decompositions import decompositions
from .._torch import attention, core

aten = torch.ops.aten


def trace(module: fx.GraphModule, scores: bool, captures: Sequence[Any], model: Any) -> fx.Graph:
    """A graph of the score (if `scores`), the four positions and the captures.

    The captures are fake tensors and symbolic integers. `model` is a fake tensor on the device.
    """
    with attention.fake_mode([model]):
        dtypes = [torch.float32] * scores + [torch.int32] * 4
        fakes = [torch.empty((), dtype=dtype, device=model.device) for dtype in dtypes]
        # Dynamo's own examples belong to another fake mode.
        fakes += [
            torch.empty(c.shape, dtype=c.dtype, device=c.device) if torch.is_tensor(c) else c
            for c in captures
        ]
        run = _Interpreter(module).run
        table = {**decompositions(), **_AS_INDEXING_AND_SUMS}
        graph = attention.trace_to_aten(lambda *args: run(*args), fakes, table).graph
    _drop_mutations(graph)
    return graph


def _count_below(sequence: torch.Tensor, x: torch.Tensor, **options: Any) -> Any:
    if sequence.dim() != 1 or options.get("sorter") is not None:
        return NotImplemented
    x, is_right = x.unsqueeze(-1), options.get("right") or options.get("side") == "right"
    is_above = sequence > x if is_right else sequence >= x
    return (~is_above).sum(-1, dtype=torch.int32 if options.get("out_int32") else torch.int64)


def _index_select(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return aten.index(x, [*[None] * (dim % x.dim()), index.reshape(-1)])


# Graphs have better rules for these than a region has.
_AS_INDEXING_AND_SUMS: dict[Any, Any] = {
    aten.addmm.default: lambda x, a, b, beta=1, alpha=1: alpha * (a @ b) + (beta and beta * x),
    aten.all.default: lambda x: ~x.logical_not().any(),
    aten.all.dim: lambda x, *args: ~x.logical_not().any(*args),
    aten.bucketize.Tensor: lambda x, sequence, **options: _count_below(sequence, x, **options),
    # A padding row gets no gradient, which indexing cannot express.
    aten.embedding.default: lambda table, ids, padding=-1, *_: (
        aten.index(table, [ids]) if padding == -1 else NotImplemented
    ),
    aten.index_select.default: _index_select,
    aten.max.default: torch.amax,
    aten.min.default: torch.amin,
    aten.searchsorted.Tensor: _count_below,
}


def _drop_mutations(graph: fx.Graph) -> None:
    """`x += y` becomes `x + y`. Tracing has already pointed later uses of x at the result, but not
    those of a tensor that shares x's memory."""
    shared = {
        core.base_of(node)
        for node in graph.nodes
        if node.op == "placeholder" or getattr(node.target, "is_view", False)
    }
    for node in graph.nodes:
        if functional := attention.out_of_place(node.target):
            if core.base_of(node) in shared:
                place = Location("", *core.source_line(node))
                raise ShiplapError(
                    f"cannot compile {core.op_name(node.target)} in an attention function at "
                    f"{place}: it changes a capture, or a tensor that has views"
                )
            node.target = functional


class _Interpreter(fx.Interpreter):
    """Positions and captured floats are 0-d tensors here, whose values must not be asked for."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (operator.getitem, *attention.INDEXERS) and torch.is_tensor(args[0]):
            return _subscript(*args)
        if any(map(torch.is_tensor, args)):
            if target is torch.sym_float:
                return args[0].float()
            name = target.__name__.removeprefix("_sym_").removeprefix("sym_")
            if target is getattr(math, name, None) or name != target.__name__:
                tensors = [a if torch.is_tensor(a) else torch.scalar_tensor(a) for a in args]
                return getattr(torch, name)(*tensors)
        return super().call_function(target, args, kwargs)

    def call_method(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target == "item":
            return args[0].float() if args[0].is_floating_point() else args[0]
        return super().call_method(target, args, kwargs)


def _subscript(table: torch.Tensor, subscripts: Any) -> torch.Tensor:
    subscripts = list(subscripts) if isinstance(subscripts, list | tuple) else [subscripts]
    if not any(isinstance(s, torch.Tensor | torch.SymInt) for s in subscripts):
        return table[tuple(subscripts)]
    is_place = lambda s: isinstance(s, (torch.Tensor, int, *core.SYMBOLIC))
    ranges = table[tuple(slice(None) if is_place(s) else s for s in subscripts)]
    indices: list[torch.Tensor | None] = []
    for s in subscripts:
        if s is Ellipsis:
            indices += [None] * (ranges.dim() - len(subscripts) + 1)
        elif is_place(s) and not torch.is_tensor(s):
            indices.append(torch.full((), s, dtype=torch.int64, device=table.device))
        else:
            indices.append(s if is_place(s) else None)
    return aten.index(ranges, indices)
