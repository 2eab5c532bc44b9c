"""One synchronised backward pass on one rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import torch

from .._compile.graphs import BackwardGraph
from .._distributed import agreement
from .._distributed.flight import Flight
from .._distributed.plan import GROUP
from .._programs.program import Program
from .._runtime import Collective, recording
from .._support.errors import ShiplapError
from .._torch import autograd, core
from .backward import Backward
from .bucket_memory import is_plain
from .opening import HoldingCommunicator, Opening
from .skip_detection import SkipDetector
from .sources import GradientSources, can_put_off
from .state import WrapperState

_OUTSIDE_TERM = (
    "it has a term from outside that graph, which cannot be put off until then because other parts "
    "of the backward pass need its results"
)


class SyncedBackward(Backward):
    """Whoever finishes a bucket's last gradient starts it: a graph's module, or else this class.

    A rank that has joined adds zeros, and its gradients stay as they are.

    overlap_losses: the gradients that could not leave during their graph, and why.
    drifted: after the pass, an error to raise if a hook has made the ranks' parameters differ.
    """

    def __init__(
        self, wrapper: WrapperState, sources: GradientSources, skips: SkipDetector, joined: bool
    ) -> None:
        self._wrapper, self._replicas, self._has_joined = wrapper, wrapper.replicas, joined
        self._opening = Opening(
            wrapper,
            joined=joined,
            skipped=skips.skipped,
            call_site=skips.call_site,
            evaluation_site=skips.evaluation_site,
        )
        ranks = self._replicas.control.size
        # The kernels need the plan and the divisor. In these cases, other ranks decide them.
        if joined or wrapper.needs_plan or not wrapper.divides_by_all:
            agreed = self._opening.wait_for_ranks()
            if any(agreed.headers[rank].needs_plan for rank in agreed.active):
                wrapper.agree_on_plan(agreed.active[0], sources)
            ranks = ranks if wrapper.divides_by_all else len(agreed.active)
        with self._replicas.label_errors("the process group"):
            self._communicator = self._replicas.open_communicator()
        buckets = wrapper.take_bucket_memory(keeps_gradients=joined)
        super().__init__(wrapper, sources, buckets, wrapper.reduce_dtype)
        self._ranks = ranks
        self.overlap_losses: dict[str, str] = dict.fromkeys(
            self._plan.offsets if sources.doubt else (), sources.doubt
        )
        self.drifted = ""
        self._used: set[str] = set()
        hooked = filter(wrapper.has_user_hook, self._plan.offsets)
        self._versions = {name: core.version_of(self._parameters[name]) for name in hooked}
        # A DTensor's finished gradient is returned to autograd, which must find no `.grad` to add
        # it to. This has the `.grad` that is put back afterwards.
        self._passing: dict[str, torch.Tensor | None] = {}
        self._put_off: list[Callable[[], object]] = []
        self._put_off_terms: Counter[str] = Counter()
        # In order: the runs that have only their waits left, and the buckets started here.
        self._in_flight: list[Any] = []

    def arrived(self, name: str) -> None:
        self._streams.enter()
        if name in self._passing:
            if (kept := self._passing.pop(name)) is not None:
                self._parameters[name].grad = kept
        elif name in self._readiness.finished:
            if self.written[name] and autograd.current_task() == self.task:
                return  # The hook runs even when a graph has left autograd nothing to add.
            raise ShiplapError(
                f"the gradient of '{name}' grew after it was sent: a backward pass ran inside "
                "another. Use torch.utils.checkpoint with use_reentrant=False"
            )
        elif not self._sources.doubt and not self._put_off_terms[name]:
            if self.written[name]:
                self.overlap_losses[name] = _OUTSIDE_TERM
            super().arrived(name)

    def _pass_opaque(self, unreached: list[str]) -> None:
        self._streams.enter()
        held = [name for name in self._plan.offsets if name in self._readiness.finished]
        if 2 * len(held) > len(self._plan.offsets):
            cause = f"it waits for {self._sources.last_opaque.name()}, which may communicate"
            self.overlap_losses.update(dict.fromkeys(held, cause))
        super()._pass_opaque(unreached)

    def _finish_all(self, names: Iterable[str]) -> None:
        for name in names:
            slot = self._buckets.slot(name, self._travelling)
            if self._has_joined or self._parameters[name].grad is None:
                slot.zero_()
            else:  # Dividing first keeps a sum in half precision finite.
                self._copy_to_slot(name, slot, self._ranks)
                self._used.add(name)
            self._readiness.finished.add(name)
        for index in self._readiness.start_ready():
            bucket = self._plan.buckets[index]
            data = self._travelling[bucket.dtype][bucket.begin : bucket.end]
            self._streams.join()
            self._opening.finish()
            with self._replicas.label_errors():
                collective = Collective("all_reduce", bucket.label, data, data)
                self._in_flight.append(Flight(self._communicator, collective))

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        if autograd.current_task() != self.task:
            return None
        self._expect_others()
        terms = list(self._sources.outputs(autograd.current_node(), graph))
        self.overlap_losses.update({name: cause for _, name, cause in terms if cause})
        direct = {position: name for position, name, cause in terms if not cause}
        if not direct:
            return None
        names = direct.values()
        self._used.update(names)
        has_last_terms = all(
            self._readiness.missing[n] == count for n, count in Counter(names).items()
        )
        is_sharded = not all(is_plain(self._parameters[name]) for name in names)
        if has_last_terms or is_sharded or not can_put_off(graph, direct):
            return self._run(graph, args, direct)
        # Autograd holds back the other terms, such as a penalty's, until this graph has returned.
        # So it returns no gradients now, and runs at the end of the pass, adding to those terms.
        held, donate, resume = list(args), not core.keeps_graph(), self._streams.bookmark()

        def run_later() -> None:
            with resume():
                self._run(graph, held, direct, donate=donate)

        args.clear()
        self._put_off.append(run_later)
        self._put_off_terms.update(names)
        return [None] * len(graph.outputs)

    def _run(
        self, graph: BackwardGraph, args: list[Any], direct: dict[int, str], **options: Any
    ) -> list[Any]:
        variant, outputs = self._write(graph, args, direct, **options)
        for position, name in direct.items():
            parameter = self._parameters[name]
            if name not in variant.finishes:
                self._assign(name)
            elif not is_plain(parameter):  # AOTAutograd wraps this output, so it cannot be None.
                outputs[position] = self._buckets.slot(name)
                self._passing[name], parameter.grad = parameter.grad, None
        return outputs

    def _run_program(self, program: Program, args: list[Any], **options: Any) -> list[Any]:
        opening, communicator = self._opening, self._communicator
        # A module with nothing but kernels and buckets can run to its end while a rank is late.
        # On a GPU the runtime starts the buckets itself, so the run pauses before the first.
        is_self_contained = program.module.groups == [GROUP] and not program.has_host_calls
        holds = opening.is_waiting and is_self_contained and program.device.type == "cpu"
        if holds:
            communicator = HoldingCommunicator(opening, communicator)
        elif opening.broadcast is None:
            options["before_start"] = GROUP, opening.finish
        options.update(communicators={GROUP: communicator}, in_flight=(GROUP, self._in_flight))
        with self._replicas.label_errors():
            outputs = program.run(args, **options)
        if holds:
            opening.finish()
        return outputs

    @torch.no_grad()
    def finish(self) -> None:
        self._streams.join()
        names, finished = self._plan.offsets, self._readiness.finished
        self._readiness.missing = self._put_off_terms
        self._readiness.expect_others(0, 0)
        self._finish_all([n for n in names if n not in finished and not self._put_off_terms[n]])
        while self._put_off:
            self._put_off.pop(0)()
        self._opening.finish()
        changed = self._changed_by_hooks()
        closing = self._start_closing_exchange(changed)
        with self._replicas.label_errors():
            for flight in self._in_flight:
                flight.finish()
        self._streams.join()
        for dtype, memory in self._buckets.memory.items():
            if self._travelling[dtype] is not memory:
                memory.copy_(self._travelling[dtype])
        used = self._finish_closing_exchange(closing, changed)
        assert self._opening.broadcast
        with self._replicas.label_errors("the buffers"):
            self._wrapper.root_buffers = self._opening.broadcast.finish()
        for name, is_used in zip(names, () if self._has_joined else used):
            if is_used:
                self._assign(name)
        if not self._has_joined:
            self._wrapper.kept.hand_out(self._buckets)
        self._end()
        self._wrapper.spare_memory = self._buckets.memory

    def _changed_by_hooks(self) -> dict[str, float]:
        """The sum of each parameter that has been written during this pass."""
        return {
            name: core.local_of(self._parameters[name]).double().sum().item()
            for name, old in self._versions.items()
            if core.version_of(self._parameters[name]) != old
        }

    def _start_closing_exchange(self, changed: dict[str, float]) -> Future[list[int]]:
        """The ranks compare what hooks changed and which parameters they used. That travels beside
        the last buckets."""
        own, control = agreement.digest(changed), self._replicas.control
        extremes = [-(2**63)] * 2 if self._has_joined else [own, ~own]
        numbers = [*extremes, *(name in self._used for name in self._plan.offsets)]
        return control.start(lambda: control.maximum(numbers, agreement.AT_THE_END))

    def _finish_closing_exchange(
        self, closing: Future[list[int]], changed: dict[str, float]
    ) -> list[int]:
        """Gives whether any rank has used each parameter, and sets `drifted`."""
        # On a GPU only the stream has waited for the buckets, so a lost rank shows here.
        with (
            self._replicas.label_errors("the pass's end"),
            recording.waiting_for("the other ranks to end"),
        ):
            most, least, *used = closing.result()
        if most != ~least:
            subject = f"'{next(iter(changed))}'" if changed else "a parameter on another rank"
            self.drifted = (
                f"a hook changed {subject} during the backward pass, when it could see only one "
                "rank's gradient, so the ranks now differ. Step the optimizer after backward()"
            )
        return used

    def _end(self) -> None:
        self._streams.release()
        self._replicas.buckets_started += self._opening.buckets_started
        self._in_flight.clear()
        self._put_off.clear()

    @torch.no_grad()
    def abandon(self) -> None:
        """After an error: gives new memory to the gradients whose buckets may be travelling.

        The new memory is zeros, because on a GPU this runs on autograd's thread, and so may come
        just after the program has zeroed the gradients.
        """
        self._opening.drop_held_buckets()
        for flight in self._in_flight:
            flight.cancel()
        if self._opening.broadcast:
            self._opening.broadcast.cancel()
        self._streams.join()
        for name, gradient in self._passing.items():
            self._parameters[name].grad = gradient
        for bucket in self._plan.buckets[: self._readiness.started]:
            for name in filter(self._buckets.holds, bucket.parameters):
                gradient = core.local_of(self._parameters[name].grad)
                gradient.data = torch.zeros_like(gradient)
        self._end()
