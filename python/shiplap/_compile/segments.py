"""Cuts Dynamo's graph at each op that takes a size or a number from a tensor's elements.

A module's sizes are fixed before it runs. So PyTorch runs such an op, and to the segment after it
the new size is a symbol like any other.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from .._torch import core, dynamo

# A segment, its inputs while tracing, and the op for which it runs in PyTorch if it does.
Prepare = Callable[[fx.GraphModule, list[Any], fx.Node | None], Callable[..., Any]]

_CHECKS = ("_assert_scalar", "_check", "sym_constrain_range")


def find_readers(graph: fx.GraphModule) -> list[fx.Node]:
    """The nodes whose results have a symbol that nothing before them has."""
    known: set[Any] = set()
    readers = []
    for node in graph.graph.nodes:
        symbols = core.symbols_from_data(dynamo.example_of(node))
        if node.op != "placeholder" and symbols - known:
            readers.append(node)
        known |= symbols
    return readers


def can_cut(graph: fx.GraphModule) -> bool:
    """An example shows a tensor's last shape, which must also be the one that it had at a cut."""
    return not any(map(core.changes_shape_in_place, graph.graph.nodes))


def compose(
    graph: fx.GraphModule, inputs: Sequence[Any], readers: Sequence[fx.Node], prepare: Prepare
) -> Callable[..., Any]:
    """What runs the graph's segments, each as `prepare` makes it."""
    numbers: dict[fx.Node, int] = {}
    causes: list[fx.Node | None] = [None]
    for node in graph.graph.nodes:
        if node in readers:
            causes.append(node)
        elif causes[-1] and _computes(node):
            causes.append(None)
        numbers[node] = len(causes) - 1
    root = split_module(graph, graph, numbers.__getitem__, keep_original_order=True)
    given = dict(zip(root.graph.find_nodes(op="placeholder"), inputs))
    for call in root.graph.find_nodes(op="call_module"):
        segment: Any = root.get_submodule(call.target)
        ports = zip(call.args, segment.graph.find_nodes(op="placeholder"))
        examples = [given[x] if x in given else dynamo.stand_in_for(port) for x, port in ports]
        cause = causes[int(call.target.removeprefix("submod_"))]
        run = _prepared(segment, examples, cause, prepare)
        call.op, call.target = "call_function", run
    root.recompile()
    return root.forward


def _computes(node: fx.Node) -> bool:
    """Others only take a result apart, or work on its sizes."""
    example = dynamo.example_of(node)
    source = dynamo.example_of(node.args[0]) if node.target is operator.getitem else None  # type: ignore[arg-type]
    is_bookkeeping = isinstance(example, (*core.SYMBOLIC, torch.Size, int, float))
    is_check = core.op_name(node.target).removeprefix("aten.").startswith(_CHECKS)
    return not (is_bookkeeping or is_check or isinstance(source, tuple | list))


def _prepared(
    segment: fx.GraphModule, examples: list[Any], cause: fx.Node | None, prepare: Prepare
) -> Callable[..., Any]:
    """The root expects a single result bare, whereas AOTAutograd gives only tuples."""
    output = segment.graph.output_node()
    is_bare = not isinstance(output.args[0], tuple | list)
    if is_bare:
        output.args = ((output.args[0],),)
        segment.recompile()
    run = prepare(segment, examples, cause)

    def run_segment(*args: Any) -> Any:
        return run(*args)[0] if is_bare else run(*args)

    return run_segment
