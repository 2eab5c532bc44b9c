"""ATen graphs as bytes, with all that lowering reads of their nodes."""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._torch import core, traces
from ..attention import op as attention
from .key import Line


class _Ref:
    """An earlier node of the same graph."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Node(NamedTuple):
    name: str
    op: str
    target: Any
    arguments: Any
    meta: dict[str, Any]
    line: int | Line  # a number among the lines of Dynamo's graph, if it is one of those
    module: str


def dumps(value: Any, lines: Sequence[Line]) -> bytes:
    """It raises one of `traces.UNPICKLABLE` for what cannot be stored."""
    file = io.BytesIO()
    with core.real_tensors():
        (writer := _Writer(file, lines)).dump(value)
    if not traces.can_rebuild(writer.fakes):
        raise pickle.PicklingError("a tensor is more than its memory and its strides")
    return file.getvalue()


def loads(data: bytes, lines: Sequence[Line], symbols: traces.Symbols) -> Any:
    """The nodes get these lines in place of those that they were stored with."""
    with core.real_tensors():
        return _Reader(io.BytesIO(data), lines, symbols).load()


def _call(reader: _Reader, method: str, *args: Any) -> Any:
    return getattr(reader, method)(*args)


class _Writer(traces.Pickler):
    """Each kind of object that pickle lacks becomes a call of one of `_Reader`'s methods."""

    def __init__(self, file: io.BytesIO, lines: Sequence[Line]) -> None:
        super().__init__(file)
        self._places = {line: number for number, line in enumerate(lines)}
        self._storages: dict[Any, int] = {}
        self.fakes: list[torch.Tensor] = []

    def persistent_id(self, value: Any) -> str | None:
        return "reader" if value is self else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, core.SYMBOLIC):
            return _call, (self, "number", *traces.number_parts(value))
        if isinstance(value, torch.Tensor) and core.is_fake(value):
            return _call, (self, "tensor", *self._tensor(value))
        if isinstance(value, fx.GraphModule):
            return _call, (self, "module", *self._graph(value.graph))
        if isinstance(value, fx.Graph):
            return _call, (self, "graph", *self._graph(value))
        if traces.is_op(value):
            return traces.op_named, (str(value),)
        if core.is_higher_order(value):
            raise pickle.PicklingError(f"{value} may hold any code")
        return super().reducer_override(value)

    def _tensor(self, x: torch.Tensor) -> tuple[Any, ...]:
        if x.layout != torch.strided:
            raise pickle.PicklingError("a tensor has no strides")
        self.fakes.append(x)
        memory = self._storages.setdefault(core.storage_of(x), len(self._storages)), x.dtype
        return memory, x.device, tuple(x.shape), x.stride(), x.storage_offset()

    def _graph(self, graph: fx.Graph) -> tuple[list[_Node], dict[str, Any]]:
        refs = {node: _Ref(number) for number, node in enumerate(graph.nodes)}
        held = {node.target: core.attribute_of(node) for node in graph.find_nodes(op="get_attr")}
        return [self._node(node, refs) for node in refs], held

    def _node(self, node: fx.Node, refs: dict[fx.Node, Any]) -> _Node:
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), refs.__getitem__)
        if node.target in (attention.FORWARD, attention.BACKWARD):
            at = attention.VARIANT_ARGUMENT  # Its number means nothing to another process.
            args = *args[:at], attention.VARIANTS[args[at]], *args[at + 1 :]
        meta: dict[str, Any] = {
            name: node.meta[name] for name in ("val", "desc") if name in node.meta
        }
        line = core.source_line(node)
        origin = self._places.get(line, line), core.module_of(node)
        return _Node(node.name, node.op, node.target, (args, kwargs), meta, *origin)


class _Reader(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, lines: Sequence[Line], symbols: traces.Symbols) -> None:
        super().__init__(file)
        self._lines, self._symbols = lines, symbols
        self._memories: dict[Any, torch.Tensor] = {}
        self.number = symbols.number

    def persistent_load(self, _: Any) -> _Reader:
        return self

    def tensor(self, memory: tuple[int, torch.dtype], *rest: Any) -> torch.Tensor:
        if memory not in self._memories:
            self._memories[memory] = torch.empty(0, dtype=memory[1], device="meta")
        return self._symbols.tensor(self._memories[memory], *rest)

    def module(self, stored: list[_Node], held: dict[str, Any]) -> fx.GraphModule:
        graph, nodes = fx.Graph(), list[fx.Node]()

        def resolve(value: Any) -> Any:
            if isinstance(value, attention.Variant):
                return attention.position_of(value)
            return nodes[value.number] if isinstance(value, _Ref) else value

        for name, op, target, arguments, meta, line, module in stored:
            args, kwargs = fx.node.map_aggregate(arguments, resolve)
            nodes.append(graph.create_node(op, target, args, kwargs, name))
            nodes[-1].meta.update(meta)
            core.set_origin(nodes[-1], self._lines[line] if isinstance(line, int) else line, module)
        return traces.module_around(held, graph)

    def graph(self, stored: list[_Node], held: dict[str, Any]) -> fx.Graph:
        return self.module(stored, held).graph
