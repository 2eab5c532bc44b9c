"""A tensor on its way between two ranks."""

from __future__ import annotations

import threading
from typing import Any

import torch


class Payload:
    """It is dense, and belongs on `device`, though it may lie in host memory for now."""

    def __init__(self, tensor: torch.Tensor, device: torch.device | None = None) -> None:
        self.tensor, self.device = tensor, device or tensor.device
        self.staged: torch.Tensor | None = None  # a copy in host memory
        self.has_left = threading.Event()  # NCCL has it, or it is staged
        self._filled: Any = None

    @classmethod
    def copy_of(cls, tensor: torch.Tensor) -> Payload:
        """The caller may overwrite its tensor while the copy travels."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        payload = cls(copy.copy_(tensor.detach()))
        if copy.is_cuda:
            payload._filled = torch.cuda.Event(blocking=True)
            payload._filled.record(torch.cuda.current_stream(copy.device))
        return payload

    def take(self) -> torch.Tensor:
        """The tensor, for use on the current stream."""
        if self.tensor.is_cuda:
            stream = torch.cuda.current_stream(self.device)
            if self._filled:
                stream.wait_event(self._filled)
            self.tensor.record_stream(stream)
        return self.tensor.to(self.device, non_blocking=True)

    def wait(self) -> None:
        """Until the GPU has filled it."""
        if self._filled:
            self._filled.synchronize()

    def on_host(self) -> torch.Tensor:
        """The copy takes a stream of its own, since the program's may be waiting for the peer."""
        if self.staged is None and self.tensor.is_cuda:
            self.wait()
            staged = torch.empty_like(self.tensor, device="cpu")
            with torch.cuda.stream(stream := torch.cuda.Stream(self.device)):
                staged.copy_(self.tensor, non_blocking=True)
                stream.record_event().synchronize()
            self.staged = staged
            self.has_left.set()
        return self.tensor if self.staged is None else self.staged


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
