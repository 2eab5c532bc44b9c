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


def __getattr__(name: str) -> DeviceMesh | None:
    """`context_mesh` is that of the active `context_parallel`, which only a closure holds.

    Dynamo cannot trace a read of that. It does read a module's attribute, and guards on it.
    """
    if name != "context_mesh":
        raise AttributeError(name)
    attend: Any = torch.nn.functional.scaled_dot_product_attention
    if not is_context_parallel() or attend.__name__ != "inner_fn":
        return None
    return attend.__closure__[attend.__code__.co_freevars.index("device_mesh")].cell_contents


def is_head_tail() -> bool:
    """Whether `context_parallel` has given each rank a chunk from each end of the sequence."""
    if not is_context_parallel():
        return False
    from torch.distributed.tensor.experimental import _attention

    return _attention._cp_options.enable_load_balance
