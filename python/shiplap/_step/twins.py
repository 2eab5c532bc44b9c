"""Learns what any optimizer does, by stepping a copy of it on made-up parameters."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._torch import core, frames, optim, watcher

_SIDE = 4  # of a made-up parameter
# The gradients' sizes at each step of a trial. Any threshold lies between two of them.
_SCALES = 1.0, 1e-6, 1e3, 1e-2, 1.0, 1e2, 1e-3, 1.0
# Halfway through, counters jump to just before this. It ends any warm-up, and most periods.
_LATE_STEP = 720_000
_HARMLESS_METHODS = "step", "zero_grad", "add_param_group"


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    return core.local_of(tensor).detach()[(slice(_SIDE),) * tensor.dim()].clone()


def _twin(optimizer: Optimizer, whole: Collection[int] = (), keeps_state: bool = False) -> Any:
    """It has no hooks. Its parameters are zeros, and tiny unless their `id` is in `whole`."""
    state: dict[Any, Any] = defaultdict(dict)
    twin = object.__new__(type(optimizer))
    copies: dict[int, Any] = {id(optimizer): twin, id(optimizer.state): state}
    for real in parameters_of(optimizer):
        zeros = torch.zeros_like(real if id(real) in whole else _corner(real))
        copies[id(real)] = made_up = nn.Parameter(zeros, real.requires_grad)
        if keeps_state and real in optimizer.state:
            state[made_up] = core.map_tensors(_corner, optimizer.state[real])
    vars(twin).update(copy.deepcopy(optim.attributes_without_hooks(optimizer), copies))
    return twin


@contextlib.contextmanager
def _unnoticed(optimizer: Optimizer) -> Iterator[None]:
    cards = {p.device for p in parameters_of(optimizer) if p.is_cuda}
    with (
        torch.random.fork_rng(cards),
        optim.without_global_hooks(),
        warnings.catch_warnings(),
        torch.no_grad(),
        frames.without_compiling(),
        watcher.Interceptor(_run_locally),
    ):
        warnings.simplefilter("ignore")
        yield


def _run_locally(op: Any, *args: Any, **kwargs: Any) -> Any:
    if "c10d" in op.namespace:
        raise RuntimeError("its step() communicates")
    return op(*args, **kwargs)


def first_states(optimizer: Optimizer, parameters: Collection[torch.Tensor]) -> list[Any]:
    """The state of each of these after one step with a gradient of zero."""
    with _unnoticed(optimizer):
        twin = _twin(optimizer, set(map(id, parameters)))
        made_up = dict(zip(parameters_of(optimizer), parameters_of(twin)))
        for parameter in parameters:
            made_up[parameter].grad = torch.zeros_like(parameter)
        twin.step()
    return [twin.state[made_up[parameter]] for parameter in parameters]


def why_inseparable(optimizer: Optimizer) -> str:
    """Why each rank could not step some of the parameters alone. It is empty if each could."""
    if not optim.runs_hooks(optimizer):
        return "its step() does not run an optimizer's hooks"
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim") and optim.is_pytorchs(kind.step):
        return ""
    with _unnoticed(optimizer):
        try:
            return _compare_halves(optimizer, keeps_state=False)
        except Exception as error:
            reason = f"a trial on a copy of it raised {error!r}"
        with contextlib.suppress(Exception):  # Its constructor may have made the state.
            return _compare_halves(optimizer, keeps_state=True)
    return reason


def _compare_halves(optimizer: Optimizer, keeps_state: bool) -> str:
    """One twin has all the gradients. The others have the even ones, the odd ones, and none."""
    whole, *halves = (_twin(optimizer, keeps_state=keeps_state) for _ in range(4))
    with _noting_calls(whole) as uncalled:
        _train(whole, lambda _: True)
    if uncalled:
        return f"its method {min(uncalled)}() may need all of it"
    for parity, half in enumerate(halves):
        is_own = lambda number, parity=parity: number % 2 == parity
        first = _train(half, is_own)
        for number, (ours, theirs) in enumerate(zip(parameters_of(half), parameters_of(whole))):
            if _outline(ours.data) != _outline(theirs.data if is_own(number) else first[number]):
                return "the update of one parameter depends on the others"
            if is_own(number) and _outline(half.state[ours]) != _outline(whole.state[theirs]):
                return "the state of one parameter depends on the others"
        if _shared(half) != _shared(whole):
            return "it keeps something that depends on all the parameters"
    return ""


@contextlib.contextmanager
def _noting_calls(twin: Any) -> Iterator[set[str]]:
    """Gives the public methods, beyond PyTorch's own, that have not been called."""
    classes = (kind for kind in type(twin).__mro__ if not kind.__module__.startswith("torch."))
    members = (pair for kind in classes for pair in vars(kind).items())
    names = {name for name, member in members if inspect.isfunction(member) and name[0] != "_"}
    names.difference_update(_HARMLESS_METHODS)
    uncalled = set(names)

    def call(name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        uncalled.discard(name)
        return method(*args, **kwargs)

    vars(twin).update({name: functools.partial(call, name, getattr(twin, name)) for name in names})
    yield uncalled
    for name in names:
        del vars(twin)[name]


def _train(twin: Any, has_gradient: Callable[[int], bool]) -> list[torch.Tensor]:
    """Every twin gets the same numbers. Gives the parameters that it began with."""
    generator, parameters = torch.Generator().manual_seed(0), parameters_of(twin)
    draw = lambda like: torch.randn(like.shape, generator=generator, device="cpu").to(like)
    first = [parameter.copy_(draw(parameter) / 16).clone() for parameter in parameters]
    for group in twin.param_groups:
        if group.get("lr") is not None:  # A schedule may have it at zero just now.
            group["lr"] = group["lr"] * 0 + 1 / 16
    for count, scale in enumerate(_SCALES):
        for number, parameter in enumerate(parameters):
            gradient = (draw(parameter) + 1) * scale
            parameter.grad = gradient if parameter.requires_grad and has_gradient(number) else None
        with _aging(twin) if count == len(_SCALES) // 2 else contextlib.nullcontext():
            twin.step()
    return first


@contextlib.contextmanager
def _aging(twin: Any) -> Iterator[None]:
    """Moves on whatever counts the step in this context."""
    places = [vars(twin), *twin.param_groups, *twin.state.values()]
    is_number = lambda x: type(x) in (int, float) or (torch.is_tensor(x) and x.dim() == 0)
    entries = ((p, key, x) for p in places if isinstance(p, dict) for key, x in p.items())
    before = [(place, key, float(value)) for place, key, value in entries if is_number(value)]
    yield
    for place, key, old in before:
        if is_number(place.get(key)) and float(place[key]) == old + 1:
            place[key] += _LATE_STEP - 2 - int(old)


def _shared(twin: Any) -> Any:
    """All that the twin holds, besides the state of each parameter."""
    parameters = set(parameters_of(twin))
    others = {key: value for key, value in twin.state.items() if key not in parameters}
    return _outline([vars(twin), others], frozenset(map(id, [twin, twin.state, *parameters])))


def _outline(value: Any, seen: frozenset[int] = frozenset()) -> Any:
    """Equal for equal contents. It leaves out the objects whose `id` is in `seen`."""
    if id(value) in seen or inspect.isroutine(value) or inspect.isclass(value):
        return None
    if hasattr(value, "tolist"):
        return repr(value.tolist())
    if isinstance(value, int | float | str):
        return repr(value)
    inner = functools.partial(_outline, seen=seen | {id(value)})
    if isinstance(value, Mapping):
        return [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, Collection):
        return list(map(inner, value))
    return inner(vars(value)) if hasattr(value, "__dict__") else None
