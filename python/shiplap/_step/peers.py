"""The other ranks of a training step: agreeing with them, and telling when one is lost."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _runtime
from .._distributed import agreement, costs, machine, state
from .._distributed.control import control_of
from .._runtime import CommunicationError, NcclCommunicator
from .._support.errors import ShiplapError
from .._torch import autograd, groups

_FOR_GRAPHS: weakref.WeakKeyDictionary[Any, NcclCommunicator] = weakref.WeakKeyDictionary()


class Peers:
    """Making it is a collective, after which all ranks have the first one's model."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        model: nn.Module,
        parameters: dict[str, Any],
        entries: Sequence[str],
        replays: bool,
    ) -> None:
        """`entries` describe the step, beyond its model."""
        self.group, self._device, self._model = group, device, model
        self.control = control = control_of(group, device)
        control.wrappers += 1
        self._number, self._begun, self._ended = control.wrappers, 0, 0
        self.communicator: Any = None
        if replays and device.type == "cuda":
            # NCCL would register a graph's whole workspace with the network. That has hung
            # all-gathers between nodes, and faults with expandable segments. NCCL reads this once.
            os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
        tensors = parameters | self._buffers()
        agreement.check_same(control, "models", [state.describe(*pair) for pair in tensors.items()])
        agreement.check_same(control, "training steps", entries)
        state.broadcast_now(group, device, list(tensors.values()), 0)
        self.communicator = _runtime.communicator_for(group, device)
        self.can_replay = replays and isinstance(self.communicator, NcclCommunicator)
        if self.can_replay:
            self.communicator = _FOR_GRAPHS.get(group) or self._connect()
        if control.link is None:
            costs.measure_link(
                control, group, device, self.communicator if self.can_replay else None
            )
        if device.type == "cuda":  # Later, the probe's memory would add to a step's peak.
            machine.measure(device)

    def _connect(self) -> NcclCommunicator:
        """NCCL will not close a communicator while a CUDA graph has its collectives. So graphs get
        one that is never closed, and `destroy_process_group` cannot hang on them. It has the
        options of the group's own."""

        def broadcast(identifier: torch.Tensor) -> None:
            first = self.control.gather(identifier.tolist())[0]
            identifier.copy_(torch.tensor(first, dtype=torch.uint8, device="cpu"))

        control, seconds = self.control, self.control.timeout.total_seconds()
        with groups.nccl_config(self.group, self._device) as config:
            joined = NcclCommunicator.join(
                control.rank, control.size, self._device, seconds, broadcast, config
            )
        joined.leak()
        _FOR_GRAPHS[self.group] = joined
        return joined

    def _buffers(self) -> dict[str, torch.Tensor]:
        ignored = autograd.ignored_by_ddp(self._model)
        return {name: b for name, b in self._model.named_buffers() if name not in ignored}

    def costs(self, repeats: int = machine.FOR_A_PLAN) -> costs.Costs:
        return costs.Costs(self.control.link, machine.measure(self._device, repeats))

    def agree(
        self,
        described: tuple[str, ...],
        own: frozenset[int],
        count: int,
        writes: bool,
        plans: Any,
        offer: int,
    ) -> tuple[frozenset[int], bool, list[int]]:
        """A collective. From this rank's, it gives the parameters for which any has a gradient,
        whether any writes its buffers, and each rank's offer of a replay. It clears `plans` unless
        all ranks have as many."""
        progress = self._begun, 0, 0, 0, self._ended
        digests = _digest(described), hash((own, writes)) >> 2
        header = agreement.Header(0, self._number, *progress, *digests, len(plans))
        self._begun += 1
        with self.naming("the agreement on the step"):
            headers, offers = agreement.agree_and_share(self.control, header, described, offer)
            if all(other == header for other in headers):
                return own, writes, offers
            flags = [writes, *(i in own for i in range(count))]
            any_writes, *used = self.control.maximum(flags, agreement.AT_THE_END)
        if any(other.needs_plan != header.needs_plan for other in headers):
            plans.clear()
        return frozenset(i for i, flag in enumerate(used) if flag), bool(any_writes), offers

    def note_end(self, buckets: Collection[Any]) -> None:
        self._ended += len(buckets)

    def from_first(self, make: Callable[[], Any]) -> Any:
        """A collective. Only the first rank calls `make`."""
        value = make() if self.control.rank == 0 else None
        with self.naming("the plan of the buckets"):
            return self.control.gather(value)[0]

    def share_buffers(self) -> None:
        """A collective. As under the wrapper, one whose shape differs stays each rank's own."""
        named = self._buffers()
        own = agreement.digest([state.describe(*pair) for pair in named.items()])
        with self.naming("the buffers"):
            most, least = self.control.maximum([own, ~own], agreement.AT_THE_END)
            same = most == ~least
            buffers = list(named.values()) if same else state.common_to_all(self.control, named)
            is_root = self.control.rank == 0
            state.Broadcast(self.communicator, self._device, buffers, 0, is_root).finish()

    @contextlib.contextmanager
    def naming(self, subject: str | None = None) -> Iterator[None]:
        """Without a subject, it takes only the errors of a collective, and names that."""
        try:
            yield
        except (ShiplapError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            if subject is None and not isinstance(error, CommunicationError):
                raise
            if stuck := self.communicator.oldest_unfinished():
                subject = f"the bucket '{stuck}'"
            with contextlib.suppress(CommunicationError):  # It may have been aborted already.
                _runtime.communicator_for(self.group, self._device).abort(self._device)
            third = "taken fewer steps"
            raise self.control.failure(subject or "a bucket", self._begun, third, error) from error


_digest = functools.lru_cache(maxsize=16)(agreement.digest)
