"""Shards the state of an optimizer that runs its own `step()`: each parameter has one owner.

The state has two forms. For a step, each parameter's is *collected* on its owner. For a
checkpoint it is *cut* into DTensors, as the state of a fused rule always is.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .._compile.fallbacks import warn
from .._distributed import agreement
from .._distributed.replicas import Replicas
from .._distributed.state import broadcast_now
from .._ir import Location
from .._lower.boundary import Fallback
from .._torch import core, optim
from .shares import Shares, refusal
from .twins import parameters_of, why_inseparable

_ATTRIBUTE = "_shiplap_owners"
# The only entry in the state of another rank's parameter. An optimizer that misses its own
# entries then fails, where with an empty state it would quietly start again.
_OWNER = "kept by rank"


def owners_of(optimizer: Optimizer) -> Owners | None:
    return getattr(optimizer, _ATTRIBUTE, None)


def adopt(optimizer: Optimizer, peers: Replicas | None, shares: Shares | None) -> None:
    """For a new step. With `shares`, the optimizer's state is sharded from now on."""
    owners = owners_of(optimizer)
    if owners and not (peers and owners.group is peers.group):
        owners.release(optimizer)
    if peers and shares and not owners_of(optimizer):
        setattr(optimizer, _ATTRIBUTE, Owners(optimizer, peers, shares))


def prepare(optimizer: Optimizer) -> None:
    """Call it before `optimizer.step()`. It is a collective if the optimizer has owners."""
    if owners := owners_of(optimizer):
        return owners.prepare(optimizer)
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    if any(isinstance(entry, DTensor) for state in states for entry in state.values()):
        raise refusal("state", "is sharded, and this step's state is whole")


@dataclasses.dataclass
class _Blank:
    """Stands for a tensor that is yet to be sent."""

    shape: torch.Size
    dtype: torch.dtype
    is_cpu: bool


class Owners:
    """It works through the optimizer's hooks, so `step()` is a collective whoever calls it.

    If the optimizer cannot be sharded, every rank keeps all of its state, and gets a warning.
    """

    def __init__(self, optimizer: Optimizer, peers: Replicas, shares: Shares) -> None:
        self.group, self._peers, self._shares = peers.group, peers, shares
        self._owners: dict[Any, int] = {}  # empty if each rank keeps everything
        self._trainable: list[int] | None = None  # the `id` of each parameter, at the last trial
        self._is_collected = self._is_prepared = False
        self._depth = 0  # A subclass's call of `super().step()` runs the hooks again.
        self._is_watched = False  # whether any rank has hooks of the user's
        self._hidden: dict[Any, Any] = {}
        self._hooks: list[Any] = []
        if optim.runs_hooks(optimizer):
            self._hooks = [
                optimizer.register_step_pre_hook(self._before_step),
                optimizer.register_step_post_hook(self._after_step),
                optimizer.register_step_pre_hook(self._before_hooks),
                optimizer.register_step_post_hook(self._after_hooks),
                optimizer.register_state_dict_pre_hook(self._before_saving, prepend=True),
                optimizer.register_load_state_dict_post_hook(self._after_loading),
            ]

    def release(self, optimizer: Optimizer) -> None:
        if self._is_collected and self._owners and optimizer.state:
            raise refusal("state", "is sharded over the ranks of another step")
        for hook in self._hooks:
            hook.remove()
        delattr(optimizer, _ATTRIBUTE)

    def prepare(self, optimizer: Optimizer) -> None:
        """A collective. Afterwards the state is collected. No parameter is written."""
        self._depth, self._is_prepared, self._hidden = 0, True, {}
        if self._hooks:
            optim.make_innermost(optimizer, *self._hooks[:2])
            optim.make_outermost(optimizer, *self._hooks[2:4])
        is_watched = bool(self._hooks) and optim.count_step_hooks(optimizer) > 4
        trainable = [id(p) for p in parameters_of(optimizer) if p.requires_grad]
        control, news = self._peers.control, [trainable != self._trainable, not self._is_collected]
        with self._peers.label_errors("the optimizer's state"):
            has_changed, is_scattered, *watched = control.maximum(
                [*news, is_watched], agreement.BEFORE_AN_OPTIMIZER
            )
        self._is_watched = any(watched)
        if has_changed:
            self._assign(optimizer)
            self._trainable = trainable
        if has_changed or is_scattered:
            self._collect(optimizer)

    def _assign(self, optimizer: Optimizer) -> None:
        """The largest parameter goes to the rank that has least. None ever changes its owner."""
        reasons = self._peers.control.all_gather_object(why_inseparable(optimizer))
        if reason := next(filter(None, reasons), ""):
            self._cut(optimizer)
            self._owners = {}
            name = type(optimizer).__name__
            message = f"shard=True leaves all of {name}'s state on each rank, because {reason}"
            return warn(message, Fallback(name, reason, Location()))
        loads = [0] * self._shares.ranks
        for parameter, owner in self._owners.items():
            loads[owner] += parameter.numel()
        new = (p for p in parameters_of(optimizer) if p.requires_grad and p not in self._owners)
        for parameter in sorted(new, key=lambda parameter: -parameter.numel()):
            self._owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += parameter.numel()

    def _collect(self, optimizer: Optimizer) -> None:
        """The state may be cut, or whole on every rank, as after loading a stock optimizer's."""
        self._check_cuts(optimizer)
        for parameter in filter(optimizer.state.get, parameters_of(optimizer)):
            owner = self._owners.get(parameter, self._shares.rank)
            state = optimizer.state[parameter]
            if any(isinstance(leaf, DTensor) for leaf in core.leaves(state)):
                with self._peers.label_errors("the optimizer's state"):
                    state = core.map_tensors(functools.partial(self._whole, parameter), state)
            optimizer.state[parameter] = state if owner == self._shares.rank else {_OWNER: owner}
        self._is_collected = True

    def _check_cuts(self, optimizer: Optimizer) -> None:
        """If a rank has loaded something wrong, all raise an error."""
        states = [optimizer.state.get(parameter) for parameter in parameters_of(optimizer)]
        cut = [[list(t.shape) for t in core.leaves(s) if isinstance(t, DTensor)] for s in states]
        fault = ""
        try:
            for tensor in core.leaves(states):
                if isinstance(tensor, DTensor):
                    self._shares.part_of("state", tensor)
        except ValueError as error:
            fault = str(error)
        control = self._peers.control
        said = control.all_gather_object([fault, agreement.digest(cut)])
        for rank, (fault, _) in enumerate(said):
            if fault:
                raise ValueError(f"on {control.name([rank])}, {fault}")
        if len({digest for _, digest in said}) > 1:
            raise refusal("state", "is sharded on some ranks only")

    def _whole(self, parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        part = tensor.to_local().to(parameter.device).contiguous()
        whole = self._shares.wrap(part, tensor.shape).full_tensor()  # type: ignore[attr-defined]
        if whole.shape != parameter.shape:
            return whole.clone()
        return torch.empty_like(parameter, dtype=whole.dtype).copy_(whole)

    def _before_saving(self, optimizer: Optimizer) -> None:
        if self._is_collected and self._owners:
            self._peers.agree_to_save()
            self._cut(optimizer)

    def _after_loading(self, _: Optimizer) -> None:
        self._is_collected = False

    @torch.no_grad()
    def _cut(self, optimizer: Optimizer) -> None:
        """A collective. One parameter's state at a time is whole on every rank."""
        if not self._is_collected:
            return
        peers, rank, cut = self._peers, self._shares.rank, {}
        blank = lambda tensor: _Blank(tensor.shape, tensor.dtype, tensor.is_cpu)
        own = (optimizer.state.get(p) if at == rank else None for p, at in self._owners.items())
        outlines: list[Any] = [None] * self._shares.ranks
        with peers.label_errors("the optimizer's state"):
            dist.all_gather_object(outlines, core.map_tensors(blank, list(own)), self.group)
            for number, (parameter, owner) in enumerate(self._owners.items()):
                if state := outlines[owner][number]:
                    state = optimizer.state[parameter] if owner == rank else self._empty(state)
                    tensors = list(filter(torch.is_tensor, core.leaves(state)))
                    broadcast_now(self.group, peers.device, _with_elements(tensors), owner)
                    cut[parameter] = core.map_tensors(self._share, state)
        for parameter in self._owners:
            optimizer.state.pop(parameter, None)
        optimizer.state.update(cut)
        self._is_collected = False

    def _empty(self, outline: Any) -> Any:
        def make(leaf: Any) -> Any:
            if not isinstance(leaf, _Blank):
                return leaf
            device = "cpu" if leaf.is_cpu else self._peers.device
            return torch.empty(leaf.shape, dtype=leaf.dtype, device=device)

        return core.map_leaves(make, outline, _Blank)

    def _share(self, whole: torch.Tensor) -> torch.Tensor:
        if whole.device != self._peers.device or not whole.numel():
            return whole
        part = self._shares.part_of("state", whole).clone(memory_format=torch.contiguous_format)
        return self._shares.wrap(part, whole.shape)

    def _before_hooks(self, *_: Any) -> None:
        """The user's hooks see all gradients and parameters, in a call of `super().step()` too."""
        if self._depth and self._is_watched:
            self._reveal()

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._depth and not (self._is_prepared and self._is_collected):
            self.prepare(optimizer)
        self._depth, self._is_prepared = self._depth + 1, False
        self._hide(optimizer)

    def _after_step(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth or self._is_watched:
            self._reveal()

    def _after_hooks(self, optimizer: Optimizer, *_: Any) -> None:
        if self._depth:
            self._hide(optimizer)

    def _hide(self, optimizer: Optimizer) -> None:
        """An optimizer passes over a parameter that has no gradient."""
        for parameter, owner in self._owners.items():
            if parameter.grad is None:
                continue
            # All ranks get an entry, since PyTorch steps an optimizer that has none to save it.
            optimizer.state.setdefault(parameter, {})
            if owner != self._shares.rank:
                optimizer.state[parameter] = {_OWNER: owner}
                self._hidden[parameter], parameter.grad = parameter.grad, None

    def _reveal(self) -> None:
        """A collective. Each rank gets its gradients back, and the owners' parameters."""
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient
        with self._peers.label_errors("the new parameters"):
            for rank in range(self._shares.ranks):
                owned = _with_elements([p for p, owner in self._owners.items() if owner == rank])
                broadcast_now(self.group, self._peers.device, owned, rank)
        torch.autograd.graph.increment_version(self._owners)


def _with_elements(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor.numel()]
