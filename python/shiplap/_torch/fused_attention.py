"""PyTorch's private names for its own fused attention kernels on a GPU."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional as F

from . import core, watcher

aten = torch.ops.aten

# In the order of a `#lap.kernel`'s `method`.
METHODS = "cuDNN", "flash", "memory-efficient"
_CUDNN, _FLASH, _EFFICIENT = range(3)
_CAN_USE = (
    cuda.can_use_cudnn_attention,
    cuda.can_use_flash_attention,
    cuda.can_use_efficient_attention,
)
# What the memory-efficient kernel wants a row of the bias, and of the statistics, padded to.
_BIAS_ALIGNMENT, _STATISTICS_ALIGNMENT = 16, 32


def is_enabled(method: int) -> bool:
    return (cuda.cudnn_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled)[
        method
    ]()


def enable(method: int) -> None:
    (cuda.enable_cudnn_sdp, cuda.enable_flash_sdp, cuda.enable_mem_efficient_sdp)[method](True)


@dataclasses.dataclass(frozen=True)
class FusedAttention:
    """Computes a `lap.attention` or a `lap.attention_backward` that came from SDPA.

    PyTorch keeps one log-sum-exp, which goes into `row_max`. Either side's backward pass can
    therefore follow the other's forward pass.
    """

    scale: float
    is_causal: bool
    has_mask: bool  # a boolean one
    is_backward: bool

    def run(
        self, method: int, inputs: Sequence[Tensor], outputs: Sequence[Tensor], strict: bool = False
    ) -> None:
        """Where that method does not take these sizes, the memory-efficient kernel runs, which
        takes all. With `strict` that is a `NotImplementedError`."""
        q, k, v = inputs[:3]
        with torch.no_grad(), core.without_autocast(), watcher.without_modes():
            if not (q.numel() and k.numel()):
                for number, output in enumerate(outputs):
                    output.fill_(-math.inf if number == 1 and not self.is_backward else 0)
                return
            mask = inputs[7 if self.is_backward else 3] if self.has_mask else None
            bias = None if mask is None else _as_bias(mask, q, k)
            saved = list(inputs[3:7])
            # These kernels would multiply the padding by zero, and it may be NaN.
            if mask is not None:
                q, k, v = _where_kept(mask, q), _where_kept(mask.mT, k), _where_kept(mask.mT, v)
                if self.is_backward:
                    saved[3] = _where_kept(mask, saved[3])
            elif self.is_causal and k.shape[2] > q.shape[2]:
                seen = torch.arange(k.shape[2], device=k.device)[:, None] < q.shape[2]
                k, v = torch.where(seen, k, 0), torch.where(seen, v, 0)
            if not self._takes(method, q, k, v, bias):
                if strict:
                    raise NotImplementedError("it does not take these tensors")
                method = _EFFICIENT
            groups = k.shape[1]
            if method == _EFFICIENT and groups != q.shape[1]:
                k, v = (x.repeat_interleave(q.shape[1] // groups, 1) for x in (k, v))
            if self.is_backward:
                gradients = self._backward(method, q, k, v, bias, *saved)
                for output, gradient in zip(outputs, gradients):
                    is_repeated = gradient.shape != output.shape
                    output.copy_(
                        gradient.unflatten(1, (groups, -1)).sum(2) if is_repeated else gradient
                    )
                return
            result, lse, *_ = self._forward(method, q, k, v, bias)
            outputs[0].copy_(result)
            outputs[1].copy_(lse.flatten(2)[..., : q.shape[2]])
            outputs[2].zero_()
            if mask is not None:
                outputs[1].masked_fill_(~mask.any(-1), -math.inf)

    def _takes(self, method: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> bool:
        if method == _EFFICIENT:
            k, v = (x[:, :1].expand(-1, q.shape[1], -1, -1) for x in (k, v))
        with torch.enable_grad():
            q = q.detach().requires_grad_(self.is_backward)
            parameters = cuda.SDPAParams(
                q, k, v, bias, 0.0, self.is_causal, k.shape[1] != q.shape[1]
            )
            return q.shape[3] % 8 == 0 and _CAN_USE[method](parameters)

    def _forward(self, method: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Any:
        options = {"is_causal": self.is_causal, "scale": self.scale}
        if method == _FLASH:
            return aten._scaled_dot_product_flash_attention(q, k, v, **options)
        if method == _CUDNN:
            return aten._scaled_dot_product_cudnn_attention(q, k, v, bias, True, **options)
        return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, **options)

    def _backward(
        self, method: int, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, *saved: Tensor
    ) -> Any:
        output, row_max, log_sum, grad = saved
        lse = (row_max + log_sum).nan_to_num_(math.nan, math.inf, 0.0)
        # With no dropout these are never read, but they must have the forward pass's types.
        seed = offset = q.new_empty((), dtype=torch.int64)
        lengths, rest = (None, None, q.shape[2], k.shape[2]), (0.0, self.is_causal)
        arguments: tuple[Any, ...]
        if method == _FLASH:
            seed, offset = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
            arguments = grad, q, k, v, output, lse, *lengths, *rest, seed, offset
            return aten._scaled_dot_product_flash_attention_backward(*arguments, scale=self.scale)
        if method == _CUDNN:
            arguments = grad, q, k, v, output, lse[..., None], seed, offset, bias, *lengths, *rest
            return aten._scaled_dot_product_cudnn_attention_backward(*arguments, scale=self.scale)
        lse = F.pad(lse, (0, -q.shape[2] % _STATISTICS_ALIGNMENT), value=math.inf)
        wanted = [True, True, True, False]
        arguments = grad, q, k, v, bias, output, lse, seed, offset, 0.0, wanted, self.is_causal
        return aten._scaled_dot_product_efficient_attention_backward(*arguments, scale=self.scale)


def _where_kept(mask: Tensor, rows: Tensor) -> Tensor:
    """Zeros in each row for which the mask keeps nothing, in any of the heads that share it."""
    kept = mask.any(-1, keepdim=True)
    if kept.shape[1] > rows.shape[1]:
        kept = kept.unflatten(1, (rows.shape[1], -1)).any(2)
    return rows.clone().masked_fill_(~kept, 0)


def _as_bias(mask: Tensor, q: Tensor, k: Tensor) -> Tensor:
    keys = k.shape[2]
    bias = q.new_zeros(*mask.shape[:3], keys + -keys % _BIAS_ALIGNMENT)[..., :keys]
    return bias.masked_fill_(~mask, -math.inf).expand(*q.shape[:3], keys)
