"""Pairs each tensor that crosses between two ranks with exactly one answer: its gradient, or none.

Tensors are numbered, so the two ranks may run their backward passes in different orders. Nothing
tells the receiver that a tensor will never get a gradient, so it answers "none" when that is
certain, or when not answering is a certain deadlock:

- the tensor's autograd graph is freed, or the process is done with the group;
- the sender waits for the answer, while the receiver waits for the sender.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .._runtime import CommunicationError, collectives_issued
from . import standstill
from .connection import Header, PeerConnection
from .payload import Payload


@dataclass(frozen=True)
class Description:
    """What both ranks must agree on. `placements` is empty for a plain tensor."""

    shape: Sequence[int]
    dtype: torch.dtype
    placements: str

    def matches(self, other: Description) -> bool:
        placed = {self.placements, other.placements} - {""}
        return (*self.shape, self.dtype) == (*other.shape, other.dtype) and len(placed) < 2

    def __str__(self) -> str:
        text = f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"
        return f"a shard {text} placed ({self.placements})" if self.placements else text


@dataclass(eq=False)
class Transfer:
    """One tensor's crossing, as one of the two ranks sees it."""

    link: Link
    number: int
    outgoing: bool
    settled: bool  # The answer has been given or has come, or none is due.
    gradient: Payload | None = None
    refusal: str = ""
    answered_none: bool = False

    def answer(self, gradient: torch.Tensor) -> None:
        self.link.answer(self, gradient)
        self.link.see_off()

    def await_gradient(self) -> torch.Tensor | None:
        return self.link.gradient(self)

    def forget(self) -> None:
        self.link.forget(self)


class Link:
    def __init__(self, group: Any, peer: int, device: torch.device) -> None:
        self.peer, self.rank = peer, group.rank()
        self._changed = threading.Condition()
        self._numbers = itertools.count()
        self._inbox: collections.deque[tuple[Header, Payload]] = collections.deque()
        self._awaited: dict[int, Transfer] = {}  # sent, and not yet answered
        self._owed: dict[int, Transfer] = {}  # received, and not yet answered
        # What the peer is blocked on, and how many collectives it had issued by then.
        self._wanted: tuple[int, int] | None = None
        self._end = ""
        self._connection = PeerConnection(group, peer, device, self)

    def send(self, tensor: torch.Tensor, placements: str, differentiable: bool) -> Transfer:
        payload = Payload.copy_of(tensor)
        with self._changed:
            if self._end:
                raise self._error("cannot send to", self._end)
            transfer = Transfer(self, next(self._numbers), True, settled=not differentiable)
            if differentiable:
                self._awaited[transfer.number] = transfer
            details = {"placements": placements, "differentiable": differentiable}
            self._connection.post({"kind": "tensor", "number": transfer.number, **details}, payload)
        return transfer

    def see_off(self) -> None:
        """Must follow `send` and `answer` before the program goes on to anything that may block."""
        self._connection.see_off()

    def recv(self, expected: Description) -> tuple[torch.Tensor, Transfer]:
        def has_arrived() -> bool:
            if not self._inbox and self._wanted:
                self._answer_none(self._wanted[0])
            return bool(self._inbox)

        with standstill.waiting(), self._changed:
            self._wait(has_arrived, f"received no {expected} from")
            header, payload = self._inbox.popleft()
            number = header["number"]
            sent = Description(payload.tensor.shape, payload.tensor.dtype, header["placements"])
            if not sent.matches(expected):
                cause = f"rank {self.rank} expected {expected} from rank {self.peer}"
                cause += f", which sent {sent}"
                self._connection.post_urgently(
                    {"kind": "answer", "number": number, "refusal": cause}
                )
                raise CommunicationError(cause)
            transfer = Transfer(self, number, False, settled=not header["differentiable"])
            if not transfer.settled:
                self._owed[number] = transfer
        return payload.take(), transfer

    def answer(self, transfer: Transfer, gradient: torch.Tensor) -> None:
        """The same gradient may be given again, as taking gradients by hand does."""
        with self._changed:
            if not transfer.settled:
                transfer.gradient, transfer.settled = Payload.copy_of(gradient), True
                del self._owed[transfer.number]
                self._connection.post(
                    {"kind": "answer", "number": transfer.number}, transfer.gradient
                )
                return
        if transfer.answered_none:
            raise self._error(
                "has a gradient too late for",
                "that rank was told there is none, because it waited for it while this one waited "
                "for that rank. Run this backward pass before the next receive or collective",
            )
        if transfer.gradient and not _same(transfer.gradient.take(), gradient):
            raise self._error(
                "has a second, different gradient for",
                "a received tensor is answered once. Add the losses up and run one backward pass",
            )

    def gradient(self, transfer: Transfer) -> torch.Tensor | None:
        """Waits for the answer. It is kept for further backward passes through the same graph."""
        with standstill.waiting(), self._changed:
            if not transfer.settled:
                issued = collectives_issued(dist.group.WORLD)
                self._connection.post({"kind": "want", "number": transfer.number, "issued": issued})
                self._wait(lambda: transfer.settled, "received no gradient from")
        if transfer.refusal:
            raise CommunicationError(transfer.refusal)
        return transfer.gradient.take() if transfer.gradient else None

    def forget(self, transfer: Transfer) -> None:
        """No backward pass can reach the transfer any more."""
        with self._changed:
            if transfer.outgoing:
                self._awaited.pop(transfer.number, None)
            else:
                self._answer_none(transfer.number)

    def arrived(self, header: Header, payload: Payload | None) -> None:
        with self._changed:
            if header["kind"] == "want":
                self._wanted = header["number"], header["issued"]
            elif header["kind"] == "tensor" and payload:
                self._inbox.append((header, payload))
                self._wanted = None
            elif transfer := self._awaited.pop(header["number"], None):
                transfer.gradient, transfer.refusal = payload, header.get("refusal", "")
                transfer.settled = True
            self._changed.notify_all()

    def idle(self) -> None:
        with self._changed:
            group, wanted = dist.group.WORLD, self._wanted
            if group and wanted and collectives_issued(group) > wanted[1]:
                self._answer_none(wanted[0])

    def leaving(self) -> None:
        with self._changed:
            for number in list(self._owed):
                self._answer_none(number)

    def ended(self, reason: str) -> None:
        with self._changed:
            self._end = self._end or reason
            self._changed.notify_all()

    def _answer_none(self, number: int) -> None:
        if transfer := self._owed.pop(number, None):
            transfer.settled = transfer.answered_none = True
            self._connection.post_urgently({"kind": "answer", "number": number})

    def _wait(self, is_ready: Callable[[], bool], failure: str) -> None:
        seconds = self._connection.timeout.total_seconds()
        if not self._changed.wait_for(lambda: is_ready() or self._end, seconds):
            raise self._error(failure, f"the group's timeout of {seconds:g} s has passed")
        if not is_ready():
            raise self._error(failure, self._end)

    def _error(self, failure: str, cause: str) -> CommunicationError:
        return CommunicationError(f"rank {self.rank} {failure} rank {self.peer}: {cause}")


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Equal but for the rounding that another order of summation brings."""
    if not first.numel():
        return True
    slack = 16 * torch.finfo(first.dtype).eps * float(first.abs().nan_to_num(0, 0).max())
    return torch.allclose(first, second, rtol=0, atol=slack, equal_nan=True)


_links: dict[int, Link] = {}
_linked_group: Any = lambda: None


def link_to(peer: int, device: torch.device) -> Link:
    """`peer` is a rank of the default process group.

    The first call for a peer chooses the link's GPU: `device`, or else the current one.
    """
    global _linked_group
    group = dist.group.WORLD
    if group is None:
        raise RuntimeError("send and recv need torch.distributed.init_process_group first")
    if not 0 <= peer < group.size() or peer == group.rank():
        raise ValueError(
            f"rank {group.rank()} cannot exchange tensors with rank {peer}: "
            f"the peer must be another of the {group.size()} ranks"
        )
    if _linked_group() is not group:
        _links.clear()
        _linked_group = weakref.ref(group)
    if peer not in _links:
        _links[peer] = Link(group, peer, _gpu_for(device))
    return _links[peer]


def _gpu_for(device: torch.device) -> torch.device:
    if device.type == "cuda" and device.index is not None:
        return device
    return torch.device("cuda", torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
