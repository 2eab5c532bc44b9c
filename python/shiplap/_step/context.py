"""The ranks that share each sequence of a step. The compiler cuts the step among them."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._distributed.agreement import DisagreementError
from .._distributed.control import Control
from .._lower.boundary import Drawn, Lowered
from .._lower.collectives import declare_group
from .._torch import core

CONTEXT = "shiplap.context"  # what the IR calls those ranks


@dataclasses.dataclass
class ContextGroup:
    """leaders: for each rank of the step, the first of its context group."""

    group: dist.ProcessGroup
    leaders: Sequence[int] = ()

    @classmethod
    def within(cls, group: Any, everyone: Any) -> ContextGroup | None:
        """None if this rank has its sequences to itself."""
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in the context group")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"context_group must be a process group, such as mesh.get_group(...), not {group!r}"
            )
        if group is None or group.size() == 1:
            return None
        members = dist.get_process_group_ranks(group)
        if not (everyone and set(members) <= set(dist.get_process_group_ranks(everyone))):
            raise ValueError(f"process_group must hold all the ranks of context_group, {members}")
        return cls(group)

    def connect(self, control: Control, device: torch.device) -> None:
        """A collective of all the step's ranks."""
        groups = control.all_gather_object(dist.get_process_group_ranks(self.group))
        for rank, members in zip(control.ranks, groups):
            if any(groups[control.ranks.index(member)] != members for member in members):
                raise ValueError(f"the ranks {members} do not all have rank {rank}'s context group")
        self.leaders = [control.ranks.index(members[0]) for members in groups]
        # The runtime can borrow NCCL's communicator once a collective has made it.
        dist.all_reduce(torch.zeros(1, device=device), group=self.group)

    def mark(self, lowered: Lowered, rank: Any = None) -> None:
        """`rank` stands for this one's, in a function that is to serve them all."""
        own = self.group.rank() if rank is None else rank
        declare_group(lowered.function, CONTEXT, self.group.size(), own)
        lowered.function.attributes["lap.context"] = CONTEXT
        host_draws = lowered.host and any(isinstance(held, Drawn) for held in lowered.host.held)
        for argument, slot in zip(lowered.function.arguments, lowered.inputs):
            is_drawn = slot.kind == "held" and isinstance(lowered.held[slot.index], Drawn)
            argument.attributes["lap.drawn"] = is_drawn or bool(slot.kind == "host" and host_draws)

    def check_batches(self, control: Control, digests: Sequence[int]) -> None:
        """Each rank's `digest_of` its step. All ranks raise the same error."""
        for rank, leader in enumerate(self.leaders):
            if digests[rank] != digests[leader] and digests[rank] % 2 == digests[leader] % 2:
                raise DisagreementError(
                    f"{control.name([leader, rank])} are in one context group, but have different "
                    "batches, numbers or modes. Give each of its ranks the same whole batch, and "
                    "call model.train() on all of them"
                )

    @contextlib.contextmanager
    def drawing_alike(self, device: torch.device) -> Iterator[None]:
        """A collective of the group. Within it, PyTorch draws the first rank's numbers."""
        cards = [device] if device.type == "cuda" else []
        states = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, cards)]
        first = torch.cat(states).to(device)
        dist.broadcast(first, group=self.group, group_src=0)
        with torch.random.fork_rng(cards, enabled=self.group.rank() > 0):
            of_host, *of_cards = (x.clone() for x in first.cpu().split(list(map(len, states))))
            torch.set_rng_state(of_host)
            for card, state in zip(cards, of_cards):
                torch.cuda.set_rng_state(state, card)
            yield


def digest_of(graph: str | None, values: Iterable[Any], model: nn.Module) -> int:
    """It is odd if there is a graph. Of the values, only the batch's tensors and numbers count."""
    digest, buffers = zlib.crc32((graph or "").encode()), set(map(id, model.buffers()))
    for value in values:
        if isinstance(value, nn.Parameter) or id(value) in buffers:
            continue
        if isinstance(value, torch.Tensor):
            tensor = core.local_of(value).detach().cpu().contiguous()
            digest = zlib.crc32(
                (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()), digest
            )
            digest = zlib.crc32(repr((value.shape, value.dtype)).encode(), digest)
        elif isinstance(value, int | float):
            digest = zlib.crc32(repr(value).encode(), digest)
    return 2 * digest + (graph is not None)
