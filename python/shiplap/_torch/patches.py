"""Every patch that changes what PyTorch does, each with its reason. A supported setting is no
patch, and is not here. Those that only save time are in `speedups`.

None may change what PyTorch does for a program, or a thread, that is not using Shiplap.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._decomp import global_decomposition_table
from torch._dynamo import config, exc, output_graph, utils
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import builder, functions, higher_order_ops, misc, user_defined
from torch._dynamo.variables.base import VariableTracker
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.ctx_manager import GradModeVariable
from torch._functorch._aot_autograd import graph_compile
from torch._guards import TracingContext
from torch.distributed.tensor import DTensor

from .._support.errors import ShiplapError
from . import core, dynamo
from .attention import COMPOSITE, SDPA

# Whether a draw from a `random.Random` object is repeated on that object at each call.
_REPLAYS_DRAWS = hasattr(user_defined, "RandomCallOnSource")
_SINGLE_DRAWS = "random", "randint", "randrange", "uniform"


# ---- Dynamo, for one compile. Enter these inside the context of a `frames.Gate`.


@contextlib.contextmanager
def any_integer_may_be_symbolic() -> Iterator[None]:
    """Dynamo compiles again for each value of a global integer or of a module's. With this, such an
    integer becomes a symbol when it changes, as an argument does."""
    with contextlib.ExitStack() as stack:
        for module in (builder, utils):
            stack.enter_context(
                mock.patch.object(module, "is_int_specialization_case", lambda *_: False)
            )
        yield


def calls_with_symbolic_floats(choose: Callable[[str, Any], Any]) -> Any:
    """Many of PyTorch's functions make a constant of a float, so each new value compiles again.

    For a node's kind and target, `choose` gives a function that keeps it symbolic, or None. The
    graph calls that function instead wherever an argument is a float that has changed.
    """
    stock = output_graph.SubgraphTracer.create_proxy

    def is_symbolic(value: Any) -> bool:
        is_node = isinstance(value, torch.fx.Proxy)
        return is_node and isinstance(value.node.meta.get("example_value"), torch.SymFloat)

    def create(tracer: Any, kind: str, target: Any, *rest: Any, **options: Any) -> Any:
        is_call = kind in ("call_function", "call_method")
        replacement = choose(kind, target) if is_call else None
        if replacement and any(map(is_symbolic, core.leaves((rest[:2], options)))):
            kind, target = "call_function", replacement
        return stock(tracer, kind, target, *rest, **options)

    return mock.patch.object(output_graph.SubgraphTracer, "create_proxy", create)


@contextlib.contextmanager
def fresh_python_draws() -> Iterator[None]:
    """Dynamo would make the result of `random.shuffle` and the like a constant of the graph, and
    would not draw NumPy's numbers from NumPy's generator. These calls break the graph instead."""
    stock_method, stock_class = (
        misc.RandomVariable.call_method,
        user_defined.UserDefinedClassVariable,
    )
    stock_new = stock_class.call_function, misc.RandomClassVariable.call_function

    def refuse(name: str) -> None:
        exc.unimplemented(
            gb_type=f"Python's {name} gives another result at each call",
            context=name,
            explanation="It runs in Python, between two graphs.",
            hints=[],
        )

    def call_method(variable: Any, tx: Any, name: str, *rest: Any) -> Any:
        is_made_here = variable.source is None  # with a seed, so its draws are constants
        if not (is_made_here or (_REPLAYS_DRAWS and name in _SINGLE_DRAWS)):
            refuse(f"random.{name}")
        return stock_method(variable, tx, name, *rest)

    def constructor(stock: Any) -> Any:
        def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            is_generator = getattr(variable, "value", random.Random) is random.Random
            if is_generator and (not args or args[0].is_constant_none()):
                refuse("random.Random()")
            return stock(variable, tx, args, kwargs)

        return call

    with (
        config.patch(use_numpy_random_stream=True),
        mock.patch.object(misc.RandomVariable, "call_method", call_method),
        mock.patch.object(stock_class, "call_function", constructor(stock_new[0])),
        mock.patch.object(misc.RandomClassVariable, "call_function", constructor(stock_new[1])),
    ):
        yield


def collectives_unseen_by_autograd() -> Any:
    """Eager `dist.all_gather` and the like only write their tensors' memory. Dynamo would make them
    functional collectives, through which gradients travel to other ranks."""
    variable = functions.CollectiveFunctionRewriteVariable
    stock = variable.call_function

    def call(collective: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        mode = GradModeVariable.create(tx, False)
        mode.enter(tx)
        try:
            return stock(collective, tx, args, kwargs)
        finally:
            mode.exit(tx)

    return mock.patch.object(variable, "call_function", call)


class _Stop(BaseException):
    """Passes Dynamo, which would wrap an error or break the graph at it."""


@contextlib.contextmanager
def errors_in_score_functions(
    describe: Callable[[tuple[str, int], str], Exception],
    check: Callable[[tuple[str, int], Any], None],
) -> Iterator[None]:
    """Dynamo's error for a mistake in a score or mask function does not lead to the user's line.

    This raises `describe(line, message)` instead. `check` gets the function's first line and an
    example of its result.
    """
    variable = higher_order_ops.FlexAttentionHigherOrderVariable
    stock = variable.create_wrapped_node

    def trace(op: Any, tx: Any, query: Any, function: Any, *rest: Any, **options: Any) -> Any:
        code = function.get_code() if hasattr(function, "get_code") else None
        outer = TracingContext.extract_stack()
        stack = [(frame.filename, frame.lineno or 0) for frame in outer]
        line = (code.co_filename, code.co_firstlineno) if code else core.innermost_user_line(stack)
        try:
            traced = stock(op, tx, query, function, *rest, **options)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            inner = (getattr(error, "real_stack", None) or [])[len(outer) :]
            line = core.innermost_user_line([line, *((f.filename, f.lineno) for f in inner)])
            message = str(error)
            if isinstance(error, exc.ObservedException):
                raised = tx.exn_vt_stack._current_exception
                words = (str(part.as_python_constant()) for part in raised.args)
                message = f"{raised.exc_type.__name__}: {' '.join(words)}"
            raise _Stop(describe(line, message)) from error
        results = tx.output.nn_modules[traced[0].node.target].graph.output_node().args[0]
        try:
            check(line, torch.fx.node.map_arg(results, lambda node: node.meta["example_value"]))
        except Exception as error:
            raise _Stop(error) from None
        return traced

    try:
        with mock.patch.object(variable, "create_wrapped_node", trace):
            yield
    except _Stop as stop:
        raise stop.args[0] from None
    except exc.BackendCompilerFailed as failure:
        if type(failure.inner_exception) is not ShiplapError:
            raise
        raise failure.inner_exception from None


# ---- Dynamo and the dispatcher, for good. These act only while Shiplap traces.


def substitute(function: Any, replacement: Any, applies: Callable[[], bool]) -> None:
    """Wherever `applies`, Dynamo traces `replacement` for `function`.

    Models import functions such as `flex_attention` by name, so a module's attribute cannot be
    replaced. `torch.compiler.substitute_in_graph` writes the same table, but for every backend.
    """
    handlers = VariableBuilder._id_dispatch()

    def wrap(variables: Any, value: Any) -> Any:
        if applies():
            variables.install_guards(GuardBuilder.ID_MATCH)
            source = AttrSource(
                variables.tx.import_source(replacement.__module__), replacement.__name__
            )
            return VariableTracker.build(variables.tx, replacement, source)
        del handlers[id(function)]  # Dynamo traces on one thread at a time.
        try:
            return variables._wrap(value)
        finally:
            handlers[id(function)] = wrap

    handlers[id(function)] = wrap


def route_sdpa(function: Callable[..., Any]) -> None:
    """Makes `function` the meaning of SDPA wherever PyTorch traces it.

    PyTorch's own modules call SDPA where Dynamo does not look. Eager calls never ask the Python
    dispatcher, so they do not change. An export that is under way keeps its own entry.
    """
    if COMPOSITE not in SDPA.py_kernels:
        SDPA.py_kernels[COMPOSITE] = function
        SDPA._dispatch_cache.clear()


class _RandomOps(set[Any]):
    def __contains__(self, op: object) -> bool:
        return super().__contains__(op) and not _infers_shapes_for_shiplap()


def _infers_shapes_for_shiplap() -> bool:
    in_aot = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
    return not in_aot and dynamo.traces_for_shiplap()


def let_dynamo_trace_random_ops() -> None:
    """Some releases' DTensors advance the real generator even for fake tensors, which fails."""
    if not hasattr(torch._prims.rng_prims, "run_dtensor_rng_op"):
        dispatcher = DTensor._op_dispatcher
        dispatcher._random_ops = _RandomOps(dispatcher._random_ops)


@functools.cache
def differentiate_composites_on_meta() -> None:
    """A composite op that has a meta kernel in Python, such as `where` with a number, would have no
    gradient when meta tensors are traced."""
    has_kernel, keys = torch._C._dispatch_has_kernel_for_dispatch_key, torch._C.DispatchKey
    for op in {op for table in global_decomposition_table.values() for op in table}:
        if (
            isinstance(op, torch._ops.OpOverload)
            and torch._C._dispatch_has_kernel(op.name())
            and has_kernel(op.name(), keys.CompositeImplicitAutograd)
            and not has_kernel(op.name(), keys.Autograd)
            and keys.Meta in op.py_kernels
            and not {keys.Autograd, keys.AutogradMeta} & op.py_kernels.keys()
        ):
            op.py_impl(keys.AutogradMeta)(op.decompose)


# ---- AOTAutograd, for one graph.


def unused_floats_stay_symbolic() -> Any:
    """PyTorch makes a constant of a float that the graph only compares, such as dropout's rate in
    evaluation. It looks for those in the shape environment, so it is shown one without them."""
    stock = graph_compile.tensorify_python_scalars

    def tensorify(module: fx.GraphModule, guards: Any, mode: Any) -> None:
        values = guards.backed_var_to_val.items()
        fixed = {symbol: value for symbol, value in values if symbol in guards.replacements}
        stock(module, types.SimpleNamespace(backed_var_to_val=fixed), mode)  # type: ignore[arg-type]

    return mock.patch.object(graph_compile, "tensorify_python_scalars", tensorify)


def allow_retain_graph() -> None:
    """PyTorch refuses `retain_graph` once it has listed buffers that backward may overwrite.
    Shiplap decides that at each run, so it empties the list."""
    TracingContext.get().fw_metadata.bw_donated_idxs.clear()  # type: ignore[union-attr]


def keep_sizes_symbolic_in_backward() -> None:
    """A running backward compares a DTensor gradient's sizes with the traced ones.

    That would make constants of their symbols, with no guard, before the graph is lowered.
    """
    guards: Any = TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    is_suppressed = type(guards)._suppress_guards_tls
    guards._suppress_guards_tls = lambda: guards.frozen or is_suppressed()


@contextlib.contextmanager
def watching_cache_entries(see: Callable[[dict[str, Any]], object]) -> Iterator[None]:
    """AOTAutograd hands what it wraps around a graph only to its own cache. This shows `see` the
    arguments of those calls on this thread, for Shiplap's cache of traces."""
    thread = threading.get_ident()

    def watched(stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            if threading.get_ident() == thread:
                see(inspect.signature(stock).bind(*args, **kwargs).arguments)
            return result

        return call

    with contextlib.ExitStack() as stack:
        for name in ("_cache_autograd_info", "_cache_inference_info"):
            replacement = watched(getattr(graph_compile, name))
            stack.enter_context(mock.patch.object(graph_compile, name, replacement))
        yield


# ---- Tensors, while any thread has an `OpWatcher`.


class _TensorNew:
    """Under a dispatch mode, PyTorch cannot construct a subclass such as `CausalBias`. So
    `Tensor.__new__` is replaced, for all threads, by one that steps out of Shiplap's mode."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def replace(self, new: Callable[..., Any]) -> None:
        with self._lock:
            self._users += 1
            torch.Tensor.__new__ = new  # type: ignore[method-assign]

    def restore(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                del torch.Tensor.__new__


TENSOR_NEW = _TensorNew()
