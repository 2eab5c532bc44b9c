"""Average and maximum pooling over the last two dimensions, with each window unrolled."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._ir import Size, TensorType, Value, size_of
from .._support.errors import Unsupported
from .._torch import core
from .boundary import Layout
from .context import Context
from .reductions import widened
from .registry import lowers
from .scalar import Scalar, compute_dtype, scalar

aten = torch.ops.aten

_MOST_READS = 32  # that one kernel unrolls
_MOST_HOLDERS = 4  # with more, scattering a maximum's gradient is less work


@dataclasses.dataclass(frozen=True)
class _Windows:
    """Along one dimension, which has `length` elements and `count` windows."""

    dim: int
    length: Size
    count: Size
    size: int
    stride: int
    padding: int
    may_overhang: bool  # the padding, as in `ceil_mode`

    @property
    def overhang(self) -> int:
        """How far a window may reach past the last element."""
        return self.padding + (self.stride - 1) * self.may_overhang

    def start(self, window: Scalar) -> Scalar:
        return window * self.stride - self.padding

    def nearest(self, start: Scalar, offset: Scalar) -> Scalar:
        """The element nearest to a place in a window."""
        return (start + offset).maximum(0).minimum(size_of(self.length - 1))

    @property
    def most_holders(self) -> int:
        """How many windows may share an element."""
        return math.ceil(self.size / self.stride)

    @property
    def spare_holders(self) -> tuple[int, int]:
        """How far `holders` may go before the first window, and past the last."""
        is_covered = self.length + self.padding == self.count * self.stride
        return self.most_holders - 1, 0 if is_covered else self.most_holders

    def holders(self, element: Scalar) -> list[tuple[Scalar, Scalar]]:
        """Each window that may hold an element, and whether it reaches so far."""
        place = element + self.padding
        last = place if self.stride == 1 else place // self.stride
        reaches = [scalar(place.builder, True)] * self.most_holders
        if rest := self.size % self.stride:
            reaches[-1] = place - last * self.stride < rest
        return [(last - back, each) for back, each in enumerate(reaches)]

    def count_elements(self, window: Scalar, with_padding: bool) -> Scalar:
        start, extra = self.start(window), self.padding * with_padding
        if self.overhang == extra:
            return start.like(self.size)
        return (start + self.size).minimum(self.length + extra) - start.maximum(-extra)


class Image:
    """A tensor in the order of its memory, so that kernels read it in whole vectors."""

    def __init__(self, ctx: Context, source: Value, fake: torch.Tensor) -> None:
        if not source.dtype.is_floating_point:
            raise Unsupported("Shiplap pools and resizes only floating-point numbers")
        strides = Layout.of(fake).strides
        self.has_channels_last = source.rank == 4 and strides[1] == 1 != strides[3]
        self.ctx, self.source = ctx, source
        self.order = [0, 2, 3, 1] if self.has_channels_last else list(range(source.rank))

    def enter(self, tensor: Value) -> Value:
        return self.ctx.permute(tensor, self.order)

    def leave(self, tensor: Value) -> Value:
        return self.ctx.permute(tensor, [self.order.index(dim) for dim in range(tensor.rank)])

    def windows(
        self, counts: Sequence[Size], kernel: Any, stride: Any, padding: Any, ceil_mode: bool
    ) -> list[_Windows]:
        """Those of the rows and of the columns."""
        settings = list(zip(_pair(kernel), _pair(stride or kernel), _pair(padding)))
        rank, shape = self.source.rank, self.source.shape
        return [
            _Windows(self.order.index(dim), shape[dim], counts[dim], *own, ceil_mode)
            for dim, own in zip((rank - 2, rank - 1), settings)
        ]


def _pair(setting: Any) -> list[int]:
    values = list(setting) if isinstance(setting, Sequence) else [setting]
    if not all(isinstance(value, int) for value in values):
        raise Unsupported("its window changes from call to call")
    return [values[0], values[-1]]


def _limit(reads: int) -> None:
    if reads > _MOST_READS:
        raise Unsupported(f"its window is too large: a kernel would read it at {reads} places")


def _resized(shape: Sequence[Size], sizes: dict[int, Size]) -> list[Size]:
    return [sizes.get(dim, size) for dim, size in enumerate(shape)]


def _reader(
    ctx: Context,
    source: Value,
    margins: dict[int, tuple[int, int]],
    filler: float,
    may_repeat: bool = False,
) -> Callable[[dict[int, Scalar]], Scalar]:
    """Reads `source` at the element's own position, but for the dimensions that it is given.
    Those may lie so far before and after the tensor, where it reads `filler`, or with
    `may_repeat` perhaps the nearest element."""
    margins = {dim: margin for dim, margin in margins.items() if any(margin)}
    # Positions that are clamped lane by lane would make a gather of each vector.
    last = source.rank - 1
    before, after = margins.pop(last, (0, 0))
    left, right = (
        ctx.full([*source.shape[:last], n], filler, source.dtype) for n in (before, after)
    )
    padded = ctx.concat([left] * bool(before) + [source] + [right] * bool(after), last)

    def read(given: dict[int, Scalar]) -> Scalar:
        places = [given[dim] if dim in given else ctx.position(dim) for dim in range(source.rank)]
        inside = [(places[dim] >= 0) & (places[dim] < source.shape[dim]) for dim in margins]
        for dim in margins:
            places[dim] = places[dim].maximum(0).minimum(source.shape[dim] - 1)
        element = ctx.load(padded, [*places[:last], places[last] + before])
        if may_repeat or not inside:
            return element
        return functools.reduce(operator.and_, inside).select(element, filler)

    return read


def _stages(both: list[_Windows]) -> list[list[_Windows]]:
    """Windows that overlap share the work of one dimension, if that is done by itself."""
    rows, columns = both
    is_one = rows.size <= rows.stride and rows.size * columns.size <= _MOST_READS
    return [both] if is_one else [[rows], [columns]]


def _sum_windows(ctx: Context, source: Value, group: list[_Windows]) -> Value:
    wide, dims = compute_dtype(source.dtype), [w.dim for w in group]
    read = _reader(ctx, source, {w.dim: (w.padding, w.overhang) for w in group}, 0)

    def body() -> Scalar:
        places = ([w.start(ctx.position(w.dim)) + i for i in range(w.size)] for w in group)
        terms = (read(dict(zip(dims, place))).to(wide) for place in itertools.product(*places))
        return functools.reduce(operator.add, terms)

    return ctx.map(body, dtype=wide, shape=_resized(source.shape, {w.dim: w.count for w in group}))


def _spread_windows(ctx: Context, source: Value, group: list[_Windows]) -> Value:
    """Gives each element the sum of the windows that hold it."""
    read = _reader(ctx, source, {w.dim: w.spare_holders for w in group}, 0)

    def body() -> Scalar:
        terms = []
        for holders in itertools.product(*(w.holders(ctx.position(w.dim)) for w in group)):
            term = read({w.dim: window for w, (window, _) in zip(group, holders)})
            for _, holds in holders:
                term = holds.select(term, 0)
            terms.append(term)
        return functools.reduce(operator.add, terms)

    shape = _resized(source.shape, {w.dim: w.length for w in group})
    return ctx.map(body, dtype=source.dtype, shape=shape)


def _divided(
    ctx: Context, totals: Value, both: list[_Windows], with_padding: bool, divisor: int | None
) -> Value:
    def body(total: Scalar) -> Scalar:
        rows, columns = (w.count_elements(ctx.position(w.dim), with_padding) for w in both)
        return total / (divisor or (rows * columns).to(totals.dtype))

    return ctx.map(body, totals)


@lowers(aten.avg_pool2d.default)
def _average(
    ctx: Context,
    source: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    image = Image(ctx, source, ctx.node.meta["val"])
    both = image.windows(ctx.result.shape, kernel_size, stride, padding, ceil_mode)
    _limit(max(w.size for w in both))
    stages = _stages(both)
    totals = functools.reduce(functools.partial(_sum_windows, ctx), stages, image.enter(source))
    return image.leave(_divided(ctx, totals, both, count_include_pad, divisor_override))


@lowers(aten.avg_pool2d_backward.default)
def _average_backward(
    ctx: Context,
    gradient: Value,
    source: Value,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    image = Image(ctx, source, ctx.node.meta["val"])
    both = image.windows(gradient.shape, kernel_size, stride, padding, ceil_mode)
    _limit(max(w.most_holders for w in both))
    gradient = widened(ctx, image.enter(gradient))
    shares = _divided(ctx, gradient, both, count_include_pad, divisor_override)
    return image.leave(
        functools.reduce(functools.partial(_spread_windows, ctx), _stages(both)[::-1], shares)
    )


@lowers(aten.max_pool2d_with_indices.default)
def _maximum(
    ctx: Context,
    source: Value,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Value]:
    """Of equal elements the first wins, and of several NaN the last."""
    if _pair(dilation) != [1, 1]:
        raise Unsupported("its window is dilated")
    fake = ctx.node.meta["val"][0]
    image, counts = Image(ctx, source, fake), TensorType.of(fake).shape
    rows, columns = both = image.windows(counts, kernel_size, stride, padding, ceil_mode)
    _limit(rows.size * columns.size)
    margins = {w.dim: (w.padding, w.overhang) for w in both}
    read = _reader(ctx, image.enter(source), margins, -math.inf, may_repeat=True)

    def find() -> tuple[Scalar, Scalar]:
        top, left = (w.start(ctx.position(w.dim)) for w in both)
        # `tap` has the winner's row and column in the window, a byte each, for one select.
        best, tap = ctx.scalar(-math.inf, source.dtype), ctx.scalar(0, torch.int32)
        for i, j in itertools.product(range(rows.size), range(columns.size)):
            element = read({rows.dim: top + i, columns.dim: left + j})
            wins = (element > best) | element.ne(element)
            best, tap = wins.select(element, best), wins.select(i * 256 + j, tap)
        row, column = rows.nearest(top, tap >> 8), columns.nearest(left, tap & 255)
        return best, row * columns.length + column

    shape = [counts[dim] for dim in image.order]
    return [
        image.leave(ctx.map(lambda: find()[0], dtype=source.dtype, shape=shape)),
        image.leave(ctx.map(lambda: find()[1], dtype=torch.int64, shape=shape)),
    ]


def _collect_maxima(ctx: Context, gradient: Value, places: Value, both: list[_Windows]) -> Value:
    """Each element asks the windows that may hold it whether it was their maximum."""
    rows, columns = both
    margins, wide = {w.dim: w.spare_holders for w in both}, compute_dtype(gradient.dtype)
    read, read_place = (_reader(ctx, x, margins, 0, may_repeat=True) for x in (gradient, places))

    def body() -> Scalar:
        row, column = (ctx.position(w.dim) for w in both)
        own, total = row * columns.length + column, ctx.scalar(0, wide)
        for (i, _), (j, _) in itertools.product(rows.holders(row), columns.holders(column)):
            window = {rows.dim: i, columns.dim: j}
            exists = (i >= 0) & (i < rows.count) & (j >= 0) & (j < columns.count)
            was_maximum = read_place(window).eq(exists.select(own, -1))
            total = was_maximum.select(total + read(window), total)
        return total

    return ctx.map(body, dtype=wide, shape=_resized(places.shape, {w.dim: w.length for w in both}))


@lowers(aten.max_pool2d_with_indices_backward.default)
def _maximum_backward(ctx: Context, gradient: Value, source: Value, *settings: Any) -> Value:
    kernel, stride, padding, dilation, ceil_mode, indices = settings
    image = Image(ctx, source, ctx.node.meta["val"])
    is_fixed = all(isinstance(n, int) for n in core.leaves((kernel, stride, padding)))
    # A CPU scatters one element at a time, but can collect a vector of channels at once.
    if image.has_channels_last and is_fixed and core.leaves(dilation) in ([1], [1, 1]):
        both = image.windows(gradient.shape, kernel, stride, padding, ceil_mode)
        if math.prod(w.most_holders for w in both) <= _MOST_HOLDERS:
            totals = _collect_maxima(ctx, image.enter(gradient), image.enter(indices), both)
            return image.leave(totals)
    shape, at = image.enter(source).shape, image.order.index(source.rank - 2)
    zeros = ctx.full([*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :]], 0, gradient.dtype)
    places: list[Value | int] = [*range(at), image.enter(indices), *range(at + 2, source.rank)]
    totals = ctx.scatter(zeros, image.enter(gradient), places, accumulate=True)
    return image.leave(ctx.reshape(totals, shape))
