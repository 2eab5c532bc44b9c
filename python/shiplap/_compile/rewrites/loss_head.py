"""A language model's last linear layer and its cross-entropy, with their gradients in forward.

The logits then live within one function, where `-lap-split-rows` can compute them a chunk of tokens
at a time. Backward only scales the gradients by that of the loss, so no matmul is repeated.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from ..._lower.registry import LOWERINGS
from ..._lower.scalar import compute_dtype
from ..._torch import aot, core, dynamo
from . import cross_entropy

# Those of `-lap-split-rows`. Logits that it would leave whole are better saved.
_LEAST_CLASSES, _LEAST_WIDENING, _LEAST_BYTES = 4096, 6, 64 << 20
_FEW_TOKENS = 1024
# Small probabilities stay normal numbers in float16, as under a loss scaler.
_FLOAT16_GAIN = 256.0

_RESHAPES = {"view", "reshape", "flatten", "contiguous"}
_CASTS = {"float", "double", "half", "bfloat16", "to", "type", "type_as"}
_SCALINGS = {"mul": "mul", "div": "div", "truediv": "div"}

# A function of each logit: a name, and the number that it takes.
Step = tuple[str, Any]

_LIBRARY = torch.library.Library("shiplap_loss", "DEF")
# It gives the loss, and so makes the gradients part of what forward computes.
_LIBRARY.define("after(Tensor loss, Tensor[] gradients) -> Tensor")
_LIBRARY.impl("after", lambda loss, _: loss.clone(), "CompositeExplicitAutograd")
_AFTER = torch.ops.shiplap_loss.after.default
LOWERINGS[_AFTER] = lambda ctx, loss, gradients: loss


def rewrite(module: fx.GraphModule, is_data_parallel: bool) -> None:
    """A pass over Dynamo's graph. The ops that it replaces are left for tracing to drop."""
    for target in (functional.cross_entropy, cross_entropy.smoothed):
        for node in module.graph.find_nodes(op="call_function", target=target):
            _join(node, is_data_parallel)


def linear_cross_entropy(
    input: torch.Tensor, linear_weight: torch.Tensor, target: torch.Tensor, **given: Any
) -> torch.Tensor:
    """What Dynamo traces for PyTorch's, whose `options` only say how it should split the work."""
    bias = given.pop("linear_bias", None)
    given.pop("options", None)
    if given.get("ignore_index") is None:
        given["ignore_index"] = -100
    flat = None if bias is None else bias.flatten()
    logits = functional.linear(input, linear_weight.flatten(0, -2), flat)
    logits = logits.reshape(*input.shape[:-1], *linear_weight.shape[:-1])
    return functional.cross_entropy(logits, target, **given)


def mark_saved(joint: fx.GraphModule) -> None:
    """The partitioner might otherwise save the logits, and move the gradients to backward."""
    for node in joint.graph.find_nodes(op="call_function", target=_AFTER):
        for gradient in node.all_input_nodes[1:]:
            aot.must_save(gradient)


def _name_of(node: fx.Node) -> str:
    is_torchs = getattr(node.target, "__module__", "").startswith(("torch", "_operator"))
    name = getattr(node.target, "__name__", "") if is_torchs else ""
    return str(node.target) if node.op == "call_method" else name


def _is_number(value: Any) -> bool:
    value = dynamo.example_of(value) if isinstance(value, fx.Node) else value
    return isinstance(value, int | float | torch.SymInt | torch.SymFloat)


def _has_one_reader(node: fx.Node) -> bool:
    """Others may ask for its sizes."""
    return sum(_name_of(user) not in ("size", "numel") for user in node.users) == 1


def _swaps_last_two(node: fx.Node) -> bool:
    dims = [dim % 3 for dim in core.leaves(node.args[1:]) if isinstance(dim, int)]
    name = _name_of(node)
    return (name, sorted(dims)) == ("transpose", [1, 2]) or (name, dims) == ("permute", [0, 2, 1])


def _as_step(node: fx.Node) -> tuple[Any, Step] | None:
    """The tensor of which `node` is an elementwise function, and that function."""
    name, args = _name_of(node), list[Any](node.args)
    if node.kwargs or not args:
        return None
    if name in ("tanh", "sigmoid"):
        return args[0], (name, None)
    if name == "mul" and _is_number(args[0]):
        args.reverse()
    return (
        (args[0], (_SCALINGS[name], args[1])) if name in _SCALINGS and _is_number(args[1]) else None
    )


def _find_head(logits: fx.Node) -> tuple[fx.Node, list[Any], list[Step]] | None:
    """The linear layer, the indices that slice its tokens, and the steps after it."""
    node, slices, steps = logits, list[Any](), list[Step]()
    example = dynamo.example_of(logits)
    if example.dim() == 3 and _swaps_last_two(logits) and _has_one_reader(logits):
        node = logits.all_input_nodes[0]
    elif example.dim() != 2:
        return None
    classes = example.shape[1]
    while _has_one_reader(node):
        name, fake = _name_of(node), dynamo.example_of(node)
        if not (torch.is_tensor(fake) and fake.is_floating_point() and fake.dim()):
            break
        if str(fake.shape[-1]) != str(classes) or fake.device != example.device:
            break
        if name in ("linear", "matmul"):
            return node, slices[::-1], steps[::-1]
        source: Any = node.args[0] if node.args else None
        if step := _as_step(node):
            source = step[0]
            steps.append(step[1])
        elif name == "getitem" and all(
            index is ... or isinstance(index, slice)
            for index in (node.args[1] if isinstance(node.args[1], tuple) else node.args[1:])
        ):
            slices.append(node.args[1])
        elif not (name in _CASTS or (name in _RESHAPES and not slices)):
            break
        if not isinstance(source, fx.Node):
            break
        node = source
    return None


def _join(loss: fx.Node, is_data_parallel: bool) -> None:
    given = cross_entropy.bind(*loss.args, **loss.kwargs)
    found = _find_head(given["input"])
    if found is None or found[0].kwargs:
        return
    linear, slices, steps = found
    x, weight, bias = list[Any]([*linear.args, None])[:3]
    fakes: Any = fx.node.map_arg((x, weight, bias, given["target"]), dynamo.example_of)
    logits, result = dynamo.example_of(linear), dynamo.example_of(loss)
    if not (
        _is_worth_it(logits, *fakes, given)  # type: ignore[call-arg,misc]
        and logits.requires_grad == result.requires_grad
    ):
        return
    # A tied weight's all-reduce comes last, and hides behind its matmul if that stays in backward.
    # With few tokens that matters more than their logits do. A guard watches for more.
    tokens = logits.numel() // logits.shape[-1]
    is_tied = len(weight.users) > 1
    if (
        is_data_parallel
        and is_tied
        and core.hint_of(tokens) <= _FEW_TOKENS
        and tokens <= _FEW_TOKENS
    ):
        return
    for size in fakes[1].shape:  # A weight that is an argument may have symbolic sizes.
        core.fix_size(size)
    # The operands may be written, and autocast may end, before the loss is taken.
    with loss.graph.inserting_before(linear):
        operands = loss.graph.call_function(_operands, (x, weight, bias, _name_of(linear)))
    operands.meta = {key: value for key, value in linear.meta.items() if key != "example_value"}
    settings = {name: given[name] for name in ("ignore_index", "reduction", "label_smoothing")}
    loss.target, loss.args = _head_loss, (operands, given["target"], slices, steps)
    loss.kwargs = {"dtype": logits.dtype, "result": result.dtype, **settings}


def _is_worth_it(
    logits: torch.Tensor, x: Any, weight: Any, bias: Any, target: Any, given: dict[str, Any]
) -> bool:
    classes, width = core.hint_of(logits.shape[-1]), core.hint_of(x.shape[-1])
    count = logits.numel()
    return (
        all(given[name] is None for name in ("weight", "size_average", "reduce"))
        and given["reduction"] in ("mean", "sum")
        and all(cross_entropy.is_plain(tensor) for tensor in (x, weight, bias, target))
        and (weight.dim(), target.dtype) == (2, torch.int64)
        and (bias is None or str(bias.shape) == str(logits.shape[-1:]))
        and classes >= max(_LEAST_CLASSES, _LEAST_WIDENING * width)
        and (not isinstance(count, int) or count * logits.itemsize >= _LEAST_BYTES)
    )


def _operands(x: torch.Tensor, weight: torch.Tensor, bias: Any, kind: str) -> tuple[Any, ...]:
    weight = weight if kind == "linear" else weight.T
    return x.clone(), weight.clone(), None if bias is None else bias.clone()


def _head_loss(
    operands: tuple[Any, ...],
    target: torch.Tensor,
    slices: Sequence[Any],
    steps: Sequence[Step],
    *,
    dtype: torch.dtype,
    result: torch.dtype,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> torch.Tensor:
    x, weight, bias = operands
    for index in slices:
        x = x[index]
    x = x.reshape(-1, x.shape[-1])
    # The two lengths may be equal by a guard alone, and kernels are not fused across such sizes.
    target = target.flatten().expand(x.shape[0])
    counted = target != ignore_index
    if not torch.is_grad_enabled():
        x, weight, bias = (None if t is None else t.detach() for t in (x, weight, bias))
    with core.without_autocast():
        options = dtype, steps, label_smoothing, reduction == "mean"
        loss = _HeadLoss.apply(x, weight, bias, torch.where(counted, target, 0), counted, options)
    return loss.to(result)


def _apply(steps: Sequence[Step], z: torch.Tensor) -> tuple[torch.Tensor, Any]:
    """The steps' result, and its derivative."""
    slope: Any = 1.0
    for name, number in steps:
        if name == "tanh":
            z = z.tanh()
            slope = (1 - z * z) * slope
        elif name == "sigmoid":
            z = z.sigmoid()
            slope = z * (1 - z) * slope
        else:
            scale = operator.mul if name == "mul" else operator.truediv
            z, slope = scale(z, number), scale(slope, number)
    return z, slope


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        target: torch.Tensor,
        counted: torch.Tensor,
        options: tuple[Any, ...],
    ) -> torch.Tensor:
        dtype, steps, smoothing, is_mean = options
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in (x, weight, bias)]
        x, weight, wide = x.to(dtype), weight.to(dtype), compute_dtype(dtype)
        logits = functional.linear(x, weight, None if bias is None else bias.to(dtype))
        z, slope = _apply(steps, logits.to(wide))
        is_target = cross_entropy.is_target(target, z.shape[1])
        shifted = z - z.amax(1, keepdim=True)
        powers = shifted.exp()
        total = powers.sum(1, keepdim=True)
        wanted = torch.where(is_target, shifted, 0).sum(1, keepdim=True)
        grad = powers * total.reciprocal()
        grad = torch.where(is_target, grad - (1 - smoothing), grad)
        if smoothing != 0:
            wanted = (1 - smoothing) * wanted + smoothing * shifted.mean(1, keepdim=True)
            grad = grad - smoothing / z.shape[1]
        loss = torch.where(counted, (total.log() - wanted).squeeze(1), 0).sum()

        gain = _FLOAT16_GAIN if dtype == torch.float16 else 1.0
        grad = torch.where(counted.unsqueeze(1), grad * (slope * gain), 0)
        narrow = grad.to(dtype)
        makers = lambda: narrow @ weight, lambda: narrow.T @ x, lambda: grad.sum(0)
        gradients = [
            make().to(wide) if n else None for make, n in zip(makers, ctx.needs_input_grad)
        ]
        count = counted.sum() if is_mean else torch.ones((), device=x.device)
        # With every label ignored, the mean is NaN but its gradients are zero.
        ctx.save_for_backward(count.clamp(min=1).to(wide) * gain, *gradients)
        return _AFTER(loss / count, [each for each in gradients if each is not None])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        divisor, *gradients = ctx.saved_tensors
        scale = grad / divisor
        scaled = (
            None if gradient is None else (gradient * scale).to(dtype)
            for gradient, dtype in zip(gradients, ctx.dtypes)
        )
        return *scaled, None, None, None
