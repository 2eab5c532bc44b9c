"""The attention op in dense PyTorch, in any dtype. It runs wherever nothing is compiled."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import functional

from ..._lower import compute_dtype
from ..._torch import core
from . import errors, mods


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    dropout: float,
    kept: Tensor,
    modify: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the largest score of each row. `kept` broadcasts to the
    scores, and `modify` takes and gives all of them."""
    dtype, wide = q.dtype, compute_dtype(q.dtype)
    k, v = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # Padding may be NaN, which a weight of zero would not hide.
    q, k = q.where(kept.any(-1, True), 0), k.where(kept.mT.any(-1, True), 0)
    with core.without_autocast():
        scores = q.to(wide) @ k.mT * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
        scores = modify(scores).to(wide).masked_fill(~kept, -math.inf)
        largest = functional.pad(scores.detach(), (1, 0), value=-math.inf).amax(-1, keepdim=True)
        is_empty = largest == -math.inf
        scores = scores.masked_fill(is_empty, 0)
        weights = scores.softmax(-1).masked_fill(is_empty, 0)
        output = functional.dropout(weights, dropout) @ v.where(weights.mT.any(-1, True), 0)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_empty, -math.inf)
    return output.to(dtype), lse.squeeze(-1), largest.squeeze(-1)


def flex(
    qkv: Sequence[Tensor],
    score_mod: Callable[..., Any],
    mask_mod: Callable[..., Any],
    block_map: Tensor | None,
    block_size: Sequence[int],
    scale: float | None,
    dropout: float,
) -> tuple[Tensor, ...]:
    """Each function is called once. The score function sees only the kept pairs."""
    q, k, v = (x.full_tensor() if isinstance(x, DTensor) else x for x in qkv)
    everything = torch.ones(*q.shape[:3], k.shape[2], dtype=torch.bool, device=q.device)
    kept = _call_on(mask_mod, everything).bool().view(everything.shape)
    # Blocks that were found for the first batch or head alone do not hold for the others.
    if block_map is not None and all(
        block_map.shape[axis] > 1 or torch.equal(kept.any(axis), kept.all(axis)) for axis in (0, 1)
    ):
        rows, columns = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        marks = block_map[:, :, rows[:, None] // block_size[0], columns // block_size[1]]
        kept = (marks == 2) | ((marks == 1) & kept)

    def modify(scores: Tensor) -> Tensor:
        return scores.masked_scatter(kept, _call_on(score_mod, kept, scores[kept]).to(scores.dtype))

    results = attend(q, k, v, scale, dropout, kept, modify)
    if isinstance(like := qkv[0], DTensor):
        return tuple(DTensor.from_local(x, like.device_mesh) for x in results)
    return results


def _call_on(function: Callable[..., Any], chosen: Tensor, *scores: Tensor) -> Tensor:
    """A vector with the function's result for each chosen pair."""
    places = chosen.nonzero().int()

    class Pairs(_Pairs):
        positions: Tensor | None = places

    try:
        result = function(*(x.as_subclass(Pairs) for x in (*scores, *places.T.contiguous())))
    finally:
        Pairs.positions = None
    code = mods.code_of(function)
    line = (code.co_filename, code.co_firstlineno) if code else ("", 0)
    errors.check_result(line, _unwrapped(result).sum(0) if type(result) is Pairs else result)
    result = torch.as_tensor(_unwrapped(result), device=chosen.device)
    return result.flatten().expand(len(places))


def _unwrapped(x: Any) -> Any:
    return x.as_subclass(Tensor) if isinstance(x, _Pairs) else x


# What a person calls to look at a value, and so to see all pairs at once.
_INSPECTIONS = {
    *("__repr__", "__format__", "__array__", "item", "tolist", "numpy"),
    *("requires_grad", "grad_fn", "grad", "register_hook", "retain_grad"),
}


class _Pairs(Tensor):
    """A value of a score function for each pair, along a first dimension that its ops do not see.

    Under `vmap` itself, a value could not outlive the call or pass through a custom `Function`.
    """

    positions: Tensor | None  # of the pairs. After the call, this is an ordinary tensor.

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        given = args, kwargs or {}
        args, kwargs = core.map_tensors(_unwrapped, given)
        is_shared = bool(args) and torch.is_tensor(args[0]) and not isinstance(given[0][0], cls)
        if cls.positions is None or name in _INSPECTIONS or (name == "__setitem__" and is_shared):
            return func(*args, **kwargs)
        if name == "__bool__":
            if bool(args[0].any()) != bool(args[0].all()):
                raise RuntimeError("a condition holds for only some pairs; use torch.where")
            return bool(args[0].all())
        if is_shared and name.endswith("_") and not name.endswith("__"):
            return NotImplemented  # Python then takes `total += x` for `total = total + x`.
        if name == "data" or core.is_higher_order(func):
            result = func(*args, **kwargs)
        else:
            result = cls._on_each(mods.subscript if name == "__getitem__" else func, given)
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            cls._check_for_nan(name, (args, kwargs), result)
        return core.map_tensors(lambda x: x.as_subclass(cls), result)

    @classmethod
    def _on_each(cls, func: Any, given: Any) -> Any:
        results = []

        def one(varying: list[Tensor]) -> list[Tensor]:
            parts = iter(varying)
            args, kwargs = core.map_tensors(lambda x: next(parts) if type(x) is cls else x, given)
            results.append(func(*args, **kwargs))
            return list(filter(torch.is_tensor, core.leaves(results)))

        varying = [_unwrapped(x) for x in core.leaves(given) if type(x) is cls]
        with warnings.catch_warnings():  # The user has not called vmap, and cannot act on this.
            warnings.filterwarnings("ignore", ".*not yet implemented the batching rule")
            tensors = iter(torch.vmap(one, randomness="different")(varying))
        if not any(map(torch.is_tensor, core.leaves(results))):
            return results[0]
        return core.map_tensors(lambda _: next(tensors), results[0])

    @classmethod
    def _check_for_nan(cls, name: str, operands: Any, result: Any) -> None:
        """Anomaly mode looks only at gradients, and so would blame the softmax."""
        with_nan = lambda xs: [x for x in core.leaves(xs) if torch.is_tensor(x) and x.isnan().any()]
        if (found := with_nan(result)) and not with_nan(operands):
            place = cls.positions[found[0].isnan().nonzero()[0, 0]].tolist()  # type: ignore[index]
            raise RuntimeError(
                "{} gave NaN for batch {}, head {}, query {} and key {}".format(name, *place)
            )
