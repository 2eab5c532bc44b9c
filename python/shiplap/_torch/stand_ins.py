"""Lets a Python tensor have another body for a while, which C++ code sees too."""

from __future__ import annotations

from typing import TypeVar

import torch

_Subclass = TypeVar("_Subclass", bound=torch.Tensor)


def make(kind: type[_Subclass], like: torch.Tensor, refusal: str) -> _Subclass:
    """A tensor with no memory, whose ops all go to its `__torch_dispatch__`. Code that asks for the
    memory gets the `refusal` as an error. Its gradient is passed on to `like`."""

    def pass_on(_: torch.Tensor) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            gradient, stand_in.grad = stand_in.grad, None
        like.backward(gradient)

    with torch._C.DisableTorchFunctionSubclass():
        stand_in = torch.Tensor._make_wrapper_subclass(
            kind, like.shape, like.stride(), dtype=like.dtype, device=like.device
        )
        stand_in.requires_grad_().register_post_accumulate_grad_hook(pass_on)
        torch._C._set_storage_access_error_msg(stand_in, refusal)
    return stand_in


def swap_bodies(first: torch.Tensor, second: torch.Tensor) -> None:
    """Each keeps its identity, class and attributes. It raises a RuntimeError if C++ code has a
    weak reference to either, as autocast's cache of weights does."""
    torch._C._swap_tensor_impl(first, second)
