"""PyTorch's private names for deciding whether, and how, Dynamo compiles a Python frame."""

from __future__ import annotations

import ast
import collections
import contextlib
import inspect
import itertools
import os
import re
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch._dynamo import config, convert_frame, eval_frame, exc, utils
from torch._dynamo.types import ConvertFrameReturn
from torch.autograd import forward_ad

from . import core

# Dynamo's own limit is 8, after which it runs a function in PyTorch. Training and evaluation, with
# and without a mask, and with sizes of 1, take more than that.
RECOMPILE_LIMIT = 64
CODE_NAME = "shiplap_model_"  # and a number, for each function that `capture` copies
LIMIT_REACHED = exc.FailOnRecompileLimitHit  # where a graph break is an error
# Why Dynamo could not capture all of a function. Its own code objects may have no hash.
BREAKS = utils.ExactWeakKeyDictionary()

_ISOLATES = "isolate_recompiles" in inspect.signature(torch.compile).parameters
_SERIALS = itertools.count()
_OF_A_TENSOR = re.compile(r"\.(size|stride|storage_offset)\(")


class Change(NamedTuple):
    """A Python value that a compiled graph has as a constant, and that differs in this call."""

    name: str  # as the user would write it, such as "model.drop.p"
    value: Hashable
    line: tuple[str, int]  # where the program reads it


class Gate(Protocol):
    def __call__(
        self, code: types.CodeType, find_changes: Callable[[], list[Change]]
    ) -> contextlib.AbstractContextManager[Any] | None:
        """Is asked about each frame that no graph fits. It gives a context in which to compile
        the frame, and in which no other thread compiles; or None to run it in PyTorch this time."""


def is_eager_forced() -> bool:
    return eval_frame._stance.stance == "force_eager"


def is_dynamo_off() -> bool:
    """Whether the user has asked that nothing be compiled."""
    return is_eager_forced() or os.getenv("TORCHDYNAMO_DISABLE") == "1"


def matcher_of_state() -> Callable[[], bool] | None:
    """What tells whether the stance and PyTorch's settings are still as they are now.

    None under a mode, a transform or hooks on saved tensors, which only Dynamo can tell apart.
    """
    if (
        torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
        or torch._C._functorch.peek_interpreter_stack()
        or torch._C._autograd._top_saved_tensors_default_hooks(True)
        or forward_ad._current_level >= 0
    ):
        return None
    stance, holds = eval_frame._stance, torch._C._dynamo.guards.GlobalStateGuard().check
    return lambda: eval_frame._stance is stance and forward_ad._current_level < 0 and holds()


def name_of(code: types.CodeType) -> str:
    """The user's name for it. Dynamo renames the rest of a function after a break."""
    return re.sub(r"^torch_dynamo_resume_in_(.*)_at_\d+$", r"\1", code.co_name)


def without_compiling() -> contextlib.AbstractContextManager[Any]:
    return torch.compiler.set_stance("force_eager")


def capture(
    function: Callable[..., Any], backend: Callable[..., Any], gate: Gate, whole: bool = False
) -> Callable[..., Any]:
    """Compiles a private copy of `function`. With `whole`, a graph break is an error."""
    # Dynamo keeps its graphs, and its memory of which sizes change, by code object and name.
    code = function.__code__.replace(co_name=f"{CODE_NAME}{next(_SERIALS)}")
    function = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    limit = 4 * RECOMPILE_LIMIT - 1 if whole else RECOMPILE_LIMIT
    options = {"recompile_limit": limit, "isolate_recompiles": True} if _ISOLATES else {}

    def shiplap(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        """Dynamo would copy the backend's attributes, and so keep what they refer to."""
        return backend(graph, inputs)

    context = eval_frame.optimize(shiplap, nopython=whole, **options)
    if isinstance(context, eval_frame.OptimizeContext):  # Otherwise Dynamo is turned off.
        context.callback = _GatedCallback(context.callback, gate)
    compiled = context(function)
    return compiled if _ISOLATES else config.patch(recompile_limit=limit)(compiled)


def _breaks_so_far() -> collections.Counter[str]:
    return utils.counters["unimplemented"] + utils.counters["graph_break"]


class _GatedCallback(convert_frame.CatchErrorsWrapper):
    def __init__(self, stock: Any, gate: Gate) -> None:
        super().__init__(stock._torchdynamo_orig_backend, stock.hooks)
        self._gate = gate
        self._own_guards: weakref.WeakSet[Any] = weakref.WeakSet()

    def __call__(self, frame: Any, *args: Any, **kwargs: Any) -> ConvertFrameReturn:
        context = self._gate(frame.f_code, lambda: self._changes(frame))
        if context is None:
            return ConvertFrameReturn(apply_to_code=False)
        with convert_frame.compile_lock, context:
            before = _breaks_so_far()
            result = super().__call__(frame, *args, **kwargs)
            if reason := next(iter(_breaks_so_far() - before), None):
                # What follows a break may run uncompiled within the new code.
                for code in filter(
                    None, [frame.f_code, getattr(result.guarded_code, "code", None)]
                ):
                    BREAKS[code] = core.headline(reason)
        if result.guarded_code:
            self._own_guards.add(result.guarded_code.guard_manager)
        return result

    def _changes(self, frame: Any) -> list[Change]:
        """A graph's guards stop at the first that fails, so each gives at most one."""
        entries = eval_frame._debug_get_cache_entry_list(frame.f_code)
        guards = [entry.guard_manager for entry in entries]
        found = (_change(each, frame.f_locals) for each in guards if each in self._own_guards)
        return list(filter(None, found))


def _change(guards: Any, variables: dict[str, Any]) -> Change | None:
    scope = {**guards.global_scope, **guards.closure_vars, "L": variables}
    failure = guards.check_verbose(variables)
    for condition in failure.verbose_code_parts:
        for expression, constant in _comparison(condition):
            value = eval(expression, scope)
            if type(value) in (int, float, str, tuple) and value != constant:
                stack = [(frame.filename, frame.lineno) for frame in failure.user_stack or ()]
                return Change(_readable(expression, scope), value, core.innermost_user_line(stack))
    return None


def _comparison(condition: str) -> Iterator[tuple[str, Any]]:
    """The two sides of a guard such as "L['p'] == 0.5", unless it is about a tensor's sizes."""
    with contextlib.suppress(SyntaxError, ValueError):  # Many guards are described in prose.
        match ast.parse(condition, mode="eval").body:
            case ast.Compare(left, [ast.Eq()], [right]):
                if not _OF_A_TENSOR.search(expression := ast.unparse(left)):
                    yield expression, ast.literal_eval(right)


def _readable(expression: str, scope: dict[str, Any]) -> str:
    def closed_over(match: re.Match[str]) -> str:
        return str(eval(match[1], scope).__code__.co_freevars[int(match[2])])

    def argument(match: re.Match[str]) -> str:
        model, position = scope["L"].get("model"), int(match[1])
        with contextlib.suppress(TypeError, ValueError, IndexError):
            parameters = inspect.signature(getattr(model, "forward", model)).parameters
            parameter = list(parameters.values())[position]
            if parameter.kind != parameter.VAR_POSITIONAL:
                return parameter.name
        return match[0]

    name = re.sub(r"^___\w+\((.*?)\)(\.item\(\))?$", r"\1", expression)  # a guard's own helper
    name = re.sub(r"L\['___stack\d+'\]", "result", name)  # of a call between two graphs
    name = re.sub(r"([LG]\[.*)\.__closure__\[(\d+)\]\.cell_contents", closed_over, name)
    name = re.sub(r"L\['args'\]\[(\d+)\]", argument, name)
    name = re.sub(r"G\['__import_\w+'\]\.", "", name)
    name = re.sub(r"(?:L\['kwargs'\]|\b[LG])\['(\w+)'\]", r"\1", name)
    return re.sub(r"\.(?:_modules|__dict__)\['(\w+)'\]", r".\1", name)
