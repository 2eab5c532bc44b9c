"""Puts a copy of a layer's trace in the place of each op that stands for one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._lower.boundary import Layout
from ..._lower.graph import output_nodes
from ..._torch import aot, core, traces


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in core.leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _starts_dense(fake: Tensor) -> bool:
    return (layout := Layout.of(fake)).offset == 0 and layout.dense_order() is not None


@dataclasses.dataclass
class Trace:
    """A layer's forward and backward passes, as one ATen graph."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    tangents: dict[int, fx.Node]  # by the position of their outputs
    gradients: dict[int, fx.Node]  # by the position of their inputs
    forward: list[fx.Node]
    backward: list[fx.Node]

    @classmethod
    def of(cls, module: fx.GraphModule, examples: Sequence[Tensor]) -> Trace | None:
        """None unless an op could do the same: it writes no input, and its outputs are its own."""
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = [node for node in placeholders if not aot.is_tangent(node)]
        results = list(zip(aot.output_descriptions(module), output_nodes(module)))
        outputs = [node for kind, node in results if aot.is_plain_output(kind)]
        pairs = ((aot.differentiated_input(kind), node) for kind, node in results if node)
        gradients = {position: node for position, node in pairs if position is not None}
        tangents = [node for node in placeholders if aot.is_tangent(node)]
        learning = [at for at, example in enumerate(examples) if example.requires_grad]
        own = [core.storage_of(x) for node in (*inputs, *outputs) for x in _tensors(node)]
        fakes = [x for node in module.graph.nodes for x in _tensors(node)]
        if (
            len(outputs) + len(gradients) != sum(node is not None for _, node in results)
            or (len(outputs), len(tangents)) != (len(examples), len(learning))
            or len(set(own)) != len(own)
            or not all(_starts_dense(core.fake_of(node)) for node in outputs)
            or not traces.can_rebuild(fakes)
        ):
            return None
        body = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
        backward = aot.backward_nodes(module)
        middle = next((at for at, node in enumerate(body) if node in backward), len(body))
        halves = body[:middle], body[middle:]
        return cls(module, inputs, outputs, dict(zip(learning, tangents)), gradients, *halves)


@dataclasses.dataclass
class Call:
    trace: Trace
    traced_path: str
    path: str
    has_unused_output: bool = False


class UnusedOutput(Exception):
    """An output of a layer got no gradient, so the trace's backward pass is the wrong one."""


# Those of the graph that is being traced. Dynamo compiles on one thread at a time.
CALLS: list[Call] = []

_LIBRARY = torch.library.Library("shiplap_layer", "DEF")
_LIBRARY.define("forward(Tensor[] tensors, SymInt[] numbers, int call) -> Tensor[]")
_LIBRARY.define("backward(Tensor[] tangents, int call) -> Tensor[]")
FORWARD = torch.ops.shiplap_layer.forward.default
BACKWARD = torch.ops.shiplap_layer.backward.default


def _blanks(nodes: Any) -> list[Tensor]:
    fakes = map(core.fake_of, nodes)
    return [x.new_empty_strided(x.shape, x.stride()) for x in fakes]


torch.library.register_fake(FORWARD, lambda *x: _blanks(CALLS[x[-1]].trace.outputs), lib=_LIBRARY)
torch.library.register_fake(
    BACKWARD, lambda _, call: _blanks(CALLS[call].trace.gradients.values()), lib=_LIBRARY
)


class _Copy:
    """Lowering tells a view by its fake tensor's memory, so each copy has fakes of its own."""

    def __init__(self, whole: fx.GraphModule, number: int, sizes: dict[Any, fx.Node]) -> None:
        self._whole, self._number, self._call, self._sizes = whole, number, CALLS[number], sizes
        self._symbols = traces.Symbols()
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._memories: dict[Any, Tensor] = {}

    def replace(self, op: Any) -> None:
        trace = self._call.trace
        if op.target is FORWARD:
            tensors, numbers = map(iter, op.args[:2])
            given = {node: next(tensors if _tensors(node) else numbers) for node in trace.inputs}
            body, results = trace.forward, trace.outputs
        else:
            given = dict(zip(trace.tangents.values(), op.args[0]))
            body, results = trace.backward, list(trace.gradients.values())
        self._nodes.update(given)
        for node in filter(_tensors, given):
            self._share(core.fake_of(node), core.fake_of(given[node]))
        for node, fake in zip(results, core.fake_of(op)):
            if _starts_dense(core.fake_of(node)):
                self._share(core.fake_of(node), fake)
        with op.graph.inserting_before(op):
            for node in body:
                self._nodes[node] = self._copy(node)
        for reader in list(op.users):
            reader.replace_all_uses_with(self._nodes[results[reader.args[1]]])
            op.graph.erase_node(reader)
        op.graph.erase_node(op)

    def _share(self, traced: Tensor, actual: Tensor) -> None:
        self._memories.setdefault(core.storage_of(traced), self._symbols.memory_of(actual))

    def _fake(self, x: Tensor) -> Tensor:
        if (storage := core.storage_of(x)) not in self._memories:
            self._memories[storage] = torch.empty(0, dtype=x.dtype, device="meta")
        layout = x.shape, x.stride(), x.storage_offset()
        return self._symbols.tensor(self._memories[storage], x.device, *layout)

    def _copy(self, node: fx.Node) -> fx.Node:
        fake = node.meta.get("val")
        if isinstance(fake, torch.SymInt) and core.expression_of(fake) in self._sizes:
            return self._sizes[core.expression_of(fake)]
        if node.op == "get_attr":
            name = f"{node.target}_of_layer_{self._number}"
            setattr(self._whole, name, core.attribute_of(node))
            copy = self._whole.graph.create_node("get_attr", name)
            copy.meta.update(node.meta)
        else:
            copy = self._whole.graph.node_copy(node, self._nodes.__getitem__)
        if "val" in node.meta:
            copy.meta["val"] = core.map_tensors(self._fake, fake)
        module = core.module_of(node).replace(self._call.traced_path, self._call.path, 1)
        core.set_origin(copy, core.source_line(node), module)
        aot.tell_checkpoints_apart(copy, self._number)
        return copy


def stamp(whole: fx.GraphModule) -> fx.GraphModule:
    """A pass over an ATen graph, with or without its backward pass."""
    if any(call.has_unused_output for call in CALLS):
        raise UnusedOutput
    copies: dict[int, _Copy] = {}
    sizes: dict[Any, fx.Node] = {}
    with core.real_tensors():
        for node in list(whole.graph.nodes):
            if isinstance(fake := node.meta.get("val"), torch.SymInt):
                sizes.setdefault(core.expression_of(fake), node)
            elif node.target in (FORWARD, BACKWARD):
                call: Any = node.args[-1]
                copies.setdefault(call, _Copy(whole, call, sizes)).replace(node)
    if copies:
        aot.number_checkpoints(whole)
    return whole
