"""The ranks that average a gradient must hold the same part of its parameter."""

from __future__ import annotations

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def refuse_shards_within(group: dist.ProcessGroup, tensors: Mapping[str, torch.Tensor]) -> None:
    sharded = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    members = set(dist.get_process_group_ranks(group)) if sharded else set()
    for name, tensor in sharded.items():
        mesh = tensor.device_mesh.mesh
        for axis, placement in enumerate(tensor.placements):
            parts = (members.intersection(part.flatten().tolist()) for part in mesh.unbind(axis))
            holders = [min(part) for part in parts if part]
            if len(holders) > 1 and not placement.is_replicate():
                raise ValueError(
                    f"'{name}' is sharded over ranks {holders[0]} and {holders[1]}, as in tensor "
                    "parallelism, so the wrapper cannot average over them. Pass the mesh's data "
                    "axis as device_mesh=, or use shiplap.compile if it has none"
                )
