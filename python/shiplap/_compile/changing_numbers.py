"""Keeps a number that changes at each step from taking a compile at each step.

Dynamo makes a symbol of a number when it first changes. That is not enough if the program needs
its value, as `range(n)` does. Calls with new values then run in PyTorch.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch.nn.attention.flex_attention import flex_attention

from .._ir import Location
from .._lower.boundary import Fallback
from .._support.errors import FallbackError
from .._torch import frames, patches, speedups
from .attention import errors
from .fallbacks import Announcer
from .rewrites import symbolic_floats

_FREE_COMPILES = 3  # for a frame's first changes, of which one or two make symbols
_MOST_VALUES = 16  # that take turns, and get a graph each
_FIRST_PATIENCE = 16  # calls for which a value must last to get a graph; it doubles each time
_RARELY = 256  # calls after which a change counts as a first one again
_MOST_REMEMBERED = 1024


class ChangingNumberError(FallbackError):
    """A whole graph would need a compile for each value of a number. Nothing has run.

    A later call may succeed, if the number settles.
    """

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(f"Shiplap cannot keep up with {fallback}")
        self.fallback = fallback


@dataclasses.dataclass
class _History:
    """Of the changes that one frame has met."""

    compiles: int = 0
    patience: int = _FIRST_PATIENCE
    last_call: int = 0  # that had a change
    compiling_call: int = 0
    latest: Hashable = None  # the values that last ran in PyTorch
    lasted: int = 0
    compiled: set[Hashable] = dataclasses.field(default_factory=set)
    refused: set[Hashable] = dataclasses.field(default_factory=set)

    def deserves_a_graph(self, values: Hashable, call: int, free: int) -> bool:
        # Within one call, the values are those of different layers that share their code.
        if values in self.compiled or call == self.compiling_call:
            return self._compile(values, call)
        was_quiet, self.last_call = call - self.last_call >= _RARELY, call
        has_returned = values != self.latest and values in self.refused
        self.latest, self.lasted = values, self.lasted + 1 if values == self.latest else 1
        if self.lasted >= self.patience:
            self.patience *= 2
        elif not (was_quiet or self.compiles < (_MOST_VALUES if has_returned else free)):
            if len(self.refused) < _MOST_REMEMBERED:
                self.refused.add(values)
            return False
        self.compiles += not was_quiet
        return self._compile(values, call)

    def _compile(self, values: Hashable, call: int) -> bool:
        self.compiled.add(values)
        self.compiling_call = call
        return True


class _Call(threading.local):
    number = 0
    is_in_pytorch = False


class Gate:
    """A `frames.Gate` for one model. Call `begin` before each call of the model."""

    def __init__(self, announcer: Announcer | None, whole: bool) -> None:
        self._announcer, self._whole = announcer, whole
        self._histories: dict[types.CodeType, _History] = {}
        self._call, self._calls = _Call(), 0
        self._has_changing_integers = False

    @property
    def is_in_pytorch(self) -> bool:
        """Whether this thread's call has met such a number. Nothing more of it is compiled."""
        return self._call.is_in_pytorch

    def begin(self) -> None:
        self._calls += 1
        self._call.number, self._call.is_in_pytorch = self._calls, False

    def __call__(
        self, code: types.CodeType, find_changes: Callable[[], list[frames.Change]]
    ) -> contextlib.AbstractContextManager[Any] | None:
        # PyTorch's own flex attention cannot train on a CPU, and holds every score.
        if self._call.is_in_pytorch and code is not flex_attention.__code__:
            return None
        call = self._call.number
        history = self._histories.setdefault(code, _History(last_call=call, compiling_call=call))
        changes = find_changes()
        if changes:
            values = frozenset((change.name, change.value) for change in changes)
            if values not in history.compiled and call != history.compiling_call:
                self._has_changing_integers |= any(type(c.value) is int for c in changes)
            is_strict = self._announcer is not None and self._announcer.is_strict
            free = _MOST_VALUES if is_strict else _FREE_COMPILES
            if not history.deserves_a_graph(values, call, free):
                self._fall_back(changes)
                return None
        return tracing_context(self._has_changing_integers)

    def _fall_back(self, changes: list[frames.Change]) -> None:
        change = next((change for change in changes if change.line[0]), changes[0])
        reason = "it keeps changing, and each new value would take a compile"
        fallback = Fallback(f"calls with a new `{change.name}`", reason, Location("", *change.line))
        if self._whole:
            raise ChangingNumberError(fallback)
        if self._announcer:
            self._announcer.announce([fallback], topic=reason)
        self._call.is_in_pytorch = True


@contextlib.contextmanager
def tracing_context(symbolic_integers: bool) -> Iterator[None]:
    """The context in which Dynamo traces any frame for Shiplap."""
    with (
        patches.any_integer_may_be_symbolic() if symbolic_integers else contextlib.nullcontext(),
        patches.calls_with_symbolic_floats(symbolic_floats.replacement_for),
        patches.fresh_python_draws(),
        patches.errors_in_score_functions(errors.of_tracing, errors.check_result),
        patches.collectives_unseen_by_autograd(),
        speedups.for_dynamo(),
    ):
        yield
