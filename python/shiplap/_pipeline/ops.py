"""Transfers as PyTorch ops with gradients, which run eagerly and which Dynamo traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import autograd, core
from . import tickets
from .link import Description, link_to

# Autograd runs an op's backward only if an input needs a gradient, and a receive has no input.
ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


@torch.library.custom_op("shiplap::send", mutates_args=())
def send(
    anchor: Tensor, tensor: Tensor, peer: int, placements: str, differentiable: bool
) -> tuple[Tensor, Tensor]:
    """Gives the token and the ticket."""
    link = link_to(peer, tensor.device)
    transfer = link.send(tensor, placements, differentiable)
    link.see_off()
    return _token(tensor), tickets.assign(tickets.blank(), transfer)


@torch.library.custom_op("shiplap::recv", mutates_args=())
def recv(
    anchor: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    peer: int,
    placements: str,
) -> tuple[Tensor, Tensor]:
    """Gives the tensor and the ticket. For the meta device, the tensor stays where it arrived."""
    tensor, transfer = link_to(peer, device).recv(Description(shape, dtype, placements))
    tensor = tensor if device.type == "meta" else tensor.to(device)
    return tensor, tickets.assign(tickets.blank(), transfer)


@torch.library.custom_op("shiplap::send_gradient", mutates_args=())
def send_gradient(ticket: Tensor, gradient: Tensor, peer: int) -> Tensor:
    """Gives the anchor's gradient."""
    tickets.transfer_of(ticket).answer(gradient)
    return torch.empty_like(ANCHOR)


@torch.library.custom_op("shiplap::recv_gradient", mutates_args=())
def recv_gradient(
    ticket: Tensor, scale: Tensor, shape: Sequence[int], dtype: torch.dtype, peer: int
) -> Tensor:
    """Zeros stand for no gradient. Taking the token's gradient keeps this in the backward graph."""
    gradient = tickets.transfer_of(ticket).await_gradient()
    if gradient is None:
        return scale.new_zeros(shape, dtype=dtype)
    return gradient.to(scale.device, copy=True)


def _token(tensor: Tensor) -> Tensor:
    return tensor.new_zeros((), dtype=torch.float32)


def _fake_ticket() -> Tensor:
    return torch.empty((), dtype=torch.int64, device="cpu")


send.register_fake(lambda anchor, tensor, *_: (_token(tensor), _fake_ticket()))
recv.register_fake(
    lambda anchor, shape, dtype, device, *_: (
        torch.empty(shape, dtype=dtype, device=device),
        _fake_ticket(),
    )
)
send_gradient.register_fake(lambda *_: torch.empty(0, device="cpu"))
recv_gradient.register_fake(
    lambda ticket, scale, shape, dtype, peer: scale.new_empty(shape, dtype=dtype)
)


def _is_real(ticket: Tensor) -> bool:
    return type(ticket) is Tensor


def _note_send(ctx: Any, inputs: Any, output: Any) -> None:
    _, tensor, ctx.peer, _, ctx.differentiable = inputs
    ctx.ticket, ctx.shape, ctx.dtype = output[1], tensor.shape, tensor.dtype


def _send_backward(ctx: Any, scale: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    gradient = None
    if ctx.differentiable and _is_real(ctx.ticket):
        gradient = tickets.transfer_of(ctx.ticket).await_gradient()
    elif ctx.differentiable:
        gradient = recv_gradient(ctx.ticket, scale, ctx.shape, ctx.dtype, ctx.peer)
    if gradient is not None:
        gradient = gradient.to(scale.device) * scale
    return None, gradient, None, None, None


def _note_recv(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.ticket, ctx.peer = output[1], inputs[4]
    ctx.set_materialize_grads(False)


def _recv_backward(ctx: Any, gradient: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    receipt = None
    if gradient is not None:
        receipt = send_gradient(ctx.ticket, gradient, ctx.peer)
    elif _is_real(ctx.ticket):
        tickets.transfer_of(ctx.ticket).forget()
    return receipt, None, None, None, None, None


def answer_when_taken_by_hand(tensor: Tensor, ticket: Tensor, local: Callable[..., Any]) -> None:
    """`autograd.grad` with respect to a received tensor stops just short of its backward.

    `local` gives this rank's shard of a gradient.
    """
    transfer = tickets.transfer_of(ticket)

    def at_gradient(gradient: Tensor | None) -> None:
        def answer_if_owed() -> None:
            if gradient is not None and not transfer.settled:
                transfer.answer(local(gradient))

        autograd.after_backward(answer_if_owed)

    tensor.register_hook(at_gradient)


send.register_autograd(_send_backward, setup_context=_note_send)
recv.register_autograd(_recv_backward, setup_context=_note_recv)
for _op in (send, recv, send_gradient, recv_gradient):
    core.keep_in_order(_op)
