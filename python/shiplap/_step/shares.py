"""Which part of each parameter a rank updates, and how its state looks to a checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

from .._torch import dtensor


@dataclasses.dataclass(frozen=True)
class Share:
    """One rank owns the whole parameter, or else `dim` is cut as `torch.chunk` cuts it."""

    shape: tuple[int, ...]
    rank: int
    ranks: int
    owner: int | None = None
    dim: int = 0

    @property
    def chunk(self) -> int:
        return -(-self.shape[self.dim] // self.ranks)

    @property
    def start(self) -> int:
        return min(self.rank * self.chunk, self.shape[self.dim])

    @property
    def length(self) -> int:
        return min(self.chunk, self.shape[self.dim] - self.start)

    @property
    def outer(self) -> int:
        """How many runs of elements each rank's part has."""
        return math.prod(self.shape[: self.dim])

    @property
    def width(self) -> int:
        """The elements of each rank's part, with padding; or those that the owner has."""
        return math.prod(self.shape if self.owner is not None else self.along(self.chunk))

    @property
    def local_shape(self) -> tuple[int, ...]:
        if self.owner is None:
            return self.along(self.length)
        return self.shape if self.owner == self.rank else (0,)

    def along(self, size: int) -> tuple[int, ...]:
        return (*self.shape[: self.dim], size, *self.shape[self.dim + 1 :])

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        if self.owner is None:
            return whole.narrow(self.dim, self.start, self.length)
        return whole if self.owner == self.rank else whole.new_empty(0)


class Shares(dict[str, Share]):
    """By the parameters' names. All ranks that `add` the same ones get the same owners."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank, self.ranks, self._loads = rank, ranks, [0] * ranks

    def add(self, parameters: Mapping[str, tuple[torch.Tensor, bool]]) -> None:
        """With each parameter comes whether it must stay whole."""
        for name in sorted(parameters, key=lambda name: -parameters[name][0].numel()):
            parameter, stays_whole = parameters[name]
            shape = tuple(parameter.shape)
            if name in self and self[name].shape == shape:
                continue
            if stays_whole or not shape:
                owner = self._loads.index(min(self._loads))
                self._loads[owner] += parameter.numel()
                self[name] = Share(shape, self.rank, self.ranks, owner)
                continue
            even = (dim for dim, size in enumerate(shape) if size % self.ranks == 0)
            dim = next(even, shape.index(max(shape)))
            self[name] = Share(shape, self.rank, self.ranks, dim=dim)


class Meshes:
    """Turns a rank's part into a DTensor."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._all = DeviceMesh.from_group(group, device.type)
        ranks = dist.get_process_group_ranks(group)
        self._of_one = functools.cache(lambda owner: dtensor.mesh_of_one(device, ranks[owner]))

    def _place(self, share: Share) -> tuple[DeviceMesh, tuple[Any, ...]]:
        if share.owner is None:
            return self._all, (Shard(share.dim),)
        return self._of_one(share.owner), (Replicate(),)

    def wrap(self, share: Share, local: torch.Tensor) -> DTensor:
        return dtensor.from_part(local, *self._place(share), share.shape)

    def fits(self, share: Share, tensor: DTensor) -> bool:
        mesh, placements = self._place(share)
        same_ranks = tensor.device_mesh.mesh.tolist() == mesh.mesh.tolist()
        return same_ranks and tensor.placements == placements
