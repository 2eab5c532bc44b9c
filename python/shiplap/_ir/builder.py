"""Builds one function, op by op."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import sympy
import torch

from .._support.errors import ShiplapError
from .attributes import Attribute, dictionary, float_literal, i64_array, quote
from .sizes import Size, Sizes, Symbols, contiguous_strides
from .types import ELEMENTS, INDEX, FutureType, ScalarType, TensorType, Type

# For each dimension of an operand, the loop that indexes it; None stands for position 0.
Map: TypeAlias = Sequence[int | None]


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    type: Type

    @property
    def tensor_type(self) -> TensorType:
        assert isinstance(self.type, TensorType), f"{self.type} is not a tensor"
        return self.type

    @property
    def shape(self) -> tuple[Size, ...]:
        return self.tensor_type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type if isinstance(self.type, torch.dtype) else self.tensor_type.dtype


@dataclass(frozen=True)
class Location:
    """A line of the user's program. The name is what kernels and commands are called."""

    name: str = ""
    file: str = ""
    line: int = 0
    module: str = field(default="", compare=False)  # such as "layers.3.mlp"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@dataclass
class Region:
    """One block. A region with no lines is printed empty, as an absent optional one is."""

    arguments: list[Value] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Port:
    """An argument or a result of the function. Without strides it is row-major."""

    value: Value
    name: str | None = None
    strides: Sequence[Size] | None = None
    attributes: dict[str, Attribute] = field(default_factory=dict)


Argument: TypeAlias = Port
Result: TypeAlias = Port


class Builder:
    """Appends ops to the function's body, or to the innermost open region."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.location = Location()
        self.lines: list[str] = []
        self.aliases: dict[object, tuple[str, str]] = {}
        self._count = 0

    def value(self, type: Type) -> Value:
        """A fresh name, for an argument or a result."""
        self._count += 1
        return Value(f"%{self._count - 1}", type)

    def type_text(self, type: Type) -> str:
        if isinstance(type, TensorType):
            return self._alias(type, "!t", lambda: self._tensor_text(type))
        if isinstance(type, FutureType):
            inner = ", ".join(map(self.type_text, type.tensors))
            return f"!lap.future<{inner}>" if inner else "!lap.future"
        if type == INDEX:
            return INDEX
        if type not in ELEMENTS:
            supported = ", ".join(str(dtype).removeprefix("torch.") for dtype in ELEMENTS)
            raise ShiplapError(f"unsupported dtype {type}: Shiplap supports {supported}")
        return ELEMENTS[type]

    def op(
        self,
        name: str,
        operands: Sequence[Value] = (),
        results: Sequence[Type] = (),
        attributes: Mapping[str, Attribute] | None = None,
        regions: Sequence[Region] = (),
    ) -> list[Value]:
        """Any op, in MLIR's generic form. Give `operandSegmentSizes` as an `i32_array`."""
        bodies = f" ({', '.join(map(self._region_text, regions))})" if regions else ""
        text = (
            f'"{name}"({_names(operands)}){bodies}{dictionary(attributes, self.symbols)}'
            f" : ({self._types(operands)}) -> ({', '.join(map(self.type_text, results))})"
        )
        return self._append(text, results)

    def op1(
        self,
        name: str,
        operands: Sequence[Value],
        result: Type,
        attributes: Mapping[str, Attribute] | None = None,
    ) -> Value:
        """An op with one result and no regions."""
        return self.op(name, operands, [result], attributes)[0]

    @contextlib.contextmanager
    def region(self, argument_types: Sequence[Type]) -> Iterator[Region]:
        """Ops built inside the `with` go to the region; end it with a terminator."""
        region = Region([self.value(type) for type in argument_types])
        outer, self.lines = self.lines, region.lines
        try:
            yield region
        finally:
            self.lines = outer

    def constant(self, number: bool | int | float, type: ScalarType) -> Value:
        """A scalar. An integer wraps around to fit its type."""
        element = self.type_text(type)
        if type == torch.bool:
            return self._append(f"arith.constant {'true' if number else 'false'}", [type])[0]
        if isinstance(type, torch.dtype) and type.is_floating_point:
            literal = float_literal(float(number), element)
        else:
            half = 1 << (8 * type.itemsize if isinstance(type, torch.dtype) else 64) - 1
            literal = str((int(number) + half) % (2 * half) - half)
        return self._append(f"arith.constant {literal} : {element}", [type])[0]

    def size(self, size: Size) -> Value:
        """The value of a symbolic integer, as an `index`."""
        if isinstance(size, int):
            return self.constant(size, INDEX)
        return self._append(f"lap.size <{self.symbols.text(size)}>", [INDEX])[0]

    def index(self, loop: int) -> Value:
        """The position along a loop of the enclosing `generic`."""
        return self._append(f"linalg.index {loop} : index", [INDEX])[0]

    def extract(self, tensor: Value, indices: Sequence[Value]) -> Value:
        return self.op1("tensor.extract", [tensor, *indices], tensor.dtype)

    def slice(self, source: Value, dim: int, start: Size, length: Size, step: int = 1) -> Value:
        shape = (*source.shape[:dim], length, *source.shape[dim + 1 :])
        result = TensorType(shape, source.dtype)
        text = (
            f"lap.slice {source.name} dim {dim} from <{self.symbols.text(start)}> step {step}"
            f" : {self.type_text(source.type)} -> {self.type_text(result)}"
        )
        return self._append(text, [result])[0]

    def generic(
        self,
        result: TensorType,
        inputs: Sequence[tuple[Value, Map]],
        body: Callable[..., Value],
        *,
        reduced: Sequence[int] = (),
        initial: bool | int | float = 0,
    ) -> Value:
        """A `linalg.generic` whose result has the loops that are not `reduced`, in order.

        `body` takes an element of each input, and for a reduction the accumulator last.
        """
        loops = range(len(result.shape) + len(reduced))
        sizes = [self.size(size) for size in result.shape if not isinstance(size, int)]
        result_text = self.type_text(result)
        (out,) = self._append(f"tensor.empty({_names(sizes)}) : {result_text}", [result])
        if reduced:
            start = self.constant(initial, result.dtype)
            fill = f"linalg.fill ins({self._typed([start])}) outs({self._typed([out])})"
            (out,) = self._append(f"{fill} -> {result_text}", [result])
        with self.region([*(value.dtype for value, _ in inputs), result.dtype]) as region:
            element = body(*(region.arguments if reduced else region.arguments[:-1]))
            self._append(f"linalg.yield {self._typed([element])}", [])
        maps = [*(map for _, map in inputs), [loop for loop in loops if loop not in reduced]]
        kinds = ", ".join('"reduction"' if loop in reduced else '"parallel"' for loop in loops)
        indexing = ", ".join(self._map(len(loops), map) for map in maps)
        ins = f" ins({self._typed([value for value, _ in inputs])})" if inputs else ""
        text = (
            f"linalg.generic {{indexing_maps = [{indexing}], iterator_types = [{kinds}]}}{ins}"
            f" outs({self._typed([out])}) {self._region_text(region)} -> {result_text}"
        )
        return self._append(text, [result])[0]

    def _append(self, text: str, results: Sequence[Type]) -> list[Value]:
        values = [self.value(type) for type in results]
        prefix = f"{_names(values)} = " if values else ""
        self.lines.append(f"{prefix}{text}{self._location_text()}")
        return values

    def _alias(self, key: object, prefix: str, define: Callable[[], str]) -> str:
        if key not in self.aliases:
            definition = define()
            self.aliases[key] = f"{prefix}{len(self.aliases)}", definition
        return self.aliases[key][0]

    def _location_text(self) -> str:
        place = self.location
        if not place.name and not place.file:
            return ""

        def define() -> str:
            line = f"{quote(place.file)}:{place.line}:0" if place.file else ""
            named = f"{quote(place.name)}({line})" if line else quote(place.name)
            inner = named if place.name else line
            return (
                f"loc(fused<{quote(place.module)}>[{inner}])" if place.module else f"loc({inner})"
            )

        return f" loc({self._alias((place, place.module), '#loc', define)})"

    def _map(self, loops: int, map: Map) -> str:
        def define() -> str:
            results = ", ".join("0" if loop is None else f"d{loop}" for loop in map)
            return f"affine_map<({', '.join(f'd{loop}' for loop in range(loops))}) -> ({results})>"

        return self._alias((loops, tuple(map)), "#map", define)

    def _tensor_text(self, type: TensorType) -> str:
        dims = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in type.shape)
        dynamic = [self.symbols.text(size) for size in type.shape if not isinstance(size, int)]
        encoding = f", #lap.sizes<{', '.join(dynamic)}>" if dynamic else ""
        return f"tensor<{dims}{self.type_text(type.dtype)}{encoding}>"

    def _types(self, values: Sequence[Value]) -> str:
        return ", ".join(self.type_text(value.type) for value in values)

    def _typed(self, values: Sequence[Value]) -> str:
        return f"{_names(values)} : {self._types(values)}"

    def _region_text(self, region: Region) -> str:
        if not region.lines:
            return "{}"
        arguments = ", ".join(f"{a.name}: {self.type_text(a.type)}" for a in region.arguments)
        return f"{{\n^bb0({arguments}):\n{_indent(region.lines)}\n}}"


class Function:
    """A program: arguments, a body, results and attributes, all open to change until `text`."""

    def __init__(self, name: str, symbols: Symbols | None = None) -> None:
        self.name = name
        self.builder = Builder(symbols or Symbols())
        self.arguments: list[Argument] = []
        self.results: list[Result] = []
        self.attributes: dict[str, Attribute] = {}

    def add_argument(
        self, type: TensorType, name: str | None = None, strides: Sequence[Size] | None = None
    ) -> Argument:
        self.builder.type_text(type)  # Numbers the symbols in the order of the arguments.
        self.arguments.append(Argument(self.builder.value(type), name, strides))
        return self.arguments[-1]

    def add_result(
        self, value: Value, name: str | None = None, strides: Sequence[Size] | None = None
    ) -> Result:
        self.results.append(Result(value, name, strides))
        return self.results[-1]

    def read_values(self) -> set[str]:
        """Every name that the body or the results mention."""
        names = set(re.findall(r"%\d+", "\n".join(self.builder.lines)))
        return names | {result.value.name for result in self.results}

    def text(self, typical: Callable[[sympy.Expr], int] = lambda _: 64) -> str:
        """The whole file. `typical` gives the value to tune for, for each symbol."""
        b = self.builder
        arguments = ",\n    ".join(f"{a.value.name}: {self._port(a)}" for a in self.arguments)
        results = ",\n    ".join(map(self._port, self.results))
        values = [result.value for result in self.results]
        end = f"return {b._typed(values)}" if values else "return"
        dictionary(self.attributes, b.symbols)  # They may name symbols that nothing else does.
        symbols = i64_array(map(typical, b.symbols.sources))
        attributes = dictionary({"lap.symbols": symbols, **self.attributes}, b.symbols)
        aliases = "".join(f"{name} = {definition}\n" for name, definition in b.aliases.values())
        return (
            f"{aliases}func.func @{quote(self.name)}(\n    {arguments})\n -> ({results})\n"
            f" attributes{attributes} {{\n{_indent([*b.lines, end])}\n}}\n"
        )

    def _port(self, port: Port) -> str:
        shape = port.value.shape
        attributes = {"lap.name": port.name, "lap.unsigned": port.value.dtype == torch.uint8}
        strides = None
        if port.strides is not None and 0 not in shape:
            # The stride of a dimension of size 1 means nothing, and Dynamo's choice of it varies.
            usual = contiguous_strides(shape)
            given = tuple(u if n == 1 else s for n, s, u in zip(shape, port.strides, usual))
            strides = Sizes(given) if given != usual else None
        return self.builder.type_text(port.value.type) + dictionary(
            {**attributes, "lap.strides": strides, **port.attributes},
            self.builder.symbols,
        )


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _indent(lines: Sequence[str]) -> str:
    return "  " + "\n".join(lines).replace("\n", "\n  ")
