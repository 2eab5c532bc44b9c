"""Programs that stand for a whole family of loop kernels, or of a matmul's epilogues.

A user's own loop kernel would need inputs on which it means something. These take any numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import torch

from ..._ir import Function, TensorType, Value, i64_array
from ..._lower.boundary import Lowered, SymbolValues
from ..._lower.context import Context
from ..._lower.reductions import scan
from ..._lower.scalar import Scalar
from ..._lower.sorting import sort

_HALF, _SINGLE = torch.bfloat16, torch.float32


class _Writer(Context):
    def __init__(self) -> None:
        lowered = Lowered(Function("trial"), torch.device("cpu"), SymbolValues([]))
        super().__init__(lowered, lambda node: None)

    def input(self, dtype: torch.dtype, *shape: int) -> Value:
        function = self.lowered.function
        name = f"input{len(function.arguments)}"
        return function.add_argument(TensorType(shape, dtype), name).value

    def text(self, results: Iterator[Value]) -> str:
        for result in results:
            self.lowered.function.add_result(result)
        return self.lowered.text()

    def softmax(self, x: Value) -> Value:
        x = self.cast(x, _SINGLE)
        weights = self.map(lambda x, top: (x - top).math("exp"), x, self.reduce("max", x, [1]))
        return self.map(Scalar.__truediv__, weights, self.reduce("sum", weights, [1]))

    def product(self, dtype: torch.dtype, *operands: Value) -> Value:
        result = TensorType([operands[0].shape[0], operands[1].shape[1]], dtype)
        return self.builder.op1("lap.matmul", operands, result)


def _gelu(x: Scalar) -> Scalar:
    x = x.to(_SINGLE)
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).math("tanh"))


# Each takes the number of rows that keeps all of a card's SMs busy.


def _pointwise(w: _Writer, rows: int) -> Iterator[Value]:
    for dtype, width in ((_SINGLE, 131), (_HALF, 256)):
        yield w.map(lambda x, b: _gelu(x + b), w.input(dtype, rows, width), w.input(dtype, width))
    table, places = w.input(torch.float16, 4, 96), w.input(torch.int64, rows, 1)
    yield w.map(
        lambda i: w.load(table, [i, w.position(1)]), places, dtype=table.dtype, shape=[rows, 96]
    )


def _transposes(w: _Writer, rows: int) -> Iterator[Value]:
    for dtype in (_SINGLE, _HALF):
        yield w.map(lambda x: x + 1, w.permute(w.input(dtype, rows + 61, 200), [1, 0]))


def _rows(w: _Writer, rows: int) -> Iterator[Value]:
    for dtype, count, width in ((_SINGLE, rows, 13), (_HALF, rows, 768), (_SINGLE, 9, 1031)):
        yield w.softmax(w.input(dtype, count, width))
    yield w.reduce("sum", w.map(lambda x: x * x, w.input(_SINGLE, rows * 64 + 40_001)), [0])


def _long_rows(w: _Writer, rows: int) -> Iterator[Value]:
    yield w.softmax(w.input(_HALF, rows // 16, 50_257))


def _columns(w: _Writer, rows: int) -> Iterator[Value]:
    for dtype, count, width in ((_SINGLE, 37, 131), (_HALF, 8 * rows, 128)):
        yield w.reduce("sum", w.cast(w.input(dtype, count, width), _SINGLE), [0])


def _rows_and_columns(w: _Writer, rows: int) -> Iterator[Value]:
    yield (normalised := w.softmax(w.input(_HALF, 8 * rows + 3, 256)))
    yield w.reduce("sum", normalised, [0])


def _scatter(w: _Writer, rows: int, is_ordered: bool = False) -> Iterator[Value]:
    base, updates = w.input(_SINGLE, 5, 96), w.input(_SINGLE, rows, 96)
    places = w.broadcast(w.input(torch.int64, rows, 1), updates.shape)
    options = {"dims": i64_array([-1, 1]), "accumulate": True, "deterministic": is_ordered}
    yield w.builder.op1("lap.scatter", [base, updates, places], base.type, options)  # type: ignore[arg-type]


def _scans(w: _Writer, rows: int) -> Iterator[Value]:
    for dtype, shape, dim in ((_SINGLE, (rows, 13), 1), (_HALF, (37, rows), 0)):
        yield scan(w, "sum", w.input(dtype, *shape), dim, dtype)
    yield scan(w, "sum", w.input(torch.int32, 3, 16 * rows + 4001), 1, torch.int64)


def _sorts(w: _Writer, rows: int) -> Iterator[Value]:
    yield from sort(w, w.input(_HALF, rows, 13), 1, descending=True, count=2)
    yield from sort(w, w.input(_SINGLE, 2, 4 * rows + 4001), 1, descending=True, count=50)
    yield from sort(w, w.input(torch.float64, rows + 4099), 0, descending=False, count=None)


LOOPS: dict[str, Callable[[_Writer, int], Iterator[Value]]] = {
    "pointwise": _pointwise,
    "transposing pointwise": _transposes,
    "row reduction": _rows,
    "long row reduction": _long_rows,
    "column reduction": _columns,
    "row reduction and column sums": _rows_and_columns,
    "scatter": _scatter,
    "ordered scatter": lambda w, rows: _scatter(w, rows, is_ordered=True),
    "scan": _scans,
    "sort": _sorts,
}


def loops(family: str, processors: int) -> str:
    writer = _Writer()
    return writer.text(LOOPS[family](writer, 16 * processors))


def matmul(
    epilogue: str,
    sizes: list[int],
    is_bf16: bool,
    has_bias: bool,
    transposes_lhs: bool,
    transposes_rhs: bool,
) -> str:
    w, dtype = _Writer(), torch.bfloat16 if is_bf16 else torch.float16
    rows, depth, columns = sizes

    def matrix(is_transposed: bool, *shape: int) -> tuple[Value, Value]:
        stored = w.input(dtype, *(shape[::-1] if is_transposed else shape))
        return stored, w.permute(stored, [1, 0]) if is_transposed else stored

    def results() -> Iterator[Value]:
        (stored, lhs), (_, rhs) = (
            matrix(transposes_lhs, rows, depth),
            matrix(transposes_rhs, depth, columns),
        )
        if epilogue.endswith("sums"):
            yield w.product(_SINGLE, lhs, rhs)
            summed = stored if epilogue == "lhs_sums" else rhs
            yield w.reduce("sum", w.cast(summed, _SINGLE), [0], keep=False)
            return
        product = w.product(dtype, lhs, rhs, *([w.input(dtype, columns)] if has_bias else []))
        yield w.map(_gelu, product)
        if epilogue == "gelu":
            yield product

    return w.text(results())
