"""`shiplap.DistributedDataParallel`."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from .._compile.api import Captured, original_of
from .._compile.backend import Backend
from .._compile.fallbacks import Announcer
from .._torch import autograd
from .reducer import Reducer
from .state import WrapperState

_HOOK_DTYPES = {
    default_hooks.allreduce_hook: None,
    default_hooks.bf16_compress_hook: torch.bfloat16,
    default_hooks.fp16_compress_hook: torch.float16,
}
_INHERITED = ("train", "gather")
_Class = TypeVar("_Class", bound=type)


def _refusing_the_rest(cls: _Class) -> _Class:
    """Makes the other inherited methods raise. They need PyTorch's reducer, which is absent."""

    def refusal(name: str) -> Callable[..., None]:
        def refuse(*_: Any, **__: Any) -> None:
            raise NotImplementedError(f"Shiplap's wrapper does not support {name}")

        return refuse

    for name, member in vars(nn.parallel.DistributedDataParallel).items():
        if inspect.isfunction(member) and name not in vars(cls) and name not in _INHERITED:
            setattr(cls, name, refusal(name))
    return cls


# It is a subclass because checkpointing and training libraries unwrap a model by its type.
@_refusing_the_rest
class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Compiles a module, and averages its gradients over ranks while its backward pass runs.

    It takes the arguments of PyTorch's wrapper. Buckets are planned from measurements, so
    `bucket_cap_mb` is only an upper limit. Unused parameters are always allowed, and the arguments
    that tune PyTorch's reducer have no effect.

    reduce_dtype: `torch.bfloat16` or `torch.float16`, to send gradients in that dtype.
    strict: as in `shiplap.compile`.
    """

    device_ids: Any
    output_device: Any
    _compiles_itself = True
    broadcast_buffers = True  # Only some versions of PyTorch make this a property.

    def __init__(
        self,
        module: nn.Module,
        device_ids: list[int | torch.device] | None = None,
        output_device: int | torch.device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: list[int] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        reduce_dtype: torch.dtype | None = None,
        strict: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        refused = {
            "delay_all_reduce_named_params": delay_all_reduce_named_params,
            "param_to_hook_all_reduce": param_to_hook_all_reduce,
            "mixed_precision": mixed_precision,
            "bucket_cap_mb_list": bucket_cap_mb_list,
        }
        for name, value in refused.items():
            if value is not None:
                raise NotImplementedError(f"Shiplap's wrapper does not support {name}")
        if not isinstance(module, nn.Module):
            raise TypeError(f"DistributedDataParallel takes a module, not {module!r}")
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(part, fsdp.FSDPModule) for part in module.modules()):
            raise NotImplementedError(
                "Shiplap's wrapper cannot take an FSDP2 model, whose gradients fully_shard already "
                "reduces. Give each block to shiplap.compile instead"
            )
        if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
            raise ValueError(f"bucket_cap_mb cannot be {bucket_cap_mb}")
        if reduce_dtype not in _HOOK_DTYPES.values():
            raise ValueError(f"reduce_dtype must be bfloat16 or float16, not {reduce_dtype}")
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError("device_ids can hold only one device")

        self.module = module
        self.process_group = _group_of(process_group, device_mesh)
        self.device_mesh = device_mesh
        self.device_ids, self.output_device, self.dim = device_ids, output_device, dim
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        given = broadcast_buffers if forward_sync_buffers is None else forward_sync_buffers
        self.broadcast_buffers = self.forward_sync_buffers = given is not False
        self.require_backward_grad_sync = True
        self._cap = None if bucket_cap_mb is None else max(1, int(min(bucket_cap_mb, 1e9) * 2**20))
        self._reduce_dtype = reduce_dtype
        self._strict = strict or getattr(module, "_shiplap_strict", False)
        self._assemble()
        if not self._reducer.state.trainable():
            raise RuntimeError("the module has no parameter that requires a gradient")
        # As in PyTorch, only the older argument also keeps buffers from the first broadcast.
        self._reducer.connect(init_sync, forward_sync_buffers is not None or self.broadcast_buffers)

    def _assemble(self) -> None:
        self._backend = Backend(Announcer(self._strict))
        self._backend.is_data_parallel = True
        self._captured = Captured(self._backend)
        state = WrapperState.of(self.module, self.process_group, self._cap)
        self._reducer = reducer = Reducer(state)
        reducer.notice_passes()
        self.device = state.device
        state.syncs_buffers, state.reduce_dtype = self.broadcast_buffers, self._reduce_dtype
        state.moves_gradients = self.gradient_as_bucket_view
        wrapper: Any = weakref.proxy(self)
        reducer.is_in_no_sync = lambda: not wrapper.require_backward_grad_sync
        reducer.before_sync = lambda: Join.notify_join_context(wrapper)

    @torch.compiler.disable
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids and self.device.type != "cpu":
            args, kwargs = autograd.inputs_to(self.device, args, kwargs)
        return self._run(original_of(self.module), args, kwargs)

    def _run(self, function: Any, args: Any, kwargs: Any, gives_loss: bool = True) -> Any:
        """Compiles a call of the module or of a method. With `gives_loss`, a backward pass through
        its results is this wrapper's."""
        self._reducer.take_root_buffers()
        if not torch.is_grad_enabled():
            return self._captured.call(function, args, kwargs)
        self._reducer.before_forward()
        self._backend.labels = self._reducer.state.needs_graphs
        outputs = self._captured.call(function, args, kwargs)
        if gives_loss:
            self._expect_backward(outputs)
        return outputs

    def _expect_backward(self, outputs: Any) -> None:
        self._reducer.after_forward(_tensors_in(outputs), self.require_backward_grad_sync)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """The gradients of forward passes inside it accumulate, and go with the next sum."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        """Takes PyTorch's `allreduce_hook`, `bf16_compress_hook` and `fp16_compress_hook`."""
        if hook not in _HOOK_DTYPES:
            name = getattr(hook, "__qualname__", hook)
            known = ", ".join(known.__name__ for known in _HOOK_DTYPES)
            raise NotImplementedError(f"the hook {name} is not supported; these are: {known}")
        if (dist.group.WORLD if state is None else state) is not self.process_group:
            raise NotImplementedError("a hook's state must be the wrapper's own process group")
        self._reducer.state.reduce_dtype = self._reduce_dtype = _HOOK_DTYPES[hook]

    def _set_static_graph(self) -> None:
        """Private, yet many scripts call it."""
        self.static_graph = True

    def join(
        self,
        divide_by_initial_world_size: bool = True,
        enable: bool = True,
        throw_on_early_termination: bool = False,
    ) -> Join:
        """A context in which ranks may have different numbers of batches."""
        options = {"divide_by_initial_world_size": divide_by_initial_world_size}
        return Join([self], enable, throw_on_early_termination, **options)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._reducer.state.divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _Shadow(self._reducer)

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def __getstate__(self) -> dict[str, Any]:
        if self.process_group is not dist.group.WORLD:
            raise RuntimeError("only a wrapper on the default process group can be copied or saved")
        rebuilt = ("_backend", "_captured", "_reducer", "process_group")
        return {name: value for name, value in vars(self).items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self.process_group = _group_of(None, None)
        self._assemble()


class _Shadow(JoinHook):
    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def main_hook(self) -> None:
        self._reducer.shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Every rank gets the state of one that took every step."""
        state = self._reducer.state
        state.broadcast_state(state.replicas.control.all_gather_object(is_last_joiner).index(True))
        self._reducer.skips.reset_skips()


def _group_of(group: dist.ProcessGroup | None, mesh: Any) -> Any:
    if not dist.is_initialized():
        raise RuntimeError("call torch.distributed.init_process_group before wrapping a module")
    if mesh is None:
        if group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in the process group")
        return dist.group.WORLD if group is None else group
    if group is not None:
        raise ValueError("give process_group or device_mesh, not both")
    if mesh.ndim != 1:
        raise ValueError("device_mesh must be the data axis alone, such as mesh['data']")
    return mesh.get_group()


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name))
