"""Captures a model's forward and backward passes as one ATen graph, and names its inputs."""

from __future__ import annotations

import dataclasses
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn
from torch.nn.attention.flex_attention import BlockMask

from .._attention import flex
from .._backend import Backend
from .._compile import Captured
from .._errors import FallbackError, ShiplapError
from .._ir import Location, size_of
from .._lower.boundary import Fallback
from .._torch import core, dynamo


@dataclasses.dataclass
class Trace:
    """`names` and `values` have an entry for each input of Dynamo's graph."""

    joint: fx.GraphModule
    names: list[str]
    values: Sequence[Any]
    state: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]
    parameters: set[str]
    squeezed: list[Any]  # symbolic sizes whose dimensions would go if they were 1


def trace(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
    def step(*args: Any, **kwargs: Any) -> torch.Tensor:
        result = model(*args, **kwargs)
        return _mark(result if isinstance(result, torch.Tensor) else getattr(result, "loss", None))

    tracer = _Tracer()
    args, kwargs = core.map_leaves(_own_copy, (args, kwargs), BlockMask)
    try:
        with dynamo.sizes_of_one_stay_symbolic():
            Captured(tracer, whole=True)(step, *args, **kwargs)
    except _Traced:
        pass
    except dynamo.GRAPH_BREAKS as error:
        reason, file, line = dynamo.describe_break(error)
        raise FallbackError(
            f"an exported step is one graph, but it breaks at {Location('', file, line)} ({reason})"
        ) from error
    if tracer.error:
        raise tracer.error
    if tracer.joint is None:
        raise ValueError(_NO_LOSS)

    parameters = dict(model.named_parameters())
    state: dict[str, Any] = {**parameters, **dict(model.named_buffers())}
    known = {id(tensor): name for name, tensor in state.items()}
    inputs, names = dict[str, torch.Tensor](), list[str]()
    positional = _positional_names(model, len(args))
    for value, source in zip(tracer.values, tracer.sources):
        name = known.get(id(value), "")
        if isinstance(value, torch.Tensor) and not name:
            kind, *path = re.findall(r"\w+", source)[1:]
            if kind == "args":
                path[0] = positional[int(path[0])]
            name = ".".join(path) if kind in ("args", "kwargs") else f"constants.{len(names)}"
            if name in state or name in inputs:
                raise ValueError(f"'{name}' names both an argument and a parameter or a buffer")
            (inputs if kind in ("args", "kwargs") else state)[name] = value
        names.append(name)
    return Trace(
        tracer.joint, names, tracer.values, state, inputs, set(parameters), tracer.squeezed
    )


_NO_LOSS = (
    "shiplap.export needs a model that gives a scalar tensor, or an object with one as its .loss, "
    "and that loss must depend on a trainable parameter"
)


@torch.compiler.allow_in_graph
def _mark(loss: Any) -> Any:
    """Tells the loss from the graph's other outputs."""
    return torch.zeros(0) if loss is None else loss.clone()


def _own_copy(value: Any) -> Any:
    """One tensor given twice, as ids and labels often are, would become one input."""
    if isinstance(value, BlockMask):
        return flex.without_blocks(value)
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value


def _positional_names(model: nn.Module, count: int) -> list[str]:
    names = []
    for name, parameter in inspect.signature(model.forward).parameters.items():
        is_rest = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}.{index}" for index in range(count)] if is_rest else [name]
    return names


class _Traced(Exception):
    """Ends the call in place of the graph."""


class _Tracer(Backend):
    """It keeps its errors, which Dynamo would wrap in its own."""

    def __init__(self) -> None:
        super().__init__(None)
        self.joint: fx.GraphModule | None = None
        self.error: Exception | None = None
        self.values: Sequence[Any] = ()
        self.sources: list[str] = []
        self.squeezed: list[Any] = []

    def run_in_pytorch(self, graph: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
        self.error = refusal(fallback)
        return _stop

    def split(
        self, graph: fx.GraphModule, inputs: Sequence[Any], entry: Any, trace: Callable[[], Any]
    ) -> Callable[..., Any]:
        if self.error:
            return _stop
        self.values, self.sources = inputs, dynamo.sources_of(graph)
        self.squeezed = list(_squeezed_sizes(graph))
        output = graph.graph.output_node()
        losses = [node for node in output.all_input_nodes if node.target is _mark]
        if len(losses) != 1 or dynamo.example_of(losses[0]).dim():
            return _stop
        if any(isinstance(x, torch.Tensor) and core.local_of(x) is not x for x in inputs):
            self.error = ShiplapError("a model with DTensors cannot be exported")
            return _stop
        if len(output.all_input_nodes) > 1:
            message = "the tensors that forward stores in Python objects are not exported"
            warnings.warn(message, stacklevel=1)
        output.args = (tuple(losses),)
        graph.recompile()
        trace()
        return _stop

    def joined(self, joint: fx.GraphModule) -> None:
        copy = fx.Graph()
        output = copy.output(copy.graph_copy(joint.graph, {}))
        output.meta.update(joint.graph.output_node().meta)
        self.joint = fx.GraphModule(joint, copy)


def _squeezed_sizes(graph: fx.GraphModule) -> Iterator[Any]:
    """Tracing takes it that these are not 1, and keeps no note of that."""
    modules = (module for module in graph.modules() if isinstance(module, fx.GraphModule))
    for node in (node for module in modules for node in module.graph.nodes):
        if core.op_name(node.target).removeprefix("aten.") in ("squeeze", "squeeze_"):
            shape = dynamo.example_of(node.all_input_nodes[0]).shape
            dims = [dim for dim in core.leaves((node.args, node.kwargs)) if isinstance(dim, int)]
            yield from map(size_of, [shape[dim] for dim in dims] if dims and shape else shape)


def _stop(*_: Any) -> NoReturn:
    raise _Traced


def refusal(fallback: Fallback) -> FallbackError:
    return FallbackError(f"an exported step cannot fall back to PyTorch for {fallback}")
