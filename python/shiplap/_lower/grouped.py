"""Grouped matmuls, as a mixture of experts has.

PyTorch's op and that of Transformers become one of Shiplap's, whose gradients are the same op.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from .._ir import Value
from .._support.errors import Unsupported
from .._torch import core
from .context import Context
from .registry import lowers

_LIBRARY = torch.library.Library("shiplap_groups", "DEF")
_LIBRARY.define("matmul(Tensor lhs, Tensor rhs, Tensor ends) -> Tensor")
_MATMUL = torch.ops.shiplap_groups.matmul.default


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.nodes:
        if node.op == "call_function" and core.is_grouped_matmul(node.target):
            node.target = _grouped_mm


def _grouped_mm(*args: Any, **kwargs: Any) -> Tensor:
    """It takes the arguments under the names of any of those ops."""
    named = (kwargs.get(name) for name in ("mat_a", "input", "self", "mat_b", "weight", "mat2"))
    lhs, rhs, *rest = (*args, *(value for value in named if value is not None))
    ends = rest[0] if rest else kwargs.get("offs")
    if ends is None:
        with core.without_autocast():
            return torch.bmm(lhs, rhs)
    if lhs.dim() == 3:  # The groups are columns.
        return _Matmul.apply(rhs.mT, lhs.mT, ends.int()).mT.contiguous()
    return _Matmul.apply(lhs, rhs, ends.int())


def _shape_of(lhs: Tensor, rhs: Tensor, ends: Tensor) -> tuple[Any, ...]:
    return *(ends.shape if rhs.dim() == 2 else ()), lhs.shape[0], rhs.shape[-1]


def _in_pytorch(lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
    result, stops = lhs.new_zeros(_shape_of(lhs, rhs, ends)), ends.tolist()
    for group, part in enumerate(map(slice, [0, *stops], stops)):
        if rhs.dim() == 2:
            result[group] = lhs[:, part] @ rhs[part]
        else:
            result[part] = lhs[part] @ rhs[group]
    return result


torch.library.register_fake(_MATMUL, lambda *x: x[0].new_empty(_shape_of(*x)), lib=_LIBRARY)
_LIBRARY.impl(_MATMUL, _in_pytorch, "CompositeExplicitAutograd")


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lhs: Tensor, rhs: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(lhs, rhs, ends)
        return _MATMUL(lhs, rhs, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        lhs, rhs, ends = ctx.saved_tensors
        if rhs.dim() == 2:
            return _MATMUL(rhs, grad.mT, ends).mT, _MATMUL(lhs.mT, grad, ends), None
        # The weights' gradient lies as they do, so that it needs no copy.
        is_transposed = core.hint_of(rhs.stride(2)) != 1
        of_rhs = _MATMUL(grad.mT, lhs, ends).mT if is_transposed else _MATMUL(lhs.mT, grad, ends)
        return _MATMUL(grad, rhs.mT, ends), of_rhs, None


@lowers(_MATMUL)
def _lower(ctx: Context, lhs: Value, rhs: Value, ends: Value) -> Value:
    if lhs.dtype != rhs.dtype or not lhs.dtype.is_floating_point:
        raise Unsupported(f"it multiplies {lhs.dtype} by {rhs.dtype}")
    if lhs.dtype == torch.float64 and ctx.device.type == "cuda":
        raise Unsupported("a GPU has no grouped matmul in float64")
    rhs = ctx.conform(rhs, [*ends.shape[: rhs.rank - 2], lhs.shape[1], rhs.shape[-1]])
    if 0 in (*lhs.shape, *rhs.shape, *ends.shape):
        return ctx.full(ctx.result.shape, 0, lhs.dtype)
    options = {"allow_tf32": ctx.allow_tf32 and lhs.dtype == torch.float32}
    return ctx.builder.op1("lap.grouped_matmul", [lhs, rhs, ends], ctx.result, options)
