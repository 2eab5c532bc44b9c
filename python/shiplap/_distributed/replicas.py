"""The ranks that train copies of one model. The wrapper and the training step both use this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _runtime
from .._runtime import CommunicationError, NcclCommunicator
from .._support import progress
from .._support.errors import ShiplapError
from .._torch import autograd
from . import agreement, graph_communicator, machine, state
from .agreement import Agreement, Header
from .control import Control, control_of
from .costs import Costs
from .link import measure_link


class Replicas:
    """Connects the ranks, checks that they do the same thing, and says which one has failed.

    Making it sends nothing. A method that is called a collective must be called on every rank.

    other_cause: what another rank may have done wrong, besides dying or stalling. It ends a
        sentence that begins "another rank has".
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        device: torch.device,
        model: nn.Module,
        other_cause: str = "taken fewer steps",
    ) -> None:
        self.group, self.device = group, device
        self.ignored = autograd.ignored_by_ddp(model)  # the names that stay each rank's own
        self.communicator: Any = None  # what carries the gradients
        self.can_replay = False  # whether a CUDA graph may hold that communicator's collectives
        self.buckets_started = 0
        self._model, self._other_cause = model, other_cause
        self._passes = self._step = 0
        self._takes_steps = False  # A backward pass is then part of the step that was agreed on.
        if device.type == "cuda":  # Later, the probe's memory would add to a step's peak.
            machine.measure(device)

    @functools.cached_property
    def control(self) -> Control:
        """Its first use is a collective."""
        control = control_of(self.group, self.device)
        control.users += 1
        self._number = control.users
        return control

    def connect(
        self,
        tensors: Mapping[str, torch.Tensor],
        settings: Mapping[str, Sequence[str]],
        *,
        broadcasts: bool = True,
        replays: bool = False,
    ) -> None:
        """A collective. Checks that the ranks have one model, and measures their link.

        tensors: the parameters and buffers. With `broadcasts`, all ranks get the first one's.
        settings: what else must be equal: for each subject, lines that describe it.
        replays: whether CUDA graphs are to hold the collectives, if NCCL performs them.
        """
        if replays and self.device.type == "cuda":
            graph_communicator.configure_nccl()
        model = [state.describe(*pair) for pair in tensors.items()]
        for subject, lines in {"models": model, **settings}.items():
            agreement.check_same(self.control, subject, lines)
        if broadcasts:
            state.broadcast_now(self.group, self.device, list(tensors.values()), 0)
        if replays and isinstance(self.open_communicator(), NcclCommunicator):
            self.communicator = graph_communicator.connect(self.control, self.group, self.device)
            self.can_replay = True
        self.measure_link()
        self.open_communicator()

    def open_communicator(self) -> Any:
        """Call it only after the group's first collective, which makes NCCL's communicator."""
        if not self.can_replay:
            self.communicator = _runtime.communicator_for(self.group, self.device)
        return self.communicator

    def measure_link(self) -> None:
        """A collective, the first time for a group."""
        if self.control.link is None:
            carrier = self.communicator if self.can_replay else None
            measure_link(self.control, self.group, self.device, carrier)

    def costs(self, repeats: int = machine.FOR_A_PLAN) -> Costs:
        """The link and this rank's device, as they were measured."""
        control = self.control
        return Costs(control.link, machine.measure(self.device, repeats), control.link_name)

    def from_first(self, make: Callable[[], Any], rank: int = 0) -> Any:
        """A collective. Only `rank` calls `make`, and all get its answer, which JSON must hold."""
        value = make() if self.control.rank == rank else None
        with self.label_errors("the plan of the buckets"):
            return self.control.all_gather_object(value)[rank]

    def buffers(self) -> dict[str, torch.Tensor]:
        return {name: b for name, b in self._model.named_buffers() if name not in self.ignored}

    def start_agreement(
        self, trainable: Sequence[str], buffers: dict[str, torch.Tensor], /, **fields: int
    ) -> Future[tuple[Agreement, dict[str, torch.Tensor]]]:
        """A collective, which begins a backward pass and runs in the background.

        trainable: lines that describe the trainable parameters.
        buffers: the answer also has those of these that every rank has, in the same shape.
        fields: those of a `Header` that the caller knows.
        """
        self._passes -= self._takes_steps
        header, control = (
            self._next_header(buffers=state.digest_of(buffers), **fields),
            self.control,
        )

        def exchange() -> tuple[Agreement, dict[str, torch.Tensor]]:
            agreed = agreement.agree(control, header, trainable)
            are_alike = all(other.buffers == header.buffers for other in agreed.headers)
            return agreed, buffers if are_alike else state.common_to_all(control, buffers)

        return control.start(exchange)

    def _next_header(self, **fields: int) -> Header:
        assert self.control
        header = Header(self._number, self._passes, self.buckets_started, **fields)
        self._passes += 1
        self._step = self._passes + header.skipped
        return header

    def agree(
        self,
        described: tuple[str, ...],
        own: frozenset[int],
        count: int,
        buffers_may_differ: bool,
        plans: Any,
        offer: int,
    ) -> tuple[frozenset[int], bool, list[int]]:
        """A collective, which begins a step whose gradients are all known in advance.

        described: lines that describe the trainable parameters, of which there are `count`.
        own: those for which this rank has a gradient.
        buffers_may_differ: whether this rank's have changed since all ranks had the same.
        plans: this rank's cache of plans. It is cleared unless all ranks have as many.
        offer: the CUDA graph that this rank could replay.

        Gives the parameters for which any rank has a gradient, whether the buffers may differ on
        any, and each rank's offer.
        """
        self._takes_steps = True
        header = self._next_header(
            trainable=_digest(described),
            used=hash((own, buffers_may_differ)) >> 2,
            plans=len(plans),
        )
        with self.label_errors("the agreement on the step"):
            headers, offers = agreement.agree(self.control, header, described, offer)
            if all(other == header for other in headers):
                return own, buffers_may_differ, offers
            flags = [buffers_may_differ, *(i in own for i in range(count))]
            any_differ, *used = self.control.maximum(flags, agreement.AT_THE_END)
        if any(other.plans != header.plans for other in headers):
            plans.clear()
        return frozenset(i for i, flag in enumerate(used) if flag), bool(any_differ), offers

    def agree_to_save(self) -> None:
        """A collective. A rank that has gone on to its next step raises an error too."""
        header = Header(self._number, self._passes, self.buckets_started, 0, saves=1)
        with (
            progress.stage(f"waiting for the other ranks. {agreement.SAVING}"),
            self.label_errors(f"a checkpoint ({agreement.SAVING})"),
        ):
            agreement.agree(self.control, header, ())

    def note_end(self, buckets: Collection[Any]) -> None:
        """A step has started these. The next agreement checks that all ranks got as far."""
        self.buckets_started += len(buckets)

    def share_buffers(self) -> None:
        """A collective. All get the first rank's buffers, except those whose shapes differ."""
        buffers = self.buffers()
        own = state.digest_of(buffers)
        with self.label_errors("the buffers"):
            most, least = self.control.maximum([own, ~own], agreement.AT_THE_END)
            if most != ~least:
                buffers = state.common_to_all(self.control, buffers)
            tensors, is_root = list(buffers.values()), self.control.rank == 0
            state.Broadcast(self.communicator, self.device, tensors, 0, is_root).finish()

    @contextlib.contextmanager
    def label_errors(self, subject: str | None = None) -> Iterator[None]:
        """Turns a failure to communicate into an error that names the bucket and the missing ranks.

        subject: what the block exchanges. Without one, the block is taken to run other code too,
            and only the errors of this group's buckets are changed.
        """
        try:
            yield
        except (ShiplapError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            stuck = self.communicator.oldest_unfinished() if self.communicator else ""
            # The collectives in a CUDA graph have no names.
            is_ours = self.can_replay or f"'{stuck}'" in str(error)
            if hasattr(error, _LABELLED) or not (
                subject or (isinstance(error, CommunicationError) and is_ours)
            ):
                raise
            self._abort()
            subject = f"the bucket '{stuck}'" if stuck else subject or "a bucket"
            failure = self.control.failure(subject, self._step, self._other_cause, error)
            setattr(failure, _LABELLED, True)
            raise failure from error

    def _abort(self) -> None:
        """Frees a GPU from collectives that will never end, so that the process can exit."""
        with contextlib.suppress(CommunicationError):  # It may have been aborted already.
            _runtime.communicator_for(self.group, self.device).abort(self.device)


_LABELLED = "_shiplap_labelled"
_digest = functools.lru_cache(maxsize=16)(agreement.digest)
