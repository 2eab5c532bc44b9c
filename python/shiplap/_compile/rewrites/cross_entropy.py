"""Cross-entropy that never stores log-probabilities.

With a large vocabulary they are the biggest tensor of a step. Here forward reads the logits, and
backward makes their gradient from them and two numbers for each row.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..._lower.scalar import compute_dtype

_SIGNATURE = inspect.signature(functional.cross_entropy)


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=functional.cross_entropy):
        node.target = lean_cross_entropy


def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """Every argument of `cross_entropy`, by its name."""
    call = _SIGNATURE.bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _is_target(target: torch.Tensor, classes: int) -> torch.Tensor:
    """For each row and class. Looking a target up makes one that is out of range an error."""
    checked = torch.arange(classes, device=target.device).gather(0, target.flatten())
    positions = torch.arange(classes, dtype=torch.int32, device=target.device)
    return positions == checked.view_as(target).int().unsqueeze(-1)


class _RowLosses(torch.autograd.Function):
    """The classes are the last dimension."""

    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, target: torch.Tensor, smoothing: float
    ) -> torch.Tensor:
        wide, ctx.smoothing = logits.to(compute_dtype(logits.dtype)), smoothing
        peak = wide.amax(-1, keepdim=True)
        log_sum = (wide - peak).exp().sum(-1, keepdim=True).log()
        is_target = _is_target(target, logits.shape[-1])
        wanted = torch.where(is_target, wide, 0).sum(-1, keepdim=True) - peak
        if smoothing != 0:
            wanted = (1 - smoothing) * wanted + smoothing * (wide - peak).mean(-1, keepdim=True)
        ctx.save_for_backward(logits, target.int().unsqueeze(-1), peak, log_sum)
        return (log_sum - wanted).squeeze(-1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, target, peak, log_sum = ctx.saved_tensors
        classes, smoothing = logits.shape[-1], ctx.smoothing
        # Spelled unlike forward's, so that no part is shared with it and saved.
        offsets = torch.arange(1, classes + 1, dtype=torch.int32, device=logits.device)
        weights = (-peak + logits - log_sum).exp()
        weights = torch.where(offsets == target + 1, weights - (1 - smoothing), weights)
        if smoothing != 0:
            weights = weights - smoothing / classes
        return (weights * grad.unsqueeze(-1)).to(logits.dtype), None, None


def lean_cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    given = bind(*args, **kwargs)
    logits, target, smoothing = given["input"], given["target"], given["label_smoothing"]
    if (
        any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        or not 0 <= smoothing <= 1
        or given["reduction"] not in ("none", "mean", "sum")
        or not all(map(is_plain, (logits, target)))
        or (logits.dim() - 1, target.dtype) != (target.dim(), torch.int64)
        or not (logits.dim() == 2 or (logits.dim() == 3 and logits.stride(1) == 1))
        or logits.shape[1] == 0
        or (logits.shape[0], *logits.shape[2:]) != tuple(target.shape)
    ):
        return functional.cross_entropy(*args, **kwargs)
    logits = logits.movedim(1, -1) if logits.dim() == 3 else logits
    # The lengths may be equal by a guard alone, and kernels are not fused across such sizes.
    target = target.expand(logits.shape[:-1])
    counted = target != given["ignore_index"]
    losses = _RowLosses.apply(logits, torch.where(counted, target, 0), smoothing)
    losses = torch.where(counted, losses, 0)
    if given["reduction"] != "none":
        losses = losses.sum() / counted.sum() if given["reduction"] == "mean" else losses.sum()
    is_autocast = not logits.is_meta and torch.is_autocast_enabled(logits.device.type)
    return losses if is_autocast else losses.to(logits.dtype)


def smoothed(*args: Any, **kwargs: Any) -> torch.Tensor:
    """For a smoothing that is symbolic. The loss is linear in it."""
    given = bind(*args, **kwargs)
    smoothing = given.pop("label_smoothing")
    if not 0 <= smoothing <= 1:
        raise ValueError("label_smoothing must be from 0 to 1")
    sharp = lean_cross_entropy(**given)
    if smoothing == 0:
        return sharp
    uniform = lean_cross_entropy(**given, label_smoothing=1.0)
    return sharp * (1 - smoothing) + uniform * smoothing


def linear_cross_entropy(
    input: torch.Tensor, linear_weight: torch.Tensor, target: torch.Tensor, **given: Any
) -> torch.Tensor:
    """What Dynamo traces for PyTorch's, whose `options` only say how it should split the work."""
    bias = given.pop("linear_bias", None)
    given.pop("options", None)
    if given.get("ignore_index") is None:
        given["ignore_index"] = -100
    flat = None if bias is None else bias.flatten()
    logits = functional.linear(input, linear_weight.flatten(0, -2), flat)
    logits = logits.reshape(*input.shape[:-1], *linear_weight.shape[:-1])
    return functional.cross_entropy(logits, target, **given)


def is_plain(tensor: torch.Tensor | None) -> bool:
    """A subclass such as DTensor has its own idea of the op."""
    return not hasattr(tensor, "__tensor_flatten__")
