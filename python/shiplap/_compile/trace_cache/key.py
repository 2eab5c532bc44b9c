"""Describes all that decides how Dynamo's graph is traced, apart from where its source lines lie.

A graph has no description if its trace would run code that is neither PyTorch's nor Shiplap's,
since that code may have changed.
"""

from __future__ import annotations

import enum
import functools
import hashlib
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ..._torch import core, dtensor, dynamo, traces

Line = tuple[str, int]

_PACKAGE = Path(__file__).parents[2]
_FOLDERS = f"{_PACKAGE}/", f"{torch.__path__[0]}/"
_MODULES = "torch", "shiplap", "_operator", "math", "builtins"
_NAMESPACES = "aten.", "prims.", "shiplap"
# All that these run is in their subgraphs.
_HIGHER_ORDER = "tag_activation_checkpoint", "autograd_function_apply", "flex_attention", "shiplap"
_BUILT_IN = types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType
_CONSTANTS = (
    *(bool, int, float, complex, str, type(None), type(...)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


class Unknown(Exception):
    """Something in the graph has no description."""


def _modules(graph: fx.GraphModule) -> list[fx.GraphModule]:
    return [module for module in graph.modules() if isinstance(module, fx.GraphModule)]


def nodes_of(graph: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for module in _modules(graph) for node in module.graph.nodes)


def source_lines(graph: fx.GraphModule) -> list[Line]:
    return list(dict.fromkeys(map(core.source_line, nodes_of(graph))))


def describe(graph: fx.GraphModule, inputs: Sequence[Any], lines: Sequence[Line]) -> str | None:
    state = traces.global_state()
    if state is None or traces.has_overridden_ops() or dtensor.is_context_parallel():
        return None
    numbers = {node: number for number, node in enumerate(nodes_of(graph))}
    places = {line: number for number, line in enumerate(lines)}
    examples = map(dynamo.example_of, graph.graph.find_nodes(op="placeholder"))
    storages: dict[Any, int] = {}
    try:
        functions = _functions_of_torch()
        given = [_input(example, real, storages) for example, real in zip(examples, inputs)]
        nodes = [
            (describe_node(node, numbers), places[core.source_line(node)], core.module_of(node))
            for node in numbers
        ]
    except Unknown:
        return None
    subgraphs = [name for name, _ in graph.named_modules()]
    return repr((_code(), functions, state, given, subgraphs, nodes))


def describe_node(node: fx.Node, numbers: Mapping[fx.Node, Any]) -> tuple[Any, ...]:
    """`numbers` stand for the nodes that it reads."""
    arguments = _argument((node.args, node.kwargs, node.meta.get("custom")), numbers)
    return node.op, _target(node), arguments, str(node.meta.get("recompute"))


@functools.cache
def _code() -> str:
    digest = hashlib.sha256(f"{sys.version} {torch.__version__}".encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _functions_of_torch() -> str:
    """A function in the graph, such as that of `nn.MultiheadAttention`, finds others by name when
    it is traced, and a program may have patched those."""
    functions = [(name, x) for name, x in traces.functions_of_torch() if callable(x)]
    return str(sorted((name, _origin(function)) for name, function in functions))


def _origin(function: Any) -> str:
    if isinstance(function, types.FunctionType):
        code, inner = function.__code__, getattr(function, "__wrapped__", None)
        if not (_is_ours(function) or _is_pythons(code.co_filename)):
            raise Unknown
        return f"{function.__qualname__} {code.co_firstlineno} {inner and _origin(inner)}"
    if isinstance(function, _BUILT_IN) or traces.is_op(function):
        return f"{getattr(function, '__module__', '')}.{function.__name__}"
    if isinstance(function, type | types.GenericAlias) or type(function).__module__ == "typing":
        return ""
    raise Unknown


def _is_pythons(file: str) -> bool:
    return Path(file).parent == Path(enum.__file__).parent


def _input(example: Any, real: Any, storages: dict[Any, int]) -> Any:
    if isinstance(example, torch.SymInt):
        return str(example)
    if type(real) not in (torch.Tensor, torch.nn.Parameter) or real.layout != torch.strided:
        raise Unknown
    base = traces.base_tensor(example)
    return (
        [describe_layout(tensor) for tensor in (example, base) if tensor is not None],
        type(real).__name__,
        storages.setdefault(core.storage_of(real), len(storages)),
        storages.setdefault(id(real if base is None else traces.base_tensor(real)), len(storages)),
    )


def describe_layout(x: torch.Tensor) -> str:
    flags = x.requires_grad, x.is_leaf, x.is_neg(), x.is_conj(), x.is_inference()
    return str((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, flags))


def _target(node: fx.Node) -> str:
    target: Any = node.target
    if node.op in ("placeholder", "output"):
        return ""
    held = core.attribute_of(node) if node.op == "get_attr" else None
    if isinstance(held, fx.GraphModule) and not traces.has_own_policy(held):
        return target
    if node.op == "call_method" and _is_ours(getattr(torch.Tensor, target, None)):
        return target
    if node.op == "call_function":
        return _function(target)
    raise Unknown


def _is_ours(function: Any) -> bool:
    """A wrapper copies its function's names, but not its file."""
    code = getattr(function, "__code__", None)
    return function is not None and (code is None or code.co_filename.startswith(_FOLDERS))


def _function(target: Any) -> str:
    if traces.is_op(target):
        if str(target).startswith(_NAMESPACES) or core.is_grouped_matmul(target):
            return str(target)
    elif core.is_higher_order(target):
        if target.name().startswith(_HIGHER_ORDER):
            return target.name()
    elif _is_ours(target):
        module, name = getattr(target, "__module__", None) or "", getattr(target, "__name__", "")
        is_found = getattr(sys.modules.get(module), name, None) is target
        if is_found and module.partition(".")[0] in _MODULES:
            return f"{module}.{name}"
    raise Unknown


def _argument(value: Any, numbers: Mapping[fx.Node, Any]) -> Any:
    if isinstance(value, fx.Node):
        return ["node", numbers[value]]
    if isinstance(value, slice):
        return ["slice", _argument((value.start, value.stop, value.step), numbers)]
    if isinstance(value, dict):
        return ["dict", _argument(list(value.items()), numbers)]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *(_argument(part, numbers) for part in value)]
    if type(value) in _CONSTANTS or isinstance(value, enum.Enum):
        return value
    raise Unknown
