"""Captures a loss and its gradients as one ATen graph, for `export` and `TrainingStep`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import fx

from .._ir import ELEMENTS, Location, Value
from .._lower.boundary import Fallback
from .._lower.context import Context
from .._lower.graph import output_nodes
from .._lower.registry import lowers
from .._support.errors import FallbackError, ShiplapError
from .._torch import aot, core, dynamo, traces
from .api import Captured
from .backend import Backend

NO_LOSS = (
    "the loss must be a scalar tensor, or an object with one as its .loss, and must depend on a "
    "trainable parameter"
)

_LIBRARY = torch.library.Library("shiplap_joint", "DEF")
_LIBRARY.define("saved(Tensor(a) kept) -> Tensor(a)")
_SAVED = torch.ops.shiplap_joint.saved.default


@lowers(_SAVED)
def _saved(ctx: Context, kept: Value) -> Value:
    return ctx.builder.op1("lap.saved", [kept], kept.type)


@dataclasses.dataclass(eq=False)
class Joint:
    """It gives the outputs of Dynamo's graph, then the inputs that it writes, then gradients.

    inputs: for each placeholder, the input of Dynamo's graph. A token has None. Without a fixed
        seed, one more placeholder takes the loss's own gradient.
    written, gradients: the position of that output for each such input of Dynamo's graph.
    """

    module: fx.GraphModule
    inputs: list[int | None]
    sources: list[str]  # as `dynamo.sources_of` gives them
    loss: int
    outputs: int  # how many Dynamo's graph has
    written: dict[int, int]
    gradients: dict[int, int]


class Traced(Exception):
    """Ends the call in place of the graph."""


@torch.compiler.allow_in_graph
def _mark(loss: Any) -> Any:
    """Tells the loss from the graph's other outputs."""
    return torch.zeros(0) if loss is None else loss.clone()


class Tracer(Backend):
    """Traces `function`, which gives a loss. In its graph's place it calls what `call` is given.

    subject: what errors call the function.
    seed: the loss's own gradient, if that is fixed.
    advice: what an error adds about code that cannot be part of one graph.
    """

    def __init__(
        self, function: Callable[..., Any], subject: str, seed: float | None, advice: str = ""
    ) -> None:
        super().__init__(None)

        def marked(*args: Any, **kwargs: Any) -> torch.Tensor:
            result = function(*args, **kwargs)
            is_tensor = isinstance(result, torch.Tensor)
            return _mark(result if is_tensor else getattr(result, "loss", None))

        self._function: Any = marked
        self._subject, self._seed, self._advice = subject, seed, advice
        self._captured = Captured(self, whole=True)
        self._run: Any = None
        self._loss, self._sources = 0, list[str]()

    def call(self, run: Callable[[Joint, Sequence[Any]], Any], args: Any, kwargs: Any) -> Any:
        """`run` gets the inputs of Dynamo's graph, and gives its outputs."""
        self._run = run
        try:
            with torch.enable_grad(), dynamo.without_library_notes():
                return self._captured(self._function, *args, **kwargs)
        except dynamo.GRAPH_BREAKS as error:
            reason, file, line = dynamo.describe_break(error)
            raise FallbackError(
                f"{self._subject} is one graph, but it breaks at {Location('', file, line)} "
                f"({reason}){self._advice}"
            ) from error
        finally:
            self._run = None

    def trace(self, args: Any, kwargs: Any) -> tuple[Joint, Sequence[Any]]:
        """The graph and its inputs. Nothing runs."""

        def stop(joint: Joint, values: Sequence[Any]) -> NoReturn:
            raise Traced(joint, values)

        try:
            self.call(stop, args, kwargs)
        except Traced as traced:
            return traced.args  # type: ignore[return-value]
        raise ValueError(NO_LOSS)

    def forget_function(self) -> None:
        """Dynamo keeps a backend as long as the process lives, and so would keep the model."""
        self._function = None

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        outputs = output_nodes(graph)
        losses = [at for at, node in enumerate(outputs) if getattr(node, "target", 0) is _mark]
        loss = dynamo.example_of(outputs[losses[0]]) if losses else None
        if loss is None or loss.dim() or not loss.requires_grad:
            return _raising(ValueError(NO_LOSS))
        if any(isinstance(x, torch.Tensor) and core.local_of(x) is not x for x in inputs):
            return _raising(ShiplapError(f"{self._subject} cannot have DTensors{self._advice}"))
        self._loss, self._sources = losses[0], dynamo.sources_of(graph)
        outputs[self._loss].target = torch.clone
        with graph.graph.inserting_before(graph.graph.output_node()):
            kept = [node if at == self._loss else _apart(node) for at, node in enumerate(outputs)]
        graph.graph.output_node().args = (tuple(kept),)
        graph.recompile()
        return super().__call__(graph, inputs)

    def compile_in_segments(
        self, graph: fx.GraphModule, inputs: Sequence[Any], readers: Sequence[fx.Node]
    ) -> Callable[..., Any]:
        return self.run_in_pytorch(graph, self.data_dependence(readers[0]))

    def run_in_pytorch(self, graph: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
        return _raising(self.refusal(fallback))

    def refusal(self, fallback: Fallback) -> FallbackError:
        message = f"{self._subject} cannot fall back to PyTorch for {fallback}{self._advice}"
        return FallbackError(message)

    def wrap(
        self, graph: fx.GraphModule, inputs: Sequence[Any], halves: aot.Halves, donated: set[str]
    ) -> Callable[..., Any]:
        if halves.backward is None:
            return _raising(ValueError(NO_LOSS))
        if not all(map(aot.is_plain_or_token, halves.forward.graph.find_nodes(op="placeholder"))):
            message = f"{self._subject} cannot write an input that shares its memory with another"
            return _raising(ShiplapError(message + self._advice))
        joint = _stitch(halves.forward, halves.backward, self._sources, self._loss, self._seed)
        return lambda *values: self._run(joint, values)


def _raising(error: Exception) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of its backend in one of its own."""

    def run(*_: Any) -> NoReturn:
        raise error

    return run


def _apart(node: Any) -> Any:
    """What forward stores in a Python object gets memory of its own, and no gradient."""
    if not isinstance(node, fx.Node) or not isinstance(dynamo.example_of(node), torch.Tensor):
        return node
    for method in ("detach", "clone"):
        source, node = node, node.graph.call_method(method, (node,))
        dynamo.set_example(node, getattr(dynamo.example_of(source), method)())
    return node


def _stitch(
    forward: fx.GraphModule,
    backward: fx.GraphModule,
    sources: list[str],
    loss: int,
    seed: float | None,
) -> Joint:
    """The halves, rather than the graph that was cut, say what a checkpoint computes again."""
    graph = fx.Graph()
    results: Any = graph.graph_copy(forward.graph, {})
    placeholders = graph.find_nodes(op="placeholder")
    inputs = list(map(aot.input_of, placeholders))
    described = list(zip(results, aot.output_descriptions(forward)))
    outputs = [node for node, what in described if aot.is_plain_output(what)]
    plain, written, gradients = len(outputs), {}, {}
    for node, what in described:
        if (index := aot.mutated_input(what)) is not None:
            written[index] = len(outputs)
            outputs.append(node)

    def add(node: fx.Node, fake: Any) -> fx.Node:
        node.meta["val"] = fake
        return node

    is_tensor = lambda node: isinstance(node.meta.get("val"), torch.Tensor)
    saved = [node for node, what in described if aot.is_saved(what)]
    # The halves list the tensors in one order, and the sizes too, but not the two kinds.
    queues = {kind: iter([n for n in saved if is_tensor(n) == kind]) for kind in (False, True)}
    given: dict[fx.Node, fx.Node] = {}
    for node in backward.graph.find_nodes(op="placeholder"):
        fake = core.fake_of(node)
        if aot.is_tangent(node) and aot.is_of_plain_output(node) and seed is None:
            with graph.inserting_after(placeholders[-1]):
                given[node] = add(graph.placeholder("seed"), fake)
        elif aot.is_tangent(node) or aot.is_token(node):
            number = seed if aot.is_tangent(node) and aot.is_of_plain_output(node) else 0
            # The rule takes the type from the fake tensor.
            given[node] = add(graph.call_function(torch.ops.aten.full.default, ([], number)), fake)
        else:
            given[node] = source = next(queues[is_tensor(node)])
            if is_tensor(node) and fake.dtype in ELEMENTS and fake.dim():
                given[node] = add(graph.call_function(_SAVED, (source,)), fake)
    results = graph.graph_copy(backward.graph, given)
    for node, what in zip(results, aot.output_descriptions(backward)):
        if node is not None and (index := aot.differentiated_input(what)) is not None:
            gradients[index] = len(outputs)
            outputs.append(node)
    graph.output(tuple(outputs))
    held = (node for half in (forward, backward) for node in half.graph.find_nodes(op="get_attr"))
    module = traces.module_around(
        {str(node.target): core.attribute_of(node) for node in held}, graph
    )
    return Joint(module, inputs, sources, loss, plain, written, gradients)
