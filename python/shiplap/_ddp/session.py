"""One synchronised backward pass on one rank."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed.tensor import DTensor

from .._errors import ShiplapError
from .._graphs import BackwardGraph
from .._runtime import Collective, CommunicationError, recording
from .._runtime.collectives import wait_in_slices
from .._torch import autograd, core
from .agreement import Header, check_headers
from .plan import Bucket, Plan
from .streams import Streams
from .survey import Survey

if TYPE_CHECKING:
    from .reducer import Reducer


class Session:
    """Gradients are gathered in one buffer for each dtype, and its buckets leave in plan order.

    Without a survey the rank has joined: it adds zeros, and its gradients stay as they are.
    """

    def __init__(self, reducer: Reducer, header: Header, survey: Survey | None) -> None:
        self.task = autograd.current_task()
        self._reducer, self._survey = reducer, survey
        self._control, self._parameters = reducer.control, reducer.parameters
        self._headers: Any = self._control.start_gather(header)
        self._active: list[int] = []
        self._filled: dict[str, int] = {}  # how many elements of each gradient are in place
        self._used: set[str] = set()
        self._in_module: set[str] = set()  # gradients that a graph wrote, and autograd passes on
        self._kept: dict[str, torch.Tensor] = {}  # what their `.grad` was until then
        self._flights: list[tuple[Bucket, Any, torch.Tensor, list[int]]] = []
        self._usage: Any = None
        self._broadcast: Any = None
        if survey is None or header.needs_plan:
            self._agree("the plan of the buckets")
        self._buffers = reducer.take_buffers(keeps_gradients=survey is None)
        self._streams = Streams(reducer.device)
        self._movable = self._buffers.movable() if reducer.moves_gradients else set()
        # A gradient that existed before this pass stays the same tensor.
        self._had = {name for name in self.plan.offsets if self._parameters[name].grad is not None}

    @property
    def plan(self) -> Plan:
        assert self._reducer.plan
        return self._reducer.plan

    @contextmanager
    def _naming(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (ShiplapError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            control, step = self._control, self._reducer.steps.count
            raise CommunicationError(
                f"{control.name([control.rank])} failed on {subject} in step {step}: "
                f"another rank has died, stalled for {control.timeout.total_seconds():g} s or run "
                f"no backward pass (ranks with fewer batches need join()).{control.roll_call()} "
                f"The cause: {error.__cause__ or error}"
            ) from error

    def _agree(self, subject: str) -> None:
        """No bucket leaves before every rank is known to be in this same pass."""
        if self._headers is None:
            return
        (table, work), self._headers, reducer = self._headers, None, self._reducer
        with self._naming(subject):
            wait_in_slices(work)
            headers = [Header(*row) for row in table.tolist()]
            check_headers(self._control, headers, reducer.described)
            self._active = [rank for rank, header in enumerate(headers) if not header.joined]
            if any(headers[rank].needs_plan for rank in self._active):
                reducer.agree_on_plan(self._active[0], self._survey)
            self._broadcast = reducer.start_buffer_broadcast(self._active[0])

    def start_known(self, arrived: set[str]) -> None:
        """Takes the gradients that were finished before the pass reached the model, and those that
        it will not reach."""
        assert self._survey
        if self._survey.is_exact:
            for name in self.plan.offsets:
                if name in arrived or not self._survey.terms[name]:
                    self._take(name)
            self._launch_ready()

    def arrived(self, name: str) -> None:
        """Autograd has accumulated this gradient."""
        assert self._survey
        self._streams.enter()
        if name in self._in_module:
            self._in_module.remove(name)
            if name in self._kept:
                self._parameters[name].grad = self._kept.pop(name)
        elif name in self._filled:
            raise ShiplapError(
                f"the gradient of '{name}' grew after it was sent: a backward pass ran inside "
                "another. Use torch.utils.checkpoint with use_reentrant=False"
            )
        elif self._survey.is_exact and autograd.current_task() == self.task:
            self._take(name)
            self._launch_ready()

    def _take(self, name: str) -> None:
        self._filled[name] = self._gather(name).numel()

    @torch.no_grad()
    def _gather(self, name: str) -> torch.Tensor:
        """Brings the gradient as it stands into its slot, and gives that."""
        parameter, slot = self._parameters[name], self._buffers.slot(name)
        gradient = parameter.grad if self._survey else None
        if gradient is None:
            return slot.zero_()
        self._used.add(name)
        if self._buffers.holds(name):
            return slot
        if gradient.layout != torch.strided:
            raise ShiplapError(f"sparse gradients are not supported, and '{name}' has one")
        if core.local_of(gradient).shape != slot.shape:
            assert isinstance(gradient, DTensor)
            parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
        slot.copy_(core.local_of(gradient))
        if slot.is_cuda:  # It may be freed now, and be another stream's.
            core.local_of(gradient).record_stream(torch.cuda.current_stream(slot.device))
        if name in self._movable and gradient.dtype == slot.dtype:
            gradient.data = slot
        elif name not in self._had and not isinstance(gradient, DTensor):
            parameter.grad = slot
        return slot

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        """Runs a graph so that its gradients go into their buckets, if it gives any."""
        assert self._survey
        if autograd.current_task() != self.task:
            return None
        direct = self._survey.direct(autograd.current_node(), graph)
        if not direct:
            return None
        self._streams.enter()
        variant, names = self.plan.variant(graph, direct), direct.values()
        self._in_module.update(names)
        self._used.update(names)
        if all(self._parameters[name].grad is None for name in names):
            return variant.write(args, self._buffers.starting_at, self._written)
        sums = {name: self._gather(name) for name in names}
        outputs = variant.add(args, sums, self._written)
        # Autograd takes each sum for a new gradient, and `arrived` then puts the old tensor back.
        for position, name in direct.items():
            parameter, outputs[position] = self._parameters[name], sums[name].detach()
            if parameter.grad is not None:
                self._kept[name], parameter.grad = parameter.grad, None
        return outputs

    def _written(self, name: str, filled: int) -> None:
        self._filled[name] = filled
        self._launch_ready()

    def _launch_ready(self) -> None:
        buckets = self.plan.buckets
        for bucket in buckets[len(self._flights) :]:
            if any(self._filled.get(part.name, -1) < part.end for part in bucket.parts):
                return
            self._agree(f"the bucket '{bucket.label}'")
            self._launch(bucket)
        if self._usage is None:
            self._agree("an empty plan")
            used = [name in self._used for name in self.plan.offsets]
            counts = torch.tensor([*used, 0], dtype=torch.int32, device="cpu")
            self._usage = counts, self._control.start_sum(counts)

    @torch.no_grad()
    def _launch(self, bucket: Bucket) -> None:
        reducer = self._reducer
        data = self._buffers.memory[bucket.dtype][bucket.begin : bucket.end]
        self._streams.gather()
        # Dividing first keeps a sum in half precision finite.
        data /= self._control.size if reducer.divides_by_all else len(self._active)
        data = data.to(reducer.reduce_dtype or data.dtype)
        times = [time.monotonic_ns()]
        reducer.buckets_started += 1
        with self._naming(f"the bucket '{bucket.label}'"):
            handle = reducer.communicator.start(Collective("all_reduce", bucket.label, data, data))
        if recording.active and not data.is_cuda:
            handle.get_future().add_done_callback(lambda _: times.append(time.monotonic_ns()))
        self._flights.append((bucket, handle, data, times))

    @torch.no_grad()
    def finish(self) -> None:
        self._streams.gather()
        for name in self.plan.offsets:
            if name not in self._filled:
                self._take(name)
        self._launch_ready()
        for bucket, handle, data, times in self._flights:
            begin = time.monotonic_ns()
            with self._naming(f"the bucket '{bucket.label}'"):
                self._reducer.communicator.wait(handle)
            recording.note_collective(bucket.label, times, begin)
            if data.dtype != bucket.dtype:
                self._buffers.memory[bucket.dtype][bucket.begin : bucket.end] = data
        self._await_other_ranks()
        with self._naming("the buffers"):
            self._broadcast()
        if self._survey:
            for name, users in zip(self.plan.offsets, self._usage[0].tolist()):
                if users:
                    self._assign(name)
        self._streams.release()
        self._flights.clear()
        self._reducer.spare_buffers = self._buffers.memory

    def _await_other_ranks(self) -> None:
        """On a GPU only the stream has waited for the buckets, so a lost rank shows here."""
        try:
            wait_in_slices(self._usage[1])
        except RuntimeError:
            communicator = self._reducer.communicator
            stuck = [b for b, handle, *_ in self._flights if not communicator.has_ended(handle)]
            communicator.abort(self._reducer.device)
            with self._naming(f"the bucket '{stuck[0].label}'" if stuck else "the pass's end"):
                raise

    def _assign(self, name: str) -> None:
        parameter = self._parameters[name]
        if parameter.grad is None:
            is_sharded = isinstance(parameter, DTensor)
            parameter.grad = torch.empty_like(parameter) if is_sharded else self._buffers.slot(name)
        if not self._buffers.holds(name):
            core.local_of(parameter.grad).copy_(self._buffers.slot(name))

    @torch.no_grad()
    def abandon(self) -> None:
        """After an error: gives new memory to the gradients whose buckets may be travelling.

        On a GPU this can come just after the program has zeroed them, on autograd's thread.
        """
        self._streams.gather()
        for name, gradient in self._kept.items():
            self._parameters[name].grad = gradient
        for bucket, handle, data, _ in self._flights:
            if data.is_cuda or not self._reducer.communicator.has_ended(handle):
                for part in bucket.parts:
                    if self._buffers.holds(part.name):
                        gradient = core.local_of(self._parameters[part.name].grad)
                        gradient.data = torch.zeros_like(gradient)
