"""Lowers transfers to `lap.send_start` and `lap.recv_start`, and performs them when a module runs.

Tickets stay on the host. No pass reorders communication, so the n-th transfer that a module starts
is the n-th that was lowered, and that tells the communicator which ticket it concerns.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .._ir import TensorType, Value, i32
from .._lower.boundary import Drawn, Slot
from .._lower.collectives import communicate
from .._lower.context import Context
from .._lower.registry import LOWERINGS, lowers
from .._runtime import Collective, Communicator
from .._support.errors import Unsupported
from .._torch import core
from . import ops, tickets  # noqa: F401
from .link import Description, Link, link_to

_GROUP = "pipeline"

# Takes the ticket and the tensor to send or to fill. One that sends gives its link.
Action = Callable[[torch.Tensor, torch.Tensor], Link | None]


class _Ticket(Drawn):
    def draw(self) -> torch.Tensor:
        return tickets.blank()


@dataclass
class _Transfers:
    """A program's transfers, in order."""

    steps: list[tuple[Slot, TensorType, Action]] = field(default_factory=list)

    def __call__(self, slots: Mapping[str, Any], evaluate: Callable[[Any], int]) -> _Communicator:
        return _Communicator(
            [
                (slots[slot.kind][slot.index], TensorType(map(evaluate, t.shape), t.dtype), action)
                for slot, t, action in self.steps
            ]
        )


class _Communicator(Communicator):
    """For one run. What is received arrives in the background, so all its work is in the wait."""

    def __init__(self, steps: list[tuple[torch.Tensor, TensorType, Action]]) -> None:
        self._steps = iter(steps)
        self._receives: list[Callable[[], object]] = []
        self._received = 0

    def start(self, collective: Collective) -> Link | int | None:
        """A receive's handle is the number of them that must be done before its wait returns."""
        ticket, type, action = next(self._steps)
        if collective.input is not None:
            return action(ticket, collective.input.view(type.dtype).view(type.shape))
        target = collective.output
        assert target is not None
        self._receives.append(lambda: action(ticket, target.view(type.dtype).view(type.shape)))
        return len(self._receives)

    def wait(self, handle: Link | int) -> None:
        if isinstance(handle, Link):
            return handle.see_off()
        while self._received < handle:
            self._receives[self._received]()
            self._received += 1


def _transfer(
    ctx: Context, what: Value | TensorType, peer: int, ticket: Slot, action: Action
) -> list[Value]:
    """Sends a value, or receives one of a type."""
    transfers = ctx.lowered.communicators.setdefault(_GROUP, _Transfers())
    assert isinstance(transfers, _Transfers)
    transfers.steps.append((ticket, TensorType(what.shape, what.dtype), action))
    if isinstance(what, Value):
        return communicate(ctx, "send", [what], [], _GROUP, {"peer": i32(peer)})
    return communicate(ctx, "recv", [], [what], _GROUP, {"peer": i32(peer)})


def _new_ticket(ctx: Context) -> Slot:
    ctx.lowered.held.append(_Ticket())
    return Slot("held", len(ctx.lowered.held) - 1)


def _slot_of(ctx: Context, ticket: Value | Slot) -> Slot:
    if isinstance(ticket, Slot):
        return ticket
    return ctx.lowered.inputs[[a.value for a in ctx.function.arguments].index(ticket)]


@lowers(core.ordered_call())
def _in_order(ctx: Context, token: Value, op: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """The IR keeps communication in order by itself, so the token only passes through."""
    if getattr(op, "namespace", None) != "shiplap" or op not in LOWERINGS:
        raise Unsupported("Shiplap has no kernel for it")
    return [token, *LOWERINGS[op](ctx, *args, **kwargs)]


@lowers(torch.ops.shiplap.send)
def _send(
    ctx: Context, anchor: Value, source: Value, peer: int, placements: str, differentiable: bool
) -> list[Any]:
    def send(ticket: torch.Tensor, tensor: torch.Tensor) -> Link:
        link = link_to(peer, tensor.device)
        tickets.assign(ticket, link.send(tensor, placements, differentiable))
        return link

    _transfer(ctx, source, peer, ticket := _new_ticket(ctx), send)
    return [ctx.full([], 0, torch.float32), ticket]


@lowers(torch.ops.shiplap.recv)
def _recv(
    ctx: Context, anchor: Value, shape: Any, dtype: Any, device: Any, peer: int, placements: str
) -> list[Any]:
    def recv(ticket: torch.Tensor, target: torch.Tensor) -> None:
        link = link_to(peer, target.device)
        tensor, transfer = link.recv(Description(target.shape, dtype, placements))
        tickets.assign(ticket, transfer)
        target.copy_(tensor)

    ticket = _new_ticket(ctx)
    return [*_transfer(ctx, TensorType(shape, dtype), peer, ticket, recv), ticket]


@lowers(torch.ops.shiplap.send_gradient)
def _send_gradient(ctx: Context, ticket: Value | Slot, gradient: Value, peer: int) -> list[Any]:
    def send(ticket: torch.Tensor, tensor: torch.Tensor) -> Link:
        transfer = tickets.transfer_of(ticket)
        transfer.link.answer(transfer, tensor)
        return transfer.link

    _transfer(ctx, gradient, peer, _slot_of(ctx, ticket), send)
    return [ctx.full([0], 0, torch.float32)]


@lowers(torch.ops.shiplap.recv_gradient)
def _recv_gradient(
    ctx: Context, ticket: Value | Slot, scale: Value, shape: Any, dtype: Any, peer: int
) -> list[Any]:
    def recv(ticket: torch.Tensor, target: torch.Tensor) -> None:
        gradient = tickets.transfer_of(ticket).await_gradient()
        if gradient is None:
            target.zero_()
        else:
            target.copy_(gradient)

    return _transfer(ctx, TensorType(shape, dtype), peer, _slot_of(ctx, ticket), recv)
