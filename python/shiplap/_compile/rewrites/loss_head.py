"""Keeps a language model's logits from being saved for the backward pass.

`-lap-split-rows` computes them a chunk of tokens at a time, if they live within one function. So
where a scalar loss is all that sends them a gradient, their part of the backward pass moves into
the forward pass. The rest of it then only scales the results, and no matmul is repeated. Otherwise
the backward pass computes them again.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..._lower.registry import LOWERINGS
from ..._lower.scalar import compute_dtype
from ..._torch import aot, core
from .linearity import is_linear

aten = torch.ops.aten

# Those of `-lap-split-rows`. Logits that it would leave whole are better saved.
_LEAST_CLASSES, _LEAST_WIDENING, _LEAST_BYTES, _NARROWING = 4096, 6, 64 << 20, 16
_FEW_TOKENS = 1024
# The largest gradient of a row's loss is scaled to this, so that small probabilities stay normal
# numbers in float16, as under a loss scaler.
_FLOAT16_GAIN = 256.0
_MATMULS = aten.mm.default, aten.addmm.default, aten.bmm.default
_VIEWS = aten.view.default, aten._unsafe_view.default

_LIBRARY = torch.library.Library("shiplap_loss", "DEF")
# It gives the loss, and so makes the gradients part of what forward computes.
_LIBRARY.define("after(Tensor loss, Tensor[] gradients) -> Tensor")
_LIBRARY.impl("after", lambda loss, _: loss.clone(), "CompositeExplicitAutograd")
_AFTER = torch.ops.shiplap_loss.after.default
LOWERINGS[_AFTER] = lambda ctx, loss, gradients: loss


def rewrite(joint: fx.GraphModule, outputs: int, is_data_parallel: bool) -> None:
    """The joint graph's first `outputs` results are those of the forward pass. An inference
    graph has no others."""
    for node in joint.graph.find_nodes(op="call_function", target=aten.bmm.default):
        _fold_batch(node)
    seen = set[fx.Node]()
    for matmul in list(filter(_is_wide_matmul, joint.graph.nodes)):
        if matmul in seen or not matmul.users:
            continue
        head = _Head(joint, matmul)
        seen |= head.wide
        if not head.can_be_split():
            continue
        head.equate_rows()
        if head.backward.isdisjoint(head.exits) or (
            is_data_parallel and head.hides_an_all_reduce()
        ):
            continue
        if not head.take_gradients_in_forward(outputs):
            for node in head.wide - head.backward:
                aot.must_recompute(node)
    joint.graph.eliminate_dead_code()


def _fold_batch(node: fx.Node) -> None:
    """PyTorch makes a batch of products of an einsum, and of a frozen head on a slice."""
    graph, (lhs, rhs) = node.graph, list[Any](node.args)
    weight, (batch, rows, depth) = core.fake_of(rhs), core.fake_of(lhs).shape
    hints = [core.hint_of(size) for size in (batch, rows, depth, weight.shape[2])]
    # Its sizes come from that view. One that was read off the logits would keep them alive.
    is_shared = str(weight.stride(0)) == "0" and lhs.target in _VIEWS
    is_fixed = isinstance(depth, int) and isinstance(weight.shape[2], int)
    if (
        max(hints[1:]) < _LEAST_CLASSES
        or 0 in hints
        or not (str(batch) == "1" or (is_shared and is_fixed))
    ):
        return

    def call(*args: Any, **kwargs: Any) -> fx.Node:
        new = _call(graph, *args, **kwargs)
        new.meta = {**node.meta, "val": new.meta["val"]}
        return new

    with graph.inserting_before(node):
        matrix = call(aten.select.int, rhs, 0, 0)
        if str(batch) == "1":
            product = call(aten.mm.default, call(aten.squeeze.dim, lhs, 0), matrix)
            folded = call(aten.unsqueeze.default, product, 0)
        else:
            dense = call(aten.clone.default, lhs, memory_format=torch.contiguous_format)
            product = call(aten.mm.default, call(aten.view.default, dense, [-1, depth]), matrix)
            folded = call(aten.view.default, product, [*lhs.args[1][:2], weight.shape[2]])
    node.replace_all_uses_with(folded)
    graph.erase_node(node)


def _is_wide_matmul(node: fx.Node) -> bool:
    if node.target not in _MATMULS[:2]:
        return False
    logits, depth = core.fake_of(node), core.fake_of(list[Any](node.args)[-1]).shape[0]
    rows, classes = logits.shape
    return (
        core.hint_of(classes) >= max(_LEAST_CLASSES, _LEAST_WIDENING * core.hint_of(depth))
        and (isinstance(classes, int) or str(rows) != str(classes))
        and (_varies(rows) or core.hint_of(logits.numel()) * logits.itemsize >= _LEAST_BYTES)
    )


def _varies(size: Any) -> bool:
    return bool(getattr(core.expression_of(size), "free_symbols", None))


def _tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in core.leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def _is_scalar(node: Any) -> bool:
    fake = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(fake, torch.Tensor) and fake.is_floating_point() and str(fake.numel()) == "1"


def _descendants(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """With the sources. A size does not depend on its tensor's elements."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes) and _tensors_of(node):
            found.add(node)
    return found


class _Head:
    """wide: the tensors around the logits that are about as large, in both passes.
    exits: the other nodes that read those.
    """

    def __init__(self, joint: fx.GraphModule, matmul: fx.Node) -> None:
        self._graph, self._matmul = joint.graph, matmul
        self._nodes: list[fx.Node] = list(joint.graph.nodes)
        marked = aot.backward_nodes(joint)
        is_late = lambda node: node.op == "output" or (node in marked and node.op != "placeholder")
        first = next(at for at, node in enumerate(self._nodes) if is_late(node))
        self._boundary, self.backward = self._nodes[first], set(self._nodes[first:])
        self.wide, left = {matmul}, [matmul]
        while left:
            node = left.pop()
            inputs = [] if node.target in _MATMULS else node.all_input_nodes
            for other in {*node.users, *inputs} - self.wide:
                is_head = other in inputs and _is_wide_matmul(other)
                if is_head or (other.target not in _MATMULS and self._is_wide(other)):
                    self.wide.add(other)
                    left.append(other)
        readers = {user for node in self.wide for user in node.users} - self.wide
        self.exits = [
            n for n in self._nodes if n in readers and (n.op == "output" or _tensors_of(n))
        ]

    def _is_wide(self, node: fx.Node) -> bool:
        whole = core.fake_of(self._matmul)
        return node.op == "call_function" and any(
            _NARROWING * core.hint_of(fake.numel()) >= core.hint_of(whole.numel())
            and (_varies(fake.numel()) or not _varies(whole.shape[0]))
            for fake in _tensors_of(node)
        )

    def can_be_split(self) -> bool:
        """Not if they are returned, or a hidden layer that a second matmul reads."""
        is_hidden = any(n.target in _MATMULS and n not in self.backward for n in self.exits)
        is_needed_whole = any(n.op == "output" or _has_effect(n) for n in (*self.wide, *self.exits))
        return not (self._matmul in self.backward or is_hidden or is_needed_whole)

    def equate_rows(self) -> None:
        """An index may be shorter than what it gathers from, so labels keep sizes of their own.
        Chunks need to know that those are the logits'."""
        for node in (*self.wide, *self.exits):
            if node.target is aten.gather.default and node.args[0] in self.wide:
                source, dim, index = list[Any](fx.node.map_arg(node.args[:3], core.fake_of))
                for at, (ours, theirs) in enumerate(zip(source.shape, index.shape)):
                    if at != dim % source.dim() and core.hint_of(ours) == core.hint_of(theirs):
                        guard_or_false(ours == theirs)

    def hides_an_all_reduce(self) -> bool:
        """A tied weight's all-reduce comes last, and hides behind its matmul if that stays in
        backward. With few tokens that matters more than their logits do. A guard sees more."""
        weight: Any = self._matmul.args[-1]
        while len(weight.all_input_nodes) == 1:
            weight = weight.all_input_nodes[0]
        is_tied = sum(user not in self.backward for user in weight.users) > 1
        tokens = core.fake_of(self._matmul).shape[0]
        return (
            is_tied
            and core.hint_of(tokens) <= _FEW_TOKENS
            and guard_or_false(tokens <= _FEW_TOKENS)
        )

    def _find_source(self, exits: list[fx.Node], gradients: set[fx.Node]) -> fx.Node | None:
        """The earliest scalar to which all these are proportional."""
        frontier, source = gradients.intersection(exits), None
        for node in reversed(self._nodes):
            if node not in frontier:
                continue
            if len(frontier) == 1 and _is_scalar(node) and node not in exits:
                source = node
            is_another_layer = node.target in _MATMULS and node not in exits
            if is_another_layer or not is_linear(node, gradients):
                break
            frontier = (frontier - {node}) | gradients.intersection(node.all_input_nodes)
        return source

    def take_gradients_in_forward(self, outputs: int) -> bool:
        """False if that cannot be done."""
        graph = self._graph
        exits = [node for node in self.exits if node in self.backward]
        gradients = _descendants(graph, filter(aot.is_tangent, graph.find_nodes(op="placeholder")))
        from_logits = _descendants(graph, self.wide - self.backward)
        results = list[Any](graph.output_node().args[0])  # type: ignore[arg-type]
        losses = (
            r for r in results[:outputs] if _is_scalar(r) and r in from_logits - self.backward
        )
        source, loss = self._find_source(exits, gradients), next(losses, None)
        if not source or not loss or not all(torch.is_tensor(n.meta["val"]) for n in exits):
            return False
        moved = self._ancestors(exits, source)
        # These bring the gradient to the wide tensors.
        inside = _descendants(graph, self.wide & gradients)
        entries = [
            n for n in (source, *moved) if n in gradients - inside and n.users.keys() & inside
        ]
        is_half = core.fake_of(self._matmul).dtype == torch.float16
        if any(map(_has_effect, moved)) or (is_half and from_logits.intersection(entries)):
            return False

        with graph.inserting_before(self._boundary):
            copier = _Copier(graph, source)
            copier.copy(node for node in moved if node not in inside)
            gain = copier.amplify(entries) if is_half else None
            copier.copy(node for node in moved if node in inside)
            saved = {n: copier.widened(n) if n in gradients else copier.copies[n] for n in exits}
        for node, kept in saved.items():
            with graph.inserting_before(node):
                if node in gradients:
                    kept = _scaled(graph, kept, source, gain, core.fake_of(node).dtype)
            node.replace_all_uses_with(kept)
        graph.eliminate_dead_code()
        needed = [n for n in saved.values() if not n.users.keys() <= set(copier.copies.values())]
        with graph.inserting_after(max([loss, *needed])):
            anchored = _call(graph, _AFTER, loss, needed)
        for node in needed:
            aot.must_save(node)
        graph.output_node().replace_input_with(loss, anchored)
        return True

    def _ancestors(self, exits: list[fx.Node], source: fx.Node) -> list[fx.Node]:
        """In order: they, and all of the backward pass that they need after `source`."""
        found = set(exits)
        for node in reversed(self._nodes):
            if node in found:
                found |= self.backward.intersection(node.all_input_nodes) - {source}
        return [node for node in self._nodes if node in found]


def _has_effect(node: fx.Node) -> bool:
    return core.is_ordered(node.target) or core.is_random(core.wrapped_op(node))


def _call(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(target, args, kwargs)
    first = node.all_input_nodes[0]
    with core.fake_of(first).fake_mode:
        fake = target(*fx.node.map_arg(args, core.fake_of), **kwargs)
    node.meta = {**aot.origin_of(first), "val": fake}
    return node


def _cast(graph: fx.Graph, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    is_right = core.fake_of(node).dtype == dtype
    return node if is_right else _call(graph, aten._to_copy.default, node, dtype=dtype)


def _scaled(
    graph: fx.Graph, kept: fx.Node, source: fx.Node, gain: fx.Node | None, dtype: torch.dtype
) -> fx.Node:
    scale = _cast(graph, _call(graph, aten.view.default, source, []), core.fake_of(kept).dtype)
    scale = _call(graph, aten.div.Tensor, scale, gain) if gain else scale
    return _cast(graph, _call(graph, aten.mul.Tensor, kept, scale), dtype)


class _Copier:
    """Copies nodes of the backward pass into the forward pass, with 1 in the place of `source`."""

    def __init__(self, graph: fx.Graph, source: fx.Node) -> None:
        self._graph, fake = graph, core.fake_of(source)
        options = {"dtype": fake.dtype, "device": fake.device}
        one = graph.call_function(aten.full.default, (list(fake.shape), 1), options)
        with fake.fake_mode:
            one.meta["val"] = torch.ones_like(fake)
        self.copies = {source: one}

    def copy(self, nodes: Iterable[fx.Node]) -> None:
        for node in nodes:
            copy = self._graph.node_copy(node, lambda old: self.copies.get(old, old))
            copy.meta = {**aot.origin_of(node), "val": node.meta.get("val")}
            self.copies[node] = copy

    def amplify(self, entries: Collection[fx.Node]) -> fx.Node:
        """Multiplies the copies of these by one factor, and gives that."""
        call, graph = functools.partial(_call, self._graph), self._graph
        wide = {node: _cast(graph, self.copies[node], torch.float32) for node in entries}
        peaks = [call(aten.amax.default, call(aten.abs.default, node)) for node in wide.values()]
        peak = functools.reduce(functools.partial(call, aten.maximum.default), peaks)
        peak = call(aten.clamp.default, peak, 1e-30)
        gain = call(aten.mul.Tensor, call(aten.reciprocal.default, peak), _FLOAT16_GAIN)
        for node, own in wide.items():
            amplified = call(aten.mul.Tensor, own, gain)
            self.copies[node] = _cast(graph, amplified, core.fake_of(node).dtype)
        return gain

    def widened(self, node: fx.Node) -> fx.Node:
        """Its copy in at least 32 bits, since a sum over many rows could overflow 16."""
        copy, dtype = self.copies[node], compute_dtype(core.fake_of(node).dtype)
        if node.target is aten.sum.dim_IntList:
            return _call(self._graph, node.target, *copy.args, dtype=dtype)
        return _cast(self._graph, copy, dtype)
