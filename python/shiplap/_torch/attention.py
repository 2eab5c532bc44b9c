"""PyTorch's private names for capturing attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._C import DispatchKey
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo._trace_wrapped_higher_order_op import ModIndex, mod_index
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing as no_saving_hooks
from torch._functorch.autograd_function import autograd_function_apply as APPLY_FUNCTION
from torch._guards import detect_fake_mode
from torch._higher_order_ops.flex_attention import flex_attention as STOCK_FLEX
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention
from torch.nn.modules import transformer

__all__ = ["APPLY_FUNCTION", "INDEXERS", "STOCK_FLEX", "no_saving_hooks"]

# What Dynamo makes of `table[index]` in a score function.
INDEXERS = (mod_index, ModIndex.apply)
# And of `no_grad`, and of `tensor.data`.
SET_GRAD_ENABLED = torch._C._set_grad_enabled
GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]
# And of autocast, and of a checkpoint.
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
CHECKPOINT = tag_activation_checkpoint
# How `nn.Transformer` and its parts tell that a mask is causal, and stock flex_attention that it
# may run on a device.
CAUSAL_TEST = transformer._detect_is_causal_mask
DEVICE_TEST = flex_attention._validate_device
# The block size of the BlockMask that stands for none.
NO_BLOCKS = 1 << 30

SDPA = torch.ops.aten.scaled_dot_product_attention.default
COMPOSITE = DispatchKey.CompositeImplicitAutograd


def closure_lifting_op(examples: Callable[..., Any]) -> Callable[..., Any]:
    """An op whose score and mask functions Dynamo traces as it does stock flex_attention's.

    `examples` gives its fake results. The stock op would differentiate the score function for
    that, which is slow, and fails on nested indexing.
    """

    class Lifting(HigherOrderOperator):
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return examples(*args, **kwargs)

    op = Lifting("shiplap_flex_attention")
    op.__name__ = STOCK_FLEX.__name__  # Dynamo chooses by name how to trace an op.
    return op


def stock_sdpa(*args: Any, **kwargs: Any) -> Any:
    return SDPA._op_dk(COMPOSITE, *args, **kwargs)


def fake_mode(examples: Sequence[Any]) -> Any:
    return detect_fake_mode(examples)


def trace_to_aten(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Any]
) -> fx.GraphModule:
    """Call it within the fake mode. The nodes of an interpreted graph keep their source lines."""
    with (
        torch.no_grad(),
        torch._C._DisableAutocast(),
        enable_python_dispatcher(),
        traceback.preserve_node_meta(),
    ):
        return make_fx(function, dict(decompositions))(*fakes)


def functional(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its trace has no op that writes in place."""
    run = dispatch_functionalize(function, FunctionalTensorMode())
    return lambda *args: run(*args)


def out_of_place(op: Any) -> Any:
    """`aten.add.Tensor` for `aten.add_.Tensor`, and None for an op that is not in place."""
    if not isinstance(op, OpOverload) or not op._opname.endswith("_") or not op._schema.is_mutable:
        return None
    return getattr(getattr(torch.ops.aten, op._opname[:-1], None), op._overloadname, None)


def shard_of(shape: Sequence[Any], mesh: Any, placements: Sequence[Any]) -> tuple[Any, Any]:
    """The shape and the first position of this rank's part of a DTensor."""
    sizes, firsts = list(shape), [0] * len(shape)
    for axis, placement in enumerate(placements):
        if placement.is_shard():
            size, ranks = sizes[placement.dim], mesh.size(axis)
            chunk = (size + ranks - 1) // ranks
            first = min(size, chunk * mesh.get_local_rank(axis))
            firsts[placement.dim] += first
            sizes[placement.dim] = min(chunk, size - first)
    return sizes, firsts
