"""PyTorch's private names for DTensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

_FLASH_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention.default


def sharded_like(model: Any, local: torch.Tensor) -> DTensor:
    """A DTensor of the model's shape and placements. Autograd knows nothing of this step."""
    meta = model._spec.tensor_meta._replace(dtype=local.dtype)
    spec = type(model._spec)(model.device_mesh, model.placements, meta)
    return type(model)(local, spec, requires_grad=False)


def from_part(
    local: torch.Tensor, mesh: DeviceMesh, placements: tuple[Any, ...], shape: tuple[int, ...]
) -> DTensor:
    """Unlike `DTensor.from_local`, it holds `local` itself, and no view of it."""
    whole = torch.empty(shape, device="meta")
    spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), local.dtype))
    return DTensor(local, spec, requires_grad=False)


def is_context_parallel() -> bool:
    """Whether PyTorch's `context_parallel` has taken over SDPA."""
    return _FLASH_ATTENTION in DTensor._op_dispatcher._custom_op_handlers
