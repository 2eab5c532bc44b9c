"""How a graph's arguments reach a module, and how its outputs are made from the module's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from .._ir import ELEMENTS, Function, Location, Size, TensorType, contiguous_strides, size_of
from .._support.errors import ShiplapError
from .._support.picking import Picker, picker
from .._torch import core


@dataclass(frozen=True)
class Layout:
    """A fake tensor's metadata, with sizes that may be symbolic."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        shape, strides = (tuple(map(size_of, part)) for part in (tensor.shape, tensor.stride()))
        return cls(shape, strides, size_of(tensor.storage_offset()), tensor.dtype, tensor.device)

    def evaluated(self, evaluate: Callable[[Any], Any]) -> Layout:
        shape, strides = (tuple(map(evaluate, part)) for part in (self.shape, self.strides))
        return Layout(shape, strides, evaluate(self.offset), self.dtype, self.device)

    def dense_order(self) -> list[int] | None:
        """The dimensions from outermost to innermost, if the elements fill their span once."""
        left = [dim for dim, size in enumerate(self.shape) if size != 1]
        if 0 in self.shape:
            return list(range(len(self.shape)))
        order: list[int] = []
        span: Size = 1
        while left:
            dim = next((dim for dim in left if _same(self.strides[dim], span)), None)
            if dim is None:
                return None
            left.remove(dim)
            order.insert(0, dim)
            span = span * self.shape[dim]
        return [dim for dim, size in enumerate(self.shape) if size == 1] + order

    def dense_strides(self) -> tuple[Size, ...] | None:
        """The strides as plain products of sizes, if they are dense."""
        order = self.dense_order()
        if order is None:
            return None
        strides = dict(zip(order, contiguous_strides([self.shape[dim] for dim in order])))
        return tuple(strides[dim] for dim in range(len(order)))

    def zeros(self) -> torch.Tensor:
        span = 1 + sum(max(0, size - 1) * step for size, step in zip(self.shape, self.strides))
        memory = torch.zeros(span, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides).detach()

    def arrange(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` on this device and, if they are dense, with these strides."""
        tensor = tensor.to(self.device)
        if tensor.stride() == self.strides or self.dense_order() is None:
            return tensor
        return tensor.new_empty_strided(self.shape, self.strides).copy_(tensor)

    def imitate(self, tensor: torch.Tensor) -> torch.Tensor:
        """The same, and with these strides where they leave gaps too."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride < reach:
                return self.arrange(tensor)  # Its elements overlap.
            reach += (size - 1) * stride
        if tensor.stride() == self.strides or self.dense_order() is not None:
            return self.arrange(tensor)
        return self.zeros().copy_(tensor)


def _same(stride: Size, span: Size) -> bool:
    if isinstance(stride, int) or isinstance(span, int):
        return stride == span
    # PyTorch builds strides from max(1, size), which differs only where there are no elements.
    is_clamp = lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and 1 in e.args
    stride = stride.replace(is_clamp, lambda e: e.args[0] * e.args[1])
    return stride == span or sympy.expand(stride - span) == 0


def _carrier(dtype: torch.dtype) -> torch.dtype:
    """A dtype that the IR lacks travels as its bytes, and complex64 as its two parts."""
    return torch.float32 if dtype == torch.complex64 else torch.uint8


def carried_type(tensor: torch.Tensor) -> TensorType:
    if tensor.dtype in ELEMENTS:
        return TensorType.of(tensor)
    carrier = _carrier(tensor.dtype)
    return TensorType([*tensor.shape, tensor.dtype.itemsize // carrier.itemsize], carrier)


def to_carried(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype in ELEMENTS:
        return tensor
    dense = tensor.new_empty((*tensor.shape, 1))
    return dense.copy_(tensor.unsqueeze(-1)).view(_carrier(tensor.dtype))


def send_to(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """A contiguous tensor there. The host need not wait, even to write `tensor` again."""
    if tensor.device == device or not tensor.is_cpu:
        return tensor.to(device).contiguous()
    # The driver takes a small copy from any memory without waiting.
    is_large = tensor.nbytes > 64 << 10
    staged = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=is_large)
    return staged.copy_(tensor.detach()).to(device, non_blocking=True)


def from_carried(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype in ELEMENTS:  # Within a module, uint8 is int8.
        return tensor if tensor.dtype == dtype else tensor.view(dtype)
    whole = torch.empty((*tensor.shape[:-1], 1), dtype=dtype, device=tensor.device)
    whole.view(_carrier(dtype)).copy_(tensor)
    return whole.squeeze(-1)


@dataclass(frozen=True)
class Slot:
    """A value at hand when a graph runs."""

    # "argument" of the graph, "held" by the program, output of its "host" part, or "result"
    kind: str
    index: int


class Drawn:
    """A held value that is made anew for each run."""

    def draw(self) -> torch.Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Seeds(Drawn):
    """Stands for this many seeds, drawn from PyTorch's generator at each run."""

    count: int
    device: torch.device

    def draw(self) -> torch.Tensor:
        return torch.empty(self.count, dtype=torch.int64, device=self.device).random_()


@dataclass(frozen=True)
class Output:
    """A slot's value as it is, or with a `view`, that view of the slot's memory.

    The view's offset counts from the slot's first element. `promised` is set where the module
    cannot give the device or the dtype. Without a slot it is `number`, which may be symbolic.
    """

    slot: Slot | None = None
    view: Layout | None = None
    promised: Layout | None = None
    number: Any = None


@dataclass(frozen=True)
class Fallback:
    """Something that PyTorch runs."""

    op: str
    reason: str
    location: Location
    is_library_call: bool = False  # one whose kernel in PyTorch is as good as any

    @property
    def source(self) -> str:
        return str(self.location)

    def __str__(self) -> str:
        return f"{self.op}{' at ' + self.source if self.source else ''} ({self.reason})"


class SymbolValues:
    """Finds the value of each of Dynamo's symbols among a graph's arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.hints: dict[sympy.Symbol, Any] = {}
        self.signed: set[sympy.Symbol] = set()
        # An argument's position, and for a tensor, what reads one of its numbers.
        self._readers: list[tuple[int, Callable[[Any], Any] | None]] = []
        self._expressions: list[sympy.Expr] = []
        self._guards: Any = None
        self._is_pinned = False
        places = [(i, *place) for i, value in enumerate(arguments) for place in _places(value)]
        # A symbol is read where it stands alone if it ever does, and otherwise solved for.
        for plain in (True, False):
            for position, value, reader in places:
                expression = core.expression_of(value)
                if isinstance(expression, sympy.Expr) and (expression.is_Symbol or not plain):
                    self._learn(position, reader, value, expression)
        self._pick: Picker | None = None  # It reads them all, unless one lies in a tensor.
        if not any(reader for _, reader in self._readers):
            self._pick = picker(position for position, _ in self._readers)

    def _learn(self, position: int, reader: Any, value: Any, expression: sympy.Expr) -> None:
        unknown = expression.free_symbols - self.hints.keys()
        if len(unknown) != 1:
            return
        (symbol,) = unknown
        if not expression.is_polynomial(symbol) or sympy.degree(expression, symbol) != 1:
            return
        self._guards = core.guards_of(value)
        self._readers.append((position, reader))
        self._expressions.append(expression)
        self._solve(self.hints, expression, core.hint_of(value))
        if isinstance(value, torch.SymInt) and core.least_value(value, symbol) < 0:
            self.signed.add(symbol)

    def add(self, position: int, name: str, hint: int) -> sympy.Symbol:
        """A symbol whose value is one more argument, a positive integer."""
        symbol = sympy.Symbol(name, integer=True, positive=True)
        self._readers.append((position, int))
        self._pick = None
        self._expressions.append(symbol)
        self.hints[symbol] = sympy.Integer(hint)
        return symbol

    @staticmethod
    def _solve(values: dict[sympy.Symbol, Any], expression: sympy.Expr, number: Any) -> None:
        if expression.is_Symbol:
            values[expression] = sympy.sympify(number)
        else:
            equation = expression.xreplace(values) - number
            (symbol,) = equation.free_symbols
            values[symbol] = -equation.subs(symbol, 0) / equation.diff(symbol)

    def read(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        """The numbers that decide all the symbols."""
        if self._pick:
            return tuple(self._pick(arguments))
        return tuple([read(arguments[at]) if read else arguments[at] for at, read in self._readers])

    def evaluator(self, numbers: Sequence[Any]) -> Callable[[Any], Any]:
        return _evaluator(self._values(numbers))

    def _values(self, numbers: Sequence[Any]) -> dict[sympy.Symbol, Any]:
        values: dict[sympy.Symbol, Any] = {}
        for expression, number in zip(self._expressions, numbers):
            self._solve(values, expression, core.hint_of(number))
        return values

    def pin(self, numbers: Sequence[Any]) -> None:
        """Makes exactly these the typical values. They are as `read` gives them."""
        self.hints.update(self._values(numbers))
        self._is_pinned = True

    def hint(self, expression: Any) -> Any:
        return _evaluator(self.hints)(expression)

    def knows(self, condition: Any) -> bool:
        if isinstance(condition, sympy.Basic) and condition.free_symbols:
            return core.is_guaranteed(self._guards, condition)
        return bool(condition)

    def assumptions(self) -> list[Any]:
        """The conditions on the symbols under which the graph holds."""
        return core.conditions_of(self._guards) if self._guards else []

    def typical(self, expression: sympy.Expr) -> int:
        """The traced value, rounded up to a power of two so that near shapes share a module."""
        if self._is_pinned:
            return max(0, self.hint(expression))
        return 1 << max(0, self.hint(expression) - 1).bit_length()


def _places(value: Any) -> list[tuple[Any, Callable[[Any], Any] | None]]:
    if not isinstance(value, torch.Tensor):
        return [(value, None)]
    return [
        *((size, lambda t, dim=dim: t.size(dim)) for dim, size in enumerate(value.shape)),
        *((step, lambda t, dim=dim: t.stride(dim)) for dim, step in enumerate(value.stride())),
        (value.storage_offset(), torch.Tensor.storage_offset),
    ]


def _evaluator(values: dict[sympy.Symbol, Any]) -> Callable[[Any], Any]:
    known: dict[Any, Any] = {}

    def evaluate(expression: Any) -> Any:
        if not isinstance(expression, sympy.Basic):
            return expression
        if expression not in known:
            result = expression.xreplace(values)
            if result.free_symbols:
                raise ShiplapError(f"no argument of the graph gives the value of {result}")
            kind = bool if result.is_Boolean else int if result.is_integer else float
            known[expression] = kind(result)
        return known[expression]

    return evaluate


@dataclass
class Lowered:
    """A graph as IR, with all that is needed to run its module in the graph's place."""

    function: Function
    device: torch.device
    symbols: SymbolValues
    inputs: list[Slot] = field(default_factory=list)  # one for each argument of the function
    converted: list[int] = field(default_factory=list)  # inputs of another device or dtype
    held: list[Any] = field(default_factory=list)  # constants, subgraphs and `Seeds`
    outputs: list[Output] = field(default_factory=list)
    layouts: list[Layout | None] = field(default_factory=list)  # of the outputs that are tensors
    calls: list[Any] = field(default_factory=list)  # a `fallback.Call` for each `lap.call`
    fallbacks: list[Fallback] = field(default_factory=list)
    checks: list[tuple[Any, str]] = field(default_factory=list)  # conditions on the symbols
    # For each group that is no process group, what makes its communicator from a run's slots
    # and the function that evaluates sizes.
    communicators: dict[str, Callable[..., Any]] = field(default_factory=dict)
    host: Lowered | None = None  # the part that runs first, on the CPU, of a GPU's graph

    def text(self) -> str:
        return self.function.text(self.symbols.typical)
