"""Symbolic integers: sympy expressions in Python, `#lap.size` in the IR."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch

from .._support.errors import Unsupported

Size: TypeAlias = "int | sympy.Expr"


@dataclass(frozen=True)
class Sizes:
    """The attribute `#lap.sizes<...>`."""

    values: Sequence[Size]


def size_of(value: Any) -> Size:
    """An int, a SymInt or an expression as a `Size`: an int wherever it is constant."""
    if isinstance(value, torch.SymInt):
        value = value.node.expr
    return int(value) if isinstance(value, sympy.Integer) else value


def product(sizes: Iterable[Size]) -> Size:
    return size_of(math.prod(sizes))


def contiguous_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


class Symbols:
    """Numbers a function's symbols in order of first use, so equal graphs give equal text.

    `sources[n]` is the expression that gives `sn` its value. The IR's symbols are never
    negative, so an integer that may be is written as the difference of two.
    """

    def __init__(self, may_be_negative: Callable[[sympy.Symbol], bool] = lambda _: False) -> None:
        self.sources: list[sympy.Expr] = []
        self._may_be_negative = may_be_negative
        self._texts: dict[sympy.Expr, str] = {}

    def text(self, size: Size) -> str:
        if isinstance(size, int):
            return str(int(size))
        if size not in self._texts:
            self._texts[size] = self._print(size)
        return self._texts[size]

    def _declare(self, source: sympy.Expr) -> str:
        self.sources.append(source)
        return f"s{len(self.sources) - 1}"

    def _print(self, size: sympy.Expr) -> str:
        if size.is_Integer:
            return str(size)
        if size.is_Symbol and size.is_integer:
            if not self._may_be_negative(size):
                return self._declare(size)
            return f"({self._declare(sympy.Max(size, 0))} - {self._declare(sympy.Max(-size, 0))})"
        if size.is_Add:
            return "(" + " + ".join(sorted(map(self.text, size.args))) + ")"
        if size.is_Mul and all(factor.is_integer for factor in size.args):
            return " * ".join(sorted(map(self.text, size.args)))
        # PyTorch has classes of its own for these, some with the names of sympy's.
        kind = type(size).__name__
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return " * ".join([self.text(size.args[0])] * int(size.args[1]))
        if kind in _FUNCTIONS and all(argument.is_integer for argument in size.args):
            call = lambda left, right: f"{_FUNCTIONS[kind]}({left}, {right})"
            return functools.reduce(call, map(self.text, size.args))
        if size.is_integer is False:
            raise Unsupported(f"{size} is not an integer")
        # Anything else is evaluated in Python and passed in.
        if size.is_nonnegative:
            return self._declare(size)
        positive, negative = (sympy.Max(part, 0, evaluate=False) for part in (size, -size))
        return f"({self._declare(positive)} - {self._declare(negative)})"


_FUNCTIONS = {
    "FloorDiv": "floordiv",
    "CleanDiv": "floordiv",
    "Mod": "mod",
    "PythonMod": "mod",
    "Min": "min",
    "Max": "max",
}
