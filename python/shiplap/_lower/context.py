"""What a lowering rule works with: the node, the builder, and ops on whole tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._ir import Builder, Function, Size, TensorType, Value, i64_array, size_of
from .._torch import core
from .boundary import Lowered
from .scalar import Number, Operand, Scalar, compute_dtype, scalar

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": Scalar.__add__,
    "prod": Scalar.__mul__,
    "max": Scalar.maximum,
    "min": Scalar.minimum,
}


def identity(kind: str, dtype: torch.dtype) -> Number:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype == torch.bool:
        return kind == "min"
    if dtype.is_floating_point:
        return math.inf if kind == "min" else -math.inf
    return torch.iinfo(dtype).max if kind == "min" else torch.iinfo(dtype).min


def axis(value: Value, dim: int) -> int:
    """`dim` counted from the front. PyTorch lets a 0-d tensor pass for one of rank 1."""
    return dim % max(1, value.rank)


def broadcast_shape(shapes: Iterable[Sequence[Size]]) -> list[Size]:
    result: list[Size] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
    return result


class Context:
    """One function under construction, and the node that is being lowered into it."""

    node: fx.Node

    def __init__(self, lowered: Lowered, value_of: Callable[[fx.Node], Any]) -> None:
        self.lowered = lowered
        self.hint = lowered.symbols.hint  # what a size was while tracing
        self.knows = lowered.symbols.knows  # whether a condition on sizes holds at every run
        self.value_of = value_of  # what an earlier node was lowered to
        self.function: Function = lowered.function
        self.builder: Builder = lowered.function.builder
        self.device = lowered.device

    @property
    def result(self) -> TensorType:
        """The type that PyTorch gives the node's one tensor."""
        return TensorType.of(self.node.meta["val"])

    @property
    def results(self) -> list[TensorType | None]:
        values = self.node.meta["val"]
        return [TensorType.of(v) if isinstance(v, torch.Tensor) else None for v in values]

    @property
    def allow_tf32(self) -> bool:
        return self.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    @staticmethod
    def ceil_div(size: Size, divisor: int) -> Size:
        return size_of(core.floor_div(size + divisor - 1, divisor))

    def scalar(self, operand: Operand | Value, dtype: torch.dtype | None = None) -> Scalar:
        return scalar(self.builder, operand, dtype)

    def position(self, dim: int) -> Scalar:
        """Inside a body: the element's position along `dim`, as an int64."""
        return self.scalar(self.builder.index(dim))

    def load(self, tensor: Value, indices: Sequence[Scalar | Value]) -> Scalar:
        """Inside a body: an element of any tensor. Out of range is an error when it runs."""
        places = [i.as_index() if isinstance(i, Scalar) else i for i in indices]
        return self.scalar(self.builder.extract(tensor, places))

    def map(
        self,
        body: Callable[..., Any],
        *inputs: Value,
        dtype: torch.dtype | None = None,
        shape: Sequence[Size] | None = None,
    ) -> Value:
        """Applies `body` to a `Scalar` of each input, with broadcasting.

        By default the result has the first input's dtype and the inputs' broadcast shape.
        """
        if shape is None:
            shape = broadcast_shape(value.shape for value in inputs)
        result = TensorType(shape, dtype or inputs[0].dtype)
        operands = []
        for value in inputs:
            loops = range(len(result.shape) - value.rank, len(result.shape))
            sizes = [1 if n == 1 else result.shape[loop] for n, loop in zip(value.shape, loops)]
            map = [loop if n == result.shape[loop] else None for n, loop in zip(sizes, loops)]
            operands.append((self.conform(value, sizes), map))
        element = lambda *values: self.scalar(body(*(self.scalar(v) for v in values)), result.dtype)
        return self.builder.generic(result, operands, lambda *values: element(*values).value)

    def reduce(self, kind: str, source: Value, dims: Iterable[int], keep: bool = True) -> Value:
        """The sum, prod, max or min over `dims`, in the source's dtype."""
        reduced = sorted(dims)
        if not reduced:
            return source
        kept = [size for dim, size in enumerate(source.shape) if dim not in reduced]
        ones = [1 if dim in reduced else size for dim, size in enumerate(source.shape)]
        if 0 in source.shape:
            return self.full(ones if keep else kept, identity(kind, source.dtype), source.dtype)
        result = self.builder.generic(
            TensorType(kept, source.dtype),
            [(source, range(source.rank))],
            lambda x, total: _COMBINE[kind](self.scalar(total), self.scalar(x)).value,
            reduced=reduced,
            initial=identity(kind, source.dtype),
        )
        return self.reshape(result, ones) if keep else result

    def gather(
        self, source: Value, shape: Sequence[Size], moves: Mapping[int, Callable[..., Scalar]]
    ) -> Value:
        """Reads each element at its own position, but for the dimensions that `moves` changes."""
        place = lambda dim: moves[dim](self.position(dim)) if dim in moves else self.position(dim)
        body = lambda: self.load(source, [place(dim) for dim in range(source.rank)])
        return self.map(body, dtype=source.dtype, shape=shape)

    def scatter(
        self, base: Value, updates: Value, places: Sequence[Value | int], accumulate: bool = False
    ) -> Value:
        """Stores or adds `updates`. Each dimension of `base` takes its position from a tensor that
        broadcasts to the updates' shape, or from the dimension of `updates` with that number."""
        if 0 in updates.shape:
            return base
        dtype = base.dtype
        if accumulate:
            base = self.cast(
                base,
                compute_dtype(dtype)
                if dtype.is_floating_point or dtype.itemsize >= 4
                else torch.int32,
            )
        indices = [self.broadcast(p, updates.shape) for p in places if isinstance(p, Value)]
        attributes: dict[str, Any] = {
            "dims": i64_array(p if isinstance(p, int) else -1 for p in places),
            "accumulate": accumulate,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        operands = [base, self.cast(updates, base.dtype), *indices]
        return self.cast(self.builder.op1("lap.scatter", operands, base.type, attributes), dtype)

    def full(self, shape: Sequence[Size], value: Operand, dtype: torch.dtype) -> Value:
        return self.map(lambda: value, dtype=dtype, shape=shape)

    def cast(self, source: Value, dtype: torch.dtype) -> Value:
        return source if source.dtype == dtype else self.map(lambda x: x, source, dtype=dtype)

    def reshape(self, source: Value, shape: Sequence[Size]) -> Value:
        result = TensorType(shape, source.dtype)
        if result == source.type:
            return source
        return self.builder.op1("lap.reshape", [source], result)

    def permute(self, source: Value, order: Sequence[int]) -> Value:
        if list(order) == list(range(source.rank)):
            return source
        result = TensorType([source.shape[dim] for dim in order], source.dtype)
        return self.builder.op1("lap.permute", [source], result, {"order": i64_array(order)})

    def slice(self, source: Value, dim: int, start: Size, length: Size, step: int = 1) -> Value:
        start, length = size_of(start), size_of(length)
        if start == 0 and step == 1 and length == source.shape[dim]:
            return source
        return self.builder.slice(source, dim, start, length, step)

    def conform(self, source: Value, shape: Sequence[Size]) -> Value:
        """Respells sizes that only Dynamo's guards show to be equal, like s0 and 2 * (s0 // 2)."""
        for dim, size in enumerate(shape):
            source = self.slice(source, dim, 0, size)
        return source

    def broadcast(self, source: Value, shape: Sequence[Size]) -> Value:
        result = TensorType(shape, source.dtype)
        source = self.reshape(source, [1] * (len(shape) - source.rank) + list(source.shape))
        sizes = [1 if size == 1 else wanted for size, wanted in zip(source.shape, result.shape)]
        source = self.conform(source, sizes)
        if source.type == result:
            return source
        return self.builder.op1("lap.broadcast", [source], result)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        along = lambda size: [*parts[0].shape[:dim], size, *parts[0].shape[dim + 1 :]]
        parts = [self.conform(part, along(part.shape[dim])) for part in parts]
        result = TensorType(along(sum(part.shape[dim] for part in parts)), parts[0].dtype)
        return self.builder.op1("lap.concat", parts, result, {"dim": dim})
