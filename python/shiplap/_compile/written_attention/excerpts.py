"""Cuts each softmax between matmuls out of Dynamo's graph, with the work that leads to it."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx

from ..._ir import Location, size_of
from ..._lower.boundary import Fallback
from ..._torch import attention, core, dtensor, dynamo
from ..fallbacks import warn
from ..trace_cache import key
from . import tracing
from .axes import Unfusable
from .matching import Attention
from .tracing import Modes, name_of

_WHOLE_LAYER = "multi_head_attention_forward"
_SOFTMAXES = {"softmax", "_softmax", "special_softmax", "softmin", "log_softmax", "exp"}
_MATMULS = {"matmul", "linalg_matmul", "bmm", "mm", "baddbmm", "addmm", "einsum", "linear"}
_MATMULS |= {"tensordot", "__matmul__", "baddbmm_", "addmm_", _WHOLE_LAYER}
# Those through which keys and values are repeated, and batches merged with heads.
_REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "contiguous", "transpose", "permute", "getattr"),
    *("expand", "expand_as", "repeat", "repeat_interleave", "unsqueeze", "clone", "to", "float"),
}

_BLOCKED = "a custom op, a hook, a DTensor or a write hidden from autograd is in the way"

# Dynamo's graph names one by its position, so that equal layers stay equal.
_FOUND: list[Attention] = []


def attend(unfused: torch.Tensor, found: int, *inputs: Any) -> torch.Tensor:
    """Tracing drops the work that only `unfused` needs. A graph that runs in PyTorch keeps it."""
    return _FOUND[found](*inputs) if core.is_fake(unfused) else unfused


def fuse(module: fx.GraphModule) -> list[Fallback]:
    """A pass over Dynamo's graph. It gives each softmax between matmuls that it leaves, and why."""
    if not any(map(_is_softmax, key.nodes_of(module))):
        return []
    graph, unfused = _Graph(module), []
    for end, (softmax, path) in graph.find_ends().items():
        place = Location("", *core.source_line(softmax), core.module_of(softmax))
        if dtensor.is_context_parallel():
            warn(
                f"the attention at {place} sees only this rank's keys, as it does in PyTorch: "
                "context_parallel spreads only SDPA and flex_attention. Use one of those, or "
                "TrainingStep's context_group",
                Fallback("softmax", "", place),
            )
        try:
            graph.fuse(end, softmax, path)
        except Unfusable as reason:
            unfused.append(Fallback("softmax", str(reason), place))
    for each in module.modules():
        if isinstance(each, fx.GraphModule):
            each.recompile()
    return unfused


def _is_softmax(node: fx.Node) -> bool:
    name = name_of(node) if node.op.startswith("call") else ""
    if name == _WHOLE_LAYER:  # Without weights it calls SDPA.
        return bool(node.kwargs.get("need_weights", tuple(node.args[15:16]) != (False,)))
    return name in _SOFTMAXES and (name != "exp" or "sum" in map(name_of, node.users))


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [x for x in core.leaves(dynamo.example_of(node)) if isinstance(x, torch.Tensor)]


def _count(node: fx.Node) -> int:
    return max((core.hint_of(x.numel()) for x in _tensors(node)), default=0)


def _symbols_of(node: fx.Node) -> set[Any]:
    parts = tracing.flatten([dynamo.example_of(node)])
    sizes = (n for x in parts for n in (x.shape if torch.is_tensor(x) else [x]))
    return {
        s
        for n in sizes
        if isinstance(n, torch.SymInt)
        for s in sympy.sympify(size_of(n)).free_symbols
    }


def _memory_of(node: Any) -> Any:
    example = dynamo.example_of(node.args[0] if name_of(node) == "setitem" else node)
    return core.storage_of(example) if dynamo.is_plain_example(example) else None


def _is_random(node: fx.Node) -> bool:
    op = getattr(torch.ops.aten, name_of(node), None) if node.op.startswith("call") else None
    return any(core.is_random(getattr(op, name)) for name in getattr(op, "overloads", list)())


class _Graph:
    """Dynamo's graph, with the bodies of its checkpoints in their places."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._modes: dict[fx.Node, Modes] = {}  # in the order in which the nodes run
        self._callers: dict[fx.Graph, fx.Node] = {}
        self._outer: dict[fx.Node, fx.Node] = {}  # the argument for a body's placeholder
        self._inner: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        devices = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
        casts = tuple((device, torch.get_autocast_dtype(device)) for device in devices)
        self._add(module.graph, Modes(torch.is_grad_enabled(), casts))
        self._order = {node: position for position, node in enumerate(self._modes)}
        self._aliases: dict[Any, list[fx.Node]] = defaultdict(list)
        for node in self._modes.keys() - self._outer:
            self._aliases[_memory_of(node)].append(node)
        given = ((dynamo.example_of(n), n) for n in module.graph.find_nodes(op="placeholder"))
        self._symbols = {size_of(x): node for x, node in given if isinstance(x, torch.SymInt)}
        self._fused: set[fx.Node] = set()
        self._known: dict[str, int | Unfusable] = {}

    def _add(self, graph: fx.Graph, modes: Modes) -> None:
        for node in graph.nodes:
            if dynamo.sets_grad_mode(node):
                modes = modes._replace(has_gradients=bool(node.args[0]))
            elif node.target is attention.ENTER_AUTOCAST:
                modes = modes._replace(autocasts=(*modes.autocasts, node.args))
            elif node.target is attention.EXIT_AUTOCAST:
                modes = modes._replace(autocasts=modes.autocasts[:-1])
            elif node.target is attention.CHECKPOINT:
                body = core.attribute_of(node.args[0]).graph
                self._callers[body] = node
                for inner, outer in zip(body.find_nodes(op="placeholder"), node.args[1:]):
                    self._outer[inner] = outer
                    self._inner[outer].append(inner)
                self._add(body, modes)
            self._modes[node] = modes

    def _origin(self, node: fx.Node) -> fx.Node:
        return self._origin(self._outer[node]) if node in self._outer else node

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        return list(map(self._origin, node.all_input_nodes))

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        for user in node.users:
            if user.op == "output" and user.graph in self._callers:
                results = self._callers[user.graph].users
                yield from (r for r in results if user.args[0][r.args[1]] is node)  # type: ignore[index]
            elif user.target is not attention.CHECKPOINT:
                yield user
        for inner in self._inner[node]:
            yield from self._readers(inner)

    def _follows_a_matmul(self, softmax: fx.Node) -> bool:
        """By way of tensors that have about as many elements as it does."""
        seen, waiting = set[fx.Node](), [softmax]
        while waiting:
            node = waiting.pop()
            if name_of(node) in _MATMULS:
                return True
            nearby = {*self._sources(node), *self._written_aliases(node, softmax)} - seen
            seen |= nearby
            waiting += [each for each in nearby if 2 * _count(each) >= _count(softmax)]
        return False

    def find_ends(self) -> dict[fx.Node, tuple[fx.Node, set[fx.Node]]]:
        """Each matmul that takes a softmax's result, that softmax, and the nodes on the way."""
        ends: dict[fx.Node, tuple[fx.Node, set[fx.Node]]] = {}
        for softmax in filter(self._follows_a_matmul, filter(_is_softmax, self._modes)):
            path, waiting = {softmax}, [softmax]
            while waiting:
                node = waiting.pop()
                for user in set(self._readers(node)) - path:
                    is_layer = name_of(node) == _WHOLE_LAYER
                    if user.args[1:] == (0,) if is_layer else name_of(user) in _MATMULS:
                        ends.setdefault(user, (softmax, set()))[1].update(path)
                    elif not is_layer and _may_be_weights(user, node):
                        path.add(user)
                        waiting.append(user)
        return dict(sorted(ends.items(), key=lambda item: self._order[item[0]]))

    def _written_aliases(self, node: fx.Node, end: fx.Node) -> list[fx.Node]:
        """All that share its memory before `end`, if that is ever written."""
        aliases = self._aliases[memory] if (memory := _memory_of(node)) else []
        if not any(core.version_of(x) for alias in aliases for x in _tensors(alias)):
            return []
        return [alias for alias in aliases if self._order[alias] < self._order[end]]

    def _can_repeat(self, node: fx.Node) -> bool:
        """Whether it is one of PyTorch's own ops on plain tensors."""
        if node not in self._order or node in self._fused or not node.op.startswith("call"):
            return False
        tensors = [x for each in (node, *node.all_input_nodes) for x in _tensors(each)]
        return (
            dynamo.is_local_op(node)
            and not isinstance(dynamo.example_of(node), core.SYMBOLIC)
            and all(map(dynamo.is_plain_example, tensors))
            and "attention" not in name_of(node).removeprefix(_WHOLE_LAYER)
            and not core.changes_shape_in_place(node)
        )

    def _hides_a_write(self, node: Any, aliases: list[fx.Node]) -> bool:
        """From autograd, as `scores.data.clamp_()` does."""
        writes = name_of(node).endswith("_") or name_of(node) in ("setitem", "iadd", "isub", "imul")
        learns = lambda each: any(x.requires_grad for x in _tensors(each))
        is_seen = writes and self._modes[node].has_gradients and learns(node.args[0])
        return writes and not is_seen and any(map(learns, aliases))

    def _gather(self, end: fx.Node, path: set[fx.Node], stops: set[fx.Node]) -> list[fx.Node]:
        """`end` and its ancestors, as far back as the operands of the nearest matmuls."""
        steps, waiting = set[fx.Node](), [(end, False)]
        while waiting:
            node, is_operand = waiting.pop()
            aliases = [] if node is end else self._written_aliases(node, end)
            if node in steps or (is_operand and (aliases or not _rearranges(node))):
                continue
            group = aliases or [node]
            if all(self._can_repeat(each) and each not in stops for each in group) and not any(
                self._hides_a_write(each, aliases) for each in aliases
            ):
                steps.update(group)
                for each in group:
                    name, sources = name_of(each), self._sources(each)
                    for source in reversed(sources):
                        is_bias = "add" in name and source is sources[0]
                        is_factor = name in _MATMULS and not is_bias and source not in path
                        waiting.append((source, is_operand or is_factor))
        return sorted(steps, key=self._order.__getitem__)

    def _is_needed(self, node: fx.Node, steps: list[fx.Node]) -> bool:
        """Whether it reaches an output or an effect by other than `steps`. Sizes do not count."""
        seen, waiting = set(steps), list(self._readers(node))
        while waiting:
            user = waiting.pop()
            if user in seen or isinstance(dynamo.example_of(user), (*core.SYMBOLIC, torch.Size)):
                continue
            seen.add(user)
            is_pure = self._can_repeat(user) and not self._written_aliases(user, user)
            if not is_pure and user.target is not operator.getitem:
                return True
            waiting += self._readers(user)
        return False

    def _excerpt(self, end: fx.Node, softmax: fx.Node, path: set[fx.Node]) -> list[fx.Node]:
        """Its steps are computed again. So it leaves out any matmul or draw that others need."""
        stops: set[fx.Node] = set()
        while True:
            steps, costly = self._gather(end, path, stops), set[fx.Node]()
            for node in steps:
                sources = [*self._sources(node), *self._written_aliases(node, node)]
                if name_of(node) in _MATMULS or _is_random(node) or not costly.isdisjoint(sources):
                    costly.update([node, *self._written_aliases(node, end)])
            shared = {node for node in costly - {end} if self._is_needed(node, steps)}
            if shared & path or (name_of(softmax) == _WHOLE_LAYER and shared):
                raise Unfusable("its result is returned, or read elsewhere")
            if softmax not in steps:
                raise Unfusable(_BLOCKED)
            if stops and softmax not in costly:
                raise Unfusable("its scores are returned, or read elsewhere")
            if not shared:
                return steps
            stops |= shared

    def fuse(self, end: Any, softmax: fx.Node, path: set[fx.Node]) -> None:
        steps = self._excerpt(end, softmax, path)
        if name_of(softmax) != _WHOLE_LAYER and sum(name_of(n) in _MATMULS for n in steps) < 2:
            raise Unfusable(_BLOCKED)
        # A tensor that is written is an input once for each step that reads it.
        inputs: dict[Any, fx.Node] = {}
        for node in steps:
            for argument, source in zip(node.all_input_nodes, self._sources(node)):
                if source not in steps:
                    inputs[(node, source) if self._written_aliases(source, end) else source] = (
                        argument
                    )
        # A trace can rebuild a size such as `s0 - 1` only from its symbols.
        used = set().union(*map(_symbols_of, (*inputs.values(), *steps)))
        for symbol, node in self._symbols.items():
            if symbol in used:
                inputs.setdefault(node, node)
        found = self._analyse(steps, inputs, end)
        operands = [self._fetch(name, argument, end.graph) for name, argument in inputs.items()]
        with end.graph.inserting_after(end):
            fused = end.graph.call_function(attend, (end, found, *operands))
        fused.meta = {**end.meta, "stack_trace": softmax.meta.get("stack_trace")}
        end.replace_all_uses_with(fused, lambda user: user is not fused)
        self._fused.add(end)

    def _analyse(self, steps: list[fx.Node], inputs: dict[Any, fx.Node], end: fx.Node) -> int:
        """Equal excerpts, such as those of equal layers, are traced once."""
        examples = list(map(dynamo.example_of, inputs.values()))
        numbers = {name: number for number, name in enumerate((*inputs, *steps))}
        ignores_gradients = not self._modes[end].has_gradients
        program = []

        def read(reader: fx.Node, argument: fx.Node) -> Any:
            source = self._origin(argument)
            return tracing.Read(numbers.get((reader, source), numbers.get(source)))

        for node in steps:
            modes = self._modes[node]
            modes = modes._replace(has_gradients=modes.has_gradients or ignores_gradients)
            arguments = fx.node.map_arg((node.args, node.kwargs), functools.partial(read, node))
            program.append(tracing.Step(node.op, node.target, *arguments, modes))
        layouts = [
            key.describe_layout(x) if torch.is_tensor(x) else x for x in tracing.flatten(examples)
        ]
        text = repr((program, layouts))
        if text not in self._known:
            try:
                _FOUND.append(Attention(tracing.trace(program, examples)))
                self._known[text] = len(_FOUND) - 1
            except Unfusable as reason:
                self._known[text] = reason
            except Exception as error:  # The model is right as it was written.
                cause = str(error).partition("\n")[0]
                self._known[text] = Unfusable(f"tracing it raised {type(error).__name__}: {cause}")
        if isinstance(found := self._known[text], Unfusable):
            raise found
        return found

    def _fetch(self, name: Any, node: fx.Node, graph: fx.Graph) -> fx.Node:
        """An input's value as a node of `graph`, which may be the body of a checkpoint."""
        if isinstance(name, tuple):
            with node.graph.inserting_before(name[0]):
                source, node = node, node.graph.call_method("clone", (node,))
            dynamo.set_example(node, dynamo.example_of(source).clone())
        if node.graph is graph:
            return node
        call = self._callers[graph]
        call.args = *call.args, self._fetch(None, node, call.graph)
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            inner = graph.placeholder(f"read_{len(call.args)}")
        dynamo.set_example(inner, dynamo.example_of(node))
        return inner


def _rearranges(node: Any) -> bool:
    if node.target is operator.getitem:
        indices = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        return None in indices and all(index in (None, ..., slice(None)) for index in indices)
    return name_of(node) in _REARRANGEMENTS


def _may_be_weights(user: fx.Node, node: fx.Node) -> bool:
    """Rather than a router's choice, a statistic, or a gated activation."""
    count, before = _count(user), _count(node)
    if not (count and before):
        return False
    shrinks = name_of(user) in ("getitem", "chunk", "split", "unbind", "select", "narrow", "mean")
    return count == before or (shrinks if count < before else _rearranges(user))
