"""Gives every rank one rank's parameters or buffers."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from .._runtime import Collective, Communicator, ProcessGroupCommunicator
from .._torch import autograd, core
from .agreement import digest
from .control import Control
from .flight import Flight

_BATCH_BYTES = 64 << 20


class Broadcast:
    """Making it starts the broadcast. Autograd does not see the tensors change."""

    @torch.no_grad()
    def __init__(
        self,
        communicator: Communicator,
        device: torch.device,
        tensors: list[torch.Tensor],
        root: int,
        is_root: bool,
    ) -> None:
        self._flight: Flight | None = None
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
        if not tensors:
            return
        targets = [core.local_of(tensor).data for tensor in tensors]
        ends = list(itertools.accumulate(-(-target.nbytes // 16) * 16 for target in targets))
        packed = torch.zeros(ends[-1], dtype=torch.uint8, device=device)
        for begin, target in zip([0, *ends], targets):
            part = packed[begin : begin + target.nbytes].view(target.dtype).view(target.shape)
            if is_root:
                part.copy_(target)
            else:
                self._pairs.append((part, target))
        message = Collective("broadcast", "module state", packed, packed, peer=root)
        self._flight = Flight(communicator, message, is_shown=False)

    def received(self) -> list[torch.Tensor]:
        """Waits for the root's tensors, and leaves this rank's as they are. The root gets none."""
        if self._flight:
            self._flight.finish()
        return [part for part, _ in self._pairs]

    def finish(self) -> None:
        for part, (_, target) in zip(self.received(), self._pairs):
            overwrite(target, part)

    def cancel(self) -> None:
        if self._flight:
            self._flight.cancel()


def overwrite(target: torch.Tensor, source: torch.Tensor) -> None:
    if 0 in target.stride():  # A dimension that only repeats is written once.
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target, source = target[once], source[once]
    target.copy_(source)


@torch.no_grad()
def renew_shared_buffers(module: nn.Module, names: Collection[str]) -> None:
    """Replaces each of these buffers by a copy if something else holds it, such as the graph of a
    backward pass that has yet to run. That graph then still sees the old value."""
    copies: dict[int, torch.Tensor] = {}
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        if id(buffer) not in copies and name in names and autograd.is_shared(buffer):
            copies[id(buffer)] = buffer.clone()
        if id(buffer) in copies:
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, copies[id(buffer)])


def describe(name: str, tensor: torch.Tensor) -> str:
    shape, dtype = list(core.local_of(tensor).shape), str(tensor.dtype).removeprefix("torch.")
    return f"'{name}' of {dtype} {shape}"


def digest_of(tensors: Mapping[str, torch.Tensor]) -> int:
    """Of their names, shapes and dtypes."""
    return digest([describe(*pair) for pair in tensors.items()])


def common_to_all(control: Control, buffers: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A collective. Leaves out a buffer whose shape differs between ranks, such as a cache."""
    described = {describe(name, buffer): name for name, buffer in buffers.items()}
    common = set.intersection(*map(set, control.all_gather_object(list(described))))
    return {described[line]: buffers[described[line]] for line in sorted(common)}


def broadcast_now(group: Any, device: torch.device, tensors: list[torch.Tensor], root: int) -> None:
    communicator = ProcessGroupCommunicator(group)
    for batch in _batches(tensors):
        Broadcast(communicator, device, batch, root, group.rank() == root).finish()


def _batches(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    totals = itertools.accumulate(core.local_of(tensor).nbytes for tensor in tensors)
    for _, pairs in itertools.groupby(zip(totals, tensors), lambda pair: pair[0] // _BATCH_BYTES):
        yield [tensor for _, tensor in pairs]
