"""PyTorch's private names for storing what AOTAutograd has traced, and for restoring it.

They change in each release, so only one release's traces are stored.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import math
import operator
import pickle
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._functorch import config
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental import _config as fx_config
from torch.fx.experimental.sym_node import SymNode

from . import core, patches

IS_SUPPORTED = torch.__version__.startswith("2.16.")
UNPICKLABLE = pickle.PicklingError, TypeError, AttributeError


@contextlib.contextmanager
def recording_wrappers() -> Iterator[list[bytes | None]]:
    """Gives a list that gets what AOTAutograd wraps around the halves which this thread traces:
    how it writes inputs, rebuilds views and saves tensors. Its own cache stores the same."""
    recorded: list[bytes | None] = []
    if not IS_SUPPORTED:
        yield recorded
        return
    with patches.watching_cache_entries(lambda arguments: recorded.append(_pack(arguments))):
        yield recorded


class Pickler(pickle.Pickler):
    """Pickle would name PyTorch's constants by way of the first module that has imported torch,
    which may be one that another program lacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.memory_format | torch.dtype | torch.layout):
            return _constant_named, (str(value).removeprefix("torch."),)
        return NotImplemented


def _constant_named(name: str) -> Any:
    return getattr(torch, name)


def _pack(given: Any) -> bytes | None:
    if given["maybe_subclass_meta"] or given["fw_metadata"].tokens:
        return None
    parts = {
        "runtime_metadata": given["fw_metadata"],
        "dispatch_wrappers": given["wrappers"],
        "maybe_subclass_meta": None,
        "num_fw_outs_saved_for_bw": given.get("num_fw_outs_saved_for_bw"),
        "indices_of_inps_to_detach": given.get("_indices_of_inps_to_detach", []),
        "compiled_bw": types.SimpleNamespace(
            backward_state_indices=[],
            num_symints_saved_for_bw_=given.get("num_symints_saved_for_bw"),
        ),
    }
    with contextlib.suppress(*UNPICKLABLE), core.real_tensors():
        file = io.BytesIO()
        Pickler(file).dump((parts, given["aot_config"].to_cacheable()))
        return file.getvalue()
    return None


def apply_wrappers(
    packed: bytes, module: fx.GraphModule | None, forward: Any, backward: Any
) -> Callable[..., Any]:
    """`module` is the backward half, if there is one."""
    from torch._functorch._aot_autograd.aot_autograd_result import GenericAOTAutogradResult

    parts, settings = pickle.loads(packed)
    source = types.SimpleNamespace(deserialize=lambda: module)
    entry: Any = types.SimpleNamespace(**parts, serialized_bw_module=source)
    untraced = core.takes_list(torch.compiler.disable(lambda args: backward(args)))
    run = GenericAOTAutogradResult._apply_runtime_wrappers(
        entry, forward, untraced, module is not None, settings
    )
    return lambda *args: run(list(args))


def global_state() -> str | None:
    """What tracing depends on besides the graph. None if that includes the user's code."""
    if (
        torch._C._autograd._top_saved_tensors_default_hooks(True)
        or torch._C._functorch.peek_interpreter_stack()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._dynamo.config.compiled_autograd
    ):
        return None
    backends = torch.backends
    modes = json.loads(torch._C._dynamo.guards.GlobalStateGuard().__getstate__())
    return repr(
        (
            torch.version.git_version,
            {**modes, "num_threads": None},
            sorted(config.get_config_copy().items()),
            sorted(fx_config.get_config_copy().items()),  # type: ignore[attr-defined]
            [str(type(mode)) for mode in torch.overrides._get_current_function_mode_stack()],
            torch.get_default_device(),
            torch.cuda.is_initialized() and torch.cuda.current_device(),
            torch.is_inference_mode_enabled(),
            torch.is_anomaly_enabled(),
            torch._C._is_view_replay_enabled(),
            torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True),
            (backends.cudnn.enabled, backends.mkldnn.enabled),
        )
    )


def functions_of_torch() -> Iterator[tuple[str, Any]]:
    """All that PyTorch's Python functions and Shiplap's may call while they are traced."""
    functional = torch.nn.functional, torch.functional, torch.linalg, torch.special, torch.fft
    for space in (*functional, torch.Tensor, torch._C._nn, torch._VF, math):
        # `patches.TENSOR_NEW` comes and goes, and is Shiplap's own.
        yield from ((name, x) for name, x in vars(space).items() if name != "__new__")
    yield from ((name, x) for name, x in vars(torch).items() if name in _kernel_names())


@functools.cache
def _kernel_names() -> frozenset[str]:
    return frozenset([*dir(torch._C._VariableFunctions), *torch.functional.__all__])


def has_overridden_ops() -> bool:
    """Whether `torch.library` has given one of ATen's ops another meaning in traces."""
    kernels = (entry.split("/") for entry in torch.library._impls)
    return any(
        parts[0] == "aten" and (not parts[-1] or parts[-1].startswith(("Composite", "Auto")))
        for parts in kernels
    )


def op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def is_op(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def has_own_policy(module: fx.GraphModule) -> bool:
    """Whether it is checkpointed with a function of the user's that says what to save."""
    return "_checkpoint_context_fn" in module.meta


def base_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def module_around(attributes: fx.GraphModule | dict[str, Any], graph: fx.Graph) -> fx.GraphModule:
    """A graph module that generates its Python code only when it is called."""
    return _LazyGraphModule(attributes, graph)


class Symbols:
    """The symbols of the graph that Dynamo has just traced, and what is known of them."""

    def __init__(self) -> None:
        context: Any = TracingContext.get()
        self._mode, self._guards = context.fake_mode, context.fake_mode.shape_env
        self._before = len(self._guards.guards)
        self.number = functools.cache(self._number)

    def are_sizes(self) -> bool:
        """Whether each is an integer with a traced value, rather than a float or data."""
        known = self._guards.backed_var_to_val
        return all(symbol.is_integer and symbol in known for symbol in self._guards.var_to_range)

    def magnitudes(self) -> str:
        values = self._guards.backed_var_to_val.items()
        return str(sorted((str(s), (int(value) - 1).bit_length()) for s, value in values))

    def facts(self) -> str:
        guards = self._guards
        parts = guards.var_to_range.items(), guards.replacements.items()
        conditions = {str(guards.replace(guard.expr)) for guard in guards.guards} - {"True"}
        return str([*(sorted(map(str, part)) for part in parts), sorted(conditions)])

    def new_guards(self) -> list[Any]:
        return [guard.expr for guard in self._guards.guards[self._before :]]

    def assume(self, conditions: Sequence[Any]) -> bool:
        """Makes guards of them, if all hold for the traced values."""
        values = self._guards.backed_var_to_val
        if not all(condition.xreplace(values) is sympy.true for condition in conditions):
            return False
        for condition in conditions:
            self._guards.evaluate_expr(condition)
        return True

    def _number(self, expression: Any, kind: Any, pytype: type) -> Any:
        hint = pytype(expression.xreplace(self._guards.backed_var_to_val))
        return kind(SymNode(expression, self._guards, pytype, hint))

    def tensor(self, memory: torch.Tensor, device: torch.device, *layout: Any) -> torch.Tensor:
        """A fake view of a tensor on the meta device."""
        return FakeTensor(self._mode, memory.as_strided(*layout), device)

    def twin(self, x: torch.Tensor) -> torch.Tensor:
        """A fake tensor like the given one, which shares nothing with it."""
        with core.real_tensors():
            memory = torch.empty(0, dtype=x.dtype, device="meta")
            twin = self.tensor(memory, x.device, x.shape, x.stride(), x.storage_offset())
        return twin.requires_grad_(x.requires_grad)

    def memory_of(self, fake: torch.Tensor) -> torch.Tensor:
        """What `tensor` takes, to make another view of a fake's memory."""
        memory = torch.empty(0, dtype=fake.dtype, device="meta")
        return memory.set_(fake.untyped_storage(), 0, (0,), (1,))


def can_rebuild(fakes: Sequence[torch.Tensor]) -> bool:
    """Whether `Symbols.tensor` can make the like of these."""
    if any(x.layout != torch.strided or x.is_neg() or x.is_conj() for x in fakes):
        return False
    typed = {(core.storage_of(x), x.dtype) for x in fakes}
    return len(typed) == len({storage for storage, _ in typed})


def number_parts(value: Any) -> tuple[Any, ...]:
    """What `Symbols.number` takes."""
    return value.node.expr, type(value), value.node.pytype
