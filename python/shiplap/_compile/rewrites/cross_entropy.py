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


def _checked(target: torch.Tensor, classes: int) -> torch.Tensor:
    """A column of int32. Looking a target up makes one that is out of range an error."""
    return torch.arange(classes, device=target.device).gather(0, target).int().unsqueeze(1)


def is_target(target: torch.Tensor, classes: int) -> torch.Tensor:
    """For each row and class."""
    positions = torch.arange(classes, dtype=torch.int32, device=target.device)
    return positions == _checked(target, classes)


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        wide = logits.to(compute_dtype(logits.dtype))
        peak = wide.amax(1, keepdim=True)
        log_sum = (wide - peak).exp().sum(1, keepdim=True).log()
        chosen = torch.where(is_target(target, logits.shape[1]), wide, 0).sum(1, keepdim=True)
        ctx.save_for_backward(logits, target.int().unsqueeze(1), peak, log_sum)
        return (log_sum - (chosen - peak)).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, target, peak, log_sum = ctx.saved_tensors
        # Spelled unlike forward's, so that no part is shared with it and saved.
        offsets = torch.arange(1, logits.shape[1] + 1, dtype=torch.int32, device=logits.device)
        weights = (-peak + logits - log_sum).exp()
        weights = torch.where(offsets == target + 1, weights - 1, weights)
        return (weights * grad.unsqueeze(1)).to(logits.dtype), None


def lean_cross_entropy(*args: Any, **kwargs: Any) -> torch.Tensor:
    given = bind(*args, **kwargs)
    logits, target = given["input"], given["target"]
    if (
        any(given[name] is not None for name in ("weight", "size_average", "reduce"))
        or given["label_smoothing"] != 0
        or given["reduction"] not in ("none", "mean", "sum")
        or not all(map(is_plain, (logits, target)))
        or (logits.dim(), target.dim(), target.dtype) != (2, 1, torch.int64)
        or logits.shape[1] == 0
        or logits.shape[0] != target.shape[0]
    ):
        return functional.cross_entropy(*args, **kwargs)
    # The two lengths may be equal by a guard alone, and kernels are not fused across such sizes.
    target = target.expand(logits.shape[0])
    counted = target != given["ignore_index"]
    losses = torch.where(counted, _RowLosses.apply(logits, torch.where(counted, target, 0)), 0)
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
    uniform = functional.cross_entropy(**given, label_smoothing=1.0)
    return sharp * (1 - smoothing) + uniform * smoothing


def is_plain(tensor: torch.Tensor | None) -> bool:
    """A subclass such as DTensor has its own idea of the op."""
    return not hasattr(tensor, "__tensor_flatten__")
