"""One case for each family of kernels, forward and backward, against PyTorch in float64."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.utils import parameters_to_vector

from ..._compile.api import compile
from ..._compile.attention_functions import flex_attention, scaled_dot_product_attention
from ..._step import TrainingStep

_ALLOWED = 1e-4


@dataclasses.dataclass(frozen=True)
class Case:
    """`function` takes a random tensor of each shape."""

    function: Callable[..., Any]
    shapes: Sequence[Sequence[int]]
    dtype: torch.dtype = torch.float32
    reference: Callable[..., Any] | None = None  # if PyTorch cannot run `function`
    is_deterministic: bool = False
    is_large: bool = False  # The reference then runs on the device, since a CPU would take minutes.
    runs: int = 1


def _pointwise(x: Tensor, bias: Tensor) -> Any:
    return F.gelu(x + bias), F.silu(x) * x.tanh(), (x * x + 1).log(), x.mT.contiguous()


def _rows(x: Tensor, gain: Tensor, bias: Tensor) -> Any:
    return (
        F.layer_norm(x, gain.shape, gain, bias),
        F.rms_norm(x, gain.shape, gain, 1e-6),
        x.softmax(-1),
    )


def _long_sums(logits: Tensor) -> Any:
    targets = torch.arange(len(logits), device=logits.device) * 12345
    return F.cross_entropy(logits, targets), logits.square().sum(), logits.sum(0)


def _lookup(table: Tensor) -> Any:
    return F.embedding(torch.arange(200, device=table.device) % 11, table).sin()


def _products(x: Tensor, weight: Tensor, bias: Tensor) -> Any:
    return F.linear(x, weight, bias), F.linear(x, weight[:1], bias[:1]), x @ x.mT


def dense_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | float, kept: Tensor) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.size(-1)) + bias
    return scores.masked_fill(~kept, -math.inf).softmax(-1) @ v


def alibi_window(width: int, dtype: torch.dtype, heads: int = 2, length: int = 200) -> Case:
    """A window, and ALiBi whose slopes are learned."""
    keep = lambda b, h, i, j: (i >= j) & (i - j < length * 3 // 4)
    scale = 2 ** (length.bit_length() - 2)  # The bias stays small at any length.

    def fused(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Any:
        score = lambda s, b, h, i, j: s + (j - i) * slopes[h].float() / scale
        return flex_attention(
            q, k, v, score, create_block_mask(keep, None, None, length, length, q.device)
        )

    def plain(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor) -> Tensor:
        j = torch.arange(length, device=q.device)
        i = j[:, None]
        return dense_attention(q, k, v, (j - i) * slopes[:, None, None] / scale, keep(0, 0, i, j))

    return Case(fused, [(1, heads, length, width)] * 3 + [(heads,)], dtype, plain)


def _padded(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, k, v, torch.arange(k.size(2), device=k.device)[None] < 150)

    return run


CASES = {
    "pointwise and transposes, float32": Case(_pointwise, [(3, 37, 131), (131,)]),
    "norms and softmax, bfloat16": Case(_rows, [(50, 768), (768,), (768,)], torch.bfloat16),
    "long sums and cross-entropy, float32": Case(_long_sums, [(4, 50257)]),
    "embedding, with atomics": Case(_lookup, [(11, 96)]),
    "embedding, deterministic": Case(_lookup, [(11, 96)], is_deterministic=True),
    "matmul, float32": Case(_products, [(3, 37, 72), (40, 72), (40,)]),
    "matmul, bfloat16": Case(_products, [(3, 37, 72), (40, 72), (40,)], torch.bfloat16),
    "attention, width 64, bfloat16": alibi_window(64, torch.bfloat16),
    "attention, width 64, bfloat16, deterministic": dataclasses.replace(
        alibi_window(64, torch.bfloat16), is_deterministic=True
    ),
    "attention, width 32, float32": alibi_window(32, torch.float32),
    "attention with a mask, width 128, float16": Case(
        _padded(scaled_dot_product_attention),
        [(1, 2, 200, 128)] * 3,
        torch.float16,
        _padded(lambda q, k, v, mask: dense_attention(q, k, v, 0, mask)),
    ),
}


def _results(function: Callable[..., Any], inputs: list[Tensor], *to: Any) -> list[Tensor]:
    inputs = [tensor.to(*to).detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    generator = torch.Generator().manual_seed(1)
    # Every dtype holds these exactly.
    seeds = [
        (torch.randint(-8, 9, y.shape, generator=generator) / 8 + 1 / 16).to(y) for y in outputs
    ]
    gradients = torch.autograd.grad(outputs, inputs, seeds)
    return [result.detach() for result in (*outputs, *gradients)]


def _error(got: Tensor, exact: Tensor) -> float:
    error = float((got.to(exact) - exact).abs().max() / exact.abs().max())
    return math.inf if math.isnan(error) else error


def compare(case: Case, device: torch.device) -> tuple[float, float]:
    """The error and the most that is allowed, of the result that comes closest to that.

    Both are shares of its largest element. Allowed are 1e-4, or twice PyTorch's error in the dtype.
    """
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(case.is_deterministic, warn_only=True)
    inputs = [torch.randn(shape).to(case.dtype) for shape in case.shapes]
    reference, home = case.reference or case.function, device if case.is_large else "cpu"
    exact = _results(reference, inputs, home, torch.float64)
    allowed = [max(_ALLOWED, 2 * e) for e in map(_error, _results(reference, inputs, home), exact)]
    if math.inf in allowed:
        raise RuntimeError("PyTorch's own results are not finite, so there is nothing to compare")
    ours = case.function if case.reference else compile(case.function, strict=True)
    pairs = [
        (_error(got, wanted), most)
        for _ in range(case.runs)
        for got, wanted, most in zip(_results(ours, inputs, device), exact, allowed, strict=True)
    ]
    return max(pairs, key=lambda pair: pair[0] / pair[1])


def compare_steps(device: torch.device) -> tuple[float, float]:
    """As `compare`, of how far five steps move the parameters. A GPU replays the later ones."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 8))
    first, exact = copy.deepcopy(model).double(), copy.deepcopy(model).double()
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.5, 0.9) for m in (model.to(device), exact))
    loss = lambda model, x: (model(x) - x[:, :8]).square().mean()
    step = TrainingStep(model, ours, loss, strict=True)
    for x in torch.randn(5, 16, 24):
        step(x.to(device))
        theirs.zero_grad()
        loss(exact, x.double()).backward()
        theirs.step()
    with torch.no_grad():
        start, got, wanted = (
            parameters_to_vector(m.parameters()).cpu().double() for m in (first, model, exact)
        )
    return _error(got - start, wanted - start), _ALLOWED


def compare_dropout(device: torch.device) -> tuple[float, float]:
    """How far the shares that are kept lie from 0.75, and five standard deviations of that."""
    q = torch.zeros(1, 4, 64, 64, dtype=torch.bfloat16, device=device)
    v = torch.eye(64).to(q).repeat(1, 4, 1, 1)
    both = lambda q, v: (
        F.dropout(q + 1, 0.25),
        F.scaled_dot_product_attention(q, q, v, None, 0.25),
    )
    torch.manual_seed(0)
    shares = [float((x != 0).double().mean()) for x in compile(both, strict=True)(q, v)]
    return max(abs(share - 0.75) for share in shares), 5 * math.sqrt(0.75 * 0.25 / q.numel())
