"""Scaled dot-product attention, while a graph is traced. Its mask is a capture of the one op."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from ..._ir import Value
from ..._lower import Scalar, scalar
from ..._support.errors import ShiplapError
from ..._torch import core, dtensor, frames
from . import op, plain
from .shards import Shards

# The side of the blocks in which a boolean mask is summarised. No kernel has smaller tiles.
_BLOCK = 64


def autocast(*tensors: Tensor) -> list[Tensor]:
    device = "cuda" if tensors[0].is_cuda else "cpu"
    if tensors[0].is_meta or not torch.is_autocast_enabled(device):
        return list(tensors)
    dtype = torch.get_autocast_dtype(device)
    return [x.to(dtype) if x.dtype in op.DTYPES else x for x in tensors]


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, but is {dropout_p}")


def check_context_parallel(is_compiled: bool, is_sharded: bool, mask: Tensor | None = None) -> None:
    if not dtensor.is_context_parallel():
        return
    if not (is_compiled and is_sharded):
        raise ShiplapError(
            "inside PyTorch's context_parallel, Shiplap's attention must be compiled, and its own "
            "must be called as torch.nn.functional.scaled_dot_product_attention, which it patches"
        )
    if mask is not None:
        raise ShiplapError(
            "PyTorch's context_parallel does not say which keys an attn_mask has. Use is_causal, "
            "flex_attention with a mask of the whole sequence, or TrainingStep's context_group"
        )


def is_lower_right(bias: CausalBias, q: Tensor, k: Tensor, is_causal: bool) -> bool:
    """A `CausalBias` only describes a mask: its elements mean nothing."""
    if is_causal:
        raise ValueError("give a CausalBias or is_causal, not both")
    if bias.variant == CausalVariant.UPPER_LEFT or bias.seq_len_q == bias.seq_len_kv:
        return False
    if bias.seq_len_kv - bias.seq_len_q != k.shape[-2] - q.shape[-2]:
        raise ValueError(
            f"the CausalBias is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there "
            f"are {q.shape[-2]} and {k.shape[-2]}"
        )
    return True


def check_pairing(q: Tensor, k: Tensor, v: Tensor) -> None:
    if q.is_nested or k.is_nested or v.is_nested:
        raise ShiplapError("attention takes no nested tensors: join them, and mask by document")
    if q.dtype != k.dtype or q.dtype != v.dtype:
        raise ValueError(
            f"query, key and value must have one dtype, but have {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if q.device != k.device or q.device != v.device:
        raise ValueError(
            f"query, key and value must be on one device, but are on {q.device}, {k.device} and "
            f"{v.device}"
        )
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"query and key must have one width, and key and value one length, but their shapes "
            f"are {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    limitation = op.limitation(q, v)
    if limitation and (torch.compiler.is_dynamo_compiling() or not frames.is_dynamo_off()):
        raise ShiplapError(
            f'{limitation}. Under torch.compiler.set_stance("force_eager") it takes any, unfused'
        )


def check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, gqa: bool) -> list[Any]:
    """Gives the result's leading sizes, of which the last counts heads."""
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise ValueError(
            f"query, key and value must have at least 2 dimensions, but have {q.dim()}, {k.dim()} "
            f"and {v.dim()}"
        )
    check_pairing(q, k, v)
    check_dropout(p)
    leads = [list(x.shape[:-2]) for x in (q, k, v)]
    for lead in leads[1:] if gqa and all(leads) else ():
        if lead[-1] == 0 or leads[0][-1] % lead[-1]:
            raise ValueError(
                f"{leads[0][-1]} query heads cannot share {lead[-1]} key or value heads"
            )
        lead[-1] = 1
    try:
        lead = list(torch.broadcast_shapes(*leads))
    except RuntimeError:
        raise ValueError(
            f"the batches and heads of query, key and value do not match: {tuple(q.shape)}, "
            f"{tuple(k.shape)} and {tuple(v.shape)}. Fewer key heads need enable_gqa=True"
        ) from None
    if mask is None:
        return lead
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask must be boolean or floating-point, but is {mask.dtype}")
    scores = (*lead, q.shape[-2], k.shape[-2])
    pairs = zip(reversed(mask.shape), reversed(scores))
    if mask.dim() > len(scores) or any(size != 1 and size != full for size, full in pairs):
        raise ValueError(f"attn_mask of {tuple(mask.shape)} does not broadcast to {scores}")
    return lead


def _read_mask(scope: op.Scope) -> Scalar:
    """The numbers are the sizes that were merged into the batch, if several were."""
    (mask,), (batch, *place) = scope.captures, scope.position
    number = scalar(scope.builder, batch)
    for size in reversed(scope.numbers[1:]):
        place.insert(0, (number % size).as_index())
        number = number // size
    place.insert(0, number.as_index() if scope.numbers else batch)
    place = [scope.builder.size(0) if size == 1 else p for p, size in zip(place, mask.shape)]
    return scalar(scope.builder, scope.builder.extract(mask, place))


def _add_bias(scope: op.Scope) -> Value:
    assert scope.score
    return (scalar(scope.builder, scope.score) + _read_mask(scope)).value


def _keeps_lower_right(scope: op.Scope) -> Value:
    """The numbers are the two lengths."""
    query, key = (scalar(scope.builder, position) for position in scope.position[2:])
    return (query + (scope.numbers[1] - scope.numbers[0]) >= key).value


@dataclasses.dataclass(frozen=True)
class _Keeps:
    causal: bool
    reads: bool

    def __call__(self, scope: op.Scope) -> Value:
        query, key = (scalar(scope.builder, position) for position in scope.position[2:])
        if not self.reads:
            return (query >= key).value
        return (_read_mask(scope) & (query >= key) if self.causal else _read_mask(scope)).value


def fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    lower_right: bool = False,
) -> Tensor:
    """`lower_right` takes the place of any other mask."""
    check_context_parallel(core.is_fake(query), isinstance(query, DTensor), attn_mask)
    q, k, v = autocast(query, key, value)
    lead = check(q, k, v, attn_mask, dropout_p, enable_gqa)
    # With three dimensions the first is a batch, whose size may change, unless heads are shared.
    has_heads = len(lead) > 1 or (enable_gqa and len(lead) == 1)
    rank, mask = len(lead) + 2, attn_mask
    batches, heads = (lead[:-1], lead[-1]) if has_heads else (lead, 1)

    def with_heads(x: Tensor) -> Tensor:
        x = x[(None,) * (rank - x.dim())] if x.dim() < rank else x
        x = x if has_heads else x.unsqueeze(-3)
        return x if batches else x.unsqueeze(0)

    def merged(x: Tensor, heads: Any) -> Tensor:
        if x.shape[-3] != 1 and x.shape[-3] != heads:
            x = x.repeat_interleave(heads // x.shape[-3], -3)
        return op.expanded(x, (*(batches or [1]), heads, *x.shape[-2:])).flatten(0, -4)

    q, k, v = map(with_heads, (q, k, v))
    groups = k.shape[-3] if k.shape[-3] == v.shape[-3] else heads
    q, k, v = merged(q, heads), merged(k, groups), merged(v, groups)
    shards = Shards(q, k, v, cuts_length=core.is_fake(q))
    if mask is not None:
        mask = with_heads(mask)
        if mask.dim() > 4 and shards.mesh is not None:
            mask = merged(mask, mask.shape[-3])
        mask = shards.local(mask)
    q, k, v = shards.parts(q, k, v)

    def joined(output: Tensor) -> Tensor:
        output = shards.joined(output)
        return output if len(lead) == 2 else output.reshape(*lead, *output.shape[2:])

    is_boolean = mask is not None and mask.dtype == torch.bool
    if not core.is_fake(q):  # Nothing is being compiled.
        kept = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool)
        if is_causal or lower_right:
            kept = kept.tril(k.shape[2] - q.shape[2] if lower_right else 0)
        dense: Any = 0 if mask is None else merged(mask, mask.shape[-3]) if mask.dim() > 4 else mask
        kept, bias = (kept & dense, 0) if is_boolean else (kept, dense)
        return joined(plain.attend(q, k, v, scale, dropout_p, kept, lambda s: s + bias)[0])
    block_map = None
    if is_boolean and mask is not None and mask.dim() == 4:
        block_map = op.MAP_BLOCKS(mask, *shards.lengths, _BLOCK)
        # In a block that is marked as wholly kept, nothing would apply the causal mask.
        block_map = block_map.clamp(max=1) if is_causal else block_map
    variant = op.Variant(
        1 / math.sqrt(int(q.shape[3])) if scale is None else scale,
        dropout_p,
        _add_bias if mask is not None and not is_boolean else None,
        _Keeps(bool(is_causal), is_boolean) if is_causal or is_boolean else None,
        (_BLOCK, _BLOCK),
    )
    captures = [] if mask is None else [mask]
    numbers = batches if mask is not None and mask.dim() > 4 else []
    # PyTorch would draw other dropout, and loses a row's sum under a bias as large as -1e30.
    has_plain_mask = mask is None or (block_map is not None and not is_causal)
    if has_plain_mask and dropout_p == 0 and not lower_right:
        variant = dataclasses.replace(variant, stock_is_causal=bool(is_causal))
    if lower_right:
        variant = dataclasses.replace(variant, mask=_keeps_lower_right)
        numbers = list(shards.lengths)
    return joined(shards.attend((q, k, v), variant, captures, numbers, block_map)[0])
