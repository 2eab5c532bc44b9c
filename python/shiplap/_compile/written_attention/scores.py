"""Makes a score function of the work between the first matmul and the softmax."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from ..._ir import ELEMENTS, INDEX, Builder, Symbols, TensorType, size_of
from ..._lower import is_scalar_op
from ..._lower.decompositions import decompositions
from ..._support.errors import ShiplapError
from ..._torch import core
from ..attention import gradients, mods, op
from ..attention.regions import TracedRegion
from . import axes
from .axes import Dims, Unfusable, kind_of, shape_of
from .tracing import Values

_VIEWS = axes.REARRANGEMENTS | {"select", "slice"}
_LOOKUPS = {"index", "_unsafe_index", "gather", "embedding", "index_select"}
_FACTORIES = {"arange", "full", "ones", "zeros", "empty", "scalar_tensor", "lift_fresh_copy"}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "any", "all", "linalg_vector_norm", "bucketize"}
# Some versions of PyTorch do not tag these as pointwise.
_ACTIVATIONS = {"leaky_relu", "elu", "celu", "gelu", "hardswish", "hardtanh", "mish", "softplus"}
_MOST_TERMS = 16  # of a reduction that each head repeats, such as a distance in space
# A score this low has no weight, so a mask that fills with it may come after a subtracted maximum.
MASKED = -1e4


def is_pointwise(node: Any) -> bool:
    if node.target is gradients.DETACH or is_scalar_op(node.target):
        return True
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (is_tagged or kind_of(node) in _ACTIVATIONS) and node.target in _composites()


_composites = functools.cache(decompositions)


def tensors_of(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if not is_number(source)]


def is_number(value: Any) -> bool:
    return not isinstance(value, fx.Node) or isinstance(core.fake_of(value), core.SYMBOLIC)


def descendants(root: fx.Node) -> set[fx.Node]:
    """The tensors that are computed from its elements, and itself."""
    found = {root}
    for node in root.graph.nodes:
        if not is_number(node) and not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def constant_of(value: Any) -> Any:
    """The number that fills a tensor, if that is plain to see."""
    while kind_of(value) in axes.REARRANGEMENTS | {"lift_fresh_copy", "scalar_tensor", "full"}:
        value = value.args[kind_of(value) == "full"]
    if isinstance(value, fx.Node) and value.op == "get_attr" and not shape_of(value):
        with core.real_tensors():
            return core.fake_of(value).item()
    return 0 if kind_of(value) == "zeros" else None if isinstance(value, fx.Node) else value


def as_fill(node: Any) -> tuple[Any, fx.Node, bool, Any] | None:
    """For a choice between a tensor and a number: the tensor, the condition, its value where the
    number is chosen, and the number."""
    if kind_of(node) == "masked_fill":
        choices = [(node.args[0], node.args[1], True, node.args[2])]
    elif kind_of(node) == "where":
        condition, chosen, other = node.args
        choices = [(other, condition, True, chosen), (chosen, condition, False, other)]
    else:
        return None
    fills = ((*choice[:3], constant_of(choice[3])) for choice in choices)
    return next((fill for fill in fills if fill[3] is not None), None)


def is_row_maximum(node: Any, dims: Dims, keys: Sequence[axes.Axis]) -> bool:
    if any(axes.overlap(dim, keys) for dim in axes.of_operand(node, dims)):
        return False
    while kind_of(node) in axes.REARRANGEMENTS | {"getitem", "shiplap_attention.detach"}:
        node = node.args[0]
    return kind_of(node) in ("max", "amax")


class Score:
    """The ops from `product` to `root`. `dims` has the dimensions of each."""

    def __init__(
        self, product: fx.Node, root: fx.Node, dims: Dims, keys: Sequence[axes.Axis]
    ) -> None:
        self.product, self.root, self._keys = product, root, keys
        self.dims: dict[fx.Node, Dims] = {}
        self._varying = descendants(product)
        self._shifts: set[fx.Node] = set()  # subtractions that the softmax does not notice
        self.operands: list[tuple[fx.Node, Dims]] = []  # the other tensors that the ops read
        self._visit(root, dims, may_shift=True)

    @property
    def is_product(self) -> bool:
        """Whether the scores are only scaled, so that none is masked."""
        steps = set(self.dims) - {self.product} - self._shifts
        return not self.operands and all(kind_of(n) in _VIEWS | {"mul", "div"} for n in steps)

    @property
    def is_shifted(self) -> bool:
        """Whether a row's maximum is subtracted last of all."""
        return _before_casts(self.root) in self._shifts

    def learning(self) -> set[fx.Node]:
        """The nodes that a gradient can reach from the root."""
        found = {self.root}
        for node in reversed(self.root.graph.nodes):
            if node in found and node.target is not gradients.DETACH:
                fakes = (x for x in core.leaves(core.fake_of(node)) if torch.is_tensor(x))
                if any(x.is_floating_point() or x.is_complex() for x in fakes):
                    found.update(node.all_input_nodes)
        return found

    def _visit(self, node: Any, dims: Dims, may_shift: bool) -> None:
        if node in self.dims:
            if list(map(axes.leaves, dims)) != list(map(axes.leaves, self.dims[node])):
                raise Unfusable("a score is combined with those of other pairs")
            if any(node in descendants(shift) for shift in self._shifts):
                raise Unfusable("the scores are read twice after their maximum is subtracted")
            return
        self.dims[node], kind = dims, kind_of(node)
        if node is self.product:
            return
        varying = [source for source in node.all_input_nodes if source in self._varying]
        if (source_dims := axes.of_source(node, dims)) is not None and _keeps_floats(node):
            return self._visit(node.args[0], source_dims, may_shift)
        if not is_pointwise(node):
            raise Unfusable(f"{kind} is applied to the scores, and is not pointwise")
        subtracts = kind == "sub" and node.args[1] in varying
        if may_shift and subtracts and is_row_maximum(node.args[1], dims, self._keys):
            self._shifts.add(node)
            known = len(self.operands)
            self._visit(node.args[0], axes.of_operand(node.args[0], dims), True)
            # The maximum may be a mask's number, which would swallow what follows.
            if len(self.operands) > known and node is not _before_casts(self.root):
                raise Unfusable("its maximum is subtracted between two masks or biases")
            return
        fill = as_fill(node)
        may_shift &= len(varying) == 1 and (
            kind in ("add", "sub")
            or (kind in ("mul", "div") and is_number(node.args[1]) and not node.kwargs)
            or (fill is not None and fill[3] <= MASKED)
        )
        for source in tensors_of(node):
            if source in varying:
                self._visit(source, axes.of_operand(source, dims), may_shift)
            else:
                self.operands.append((source, axes.of_operand(source, dims)))

    def trace(self, layout: Dims, numbers: list[Any]) -> tuple[TracedRegion, list[fx.Node]]:
        """The region and its captures. `layout` has the batch, the heads, the queries and the keys,
        and `numbers` are sizes that have every symbol."""
        inlined: set[fx.Node] = set()
        for operand, dims in self.operands:
            sizes = [
                {size_of(axes.size(dim)) for dim in dims if axes.overlap(dim, length)}
                for length in layout[2:]
            ]
            _inline(operand, sizes, False, inlined)
        steps = [
            node for node in self.dims if node is not self.product and node not in self._shifts
        ]
        read = (source for node in (*steps, *inlined) for source in node.all_input_nodes)
        wanted = set(read) - inlined - self._varying
        captures = [node for node in self.root.graph.nodes if node in wanted and _is_captured(node)]

        def score_mod(score: Tensor, *rest: Any) -> Tensor:
            dense = _InRegion(zip(captures, rest[4:]))

            @functools.cache
            def element(node: Any) -> Any:
                if node is self.product:
                    return score
                if node in self._shifts or (kind_of(node) in _VIEWS and _keeps_floats(node)):
                    return _rounded(element(node.args[0]), node, kind_of(node) == "_to_copy")

                def operand(source: fx.Node) -> Any:
                    if source in self._varying:
                        return element(source)
                    if is_number(source):
                        return dense[source]
                    dims = axes.of_operand(source, self.dims[node])
                    return mods.subscript(axes.arrange(dense[source], dims, layout), rest[:4])

                result = dense.call(node, *fx.node.map_arg((node.args, node.kwargs), operand))
                return _rounded(result, node, kind_of(node) in ("add", "sub"))

            return element(self.root)

        model = core.fake_of(self.product)
        with model.fake_mode:
            examples = [as_capture(core.fake_of(node), model) for node in captures]
        sources = [("captures", at) for at in range(len(captures))]
        sources += [("numbers", 2 + at) for at in range(len(numbers))]
        try:
            region = TracedRegion(mods.trace(score_mod, True, examples + numbers, model), sources)
            _try_lowering(region, examples, numbers)
        except ShiplapError as error:
            raise Unfusable(str(error).partition("\n")[0]) from None
        return region, captures


def _before_casts(node: Any) -> fx.Node:
    return _before_casts(node.args[0]) if kind_of(node) in axes.REARRANGEMENTS else node


def as_capture(value: Any, like: Tensor) -> Tensor:
    """A Python float that changes between calls becomes a tensor, so it needs no compile."""
    return value if torch.is_tensor(value) else like.new_ones((), dtype=torch.float32) * value


def _is_captured(node: fx.Node) -> bool:
    value = core.expression_of(core.fake_of(node))
    return not is_number(node) or any(not s.is_integer for s in getattr(value, "free_symbols", ()))


def _keeps_floats(node: Any) -> bool:
    return kind_of(node) != "_to_copy" or all(
        core.fake_of(each).is_floating_point() for each in (node, node.args[0])
    )


def _rounded(value: Tensor, node: fx.Node, applies: bool) -> Tensor:
    """Scores stay in float32. But a sum with a mask's large number must lose what it does in eager
    PyTorch, or a row with no kept key would get other weights."""
    dtype = core.fake_of(node).dtype
    return value.to(dtype).float() if applies and dtype in op.DTYPES else value


class _InRegion(Values):
    def __missing__(self, node: Any) -> Any:
        return core.fake_of(node) if is_number(node) else super().__missing__(node)

    def call(self, node: Any, args: Any, kwargs: Any) -> Any:
        if any(is_number(source) and _is_captured(source) for source in node.all_input_nodes):
            return node.target.overloadpacket(*args, **kwargs)  # A tensor stands for the number.
        return super().call(node, args, kwargs)


def _count(node: fx.Node) -> int:
    return core.hint_of(core.fake_of(node).numel())


def _is_from_positions(node: fx.Node) -> bool:
    return node.op != "placeholder" and all(map(_is_from_positions, tensors_of(node)))


def _inline(node: Any, lengths: Sequence[set[Any]], is_large: bool, inlined: set[fx.Node]) -> None:
    """Adds what the kernel computes for each pair, rather than reads: all that has an element for
    each pair, and the integers and single numbers that come from positions alone.

    `lengths` has the sizes by which a dimension of queries is known, and those for one of keys.
    """
    fake, kind = core.fake_of(node), kind_of(node)
    if node in inlined or not torch.is_tensor(fake) or not _can_inline(node):
        return
    queries, keys = ({d for d, n in enumerate(fake.shape) if size_of(n) in own} for own in lengths)
    is_square = is_large or (queries and keys and len(queries | keys) > 1)
    if is_square or (_is_from_positions(node) and not (fake.is_floating_point() and fake.dim())):
        inlined.add(node)
        for source in tensors_of(node):
            is_table = kind in _LOOKUPS and source is node.args[0]
            if not is_table or not core.fake_of(source).dim():
                is_as_large = torch.is_tensor(core.fake_of(source)) and _count(source) >= _count(
                    node
                )
                _inline(source, lengths, bool(is_square and is_as_large), inlined)


def _can_inline(node: Any) -> bool:
    kind, tensors = kind_of(node), [core.fake_of(each) for each in (node, *tensors_of(node))]
    if not all(torch.is_tensor(x) and x.dtype in ELEMENTS for x in tensors):
        return False
    if node.op == "get_attr" or kind == "lift_fresh_copy":
        return not shape_of(node)
    if kind in _REDUCTIONS:
        terms = tensors[-1].numel() // (1 if kind == "bucketize" else tensors[0].numel())
        return isinstance(size_of(terms), int) and size_of(terms) <= _MOST_TERMS
    if kind in _LOOKUPS:
        has_padding = kind == "embedding" and tuple(node.args[2:3]) > (-1,)
        return not has_padding and all(x.dtype != torch.bool for x in tensors[2:])
    return kind in _VIEWS | _FACTORIES | {"cat", "stack"} or is_pointwise(node)


def _try_lowering(region: TracedRegion, captures: Sequence[Tensor], numbers: Sequence[Any]) -> None:
    if any(capture.dtype not in ELEMENTS for capture in captures):
        raise ShiplapError("the scores are computed from a dtype that no kernel takes")
    builder = Builder(Symbols())
    values = [builder.value(TensorType.of(capture)) for capture in captures]
    positions = [builder.value(INDEX) for _ in range(4)]
    sizes = [0, 0, *map(size_of, numbers)]
    region(op.Scope(builder, builder.value(torch.float32), positions, values, sizes))
