"""A graph that writes an input is right only for inputs that overlap as the traced ones did."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import autograd, core, dynamo


def is_beyond_tracing(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """AOTAutograd merges a written input and those that may overlap it into their base. It then
    rebuilds outputs that view them, and ops that depend on their strides, wrongly."""
    written = dynamo.written_inputs(graph)
    if any(core.is_fake(x) for group in _sharers(inputs, written) for x in group.values()):
        return True  # They come from an earlier segment, and their places are symbolic.
    overlapping = {position for position, *_ in _overlaps(inputs, written)}
    merged = {
        position
        for group in _sharers(inputs, written)
        if group.keys() & overlapping or not all(x.is_contiguous() for x in group.values())
        for position in group
    }
    placeholders = graph.graph.find_nodes(op="placeholder")
    fakes = [core.local_of(dynamo.example_of(placeholders[at])) for at in merged]
    if not all(fake.is_contiguous() for fake in fakes):
        return True
    outputs = map(dynamo.example_of, graph.graph.output_node().all_input_nodes)
    tensors = [core.local_of(x) for x in outputs if isinstance(x, torch.Tensor)]
    return any(core.storage_of(fake) == core.storage_of(x) for fake in fakes for x in tensors)


def guarded(
    run: Callable[..., Any],
    otherwise: Callable[..., Any],
    traced: Sequence[Any],
    written: Collection[int],
) -> Callable[..., Any]:
    """PyTorch has no guard for inputs that begin to overlap, nor for where they do."""
    expected = _overlaps(traced, written)
    return lambda *args: (run if _overlaps(args, written) == expected else otherwise)(*args)


def _overlaps(args: Sequence[Any], written: Collection[int]) -> set[tuple[int, int, int]]:
    """A written input, another that may share an element with it, and the bytes between them."""
    found = set()
    for tensors in _sharers(args, written):
        spans = {position: _span(tensor) for position, tensor in tensors.items()}
        for position in spans.keys() & written:
            own = spans[position]
            found |= {
                (position, other, span.start - own.start)
                for other, span in spans.items()
                if other != position and max(span.start, own.start) < min(span.stop, own.stop)
            }
    return found


def _sharers(args: Sequence[Any], written: Collection[int]) -> list[dict[int, torch.Tensor]]:
    """The groups of tensors that have one storage and a written member, each by its position."""
    groups: dict[int, dict[int, torch.Tensor]] = {}
    for position, value in enumerate(args):
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            local = core.local_of(value)
            groups.setdefault(autograd.storage_id(local), {})[position] = local
    return [group for group in groups.values() if len(group) > 1 and group.keys() & written]


def _span(tensor: torch.Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    first, width = int(tensor.storage_offset()), tensor.element_size()
    return range(first * width, (first + (last + 1 if tensor.numel() else 0)) * width)
