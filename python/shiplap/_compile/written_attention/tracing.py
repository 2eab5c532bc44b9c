"""Traces an excerpt of Dynamo's graph to ATen ops that write to nothing, and runs parts of that."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._lower.decompositions import decompositions
from ..._torch import aot, attention, core
from ..attention import gradients
from .axes import settled

aten = torch.ops.aten

_LIBRARY = torch.library.Library("shiplap_attention", "FRAGMENT")
# PyTorch's dropout has several traces, and most make a constant of the rate.
_LIBRARY.define("dropout(Tensor x, Scalar rate) -> Tensor")
DROPOUT = torch.ops.shiplap_attention.dropout.default
torch.library.register_fake(DROPOUT, lambda x, rate: torch.empty_like(x), lib=_LIBRARY)


class Modes(NamedTuple):
    """Those in which a node of Dynamo's graph runs."""

    has_gradients: bool
    autocasts: tuple[Any, ...]  # the arguments of each


@dataclasses.dataclass
class Read:
    """Stands for an input, or for a step's result. They are numbered in that order."""

    number: Any


class Step(NamedTuple):
    """A node of Dynamo's graph."""

    op: str
    target: Any
    args: Any
    kwargs: Any
    modes: Modes


def name_of(node: fx.Node | Step) -> str:
    return core.op_name(node.target).removeprefix("aten.")


def flatten(inputs: Sequence[Any]) -> list[Any]:
    """An input may be a tuple of tensors, or a shape."""
    return [part for x in inputs for part in (x if isinstance(x, tuple | list) else [x])]


def trace(program: Sequence[Step], examples: list[Any]) -> fx.Graph:
    """The last step gives the result. The graph takes the inputs flattened."""

    def run(*inputs: Any) -> Any:
        parts = iter(inputs)
        take = lambda x: (
            tuple(next(parts) for _ in x) if isinstance(x, tuple | list) else next(parts)
        )
        values = list(map(take, examples))
        read = lambda x: values[x.number] if isinstance(x, Read) else x
        for step in program:
            with contextlib.ExitStack() as stack:
                for arguments in step.modes.autocasts:
                    stack.enter_context(torch.autocast(*arguments))
                values.append(_call(step, *fx.node.map_aggregate((step.args, step.kwargs), read)))
            if not step.modes.has_gradients:
                values[-1] = core.map_tensors(torch.detach, values[-1])
        return values[-1]

    blank = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    with attention.fake_mode(examples):
        fakes = core.map_tensors(blank, flatten(examples))
        return attention.trace_to_aten(attention.functional(run), fakes, _simpler_ops()).graph


def _call(node: Step, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    if name_of(node) == "dropout":
        return _dropout(*args, **kwargs)
    return node.target(*args, **kwargs)


def _dropout(
    input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor:
    if not (training and train) or (type(p) is not torch.SymFloat and p == 0):
        return input
    return input.copy_(DROPOUT(input, p)) if inplace else DROPOUT(input, p)


def _add_product(
    product: Any, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    scaled = lambda y, factor: y if factor == 1 else y * factor
    result = scaled(product(a, b), alpha)
    return result if beta == 0 else result + scaled(x, beta)


def _repeat(x: Tensor, counts: Sequence[Any]) -> Tensor:
    pairs = list(zip(counts, [1] * (len(counts) - x.dim()) + list(x.shape)))
    x = x.reshape([n for _, size in pairs for n in (1, size)])
    return x.expand([*itertools.chain(*pairs)]).reshape([count * size for count, size in pairs])


def _split(x: Tensor, sizes: Any, dim: int = 0) -> Any:
    if not isinstance(sizes, list):
        sizes = [sizes] * -(-x.shape[dim] // sizes)
    ends = list(itertools.accumulate(sizes))
    return [aten.slice(x, dim, start, end) for start, end in zip([0, *ends], ends)]


def _pad(x: Tensor, widths: Sequence[Any], value: Any = 0) -> Any:
    if any(width < 0 for width in widths):
        return NotImplemented
    for dim, before, after in zip(reversed(range(x.dim())), widths[::2], widths[1::2]):
        edges = [
            x.new_full((*x.shape[:dim], n, *x.shape[dim + 1 :]), value) for n in (before, after)
        ]
        parts = [part for part in (edges[0], x, edges[1]) if part.shape[dim] != 0]
        x = torch.cat(parts, dim) if len(parts) > 1 else x
    return x


def _fill_where(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number`."""
    *skipped, mask = indices
    if accumulate or value.dim() or mask.dtype != torch.bool or any(map(torch.is_tensor, skipped)):
        return NotImplemented
    return torch.where(mask[(..., *[None] * (x.dim() - len(skipped) - mask.dim()))], value, x)


def _full_like(x: Tensor, value: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return aten.full(x.shape, value, dtype=dtype or x.dtype, device=device or x.device)


def _new_full(
    x: Tensor, shape: Any, value: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    return aten.full(shape, value, dtype=dtype or x.dtype, device=device or x.device)


@functools.cache
def _simpler_ops() -> dict[Any, Any]:
    """Afterwards no op reads a tensor only for its shape, and there are few kinds of view."""
    scatters = aot.get_decompositions([aten.slice_scatter, aten.select_scatter])
    stock = {op: decompositions()[op] for op in (aten.tril.default, aten.triu.default)}
    return {
        **scatters,
        **stock,
        aten.addmm.default: functools.partial(_add_product, torch.mm),
        aten.baddbmm.default: functools.partial(_add_product, torch.bmm),
        aten.constant_pad_nd.default: _pad,
        aten.copy.default: lambda x, source, *_: source.to(x).expand(x.shape),
        aten.detach.default: gradients.detached,
        aten.empty_like.default: lambda x, **options: _full_like(x, 0, **options),
        aten.fill.Scalar: _full_like,
        aten.fill.Tensor: lambda x, value: value.to(x).expand(x.shape),
        aten.full_like.default: _full_like,
        aten.index_put.default: _fill_where,
        aten.log_sigmoid_forward.default: lambda x: (-torch.nn.functional.softplus(-x), x),
        aten.native_dropout.default: lambda x, p, train: (_dropout(x, p, train is not False), x),
        aten.new_empty.default: lambda x, shape, **options: _new_full(x, shape, 0, **options),
        aten.new_full.default: _new_full,
        aten.new_ones.default: lambda x, shape, **options: _new_full(x, shape, 1, **options),
        aten.new_zeros.default: lambda x, shape, **options: _new_full(x, shape, 0, **options),
        aten.ones_like.default: lambda x, **options: _full_like(x, 1, **options),
        aten.repeat.default: _repeat,
        aten.split.Tensor: _split,
        aten.split_with_sizes.default: _split,
        aten.unbind.int: lambda x, dim=0: [x.select(dim, i) for i in range(x.shape[dim])],
        aten.zeros_like.default: lambda x, **options: _full_like(x, 0, **options),
    }


class Values(dict[fx.Node, Any]):
    """Computes the nodes of a traced excerpt as they are asked for."""

    def __missing__(self, node: Any) -> Any:
        fake = core.fake_of(node)
        if node.op == "get_attr" or isinstance(fake, torch.SymInt):
            return settled(fake)
        self[node] = self.call(node, *fx.node.map_arg((node.args, node.kwargs), self.__getitem__))
        return self[node]

    def call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        return _IN_AUTOGRAD.get(node.target, node.target)(*args, **kwargs)


_IN_AUTOGRAD: dict[Any, Any] = {
    DROPOUT: lambda x, rate: torch.dropout(x, rate, True),
    gradients.DETACH: lambda x, *_: x.detach(),
    # Strides may differ from those of the trace.
    aten.view.default: torch.reshape,
    aten._unsafe_view.default: torch.reshape,
}
