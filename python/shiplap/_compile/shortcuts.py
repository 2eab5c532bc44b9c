"""Calls a graph without Dynamo, whose entry takes longer than a small attention does.

That is right only for a function that is one graph with one result, and that reads nothing but its
tensors, PyTorch's own state, and what its caller puts into a key.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.overrides import has_torch_function

from .._support.picking import Picker, picker
from .._torch import core, dynamo, frames

_MOST_SHORTCUTS = 4096


class _Shortcut(NamedTuple):
    fits: Callable[..., bool]
    state_holds: Callable[[], bool]
    graph: Callable[..., Any]
    numbers: list[Any]  # the graph's other inputs, such as the sizes
    pick_inputs: Picker  # from the tensors and then the numbers


class _Seen(threading.local):
    call: tuple[Callable[..., Any], Sequence[Any]] | None = None


_seen = _Seen()
_SHORTCUTS: dict[Hashable, _Shortcut] = {}


def observed(backend: Callable[..., Any]) -> Callable[..., Any]:
    """A backend whose graphs `learn` can see being called."""

    def compile(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        graph = backend(module, examples)

        def run(*inputs: Any) -> Any:
            _seen.call = graph, inputs
            return graph(*inputs)

        return run

    return compile


def take(key: Hashable, tensors: Sequence[Tensor]) -> Tensor | None:
    """The result, or None unless `learn` has seen such a call."""
    if shortcut := _SHORTCUTS.get(key):
        fits, state_holds, graph, numbers, pick_inputs = shortcut
        if fits(*tensors) and state_holds() and not has_torch_function(tensors):
            return graph(*pick_inputs([*tensors, *numbers]))[0]
    return None


def learn(key: Hashable, tensors: Sequence[Tensor], call: Callable[[], Tensor]) -> Tensor:
    """Makes the call through Dynamo. No tensor may be listed twice."""
    try:
        result, seen = call(), _seen.call
    finally:
        _seen.call = None
    if seen and all(map(core.is_plain, tensors)) and (state_holds := frames.matcher_of_state()):
        graph, inputs = seen
        places = {id(tensor): at for at, tensor in enumerate(tensors)}
        numbers = [value for value in inputs if id(value) not in places]
        places.update((id(value), at) for at, value in enumerate(numbers, len(tensors)))
        if len(_SHORTCUTS) >= _MOST_SHORTCUTS:
            _SHORTCUTS.clear()
        pick = picker(places[id(value)] for value in inputs)
        _SHORTCUTS[key] = _Shortcut(core.matcher_of(tensors), state_holds, graph, numbers, pick)
        dynamo.at_next_reset(_forget)
    return result


def _forget() -> None:
    _SHORTCUTS.clear()
