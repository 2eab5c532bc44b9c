"""PyTorch's private names for graphs, ops and fake tensors."""

from __future__ import annotations

import functools
import operator
import re
import sysconfig
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, function, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any, whole: type) -> Any:
    """An instance of `whole` counts as a leaf."""
    return _pytree.tree_map(function, tree, is_leaf=lambda value: isinstance(value, whole))


def functional_overloads(target: Any) -> list[Any]:
    """An op's overloads that write to none of their arguments; anything else stands for itself."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return [target]
    overloads = (getattr(target, name) for name in target.overloads())
    return [overload for overload in overloads if not overload._schema.is_mutable]


def returns_one_tensor(overload: Any) -> bool:
    return [str(result.type) for result in overload._schema.returns] == ["Tensor"]


def op_name(target: Any) -> str:
    """Such as "aten.convolution"."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return getattr(target, "__name__", str(target))


def is_grouped_matmul(target: Any) -> bool:
    """Of a node in Dynamo's graph. Transformers has an op of its own for most dtypes."""
    name = str(getattr(target, "overloadpacket", target))
    stock = torch._grouped_mm, torch.nn.functional.grouped_mm
    return target in stock or name in ("aten._grouped_mm", "transformers.grouped_mm_fallback")


def changes_shape_in_place(node: fx.Node) -> bool:
    """Of a node in Dynamo's graph, such as `x.unsqueeze_(0)`."""
    name = op_name(node.target).removeprefix("aten.")
    op = getattr(torch.ops.aten, name, None) if name[-1:] == "_" and name[-2:] != "__" else None
    overloads = (getattr(op, overload) for overload in op.overloads()) if op else ()
    return any(torch.Tag.inplace_view in each.tags for each in overloads)


def is_random(target: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_ordered(target: Any) -> bool:
    """Whether it may communicate, or have another effect that keeps its place among the others."""
    namespace = getattr(target, "namespace", "")
    return is_higher_order(target) or namespace.startswith(("_c10d_functional", "_dtensor"))


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Equal for tensors, real or fake, that are views of the same memory."""
    return StorageWeakRef(tensor.untyped_storage())


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's shard, or else the tensor."""
    return getattr(tensor, "_local_tensor", tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether it is dense, and of no subclass that gives ops another meaning."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided


def is_fake(tensor: torch.Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(tensor)


def expression_of(value: Any) -> Any:
    """A symbolic number as a sympy expression, or as a plain number if it is constant."""
    if not isinstance(value, SYMBOLIC):
        return value
    expression = value.node.expr
    return expression if expression.free_symbols else value.node.pytype(expression)


def hint_of(value: Any) -> Any:
    """What a symbolic number was while tracing, or a guess if data gives it. It adds no guard."""
    if not isinstance(value, SYMBOLIC):
        return value
    if value.node.hint is not None:
        return value.node.hint
    guards, expression = guards_of(value), value.node.expr

    def guess(symbol: Any) -> Any:
        bounds = guards.var_to_range[symbol]
        traced = guards.backed_var_to_val.get(symbol)
        return (
            min(max(sympy.Integer(256), bounds.lower), bounds.upper) if traced is None else traced
        )

    return value.node.pytype(expression.xreplace({s: guess(s) for s in expression.free_symbols}))


def least_value(value: torch.SymInt, symbol: Any) -> float:
    """The lower bound that Dynamo's guards enforce on one of `value`'s symbols."""
    return float(guards_of(value).bound_sympy(symbol).lower)


def guards_of(value: Any) -> Any:
    return value.node.shape_env


def conditions_of(guards: Any) -> list[Any]:
    """All that tracing has assumed of the symbols, as sympy conditions."""
    conditions = [guard.expr for guard in guards.guards if not _only_picks_a_layout(guard)]
    conditions += [
        check.expr for checks in guards.deferred_runtime_asserts.values() for check in checks
    ]
    conditions = [guards.replace(condition) for condition in conditions]
    for symbol, bounds in guards.var_to_range.items():
        # sympy would take a size for positive, and so call the first of these true.
        if isinstance(bounds.lower, sympy.Integer) and bounds.lower > 0:
            conditions.append(sympy.Ge(symbol, bounds.lower, evaluate=False))
        if isinstance(bounds.upper, sympy.Integer):
            conditions.append(sympy.Le(symbol, bounds.upper))
    return conditions


def _only_picks_a_layout(guard: Any) -> bool:
    """Ops ask whether a size is 1 to choose strides, or to spare a copy or a broadcast. Their
    values are the same either way. Those of a branch in Python may not be."""
    is_branch = getattr(guard.sloc.framework_loc, "name", "") == "evaluate_expr"
    above_one = {s: sympy.Dummy(integer=True, positive=True) + 1 for s in guard.expr.free_symbols}
    return (
        isinstance(guard.expr, sympy.Ne)
        and not is_branch
        and guard.expr.xreplace(above_one) is sympy.true
    )


def is_guaranteed(guards: Any, condition: Any) -> bool:
    """Whether Dynamo's guards imply a sympy condition. Asking adds no guard."""
    return bool(guards._maybe_evaluate_static(condition))


def is_always_one(size: Any) -> bool:
    """Whether Dynamo has a guard that a size, such as `n // 4`, is 1. Asking adds none."""
    if not isinstance(size, torch.SymInt) or hint_of(size) != 1:
        return hint_of(size) == 1
    guards = guards_of(size)
    condition, facts = sympy.Eq(size.node.expr, 1), guards.get_axioms()
    return bool(guards._maybe_evaluate_static(condition, axioms=facts))


def floor_div(size: Any, divisor: Any) -> Any:
    return (
        size // divisor
        if isinstance(size, int) and isinstance(divisor, int)
        else FloorDiv(size, divisor)
    )


def attribute_of(node: fx.Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def fake_of(node: fx.Node) -> Any:
    """What a node of an ATen graph gave while tracing."""
    return attribute_of(node) if node.op == "get_attr" else node.meta.get("val")


def base_of(node: fx.Node) -> fx.Node:
    """The node that made the memory which `node` is a view of; itself if it is no view."""
    while node.op == "call_function":
        source = node.args[0] if node.args else None
        if node.target is operator.getitem and isinstance(source, fx.Node) and source.args:
            source = source.args[0]
        fake = fake_of(source) if isinstance(source, fx.Node) else None
        if not isinstance(fake, torch.Tensor) or storage_of(fake) != storage_of(fake_of(node)):
            break
        assert isinstance(source, fx.Node)
        node = source
    return node


def wrapped_op(node: fx.Node) -> Any:
    """The op that a wrapper such as `auto_functionalized` runs, or else the node's own."""
    inner = [argument for argument in node.args if isinstance(argument, torch._ops.OpOverload)]
    return inner[0] if inner else node.target


def without_autocast() -> Any:
    return torch._C._DisableAutocast()


def process_group(name: str) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def symbols_from_data(value: Any) -> set[Any]:
    """Those in a fake value's numbers and sizes that only running the graph can tell."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    fakes = (leaf for leaf in leaves(value) if isinstance(leaf, (torch.Tensor, *SYMBOLIC)))
    return {symbol for fake in fakes for symbol in free_unbacked_symbols(fake)}


# For each op that can be asked for a sparse gradient: that argument's name, and its position.
_SPARSE_OPTIONS: dict[Any, tuple[str, int]] = {
    torch.nn.functional.embedding: ("sparse", 6),
    torch.nn.functional.embedding_bag: ("sparse", 7),
    torch.embedding: ("sparse", 4),
    torch.embedding_bag: ("sparse", 5),
    torch.gather: ("sparse_grad", 3),
    "gather": ("sparse_grad", 3),
}


def is_sparse(node: fx.Node) -> bool:
    """Whether a node of Dynamo's graph gives a sparse tensor, or a sparse gradient."""
    name, position = _SPARSE_OPTIONS.get(node.target, ("", len(node.args)))
    asked = node.kwargs.get(name) or any(node.args[position : position + 1])
    results = [x for x in leaves(node.meta.get("example_value")) if isinstance(x, torch.Tensor)]
    is_stored = any("sparse" in str(result.layout) for result in results)
    return is_stored or bool(asked and any(result.requires_grad for result in results))


_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = torch.__path__[0] + "/"


def source_line(node: fx.Node) -> tuple[str, int]:
    """The innermost line outside PyTorch that made the node, or failing that the innermost."""
    return _line_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _line_in(stack: str) -> tuple[str, int]:
    return innermost_user_line([(file, int(line)) for file, line in _FRAME.findall(stack)])


def module_of(node: fx.Node) -> str:
    """The innermost module that made the node or its forward twin, such as "layers.3.mlp"."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return _dotted(next(reversed(stack.values()), ("",))[0])


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    """`path` is spelled as code, such as L['model']._modules['layers'][3].mlp."""
    words = [word for word in re.findall(r"\w+", path) if word not in ("getattr", "_modules")]
    if "cell_contents" in words:  # A function has the model in its closure.
        words = words[len(words) - 2 - words[::-1].index("cell_contents") :]
    return ".".join(words[2:])


def set_origin(node: fx.Node, line: tuple[str, int], module: str) -> None:
    """Sets the source line and the module that a node is reported to come from."""
    node.meta["stack_trace"] = 'File "{}", line {}'.format(*line) if line[0] else None
    node.meta["nn_module_stack"] = {"": (f"L['model'].{module}",)}


def innermost_user_line(frames: list[tuple[str, int]]) -> tuple[str, int]:
    own = __file__.removesuffix("_torch/core.py")
    frames = [frame for frame in frames if not frame[0].startswith(own)]
    outside = [frame for frame in frames if not frame[0].startswith(_TORCH_FOLDER)]
    return (outside or frames or [("", 0)])[-1]


def library_of(file: str) -> str:
    """The installed package that has this file, or "" for the user's own code."""
    found = re.search(r"/(?:site|dist)-packages/([^/]+)", file)
    return found[1] if found else "Python" if file.startswith(_STANDARD_LIBRARY) else ""


def headline(report: str) -> str:
    """Of Dynamo's report of a graph break: its kind, and any words of the code that caused it."""
    kind = report.strip().partition("\n")[0]
    said = re.search(r"raised exception (.+)|\(reason: (?!None)(.+)\)", report)
    return f"{kind}: {said[1] or said[2]}" if said else kind


# Whether the running backward pass may be run again, as with `retain_graph=True`.
keeps_graph: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def fake_mode_of(tree: Any) -> Any:
    """The mode of the fake tensors in `tree`, or else the one that is active, or else None."""
    from torch._guards import detect_fake_mode

    return detect_fake_mode(leaves(tree))


def fakes_like(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """With the same strides, and no memory in common."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]
    with torch._subclasses.FakeTensorMode():
        return [torch.empty_strided(*sizes, dtype=d, device=at) for *sizes, d, at in layouts]


def real_tensors() -> Any:
    """A context in which new tensors are real, whatever mode is active."""
    return _disable_current_modes()


def matcher_of(tensors: Iterable[torch.Tensor]) -> Callable[..., bool]:
    """Tells in one call whether other tensors have the types, devices and layouts of these.

    It refuses a tensor that is given twice.
    """
    guards: Any = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


# As `torch.empty_strided`, with the dtype third, in a third of the time.
empty_on_cpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def takes_list(function: Any) -> Any:
    """Tells AOTAutograd to pass one list of arguments, which the callee may clear.

    Its wrappers copy only an instance's attributes, so a class cannot say this.
    """
    function._boxed_call = True
    return function


def keep_in_order(op: Any) -> None:
    """Tracing then never drops, merges, repeats or reorders calls of the custom op."""
    from torch._library.effects import EffectType

    op.register_effect(EffectType.ORDERED)


def ordered_call() -> Any:
    """The node that wraps such a call in an ATen graph: `(token, op, *args) -> (token, ...)`."""
    from torch._higher_order_ops.effects import with_effects

    return with_effects


def version_of(tensor: torch.Tensor) -> int:
    """Changes when the tensor is written to."""
    return 0 if tensor.is_inference() else tensor._version
