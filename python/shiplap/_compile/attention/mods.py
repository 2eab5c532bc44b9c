"""Traces a score function or a mask function, as Dynamo has captured it, down to ATen ops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._ir import Location
from ..._lower.decompositions import decompositions
from ..._support.errors import ShiplapError
from ..._torch import attention, core, dynamo
from . import errors, gradients

aten = torch.ops.aten


def trace(function: Any, scores: bool, captures: Sequence[Any], model: Any) -> fx.Graph:
    """A graph of the score (if `scores`), the four positions and the captures.

    `function` is Dynamo's graph of a function, or a Python function of ATen ops.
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
        run = _Interpreter(function).run if isinstance(function, fx.GraphModule) else function
        # Ops stay whole at first, for it is of whole ops that autograd knows the slopes.
        table: dict[Any, Any] = {aten.detach.default: gradients.detached}
        whole = _retrace(run, fakes, table)
        gradients.check_custom_backwards(whole.graph)
        run = (gradients.WithTorchSlopes if scores else fx.Interpreter)(whole).run
        return _retrace(run, fakes, {**decompositions(), **_AS_INDEXING_AND_SUMS, **table}).graph


def code_of(function: Any) -> Any:
    """That of a function, a partial, a module or another callable object, if it has any."""
    function = getattr(function, "func", getattr(function, "forward", function))
    return getattr(function, "__code__", getattr(function.__call__, "__code__", None))


def _retrace(run: Any, fakes: Sequence[Any], table: dict[Any, Any]) -> fx.GraphModule:
    module = attention.trace_to_aten(lambda *args: run(*args), fakes, table)
    _drop_mutations(module.graph)
    return module


def _log_sum_exp(x: torch.Tensor, dims: Any, keepdim: bool = False) -> torch.Tensor:
    top = gradients.detached(x.amax(dims, True))
    top = torch.where(top.isinf(), 0, top)
    total = (x - top).exp().sum(dims, keepdim)
    return total.log() + top.view(total.shape)


def _log_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - gradients.detached(wide.amax(dim, True))
    return shifted - shifted.exp().sum(dim, True).log()


def _narrowed(result: torch.Tensor, like: torch.Tensor, stays_wide: bool) -> torch.Tensor:
    return result if stays_wide else result.to(like.dtype)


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
    aten._log_softmax.default: lambda x, dim, wide: _narrowed(_log_softmax(x, dim), x, wide),
    aten._softmax.default: lambda x, dim, wide: _narrowed(_log_softmax(x, dim).exp(), x, wide),
    aten.addmm.default: lambda x, a, b, beta=1, alpha=1: alpha * (a @ b) + (beta and beta * x),
    aten.all.default: lambda x: ~x.logical_not().any(),
    aten.all.dim: lambda x, *args: ~x.logical_not().any(*args),
    aten.bucketize.Tensor: lambda x, sequence, **options: _count_below(sequence, x, **options),
    # A padding row gets no gradient, which indexing cannot express.
    aten.embedding.default: lambda table, ids, padding=-1, *_: (
        aten.index(table, [ids]) if padding == -1 else NotImplemented
    ),
    aten.index_select.default: _index_select,
    aten.logsumexp.default: _log_sum_exp,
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

    has_gradients = True

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if node.target is attention.SET_GRAD_ENABLED:
            self.has_gradients = bool(node.args[0])
            return None
        self.node = node
        if self.has_gradients or not node.op.startswith("call"):
            try:
                return super().run_node(node)
            except IndexError as error:
                raise errors.at(core.source_line(node), str(error)) from None
        learning = [self.env[n] for n in node.all_input_nodes if _requires_grad(n)]
        versions = [core.version_of(x) for x in learning]
        result = super().run_node(node)
        if versions != [core.version_of(x) for x in learning]:
            reason = "under no_grad, it changes a tensor with a gradient"
            raise errors.at(core.source_line(node), reason)
        return fx.node.map_aggregate(result, gradients.detached)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is attention.APPLY_FUNCTION:
            varying = [i for i, n in enumerate(self.node.args) if _requires_grad(n)]
            apply = functools.partial(target, **kwargs)
            return gradients.through_custom_backward(apply, args, varying)
        if target is attention.GET_DATA:
            return gradients.detached(*args)
        if target is operator.getitem and torch.is_tensor(args[0]):
            return subscript(*args)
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
            return gradients.detached(args[0].float() if args[0].is_floating_point() else args[0])
        if target == "detach_":
            raise errors.at(core.source_line(self.node), "it cannot use detach_; use detach")
        return super().call_method(target, args, kwargs)


def _requires_grad(node: Any) -> bool:
    return isinstance(node, fx.Node) and getattr(dynamo.example_of(node), "requires_grad", False)


def subscript(table: torch.Tensor, subscripts: Any) -> torch.Tensor:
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
