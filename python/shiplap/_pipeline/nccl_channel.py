"""Moves tensors between the GPUs of two ranks, on an NCCL communicator of their own.

An NCCL kernel holds its GPU until the other end's runs, and may hold up every later one, of any
communicator. Three rules keep a transfer from waiting for ever:

- It starts only once its data is there and its receiver has memory for it.
- It has the same place among the collectives of both ranks. So it starts while both programs stand
  still, having issued as many collectives together. Otherwise the channel declines.
- Ranks start their transfers in one order. One starts while both processes hold their turn, and the
  lower rank takes its own first, so no cycle of ranks can wait for each other's turns.
"""

from __future__ import annotations

import contextlib
import datetime
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._runtime import NcclCommunicator, collectives_issued
from .._torch import groups
from . import standstill
from .payload import Payload, bytes_of

# The connection's own tags come first. The two directions use these at the same time.
_TAG_FROM_LOWER, _TAG_FROM_HIGHER = 2, 3
# In place of a count of collectives, from a program that does not stand still.
_MOVING = -1

_turn = threading.Lock()


class NcclChannel:
    """One thread may send while another receives. Both block until the transfer has succeeded."""

    def __init__(
        self, gloo: Any, rank: int, peer: int, device: torch.device, timeout: datetime.timedelta
    ) -> None:
        """`gloo` is a group of the two ranks, the lower first."""
        self._gloo, self._rank, self._peer = gloo, rank, peer
        self._device, self._timeout = device, timeout
        self._other = int(peer > rank)  # The peer's rank within the pair.
        tags = _TAG_FROM_LOWER, _TAG_FROM_HIGHER
        self._send_tag, self._recv_tag = tags if rank < peer else tags[::-1]
        self._stream: Any = None
        self._nccl: NcclCommunicator | None = None

    def send(self, payload: Payload) -> bool:
        """No stream is still writing it. False if the channel declines."""
        tag = self._send_tag
        with self._on_stream(), contextlib.ExitStack() as flight:
            tensor = payload.tensor.to(self._device)
            with standstill.held() as is_held:
                ours = self._shared_collectives() if is_held else _MOVING
                self._tell(ours, tag)
                if self._hear(tag) != ours or not is_held:
                    return False
                self._start("send", tensor, tag, flight)
            payload.has_left.set()
        return True

    def recv(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
        """The memory belongs to the channel's stream, so other streams must record their use."""
        tag = self._recv_tag
        theirs = self._hear(tag)
        hold = standstill.held(lambda: self._shared_collectives() != theirs)
        with self._on_stream(), contextlib.ExitStack() as flight, hold as is_held:
            ours = self._shared_collectives() if is_held else _MOVING
            self._tell(ours, tag)
            if theirs != ours or not is_held:
                return None
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            self._start("recv", tensor, tag, flight)
        return tensor

    def close(self, together: bool) -> None:
        """`together`: the peer is known to close its end too."""
        if self._nccl and together:
            self._nccl.release()
        elif self._nccl:
            self._nccl.leak()

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        """The stream is idle, so a transfer waits for none of the program's kernels."""
        self._stream = self._stream or torch.cuda.Stream(self._device)
        with torch.cuda.stream(self._stream):
            yield

    def _shared_collectives(self) -> int:
        return sum(map(collectives_issued, groups.groups_with(self._peer)))

    def _tell(self, number: int, tag: int) -> None:
        self._gloo.send([torch.tensor([number], device="cpu")], self._other, tag).wait(
            self._timeout
        )

    def _hear(self, tag: int) -> int:
        number = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._gloo.recv([number], self._other, tag).wait(self._timeout)
        return int(number)

    def _start(
        self, kind: str, tensor: torch.Tensor, tag: int, flight: contextlib.ExitStack
    ) -> None:
        sender, receiver = (self._rank, self._peer)[:: 1 if kind == "send" else -1]
        name, is_lower = f"global rank {sender} to {receiver}", self._other == 1
        if not is_lower:
            self._hear(tag)
        with _turn:
            self._tell(0, tag)
            if is_lower:
                self._hear(tag)
            nccl = self._nccl = self._nccl or self._connect(tag)
            flight.enter_context(nccl.transfer(kind, name, bytes_of(tensor), self._other))

    def _connect(self, tag: int) -> NcclCommunicator:
        def broadcast(identifier: torch.Tensor) -> None:
            move = self._gloo.send if self._other else self._gloo.recv
            move([identifier], self._other, tag).wait(self._timeout)

        seconds = self._timeout.total_seconds()
        return NcclCommunicator.join(1 - self._other, 2, self._device, seconds, broadcast)
