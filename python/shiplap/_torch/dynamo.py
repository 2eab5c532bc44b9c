"""PyTorch's private names for Dynamo."""

from __future__ import annotations

import contextlib
import itertools
import logging
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import config, eval_frame, exc, maybe_mark_dynamic, symbolic_convert, utils
from torch._dynamo.callback import callback_handler
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch.fx.experimental import _config as fx_config

from . import core, frames

_MARKS = ("_dynamo_weak_dynamic_indices", "_has_dynamo_dim_marking")
GRAPH_BREAKS = exc.Unsupported, exc.UserError  # where they are errors


def example_of(node: fx.Node) -> Any:
    """What a node of Dynamo's graph gave while tracing."""
    return node.meta.get("example_value")


def set_example(node: fx.Node, example: Any) -> None:
    node.meta["example_value"] = example


def is_plain_example(example: Any) -> bool:
    """Whether it is a dense tensor, and no wrapper such as a DTensor."""
    is_fake = type(example) is torch._subclasses.FakeTensor
    return is_fake and example.layout == torch.strided


def is_local_op(node: fx.Node) -> bool:
    """Whether it calls a function of PyTorch's or of Python's that runs no user's code, and does
    not communicate."""
    target = node.target
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith("aten.")
    module = "torch" if node.op == "call_method" else getattr(target, "__module__", None) or ""
    is_known = module.startswith(("torch", "_operator", "builtins", "math", "shiplap._torch"))
    is_known |= module.endswith("symbolic_floats")
    return is_known and "distributed" not in module and not core.is_higher_order(target)


def sets_grad_mode(node: fx.Node) -> bool:
    return node.target is torch._C._set_grad_enabled


def autocasts_at(node: fx.Node) -> list[Any]:
    """The arguments of each autocast that the graph has entered there, and not yet left."""
    entered: dict[Any, Any] = {}
    for earlier in itertools.takewhile(lambda other: other is not node, node.graph.nodes):
        if earlier.target is torch.amp._enter_autocast:
            entered[earlier] = earlier.args
        elif earlier.target is torch.amp._exit_autocast:
            entered.pop(earlier.args[0], None)
    return list(entered.values())


def stand_in_for(node: fx.Node) -> Any:
    """The node's example, as an input for AOTAutograd."""
    example, mode = example_of(node), TracingContext.get().fake_mode
    return mode.from_tensor(example) if torch.is_tensor(example) else example  # type: ignore[union-attr]


def sources_of(graph: fx.GraphModule) -> list[str]:
    """Where each input comes from, such as "L['args'][0].weight"."""
    return [name_of(n.meta["grapharg"].source) for n in graph.graph.find_nodes(op="placeholder")]


def name_of(source: Any) -> str:
    name = getattr(source, "name", "L['unknown']")
    return name() if callable(name) else name


def with_draws_as_traced(graph: fx.GraphModule, run: Callable[..., Any]) -> Callable[..., Any]:
    """An older Dynamo traces the result of `random.uniform` as float32, and passes a float64."""
    narrow = {
        position
        for position, node in enumerate(graph.graph.find_nodes(op="placeholder"))
        if getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        and example_of(node).dtype == torch.float32
    }
    if not narrow:
        return run
    return lambda *args: run(*(x.float() if at in narrow else x for at, x in enumerate(args)))


def is_whole_call(graph: fx.GraphModule) -> bool:
    """Whether the graph that is being compiled is all of a `frames.capture`, with no break."""
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason is None or reason.graph_break or not is_tracing():
        return False
    return symbolic_convert.tls.current_tx.f_code.co_name.startswith(frames.CODE_NAME)


def sizes_of_one_stay_symbolic() -> Any:
    """A context in which tracing does not assume that a symbolic size is at least 2."""
    return fx_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def like_eager() -> Any:
    """A context in which a hook that a module gets after its first call takes effect, and a
    checkpointed function may set a Python variable, as a cache does. That then happens once, and
    not again in the backward pass.
    """
    return config.patch(
        skip_fwd_side_effects_in_bwd_under_checkpoint=True, skip_nnmodule_hook_guards=False
    )


class _LoggerMethod(str):
    """The name of a method of `logging.Logger`, which a set takes for that method.

    PyTorch 2.11 sorts its set of ignored functions and writes it as JSON, which a function fails.
    """

    def __hash__(self) -> int:
        return hash(getattr(logging.Logger, str(self)))

    def __eq__(self, other: object) -> bool:
        return other is getattr(logging.Logger, str(self))


_NOTES = {name: _LoggerMethod(name) for name in ("warning_once", "info_once")}


@contextlib.contextmanager
def without_library_notes() -> Iterator[None]:
    """A context that drops the notes that Transformers logs once, which would break the graph."""
    ignored: set[Any] = config.ignore_logging_functions
    added = {method for name, method in _NOTES.items() if hasattr(logging.Logger, name)} - ignored
    ignored |= added
    try:
        yield
    finally:
        ignored -= added


class AroundCompiles:
    """Enters a context for the length of each of Dynamo's compiles."""

    def __init__(self, context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._context, self._open = context, contextlib.ExitStack()

    def install(self) -> None:
        """`torch.compiler.reset` undoes it."""
        if self._enter not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(self._enter)
            callback_handler.register_end_callback(lambda _: self._open.close())

    def _enter(self, _: Any) -> None:
        self._open.enter_context(self._context())


def at_next_reset(callback: Callable[[], None]) -> None:
    """`torch.compiler.reset` calls it once, as it does a backend's `reset`."""
    backends: dict[int, Any] = eval_frame.cached_backends
    backends[id(callback)] = types.SimpleNamespace(reset=callback)


def is_tracing() -> bool:
    """On this thread."""
    return getattr(symbolic_convert.tls, "current_tx", None) is not None


@torch.compiler.assume_constant_result
def traces_for_shiplap() -> bool:
    """Whether Dynamo is tracing on this thread, and the graph will go to Shiplap's backend."""
    backend = is_tracing() and symbolic_convert.tls.current_tx.output.compiler_fn
    return getattr(backend, "__name__", None) == "shiplap"


_TRACE_NUMBERS = itertools.count()


@torch.compiler.assume_constant_result
def number_of_trace() -> str:
    """Tells the graph that Dynamo is tracing on this thread from all others."""
    output = symbolic_convert.tls.current_tx.output
    return vars(output).setdefault("_shiplap_number", f"#{next(_TRACE_NUMBERS)}")


def written_inputs(graph: fx.GraphModule) -> set[int]:
    """The positions of the inputs that the graph writes in place, as far as Dynamo has seen."""
    examples = enumerate(map(example_of, graph.graph.find_nodes(op="placeholder")))
    versions = {i: (x, core.version_of(x)) for i, x in examples if torch.is_tensor(x)}
    storage = lambda x: (
        core.storage_of(x) if type(x) is FakeTensor and x.layout == torch.strided else None
    )
    # Only the first fake of a storage starts at version 0. `set_` puts the others on it.
    with_a_first = {storage(x) for x, version in versions.values() if not version} - {None}
    return {i for i, (x, version) in versions.items() if version > (storage(x) in with_a_first)}


def mark_symbolic(tensor: torch.Tensor, dims: Iterable[int]) -> bool:
    """Asks that these sizes be symbols, unless the user has marked the tensor."""
    if any(name.startswith("_dynamo_") and "propagated" not in name for name in vars(tensor)):
        return False
    maybe_mark_dynamic(tensor, list(dims))
    return True


def unmark(tensor: torch.Tensor) -> None:
    for name in _MARKS:
        vars(tensor).pop(name, None)


@contextlib.contextmanager
def graph_breaks() -> Iterator[list[tuple[str, str, int]]]:
    """Gives a list that afterwards has the reason, file and line of each break."""
    found: list[tuple[str, str, int]] = []
    before = len(utils.graph_break_reasons)
    yield found
    for entry in utils.graph_break_reasons[before:]:
        found.append(_describe(entry.reason, entry.user_stack))


def describe_break(error: Exception, skips_libraries: bool = False) -> tuple[str, str, int]:
    """The reason, file and line of one of `GRAPH_BREAKS`."""
    stack = getattr(error, "real_stack", None) or ()
    kept = (frame for frame in stack if not (skips_libraries and core.library_of(frame.filename)))
    return _describe(str(error), kept)


def _describe(reason: str, stack: Iterable[Any]) -> tuple[str, str, int]:
    lines = [(frame.filename, frame.lineno or 0) for frame in stack]
    return core.headline(reason), *core.innermost_user_line(lines)


def never_a_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo may inline `function` into a caller's graph, but starts no graph at it."""
    eval_frame.skip_code(function.__code__)
    return function


def is_inside_stock_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
