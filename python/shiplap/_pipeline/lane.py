"""Moves tensors between the GPUs of two ranks, on an NCCL communicator of their own.

An NCCL kernel holds its GPU until the other end's runs, and any call that synchronises the device
waits for it. So a transfer starts only once its data is there and its receiver has memory for it:
it can then end whatever else the two programs do.

Ranks must also start their transfers in one order, across communicators too. A transfer starts
while both processes hold their turn, and the lower rank takes its own first. That orders all the
transfers of a job, and no cycle of ranks can wait for each other's turns.
"""

from __future__ import annotations

import contextlib
import datetime
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._runtime import NcclCommunicator

# The wire's own tags come first. The two directions use these at the same time.
_TAG_FROM_LOWER, _TAG_FROM_HIGHER = 2, 3

_turn = threading.Lock()


class Lane:
    """One thread may send while another receives. Both block until the transfer has succeeded."""

    def __init__(
        self, gloo: Any, rank: int, peer: int, device: torch.device, timeout: datetime.timedelta
    ) -> None:
        """`gloo` is a group of the two ranks, the lower first."""
        self._gloo, self._rank, self._peer = gloo, rank, peer
        self._device, self._timeout = device, timeout
        self._other = int(peer > rank)  # The peer's rank within the pair.
        self._stream: Any = None
        self._nccl: NcclCommunicator | None = None

    def send(self, tensor: torch.Tensor) -> None:
        """The tensor is dense, and no stream is still writing it."""
        with self._on_stream():
            self._transfer("send", tensor.to(self._device))

    def recv(self, shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        """The memory belongs to the lane's stream, so other streams must record their use."""
        with self._on_stream():
            tensor = torch.empty(shape, dtype=dtype, device=self._device)
            self._transfer("recv", tensor)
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
        if self._device.type != "cuda":
            yield
            return
        self._stream = self._stream or torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def _transfer(self, kind: str, tensor: torch.Tensor) -> None:
        if not tensor.numel():
            return
        sender, receiver = (self._rank, self._peer)[:: 1 if kind == "send" else -1]
        tag = _TAG_FROM_LOWER if sender < receiver else _TAG_FROM_HIGHER
        name = f"global rank {sender} to {receiver}"
        with contextlib.ExitStack() as flight, self._in_turn(tag):
            nccl = self._nccl = self._nccl or self._connect(tag)
            flight.enter_context(nccl.transfer(kind, name, bytes_of(tensor), self._other))

    @contextlib.contextmanager
    def _in_turn(self, tag: int) -> Iterator[None]:
        signal, is_lower = torch.zeros(1, dtype=torch.uint8, device="cpu"), self._other == 1
        if not is_lower:
            self._gloo.recv([signal], self._other, tag).wait(self._timeout)
        with _turn:
            self._gloo.send([signal], self._other, tag).wait(self._timeout)
            if is_lower:
                self._gloo.recv([signal], self._other, tag).wait(self._timeout)
            yield

    def _connect(self, tag: int) -> NcclCommunicator:
        def broadcast(identifier: torch.Tensor) -> None:
            move = self._gloo.send if self._other else self._gloo.recv
            move([identifier], self._other, tag).wait(self._timeout)

        seconds = self._timeout.total_seconds()
        return NcclCommunicator.join(1 - self._other, 2, self._device, seconds, broadcast)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
