"""The hooks that notice each backward pass of a wrapper, and drive it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _runtime
from .._compile.graphs import BACKWARD_HOOKS, BackwardGraph
from .._distributed.agreement import DisagreementError
from .._distributed.state import overwrite, renew_shared_buffers
from .._support.errors import OverlapWarning
from .._torch import autograd, core, groups
from .backward import Backward
from .skip_detection import Forward, SkipDetector
from .sources import GradientSources
from .state import WrapperState
from .synced import SyncedBackward

_FORWARD_LABEL = "shiplap.forward"
_BACKWARD_OUTSIDE_NO_SYNC = (
    "a forward pass ran inside no_sync() and its backward pass outside, so its gradients were not "
    "averaged: the forward pass decides. Put both inside, or both outside"
)


@dataclasses.dataclass(eq=False)
class _OpenForward:
    """Lives as long as a forward pass's autograd graph, whose nodes hold it."""

    forward: Forward | None


class Reducer:
    """Tells a synchronised backward pass from any other, and hands each its graphs and gradients.

    A pass is synchronised from the moment that it reaches the outputs of a synchronised forward
    pass, or any parameter while the latest forward pass was one.
    """

    def __init__(self, state: WrapperState) -> None:
        self.state, self.device = state, state.device
        self.before_sync: Callable[[], object] = lambda: None
        self.is_in_no_sync: Callable[[], bool] = lambda: False
        self.is_worth_a_warning: Callable[[str], bool] = lambda cause: True
        self.overlap_losses: dict[str, str] = {}  # as in the latest `SyncedBackward`
        self.skips = SkipDetector()

        self._synced: SyncedBackward | None = None
        self._local: Backward | None = None  # a pass under no_sync
        self._synced_passes = 0
        self._warned: set[str] = set()
        self._arrivals: dict[str, int] = {}  # the pass in which each gradient last grew
        # The streams on which gradients grew before their pass was known to be synchronised.
        self._early_streams: dict[int, Any] = {}
        self._open_forwards: weakref.WeakSet[_OpenForward] = weakref.WeakSet()
        self._expects_sync = False  # whether the latest forward pass awaits a synchronised pass

    def notice_passes(self) -> None:
        """From now on, it is offered every compiled backward graph."""
        _REDUCERS.add(self)

    def connect(self, syncs_state: bool, with_buffers: bool) -> None:
        """A collective: checks that the ranks have one model, and measures their link."""
        state = self.state
        self._watch_parameters()
        tensors = state.parameters | (state.replicas.buffers() if with_buffers else {})
        settings = {"trainable parameters": state.described}
        state.replicas.connect(tensors, settings, broadcasts=syncs_state)

    def _watch_parameters(self) -> None:
        self.state.watch_parameters(
            lambda name: functools.partial(_call, weakref.WeakMethod(self._arrived), name)
        )

    @contextlib.contextmanager
    def only_within(self) -> Iterator[None]:
        """Sees the forward and backward passes in this context, and none until the next one."""
        self.notice_passes()
        try:
            self.before_forward()
            yield
        finally:
            self._finish_local()
            self._abandon(self._synced)
            self._expects_sync = False
            self.state.remove_hooks()
            _REDUCERS.discard(self)

    def take_root_buffers(self) -> None:
        """Call it before any forward pass."""
        state = self.state
        if state.root_buffers is None or autograd.current_task() >= 0:
            return
        arrived, state.root_buffers = state.root_buffers, None
        with torch.inference_mode(False), torch.no_grad():
            buffers = state.buffers()
            values = arrived.next_values(buffers)
            if self._open_forwards:  # Their backward passes must see the values that they used.
                renew_shared_buffers(state.module, values.keys())
                buffers = state.buffers()
        for name, value in values.items():
            overwrite(core.local_of(buffers[name]).data, value)

    def before_forward(self) -> None:
        if autograd.current_task() < 0:
            self._finish_local()
            self._abandon(self._synced)
        self._watch_parameters()

    def after_forward(self, outputs: Iterable[torch.Tensor], synchronised: bool) -> None:
        """A backward pass is synchronised if it passes through a synchronised forward's outputs."""
        self._expects_sync = synchronised
        forward = self.skips.note_forward() if synchronised and self.state.module.training else None
        reached = self._begin if synchronised else self._reach_unsynchronised
        hook, token = (
            functools.partial(_call, weakref.WeakMethod(reached), None),
            _OpenForward(forward),
        )
        self._open_forwards.add(token)
        nodes: set[autograd.Node] = {output.grad_fn for output in outputs} - {None}
        for node in nodes:
            node.register_prehook(hook)
            node.metadata[_FORWARD_LABEL, id(self)] = token

    def _reach_unsynchronised(self, _: None) -> None:
        if token := autograd.current_node().metadata.get((_FORWARD_LABEL, id(self))):
            self._close(token)
        if self._synced or self.is_in_no_sync() or _BACKWARD_OUTSIDE_NO_SYNC in self._warned:
            return
        task, before = autograd.describe_task(), self._synced_passes

        def warn_unless_synchronised() -> None:
            if self._synced_passes == before and _BACKWARD_OUTSIDE_NO_SYNC not in self._warned:
                self._warned.add(_BACKWARD_OUTSIDE_NO_SYNC)
                warnings.warn(_BACKWARD_OUTSIDE_NO_SYNC, stacklevel=1)

        if task and task.accumulates:
            autograd.after_backward(warn_unless_synchronised)

    def _close(self, token: _OpenForward) -> None:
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
        if self._expects_sync:  # The loss may bypass the outputs, as a penalty alone does.
            self._begin()

    def run_graph(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        if self._synced:
            return self._synced.run(graph, args)
        children = (getattr(n, "variable", None) for n, _ in autograd.current_node().next_functions)
        if (
            self._expects_sync
            or self.state.needs_plan
            or not any(id(c) in self.state.names for c in children)
        ):
            return None
        if self._local is None or self._local.task != autograd.current_task():
            self._finish_local()
            task = autograd.describe_task()
            if not (self.state.plan and task and task.accumulates):
                return None
            sources = GradientSources(task, self.state.names, self.state.has_user_hook)
            buckets = self.state.take_bucket_memory()
            self.state.spare_memory = dict(buckets.memory)
            self._local = Backward(self.state, sources, buckets)
            self._local.begin(self._arrived_so_far(), Counter())
            autograd.after_backward(self._finish_local)
        return self._local.run(graph, args)

    def _arrived_so_far(self) -> set[str]:
        """The gradients that have grown in this pass. The current stream waits for them."""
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
        if (
            task
            and task.inputs
            and not any(id(tensor) in self.state.names for tensor in task.inputs)
        ):
            return
        self._expects_sync = False
        state = self.state
        sources = GradientSources(task, state.names, state.has_user_hook, state.sends_last)
        labels = (node.metadata.get((_FORWARD_LABEL, id(self))) for node in sources.inner)
        tokens = list(filter(None, labels))
        self.skips.note_backward([token.forward for token in tokens if token.forward])
        for token in tokens:
            self._close(token)
        self.before_sync()
        written: Counter[str] = Counter()
        if self._local and self._local.task == autograd.current_task():
            written = self._local.written
        self._finish_local()
        arrived = self._arrived_so_far()
        self._synced_passes += 1
        synced = self._synced = SyncedBackward(self.state, sources, self.skips, joined=False)
        # The engine drops this callback as soon as the pass ends, even by an error.
        finish = functools.partial(self._finish)
        weakref.finalize(finish, self._abandon, synced).atexit = False
        autograd.after_backward(finish)
        synced.begin(arrived, written)

    def _finish(self) -> None:
        assert self._synced
        self._synced.finish()
        self.overlap_losses, drifted = self._synced.overlap_losses, self._synced.drifted
        self._synced = None
        if drifted:
            raise DisagreementError(drifted)
        for cause in sorted(set(self.overlap_losses.values()) - self._warned):
            self._warned.add(cause)
            message = _describe_loss(self.overlap_losses, cause)
            if self.is_worth_a_warning(cause) and groups.is_first_to_say(message):
                warnings.warn(message, OverlapWarning, stacklevel=1)

    def _abandon(self, synced: SyncedBackward | None) -> None:
        if synced and synced is self._synced:
            self._synced = None
            synced.abandon()

    def shadow(self) -> None:
        """On a rank that has joined: takes part in one backward pass of the others."""
        self._synced_passes += 1
        nothing = GradientSources(None, {}, self.state.has_user_hook)
        SyncedBackward(self.state, nothing, self.skips, joined=True).finish()


def _describe_loss(losses: dict[str, str], cause: str) -> str:
    first, *others = (name for name in losses if losses[name] == cause)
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
    if not _REDUCERS:
        return None
    results = (reducer.run_graph(graph, args) for reducer in list(_REDUCERS))
    return next((outputs for outputs in results if outputs is not None), None)


BACKWARD_HOOKS.append(_run_graph)
