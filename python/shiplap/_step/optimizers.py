"""Stock optimizers, as the arguments of a module. Their own `state` stays the only copy."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from .._distributed.state import describe
from .._ir import ELEMENTS
from .._support.errors import ShiplapError
from .._torch import autograd, core, optim
from .rules import Adam, Rule, rule_of
from .shares import Meshes, Shares

STEPS = "optimizer.steps"


def setting_name(group: int, setting: str) -> str:
    return f"optimizer.{group}.{setting}"


@dataclasses.dataclass(frozen=True)
class Group:
    number: int
    rule: Rule
    members: range  # the numbers of its parameters


class Optimizers:
    """The parameters are numbered through all the groups.

    arguments: by name, each parameter, this rank's part of each state, each setting and `STEPS`.
    layout: a new object whenever the code of an update may have changed.
    """

    def __init__(self, model: nn.Module, given: Any, group: dist.ProcessGroup | None) -> None:
        """With a group, the state is sharded over it."""
        self._optimizers = list(given) if isinstance(given, list | tuple) else [given]
        for optimizer in self._optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"a TrainingStep takes optimizers, not {optimizer!r}")
        if not self._optimizers:
            raise ValueError("a TrainingStep needs an optimizer")
        self._model, self._group = model, group
        self.shares = Shares(group.rank(), group.size()) if group else None
        self._meshes: Meshes | None = None
        self.parameters: list[Any] = []
        self._rules: list[Rule] = []
        self._sizes: list[int] = []
        self._seen: list[Any] | None = None
        self._provided = frozenset[int]()
        self.refresh()
        if group:  # A checkpoint is loaded into tensors that exist.
            self.provide([i for i, p in enumerate(self.parameters) if p.requires_grad])
        self._seen = None  # It may be loaded in place before the first step.

    def refresh(self) -> None:
        """Follows what the user has done to the optimizers since the last step."""
        self._pairs = [(o, group) for o in self._optimizers for group in o.param_groups]
        rules = [rule_of(*pair) for pair in self._pairs]
        sizes = [len(group["params"]) for _, group in self._pairs]
        parameters = [p for _, group in self._pairs for p in group["params"]]
        if (rules, sizes) != (self._rules, self._sizes) or not _same(parameters, self.parameters):
            self._rules, self.parameters, self._sizes = [], parameters, sizes
            self._describe(rules)
            self._rules, self._seen = rules, None
        if self._seen is None or not _same(self._tensors(), self._seen):
            self.provide(())
        if any(map(optim.has_step_hooks, self._optimizers)):
            raise NotImplementedError(
                "a TrainingStep never calls optimizer.step(), so its hooks would not run. Use "
                "shiplap.DistributedDataParallel or shiplap.compile"
            )

    def _describe(self, rules: Sequence[Rule]) -> None:
        known = {id(parameter): name for name, parameter in self._model.named_parameters()}
        self.names = [known.get(id(p), f"parameters.{i}") for i, p in enumerate(self.parameters)]
        self._numbers = {id(parameter): i for i, parameter in enumerate(self.parameters)}
        self.groups: list[Group] = []
        for number, (rule, size) in enumerate(zip(rules, self._sizes)):
            first = sum(self._sizes[:number])
            self.groups.append(Group(number, rule, range(first, first + size)))
        self.group_of = [group for group in self.groups for _ in group.members]
        self._check_parameters()
        self.layout = object()
        if self.shares is not None and self._group:
            self.shares.add(self.to_share())
            self._meshes = self._meshes or Meshes(self._group, self.device)

    def to_share(self) -> dict[str, tuple[torch.Tensor, bool]]:
        """What `Shares.add` takes."""
        whole = (group.rule.NEEDS_WHOLE_PARAMETERS for group in self.group_of)
        return dict(zip(self.names, zip(self.parameters, whole)))

    def _check_parameters(self) -> None:
        devices = {parameter.device for parameter in self.parameters}
        if len(devices) != 1:
            found = " and ".join(sorted(map(str, devices))) or "none"
            raise ValueError(f"the parameters must lie on one device, but they have {found}")
        (self.device,) = devices
        starts: dict[int, str] = {}
        for name, parameter in zip(self.names, self.parameters):
            if isinstance(parameter, DTensor):
                raise NotImplementedError(
                    f"a TrainingStep cannot have DTensors, such as '{name}'. Use "
                    "shiplap.DistributedDataParallel or shiplap.compile"
                )
            is_float = parameter.dtype in ELEMENTS and parameter.is_floating_point()
            if parameter.requires_grad and not is_float:
                raise ShiplapError(f"'{name}' has the unsupported dtype {parameter.dtype}")
            if (start := parameter.numel() and parameter.data_ptr()) in starts:
                raise ValueError(
                    f"'{name}' would be updated twice: it is in two groups, or shares its memory "
                    f"with '{starts[start]}'"
                )
            starts.update({start: name} if start else {})

    def _tensors(self) -> list[Any]:
        return [t for o in self._optimizers for state in o.state.values() for t in state.values()]

    def find(self, values: Iterable[Any]) -> tuple[int | None, ...]:
        """The number of each value that is one of the parameters."""
        return tuple(map(self._numbers.get, map(id, values)))

    def described(self) -> list[str]:
        """What all ranks must have in common."""
        return [
            f"{describe(name, parameter)}, under {type(group.rule).__name__}"
            for name, parameter, group in zip(self.names, self.parameters, self.group_of)
            if parameter.requires_grad
        ]

    def refuse_hooks(self, numbers: Iterable[int]) -> None:
        if hooked := autograd.with_hooks(map(self.parameters.__getitem__, numbers)):
            name = self.names[self._numbers[id(hooked[0])]]
            raise NotImplementedError(
                f"a TrainingStep cannot run the hook on the gradient of '{name}'. Use "
                "shiplap.DistributedDataParallel or shiplap.compile"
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
        self._check_parameters()
        self.arguments: dict[str, torch.Tensor] = dict(zip(self.names, self.parameters))
        counts, counted = [], {}
        for i, (name, parameter) in enumerate(zip(self.names, self.parameters)):
            rule, all_states = self.group_of[i].rule, self._pairs[self.group_of[i].number][0].state
            state = (
                all_states[parameter] if i in numbers and rule.keys else all_states.get(parameter)
            )
            for key in rule.keys if state is not None else ():
                if i in numbers or state.get(key) is not None:
                    state[key] = self._conform(f"{name}.{key}", state.get(key), name, parameter)
                    self.arguments[f"{name}.{key}"] = core.local_of(state[key])
            kept = self.arguments.get(f"{name}.momentum_buffer")
            if isinstance(rule, Adam) and state:
                counted[i] = state
                counts.append(float(state.get("step", 0)))
            else:  # Only SGD's first step differs, and only with dampening.
                is_damped = self._pairs[self.group_of[i].number][1].get("dampening")
                counts.append(float(kept is not None and (not is_damped or bool(kept.any()))))
        # As PyTorch does, it keeps the counts on the CPU unless the optimizer asks otherwise.
        adams = [group for (_, group), g in zip(self._pairs, self.groups) if type(g.rule) is Adam]
        home = self.device if all(g["fused"] or g["capturable"] for g in adams) else "cpu"
        self._steps = torch.tensor(counts, dtype=torch.float32, device=home)
        for i, state in counted.items():
            state["step"] = self._steps[i]
        self.arguments[STEPS] = self._steps.to(self.device)
        names = [setting_name(g.number, name) for g in self.groups for name in g.rule.SETTINGS]
        # Each setting starts at an address that every kernel can take.
        self._settings = torch.zeros(len(names), 2, dtype=torch.float64, device=self.device)
        self.arguments.update(zip(names, self._settings[:, 0]))
        self._uploaded: list[Any] | None = None
        self._seen, self._provided = self._tensors(), frozenset[int]()

    def _conform(self, label: str, given: Any, name: str, parameter: torch.Tensor) -> torch.Tensor:
        """A state as the module wants it. It is `given` itself, if that will do."""
        share = None if self.shares is None else self.shares[name]
        if given is not None and given.shape != parameter.shape:
            raise ValueError(
                f"the optimizer's '{label}' has the shape {list(given.shape)}, but its parameter "
                f"has {list(parameter.shape)}"
            )
        if isinstance(given, DTensor):
            if not (share and self._meshes and self._meshes.fits(share, given)):
                raise ValueError(
                    f"the optimizer's '{label}' is sharded in another way than this step's. Load "
                    "it through torch.distributed.checkpoint, or as a whole tensor"
                )
            local = core.local_of(given)
        elif given is None:
            local = parameter.new_zeros(share.local_shape if share else parameter.shape)
        else:
            local = share.cut(given).clone() if share else given
        local = local.to(parameter.device, parameter.dtype).contiguous()
        if given is not None and local is core.local_of(given):
            return given
        return self._meshes.wrap(share, local) if share and self._meshes else local

    def upload(self) -> None:
        """Gives the device this step's settings and counts. The host does not wait for it."""
        values = [v for (_, group), rule in zip(self._pairs, self._rules) for v in rule.read(group)]
        on_device = {i: v for i, v in enumerate(values) if getattr(v, "is_cuda", False)}
        numbers = [0.0 if i in on_device else float(v) for i, v in enumerate(values)]
        if numbers != self._uploaded:
            rows = torch.tensor([(n, 0.0) for n in numbers], dtype=torch.float64, device="cpu")
            self._settings.copy_(rows, non_blocking=True)
            self._uploaded = numbers
        for i, value in on_device.items():
            self._settings[i, 0].copy_(value.detach().reshape(()))
        if self.arguments[STEPS] is not self._steps:
            self.arguments[STEPS].copy_(self._steps, non_blocking=True)

    def note_step(self, increments: torch.Tensor) -> None:
        """`increments` is on the CPU, and has a 1 for each parameter that was updated."""
        if self.arguments[STEPS] is not self._steps:
            self._steps += increments
        for optimizer in self._optimizers:
            optim.note_step(optimizer)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))
