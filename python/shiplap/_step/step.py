"""`shiplap.TrainingStep`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compile.api import original_of
from .._compile.fallbacks import Announcer
from .._compile.joint import Joint, Tracer
from .._distributed.costs import Costs
from .._distributed.plan import GROUP
from .._runtime import Alone
from .._torch import core
from . import microbatches as batches
from .exchange import Exchange
from .function import accumulator_name
from .gathers import Gathers
from .optimizers import Optimizers
from .peers import Peers
from .replay import NO_OFFER, Choice, Replays
from .shares import Shares
from .variants import ALONE, StepGraph, Variant

_ADVICE = ". For such a model, use shiplap.DistributedDataParallel or shiplap.compile"


@dataclasses.dataclass(frozen=True)
class Options:
    loss: Callable[..., Any] | None
    max_grad_norm: float | None
    microbatches: int
    shard: bool
    overlap_gather: bool

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise TypeError(
                f"loss must be a function of the model and the batch, not {self.loss!r}"
            )
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self.max_grad_norm}")
        if not isinstance(self.microbatches, int) or self.microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, not {self.microbatches!r}")
        if self.overlap_gather and not self.shard:
            raise ValueError("overlap_gather needs shard=True: only shards are gathered")

    def exchange(
        self, used: Any, costs: Costs, plan: Any, names: Sequence[str], shares: Shares | None
    ) -> Exchange:
        overlaps = self.overlap_gather and shares is not None
        norm = None if self.max_grad_norm in (None, math.inf) else float(self.max_grad_norm or 0)
        return Exchange(
            used, norm, "sum", costs, names=names, shares=shares, overlaps=overlaps, **plan
        )


@dataclasses.dataclass
class _Progress:
    """Of one step."""

    accumulated: frozenset[int] = frozenset()
    writes: bool = False
    exchange: Exchange | None = None
    messages: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)


class TrainingStep:
    """Forward, backward, the gradients' exchange, clipping and the update, as one module.

    Call it with a batch. It gives this rank's loss, and sets no `.grad`. If there is a process
    group, the step is data-parallel, and making it is a collective.

    optimizer: PyTorch's `AdamW`, `Adam`, `SGD` or `Muon`, or a list of them. They keep the state,
        and their settings are read at each step.
    loss: `loss(model, *args, **kwargs)`. By default, the model's scalar result or its `.loss`.
    max_grad_norm: clips as `clip_grad_norm_` does, over the optimizers' parameters.
    microbatches: splits the batch into so many parts, whose losses count by their rows.
    shard: each rank keeps and updates its share of the optimizers' state, as DTensors.
    overlap_gather: with `shard`, the new parameters travel beside the next forward pass.
    strict: as in `shiplap.compile`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loss: Callable[..., Any] | None = None,
        *,
        max_grad_norm: float | None = None,
        microbatches: int = 1,
        process_group: dist.ProcessGroup | None = None,
        shard: bool = False,
        overlap_gather: bool = False,
        strict: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"TrainingStep takes a module, not {model!r}")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError("a TrainingStep is data-parallel itself: give it the wrapper's .module")
        if process_group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in the process group")
        self._options = Options(loss, max_grad_norm, microbatches, shard, overlap_gather)
        self._announcer = Announcer(strict or getattr(model, "_shiplap_strict", False))
        self._model = model = original_of(model)
        group: Any = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        self._ranks = group.size() if group else 1
        self._optimizers = optimizers = Optimizers(
            model, optimizer, group if shard and self._ranks > 1 else None
        )
        function = (lambda *args, **kwargs: loss(model, *args, **kwargs)) if loss else model
        seed = 1 / self._ranks if microbatches == 1 else None
        self._tracer = Tracer(function, "a TrainingStep", seed, _ADVICE)
        self._tracer.is_data_parallel = self._ranks > 1
        weakref.finalize(self, self._tracer.forget_function)
        self._peers: Peers | None = None
        if self._ranks > 1:
            parameters = dict(model.named_parameters())
            parameters.update(zip(optimizers.names, optimizers.parameters))
            entries = [f"{name}={getattr(self._options, name)}" for name in _SHARED_OPTIONS]
            entries += optimizers.described()
            device = optimizers.device
            self._peers = Peers(group, device, model, parameters, entries, not overlap_gather)
        naming: Any = self._peers.naming if self._peers else contextlib.nullcontext
        self._naming = naming
        self._gathers = Gathers(model, lambda label: naming(f"the bucket '{label}'"))
        self._replays: Replays | None = None
        self._replayed: object = None  # the optimizers' arguments, whose addresses the graphs hold
        self._layout: object = None

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        for leaf in core.leaves((args, kwargs)):
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
                raise ValueError(
                    "a TrainingStep sends no gradient back into its arguments: detach them, or "
                    "compute them in `loss`"
                )
        if self._optimizers.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a TrainingStep makes its own CUDA graphs: call it outside yours")
        self._refresh()
        parts = list(batches.split((args, kwargs), self._options.microbatches))
        progress, total = _Progress(), None
        self._gathers.unguard()
        try:
            for number, (share, arguments) in enumerate(parts, 1):
                run = functools.partial(self._run, progress, share, number == len(parts))
                loss = self._tracer.call(run, *arguments)
                loss = loss if share == 1 else loss * share
                total = loss if total is None else total + loss
            if self._peers and progress.writes:
                self._peers.share_buffers()
            if self._peers and progress.exchange:
                communicator, parameters = self._peers.communicator, self._optimizers.parameters
                self._gathers.start(communicator, progress.exchange, progress.messages, parameters)
        finally:
            self._gathers.guard()
        assert total is not None
        return total

    def finish(self) -> None:
        """With `overlap_gather`, waits until this rank's parameters are whole. No other rank needs
        to call it. The model's own calls, `state_dict` and `load_state_dict` wait too."""
        self._gathers.finish()

    def _refresh(self) -> None:
        self._optimizers.refresh()
        if self._layout is self._optimizers.layout:
            return
        self._gathers.finish()
        self._layout = self._optimizers.layout
        self._graphs: dict[Any, StepGraph] = {}
        self._described: dict[StepGraph, tuple[str, ...]] = {}
        self._exchanges: dict[Any, tuple[Exchange, list[Any], torch.Tensor]] = {}
        self._accumulators: dict[str, torch.Tensor] = {}
        self._seeds: dict[Any, torch.Tensor] = {}

    def _graph_of(self, joint: Joint, values: Sequence[Any]) -> StepGraph:
        key = joint, self._optimizers.find(values)
        if key not in self._graphs:
            self._optimizers.provide(())  # The parameters may have another dtype or device now.
            graph = self._graphs[key] = StepGraph(*key, self._optimizers, self._announcer)
            self._described[graph] = tuple(self._optimizers.described())
        return self._graphs[key]

    def _run(
        self, progress: _Progress, share: float, is_last: bool, joint: Joint, values: Sequence[Any]
    ) -> list[Any]:
        """Stands for Dynamo's graph."""
        graph, optimizers = self._graph_of(joint, values), self._optimizers
        optimizers.refuse_hooks(graph.trained)
        progress.writes |= graph.writes
        arguments = graph.arguments(values, self._seed(share, graph.loss_dtype))
        with torch.no_grad():
            if is_last:
                outputs = self._update(graph, arguments, progress)
            else:
                self._clear_accumulators(graph.trained - progress.accumulated)
                progress.accumulated |= graph.trained
                outputs = self._accumulate(graph, arguments)
            updated = progress.exchange.used if progress.exchange else ()
            for index, position in joint.written.items():
                if graph.roles[index] not in updated:
                    values[index].copy_(outputs[position])
        return outputs[: joint.outputs]

    def _seed(self, share: float, dtype: torch.dtype) -> torch.Tensor | None:
        if self._options.microbatches == 1:
            return None
        key = share, dtype, self._optimizers.device
        if key not in self._seeds:
            self._seeds[key] = torch.full((), share / self._ranks, dtype=dtype, device=key[2])
        return self._seeds[key]

    def _clear_accumulators(self, numbers: frozenset[int]) -> None:
        for i in numbers:
            name, p = accumulator_name(self._optimizers.names[i]), self._optimizers.parameters[i]
            kept = self._accumulators.get(name)
            if kept is None or (kept.dtype, kept.device) != (p.dtype, p.device):
                kept = self._accumulators[name] = p.new_empty(p.shape)
            kept.zero_()

    def _accumulate(self, graph: StepGraph, arguments: list[Any]) -> list[Any]:
        variant, replays = graph.variant(None), self._current_replays()
        tensors = *self._optimizers.parameters, *self._accumulators.values()
        key = graph.replay_key(None, arguments, tensors) if replays else None
        choice = replays.choose_alone(key) if replays else None
        return self._launch(variant, arguments, choice)

    def _update(self, graph: StepGraph, arguments: list[Any], progress: _Progress) -> list[Any]:
        optimizers, peers = self._optimizers, self._peers
        used = graph.trained | progress.accumulated if progress.accumulated else graph.trained

        def replay_key() -> Hashable | None:
            tensors = *optimizers.arguments.values(), *self._accumulators.values()
            return graph.replay_key(progress.accumulated, arguments, tensors)

        choice = None
        if peers:
            # The ranks' keys decide the exchange, so they need not wait for it.
            replays = self._current_replays()
            offer = replays.offer(replay_key()) if replays else NO_OFFER
            count, described = len(optimizers.parameters), self._described[graph]
            used, progress.writes, offers = peers.agree(
                described, used, count, progress.writes, self._exchanges, offer
            )
            choice = replays.choose_together(offers) if replays else None
        key = used, self._described[graph]
        if key not in self._exchanges:
            flags = [float(i in used) for i in range(len(optimizers.parameters))]
            self._exchanges[key] = (
                self._plan(graph, used),
                [optimizers.parameters[i] for i in used],
                torch.tensor(flags, dtype=torch.float32, device="cpu"),
            )
        exchange, parameters, increments = self._exchanges[key]
        variant = graph.variant(exchange, progress.accumulated)
        optimizers.require(used)
        optimizers.upload()
        if not peers and (replays := self._current_replays()):
            choice = replays.choose_alone(replay_key())
        outputs = self._launch(variant, arguments, choice)
        self._gathers.wait()
        optimizers.note_step(increments)
        torch.autograd.graph.increment_version(parameters)
        if peers:
            peers.note_end(exchange.buckets or ())
        progress.exchange = exchange
        for transfer, positions in variant.late.items():
            progress.messages[transfer] = [at and outputs[at] for at in positions]
        return outputs

    def _plan(self, graph: StepGraph, used: frozenset[int]) -> Exchange:
        """With other ranks, a collective."""
        optimizers, peers = self._optimizers, self._peers
        if not peers:
            return self._options.exchange(used, ALONE, {}, optimizers.names, None)

        def propose() -> Any:
            costs = peers.costs().snapped_to_cache(optimizers.device)
            costs = costs if optimizers.shares is None else costs.halved()
            return dataclasses.astuple(costs), graph.propose(used, costs)

        numbers, plan = peers.from_first(propose)
        return self._options.exchange(
            used, Costs(*numbers), plan, optimizers.names, optimizers.shares
        )

    def _current_replays(self) -> Replays | None:
        """None if the step is never replayed."""
        optimizers, peers = self._optimizers, self._peers
        if optimizers.device.type != "cuda" or (peers and not peers.can_replay):
            return None
        if self._replays is None or self._replays.device != optimizers.device:
            self._replays = Replays(optimizers.device, peers.control.rank if peers else 0)
        if self._replayed is not optimizers.arguments:
            self._replayed = optimizers.arguments
            self._replays.forget()
        return self._replays

    def _launch(self, variant: Variant, arguments: list[Any], choice: Choice | None) -> list[Any]:
        tensors = self._optimizers.arguments
        tensors = {**tensors, **self._accumulators} if self._accumulators else tensors
        arguments += map(tensors.__getitem__, variant.extras)
        peers = self._peers
        options: dict[str, Any] = {
            "communicators": {GROUP: peers.communicator if peers else _ALONE}
        }
        if arrivals := self._gathers.arrivals():
            ports = variant.ports
            options["arrivals"] = {ports[i]: wait for i, wait in arrivals.items() if i in ports}
        elif choice and self._replays and variant.fresh is not None:
            options["run"] = functools.partial(self._replays.run, choice, variant.fresh)
        with self._naming():
            return variant.program.run(arguments, **options)


_ALONE = Alone()
_SHARED_OPTIONS = "max_grad_norm", "shard", "overlap_gather"
