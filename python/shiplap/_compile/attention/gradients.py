"""Where a score function's gradient is not the derivative of its scalar code.

The compiler differentiates that code. So `detach`, a custom backward and PyTorch's choice of slope
at a kink must be written into it: as a value, with a surrogate that takes the value's gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, autograd, fx

from ..._ir import Location
from ..._support.errors import ShiplapError
from ..._torch import attention, core

aten = torch.ops.aten

_LIBRARY = torch.library.Library("shiplap_attention", "FRAGMENT")
_LIBRARY.define("detach(Tensor value, Tensor? surrogate=None) -> Tensor")
# These mark the two ends of a custom backward.
_LIBRARY.define("seed(Tensor value) -> Tensor")
_LIBRARY.define("slope(Tensor value) -> Tensor")
DETACH = torch.ops.shiplap_attention.detach.default
_SEED = torch.ops.shiplap_attention.seed.default
_SLOPE = torch.ops.shiplap_attention.slope.default
for _op in (DETACH, _SEED, _SLOPE):
    torch.library.register_fake(_op, lambda x, *_: x.new_empty(x.shape), lib=_LIBRARY)


def _packets(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


# PyTorch's slopes at these ops' kinks and ties differ between releases, so they are asked of it.
_POINTWISE_KINKS = _packets(
    "clamp clamp_max clamp_min fmax fmin hardsigmoid hardswish hardtanh relu special_xlog1py xlogy"
)
_REDUCING_KINKS = _packets("amax amin linalg_vector_norm max min")
_LINEAR = _packets(
    "_to_copy _unsafe_view alias clone expand mean neg permute select slice squeeze sum t "
    "transpose unsqueeze view"
)


def is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def detached(x: Any) -> Any:
    return DETACH(x) if is_float(x) else x


def _with_leaves(
    function: Callable[..., Any], args: Sequence[Any], varying: Sequence[int]
) -> tuple[Any, Callable[[Tensor, Tensor], Sequence[Tensor]]]:
    """Calls `function`. Gives its result, and a function from an output and its gradient to the
    gradients of the varying arguments."""
    args = [DETACH(a).requires_grad_() if i in varying else a for i, a in enumerate(args)]
    # The hooks of a checkpoint around the call, and checks for NaN, are not for these tensors.
    with torch.enable_grad(), attention.no_saving_hooks():
        result = function(*args)

    def pull_back(output: Tensor, seed: Tensor) -> Sequence[Tensor]:
        leaves = [args[i] for i in varying]
        with autograd.set_multithreading_enabled(False), autograd.set_detect_anomaly(False):
            return autograd.grad(output, leaves, seed, True, materialize_grads=True)

    return result, pull_back


def through_custom_backward(
    function: Callable[..., Any], args: Sequence[Any], varying: Sequence[int]
) -> Any:
    """The result of an `autograd.Function`, with the slopes that its backward gives."""
    result, pull_back = _with_leaves(function, args, varying)

    def redirected(output: Any) -> Any:
        if not is_float(output) or not output.requires_grad:
            return detached(output)
        positions = torch.arange(int(output.numel()), device=output.device).view(output.shape)
        surrogates = []
        for position in range(int(output.numel())):
            slopes = pull_back(output, _SEED((positions == position).to(output.dtype)))
            terms = [(_SLOPE(slope) * args[i]).sum() for slope, i in zip(slopes, varying)]
            surrogates.append(functools.reduce(torch.add, terms))
        return DETACH(output, torch.stack(surrogates).view(output.shape))

    return fx.node.map_aggregate(result, redirected)


def check_custom_backwards(graph: fx.Graph) -> None:
    """Slopes stand for a backward only if it is linear in the gradient that it is given."""
    seeded: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target is _SEED:
            seeded.add(node)
        elif node.target is not _SLOPE and not seeded.isdisjoint(node.all_input_nodes):
            if _kind(node) in _packets("new_zeros ones_like zeros_like"):
                continue
            if not _is_linear(node, seeded):
                raise ShiplapError(
                    f"cannot compile {core.op_name(node.target)} in attention's score function at "
                    f"{Location('', *core.source_line(node))}: a custom backward must be linear "
                    "in its gradient"
                )
            seeded.add(node)


def _kind(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_zero(x: Any) -> bool:
    if not isinstance(x, fx.Node):
        return bool(x == 0)
    if _kind(x) is aten.scalar_tensor:
        return _is_zero(x.args[0])
    return _kind(x) in _packets("new_zeros zeros zeros_like")


def _is_linear(node: fx.Node, seeded: set[fx.Node]) -> bool:
    kind, args = _kind(node), node.args
    has_seed = [isinstance(a, fx.Node) and a in seeded for a in args]
    are_linear = [seed or _is_zero(a) for seed, a in zip(has_seed, args)]
    if kind is aten._to_copy:
        return is_float(core.fake_of(node))
    if kind in _packets("dot mm mul mv"):
        return sum(has_seed) == 1
    if kind is aten.div:
        return not has_seed[1] and not node.kwargs.get("rounding_mode")
    if kind in _packets("add sub"):
        return all(are_linear[:2])
    if kind is aten.where:
        return all(are_linear[1:])
    if kind is aten.masked_fill:
        return are_linear[0] and are_linear[2]
    return kind in _LINEAR or node.target is DETACH


class WithTorchSlopes(fx.Interpreter):
    """Runs an ATen graph, and gives each op that has a kink the slopes of PyTorch's autograd."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _SEED or target is _SLOPE:
            return DETACH(*args)
        if target is aten.nextafter.default:
            # It is computed from bits, which have no slope.
            value = target(*args)
            return DETACH(value, args[0].to(value.dtype).expand(value.shape))
        kind = getattr(target, "overloadpacket", None)
        is_reduction = kind in _REDUCING_KINKS and core.returns_one_tensor(target)
        varying = [i for i, a in enumerate(args) if is_float(a)]
        if not varying or not (is_reduction or kind in _POINTWISE_KINKS):
            return super().call_function(target, args, kwargs)
        shape = torch.broadcast_shapes(*(a.shape for a in args if isinstance(a, Tensor)))
        # Only promotion tells a tensor without dimensions from an expanded one.
        dtype = target(*args, **kwargs).dtype
        args = [a.to(dtype).expand(shape) if i in varying else a for i, a in enumerate(args)]
        value, pull_back = _with_leaves(functools.partial(target, **kwargs), args, varying)
        slopes = pull_back(value, torch.ones_like(value))
        surrogate = functools.reduce(
            torch.add, (DETACH(slope) * args[i] for slope, i in zip(slopes, varying))
        )
        if is_reduction:
            position = 2 if kind is aten.linalg_vector_norm else 1
            dims = args[position] if position < len(args) else None
            surrogate = surrogate.sum(dims or None).view(value.shape)
        return DETACH(value, surrogate)
