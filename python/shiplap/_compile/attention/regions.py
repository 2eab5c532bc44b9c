"""Lowers a traced score or mask function to the scalar code of a region.

Each tensor of the graph is a function from a position to the code of that element. So indexing
and views only compose functions, and a small reduction is unrolled.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from ..._ir import INDEX, Location, Value, size_of
from ..._lower import Scalar, compute_dtype, frexp, is_scalar_op, lower_scalar, scalar
from ..._support.errors import ShiplapError, Unsupported
from ..._torch import core
from .gradients import DETACH
from .op import Scope

aten = torch.ops.aten

MAX_TERMS = 512

Place = tuple[Any, ...]  # ints, sympy expressions and Scalars
Elements = Callable[[Place], Value]


@dataclasses.dataclass(frozen=True, eq=False)
class TracedRegion:
    graph: fx.Graph
    # For each capture of the graph: "captures" or "numbers", and its position among those.
    sources: Sequence[tuple[str, int]]

    def __call__(self, scope: Scope) -> Value:
        """The first two numbers are the batch and the head at which a shard starts."""
        return _Lowering(scope).run(self)

    @property
    def source_line(self) -> tuple[str, int]:
        return next(filter(all, map(core.source_line, self.graph.nodes)), ("", 0))


def _shape(node: Any) -> list[Any]:
    return [size_of(size) for size in core.fake_of(node).shape]


def _origin(node: Any) -> fx.Node:
    """The op that computes a node, which may be one of several results."""
    return node.args[0] if node.target is operator.getitem else node


def _broadcast(place: Place, shape: Sequence[Any]) -> Place:
    return tuple(0 if size == 1 else p for p, size in zip(place[len(place) - len(shape) :], shape))


def _covers(size: Any, part: Any) -> bool:
    """Whether a product of sizes is known to be a multiple of another."""
    return bool((sympy.sympify(size) / part).is_integer)


class _Lowering:
    node: fx.Node

    def __init__(self, scope: Scope) -> None:
        self.scope, self.builder = scope, scope.builder
        self.values: dict[fx.Node, Any] = {}
        self.never_negative: set[Value] = set()

    def run(self, region: TracedRegion) -> Value:
        scope = self.scope
        given: list[Any] = [scope.score] if scope.score else []
        for position, first in itertools.zip_longest(scope.position, scope.numbers[:2]):
            number = scalar(self.builder, position, torch.int32)
            given.append((number + first if first else number).value)
            self.never_negative.add(given[-1])
        inputs: list[Any] = [lambda _, value=value: value for value in given]
        for kind, index in region.sources:
            source = getattr(scope, kind)[index]
            inputs.append(functools.partial(self._read, source) if kind == "captures" else source)
        self.values = dict(zip(region.graph.find_nodes(op="placeholder"), inputs))

        (result,) = core.leaves(region.graph.output_node().args[0])
        if not isinstance(result, fx.Node):
            return scalar(self.builder, result).value
        if not isinstance(core.fake_of(result), torch.Tensor):
            return scalar(self.builder, self._of(result)).value
        return self._of(result)((0,) * len(_shape(result)))

    def _integer(self, number: Any) -> Scalar:
        return number if isinstance(number, Scalar) else scalar(self.builder, number, torch.int64)

    def _read(self, capture: Value, place: Place) -> Value:
        return self.builder.extract(capture, [self._integer(p).as_index() for p in place])

    def _of(self, node: fx.Node) -> Any:
        if node in self.values:
            return self.values[node]
        fake = core.fake_of(node)
        if isinstance(fake, (*core.SYMBOLIC, int, float)):
            return core.expression_of(fake)
        name, line = core.op_name(_origin(node).target), core.source_line(_origin(node))

        @functools.cache
        def elements(place: Place) -> Value:
            outer, self.builder.location = self.builder.location, Location(name, *line)
            try:
                return scalar(self.builder, self._element(node, place), fake.dtype).value
            except Unsupported as reason:
                function = "score" if self.scope.score else "mask"
                where = self.builder.location if line[0] else outer
                raise ShiplapError(
                    f"cannot compile {name} in attention's {function} function at {where}: {reason}"
                ) from None
            finally:
                self.builder.location = outer

        self.values[node] = elements
        return elements

    def _element(self, node: fx.Node, place: Place) -> Any:
        if node.op == "get_attr":
            return self._choose(core.attribute_of(node), place)
        if (origin := _origin(node)).target is aten.frexp.Tensor:
            operand_of = self._of(origin.all_input_nodes[0])
            return frexp(scalar(self.builder, operand_of(place)))[self._number(node.args[1])]
        if is_scalar_op(node.target):

            def operand(other: fx.Node) -> Any:
                value = self._of(other)
                return value(_broadcast(place, _shape(other))) if callable(value) else value

            args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
            return lower_scalar(self.builder, node, args, kwargs)
        rule = _RULES.get(getattr(node.target, "overloadpacket", node.target))
        if rule is None:
            if torch.Tag.pointwise in getattr(node.target, "tags", ()):
                raise Unsupported("Shiplap has no code for it")
            raise Unsupported("only pointwise ops, indexing and small reductions can run there")
        return rule(self, node, place, *node.args, **node.kwargs)

    def _number(self, argument: Any) -> Any:
        return self._of(argument) if isinstance(argument, fx.Node) else argument

    def _choose(self, constant: torch.Tensor, place: Place) -> Any:
        with core.real_tensors():
            table = constant.tolist()

        def choose(table: Any, place: Place) -> Any:
            if not place:
                return scalar(self.builder, table, constant.dtype)
            if isinstance(place[0], int):
                return choose(table[place[0]], place[1:])
            raise Unsupported("a table must be made outside the function, and captured")

        return choose(table, place)

    def _wrapped(self, index: Value, size: Any) -> Scalar:
        """A negative index counts from the end."""
        number = scalar(self.builder, index)
        if index in self.never_negative or index.type == INDEX:
            return number
        number = number if number.dtype == torch.int32 else number.to(torch.int64)
        return (number < 0).select(number + size, number)

    def index(self, node: fx.Node, place: Place, table: fx.Node, indices: Any) -> Value:
        shape = _shape(table)
        indices = [*indices, *[None] * (len(shape) - len(indices))]
        chosen = [dim for dim, index in enumerate(indices) if index is not None]
        if any(core.fake_of(indices[dim]).dtype == torch.bool for dim in chosen):
            raise Unsupported("an index is a boolean")
        rank = max(len(_shape(indices[dim])) for dim in chosen)
        start = chosen[0] if chosen[-1] - chosen[0] == len(chosen) - 1 else 0
        inner, others = place[start : start + rank], iter(place[:start] + place[start + rank :])
        return self._of(table)(
            tuple(
                next(others)
                if index is None
                else self._wrapped(self._of(index)(_broadcast(inner, _shape(index))), size)
                for index, size in zip(indices, shape)
            )
        )

    def select(self, node: fx.Node, place: Place, source: fx.Node, dim: int, index: Any) -> Value:
        shape, index = _shape(source), self._number(index)
        dim %= len(shape)
        index = index + shape[dim] if isinstance(index, int) and index < 0 else index
        return self._of(source)((*place[:dim], index, *place[dim:]))

    def slice(self, node: fx.Node, place: Place, source: fx.Node, *args: Any) -> Value:
        defaults: list[Any] = [0, None, None, 1]
        dim, start, _, step = [*args, *defaults[len(args) :]]
        dim, start = dim % len(place), self._number(start) or 0
        start = start + _shape(source)[dim] if isinstance(start, int) and start < 0 else start
        return self._of(source)((*place[:dim], place[dim] * step + start, *place[dim + 1 :]))

    def permute(self, node: fx.Node, place: Place, source: fx.Node, order: Any) -> Value:
        moved = {dim % len(place): position for dim, position in zip(order, place)}
        return self._of(source)(tuple(moved[dim] for dim in range(len(place))))

    def transpose(
        self, node: fx.Node, place: Place, source: fx.Node, a: int = 0, b: int = -1
    ) -> Value:
        swapped = list(place)
        if place:
            swapped[a], swapped[b] = place[b], place[a]
        return self._of(source)(tuple(swapped))

    def cat(self, node: fx.Node, place: Place, parts: Sequence[fx.Node], dim: int = 0) -> Value:
        position, dim = place[dim], dim % len(place)
        parts = [part for part in parts if 0 not in _shape(part)]
        read = lambda part, at: self._of(part)((*place[:dim], at, *place[dim + 1 :]))
        size, dtype = _shape(parts[0])[dim], core.fake_of(node).dtype
        rest = lambda at: self.cat(node, (*place[:dim], at, *place[dim + 1 :]), parts[1:], dim)
        if len(parts) == 1:
            return read(parts[0], position)
        if isinstance(position, int) and isinstance(size, int):
            return read(parts[0], position) if position < size else rest(position - size)
        position = self._integer(position)
        first = scalar(self.builder, read(parts[0], position.minimum(size - 1)), dtype)
        other = scalar(self.builder, rest((position - size).maximum(0)), dtype)
        return (position < size).select(first, other).value

    def gather(
        self, node: fx.Node, place: Place, source: fx.Node, dim: int, index: fx.Node, **_: Any
    ) -> Value:
        moved = list(place)
        moved[dim] = scalar(self.builder, self._of(index)(place))
        return self._of(source)(tuple(moved))

    def expand(self, node: fx.Node, place: Place, source: fx.Node, *_: Any, **__: Any) -> Value:
        return self._of(source)(_broadcast(place, _shape(source)))

    def reshape(self, node: fx.Node, place: Place, source: fx.Node, *_: Any) -> Value:
        shape, wanted = _shape(node), _shape(source)
        kept = [(position, size) for position, size in zip(place, shape) if size != 1]
        if [size for _, size in kept] == [size for size in wanted if size != 1]:
            positions = (position for position, _ in kept)
            return self._of(source)(tuple(0 if size == 1 else next(positions) for size in wanted))
        # Each run of dimensions that keeps its number of elements is unravelled by itself.
        result: list[Any] = []
        flat, given, run = 0, 1, list[Any]()
        for dim, size in enumerate(wanted, 1):
            run.append(size)
            while kept and (dim == len(wanted) or not _covers(given, math.prod(run))):
                position, inner = kept.pop(0)
                flat = position if given == 1 else self._integer(flat) * inner + position
                given *= inner
            if dim == len(wanted) or given == math.prod(run):
                start = len(result)
                for inner in reversed(run[1:]):
                    result.insert(start, self._integer(flat) % inner)
                    flat = self._integer(flat) // inner
                result.insert(start, flat)
                flat, given, run = 0, 1, []
        return self._of(source)(tuple(result))

    def _fold(self, combine: Any, sizes: Sequence[Any], term: Callable[[Place], Scalar]) -> Scalar:
        # Asking for a symbolic size makes it a constant of the graph.
        counts = [int(size) for size in sizes]
        if not 0 < math.prod(counts) <= MAX_TERMS:
            raise Unsupported(f"it combines {math.prod(counts)} numbers; the limit is {MAX_TERMS}")
        return functools.reduce(combine, map(term, itertools.product(*map(range, counts))))

    def reduce(
        self, node: fx.Node, place: Place, source: fx.Node, dims: Any = None, *_: Any, **__: Any
    ) -> Scalar:
        sizes, kind = core.fake_of(source).shape, core.op_name(node.target).removeprefix("aten.")
        dims = [dims] if isinstance(dims, int) else dims or range(len(sizes))
        dims = sorted(dim % len(sizes) for dim in dims) if sizes else []
        keeps = len(place) == len(sizes)
        outer = [p for dim, p in enumerate(place) if not keeps or dim not in dims]
        dtype = compute_dtype(core.fake_of(node).dtype)

        def term(inner: Place) -> Scalar:
            parts = iter(outer), iter(inner)
            whole = tuple(next(parts[dim in dims]) for dim in range(len(sizes)))
            return scalar(self.builder, self._of(source)(whole), dtype)

        total = self._fold(_COMBINERS[kind], [sizes[dim] for dim in dims], term)
        return total / math.prod(int(sizes[dim]) for dim in dims) if kind == "mean" else total

    def product(self, node: fx.Node, place: Place, left: fx.Node, right: fx.Node) -> Scalar:
        rows, dtype = len(_shape(left)) - 1, compute_dtype(core.fake_of(node).dtype)

        def term(inner: Place) -> Scalar:
            a = scalar(self.builder, self._of(left)(place[:rows] + inner), dtype)
            return a * scalar(self.builder, self._of(right)(inner + place[rows:]))

        return self._fold(operator.add, core.fake_of(left).shape[-1:], term)

    def detach(self, node: fx.Node, place: Place, *sources: fx.Node) -> Value:
        dtype = core.fake_of(node).dtype
        operands = [scalar(self.builder, self._of(s)(place), dtype).value for s in sources]
        return self.builder.op1("lap.detach", operands, dtype)

    def full(self, node: fx.Node, place: Place, _: Any, value: Any, **__: Any) -> Any:
        return self._number(value)

    def arange(self, node: fx.Node, place: Place, *args: Any, **_: Any) -> Any:
        start, _end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        position = scalar(self.builder, place[0], compute_dtype(core.fake_of(node).dtype))
        return position * self._number(step) + self._number(start)


_COMBINERS: dict[str, Any] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "amax": Scalar.maximum,
    "amin": Scalar.minimum,
    "any": operator.or_,
}

_RULES: dict[Any, Any] = {
    getattr(aten, name): rule
    for names, rule in {
        "index _unsafe_index": _Lowering.index,
        "gather": _Lowering.gather,
        "select": _Lowering.select,
        "slice": _Lowering.slice,
        "permute": _Lowering.permute,
        "t transpose": _Lowering.transpose,
        "cat": _Lowering.cat,
        "expand": _Lowering.expand,
        "view _unsafe_view unsqueeze squeeze": _Lowering.reshape,
        " ".join(_COMBINERS): _Lowering.reduce,
        "dot vdot mv mm": _Lowering.product,
        "full": _Lowering.full,
        "zeros empty": lambda *_, **__: 0,
        "ones": lambda *_, **__: 1,
        "arange": _Lowering.arange,
    }.items()
    for name in names.split()
} | {DETACH.overloadpacket: _Lowering.detach}
