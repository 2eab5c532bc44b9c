"""`shiplap.compile`."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .._ir import Location
from .._lower.boundary import Fallback
from .._programs import compiler_process
from .._runtime import memory
from .._support import collector, progress
from .._torch import core, dynamo, frames
from . import eager_ops
from .backend import Backend, prepare
from .changing_numbers import ChangingNumberError, Gate
from .fallbacks import Announcer
from .stock_calls import explain_stock_refusal, stock_calls
from .symbolic_sizes import symbolic

Model = TypeVar("Model", bound=Callable[..., Any])


@overload
def compile(model: Model, strict: bool = False) -> Model: ...
@overload
def compile(*, strict: bool = False) -> Callable[[Model], Model]: ...
def compile(model: Any = None, strict: bool = False) -> Any:
    """Compiles a module or a function when it is first called. It also serves as a decorator.

    A compiled module is an instance of the module's class that shares all its state, so its
    `state_dict` is the same. The module itself still runs in PyTorch.

    With `strict`, whatever would run on PyTorch's kernels is an error instead of a warning.
    """
    if model is None:
        return functools.partial(compile, strict=strict)
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"shiplap.compile takes a module or a function, not {model!r}")
    if getattr(model, "_compiles_itself", False):
        return model
    model = original_of(model)
    if isinstance(model, nn.Module):
        compiled_module: Any = object.__new__(_compiled_class(type(model), strict))
        object.__setattr__(compiled_module, "__dict__", vars(model))
        object.__setattr__(compiled_module, "_shiplap_plain", model)
        memory.release_with(compiled_module)  # Its class lives until a collection.
        return compiled_module
    # A deep copy of a method or a partial is bound to the copy's own objects, so these stay such.
    if isinstance(model, types.MethodType):
        return types.MethodType(compile(model.__func__, strict), model.__self__)
    captured = Captured(Backend(Announcer(strict)))

    @dynamo.never_a_frame
    def call(target: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return target(*args, **kwargs)
        return captured.call(target, args, kwargs)

    @dynamo.never_a_frame
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return model(*args, **kwargs)
        return captured.call(model, args, kwargs)

    is_function = isinstance(model, types.FunctionType | types.BuiltinFunctionType)
    compiled: Any = call_function if is_function else functools.partial(call, model)
    functools.update_wrapper(compiled, model)
    compiled._shiplap_original = model, weakref.ref(compiled)
    return compiled


def original_of(model: Any) -> Any:
    """What `compile` made `model` from; anything else stands for itself."""
    if isinstance(model, nn.Module):
        return _plain_twin(model) if "_shiplap_plain" in vars(type(model)) else model
    if isinstance(model, types.MethodType) and original_of(model.__func__) is not model.__func__:
        return types.MethodType(original_of(model.__func__), model.__self__)
    # A decorator around a compiled function copies its attributes.
    original, owner = getattr(model, "_shiplap_original", (None, None))
    return original if owner and owner() is model else model


def stats() -> compiler_process.Stats:
    """What this process has done so far: `compiles`, `cache_hits` and `compile_seconds`."""
    return dataclasses.replace(compiler_process.STATS)


def _plain_twin(module: Any) -> Any:
    """The instance of the user's class that has the same attributes."""
    if not hasattr(module, "_shiplap_plain") or vars(module._shiplap_plain) is not vars(module):
        twin = object.__new__(type(module)._shiplap_base)
        object.__setattr__(twin, "__dict__", vars(module))
        object.__setattr__(module, "_shiplap_plain", twin)
    return module._shiplap_plain


def _compiled_class(base: Any, strict: bool) -> Any:
    """A subclass whose calls are compiled. It knows no instance, so it may have any number."""
    backend = Backend(Announcer(strict))

    def method(name: str) -> Callable[..., Any]:
        captured = Captured(backend)

        def plain(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return getattr(base, name)(self, *args, **kwargs)

        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or _running.call[0] is self:
                return plain(self, *args, **kwargs)
            if type(self) is not compiled:  # PyTorch has derived a class, as to parametrize it.
                return captured.call(types.MethodType(plain, self), args, kwargs)
            twin = _plain_twin(self)
            return captured.call(twin if name == "__call__" else twin.forward, args, kwargs)

        return dynamo.never_a_frame(call)

    def duplicate(self: Any) -> Any:
        return compile(copy.copy(_plain_twin(self)), strict)

    members = {
        "__module__": base.__module__,
        "__slots__": ("_shiplap_plain",),
        "__call__": method("__call__"),
        "forward": functools.wraps(base.forward)(method("forward")),
        "__copy__": duplicate,
        "__reduce_ex__": lambda self, protocol: (compile, (_plain_twin(self), strict)),
        "_shiplap_base": base,
        "_shiplap_strict": strict,
    }
    if hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = None
    compiled = types.new_class(base.__name__, (base,), {}, lambda space: space.update(members))
    return compiled


class _Running(threading.local):
    # The model that this thread is capturing, and the call's positional and named arguments.
    call: tuple[Any, Any, Any] = None, None, None


_running = _Running()
# Each is called once, before Dynamo next looks at any model.
BEFORE_CALLS: list[Callable[[], object]] = []
_progress_of_dynamo = dynamo.AroundCompiles(
    lambda: (
        progress.stage("tracing the model")
        if _running.call[0] is not None
        else contextlib.nullcontext()
    )
)


@contextlib.contextmanager
def _tracing(context: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    """All that a call needs only while Dynamo compiles a frame, so a warm call pays for none."""
    _progress_of_dynamo.install()
    with (
        collector.paused(),
        context,
        stock_calls(),
        dynamo.like_eager(),
        symbolic(_running.call[1:]),
    ):
        yield


class Captured:
    """Runs callables through Dynamo and a backend, with their batch and lengths symbolic.

    Dynamo's caches live as long as the process, so the callable is an argument, not a part of them.
    """

    def __init__(self, backend: Backend, whole: bool = False) -> None:
        """With `whole`, a graph break is an error, and a number that would take a compile at each
        call raises `ChangingNumberError`."""

        def call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return model(*args, **kwargs)

        backend.runs_backward_at_once = whole
        self._gate = gate = Gate(backend.announcer, whole)

        def admit(code: types.CodeType, find_changes: Callable[[], list[frames.Change]]) -> Any:
            backend.before_tracing()
            context = gate(code, find_changes)
            return context and _tracing(context)

        self._run = frames.capture(call, backend, admit, whole)
        self._backend = backend
        self._graphs_watched = -1
        memory.release_with(self)  # Dynamo keeps the modules.

    def call(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        while BEFORE_CALLS:
            BEFORE_CALLS.pop()()
        self._gate.begin()
        announcer, graphs = self._backend.announcer, self._backend.graphs
        owner = model.__self__ if type(model) is types.MethodType else model
        outer, _running.call = _running.call, (owner, args, kwargs)
        # Watching slows PyTorch's ops, so a warning is looked for only until tracing settles.
        is_unsettled = graphs != self._graphs_watched or (announcer and announcer.is_strict)
        try:
            if graphs and not is_unsettled and not frames.is_eager_forced():
                return self._run(model, *args, **kwargs)
            prepare()
            watches = announcer and is_unsettled and not frames.is_dynamo_off()
            watch = eager_ops.watch(self._announce_eager) if watches else contextlib.nullcontext()
            with stock_calls(), watch:
                result = self._run(model, *args, **kwargs)
            self._graphs_watched = graphs
            return result
        except frames.LIMIT_REACHED as error:
            reason = "they have reached Dynamo's limit; TORCH_LOGS=recompiles says what changes"
            raise ChangingNumberError(Fallback("more graphs", reason, Location())) from error
        except Exception as error:
            explain_stock_refusal(error)
            raise
        finally:
            _running.call = outer

    def _announce_eager(self, fallbacks: list[Fallback]) -> None:
        if self._backend.announcer and not self._gate.is_in_pytorch:  # That has its own warning.
            # The user cannot mend a library's code, so once is enough for all of it.
            topic = core.library_of(fallbacks[0].location.file) or fallbacks[0].reason
            self._backend.announcer.announce(fallbacks, topic)
