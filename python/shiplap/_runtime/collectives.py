"""What performs a module's collectives: a torch process group, or NCCL directly."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._torch import groups
from . import devices
from .communicator import Collective, GroupCommunicator
from .library import CommunicationError
from .nccl import NcclCommunicator
from .waiting import interruptibly, wait_in_slices

_COMBINE: dict[str, Callable[..., Any]] = {
    "sum": torch.add,
    "mean": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "product": torch.mul,
}


@dataclasses.dataclass
class _Started:
    collective: Collective
    work: Any
    finish: Callable[[], object] | None = None

    def get_future(self) -> Any:
        return self.work.get_future()


def _flat(tensor: torch.Tensor | None) -> torch.Tensor:
    return torch.empty(0) if tensor is None else tensor.as_strided((tensor.numel(),), (1,))


class ProcessGroupCommunicator(GroupCommunicator):
    """Performs every kind of collective on a torch process group; None is the default one."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group: Any = dist.group.WORLD if group is None else group
        if self.group is None:
            raise RuntimeError("collectives need torch.distributed.init_process_group first")
        self._failed = ""
        self._queued: list[_Started] = []  # on a GPU, where a wait does not show the end

    def start(self, collective: Collective) -> _Started:
        try:
            reduces = collective.kind in ("all_reduce", "reduce_scatter")
            started = (
                self._reduce(collective)
                if reduces
                else _Started(collective, self._move(collective))
            )
        except RuntimeError as error:
            raise self._failure(collective, error) from error
        self.started += 1
        if collective.input is not None and collective.input.is_cuda:
            self._queued.append(started)
        return started

    def wait(self, started: _Started) -> None:
        collective, work = started.collective, started.work
        tensor = collective.output if collective.input is None else collective.input
        try:
            if tensor is not None and tensor.is_cuda:
                work.wait()
            elif collective.kind in ("all_reduce", "broadcast", "all_to_all"):
                wait_in_slices(work)
            else:
                interruptibly(work.wait)
        except RuntimeError as error:
            raise self._failure(collective, error) from error
        if started.finish:
            started.finish()

    def oldest_unfinished(self) -> str:
        stuck = (s.collective.name for s in self._queued if not s.work.is_completed())
        return self._failed or next(stuck, "")

    def abort(self, device: torch.device) -> None:
        if device.type == "cuda":
            groups.aborter(self.group, device)()

    def _failure(self, collective: Collective, error: Exception) -> CommunicationError:
        self._failed = self._failed or collective.name
        return CommunicationError(
            f"{collective.kind} '{collective.name}' failed on rank {self.group.rank()} of "
            f"{self.group.size()}: {error}"
        )

    def _reduce(self, collective: Collective) -> _Started:
        source, result = _flat(collective.input), _flat(collective.output)
        in_place, size = collective.kind == "all_reduce", self.group.size()
        reduction = collective.reduction
        if source.dtype == torch.bool:
            reduction = "min" if reduction in ("min", "product") else "max"
            source, result = source.view(torch.uint8), result.view(torch.uint8)
        if not in_place and source.is_cpu:
            return self._scatter_by_hand(collective, source, result, reduction)
        # A float is divided first, as in stock DDP, so that a sum in half precision stays finite.
        if reduction == "mean" and source.is_floating_point() and size > 1:
            source = source.div_(size) if in_place else source / size
        target = result
        if source.dtype == torch.int16:  # which neither Gloo nor NCCL has
            source = source.int()
            target = source if in_place else result.int()

        def finish() -> None:
            if reduction == "mean" and not target.is_floating_point():
                target.div_(size, rounding_mode="trunc")
            if target is not result:
                result.copy_(target)

        op = getattr(dist.ReduceOp, "SUM" if reduction == "mean" else reduction.upper())
        work: Any
        if in_place:
            work = dist.all_reduce(source, op, self.group, async_op=True)
        else:
            scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
            work = scatter(target, source, op, self.group, async_op=True)
        return _Started(collective, work, finish)

    def _scatter_by_hand(
        self, collective: Collective, source: torch.Tensor, result: torch.Tensor, reduction: str
    ) -> _Started:
        """Gloo's own reduce-scatter is an all-reduce, which sends twice as much."""
        size, shares = self.group.size(), torch.empty_like(source)
        received, sent = (tensor.view(torch.uint8) for tensor in (shares, source))
        work = dist.all_to_all_single(received, sent, group=self.group, async_op=True)

        def finish() -> None:
            rows, is_float = shares.view(size, len(result)), shares.is_floating_point()
            if reduction == "mean" and is_float:
                rows /= size
            result.copy_(rows[0])
            for row in rows[1:]:
                _COMBINE[reduction](result, row, out=result)
            if reduction == "mean" and not is_float:
                result.div_(size, rounding_mode="trunc")

        return _Started(collective, work, finish)

    def _move(self, collective: Collective) -> Any:
        source, result = _flat(collective.input), _flat(collective.output)
        width, group, peer = source.element_size(), self.group, collective.peer
        source, result = source.view(torch.uint8), result.view(torch.uint8)
        if collective.kind == "all_gather":
            gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            return gather(result, source, group, async_op=True)
        if collective.kind == "all_to_all":
            received, sent = (
                splits and [count * width for count in splits]
                for splits in (collective.output_splits, collective.input_splits)
            )
            return dist.all_to_all_single(result, source, received, sent, group, async_op=True)
        if not 0 <= peer < group.size():
            raise RuntimeError(f"the group has no rank {peer}")
        if collective.kind == "broadcast":
            return dist.broadcast(source, group=group, group_src=peer, async_op=True)
        if collective.kind == "send":
            return dist.isend(source, group=group, group_dst=peer)
        return dist.irecv(result, group=group, group_src=peer)


_BORROWED: weakref.WeakKeyDictionary[Any, dict[torch.device, NcclCommunicator | None]] = (
    weakref.WeakKeyDictionary()
)


def communicator_for(
    group: dist.ProcessGroup | None, device: torch.device | str
) -> GroupCommunicator:
    """The fastest way to use a process group for this device's tensors.

    It borrows the group's NCCL communicator if a collective has already made one. The first answer
    stands: the two ways take a mean differently, and one rank alone may compile again.
    """
    device = devices.resolve(device)
    general = ProcessGroupCommunicator(group)
    borrowed = _BORROWED.setdefault(general.group, {})
    if device not in borrowed:
        borrowed[device] = _borrow(general.group, device)
    lent = borrowed[device]
    if lent and lent.borrowed != groups.nccl_handle(general.group, device):
        raise CommunicationError(
            f"the process group of rank {general.group.rank()} has been aborted or destroyed"
        )
    return lent or general


def collectives_issued(group: Any) -> int:
    """Equal on two ranks exactly when neither is in a collective that the other has yet to join."""
    borrowed = list(_BORROWED.get(group, {}).values())
    return groups.sequence_number(group) + sum(lent.started for lent in borrowed if lent)


def _borrow(group: Any, device: torch.device) -> NcclCommunicator | None:
    comm = groups.nccl_handle(group, device) if device.type == "cuda" else 0
    # PyTorch's watchdog polls at any time, which is safe only beside blocking calls.
    if not (comm and groups.is_nccl_blocking(group, device) and groups.has_shared_nccl()):
        return None
    timeout = groups.timeout_of(group, device).total_seconds()
    if blocks := groups.most_nccl_blocks(group, device):
        devices.reserve_for_collectives(device, blocks)
    return NcclCommunicator.borrow(comm, device, timeout, groups.aborter(group, device))
