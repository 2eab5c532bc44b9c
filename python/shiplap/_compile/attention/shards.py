"""Attention on DTensors: each rank attends over its own batches and heads."""

from __future__ import annotations

import warnings
from typing import Any

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..._torch import attention
from . import op


class Shards:
    """How one call is divided. For plain tensors it changes nothing."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        sharded = [x for x in (q, k, v) if isinstance(x, DTensor)]
        mesh: Any = sharded[0].device_mesh if sharded else None
        self.mesh = mesh
        self.placements: list[Any] = []
        self.shape, self.sizes, self.origin = q.shape[:2], q.shape[:2], (0, 0)
        if not sharded:
            return
        ways = 1
        for axis, placement in enumerate(sharded[0].placements):
            ways *= self.mesh.size(axis) if placement == Shard(1) else 1
            # A rank must hold whole groups of heads.
            whole = q.shape[1] == k.shape[1] or k.shape[1] % ways == 0
            divides = placement == Shard(0) or (placement == Shard(1) and whole)
            if placement.is_shard() and not divides and self.mesh.size(axis) > 1:
                warnings.warn(
                    f"attention's query has the placement {placement!r}, so it is gathered and "
                    "every rank of that mesh axis computes all of it. Shard it by batch, or by "
                    "whole groups of heads",
                    stacklevel=1,
                )
            self.placements.append(placement if divides else Replicate())
        self.sizes, self.origin = attention.shard_of(self.shape, self.mesh, self.placements)

    def local(self, tensor: Tensor) -> Tensor:
        """This rank's part of a tensor of [batch or 1, heads or 1, ...]."""
        if self.mesh is None:
            return tensor
        repeats = [tensor.shape[dim] == 1 and self.shape[dim] != 1 for dim in range(2)]
        if not isinstance(tensor, DTensor):
            if not tensor.requires_grad and tensor.shape[1] in (1, self.shape[1]):
                for dim in range(2):
                    if not repeats[dim]:
                        tensor = tensor.narrow(dim, self.origin[dim], self.sizes[dim])
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, run_check=False)
        shared = [p.is_shard() and repeats[p.dim] for p in self.placements]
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
        shape = [*self.shape, *result.shape[2:]]
        strides, step = [0] * result.dim(), 1
        for dim in reversed(op.stride_order(result)):
            strides[dim], step = step, step * shape[dim]
        return DTensor.from_local(
            result, self.mesh, self.placements, shape=Size(shape), stride=tuple(strides)
        )
