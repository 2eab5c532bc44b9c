"""Finds the part of a GPU's graph that must run on the CPU.

A module runs on one device. Work on CPU tensors that only feeds the GPU is simply done there. But
a result that is needed on the CPU would have to be copied back, and the host would wait for that.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from .._torch import core
from .random import SEEDS
from .registry import LOWERINGS


def host_nodes(graph: fx.Graph) -> set[fx.Node]:
    """All that follows from CPU tensors alone; or nothing, if no such result is needed there."""
    found: set[fx.Node] = set()
    for node in graph.nodes:
        if node.op != "call_function" or not is_on_cpu(node) or core.is_ordered(node.target):
            continue
        inputs = filter(_tensors, node.all_input_nodes)
        if all(x in found or (x.op != "call_function" and is_on_cpu(x)) for x in inputs):
            found.add(node)
    needed = any(not _compiles(other) for node in found for other in (node, *node.users))
    return found if needed else set()


def is_on_cpu(node: fx.Node) -> bool:
    tensors = _tensors(node)
    return bool(tensors) and all(tensor.is_cpu for tensor in tensors)


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in core.leaves(core.fake_of(node)) if isinstance(leaf, torch.Tensor)]


def _compiles(node: fx.Node) -> bool:
    is_number = node.op == "call_function" and isinstance(core.fake_of(node), core.SYMBOLIC)
    return is_number or node.target in LOWERINGS or node.target in (operator.getitem, SEEDS)
