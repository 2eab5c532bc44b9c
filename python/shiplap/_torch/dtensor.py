"""PyTorch's private names for DTensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from . import dynamo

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


class _RandomOps(set[Any]):
    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) and not _infers_shapes_for_shiplap()


def _infers_shapes_for_shiplap() -> bool:
    in_aot = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
    return not in_aot and dynamo.traces_for_shiplap()


def let_dynamo_trace_random_ops() -> None:
    """Some releases move the real generator even for fake tensors, which fails."""
    if not hasattr(torch._prims.rng_prims, "run_dtensor_rng_op"):
        dispatcher = DTensor._op_dispatcher
        dispatcher._random_ops = _RandomOps(dispatcher._random_ops)
