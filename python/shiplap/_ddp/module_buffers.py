"""Brings the root's buffers to the other ranks in backward, for their next forward pass.

Until then each rank reads what its own forward pass wrote, as under PyTorch's wrapper.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._distributed import state
from .._lower.boundary import send_to
from .._runtime import Communicator
from .._torch import core

_LARGE = 1 << 18  # elements. Smaller buffers are joined, to be handled by a few kernels.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Sent(NamedTuple):
    """A buffer as it was when the broadcast began."""

    name: str
    tensor: torch.Tensor
    marks: tuple[Any, ...]


def _marks_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return core.version_of(tensor), core.local_of(tensor).shape, tensor.dtype, tensor.device


def _bits(flat: torch.Tensor) -> torch.Tensor:
    """The elements as integers, so that a NaN equals itself."""
    return flat.view(_WORDS.get(flat.element_size(), torch.int64))


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return core.local_of(tensor).data.reshape(-1)


class RootBuffers:
    """Making it starts the broadcast of the root's buffers."""

    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        buffers: Mapping[str, torch.Tensor],
        root: int,
        is_root: bool,
    ) -> None:
        groups: dict[Any, list[_Sent]] = defaultdict(list)
        for name, tensor in buffers.items():
            if count := core.local_of(tensor).numel():
                kind = name if count >= _LARGE or tensor.device != device else tensor.dtype
                groups[kind].append(_Sent(name, tensor, _marks_of(tensor)))
        self._groups = list(groups.values())
        # Ranks other than the root keep a copy, to tell later whether the program wrote a buffer.
        join = lambda flats: flats[0] if is_root and len(flats) == 1 else torch.cat(flats)
        self._own = [join([_flat(sent.tensor) for sent in group]) for group in self._groups]
        self._broadcast = state.Broadcast(communicator, device, self._own, root, is_root)
        self._arrived: list[tuple[list[_Sent], torch.Tensor, torch.Tensor]] = []

    def cancel(self) -> None:
        self._broadcast.cancel()

    def finish(self) -> RootBuffers | None:
        """Waits for the broadcast. Gives None if it has brought nothing new."""
        for group, own, roots in zip(self._groups, self._own, self._broadcast.received()):
            roots = roots.to(own.device)
            # Only a CPU compares them, since on a GPU the host would have to wait for the result.
            if not (own.is_cpu and torch.equal(_bits(own), _bits(roots))):
                self._arrived.append((group, own, roots))
        self._own = []
        return self if self._arrived else None

    def next_values(self, buffers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """What the next forward pass starts from: the root's value, unless the program has written
        the buffer in between. The elements are compared too, because a collective or a write to
        `.data` leaves a tensor's version as it was."""
        values = {}
        for group, own, roots in self._arrived:
            if own.is_cuda:
                for tensor in (own, roots):
                    tensor.record_stream(torch.cuda.current_stream(own.device))
            counts = [sent.marks[1].numel() for sent in group]
            same = [
                buffers.get(sent.name) is sent.tensor and _marks_of(sent.tensor) == sent.marks
                for sent in group
            ]
            parts = zip(group, same, own.split(counts))
            now = torch.cat(
                [_flat(sent.tensor) if is_same else old for sent, is_same, old in parts]
            )
            merged = _unless_written(_bits(roots), _bits(own), _bits(now), counts)
            for sent, is_same, value in zip(group, same, merged.view(own.dtype).split(counts)):
                if is_same:
                    values[sent.name] = value.view(sent.marks[1])
        return values


def _unless_written(
    roots: torch.Tensor, before: torch.Tensor, now: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    """For each buffer, its part of `roots` if `now` has what `before` had, and else of `now`."""
    if now.is_cpu and torch.equal(now, before):
        return roots
    differs = now != before
    if len(counts) == 1:
        return torch.where(differs.any(), now, roots)
    words = send_to(now.device, torch.tensor(counts, device="cpu") * (len(now) // sum(counts)))
    owners = torch.repeat_interleave(words, output_size=len(now))
    changes = torch.zeros_like(words).index_add_(0, owners, differs.long())
    return torch.where(changes[owners] > 0, now, roots)
