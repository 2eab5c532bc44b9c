"""Keeps bilinear resizing one op. Tracing would make it four gathers, with a scatter for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.tensor import DTensor
from torch.nn import functional

_SETTINGS = "SymInt[] size, bool aligns, float? row_factor, float? column_factor"
_LIBRARY = torch.library.Library("shiplap_resizing", "DEF")
_LIBRARY.define(f"bilinear(Tensor image, {_SETTINGS}) -> Tensor")
_LIBRARY.define(f"bilinear_backward(Tensor grad, {_SETTINGS}) -> Tensor")
FORWARD = torch.ops.shiplap_resizing.bilinear.default
BACKWARD = torch.ops.shiplap_resizing.bilinear_backward.default


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = _interpolate


def _interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    options = mode, align_corners, recompute_scale_factor, antialias
    stock = functional.interpolate(input, size, scale_factor, *options)
    factors = None if recompute_scale_factor else scale_factor
    factors = factors if isinstance(factors, Sequence) else (factors, factors)
    is_plain = input.is_floating_point() and not isinstance(input, DTensor) and not antialias
    if (
        mode != "bilinear"
        or not is_plain
        or not all(isinstance(f, float | int | None) for f in factors)
    ):
        return stock
    # Only the stock result's shape and dtype are used, so it is never computed.
    return _Bilinear.apply(input.to(stock.dtype), stock.shape[2:], bool(align_corners), *factors)


def _fake(image: Tensor, size: Sequence[Any], *_: Any) -> Tensor:
    batch, channels = image.shape[:2]
    if image.stride(1) == 1 and image.stride(3) != 1:
        return image.new_empty(batch, *size, channels).permute(0, 3, 1, 2)
    return image.new_empty(batch, channels, *size)


for _op in FORWARD, BACKWARD:
    torch.library.register_fake(_op, _fake, lib=_LIBRARY)


class _Bilinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, size: Sequence[Any], *settings: Any) -> Tensor:
        ctx.settings = image.shape[2:], *settings
        return FORWARD(image, size, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return BACKWARD(grad, *ctx.settings), None, None, None, None
