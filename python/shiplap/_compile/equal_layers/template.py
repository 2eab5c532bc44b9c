"""One layer's trace, and the ops that stand for its copies while the whole graph is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, fx

from ..._lower.boundary import Layout
from ..._lower.decompositions import decompositions
from ..._torch import aot, core, dynamo, traces
from .stamping import BACKWARD, CALLS, FORWARD, Call, Trace, UnusedOutput

Result = TypeVar("Result")


class _Traced(Exception):
    """Ends a template's trace as soon as it has a graph."""


def _modes() -> Any:
    casts = ((torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda"))
    return torch.is_grad_enabled(), [is_on and dtype for is_on, dtype in casts]


def _describe(inputs: Sequence[Any]) -> list[Any]:
    one = lambda x: (Layout.of(x), x.requires_grad) if torch.is_tensor(x) else core.expression_of(x)
    return list(map(one, inputs))


class Template:
    def __init__(self, module: fx.GraphModule, path: str, autocasts: Sequence[Any]) -> None:
        """`autocasts` has the arguments of those that the graph has entered around the layer."""
        self.module, self._path, self._autocasts = module, path, autocasts
        self.trace: Trace | None = None
        self._conditions: Any = None

    def caller(self, path: str) -> Callable[..., Any]:
        """Where the trace does not hold, it runs the layer's own nodes."""

        def layer(*inputs: Any) -> Any:
            if self.trace is None or (_modes(), _describe(inputs)) != self._conditions:
                return self._run_as(path, inputs)
            CALLS.append(Call(self.trace, self._path, path))
            return _Layer.apply(len(CALLS) - 1, *inputs)

        return layer

    def _run_as(self, path: str, inputs: Sequence[Any]) -> Any:
        rename = lambda module: module.replace(self._path, path, 1)
        return aot.run_renamed(self.module, inputs, rename)

    def prepare(self) -> None:
        symbols = traces.Symbols()
        examples = map(dynamo.example_of, self.module.graph.find_nodes(op="placeholder"))
        inputs = [symbols.twin(x) if torch.is_tensor(x) else x for x in examples]

        def keep(graph: fx.GraphModule, *_: Any, **__: Any) -> NoReturn:
            self.trace = Trace.of(graph, outputs)
            raise _Traced

        outputs = list(map(dynamo.example_of, self.module.graph.output_node().all_input_nodes))
        # An error that is the user's comes again when the layer's own nodes are traced.
        with contextlib.suppress(_Traced, RuntimeError), contextlib.ExitStack() as stack:
            for arguments in self._autocasts:
                stack.enter_context(torch.autocast(*arguments))
            self._conditions = _modes(), _describe(inputs)
            options: Any = {"partition": keep, "rewrite_inference": keep, "dense_outputs": True}
            aot.split(self.module, inputs, decompositions(), **options)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: int, *inputs: Any) -> tuple[Tensor, ...]:
        tensors = [x for x in inputs if torch.is_tensor(x)]
        outputs = FORWARD(tensors, [x for x in inputs if not torch.is_tensor(x)], call)
        ctx.call, tangents = call, CALLS[call].trace.tangents
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(y for at, y in enumerate(outputs) if at not in tangents))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        trace, tangents = CALLS[ctx.call].trace, []
        for position, node in trace.tangents.items():
            tangent, wanted = given[position], core.fake_of(node)
            if tangent is None:
                CALLS[ctx.call].has_unused_output = True
                tangent = torch.zeros(wanted.shape, dtype=wanted.dtype, device=wanted.device)
            if Layout.of(tangent) != Layout.of(wanted):
                tangent = tangent.new_empty_strided(tangent.shape, wanted.stride()).copy_(tangent)
            tangents.append(tangent)
        gradients = dict(zip(trace.gradients, BACKWARD(tangents, ctx.call)))
        return None, *map(gradients.get, range(len(trace.inputs)))


def trace_with(templates: Sequence[Template], trace: Callable[[], Result]) -> Result:
    """`trace` must apply `stamp` to the ATen graph, before anything else."""
    try:
        for template in templates:
            template.prepare()
        with contextlib.suppress(UnusedOutput):
            return trace()
    finally:
        CALLS.clear()
        for template in templates:
            template.trace = None
    return trace()
