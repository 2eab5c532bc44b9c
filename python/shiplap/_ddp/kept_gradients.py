"""Frees the buckets' memory when the program keeps a `.grad` after its step."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from .._torch import autograd, core
from .bucket_memory import BucketMemory, Memory


class KeptGradients:
    """A `.grad` is a view of a large buffer, which it would keep alive. So one that has outlived
    its step is moved to memory of its own, as are that parameter's later gradients.

    A view that the program has taken of a `.grad` cannot be found, and so cannot be moved. While
    such views keep several old buffers alive, every gradient gets memory of its own.
    """

    def __init__(self) -> None:
        self._handed_out: dict[str, weakref.ref[torch.Tensor]] = {}
        self._outlived: set[str] = set()
        self._given_up: list[Any] = []  # weak references to the buffers that views have kept

    def hand_out(self, buffers: BucketMemory) -> None:
        """Call it when a synchronised pass has made every gradient final."""
        gradients = buffers.gradients()
        self._given_up = [storage for storage in self._given_up if not storage.expired()]
        is_piling_up = len(self._given_up) > 1
        for name in gradients if is_piling_up else self._outlived & gradients.keys():
            if buffers.holds(name):
                _move(gradients[name])
        self._handed_out = {name: weakref.ref(gradient) for name, gradient in gradients.items()}

    def move_out(self, parameters: Mapping[str, Any], spare: Memory) -> None:
        """Call it before a pass reuses the last pass's buffers."""
        if not self._handed_out:
            return
        storages, self._outlived = set(map(autograd.storage_id, spare.values())), set()
        for name, reference in self._handed_out.items():
            gradient, current = reference(), getattr(parameters.get(name), "grad", None)
            if gradient is not None and gradient is not core.local_of(current):  # type: ignore[arg-type]
                self._outlived.add(name)
                # One that is held cannot move, as another library may have its address.
                if autograd.storage_id(gradient) in storages and not autograd.is_held(gradient):
                    _move(gradient)
        self._handed_out = {}

    def watch(self, buffers: BucketMemory) -> None:
        self._given_up += buffers.given_up


def _move(gradient: torch.Tensor) -> None:
    gradient.data = gradient.detach().clone()
