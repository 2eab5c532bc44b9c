"""What a wrapper keeps from one backward pass to the next."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._distributed import machine, plan, state
from .._distributed.agreement import digest
from .._distributed.costs import Costs
from .._distributed.plan_cache import stable_layout
from .._distributed.replicas import Replicas
from .._support.errors import ShiplapError
from .._torch import autograd
from .bucket_memory import BucketMemory, Memory, gradient_dtype, gradient_layouts
from .kept_gradients import KeptGradients
from .module_buffers import RootBuffers
from .shards import refuse_shards_within
from .sources import GradientSources

_OTHER_CAUSE = "run no backward pass (ranks with fewer batches need join())"


class WrapperState:
    """The parameters, the plan of their buckets, and the buckets' memory."""

    def __init__(
        self,
        module: nn.Module,
        replicas: Replicas,
        find_parameters: Callable[[], dict[str, Any]],
        cap: int | None = None,
    ) -> None:
        """cap: the most bytes in a bucket."""
        self.module, self.replicas, self.device, self.cap = module, replicas, replicas.device, cap
        self._find_parameters, self.parameters = find_parameters, find_parameters()

        self.syncs_buffers = True
        # Whether buckets wait until the model can no longer communicate in this pass. The ranks
        # then keep one order even if some run compiled graphs, and others do not.
        self.sends_last = False
        self.divides_by_all = True  # or else by the number of ranks that have not joined
        self.moves_gradients = False  # whether a `.grad` that lies elsewhere moves into its bucket
        self.reduce_dtype: torch.dtype | None = None

        self.names: dict[int, str] = {}  # of the trainable parameters, by their ids
        self.described: list[str] = []  # a line for each of those
        self.digest = 0  # of those lines
        self.hooks: dict[str, Any] = {}  # the wrapper's own on each trainable parameter
        self.plan: plan.Plan | None = None
        self.spare_memory: Memory = {}  # the last pass's buckets
        self.kept = KeptGradients()
        self.root_buffers: RootBuffers | None = None  # what the next forward pass starts from
        self._signature: list[Any] = []
        self._planned = 0  # the digest for which the plan was made

    @classmethod
    def of(cls, module: nn.Module, group: dist.ProcessGroup, cap: int | None) -> WrapperState:
        """For all of a module's parameters, except those that DDP is told to ignore."""
        ignored = autograd.ignored_by_ddp(module)

        def named(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
            return {name: tensor for name, tensor in pairs if name not in ignored}

        parameters = named(module.named_parameters())
        devices = {parameter.device for parameter in parameters.values()}
        if len(devices) != 1:
            found = " and ".join(sorted(map(str, devices))) or "none"
            raise ValueError(f"the module must have parameters, all on one device, but has {found}")
        refuse_shards_within(group, parameters | named(module.named_buffers()))
        replicas = Replicas(group, devices.pop(), module, _OTHER_CAUSE)
        return cls(module, replicas, lambda: named(module.named_parameters()), cap)

    def trainable(self) -> dict[str, Any]:
        return {name: p for name, p in self.parameters.items() if p.requires_grad}

    def buffers(self) -> dict[str, torch.Tensor]:
        """Those that follow the root's."""
        return self.replicas.buffers() if self.syncs_buffers else {}

    def watch_parameters(self, hook_for: Callable[[str], Callable[[Any], None]]) -> None:
        """Follows the trainable set, which may change from one step to the next.

        hook_for: gives what to call when autograd has accumulated a parameter's gradient.
        """
        self.parameters = self._find_parameters()
        trainable = self.trainable()
        signature = [
            (name, id(p), p.dtype, gradient_dtype(p), p.shape) for name, p in trainable.items()
        ]
        if signature != self._signature:
            refuse_shards_within(self.replicas.group, trainable)
            for name, parameter in trainable.items():
                if not parameter.is_floating_point():
                    raise ShiplapError(f"'{name}' has the unsupported dtype {parameter.dtype}")
            self.remove_hooks()
            self._signature = signature
            self.names = {id(parameter): name for name, parameter in trainable.items()}
            self.described = [state.describe(*pair) for pair in gradient_layouts(trainable).items()]
            self.digest = digest(self.described)
        for name, parameter in trainable.items():
            if autograd.steps_in_backward(parameter):
                raise NotImplementedError(
                    "Shiplap's wrapper does not support _apply_optimizer_in_backward, "
                    f"which '{name}' has"
                )
            # Ours comes last, so that a user's hook sees, and may change, the local gradient.
            hook = self.hooks.get(name)
            if hook is None or not autograd.is_last_hook(parameter, hook.id):
                if hook:
                    hook.remove()
                self.hooks[name] = parameter.register_post_accumulate_grad_hook(hook_for(name))

    def remove_hooks(self) -> None:
        while self.hooks:
            self.hooks.popitem()[1].remove()

    def has_user_hook(self, name: str) -> bool:
        own = self.hooks.get(name)
        return autograd.has_hooks(self.parameters[name], own.id if own else -1)

    @property
    def needs_plan(self) -> bool:
        return self._planned != self.digest

    @property
    def needs_graphs(self) -> bool:
        """Whether a backward pass must be able to tell the graph of each autograd node."""
        return self.needs_plan or bool(self.plan and self.plan.has_other_collectives)

    def costs(self, repeats: int = machine.FOR_A_PLAN) -> Costs:
        """Compression counts as a faster link."""
        costs = self.replicas.costs(repeats)
        if not self.reduce_dtype:
            return costs
        width = gradient_dtype(next(iter(self.parameters.values()))).itemsize
        bandwidth = costs.link["bandwidth"] * width / self.reduce_dtype.itemsize
        return dataclasses.replace(costs, link={**costs.link, "bandwidth": bandwidth})

    def agree_on_plan(self, planner: int, sources: GradientSources) -> None:
        """A collective. The rank `planner` plans for its own backward pass, and all follow it."""

        def propose() -> Any:
            # A parameter may be frozen for the moment, as when a step toggles between optimizers.
            watched = gradient_layouts({n: self.parameters[n] for n in self.names.values()})
            graphs = plan.BackwardGraphs(sources.events(), watched, self.cap)
            layout, costs = stable_layout(graphs, self.costs(), self.device)
            return layout, dataclasses.astuple(costs), self.digest

        self.replicas.measure_link()
        layout, numbers, self._planned = self.replicas.from_first(propose, planner)
        self.plan, self.spare_memory = self.plan_from(layout, Costs(*numbers)), {}

    def plan_from(self, layout: plan.Layout, costs: Costs) -> plan.Plan:
        return plan.Plan(layout, costs, gradient_layouts(self.parameters), self.sends_last)

    def take_bucket_memory(self, keeps_gradients: bool = False) -> BucketMemory:
        """Reuses the last pass's memory, unless a tensor that must not change still lies in it."""
        assert self.plan
        if keeps_gradients:
            self.spare_memory = {
                dtype: memory
                for dtype, memory in self.spare_memory.items()
                if autograd.users_of(memory) == 1
            }
        self.kept.move_out(self.parameters, self.spare_memory)
        buckets = BucketMemory(self.plan, self.parameters, self.spare_memory)
        self.kept.watch(buckets)
        return buckets

    def broadcast_state(self, root: int) -> None:
        """A collective. Every rank gets the root's parameters and buffers."""
        self.root_buffers = None
        buffers = state.common_to_all(self.replicas.control, self.buffers())
        tensors = [*self.parameters.values(), *buffers.values()]
        state.broadcast_now(self.replicas.group, self.device, tensors, root)
