"""Which part of a state each rank keeps, and how that looks to a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from .._torch import core, dtensor


def cut_of(shape: Sequence[int], ranks: int | None) -> int | None:
    """The dimension that the ranks share, as `torch.chunk` cuts it. Each keeps all of a scalar."""
    if not ranks or not shape:
        return None
    even = (dim for dim, size in enumerate(shape) if size % ranks == 0)
    return next(even, list(shape).index(max(shape)))


class Shares:
    """Of one group of ranks."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.ranks, self._group = group.rank(), group.size(), group
        self._mesh = DeviceMesh.from_group(group, device.type)

    def _place(self, shape: Sequence[int]) -> tuple[Shard]:
        return (Shard(cut_of(shape, self.ranks) or 0),)

    def part_of(self, label: str, state: torch.Tensor) -> torch.Tensor:
        """This rank's elements of a whole tensor, or of a DTensor that a step has made."""
        if isinstance(state, DTensor) and state.device_mesh.size() == 1:
            state = self._from_its_owner(label, state)
        if not isinstance(state, DTensor):
            dim = cut_of(state.shape, self.ranks)
            if dim is None:
                return state
            chunk = -(-state.shape[dim] // self.ranks)
            start = min(self.rank * chunk, state.shape[dim])
            return state.narrow(dim, start, min(chunk, state.shape[dim] - start))
        mesh = state.device_mesh
        same_ranks = mesh.mesh.tolist() == self._mesh.mesh.tolist()
        if not same_ranks or state.placements != self._place(state.shape):
            raise refusal(label, "is sharded in another way than this step's")
        if (owner := (mesh.get_coordinate() or [None])[0]) != self.rank:
            raise refusal(label, f"holds the share of rank {owner}, and this is rank {self.rank}")
        return core.local_of(state)

    def _from_its_owner(self, label: str, state: DTensor) -> torch.Tensor:
        """A collective. In format version 2, one rank's file has all of a Muon matrix's state."""
        box = [core.local_of(state).cpu()]
        dist.broadcast_object_list(box, int(state.device_mesh.mesh), self._group)
        if box[0].shape != state.shape:
            raise refusal(label, "was saved by a rank that did not have it")
        return box[0]

    def wrap(self, local: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        if cut_of(shape, self.ranks) is None:
            return local
        return dtensor.from_part(local, self._mesh, self._place(shape), tuple(shape))


def refusal(label: str, fault: str) -> ValueError:
    return ValueError(
        f"the optimizer's '{label}' {fault}. Save and load sharded state through "
        "torch.distributed.checkpoint, or as whole tensors, or as one file for each rank"
    )
