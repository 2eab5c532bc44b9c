"""Optimizers, as the arguments of a module. Their own `state` stays the only copy."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._distributed.state import describe
from .._torch import core, optim
from .parameters import check_parameters
from .rules import FOREIGN, Adam, Rule, rule_of
from .shares import Shares, cut_of, refusal

STEPS, SKIPPED = "optimizer.steps", "optimizer.skipped"
# What a state holds until its first step. Arithmetic takes it for zero, and no step leaves it.
_UNUSED = -0.0


def setting_name(group: int, setting: str) -> str:
    return f"optimizer.{group}.{setting}"


def strides_like(parameter: torch.Tensor) -> tuple[int, ...]:
    """Those that PyTorch gives its gradient and its state."""
    return torch.empty_like(parameter, device="meta").stride()


@dataclasses.dataclass(frozen=True)
class Group:
    number: int
    rule: Rule
    members: range  # the numbers of its parameters


class Optimizers:
    """The parameters are numbered through all the groups.

    arguments: by name, each parameter, this rank's part of each state, each setting, `STEPS` and
        `SKIPPED`.
    layout: a new object whenever the code of an update may have changed.
    """

    def __init__(self, model: nn.Module, given: Any, group: dist.ProcessGroup | None) -> None:
        """With a group, the state is sharded over it."""
        self.all = list(given) if isinstance(given, list | tuple) else [given]
        for optimizer in self.all:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"a TrainingStep takes optimizers, not {optimizer!r}")
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            if closure and closure.default is closure.empty and not optim.is_wrapped(optimizer):
                raise TypeError(
                    f"a TrainingStep computes the loss once, but {type(optimizer).__name__} needs "
                    "a closure. Use shiplap.compile or shiplap.DistributedDataParallel"
                )
        if not self.all:
            raise ValueError("a TrainingStep needs an optimizer")
        self._model = model
        self.parameters: list[Any] = []
        self._rules: list[Rule] = []
        self._sizes: list[int] = []
        self._addresses: list[int] = []
        self._seen: list[Any] | None = None
        self._provided = frozenset[int]()
        self._follow_groups()
        self.skipped = torch.zeros((), dtype=torch.int64, device=self.device)
        self.shares = Shares(group, self.device) if group else None

    def make_shares(self) -> None:
        """A checkpoint is loaded into tensors that exist, so they are made at once."""
        self.provide({i for i, p in enumerate(self.parameters) if p.requires_grad})
        self._seen = None  # It may be loaded in place.

    def refresh(self) -> None:
        """Follows what the user has done to the optimizers since the last step."""
        self._follow_groups()
        addresses = list(map(torch.Tensor.data_ptr, self.parameters))
        if addresses != self._addresses or not _same(self._tensors(), self._seen):
            self.provide(())
            self._addresses = addresses

    def must_be_called(self) -> bool:
        """Whether any `optimizer.step()` would do more than a rule says."""
        return self.has_foreign or any(map(optim.is_watched, self.all))

    def foreign(self) -> list[torch.optim.Optimizer]:
        """Those that run their own `step()`."""
        pairs = zip(self._pairs, self._rules)
        return list(dict.fromkeys(optimizer for (optimizer, _), rule in pairs if rule is FOREIGN))

    def members_of(self, optimizer: torch.optim.Optimizer) -> list[int]:
        """The parameters that it updates by a rule."""
        own = (group for (owner, _), group in zip(self._pairs, self.groups) if owner is optimizer)
        return [i for group in own if group.rule is not FOREIGN for i in group.members]

    def _follow_groups(self) -> None:
        self._pairs = [(o, group) for o in self.all for group in o.param_groups]
        rules = [rule_of(*pair) for pair in self._pairs]
        sizes = [len(group["params"]) for _, group in self._pairs]
        parameters = [p for _, group in self._pairs for p in group["params"]]
        if (rules, sizes) == (self._rules, self._sizes) and _same(parameters, self.parameters):
            return
        self._rules, self.parameters, self._sizes = [], parameters, sizes
        known = {id(parameter): name for name, parameter in self._model.named_parameters()}
        self.names = [known.get(id(p), f"parameters.{i}") for i, p in enumerate(parameters)]
        self._numbers = {id(parameter): i for i, parameter in enumerate(parameters)}
        self.groups: list[Group] = []
        for number, (rule, size) in enumerate(zip(rules, sizes)):
            first = sum(sizes[:number])
            self.groups.append(Group(number, rule, range(first, first + size)))
        self.group_of = [group for group in self.groups for _ in group.members]
        self.device = check_parameters(self.names, parameters)
        self.layout, self.has_foreign = object(), FOREIGN in rules
        self._rules, self._seen = rules, None

    def _tensors(self) -> list[Any]:
        ruled = {id(o): o for (o, _), rule in zip(self._pairs, self._rules) if rule is not FOREIGN}
        return [t for o in ruled.values() for state in o.state.values() for t in state.values()]

    def find(self, values: Iterable[Any]) -> tuple[int | None, ...]:
        """The number of each value that is one of the parameters."""
        return tuple(map(self._numbers.get, map(id, values)))

    def described(self) -> tuple[str, ...]:
        """What all ranks must have in common."""
        owners = (type(self._pairs[group.number][0]).__name__ for group in self.group_of)
        return tuple(
            f"{describe(name, parameter)}, under {owner}"
            for name, parameter, owner in zip(self.names, self.parameters, owners)
            if parameter.requires_grad
        )

    def require(self, numbers: frozenset[int]) -> None:
        """Makes the state that these parameters lack."""
        if numbers is not self._provided and numbers != self._provided:
            names = (
                f"{self.names[i]}.{key}" for i in numbers for key in self.group_of[i].rule.keys
            )
            if not all(name in self.arguments for name in names):
                self.provide(numbers)
            self._provided = numbers

    @torch.no_grad()
    def provide(self, numbers: Collection[int]) -> None:
        """Takes up the state as it is now, and makes that which these parameters lack."""
        self._seen, self.device = None, check_parameters(self.names, self.parameters)
        self.arguments: dict[str, torch.Tensor] = dict(zip(self.names, self.parameters))
        counts, counted = [], {}
        for i, (name, parameter) in enumerate(zip(self.names, self.parameters)):
            rule, (optimizer, group) = self.group_of[i].rule, self._pairs[self.group_of[i].number]
            states = optimizer.state
            state = states[parameter] if i in numbers and rule.keys else states.get(parameter)
            for key in rule.keys if state is not None else ():
                if i in numbers or state.get(key) is not None:
                    state[key] = self._conform(f"{name}.{key}", state.get(key), parameter)
                    self.arguments[f"{name}.{key}"] = core.local_of(state[key])
            kept = self.arguments.get(f"{name}.momentum_buffer")
            if isinstance(rule, Adam) and state:
                counted[i] = state
                counts.append(float(state.get("step", 0)))
            else:  # Only SGD's first step differs, and only with dampening.
                counts.append(
                    kept is not None and not (group.get("dampening") and _is_unused(kept))
                )
        # The counts lie on the device, since only that knows whether it has skipped a step.
        self.arguments[STEPS] = steps = torch.tensor(
            counts, dtype=torch.float32, device=self.device
        )
        for i, state in counted.items():
            state["step"] = steps[i]
        self.arguments[SKIPPED] = self.skipped = self.skipped.to(self.device)
        names = [setting_name(g.number, name) for g in self.groups for name in g.rule.SETTINGS]
        # Each setting starts at an address that every kernel can take.
        self._settings = torch.zeros(len(names), 2, dtype=torch.float64, device=self.device)
        self.arguments.update(zip(names, self._settings[:, 0]))
        self._uploaded: list[Any] | None = None
        self._seen, self._provided = self._tensors(), frozenset[int]()

    def _conform(self, label: str, given: Any, parameter: torch.Tensor) -> torch.Tensor:
        """A state as the module wants it. It is `given` itself, if that will do."""
        if given is not None and given.shape != parameter.shape:
            raise ValueError(
                f"the optimizer's '{label}' has the shape {list(given.shape)}, but its parameter "
                f"has {list(parameter.shape)}"
            )
        shares, whole = self.shares, given
        if given is None:
            whole = parameter.new_full((), _UNUSED).expand(parameter.shape)
        elif isinstance(given, DTensor) and not shares:
            raise refusal(label, "is sharded, and this step's state is whole")
        local = shares.part_of(label, whole) if shares else whole
        is_cut = shares is not None and cut_of(parameter.shape, shares.ranks) is not None
        like = torch.empty(local.shape, device="meta") if is_cut else parameter
        wanted = parameter.device, parameter.dtype, strides_like(like)
        if local is core.local_of(whole) and (local.device, local.dtype, local.stride()) == wanted:
            return whole
        local = parameter.new_empty_strided(local.shape, wanted[2]).copy_(local)
        return shares.wrap(local, parameter.shape) if shares else local

    def whole_arguments(self) -> dict[str, torch.Tensor]:
        """With sharded state a collective, unless nothing has been put there yet."""
        whole, shared = dict(self.arguments), {}
        for name, parameter, group in zip(self.names, self.parameters, self.group_of):
            state = self._pairs[group.number][0].state.get(parameter, {})
            shared.update({f"{name}.{k}": t for k, t in state.items() if isinstance(t, DTensor)})
        is_new = all(_is_unused(t.to_local()) for t in shared.values())
        for name, tensor in shared.items():
            whole[name] = (
                torch.zeros(tensor.shape, dtype=tensor.dtype) if is_new else tensor.full_tensor()
            )
        return whole

    def upload(self) -> None:
        """Gives the device this step's settings. The host does not wait for it."""
        values = [v for (_, group), rule in zip(self._pairs, self._rules) for v in rule.read(group)]
        on_device = {i: v for i, v in enumerate(values) if getattr(v, "is_cuda", False)}
        numbers = [0.0 if i in on_device else float(v) for i, v in enumerate(values)]
        if numbers and numbers != self._uploaded:
            rows = torch.tensor([(n, 0.0) for n in numbers], dtype=torch.float64, device="cpu")
            self._settings.copy_(rows, non_blocking=True)
            self._uploaded = numbers
        for i, value in on_device.items():
            self._settings[i, 0].copy_(value.detach().reshape(()))


def _is_unused(state: torch.Tensor) -> bool:
    return not state.any() and bool(state.signbit().all())


def _same(first: Sequence[Any], second: Sequence[Any] | None) -> bool:
    return (
        second is not None and len(first) == len(second) and all(map(operator.is_, first, second))
    )
