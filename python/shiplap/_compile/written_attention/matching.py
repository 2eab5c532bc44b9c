"""Reads attention's operands off a traced excerpt, backwards from its last matmul."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ..._ir import size_of
from ..._torch import core
from ..attention import op
from . import axes, scores
from .axes import Dims, Unfusable, kind_of, leaves, shape_of
from .tracing import DROPOUT, Values, flatten

_MATMULS = "mm", "bmm"
_NO_PRODUCT = "its input is not computed pointwise from a product of queries and keys"


@dataclasses.dataclass(frozen=True)
class _Path:
    """What happens to a softmax's result on its way to the last matmul."""

    factors: tuple[tuple[str, Any, Dims], ...] = ()  # "mul" or "div", by one number for each row
    dropout: Any = None  # the node
    clears_nan: bool = False
    fill: Any = None  # a mask that puts zeros, as `scores.as_fill` gives it
    start: int | None = None  # of the keys, if other columns are dropped


class Attention:
    """Stands for an excerpt. It is called, in the place of that, while gradients are traced."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        softmaxes = [node for node in graph.nodes if _softmax_of(node)]
        self._weights: set[fx.Node] = set().union(*map(scores.descendants, softmaxes))
        matmuls = [n for n in graph.nodes if n in self._weights and kind_of(n) in _MATMULS]
        if not matmuls:
            raise Unfusable("no matmul sums over its keys")
        self._matmul: Any = matmuls[0]  # In a whole layer, a projection follows.
        left, right = self._matmul.args
        lead = [axes.new(size) for size in shape_of(left)[:-2]]
        rows, self.keys, columns = map(axes.new, (*shape_of(left)[-2:], shape_of(right)[-1]))
        self._dims = [*lead, rows, columns]
        operands = [(left, [*lead, rows, self.keys]), (right, [*lead, self.keys, columns])]
        if left not in self._weights:
            operands.reverse()
            rows, columns = columns, rows
        self.lead, self.rows, self.width = leaves(*lead), rows, columns
        self.values = operands[1]
        fakes = map(core.fake_of, graph.find_nodes(op="placeholder"))
        sizes = (n for x in fakes for n in (x.shape if torch.is_tensor(x) else [x]))
        self.numbers = list({size_of(n): n for n in sizes if type(n) is torch.SymInt}.values())
        self._terms = list(self._find(*operands[0], _Path()))
        for term in self._terms:
            term.find_operands()
        for term in self._terms:  # Only now has every axis been split.
            term.lay_out()

    def __call__(self, *inputs: Any) -> Any:
        given = zip(self._graph.find_nodes(op="placeholder"), flatten(inputs), strict=True)
        values, seeds = Values(given), dict[Any, Any]()
        with core.without_autocast():
            outputs = (term.compute(values, self._dims, seeds) for term in self._terms)
            total = functools.reduce(torch.add, outputs)
            # The op saves its output, whereas a matmul's may be written in place.
            total = total.clone(memory_format=torch.contiguous_format)
            values[self._matmul] = total.to(core.fake_of(self._matmul).dtype)
            return values[self._graph.output_node().all_input_nodes[0]]

    def has_keys(self, node: Any, dims: Dims) -> bool:
        own = [] if scores.is_number(node) else axes.of_operand(node, dims)
        return axes.overlap(leaves(*own), self.keys)

    def _find(self, node: Any, dims: Dims, path: _Path) -> Iterator[_Term]:
        """Each softmax of a sum is an op of its own."""
        kind = kind_of(node)
        if _softmax_of(node):
            yield _Term(self, node, dims, path)
            return
        sources = [
            x for x in scores.tensors_of(node) if x in self._weights and self.has_keys(x, dims)
        ]
        changed = functools.partial(dataclasses.replace, path)
        times = lambda *factor: changed(factors=(*path.factors, (*factor, dims)))
        source: Any
        fill, source = scores.as_fill(node), node.args[0] if node.args else None
        if kind == "slice" and self._drops_columns(node, dims) and path.start is None:
            path = changed(start=node.args[2] or 0)
        elif (of_source := axes.of_source(node, dims)) is not None:
            if not core.fake_of(source).is_floating_point():
                raise Unfusable("its result is rounded to integers")
            yield from self._find(source, of_source, path)
            return
        elif node.target is DROPOUT and path.dropout is None:
            if len(leaves(*dims)) < len(leaves(self.lead, self.rows, self.keys)):
                raise Unfusable("several heads share the dropout of its result")
            path = changed(dropout=node)
        elif kind in ("add", "sub") and sources == list(node.args):
            sign = node.kwargs.get("alpha", 1) * (1 if kind == "add" else -1)
            yield from self._find(source, axes.of_operand(source, dims), path)
            source, path = node.args[1], times("mul", sign)
        elif kind in ("mul", "div") and len(sources) == 1 and not node.kwargs:
            source, factor = node.args if sources[0] is source else node.args[::-1]
            if self.has_keys(factor, dims) or (kind == "div" and source is not node.args[0]):
                raise Unfusable("its result is scaled by a tensor that varies along the keys")
            if any(x in scores.descendants(source) for x in [factor] if not scores.is_number(x)):
                raise Unfusable("its result is scaled by a statistic of itself")
            path = times(kind, factor)
        elif kind == "nan_to_num" and not any(node.args[1:2]):
            path = changed(clears_nan=True)
        elif fill and fill[3] == 0 and kind_of(fill[1]) == "isnan" and fill[1].args[0] is fill[0]:
            source, path = fill[0], changed(clears_nan=fill[2])
        elif fill and fill[3] == 0 and path.fill is None:
            source, path = fill[0], changed(fill=fill)
        else:
            raise Unfusable(f"{kind.rpartition('.')[2]} is applied to its result")
        yield from self._find(source, axes.of_operand(source, dims), path)

    def _drops_columns(self, node: Any, dims: Dims) -> bool:
        return (
            len(node.args) > 2
            and leaves(dims[node.args[1]]) == leaves(self.keys)
            and size_of(shape_of(node.args[0])[node.args[1]]) != size_of(axes.size(self.keys))
            and tuple(node.args[4:]) <= (1,)
        )


def _softmax_of(node: Any) -> tuple[fx.Node, int] | None:
    """The input and the dimension, if the node is a softmax."""
    kind = kind_of(node)
    if kind == "exp" and kind_of(node.args[0]) == "_log_softmax":
        return node.args[0].args[:2]
    if kind == "div" and kind_of(node.args[0]) == "exp" and not node.kwargs:
        powers, total = node.args
        summed = total.args[0] if kind_of(total) == "unsqueeze" else total
        if kind_of(summed) == "sum" and summed.args[0] is powers and len(summed.args) > 1:
            (dim, *others), shape = summed.args[1], list(map(size_of, shape_of(powers)))
            shape[dim] = 1
            if not others and shape == list(map(size_of, shape_of(total))):
                return powers.args[0], dim
    return node.args[:2] if kind == "_softmax" else None


class _Term:
    """One softmax, and so one op."""

    def __init__(self, whole: Attention, softmax: fx.Node, dims: Dims, path: _Path) -> None:
        self._whole, self._path = whole, path
        root, dim = _softmax_of(softmax)  # type: ignore[misc]
        if core.fake_of(softmax).dtype == torch.float64:
            raise Unfusable("it is in float64")
        if not leaves(dims[dim]):
            raise Unfusable("it has only one key")
        if leaves(dims[dim]) != leaves(whole.keys):
            raise Unfusable("the matmul after it sums over another dimension than it does")
        self._sinks: list[tuple[fx.Node, Dims]] = []
        if path.start is not None:
            root = self._split_off_sinks(root, dims, dim)
        self._softmax_dims = dims
        self._score = self._find_score(root, dims)
        # Its powers would be 0 / 0 in a row that keeps no key.
        if kind_of(softmax) == "div" and not (self._score.is_shifted or self._score.is_product):
            raise Unfusable("it is written with exp, and does not subtract the maximum")
        if path.fill:
            self._check_fill(root, softmax)

    def _split_off_sinks(self, node: Any, dims: Dims, dim: int) -> fx.Node:
        while kind_of(node) in ("_to_copy", "clone") or (
            kind_of(node) == "sub" and scores.is_row_maximum(node.args[1], dims, self._whole.keys)
        ):
            node = node.args[0]
        if kind_of(node) == "cat" and ((*node.args, 0)[1] - dim) % len(dims) == 0:
            start, found = 0, None
            for part in node.args[0]:
                length = shape_of(part)[dim]
                is_keys = size_of(length) == size_of(axes.size(self._whole.keys))
                if is_keys and size_of(start) == self._path.start:
                    found = part
                else:
                    own = list(dims)
                    own[dim] = axes.new(length)
                    self._sinks.append((part, own))
                start += length
            if found and scores.descendants(found).isdisjoint(part for part, _ in self._sinks):
                return found
        raise Unfusable("only part of its result is used, and the rest is not a concatenated sink")

    def _find_score(self, root: fx.Node, dims: Dims) -> scores.Score:
        """Of several matmuls, any but the first that fits is a tensor that the scores read."""
        reason = Unfusable(_NO_PRODUCT)
        for node in reversed(_products_before(root)):
            try:
                score = scores.Score(node, root, dims, self._whole.keys)
            except Unfusable as error:
                reason = error
                continue
            is_keys = lambda dim: (
                [a for a in leaves(dim) if a.index is None] == leaves(self._whole.keys)
            )
            if node in score.dims and any(map(is_keys, score.dims[node][-2:])):
                return score
        raise reason

    def _check_fill(self, root: Any, softmax: fx.Node) -> None:
        """Zeros where the scores were masked change only the rows that have no kept key."""
        while kind_of(root) == "_to_copy":
            root = root.args[0]
        node, condition, chosen, _ = self._path.fill
        before, operands = scores.as_fill(root), self._score.operands
        while kind_of(node) == "_to_copy":
            node = node.args[0]
        if not (
            before
            and node is softmax
            and _are_equal(before[1], condition)
            and before[2] == chosen
            and before[3] <= scores.MASKED
            and sum(bool(shape_of(operand)) for operand, _ in operands) == 1
        ):
            raise Unfusable("its result is masked, by other than the one mask of its scores")
        self._path = dataclasses.replace(self._path, fill=before)

    def find_operands(self) -> None:
        whole, product = self._whole, self._score.product
        *lead, rows, columns = self._score.dims[product]
        left: Any
        left, right = product.args
        self._width = axes.new(shape_of(left)[-1])
        q, k = (left, [*lead, rows, self._width]), (right, [*lead, self._width, columns])
        if not axes.overlap(columns, whole.keys):
            q, k, rows = k, q, columns
        # Any other dimension that neither the keys nor the values have is a group of heads.
        free = set(leaves(rows)) & set(leaves(whole.rows))
        lengths = [dim for dim in self._softmax_dims if dim and free.issuperset(leaves(dim))]
        self._queries = max(lengths, key=lambda dim: core.hint_of(axes.size(dim)), default=[])
        for axis in leaves(self._queries, whole.keys, self._width, whole.width):
            axis.is_whole = True
        self._qkv = [_before_views(*operand) for operand in (q, k, whole.values)]
        narrowest = [dtype for *_, dtype in self._qkv[:2]]
        self._dtype = functools.reduce(
            torch.promote_types, narrowest, core.fake_of(whole.values[0]).dtype
        )
        self._check_sizes()

    def _check_sizes(self) -> None:
        lengths, widths = (self._queries, self._whole.keys), (self._width, self._whole.width)
        sizes = [core.hint_of(axes.size(width)) for width in widths]
        blanks = (torch.empty(size, dtype=self._dtype, device="meta") for size in sizes)
        if limitation := op.limitation(*blanks):
            raise Unfusable(limitation)
        fixed = [int(axes.size(dim)) for dim in lengths if all(map(axes.is_fixed, dim))]
        # The scores are then smaller than the operands, and a kernel's tiles are nearly empty.
        if fixed and 4 * min(fixed) <= min(sizes):
            raise Unfusable(f"a length is always {min(fixed)}, for which matmuls are faster")
        # The op fixes its width. In attention between channels, that is the number of tokens.
        is_wide = len(fixed) == 2 and max(sizes) >= min(fixed)
        if is_wide and not all(map(axes.is_fixed, leaves(*widths))):
            raise Unfusable("its width may change between calls, and is no less than its lengths")

    def lay_out(self) -> None:
        whole = self._whole
        lead = [
            axis for axis in leaves(whole.lead, whole.rows) if axis not in leaves(self._queries)
        ]
        of_keys = leaves(*self._qkv[1][1], *self._qkv[2][1])
        # The op fixes the number of heads, so the batch must not be among them.
        is_batch = lambda axis: axis is lead[0] and not axes.is_fixed(axis)
        group = [axis for axis in lead if axis not in of_keys and not is_batch(axis)]
        shared = [axis for axis in lead if axis not in group]
        heads = [axis for axis in shared[1:] if axes.is_fixed(axis) or len(shared) == 2][-1:]
        batch = [axis for axis in shared if axis not in heads]
        self._layout = batch, heads + group, self._queries, whole.keys
        self._key_heads = heads
        self._region, self._captures = self._score.trace(self._layout, whole.numbers)

    def compute(self, values: Values, wanted: Dims, seeds: dict[Any, Any]) -> Tensor:
        whole, path, (batch, *_, keys) = self._whole, self._path, self._layout
        rows = self._layout[:3]
        layouts = (
            (*rows, self._width),
            *((batch, self._key_heads, keys, width) for width in (self._width, whole.width)),
        )
        q, k, v = (
            axes.arrange(values[node].to(dtype).to(self._dtype), dims, layout)
            for (node, dims, dtype), layout in zip(self._qkv, layouts)
        )
        captures = [scores.as_capture(values[node], q) for node in self._captures]
        # What the scores have detached gets no gradient, rather than one of zeros.
        learning = self._score.learning()
        if self._score.product not in learning:
            q, k = q.detach(), k.detach()
        captures = [x if n in learning else x.detach() for n, x in zip(self._captures, captures)]
        is_cleared = path.clears_nan or path.fill or self._sinks
        variant = op.Variant(
            1.0,
            fx.node.map_arg(path.dropout.args[1], values.__getitem__) if path.dropout else 0.0,
            self._region,
            masks=tuple(at for at, capture in enumerate(captures) if not capture.requires_grad),
            empty_is_nan=not (self._score.is_product or is_cleared),
        )
        if path.dropout and path.dropout not in seeds:  # The terms of a sum drop the same pairs.
            seeds[path.dropout] = op.draw_seed(q.device)
        numbers, seed = [0, 0, *map(axes.settled, whole.numbers)], seeds.get(path.dropout)
        output, lse, row_max = op.attend(q, k, v, variant, captures, numbers, seed=seed)
        if path.clears_nan:
            output = output.masked_fill(lse.isnan().unsqueeze(-1), 0)
        if path.fill:
            output = output.masked_fill((row_max <= path.fill[3] / 2).unsqueeze(-1), 0)
        if self._sinks:
            extras = lambda dims: [axis for axis in leaves(*dims) if axis not in leaves(*rows)]
            parts = [
                axes.arrange(values[x], dims, (*rows, extras(dims))) for x, dims in self._sinks
            ]
            share = (lse.unsqueeze(-1) - torch.cat(parts, -1).float().logsumexp(-1, True)).sigmoid()
            output = (output * share).to(output.dtype)
        for kind, factor, dims in path.factors:
            value = fx.node.map_arg(factor, values.__getitem__)
            if not scores.is_number(factor):
                value = axes.arrange(value, axes.of_operand(factor, dims), (*rows, []))
            output = getattr(torch, kind)(output, value)
        return axes.arrange(output, (*rows, whole.width), wanted)


def _products_before(root: fx.Node) -> list[fx.Node]:
    """The last is the first to be computed."""
    nodes = reversed(root.graph.nodes)
    return [n for n in nodes if kind_of(n) in _MATMULS and root in scores.descendants(n)]


def _before_views(node: Any, dims: Dims) -> tuple[fx.Node, Dims, torch.dtype]:
    """A matmul's operand before it was merged, repeated and cast, and its narrowest dtype."""
    dtype = core.fake_of(node).dtype
    while kind_of(node) in axes.REARRANGEMENTS:
        source = core.fake_of(node.args[0])
        if not source.is_floating_point() or source.device != core.fake_of(node).device:
            break
        try:
            node, dims = node.args[0], axes.of_source(node, dims)  # type: ignore[assignment]
        except Unfusable:
            break
        dtype = min(dtype, source.dtype, key=lambda each: each.itemsize)
    return node, dims, dtype


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, fx.Node) and isinstance(second, fx.Node) and first is not second:
        parts = (core.leaves((node.args, node.kwargs)) for node in (first, second))
        is_same_op = first.op == "call_function" and first.target is second.target
        return is_same_op and not core.is_random(first.target) and _are_equal(*parts)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return first == second
