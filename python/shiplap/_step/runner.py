"""Runs a step's modules, in agreement with the other ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .._compile.fallbacks import Announcer
from .._compile.joint import Joint, joint_of_gradients
from .._distributed.agreement import AT_THE_END
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._distributed.replicas import Replicas
from .._ir import Attribute, Raw
from .._runtime import Alone, CommunicationError, communicator_for, memory
from .._support.errors import MemoryLimitError
from .._torch import optim
from . import owners, plain, unused
from .averager import Averager
from .buffers import BufferWatch
from .context import CONTEXT, ContextGroup, digest_of
from .fitting import Fitter, is_out_of_memory
from .function import Update
from .gathers import Gathers
from .optimizers import Optimizers
from .options import Options
from .replay import NO_OFFER, Choice, Replays
from .together import failing_together, raise_together
from .variants import StepGraph, Variant
from .whole import Signals, Torn

# A group of one sends nothing, so its buckets only lay gradients out. These are of about 8 MB.
ALONE = Costs({"latency": 8e-11, "bandwidth": 1e15}, {})
# What a rank tells the others, below its offer of a replay.
_USES_AUTOGRAD, _CALLS_OPTIMIZERS, _REFUSES, _MAY_NOT_FIT, _FLAG_BITS = 1, 2, 4, 8, 4


class Terms(NamedTuple):
    """What the ranks have agreed on for one step."""

    used: frozenset[int]
    uses_autograd: bool
    calls_optimizers: bool
    choice: Choice | None
    may_not_fit: bool = False  # some rank has yet to fit its batch into the memory limit


class Runner:
    """With other ranks, making it is a collective."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        options: Options,
        group: dist.ProcessGroup | None,
        announcer: Announcer,
        context: ContextGroup | None = None,
    ) -> None:
        """`group` is None if this rank is alone."""
        self._model, self.options, self._announcer = model, options, announcer
        self.optimizers = optimizers = Optimizers(
            model, optimizer, group if options.shard else None
        )
        self.peers: Replicas | None = None
        self.context = context
        self.grad_norm: torch.Tensor | None = None
        self.signals, self.gathers = Signals(), Gathers(self._gathering)
        self._buffers = BufferWatch(model)
        self._replays: Replays | None = None
        self._replayed: object = None  # the optimizers' arguments, whose addresses the graphs hold
        self._layout: object = None
        self.updates: dict[Any, Update] = {}
        self._may_be_torn = False  # if a collective fails now
        if group:
            parameters = dict(model.named_parameters())
            parameters.update(zip(optimizers.names, optimizers.parameters))
            sharing = f"a context group of {context.group.size() if context else 1}"
            entries = [*options.shared(), sharing, *optimizers.described()]
            self.peers = Replicas(group, optimizers.device, model)
            # The host reads how many keys travel, which a CUDA graph cannot do.
            replays = not (options.overlap_gather or context)
            tensors = parameters | self.peers.buffers()
            self.peers.connect(tensors, {"training steps": entries}, replays=replays)
            if context:
                context.connect(self.peers.control, optimizers.device)
        self.averager = Averager(model, optimizers, self.peers) if self.peers else None
        if optimizers.shares:
            assert self.peers
            with failing_together(self.peers.control, ValueError):
                optimizers.make_shares()
        for each in optimizers.all:
            unused.fill_checkpoints_of(each)
        for each in optimizers.foreign():
            owners.adopt(each, self.peers, optimizers.shares)
            owners.prepare(each)

    def refresh(self) -> None:
        self.optimizers.refresh()
        if self._layout is not self.optimizers.layout:
            self.gathers.finish()
            self._layout = self.optimizers.layout
            self._graphs: dict[Any, StepGraph] = {}
            self._joints: dict[Any, Joint] = {}
            self.fitter = Fitter(self._model, self.optimizers, self.options)
            self._applying: dict[StepGraph, Update] = {}
            self.updates.clear()

    def begin(self) -> None:
        """Takes up what has changed since the last step. If a rank cannot, all raise its error."""
        try:
            self.refresh()
        except ValueError as error:
            if self.peers:
                self._exchange(self.optimizers.described(), frozenset(), _REFUSES, NO_OFFER, error)
            raise

    def graph_of(self, joint: Joint, values: Sequence[Any], is_cut: bool = False) -> StepGraph:
        """is_cut: whether microbatches and the context group apply to it."""
        key = joint, self.optimizers.find(values)
        if key not in self._graphs:
            cuts = (self.options.microbatches, self.context) if is_cut else (1, None)
            self._graphs[key] = StepGraph(*key, self.optimizers, self._announcer, *cuts)
        return self._graphs[key]

    def agree(self, graph: StepGraph | None, arguments: Sequence[Any] = ()) -> Terms:
        """A step's first collective, after which all ranks have the first one's buffers.

        Without a graph, this rank will use autograd. Then all do, or the collectives of the model's
        own could come in another order on each.
        """
        optimizers = self.optimizers
        flags = _USES_AUTOGRAD * (graph is None) | _CALLS_OPTIMIZERS * optimizers.must_be_called()
        used = graph.trained if graph else frozenset[int]()
        if self.context:  # It has no replays, so the ranks compare their batches instead.
            offers = [digest_of(graph.fingerprint if graph else None, arguments, self._model)]
        else:
            offers = [self._offer(graph, arguments, flags)]
        if self.peers:
            if graph and self.options.memory_limit:
                flags |= _MAY_NOT_FIT * self.fitter.is_new(graph, self.updates.values(), arguments)
            described = graph.described if graph else optimizers.described()
            used, flags, offers = self._exchange(described, used, flags, offers[0])
            if self.context:
                self.context.check_batches(self.peers.control, offers)
        if self.averager and not flags & _USES_AUTOGRAD:
            self.averager.state.spare_memory.clear()  # It is as large as the gradients.
        replays = self._current_replays()
        choice = replays.choose(offers) if replays else None
        has = lambda flag: bool(flags & flag)
        return Terms(used, has(_USES_AUTOGRAD), has(_CALLS_OPTIMIZERS), choice, has(_MAY_NOT_FIT))

    def _offer(self, graph: StepGraph | None, arguments: Sequence[Any], flags: int) -> int:
        """The CUDA graph that this rank could replay."""
        if not (replays := self._current_replays()):
            return NO_OFFER
        key: Hashable = graph and graph.replay_key(arguments, self.optimizers.arguments.values())
        return replays.offer(key and (key, flags))

    def _exchange(
        self,
        described: tuple[str, ...],
        own: frozenset[int],
        flags: int,
        offer: int,
        refusal: ValueError | None = None,
    ) -> tuple[frozenset[int], int, list[int]]:
        peers, count = self.peers, len(self.optimizers.parameters)
        assert peers
        with self._watching():
            said = offer << _FLAG_BITS | flags
            changed = self._buffers.may_differ()
            used, changed, numbers = peers.agree(described, own, count, changed, self.updates, said)
            for number in numbers:
                flags |= number % (1 << _FLAG_BITS)
            if flags & _REFUSES:
                raise_together(peers.control, refusal)
            if changed:
                peers.share_buffers()
                self._buffers.note_shared()
        return used, flags, [number >> _FLAG_BITS for number in numbers]

    def run(
        self, graph: StepGraph, values: Sequence[Any], arguments: list[Any], terms: Terms
    ) -> Any:
        """Does the rest of the step, and gives the outputs of Dynamo's graph."""
        joint, optimizers = graph.joint, self.optimizers
        key = terms[:3], graph.described
        if is_new := key not in self.updates:
            self.updates[key] = self._plan(graph, terms)
        update = self.updates[key]
        if self.options.memory_limit:
            variant = self._fit(graph, update, arguments, is_new or terms.may_not_fit)
        else:
            variant = graph.variant(update)
        try:
            outputs = self._launch(variant, update, arguments, terms.choice)
        except RuntimeError as error:
            if not is_out_of_memory(error) or terms.uses_autograd:
                raise
            raise self.fitter.out_of_memory(graph, update, graph.arguments(values), error) from None
        self.signals.postpone()
        if self.peers:
            self.peers.note_end(update.used)
        with torch.no_grad():
            for index, position in joint.written.items():
                if not (update.applies and graph.roles[index] in update.used):
                    values[index].copy_(outputs[position])
        positions = variant.positions
        if positions.norm is not None:
            self.grad_norm = outputs[positions.norm]
        if not update.applies and (positions.is_sound is None or outputs[positions.is_sound]):
            if self.options.memory_limit:  # The optimizers' own temporaries get that room.
                memory.cpu_workspace.shelf.clear()
            gradients = {i: outputs[at] for i, at in positions.gradients.items()}
            self._call_optimizers(update, gradients)
        for optimizer in optimizers.all:
            optim.note_step(optimizer)
        return outputs[: joint.outputs]

    def _call_optimizers(self, update: Update, gradients: plain.Gradients) -> None:
        foreign = self.optimizers.foreign()
        for optimizer in foreign:
            owners.prepare(optimizer)
        with self._watching(is_gathering=any(map(owners.owners_of, foreign))):
            apply = functools.partial(self._apply, update)
            plain.call_optimizers(self.optimizers, gradients, apply)

    def _fit(
        self, graph: StepGraph, update: Update, arguments: list[Any], may_fail: bool
    ) -> Variant:
        """With `may_fail`, a collective: if a rank cannot keep to its limit, all raise an error."""
        if not (may_fail and self.peers):
            return self.fitter.variant(graph, update, arguments)
        with failing_together(self.peers.control, MemoryLimitError):
            variant = self.fitter.variant(graph, update, arguments)
        return variant

    def run_after_autograd(self, gradients: plain.Gradients, terms: Terms) -> None:
        """With other ranks, `gradients` are those that `averager` has left."""
        graph, values = self.graph_of_gradients(gradients)
        self.run(graph, values, list(values), terms._replace(used=graph.trained, choice=None))

    def graph_of_gradients(self, gradients: plain.Gradients) -> tuple[StepGraph, list[Any]]:
        parameters = [self.optimizers.parameters[i] for i in gradients or [0]]
        key = *gradients, self.optimizers.described(), self.optimizers.device
        if key not in self._joints:
            self._joints[key] = joint_of_gradients(parameters, len(gradients))
        values = [*parameters, *gradients.values()]
        return self.graph_of(self._joints[key], values), values

    def _apply(self, earlier: Update, gradients: plain.Gradients) -> None:
        """One optimizer's work, from inside its `step()`."""
        self.refresh()
        graph, values = self.graph_of_gradients(gradients)
        if graph not in self._applying:
            costs = {n: value for n, value in earlier.attributes.items() if n != "lap.messages"}
            self._applying[graph] = Update(
                graph.trained,
                earlier.ranks,
                reduces=False,
                checks_faults=False,
                shard=earlier.shard,
                attributes=costs,
            )
        self._launch(graph.variant(self._applying[graph]), self._applying[graph], values, None)

    def _plan(self, graph: StepGraph, terms: Terms) -> Update:
        """With other ranks, a collective."""
        if not (peers := self.peers):
            return self.describe(terms.used, not terms.calls_optimizers, 1, 0, ALONE.attributes())

        control, applies = peers.control, not terms.calls_optimizers
        if terms.uses_autograd:
            assert self.averager and self.averager.state.plan
            costs = self.averager.state.plan.costs.attributes()
            update = self.describe(terms.used, applies, control.size, control.rank, costs)
            return dataclasses.replace(update, reduces=False)

        def propose() -> Any:
            costs, messages = graph.propose(terms.used, peers.costs())
            return dataclasses.astuple(costs), messages.text

        numbers, messages = peers.from_first(propose)
        plan = {**Costs(*numbers).attributes(), "lap.messages": Raw(messages)}
        return self.describe(terms.used, applies, control.size, control.rank, plan)

    def describe(
        self,
        used: frozenset[int],
        applies: bool,
        ranks: int,
        rank: int,
        plan: Mapping[str, Attribute],
    ) -> Update:
        options = self.options
        shard = rank if options.shard and ranks > 1 else None
        if shard is not None and applies and options.overlap_gather:
            plan = {**plan, "lap.gathers": "left out"}
        limit, skips = options.max_grad_norm, options.skip_nonfinite
        return Update(used, ranks, limit, skips, applies=applies, shard=shard, attributes=plan)

    def _current_replays(self) -> Replays | None:
        """None if the step is never replayed."""
        optimizers, peers = self.optimizers, self.peers
        if optimizers.device.type != "cuda" or (peers and not peers.can_replay):
            return None
        if self._replays is None or self._replays.device != optimizers.device:
            self._replays = Replays(optimizers.device, peers.control.rank if peers else 0)
        if self._replayed is not optimizers.arguments:
            self._replayed = optimizers.arguments
            self._replays.forget()
        return self._replays

    def _launch(
        self, variant: Variant, update: Update, arguments: list[Any], choice: Choice | None
    ) -> list[Any]:
        optimizers, stages = self.optimizers, variant.stages
        if update.applies:
            optimizers.require(update.used)
            optimizers.upload()
        arguments += map(optimizers.arguments.__getitem__, variant.extras)
        communicator = self.peers.communicator if self.peers else Alone()
        communicators = {GROUP: communicator}
        if self.context:
            communicators[CONTEXT] = communicator_for(self.context.group, optimizers.device)
        on_cpu = optimizers.device.type == "cpu"
        # Each rank of a context group reads only its own tokens, so a bad one stops no other.
        faults = list[Exception]() if self.context and on_cpu and update.reduces else None

        def begin_updates() -> None:
            self._share_faults(faults)
            self.signals.postpone()
            self._may_be_torn = update.shard is not None

        def run(_: Any, inputs: list[torch.Tensor], symbols: list[int], **options: Any) -> Any:
            arrivals = dict(self.gathers.arrivals(inputs))
            if on_cpu and variant.first_written is not None:
                arrivals[variant.first_written] = begin_updates
            elif not on_cpu:  # The host only queues the work, and cannot tell how far it has got.
                begin_updates()
            if choice and self._replays and variant.fresh is not None:
                return self._replays.run(choice, variant.fresh, stages, inputs, symbols, **options)
            start = functools.partial(self.gathers.start, communicator)
            return stages.run(inputs, symbols, arrivals, start, faults=faults, **options)

        with torch.no_grad(), self._watching():
            outputs = stages.main.run(arguments, run, communicators=communicators)
        if not update.applies:
            self._share_faults(faults)
        self._may_be_torn &= not on_cpu
        if not stages.gathers:
            self.gathers.finish()
        if update.applies:
            torch.autograd.graph.increment_version([optimizers.parameters[i] for i in update.used])
        return outputs

    def _share_faults(self, faults: list[Exception] | None) -> None:
        """A collective, unless `faults` is None. If a rank has one, all raise it."""
        if faults is None or not (peers := self.peers):
            return
        with peers.label_errors("the agreement on the update"):
            (has_any,) = peers.control.maximum([len(faults)], AT_THE_END)
        if has_any:
            raise_together(peers.control, faults[0] if faults else None)

    @contextlib.contextmanager
    def _watching(self, is_gathering: bool = False) -> Iterator[None]:
        """Names a collective that fails. If it leaves half a step, that cannot be saved."""
        try:
            with self.peers.label_errors() if self.peers else contextlib.nullcontext():
                yield
        except CommunicationError as error:
            if is_gathering or self._may_be_torn:
                Torn(error).mark(self._model, self.optimizers.all)
            raise

    def _gathering(self) -> contextlib.AbstractContextManager[None]:
        return self._watching(is_gathering=True)
