"""Lowers one ATen graph to a function."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from .._ir import ELEMENTS, Function, Location, Symbols, TensorType, Value, product
from .._support.errors import ShiplapError, Unsupported, raise_as_internal
from .._torch import core
from . import (
    collectives,
    complex_numbers,
    convolutions,
    creation,
    grouped,
    indexing,
    matmul,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    resizing,
    sorting,
    views,
)
from .boundary import Fallback, Layout, Lowered, Output, Seeds, Slot, SymbolValues, carried_type
from .context import Context
from .fallback import lower_call, rows_of
from .host import host_nodes, is_on_cpu
from .registry import LOWERINGS

__all__ = ["lower_graph", "output_nodes"]

# Importing these fills `LOWERINGS`.
_RULE_MODULES = (
    collectives,
    convolutions,
    creation,
    grouped,
    indexing,
    matmul,
    normalization,
    pointwise,
    pooling,
    random,
    reductions,
    resizing,
    sorting,
    views,
)

aten = torch.ops.aten

# What these state, Dynamo's guards or the fake tensors have already made sure of.
_PROVEN = {
    aten._assert_tensor_metadata.default,
    aten.sym_constrain_range.default,
    aten.sym_constrain_range_for_size.default,
}


def output_nodes(graph: fx.GraphModule) -> list[Any]:
    return list(graph.graph.output_node().args[0])  # type: ignore[arg-type]


def lower_graph(
    graph: fx.GraphModule,
    name: str,
    *,
    separate: Collection[int] = (),
    donated: Collection[int] = (),
    keeps_unread: bool = False,
) -> Lowered:
    """Each output in `separate` becomes a row-major result of its own, even if it is a view.

    The arguments in `donated` may be overwritten. Those that nothing reads are left out, unless
    `keeps_unread`.
    """
    device, nodes = _device_of(graph), list(graph.graph.nodes)
    on_host = host_nodes(graph.graph) if device.type != "cpu" else set()
    handed_on = [node for node in nodes if node in on_host and node.users.keys() - on_host]
    lowering = _GraphLowering(graph, name, device, handed_on)
    lowered = lowering.run([n for n in nodes if n not in on_host], output_nodes(graph), separate)
    lowering.settle_arguments(keeps_unread)
    kept = {output.slot for output in lowered.outputs}
    for argument, slot in zip(lowered.function.arguments, lowered.inputs):
        if slot.kind == "argument" and slot.index in donated and slot not in kept:
            argument.attributes["lap.donated"] = True
    if on_host:
        is_number = lambda node: isinstance(core.fake_of(node), (*core.SYMBOLIC, int, float))
        is_given = lambda node: node.op != "call_function" and is_on_cpu(node)
        nodes = [node for node in nodes if node in on_host or is_given(node) or is_number(node)]
        host = _GraphLowering(graph, "host", torch.device("cpu"))
        lowered.host = host.run(nodes, handed_on)
        host.settle_arguments(keeps_unread=False)
        lowered.fallbacks += lowered.host.fallbacks
    return lowered


class _GraphLowering:
    def __init__(
        self,
        graph: fx.GraphModule,
        name: str,
        device: torch.device,
        from_host: Sequence[fx.Node] = (),
    ) -> None:
        """`from_host` are the outputs of the function that runs before this one, on the CPU."""
        placeholders = graph.graph.find_nodes(op="placeholder")
        symbols = SymbolValues([core.fake_of(node) for node in placeholders])
        self.function = Function(name, Symbols(symbols.signed.__contains__))
        self.lowered = Lowered(self.function, device, symbols)
        self.ctx = Context(self.lowered, self._value)
        self.slots = {node: Slot("argument", i) for i, node in enumerate(placeholders)}
        self.slots.update({node: Slot("host", i) for i, node in enumerate(from_host)})
        self.values: dict[fx.Node, Any] = {}
        self._from_host = from_host

    def run(
        self, nodes: list[fx.Node], outputs: list[Any], separate: Collection[int] = ()
    ) -> Lowered:
        for node in (*filter(self._is_given, nodes), *self._from_host):
            self._declare(node)
        for node in nodes:
            if node.op == "call_function" and node not in self.values:
                self.values[node] = self._lower(node)
                if isinstance(self.values[node], Slot):  # The rule keeps it out of the module.
                    self.slots[node] = self.values[node]
        self._lower_outputs(outputs, separate)
        self.lowered.layouts = [
            Layout.of(core.fake_of(node)) if _is_tensor(node) else None for node in outputs
        ]
        return self.lowered

    def _value(self, node: fx.Node) -> Any:
        return self.values[node]

    def _value_for_call(self, node: fx.Node) -> Any:
        """A tensor that is at hand on the CPU does not go by way of the GPU."""
        stays = self.lowered.device.type != "cpu" and node in self.slots and is_on_cpu(node)
        return (
            self.slots[node] if stays and not _is_token(core.fake_of(node)) else self.values[node]
        )

    @staticmethod
    def _is_given(node: fx.Node) -> bool:
        return node.op in ("placeholder", "get_attr") or node.target is random.SEEDS

    def _declare(self, node: fx.Node) -> None:
        fake = core.fake_of(node)
        if node not in self.slots:
            held = Seeds(*node.args) if node.op == "call_function" else core.attribute_of(node)  # type: ignore[arg-type]
            self.slots[node] = Slot("held", len(self.lowered.held))
            self.lowered.held.append(held)
            fake = fake if isinstance(held, Seeds) else held
        if not isinstance(fake, torch.Tensor):
            self.values[node] = core.expression_of(fake)
            return
        if _is_token(fake):
            self.values[node] = self.ctx.full([0], 0, fake.dtype)
            return
        strides = Layout.of(fake).strides if self._is_native(fake) else None
        argument = self.function.add_argument(carried_type(fake), node.name, strides)
        self.lowered.inputs.append(self.slots[node])
        self.values[node] = argument.value

    def _is_native(self, fake: torch.Tensor) -> bool:
        return fake.dtype in ELEMENTS and fake.device == self.lowered.device

    def settle_arguments(self, keeps_unread: bool) -> None:
        read = self.function.read_values()
        fakes = {slot: core.fake_of(node) for node, slot in self.slots.items()}
        pairs = zip(self.function.arguments, self.lowered.inputs)
        kept = [
            (argument, slot)
            for argument, slot in pairs
            if keeps_unread or argument.value.name in read
        ]
        self.function.arguments = [argument for argument, _ in kept]
        self.lowered.inputs = [slot for _, slot in kept]
        self.lowered.converted = [
            i for i, slot in enumerate(self.lowered.inputs) if not self._is_native(fakes[slot])
        ]

    def _lower(self, node: fx.Node) -> Any:
        fake = node.meta.get("val")
        if isinstance(fake, (*core.SYMBOLIC, bool, int, float)):
            return core.expression_of(fake)
        if node.target in _PROVEN:
            return None
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value)
        if node.target is operator.getitem:
            return args[0][args[1]]
        if node.target is aten._assert_scalar.default:
            self.lowered.checks.append((args[0], args[1]))
            return None
        builder, name = self.function.builder, core.op_name(node.target)
        builder.location = Location(name, *core.source_line(node), core.module_of(node))
        self.ctx.node = node
        emitted = len(builder.lines)
        try:
            foreign = _foreign_dtypes(node)
            if foreign == {torch.complex64} and node.target in complex_numbers.RULES:
                value = complex_numbers.RULES[node.target](self.ctx, *args, **kwargs)
                return self.ctx.conform(value, carried_type(core.fake_of(node)).shape)
            if foreign:
                raise Unsupported(f"unsupported dtype {min(foreign, key=str)}")
            if node.target not in LOWERINGS:
                raise Unsupported("Shiplap has no kernel for it")
            return self._conform(LOWERINGS[node.target](self.ctx, *args, **kwargs), fake)
        except Unsupported as reason:
            del builder.lines[emitted:]
            name = core.op_name(core.wrapped_op(node))
            self.lowered.fallbacks.append(
                Fallback(name, str(reason), builder.location, rows_of(node) is not None)
            )
            return lower_call(self.lowered, node, self._value_for_call)
        except Exception as error:
            raise_as_internal(error, f"compiling {name}", builder.location)

    def _conform(self, value: Any, fake: Any) -> Any:
        """Gives a rule's results exactly the types that PyTorch gives them."""
        if isinstance(value, list | tuple):
            return [self._conform(*pair) for pair in zip(value, fake)]
        if not (isinstance(value, Value) and isinstance(value.type, TensorType)):
            return value
        if not isinstance(fake, torch.Tensor) or value.type == (wanted := TensorType.of(fake)):
            return value
        static = lambda *sizes: all(isinstance(size, int) for size in sizes)
        if value.rank != len(wanted.shape) or any(
            static(a, b) and a != b for a, b in zip(value.shape, wanted.shape)
        ):
            raise AssertionError(f"its rule gave {value.type} for {wanted}")
        return self.ctx.cast(self.ctx.conform(value, wanted.shape), wanted.dtype)

    def _lower_outputs(self, outputs: list[Any], separate: Collection[int]) -> None:
        self.function.builder.location = Location()
        views_of: dict[fx.Node, set[fx.Node]] = defaultdict(set)
        for position, node in enumerate(outputs):
            if _is_tensor(node) and position not in separate:
                views_of[core.base_of(node)].add(node)
        made: dict[fx.Node, Output] = {}

        def whole(node: fx.Node) -> Output:
            if node not in made:
                made[node] = Output(self.slots[node]) if node in self.slots else self._result(node)
            return made[node]

        def output(position: int, node: Any) -> Output:
            if position in separate:
                return self._result(node, row_major=True)
            if not isinstance(node, fx.Node):
                return Output(number=node)
            if not _is_tensor(node):
                return whole(node) if node in self.slots else Output(number=self.values[node])
            base = core.base_of(node)
            layout, memory = Layout.of(core.fake_of(node)), Layout.of(core.fake_of(base))
            if node is base or not self._is_native(core.fake_of(base)) or _is_negated(node, base):
                return whole(node)
            # A result has no gaps, so a view of one that should have them would be misplaced.
            is_alone = len(views_of[base]) == 1 and _fills(layout, memory)
            if base not in self.slots and (is_alone or memory.dense_order() is None):
                return whole(node)
            view = dataclasses.replace(layout, offset=layout.offset - memory.offset)
            return Output(whole(base).slot, view=view)

        self.lowered.outputs = [output(*pair) for pair in enumerate(outputs)]

    def _result(self, node: fx.Node, row_major: bool = False) -> Output:
        fake = core.fake_of(node)
        layout, native = Layout.of(fake), self._is_native(fake)
        strides = layout.dense_strides() if native and not row_major else None
        self.function.add_result(self.values[node], node.name, strides)
        slot = Slot("result", len(self.function.results) - 1)
        return Output(slot, promised=None if native else layout)


def _is_tensor(node: Any) -> bool:
    return isinstance(node, fx.Node) and isinstance(core.fake_of(node), torch.Tensor)


def _is_token(fake: torch.Tensor) -> bool:
    """Those that order side effects look like this, on the CPU, but are None when a graph runs."""
    return Layout.of(fake).shape == (0,) and fake.dtype in ELEMENTS


def _is_negated(view: fx.Node, base: fx.Node) -> bool:
    """Whether the view reads the same memory with other signs."""
    own, theirs = core.fake_of(view), core.fake_of(base)
    return (own.is_neg(), own.is_conj()) != (theirs.is_neg(), theirs.is_conj())


def _fills(view: Layout, base: Layout) -> bool:
    same_count = sympy.expand(product(view.shape) - product(base.shape)) == 0
    return same_count and view.dtype == base.dtype and view.dense_order() is not None


def _foreign_dtypes(node: fx.Node) -> set[torch.dtype]:
    """Those of its tensors that the IR lacks."""
    fakes = core.leaves([core.fake_of(other) for other in (*node.all_input_nodes, node)])
    return {fake.dtype for fake in fakes if isinstance(fake, torch.Tensor)} - set(ELEMENTS)


def _device_of(graph: fx.GraphModule) -> torch.device:
    """The accelerator if there is one; tensors on the CPU are then moved to it and back."""
    fakes = [core.fake_of(node) for node in graph.graph.nodes]
    devices = {fake.device for fake in fakes if isinstance(fake, torch.Tensor)}
    others = sorted(devices - {torch.device("cpu")}, key=str)
    if len(others) > 1:
        raise ShiplapError(f"a graph must use one device, not {' and '.join(map(str, others))}")
    return others[0] if others else torch.device("cpu")
