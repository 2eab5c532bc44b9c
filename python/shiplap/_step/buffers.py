"""Tells whether a rank's buffers have changed since all ranks last had the same."""

from __future__ import annotations

import torch
from torch import nn


class BufferWatch:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._copies: list[torch.Tensor] | None = None

    def note_shared(self) -> None:
        buffers = list(self._model.buffers())
        is_comparable = all(buffer.is_cpu and not buffer.is_sparse for buffer in buffers)
        self._copies = [buffer.detach().clone() for buffer in buffers] if is_comparable else None

    def may_differ(self) -> bool:
        """Only the elements show a collective, or a write to `.data`. The host never waits to read
        a GPU's, so those count as changed."""
        buffers = list(self._model.buffers())
        if self._copies is None or len(buffers) != len(self._copies):
            return bool(buffers)
        return not all(now.is_cpu and now.equal(old) for now, old in zip(buffers, self._copies))
