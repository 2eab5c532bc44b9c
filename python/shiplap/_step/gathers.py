"""The gathers that outlive their step, and all that must wait for them."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._compile.api import BEFORE_CALLS
from .._distributed.plan import GROUP
from .._programs.program import Program
from .._runtime import Communicator, memory
from .._runtime.execution import Run
from .._support.errors import ShiplapError
from .._torch import autograd, core, stand_ins

_OPEN: set[Gathers] = set()
_NO_MEMORY_YET = (
    "this parameter's new value was still on its way, because of overlap_gather. Call "
    "step.finish() before code that takes its memory directly, such as a C++ extension"
)
_STILL_WATCHED = (
    "a tool such as a profiler with record_shapes saw a parameter that overlap_gather had yet to "
    "bring, and still refers to it. Delete that profile to go on; nothing is lost. To avoid this, "
    "call step.finish() before you profile a constructor such as torch.tensor(parameter)"
)


@torch.compiler.disable
def _wait_for_all(*_: Any) -> None:
    for gathers in list(_OPEN):
        gathers.finish()


@atexit.register
def _let_them_arrive() -> None:
    """Another rank may still need this one's shards, to save the model."""
    with contextlib.suppress(RuntimeError):
        _wait_for_all()


class _Arriving(nn.Parameter):
    """A parameter's class while its new value is on its way. Any use of it ends that.

    Constructors such as `torch.tensor` ask no class. So the parameter also swaps its body with that
    of a stand-in, another instance, whose ops come back here from C++.
    """

    stands_for: nn.Parameter  # only a stand-in has this

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        _wait_for_all()
        real = lambda tensor: tensor.stands_for if isinstance(tensor, cls) else tensor
        args, kwargs = core.map_tensors(real, (args, kwargs or {}))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]

    def __hash__(self) -> int:
        """TorchScript asks for it before C++ can keep the stand-in's body."""
        _wait_for_all()
        return id(self)

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for_all()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait_for_all()
        return self.__reduce_ex__(protocol)


class Gathers:
    """Waiting for them is local. `guarded` gives the context in which they start and advance."""

    def __init__(self, guarded: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._guarded = guarded
        self._runs: list[Run] = []  # the one that stands still, if any does
        self._parameters: list[nn.Parameter] = []
        self._stand_ins: list[_Arriving] = []  # one for each parameter, once they are needed
        self._swapped = 0  # so many parameters have their stand-ins' bodies
        self._program: Program | None = None
        self._ends: dict[int, int] = {}  # by `id`, the command from which on a parameter is whole

    def start(
        self, communicator: Communicator, program: Program, inputs: list[Any], symbols: list[int]
    ) -> None:
        """`inputs` are the parameters, and then this rank's messages."""
        self.finish()
        report, module = program.report, program.module
        named = dict(zip(module.inputs, inputs[: len(inputs) - report["stage"]["messages"]]))
        parameters, earlier = list(named.values()), self._parameters
        if program is not self._program or any(map(operator.is_not, parameters, earlier)):
            self._program, self._parameters, self._stand_ins = program, parameters, []
        self._ends = {id(p): report["last_uses"].get(name, 0) + 1 for name, p in named.items()}
        starts = [at for at, command in enumerate(report["commands"]) if command["kind"] == "start"]
        pause = (starts[-1] + 1, self._runs) if _can_guard(self._parameters) else None
        with self._guarded():
            communicators = {GROUP: communicator}
            module.run(
                inputs, symbols, communicators=communicators, take=memory.allocate, pause=pause
            )

    def guard(self) -> None:
        """From now on, whatever reads or writes the parameters waits."""
        if not self._runs or self in _OPEN:
            return
        self._stand_ins = self._stand_ins or list(map(_stand_in_for, self._parameters))
        _OPEN.add(self)
        BEFORE_CALLS.append(self.finish)
        try:
            for parameter, stand_in in zip(self._parameters, self._stand_ins):
                stand_ins.swap_bodies(parameter, stand_in)
                parameter.__class__ = _Arriving
                self._swapped += 1
        except RuntimeError:
            self.finish()

    def unguard(self) -> None:
        """Dynamo must see plain parameters."""
        if self in _OPEN:
            for at in reversed(range(self._swapped)):
                try:
                    stand_ins.swap_bodies(self._parameters[at], self._stand_ins[at])
                except RuntimeError as error:
                    raise ShiplapError(_STILL_WATCHED) from error
                self._parameters[at].__class__, self._swapped = nn.Parameter, at
            if self.finish in BEFORE_CALLS:
                BEFORE_CALLS.remove(self.finish)
            _OPEN.remove(self)

    def arrivals(self, inputs: Sequence[torch.Tensor]) -> Mapping[int, Callable[[], None]]:
        """For each input that is on its way, what waits for it."""
        ends = map(self._ends.get, map(id, inputs)) if self._runs else ()
        return {at: functools.partial(self._advance, end) for at, end in enumerate(ends) if end}

    def _advance(self, until: int) -> None:
        if not self._runs:
            return
        try:
            with self._guarded():
                if self._runs[0].advance(until):
                    self._runs.clear()
        except Exception:
            self._runs.pop().cancel()
            raise

    def finish(self) -> None:
        self.unguard()
        self._advance(0)


def _stand_in_for(parameter: nn.Parameter) -> _Arriving:
    stand_in = stand_ins.make(_Arriving, parameter, _NO_MEMORY_YET)
    stand_in.stands_for = parameter
    return stand_in


def _can_guard(parameters: Sequence[nn.Parameter]) -> bool:
    """Another tensor with the same memory, as in a kept `state_dict`, would not wait."""
    sharing = collections.Counter(map(autograd.storage_id, parameters))
    return all(
        type(p) is nn.Parameter and autograd.users_of(p) <= sharing[autograd.storage_id(p)]
        for p in parameters
    )
