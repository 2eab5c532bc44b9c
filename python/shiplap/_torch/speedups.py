"""The patches of PyTorch that only save time, each with its reason. None changes a result."""

from __future__ import annotations

import builtins
import contextlib
import logging
import operator
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import guards, output_graph, source, symbolic_convert, utils
from torch._functorch import compile_utils, partitioners
from torch._functorch._aot_autograd import graph_compile
from torch._logging._internal import trace_log
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.overrides import has_torch_function_unary

from . import core, dynamo


@contextlib.contextmanager
def for_dynamo() -> Iterator[None]:
    """For one compile, inside the context of a `frames.Gate`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_sizes_read_quickly())
        # It makes a module of the graph only to hand it to a pass.
        stack.enter_context(_code_on_demand(output_graph.FakeRootModule))
        # For its logs, it tokenizes each source file, and flushes the processor's caches to time
        # the guards.
        logs = symbolic_convert.trace_call_log, symbolic_convert.trace_source_log, guards.guards_log
        if not _is_logged(*logs):
            stack.enter_context(_skipped(symbolic_convert, "get_funcname", None))
            stack.enter_context(_skipped(guards, "profile_guard_manager", 0.0))
        yield


@contextlib.contextmanager
def for_aot_autograd() -> Iterator[None]:
    """For one graph."""
    with contextlib.ExitStack() as stack:
        # Its graphs are lowered, and never run.
        stack.enter_context(_code_on_demand(fx.GraphModule))
        stack.enter_context(_on_this_thread(partitioners, "fx_graph_cse", _merge_equal_nodes))
        # It prints each graph for its logs, even if they are off.
        if not _is_logged(graph_compile.aot_graphs_log, graph_compile.aot_joint_log):
            stack.enter_context(_skipped(graph_compile, "_log_inference_graph", None))
            stack.enter_context(_skipped(graph_compile, "_log_joint_graph", None))
            stack.enter_context(_skipped(graph_compile, "_log_fw_bw_graphs", (None, None)))
        yield


def _is_logged(*logs: logging.Logger) -> bool:
    # Without TORCH_TRACE, that log's handler has no folder.
    is_traced = any(getattr(handler, "root_dir", True) for handler in trace_log.handlers)
    return is_traced or any(log.isEnabledFor(logging.INFO) for log in logs)


def _on_this_thread(module: types.ModuleType, name: str, replacement: Callable[..., Any]) -> Any:
    stock, thread = getattr(module, name), threading.get_ident()

    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else stock)(*args, **kwargs)

    return mock.patch.object(module, name, call)


def _skipped(module: types.ModuleType, name: str, result: Any) -> Any:
    return _on_this_thread(module, name, lambda *_, **__: result)


def _code_on_demand(root_type: type) -> Any:
    """A graph module that this thread makes, from such a root, has no code until it is called."""
    stock, thread = fx.GraphModule.__new__, threading.get_ident()

    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        is_ours = threading.get_ident() == thread and args and isinstance(args[0], root_type)
        return stock(_LazyGraphModule if is_ours and kind is fx.GraphModule else kind)

    return mock.patch.object(fx.GraphModule, "__new__", staticmethod(new))


@dynamo.never_a_frame
def _read_size(x: torch.Tensor, dim: int) -> int:
    return utils.call_size(x, dim) if has_torch_function_unary(x) else x.size(dim)


def _sizes_read_quickly() -> Any:
    """A compiled frame turns Dynamo off to read each symbolic size, which takes a microsecond.
    Only a `__torch_function__` needs that."""
    stock = source.TensorPropertySource.reconstruct

    def reconstruct(size: Any, codegen: Any) -> None:
        if size.prop is not source.TensorProperty.SIZE:
            return stock(size, codegen)
        codegen.add_push_null(lambda: codegen.load_import_from(__name__, _read_size.__name__))
        codegen(size.base)
        codegen.append_output(codegen.create_load_const(size.idx))
        codegen.call_function(2, False)

    return mock.patch.object(source.TensorPropertySource, "reconstruct", reconstruct)


def _merge_equal_nodes(graph: fx.Graph, **options: Any) -> fx.Graph:
    """PyTorch's pass imports most of Inductor, which takes half a second, only to ask whether a
    write lies between two nodes. In a graph that writes nothing, the answer is known."""
    stock = compile_utils.fx_graph_cse
    if any(map(_may_write, graph.nodes)):
        return stock(graph, **options)
    answers = types.SimpleNamespace(
        compute_mutation_region_ids=lambda _: None, same_mutation_regions=lambda *_: True
    )

    def load(name: str, *rest: Any) -> Any:
        return answers if name == "torch._inductor.pattern_matcher" else __import__(name, *rest)

    names = {**stock.__globals__, "__builtins__": {**vars(builtins), "__import__": load}}
    return types.FunctionType(stock.__code__, names, argdefs=stock.__defaults__)(graph, **options)


def _may_write(node: fx.Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._schema.is_mutable
    is_bookkeeping = node.target is operator.getitem or isinstance(
        core.fake_of(node), core.SYMBOLIC
    )
    return node.op.startswith("call") and not is_bookkeeping
