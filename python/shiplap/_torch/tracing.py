"""PyTorch's private names for changing what Dynamo traces.

Each of these contexts patches Dynamo, so it belongs inside a `frames.Gate`'s.
"""

from __future__ import annotations

import contextlib
import random
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import config, exc, output_graph, utils
from torch._dynamo.variables import builder, functions, higher_order_ops, misc, user_defined
from torch._dynamo.variables.ctx_manager import GradModeVariable
from torch._guards import TracingContext

from .._support.errors import ShiplapError
from . import core

# Since then, a draw from a `random.Random` object is repeated on that object at each call.
_REPLAYS_DRAWS = hasattr(user_defined, "RandomCallOnSource")
_SINGLE_DRAWS = "random", "randint", "randrange", "uniform"


@contextlib.contextmanager
def any_integer_may_be_symbolic() -> Iterator[None]:
    """Globals and the attributes of modules then become symbols when they change, as arguments
    do."""
    with contextlib.ExitStack() as stack:
        for module in (builder, utils):
            stack.enter_context(
                mock.patch.object(module, "is_int_specialization_case", lambda *_: False)
            )
        yield


def calls_with_symbolic_floats(choose: Callable[[str, Any], Any]) -> Any:
    """For a node's kind and target, `choose` gives a function or None. The graph calls that
    function instead wherever an argument is a float that has changed."""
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


def calling(function: Any, **replacements: Any) -> Any:
    """A copy of a function of `torch.nn.functional` that calls these in the place of the functions
    and the kernels with their names."""
    kernels = types.SimpleNamespace(**replacements)
    names = {**function.__globals__, **replacements, "_VF": kernels}
    # A mode would be handed the stock function. It still sees the ops within.
    names.update(
        {name: lambda *_: False for name in names if name.startswith("has_torch_function")}
    )
    # A graph's code would find the stock function by the name of its module.
    names["__name__"] = __name__
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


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
    """Raises `describe(line, message)` for whatever stops the tracing of a score or mask function.
    `check` gets the function's first line and an example of its result."""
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
