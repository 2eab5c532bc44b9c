"""Attention on DTensors: each rank attends over its own batches, heads or queries."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._torch import attention, dtensor
from . import op


class Shards:
    """How one call is divided. For plain tensors it changes nothing."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, cuts_length: bool = True) -> None:
        sharded = [x for x in (q, k, v) if isinstance(x, DTensor)]
        mesh: Any = sharded[0].device_mesh if sharded else None
        self.mesh = mesh
        self.placements: list[Any] = []
        self.shape, self.sizes, self.origin = q.shape[:2], q.shape[:2], (0, 0)
        self.lengths = q.shape[2], k.shape[2]
        self._tokens: op.Tokens | None = None
        if not sharded:
            return
        ways = 1
        for axis, placement in enumerate(sharded[0].placements):
            ways *= self.mesh.size(axis) if placement == Shard(1) else 1
            # A rank must hold whole groups of heads.
            whole = q.shape[1] == k.shape[1] or k.shape[1] % ways == 0
            divides = placement == Shard(0) or (placement == Shard(1) and whole)
            if placement == Shard(2) and cuts_length and not self._tokens and mesh.size(axis) > 1:
                divides = True
                self._tokens = self._share_tokens(axis, getattr(k, "placements", None))
            if placement.is_shard() and not divides and self.mesh.size(axis) > 1:
                warnings.warn(
                    f"attention's query has the placement {placement!r}, so it is gathered and "
                    "every rank of that mesh axis computes all of it. Shard it by batch, by "
                    "whole groups of heads, or by length on one axis",
                    stacklevel=1,
                )
            self.placements.append(placement if divides else Replicate())
        of_heads = [Replicate() if p == Shard(2) else p for p in self.placements]
        self.sizes, self.origin = attention.shard_of(self.shape, self.mesh, of_heads)

    def _share_tokens(self, axis: int, of_keys: Any) -> op.Tokens:
        ranks, group = self.mesh.size(axis), self.mesh.get_group(axis).group_name
        shares_keys = of_keys is not None and of_keys[axis] == Shard(2)
        # PyTorch leaves other lengths in order. The test also becomes a guard.
        is_even = dtensor.is_context_parallel() and bool(self.lengths[0] % (2 * ranks) == 0)
        is_head_tail = dtensor.is_head_tail()
        if is_head_tail and not (
            is_even and (not shares_keys or self.lengths[1] % (2 * ranks) == 0)
        ):
            raise ValueError(
                f"context_parallel has cut each sequence into {2 * ranks} equal chunks, but this "
                f"attention has {self.lengths[0]} queries and {self.lengths[1]} keys"
            )
        return op.Tokens(group, ranks, self.mesh.get_local_rank(axis), shares_keys, is_head_tail)

    def attend(
        self,
        qkv: Sequence[Tensor],
        variant: op.Variant,
        captures: Sequence[Tensor],
        numbers: Sequence[Any],
        block_map: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """As `op.attend`, on this rank's tensors."""
        if self._tokens:
            variant = dataclasses.replace(variant, tokens=self._tokens, stock_is_causal=None)
            numbers = [*numbers, *self.lengths]
        q, k, v = qkv
        return op.attend(q, k, v, variant, captures, numbers, block_map, self.origin)

    def parts(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shares_keys = bool(self._tokens and self._tokens.shares_keys)
        return self.local(q, True), self.local(k, shares_keys), self.local(v, shares_keys)

    def local(self, tensor: Tensor, cuts_length: bool = False) -> Tensor:
        """This rank's part of a tensor of [batch or 1, heads or 1, ...]."""
        if self.mesh is None:
            return tensor
        repeats = [tensor.shape[dim] == 1 and self.shape[dim] != 1 for dim in range(2)]
        if not isinstance(tensor, DTensor):
            is_plain = not (tensor.requires_grad or (cuts_length and self._tokens))
            if is_plain and tensor.shape[1] in (1, self.shape[1]):
                for dim in range(2):
                    if not repeats[dim]:
                        tensor = tensor.narrow(dim, self.origin[dim], self.sizes[dim])
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, run_check=False)
        shared = [p.is_shard() and [*repeats, not cuts_length][p.dim] for p in self.placements]
        placed = [Replicate() if s else p for s, p in zip(shared, self.placements)]
        grads = [Partial() if s else p for s, p in zip(shared, self.placements)]
        return tensor.redistribute(self.mesh, placed).to_local(grad_placements=grads)

    def whole(self, capture: Tensor) -> Tensor:
        """A capture that every rank reads. The ranks' gradients of it are summed."""
        if self.mesh is None or not (capture.requires_grad or isinstance(capture, DTensor)):
            return capture
        if not isinstance(capture, DTensor):
            capture = DTensor.from_local(capture, self.mesh, run_check=False)
        grads = [Partial() if p.is_shard() else p for p in self.placements]
        return capture.full_tensor(grad_placements=grads)

    def joined(self, result: Tensor) -> Tensor:
        if self.mesh is None:
            return result
        shape = [*self.shape, self.lengths[0], *result.shape[3:]]
        strides, step = [0] * result.dim(), 1
        for dim in reversed(op.stride_order(result)):
            strides[dim], step = step, step * shape[dim]
        return DTensor.from_local(
            result, self.mesh, self.placements, shape=Size(shape), stride=tuple(strides)
        )
