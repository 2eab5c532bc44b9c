"""The memory of a plan's buckets, in which the parameters' gradients lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .. import _runtime
from .._distributed.plan import Plan
from .._torch import autograd, core

Memory = dict[torch.dtype, torch.Tensor]


class BucketMemory:
    """One buffer for each dtype, for one backward pass."""

    def __init__(self, plan: Plan, parameters: Mapping[str, Any], spare: Memory) -> None:
        """Empties `spare`. Reuses each of its buffers unless some tensor other than a `.grad` in
        its own slot still uses that memory."""
        self._offsets, self._parameters = plan.offsets, parameters
        self.memory: Memory = dict(spare)
        spare.clear()
        self._types = plan.types
        self.given_up: list[Any] = []  # weak references to the buffers that were not reused
        placed = Counter(plan.types[name].dtype for name in plan.offsets if self.holds(name))
        for dtype, count in plan.elements.items():
            if dtype in self.memory and autograd.users_of(self.memory[dtype]) == 1 + placed[dtype]:
                continue
            if dtype in self.memory:
                self.given_up.append(core.storage_of(self.memory.pop(dtype)))
            device = next(iter(parameters.values())).device
            fresh = _runtime.memory.allocate(count * dtype.itemsize, device)
            self.memory[dtype] = fresh.view(dtype).zero_().data

    def slot(self, name: str, memory: Memory | None = None) -> torch.Tensor:
        """The gradient's place in its buffer. Autograd does not take it for a view."""
        local = core.local_of(self._parameters[name])
        whole = (memory or self.memory)[self._types[name].dtype]
        return whole.as_strided(local.shape, _dense_strides(local), self._offsets[name]).data

    def compressed(self, dtype: torch.dtype | None) -> Memory:
        """Buffers of the same lengths in `dtype`, in which the buckets travel."""
        return {
            own: memory if dtype in (None, own) else torch.empty_like(memory, dtype=dtype)
            for own, memory in self.memory.items()
        }

    def holds(self, name: str) -> bool:
        """Whether the parameter's gradient lies in its slot."""
        parameter = self._parameters[name]
        dtype = self._types[name].dtype
        memory, gradient = self.memory.get(dtype), parameter.grad
        if memory is None or gradient is None or gradient.layout != torch.strided:
            return False
        local, gradient = core.local_of(parameter), core.local_of(gradient)
        if local.is_contiguous():
            has_order = gradient.is_contiguous()
        else:
            has_order = gradient.stride() == _dense_strides(local)
        return bool(
            has_order
            and (gradient.shape, gradient.dtype) == (local.shape, dtype)
            and autograd.storage_id(gradient) == autograd.storage_id(memory)
            and gradient.storage_offset() == self._offsets[name]
        )

    def gradients(self) -> dict[str, torch.Tensor]:
        """Each `.grad` that is not None. For a DTensor, its local shard."""
        found = ((name, self._parameters[name].grad) for name in self._offsets)
        return {name: core.local_of(gradient) for name, gradient in found if gradient is not None}

    def movable(self) -> set[str]:
        """The gradients that lie elsewhere, in memory that nothing but gradients uses."""
        gradients = {name: self._parameters[name].grad for name in self._offsets}
        gradients = {name: g for name, g in gradients.items() if is_plain(g)}
        users = Counter(map(autograd.storage_id, gradients.values()))
        return {
            name
            for name, gradient in gradients.items()
            if autograd.users_of(gradient) == users[autograd.storage_id(gradient)]
            and not self.holds(name)
        }


def gradient_dtype(parameter: torch.Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def gradient_layouts(parameters: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For a plan: meta tensors with the shapes and dtypes of the local gradients."""
    with core.real_tensors():
        return {
            name: torch.empty(core.local_of(p).shape, dtype=gradient_dtype(p), device="meta")
            for name, p in parameters.items()
        }


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def is_plain(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.layout == torch.strided and not isinstance(tensor, DTensor)
