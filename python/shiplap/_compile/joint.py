"""Captures a loss and its gradients as one ATen graph, for `export` and `TrainingStep`."""

from __future__ import annotations

import dataclasses
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import fx, nn

from .._ir import ELEMENTS, Location, Value
from .._lower.boundary import Fallback
from .._lower.context import Context
from .._lower.graph import output_nodes
from .._lower.registry import lowers
from .._support.errors import FallbackError, ShiplapError
from .._torch import aot, core, dynamo, traces
from .api import Captured
from .backend import Backend, overlap_in
from .breaks import plainly
from .lazy_hooks import install_lazy_hooks

NO_LOSS = (
    "the loss must be a scalar tensor, which may be the .loss of an object, the start of a tuple "
    "or the 'loss' of a mapping, and must depend on a trainable parameter"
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

    inputs: for each placeholder, the input of Dynamo's graph. A token has None.
    written, gradients: the position of that output for each such input of Dynamo's graph.
    """

    module: fx.GraphModule
    inputs: list[int | None]
    sources: list[str]  # as `dynamo.sources_of` gives them
    loss: int
    outputs: int  # how many Dynamo's graph has
    written: dict[int, int]
    gradients: dict[int, int]


def joint_of_gradients(parameters: Sequence[torch.Tensor], count: int) -> Joint:
    """It takes the parameters and the gradients of the first `count`, and gives those back."""
    graph = fx.Graph()
    fakes = core.fakes_like([*parameters, *(torch.empty_like(p) for p in parameters[:count])])
    nodes = [graph.placeholder(f"given_{index}") for index in range(len(fakes))]
    for node, fake in zip(nodes, fakes):
        node.meta["val"] = fake
    graph.output(tuple(nodes[len(parameters) :]))
    module, gradients = traces.module_around({}, graph), {at: at for at in range(count)}
    return Joint(module, list(range(len(nodes))), [""] * len(nodes), 0, 0, {}, gradients)


def with_loss(result: Any, change: Callable[[Any], torch.Tensor]) -> Any:
    """What a step returns for this result, with its loss changed. That is None if it has none."""
    if isinstance(result, torch.Tensor):
        return change(result)
    if hasattr(result, "loss"):
        return change(result.loss)
    if isinstance(result, Mapping):
        return {**result, "loss": change(result.get("loss"))}
    if isinstance(result, tuple | list) and result:
        return change(result[0]), *result[1:]
    return change(None)


def spell(source: str) -> str:
    """One of a joint's sources as the user would write it, more or less."""
    source = re.sub(r"\._(?:modules|buffers|parameters)\['([^']*)'\]", r".\1", source)
    source = re.sub(r"^L\['(args|kwargs)'\]", r"\1", source)
    source = re.sub(r"^L\['\w+'\](\.__closure__\[\d+\]\.cell_contents)*\.?", "", source)
    return re.sub(r"^G\['(\w+)'\]", r"\1", source)


class NotOneGraph(FallbackError):
    """Nothing has run. `is_break` says that finding this out again would take another trace."""

    def __init__(self, message: str, fallback: Fallback, is_break: bool = False) -> None:
        super().__init__(message)
        self.fallback, self.is_break = fallback, is_break


class NotCompiled(ShiplapError):
    """Dynamo has passed the function by, as the user has asked it to. Nothing has run."""


class Traced(Exception):
    """Ends the call in place of the graph."""


@torch.compiler.allow_in_graph
def _mark(loss: Any) -> Any:
    """Tells the loss from the graph's other outputs."""
    return torch.zeros(0) if not isinstance(loss, torch.Tensor) else loss.clone()


class Tracer(Backend):
    """Traces `function`, which gives a loss. In its graph's place it calls what `call` is given.

    subject: what errors call the function.
    model: what the function calls.
    advice: what an error adds about code that cannot be part of one graph.
    """

    def __init__(
        self, function: Callable[..., Any], subject: str, model: nn.Module, advice: str = ""
    ) -> None:
        super().__init__(None)

        def marked(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                raise NotCompiled(f"{subject} cannot be traced while compiling is turned off")
            return with_loss(function(*args, **kwargs), _mark)

        self._function: Any = marked
        self._subject, self._model, self._advice = subject, weakref.ref(model), advice
        self._captured = Captured(self, whole=True)
        self._run: Any = None
        self._loss, self._sources = 0, list[str]()

    def call(self, run: Callable[[Joint, Sequence[Any]], Any], args: Any, kwargs: Any) -> Any:
        """`run` gets the inputs of Dynamo's graph, and gives its outputs."""
        self._run = run
        try:
            with torch.enable_grad(), dynamo.without_library_notes():
                result = self._captured.call(self._function, args, kwargs)
            return result if torch.is_tensor(result) else core.map_tensors(torch.detach, result)
        except dynamo.GRAPH_BREAKS as error:
            reason, file, line = dynamo.describe_break(error)
            if install_lazy_hooks(self._model(), file):
                return self.call(run, args, kwargs)
            place, reason = Location("", file, line), plainly(reason)
            if (own := Location("", *dynamo.describe_break(error, True)[1:])).file not in (
                "",
                file,
            ):
                place, reason = own, f"in {str(place).rpartition('-packages/')[2]}, {reason}"
            message = f"{self._subject} is one graph, but it breaks at {place} ({reason})"
            fallback = Fallback("a graph break", reason, place)
            raise NotOneGraph(message + self._advice, fallback, is_break=True) from error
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
        if (
            loss is None
            or not all(isinstance(n, int) and n == 1 for n in loss.shape)
            or not loss.requires_grad
        ):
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

    def refusal(self, fallback: Fallback) -> NotOneGraph:
        message = f"{self._subject} cannot fall back to PyTorch for {fallback}{self._advice}"
        return NotOneGraph(message, fallback)

    def wrap(
        self, graph: fx.GraphModule, inputs: Sequence[Any], halves: aot.Halves, donated: set[str]
    ) -> Callable[..., Any]:
        if halves.backward is None:
            return _raising(ValueError(NO_LOSS))
        if not all(map(aot.is_plain_or_token, halves.forward.graph.find_nodes(op="placeholder"))):
            return _raising(self.refusal(overlap_in(graph)))
        joint = _stitch(halves.forward, halves.backward, self._sources, self._loss)
        return lambda *values: self._run(joint, values)


def _raising(error: Exception) -> Callable[..., NoReturn]:
    """Dynamo would wrap an error of its backend in one of its own."""

    def run(*_: Any) -> NoReturn:
        raise error.with_traceback(None)  # Or it would keep the tensors of every call.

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
        if aot.is_tangent(node) or aot.is_token(node):
            number = int(aot.is_tangent(node) and aot.is_of_plain_output(node))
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
