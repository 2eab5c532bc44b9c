"""The gathers that outlive their step, and all that must wait for them."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._compile.api import BEFORE_CALLS
from .._distributed.flight import Flight
from .._runtime import Collective, Communicator
from .collectives import gather_label, members_of
from .exchange import Exchange, Transfer
from .shares import Share

_OPEN: set[Gathers] = set()


class _Gather(NamedTuple):
    flight: Flight
    label: str
    members: list[int]
    unpack: Callable[[], object]


@torch.compiler.disable
def _wait_for_all(*_: Any) -> None:
    """A hook that names no step, so that a model which has it can still be copied or saved."""
    for gathers in list(_OPEN):
        gathers.wait()


@atexit.register
def _let_them_arrive() -> None:
    """Another rank may still need this one's shards, to save the model."""
    with contextlib.suppress(RuntimeError):
        _wait_for_all()


class Gathers:
    """Waiting for them is local. `naming` gives the context in which to wait for a label."""

    def __init__(
        self, model: nn.Module, naming: Callable[[str], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._model, self._naming = model, naming
        self._pending = collections.deque[_Gather]()
        self._hooks: list[Any] = []

    def start(
        self,
        communicator: Communicator,
        exchange: Exchange,
        messages: Mapping[Transfer, Sequence[torch.Tensor | None]],
        parameters: Sequence[torch.Tensor],
    ) -> None:
        """`messages` is as in `collectives.messages`."""
        for transfer, own in messages.items():
            members = members_of(exchange, transfer)
            for message, group in zip(
                own, ([m] for m in members) if transfer.is_owned else [members]
            ):
                label = gather_label(exchange, transfer, group[0][0])
                targets = [(parameters[i].detach(), share, start) for i, share, start in group]
                collective, unpack = _prepare(label, message, targets)
                with self._naming(label):
                    flight = Flight(communicator, collective)
                self._pending.append(_Gather(flight, label, [i for i, _, _ in group], unpack))
        self.guard()

    def guard(self) -> None:
        """From now on, whatever may read the parameters waits."""
        if not self._pending or self._hooks:
            return
        _OPEN.add(self)
        BEFORE_CALLS.append(self.finish)
        for module in self._model.modules():
            self._hooks += [
                module.register_forward_pre_hook(_wait_for_all, prepend=True),
                module.register_state_dict_pre_hook(_wait_for_all),
                module.register_load_state_dict_pre_hook(_wait_for_all),
            ]

    def unguard(self) -> None:
        """Dynamo must not see the hooks."""
        _OPEN.discard(self)
        if self.finish in BEFORE_CALLS:
            BEFORE_CALLS.remove(self.finish)
        while self._hooks:
            self._hooks.pop().remove()

    def arrivals(self) -> dict[int, Callable[[], None]]:
        """For each parameter that is on its way, what waits for it."""
        return {i: functools.partial(self.wait, g) for g in self._pending for i in g.members}

    def wait(self, last: _Gather | None = None) -> None:
        """For all of them, or for that one and those before it."""
        while self._pending and (last is None or any(g is last for g in self._pending)):
            gather = self._pending[0]
            with self._naming(gather.label):
                gather.flight.finish()
            gather.unpack()
            self._pending.popleft()

    def finish(self) -> None:
        self.wait()
        self.unguard()


def _prepare(
    label: str, message: torch.Tensor | None, targets: Sequence[tuple[torch.Tensor, Share, int]]
) -> tuple[Collective, Callable[[], object]]:
    parameter, share, _ = targets[0]
    if share.owner is not None:
        whole = parameter.new_empty(share.width) if message is None else message
        collective = Collective("broadcast", label, whole, whole, peer=share.owner)
        return collective, lambda: parameter.data.copy_(whole.view(share.shape))
    assert message is not None
    count = share.ranks * len(message)
    if count == parameter.numel() and share.outer == 1 and parameter.is_contiguous():
        return Collective("all_gather", label, message, parameter.data), lambda: None
    rows = message.new_empty(share.ranks, len(message))

    def unpack() -> None:
        for parameter, share, start in targets:
            runs = rows[:, start : start + share.width].unflatten(1, (share.outer, -1))
            padded = runs.transpose(0, 1).reshape(share.along(share.ranks * share.chunk))
            parameter.data.copy_(padded.narrow(share.dim, 0, share.shape[share.dim]))

    return Collective("all_gather", label, message, rows), unpack
