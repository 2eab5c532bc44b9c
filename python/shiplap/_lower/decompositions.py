"""The ops that are rewritten as simpler ones while a graph is traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._torch import aot
from . import foreach, random, recurrent
from .registry import LOWERINGS

aten = torch.ops.aten

# PyTorch's own decompositions that its core set leaves out.
_BORROWED = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _batch_norm_with_update_functional _batch_norm_no_update
    native_batch_norm native_batch_norm_backward batch_norm_backward
    _fused_rms_norm _fused_rms_norm_backward addmv elu leaky_relu hardtanh linalg_vector_norm
    std std_mean frac log_sigmoid_forward bucketize aminmax
    permute_copy view_copy alias_copy _euclidean_dist dist
"""

# PyTorch decomposes the forward of the first but not its backward, which gives wrong gradients.
# The others are far faster as one call.
_KEPT = """
    _scaled_dot_product_flash_attention_for_cpu
    grid_sampler_2d im2col col2im upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d
"""

# The partitioner would save their operand, as it does a matmul's, rather than compute it again.
_UNKNOWN_TO_THE_CUT = aten.tanh_backward.default, aten.sigmoid_backward.default


def _full_like(x: torch.Tensor, value: Any, **options: Any) -> Any:
    """With no use of `x`, which backward would otherwise keep alive for its shape."""
    keeps_strides = options.get("memory_format") in (None, torch.preserve_format)
    if not (keeps_strides and x.is_contiguous()):
        return NotImplemented
    dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
    return aten.full(x.shape, value, dtype=dtype, device=device)


def _diagonal_scatter(
    x: torch.Tensor, source: torch.Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> torch.Tensor:
    """PyTorch's own decomposition writes in place, which a traced graph may not."""
    if source.shape[-1] == 0:
        return x.clone()
    rows, columns = (torch.arange(x.shape[dim], device=x.device) for dim in (dim1, dim2))
    places = (rows + min(offset, 0)).clamp(0, source.shape[-1] - 1)
    is_diagonal = (columns - rows[:, None] == offset)[(None,) * (x.dim() - 2)]
    values = source.index_select(-1, places).unsqueeze(-1).to(x.dtype)
    is_diagonal, values = (t.movedim((-2, -1), (dim1, dim2)) for t in (is_diagonal, values))
    return aten.copy(x, torch.where(is_diagonal, values, x))


def _places(mask: torch.Tensor, shape: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask in that shape, and for each element that it selects, how many precede it."""
    mask = mask.expand(shape)
    return mask, torch.where(mask, mask.flatten().cumsum(0).view(shape) - 1, 0)


def _masked_scatter(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    mask, places = _places(mask, torch.broadcast_shapes(x.shape, mask.shape))
    return torch.where(mask, source.flatten()[places], x)


def _masked_scatter_backward(grad: torch.Tensor, mask: torch.Tensor, sizes: Any) -> torch.Tensor:
    zeros = grad.new_zeros(sizes)
    if zeros.numel() == 0:
        return zeros
    mask, places = _places(mask, grad.shape)
    return zeros.flatten().index_put([places], torch.where(mask, grad, 0), True).view(sizes)


_OWN: dict[Any, Any] = {
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_scatter_backward.default: _masked_scatter_backward,
    aten.diagonal_scatter.default: _diagonal_scatter,
    aten.full_like.default: _full_like,
    aten.zeros_like.default: lambda x, **options: _full_like(x, 0, **options),
    aten.ones_like.default: lambda x, **options: _full_like(x, 1, **options),
    aten.empty_like.default: lambda x, **options: _full_like(x, 0, **options),
    **foreach.DECOMPOSITIONS,
    **random.DECOMPOSITIONS,
    **recurrent.DECOMPOSITIONS,
}


def _packets(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split() if hasattr(aten, name)]


@functools.cache
def _pytorchs() -> dict[Any, Callable[..., Any]]:
    table = {**aot.core_decompositions(), **aot.get_decompositions(_packets(_BORROWED))}
    kept = _packets(_KEPT)
    return {op: rule for op, rule in table.items() if op.overloadpacket not in kept}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """An op that has a lowering stays whole, with a few exceptions."""
    is_whole = lambda op: op in LOWERINGS and op not in _UNKNOWN_TO_THE_CUT
    return {**{op: rule for op, rule in _pytorchs().items() if not is_whole(op)}, **_OWN}
