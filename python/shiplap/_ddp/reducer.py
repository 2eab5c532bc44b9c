"""A wrapper's state from one backward pass to the next, and the hooks that drive each pass."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _runtime
from .._compile.graphs import BACKWARD_HOOKS, BackwardGraph
from .._distributed import costs, machine, plan, state
from .._distributed.agreement import DisagreementError, Header, check_same, digest
from .._distributed.control import Control, control_of
from .._support.errors import OverlapWarning, ShiplapError
from .._torch import autograd, core
from .backward import Backward
from .buffers import Buffers, Memory, gradient_dtype, gradient_layouts
from .kept_gradients import KeptGradients
from .module_buffers import RootBuffers
from .shards import refuse_shards_within
from .skip_detection import Forward, Steps
from .sources import GradientSources
from .synced import SyncedBackward

_FORWARD_LABEL = "shiplap.forward"
_STRAY = (
    "a forward pass ran inside no_sync() and its backward pass outside, so its gradients were not "
    "averaged: the forward pass decides. Put both inside, or both outside"
)


@dataclasses.dataclass(eq=False)
class _Open:
    """Lives as long as a forward pass's graph."""

    forward: Forward | None


class Reducer:
    """Tells a synchronised backward pass from any other, and hands each its graphs and gradients.

    A pass is synchronised from the moment that it reaches the outputs of a synchronised forward
    pass, or any parameter while the latest forward pass was one.
    """

    def __init__(self, module: nn.Module, group: dist.ProcessGroup, cap: int | None) -> None:
        self.module, self.group, self.cap = module, group, cap
        self.ignored = autograd.ignored_by_ddp(module)
        self.parameters = self._named(module.named_parameters())
        devices = {parameter.device for parameter in self.parameters.values()}
        if len(devices) != 1:
            found = " and ".join(sorted(map(str, devices))) or "none"
            raise ValueError(f"the module must have parameters, all on one device, but has {found}")
        (self.device,) = devices
        refuse_shards_within(group, self.parameters | self._named(module.named_buffers()))
        if self.device.type == "cuda":  # Later, the probe's memory would add to a step's peak.
            machine.measure(self.device)
        self.syncs_buffers, self.divides_by_all = True, True
        self.moves_gradients = False  # whether one that lies elsewhere may move into its bucket
        self.reduce_dtype: torch.dtype | None = None
        self.fixed_buckets: list[list[str]] | None = None  # for benchmarks, in place of a plan
        self.before_sync: Callable[[], object] = lambda: None
        self.is_in_no_sync: Callable[[], bool] = lambda: False
        self.plan: plan.Plan | None = None
        self.spare_buffers: Memory = {}
        self.kept = KeptGradients()
        self.root_buffers: RootBuffers | None = None
        self.described: list[str] = []  # the trainable parameters
        self.buckets_started = 0
        self.late: dict[str, str] = {}  # that of the latest synchronised pass
        self.steps = Steps()

        self._synced: SyncedBackward | None = None
        self._local: Backward | None = None
        self._told: set[str] = set()  # what has had its warning
        self._signature: list[Any] = []
        self._planned = self._digest = 0
        self._hooks: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._arrivals: dict[str, int] = {}  # the pass in which each gradient last grew
        self._early_streams: dict[int, Any] = {}  # on which one grew before a pass knew
        self._open_forwards: weakref.WeakSet[_Open] = weakref.WeakSet()
        self._armed = False
        _REDUCERS.add(self)

    def _named(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        return {name: tensor for name, tensor in pairs if name not in self.ignored}

    @functools.cached_property
    def control(self) -> Control:
        control = control_of(self.group, self.device)
        control.wrappers += 1
        self._number = control.wrappers
        return control

    @property
    def needs_plan(self) -> bool:
        return self._planned != self._digest

    def connect(self, syncs_state: bool, with_buffers: bool) -> None:
        """A collective: checks that the ranks have one model, and measures their link."""
        buffers = self._named(self.module.named_buffers()) if with_buffers else {}
        entries = [state.describe(*pair) for pair in (self.parameters | buffers).items()]
        check_same(self.control, "models", entries)
        self._watch_parameters()
        check_same(self.control, "trainable parameters", self.described)
        if syncs_state:
            tensors = [*self.parameters.values(), *buffers.values()]
            state.broadcast_now(self.group, self.device, tensors, 0)
        if self.control.link is None:
            costs.measure_link(self.control, self.group, self.device)

    def costs(self, repeats: int = machine.FOR_A_PLAN) -> costs.Costs:
        link = dict(self.control.link)
        if self.reduce_dtype:
            width = gradient_dtype(next(iter(self.parameters.values()))).itemsize
            link["bandwidth"] *= width / self.reduce_dtype.itemsize
        return costs.Costs(link, machine.measure(self.device, repeats))

    def trainable(self) -> dict[str, Any]:
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def broadcast_state(self, root: int) -> None:
        self.root_buffers = None
        tensors = [*self.parameters.values(), *state.common_to_all(self.control, self.buffers())]
        state.broadcast_now(self.group, self.device, tensors, root)

    def buffers(self) -> dict[str, torch.Tensor]:
        return self._named(self.module.named_buffers()) if self.syncs_buffers else {}

    def _watch_parameters(self) -> None:
        """Follows the trainable set, which may change from one step to the next."""
        self.parameters = self._named(self.module.named_parameters())
        trainable = self.trainable()
        signature = [
            (name, id(p), p.dtype, gradient_dtype(p), p.shape) for name, p in trainable.items()
        ]
        if signature != self._signature:
            refuse_shards_within(self.group, trainable)
            for name, parameter in trainable.items():
                if not parameter.is_floating_point():
                    raise ShiplapError(f"'{name}' has the unsupported dtype {parameter.dtype}")
            while self._hooks:
                self._hooks.popitem()[1].remove()
            self._signature = signature
            self._names = {id(parameter): name for name, parameter in trainable.items()}
            self.described = [state.describe(*pair) for pair in gradient_layouts(trainable).items()]
            self._digest = digest(self.described)
        for name, parameter in trainable.items():
            if autograd.steps_in_backward(parameter):
                raise NotImplementedError(
                    "Shiplap's wrapper does not support _apply_optimizer_in_backward, "
                    f"which '{name}' has"
                )
            # Ours comes last, so that a user's hook sees, and may change, the local gradient.
            hook = self._hooks.get(name)
            if hook is None or not autograd.is_last_hook(parameter, hook.id):
                if hook:
                    hook.remove()
                arrived = functools.partial(_call, weakref.WeakMethod(self._arrived), name)
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(arrived)

    def is_hooked(self, name: str) -> bool:
        own = self._hooks.get(name)
        return autograd.has_hooks(self.parameters[name], own.id if own else -1)

    def take_root_buffers(self) -> None:
        """Call it before any forward pass."""
        if self.root_buffers is None or autograd.current_task() >= 0:
            return
        arrived, self.root_buffers = self.root_buffers, None
        with torch.inference_mode(False), torch.no_grad():
            buffers = self.buffers()
            values = arrived.next_values(buffers)
            if self._open_forwards:  # Their backward passes must see the values that they used.
                state.renew_shared_buffers(self.module, values.keys())
                buffers = self.buffers()
        for name, value in values.items():
            state.overwrite(core.local_of(buffers[name]).data, value)

    def before_forward(self) -> None:
        if autograd.current_task() < 0:
            self._finish_local()
            self._abandon(self._synced)
        self._watch_parameters()

    def after_forward(self, outputs: Iterable[torch.Tensor], synchronised: bool) -> None:
        """A backward pass is synchronised if it passes through a synchronised forward's outputs."""
        self._armed = synchronised
        forward = self.steps.forward() if synchronised and self.module.training else None
        reached = self._begin if synchronised else self._reach_unsynchronised
        hook, token = functools.partial(_call, weakref.WeakMethod(reached), None), _Open(forward)
        self._open_forwards.add(token)
        nodes: set[autograd.Node] = {output.grad_fn for output in outputs} - {None}
        for node in nodes:
            node.register_prehook(hook)
            node.metadata[_FORWARD_LABEL, id(self)] = token

    def _reach_unsynchronised(self, _: None) -> None:
        if token := autograd.current_node().metadata.get((_FORWARD_LABEL, id(self))):
            self._close(token)
        if self._synced or self.is_in_no_sync() or _STRAY in self._told:
            return
        task, before = autograd.describe_task(), self.steps.backwards

        def warn_unless_synchronised() -> None:
            if self.steps.backwards == before and _STRAY not in self._told:
                self._told.add(_STRAY)
                warnings.warn(_STRAY, stacklevel=1)

        if task and task.accumulates:
            autograd.after_backward(warn_unless_synchronised)

    def _close(self, token: _Open) -> None:
        if not core.keeps_graph():
            self._open_forwards.discard(token)

    def _arrived(self, name: str) -> None:
        self._arrivals[name] = autograd.current_task()
        if self._synced:
            return self._synced.arrived(name)
        if self._local:
            self._local.arrived(name)
        if self.device.type == "cuda":
            handle = _runtime.devices.current_stream(self.device.index)
            if handle not in self._early_streams:
                self._early_streams[handle] = torch.cuda.current_stream(self.device)
        if self._armed:  # The loss may not come from the outputs.
            self._begin()

    def run_graph(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        if self._synced:
            return self._synced.run(graph, args)
        children = (getattr(n, "variable", None) for n, _ in autograd.current_node().next_functions)
        if self._armed or self.needs_plan or not any(id(c) in self._names for c in children):
            return None
        if self._local is None or self._local.task != autograd.current_task():
            self._finish_local()
            task = autograd.describe_task()
            if not (self.plan and task and task.accumulates):
                return None
            sources = GradientSources(task, self._names, self.is_hooked)
            buffers = self.take_buffers()
            self.spare_buffers = dict(buffers.memory)
            self._local = Backward(self, sources, buffers)
            self._local.begin(self._arrived_so_far(), Counter())
            autograd.after_backward(self._finish_local)
        return self._local.run(graph, args)

    def _arrived_so_far(self) -> set[str]:
        """In this pass. The current stream waits for them."""
        while self._early_streams:
            torch.cuda.current_stream(self.device).wait_stream(self._early_streams.popitem()[1])
        return {name for name, task in self._arrivals.items() if task == autograd.current_task()}

    def _finish_local(self) -> None:
        if self._local:
            self._local.finish()
        self._local = None

    def _begin(self, _: None = None) -> None:
        if self._synced:
            return
        task = autograd.describe_task()
        if task and not task.accumulates:
            return
        if task and task.inputs and not any(id(tensor) in self._names for tensor in task.inputs):
            return
        self._armed = False
        sources = GradientSources(task, self._names, self.is_hooked)
        labels = (node.metadata.get((_FORWARD_LABEL, id(self))) for node in sources.inner)
        tokens = list(filter(None, labels))
        self.steps.answer([token.forward for token in tokens if token.forward])
        for token in tokens:
            self._close(token)
        self.before_sync()
        written: Counter[str] = Counter()
        if self._local and self._local.task == autograd.current_task():
            written = self._local.written
        self._finish_local()
        arrived = self._arrived_so_far()
        synced = self._synced = SyncedBackward(self, self._next_header(joined=False), sources)
        # The engine drops this callback as soon as the pass ends, even by an error.
        finish = functools.partial(self._finish)
        weakref.finalize(finish, self._abandon, synced).atexit = False
        autograd.after_backward(finish)
        synced.begin(arrived, written)

    def _next_header(self, joined: bool) -> Header:
        assert self.control
        steps = self.steps
        progress = steps.backwards, steps.skipped, steps.place, steps.passed_place
        steps.backwards += 1
        buffers = digest([state.describe(*pair) for pair in self.buffers().items()])
        digests = self._digest, buffers
        return Header(
            joined, self._number, *progress, self.buckets_started, *digests, self.needs_plan
        )

    def _finish(self) -> None:
        assert self._synced
        self._synced.finish()
        self.late, drifted, self._synced = self._synced.late, self._synced.drifted, None
        if drifted:
            raise DisagreementError(drifted)
        for cause in sorted(set(self.late.values()) - self._told):
            self._told.add(cause)
            warnings.warn(describe_loss(self.late, cause), OverlapWarning, stacklevel=1)

    def _abandon(self, synced: SyncedBackward | None) -> None:
        if synced and synced is self._synced:
            self._synced = None
            synced.abandon()

    def shadow(self) -> None:
        """On a rank that has joined: takes part in one backward pass of the others."""
        nothing = GradientSources(None, {}, self.is_hooked)
        SyncedBackward(self, self._next_header(joined=True), nothing).finish()

    def agree_on_plan(self, planner: int, sources: GradientSources) -> None:
        if self.control.link is None:
            costs.measure_link(self.control, self.group, self.device)
        proposal = None
        if self.control.rank == planner:
            measured, fixed = self.costs().snapped_to_cache(self.device), self.fixed_buckets
            events: Any = [name for names in fixed for name in names] if fixed else sources.events()
            # Some may be frozen for the moment, as when a step toggles between optimizers.
            watched = {name: self.parameters[name] for name in self._names.values()}
            layout = plan.lay_out(events, gradient_layouts(watched), measured, self.cap, fixed)
            proposal = layout, dataclasses.astuple(measured), self._digest
        layout, numbers, self._planned = self.control.gather(proposal)[planner]
        self.plan = plan.Plan(layout, costs.Costs(*numbers), gradient_layouts(self.parameters))
        self.spare_buffers = {}

    def take_buffers(self, keeps_gradients: bool = False) -> Buffers:
        """The last pass's, unless something that must not change still lies there."""
        assert self.plan
        if keeps_gradients:
            self.spare_buffers = {
                dtype: memory
                for dtype, memory in self.spare_buffers.items()
                if autograd.users_of(memory) == 1
            }
        self.kept.move_out(self.parameters, self.spare_buffers)
        buffers = Buffers(self.plan, self.parameters, self.spare_buffers)
        self.kept.watch(buffers)
        return buffers


def describe_loss(late: dict[str, str], cause: str) -> str:
    first, *others = (name for name in late if late[name] == cause)
    also = f" The same holds for {len(others)} more." if others else ""
    return (
        f"the all-reduce of '{first}' cannot overlap the graph that computes its gradient, and "
        f"later buckets wait for it: {cause}.{also}"
    )


def _call(method: weakref.WeakMethod[Any], argument: Any, _: Any) -> None:
    """A hook must not keep its wrapper alive."""
    if bound := method():
        bound(argument)


_REDUCERS: weakref.WeakSet[Reducer] = weakref.WeakSet()


def _run_graph(graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
    results = (reducer.run_graph(graph, args) for reducer in list(_REDUCERS))
    return next((outputs for outputs in results if outputs is not None), None)


BACKWARD_HOOKS.append(_run_graph)
