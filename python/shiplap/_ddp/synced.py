"""One synchronised backward pass on one rank."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from .. import _runtime
from .._compile.graphs import BackwardGraph
from .._distributed import agreement, state
from .._distributed.flight import Flight
from .._distributed.plan import GROUP
from .._runtime import Collective, CommunicationError
from .._support.errors import ShiplapError
from .._torch import autograd, core
from .backward import Backward
from .buffers import is_plain
from .module_buffers import RootBuffers
from .sources import GradientSources, can_put_off

if TYPE_CHECKING:
    from .reducer import Reducer

_OUTSIDE_TERM = (
    "it has a term from outside that graph, which cannot be put off until then because other parts "
    "of the backward pass need its results"
)


class SyncedBackward(Backward):
    """Whoever finishes a bucket's last gradient starts it: a graph's module, or else this class.

    A rank that has joined adds zeros, and its gradients stay as they are.

    late: the gradients that could not leave during their graph, and why.
    drifted: after the pass, an error to raise if a hook has made the ranks' parameters differ.
    """

    def __init__(
        self, reducer: Reducer, header: agreement.Header, sources: GradientSources
    ) -> None:
        self._reducer, self._control, self._has_joined = reducer, reducer.control, header.joined
        known = reducer.plan.buckets[:1] if reducer.plan and not header.needs_plan else []
        # No bucket leaves before every rank is known to be in this same pass.
        with self._naming(f"the bucket '{known[0].label}'" if known else "the plan of the buckets"):
            headers = agreement.agree(self._control, header, reducer.described)
            active = [rank for rank, other in enumerate(headers) if not other.joined]
            if any(headers[rank].needs_plan for rank in active):
                reducer.agree_on_plan(active[0], sources)
            communicator = _runtime.communicator_for(reducer.group, reducer.device)
            buffers = reducer.buffers()
            if len({other.buffers for other in headers}) > 1:
                names = {id(buffer): name for name, buffer in buffers.items()}
                buffers = {names[id(b)]: b for b in state.common_to_all(self._control, buffers)}
            is_root = self._control.rank == active[0]
            self._broadcast = RootBuffers(communicator, reducer.device, buffers, active[0], is_root)
        memory = reducer.take_buffers(keeps_gradients=bool(header.joined))
        super().__init__(reducer, sources, memory, reducer.reduce_dtype)
        self._communicator, self._started_before = communicator, communicator.started
        self._ranks = self._control.size if reducer.divides_by_all else len(active)
        self.late: dict[str, str] = dict.fromkeys(
            self._plan.offsets if sources.doubt else (), sources.doubt
        )
        self.drifted = ""
        self._used: set[str] = set()
        hooked = filter(reducer.is_hooked, self._plan.offsets)
        self._versions = {name: core.version_of(self._parameters[name]) for name in hooked}
        # A DTensor's gradient passes through autograd: what its `.grad` was until then.
        self._passing: dict[str, torch.Tensor | None] = {}
        self._put_off: list[Callable[[], object]] = []
        self._put_off_terms: Counter[str] = Counter()
        # In order: the runs that have only their waits left, and the buckets started here.
        self._in_flight: list[Any] = []

    @contextlib.contextmanager
    def _naming(self, subject: str | None = None) -> Iterator[None]:
        """Without a subject, it takes only the errors of a bucket, and names that."""
        try:
            yield
        except (ShiplapError, torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            if subject is None:
                label = self._communicator.oldest_unfinished()
                if not isinstance(error, CommunicationError) or f"'{label}'" not in str(error):
                    raise
                subject = f"the bucket '{label}'"
            third = "run no backward pass (ranks with fewer batches need join())"
            raise self._control.failure(subject, self._reducer.steps.count, third, error) from error

    def arrived(self, name: str) -> None:
        self._streams.enter()
        if name in self._passing:
            if (kept := self._passing.pop(name)) is not None:
                self._parameters[name].grad = kept
        elif name in self._progress.finished:
            if self.written[name] and autograd.current_task() == self.task:
                return  # The hook runs even when a graph has left autograd nothing to add.
            raise ShiplapError(
                f"the gradient of '{name}' grew after it was sent: a backward pass ran inside "
                "another. Use torch.utils.checkpoint with use_reentrant=False"
            )
        elif not self._sources.doubt and not self._put_off_terms[name]:
            if self.written[name]:
                self.late[name] = _OUTSIDE_TERM
            super().arrived(name)

    def _finish_all(self, names: Iterable[str]) -> None:
        for name in names:
            slot = self._buffers.slot(name, self._travelling)
            if self._has_joined or self._parameters[name].grad is None:
                slot.zero_()
            else:  # Dividing first keeps a sum in half precision finite.
                self._gather(name, slot, self._ranks)
                self._used.add(name)
            self._progress.finished.add(name)
        for index in self._progress.start_ready():
            bucket = self._plan.buckets[index]
            data = self._travelling[bucket.dtype][bucket.begin : bucket.end]
            self._streams.gather()
            with self._naming():
                collective = Collective("all_reduce", bucket.label, data, data)
                self._in_flight.append(Flight(self._communicator, collective))

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        if autograd.current_task() != self.task:
            return None
        terms = list(self._sources.outputs(autograd.current_node(), graph))
        self.late.update({name: cause for _, name, cause in terms if cause})
        direct = {position: name for position, name, cause in terms if not cause}
        if not direct:
            return None
        names = direct.values()
        self._used.update(names)
        has_last_terms = all(
            self._progress.missing[n] == count for n, count in Counter(names).items()
        )
        is_sharded = not all(is_plain(self._parameters[name]) for name in names)
        if has_last_terms or is_sharded or not can_put_off(graph, direct):
            return self._run(graph, args, direct)
        # Autograd holds the other terms until this graph has answered. So it answers with nothing,
        # and runs when they are in the gradients.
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
        with self._naming():
            in_flight = GROUP, self._in_flight
            duty, outputs = self._write(graph, args, direct, in_flight=in_flight, **options)
        for position, name in direct.items():
            parameter = self._parameters[name]
            if name not in duty.finishes:
                self._assign(name)
            elif not is_plain(parameter):  # AOTAutograd wraps this output, so it cannot be None.
                outputs[position] = self._buffers.slot(name)
                self._passing[name], parameter.grad = parameter.grad, None
        return outputs

    @torch.no_grad()
    def finish(self) -> None:
        self._streams.gather()
        names, finished = self._plan.offsets, self._progress.finished
        self._progress.missing = self._put_off_terms
        self._finish_all([n for n in names if n not in finished and not self._put_off_terms[n]])
        while self._put_off:
            self._put_off.pop(0)()
        with self._naming():
            for flight in self._in_flight:
                flight.finish()
        self._streams.gather()
        for dtype, memory in self._buffers.memory.items():
            if self._travelling[dtype] is not memory:
                memory.copy_(self._travelling[dtype])
        used = self._compare_ends()
        with self._naming("the buffers"):
            self._reducer.root_buffers = self._broadcast.finish()
        for name, is_used in zip(names, () if self._has_joined else used):
            if is_used:
                self._assign(name)
        if not self._has_joined:
            self._reducer.kept.hand_out(self._buffers)
        self._end()
        self._reducer.spare_buffers = self._buffers.memory

    def _compare_ends(self) -> list[int]:
        """Gives whether any rank has used each parameter, and sets `drifted`."""
        changed = {
            name: core.local_of(self._parameters[name]).double().sum().item()
            for name, old in self._versions.items()
            if core.version_of(self._parameters[name]) != old
        }
        own = agreement.digest(changed)
        extremes = [-(2**63)] * 2 if self._has_joined else [own, ~own]
        numbers = [*extremes, *(name in self._used for name in self._plan.offsets)]
        most, least, *used = self._await_other_ranks(numbers)
        if most != ~least:
            subject = f"'{next(iter(changed))}'" if changed else "a parameter on another rank"
            self.drifted = (
                f"a hook changed {subject} during the backward pass, when it could see only one "
                "rank's gradient, so the ranks now differ. Step the optimizer after backward()"
            )
        return used

    def _await_other_ranks(self, numbers: list[int]) -> list[int]:
        """On a GPU only the stream has waited for the buckets, so a lost rank shows here."""
        try:
            return self._control.maximum(numbers, agreement.AT_THE_END)
        except RuntimeError:
            stuck = self._communicator.oldest_unfinished()
            self._communicator.abort(self._reducer.device)
            with self._naming(f"the bucket '{stuck}'" if stuck else "the pass's end"):
                raise

    def _end(self) -> None:
        self._streams.release()
        self._reducer.buckets_started += self._communicator.started - self._started_before
        self._in_flight.clear()
        self._put_off.clear()

    @torch.no_grad()
    def abandon(self) -> None:
        """After an error: gives new memory to the gradients whose buckets may be travelling.

        On a GPU this can come just after the program has zeroed them, on autograd's thread.
        """
        for flight in self._in_flight:
            flight.cancel()
        self._broadcast.cancel()
        self._streams.gather()
        for name, gradient in self._passing.items():
            self._parameters[name].grad = gradient
        for bucket in self._plan.buckets[: self._progress.started]:
            for name in filter(self._buffers.holds, bucket.parameters):
                gradient = core.local_of(self._parameters[name].grad)
                gradient.data = torch.zeros_like(gradient)
        self._end()
