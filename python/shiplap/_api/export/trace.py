"""Traces a model for any sizes, and names the inputs of its graph."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.nn.attention.flex_attention import BlockMask

from ..._compile.attention import flex
from ..._compile.joint import Joint, Tracer, with_loss
from ..._ir import size_of
from ..._support.errors import ShiplapError
from ..._torch import autograd, core, dynamo
from .state import PythonState


@dataclasses.dataclass
class Trace:
    """`names` and `values` have an entry for each input of Dynamo's graph."""

    joint: Joint
    tracer: ExportTracer
    names: list[str]
    values: Sequence[Any]
    state: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]
    parameters: set[str]

    def reserve(self, *names: str) -> None:
        """Inputs and outputs are matched by name, so one name must never mean two tensors."""
        for name in names:
            if name in self.state or name in self.inputs:
                raise ValueError(
                    f"an exported step uses the name '{name}' itself, so rename the argument, "
                    "parameter or buffer that has it"
                )


class ExportTracer(Tracer):
    squeezed: list[Any]  # symbolic sizes whose dimensions would go if they were 1
    python_state: PythonState

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self.squeezed = list(_squeezed_sizes(graph))
        self.python_state = PythonState(graph)
        return super().__call__(graph, inputs)


def trace(
    model: nn.Module,
    loss: Callable[..., Any] | None,
    parameters: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Trace:
    """`loss` takes the model and the arguments."""
    whole = (lambda *args, **kwargs: loss(model, *args, **kwargs)) if loss else model

    def function(*args: Any, **kwargs: Any) -> Any:
        """It leaves the metrics out."""
        result = with_loss(whole(*args, **kwargs), lambda loss: loss)
        return (
            result["loss"]
            if type(result) is dict
            else result[0]
            if type(result) is tuple
            else result
        )

    once = lambda: _trace(function, model, args, kwargs)
    tracer, joint, values = once()
    tracer.python_state.refuse_if_frozen(lambda: once()[0].python_state)
    if hooked := autograd.with_hooks_or_history(parameters.values()):
        name = next(name for name, parameter in parameters.items() if parameter is hooked[0])
        raise ShiplapError(f"an exported step cannot run the hook on the gradient of '{name}'")
    if joint.outputs > 1:
        message = "the tensors that forward stores in Python objects are not exported"
        warnings.warn(message, stacklevel=1)

    state: dict[str, Any] = {**parameters, **dict(model.named_buffers())}
    known = {id(tensor): name for name, tensor in state.items()}
    inputs, names = dict[str, torch.Tensor](), list[str]()
    positional = _positional_names(loss or model.forward, len(args))[bool(loss) :]
    for value, source in zip(values, joint.sources):
        name = known.get(id(value), "")
        if isinstance(value, torch.Tensor) and not name:
            kind, *path = re.findall(r"\w+", source)[1:]
            if kind == "args":
                path[0] = positional[int(path[0])]
            name = (
                ".".join(path) if kind in ("args", "kwargs") else constant_name(state, len(names))
            )
            if name in state or name in inputs:
                raise ValueError(f"'{name}' names both an argument and a parameter or a buffer")
            (inputs if kind in ("args", "kwargs") else state)[name] = value
        names.append(name)
    # An argument that forward writes is no state: each step gets its own.
    joint.written = {i: at for i, at in joint.written.items() if names[i] not in inputs}
    return Trace(joint, tracer, names, values, state, inputs, set(parameters))


def _trace(
    function: Callable[..., Any], model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[ExportTracer, Joint, Sequence[Any]]:
    tracer = ExportTracer(function, "an exported step", model)
    args, kwargs = core.map_leaves(_own_copy, (args, kwargs), BlockMask)
    try:
        with dynamo.sizes_of_one_stay_symbolic():
            return tracer, *tracer.trace(args, kwargs)
    finally:
        tracer.forget_function()


def constant_name(state: Mapping[str, Any], number: int) -> str:
    """The model may have a list of parameters called `constants` too."""
    return next(n for i in itertools.count(number) if (n := f"constants.{i}") not in state)


def _own_copy(value: Any) -> Any:
    """One tensor given twice, as ids and labels often are, would become one input."""
    if isinstance(value, BlockMask):
        return flex.without_blocks(value)
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        is_rest = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}.{index}" for index in range(count + 1)] if is_rest else [name]
    return names


def _squeezed_sizes(graph: fx.GraphModule) -> Iterator[Any]:
    """Tracing takes it that these are not 1, and keeps no note of that."""
    modules = (module for module in graph.modules() if isinstance(module, fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if core.op_name(node.target).removeprefix("aten.") in ("squeeze", "squeeze_"):
            shape = dynamo.example_of(node.all_input_nodes[0]).shape
            dims = [dim for dim in core.leaves((node.args, node.kwargs)) if isinstance(dim, int)]
            yield from map(size_of, [shape[dim] for dim in dims] if dims and shape else shape)
