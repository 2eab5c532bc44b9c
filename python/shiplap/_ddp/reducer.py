"""A wrapper's state from one backward pass to the next, and the hooks that drive each pass."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _runtime
from .._errors import ShiplapError
from .._graphs import BACKWARD_HOOKS, BackwardGraph
from .._torch import autograd, core
from . import costs, machine, plan
from .agreement import Header, check_same, digest
from .buffers import Buffers, Memory
from .control import Control, control_of
from .local import LocalPass
from .session import Session
from .steps import Steps
from .survey import Survey

_FORWARD_LABEL = "shiplap.forward"
_BROADCAST_BYTES = 64 << 20


class Reducer:
    def __init__(self, module: nn.Module, group: dist.ProcessGroup, cap: int | None) -> None:
        self.module, self.group, self.cap = module, group, cap
        self.ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.parameters = self._named(module.named_parameters())
        devices = {parameter.device for parameter in self.parameters.values()}
        if len(devices) != 1:
            found = " and ".join(sorted(map(str, devices))) or "none"
            raise ValueError(f"the module must have parameters, all on one device, but has {found}")
        (self.device,) = devices
        if self.device.type == "cuda":  # Later, the probe's memory would add to a step's peak.
            machine.measure(self.device)
        self.communicator = _runtime.ProcessGroupCommunicator(group)
        self.syncs_buffers, self.divides_by_all = True, True
        self.moves_gradients = False  # whether one that lies elsewhere may move into its bucket
        self.reduce_dtype: torch.dtype | None = None
        # The benchmarks compare plans with buckets of one size.
        self.fixed_bytes: int | None = None
        self.before_sync: Callable[[], object] = lambda: None
        self.plan: plan.Plan | None = None
        self.spare_buffers: Memory = {}
        self.described: list[str] = []  # the trainable parameters
        self.buckets_started = 0
        self.steps = Steps()

        self._session: Session | None = None
        self._local: LocalPass | None = None
        self._signature: list[Any] = []
        self._planned = self._digest = 0
        self._hooks: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        self._arrivals: dict[str, int] = {}  # the pass in which each gradient last grew
        self._early_streams: dict[int, Any] = {}  # on which one grew before a session began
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

    def connect(self, syncs_state: bool) -> None:
        """A collective: checks that the ranks have one model, and measures their link."""
        entries = [_describe(*pair) for pair in self.parameters.items()]
        if self.syncs_buffers:
            entries += [
                _describe(*pair) for pair in self._named(self.module.named_buffers()).items()
            ]
        check_same(self.control, "models", entries)
        self._watch_parameters()
        check_same(self.control, "trainable parameters", self.described)
        if syncs_state:
            self.broadcast_state(0)
        if self.control.link is None:
            costs.measure_link(self.control, self.group, self.device)

    def costs(self, repeats: int = machine.FOR_A_PLAN) -> costs.Costs:
        link = dict(self.control.link)
        if self.reduce_dtype:
            width = next(iter(self.parameters.values())).element_size()
            link["bandwidth"] *= width / self.reduce_dtype.itemsize
        return costs.Costs(link, machine.measure(self.device, repeats))

    def trainable(self) -> dict[str, Any]:
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def broadcast_state(self, root: int) -> None:
        for batch in _batches([*self.parameters.values(), *self._buffers()]):
            self._start_broadcast(batch, root)()

    def _buffers(self) -> list[torch.Tensor]:
        return list(self._named(self.module.named_buffers()).values()) if self.syncs_buffers else []

    def start_buffer_broadcast(self, root: int) -> Callable[[], None]:
        buffers = self._buffers()
        return self._start_broadcast(buffers, root) if buffers else lambda: None

    @torch.no_grad()
    def _start_broadcast(self, tensors: list[torch.Tensor], root: int) -> Callable[[], None]:
        """Gives the function that finishes it. Autograd does not see the tensors change."""
        targets = [core.local_of(tensor).data for tensor in tensors]
        ends = list(itertools.accumulate(-(-target.nbytes // 16) * 16 for target in targets))
        packed = torch.zeros(ends[-1], dtype=torch.uint8, device=self.device)
        parts = [
            packed[begin : begin + target.nbytes].view(target.dtype).view(target.shape)
            for begin, target in zip([0, *ends], targets)
        ]
        is_root = self.control.rank == root
        for part, target in zip(parts, targets if is_root else ()):
            part.copy_(target)
        message = _runtime.Collective("broadcast", "module state", packed, packed, peer=root)
        handle = self.communicator.start(message)

        def finish() -> None:
            self.communicator.wait(handle)
            for part, target in zip(parts, () if is_root else targets):
                # A dimension that only repeats is written once.
                once = tuple(slice(None if stride else 1) for stride in target.stride())
                target[once].copy_(part[once])

        return finish

    def _watch_parameters(self) -> None:
        """Follows the trainable set, which may change from one step to the next."""
        self.parameters = self._named(self.module.named_parameters())
        trainable = self.trainable()
        signature = [(name, id(p), p.dtype, p.shape) for name, p in trainable.items()]
        if signature != self._signature:
            for name, parameter in trainable.items():
                if not parameter.is_floating_point():
                    raise ShiplapError(f"'{name}' has the unsupported dtype {parameter.dtype}")
            while self._hooks:
                self._hooks.popitem()[1].remove()
            self._signature = signature
            self._names = {id(parameter): name for name, parameter in trainable.items()}
            self.described = [_describe(*pair) for pair in trainable.items()]
            self._digest = digest(self.described)
        for name, parameter in trainable.items():
            # Ours comes last, so that a user's hook sees, and may change, the local gradient.
            hook = self._hooks.get(name)
            if hook is None or not autograd.is_last_hook(parameter, hook.id):
                if hook:
                    hook.remove()
                arrived = functools.partial(_call, weakref.WeakMethod(self._arrived), name)
                self._hooks[name] = parameter.register_post_accumulate_grad_hook(arrived)

    def is_hooked(self, name: str) -> bool:
        return autograd.has_hooks(self.parameters[name], self._hooks[name].id)

    def before_forward(self) -> None:
        if autograd.current_task() < 0:
            self._local = None
            self._abandon(self._session)
        self._watch_parameters()

    def after_forward(self, outputs: Iterable[torch.Tensor], synchronised: bool) -> None:
        """A backward pass is synchronised if it passes through a synchronised forward's outputs."""
        self._armed = synchronised
        if not synchronised:
            return
        forward = self.steps.forward() if self.module.training else None
        begin = functools.partial(_call, weakref.WeakMethod(self._begin), None)
        nodes: set[autograd.Node] = {output.grad_fn for output in outputs} - {None}
        for node in nodes:
            node.register_prehook(begin)
            if forward:
                node.metadata[_FORWARD_LABEL, id(self)] = forward

    def _arrived(self, name: str) -> None:
        self._arrivals[name] = autograd.current_task()
        if self._session:
            return self._session.arrived(name)
        if self.device.type == "cuda":
            handle = _runtime.devices.current_stream(self.device.index)
            if handle not in self._early_streams:
                self._early_streams[handle] = torch.cuda.current_stream(self.device)
        if self._armed:  # The loss may not come from the outputs.
            self._begin()

    def run_graph(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        if self._session:
            return self._session.run(graph, args)
        children = (getattr(n, "variable", None) for n, _ in autograd.current_node().next_functions)
        if self._armed or self.needs_plan or not any(id(c) in self._names for c in children):
            return None
        if self._local is None or self._local.task != autograd.current_task():
            self._local = None
            task = autograd.describe_task()
            if not (self.plan and task and task.accumulates):
                return None
            survey, buffers = Survey(task, self._names, self.is_hooked), self.take_buffers()
            self.spare_buffers = dict(buffers.memory)
            self._local = LocalPass(self.plan, self.parameters, survey, buffers)
            autograd.after_backward(self._finish_local)
        return self._local.run(graph, args)

    def _finish_local(self) -> None:
        if self._local:
            self._local.streams.gather()
        self._local = None

    def _begin(self, _: None = None) -> None:
        if self._session:
            return
        task = autograd.describe_task()
        if task and not task.accumulates:
            return
        if task and task.inputs and not any(id(tensor) in self._names for tensor in task.inputs):
            return
        self._armed = False
        survey = Survey(task, self._names, self.is_hooked)
        forwards = [node.metadata.get((_FORWARD_LABEL, id(self))) for node in survey.inner]
        self.steps.answer([forward for forward in forwards if forward])
        self.before_sync()
        arrived = {name for name, at in self._arrivals.items() if at == autograd.current_task()}
        if self._local and self._local.task == autograd.current_task():
            arrived |= self._local.finished
        self._finish_local()
        while self._early_streams:
            torch.cuda.current_stream(self.device).wait_stream(self._early_streams.popitem()[1])
        session = self._session = Session(self, self._next_header(joined=False), survey)
        # The engine drops this callback as soon as the pass ends, even by an error.
        finish = functools.partial(self._finish)
        weakref.finalize(finish, self._abandon, session).atexit = False
        autograd.after_backward(finish)
        session.start_known(arrived)

    def _next_header(self, joined: bool) -> Header:
        assert self.control
        steps = self.steps
        progress = steps.backwards, steps.skipped, steps.place, steps.passed_place
        steps.backwards += 1
        return Header(
            joined, self._number, *progress, self.buckets_started, self._digest, self.needs_plan
        )

    def _finish(self) -> None:
        assert self._session
        self._session.finish()
        self._session = None

    def _abandon(self, session: Session | None) -> None:
        if session and session is self._session:
            self._session = None
            session.abandon()

    def shadow(self) -> None:
        """On a rank that has joined: takes part in one backward pass of the others."""
        Session(self, self._next_header(joined=True), None).finish()

    def agree_on_plan(self, planner: int, survey: Survey | None) -> None:
        if self.control.link is None:
            costs.measure_link(self.control, self.group, self.device)
        proposal = None
        if self.control.rank == planner:
            assert survey
            measured = self.costs().steadied()
            layout = plan.lay_out(survey.events(), self.trainable(), measured, self.cap)
            if self.fixed_bytes:
                layout = plan.regroup(layout, self.parameters, self.fixed_bytes)
            proposal = layout, dataclasses.astuple(measured), self._digest
        layout, numbers, self._planned = self.control.gather(proposal)[planner]
        self.plan = plan.Plan(layout, costs.Costs(*numbers), self.parameters)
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
        return Buffers(self.plan, self.parameters, self.spare_buffers)


def _describe(name: str, tensor: torch.Tensor) -> str:
    shape, dtype = list(core.local_of(tensor).shape), str(tensor.dtype).removeprefix("torch.")
    return f"'{name}' of {dtype} {shape}"


def _batches(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    totals = itertools.accumulate(core.local_of(tensor).nbytes for tensor in tensors)
    for _, pairs in itertools.groupby(zip(totals, tensors), lambda p: p[0] // _BROADCAST_BYTES):
        yield [tensor for _, tensor in pairs]


def _call(method: weakref.WeakMethod[Any], argument: Any, _: Any) -> None:
    """A hook must not keep its wrapper alive."""
    if bound := method():
        bound(argument)


_REDUCERS: weakref.WeakSet[Reducer] = weakref.WeakSet()


def _run_graph(graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
    results = (reducer.run_graph(graph, args) for reducer in list(_REDUCERS))
    return next((outputs for outputs in results if outputs is not None), None)


BACKWARD_HOOKS.append(_run_graph)
