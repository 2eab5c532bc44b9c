"""Random numbers, as pure functions of a seed and an element's position.

A graph draws all its seeds at once before it runs, each from PyTorch's generator for its device.
Recomputing an op, as a checkpoint does, then repeats its draw.
"""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .._ir import Value
from .._torch import aot
from .boundary import Seeds
from .context import Context
from .registry import lowers
from .scalar import Scalar, compute_dtype

aten = torch.ops.aten

_LIBRARY = torch.library.Library("shiplap_random", "DEF")
_LIBRARY.define("seeds(int count, Device device) -> Tensor", tags=torch.Tag.nondeterministic_seeded)
_LIBRARY.define("draw(Tensor seed, SymInt[] shape, ScalarType dtype) -> Tensor")
SEEDS = torch.ops.shiplap_random.seeds.default
DRAW = torch.ops.shiplap_random.draw.default

_LIBRARY.impl(
    "seeds", lambda count, device: Seeds(count, device).draw(), "CompositeExplicitAutograd"
)
torch.library.register_fake(
    SEEDS, lambda count, device: torch.empty(count, dtype=torch.int64, device=device), lib=_LIBRARY
)
torch.library.register_fake(
    DRAW, lambda seed, shape, dtype: seed.new_empty(shape, dtype=dtype), lib=_LIBRARY
)


_SHARD: contextvars.ContextVar[int | None] = contextvars.ContextVar("shard", default=None)


@contextlib.contextmanager
def for_shard(number: int) -> Iterator[None]:
    """While tracing: the seeds within it differ from those of any other shard."""
    token = _SHARD.set(number)
    try:
        yield
    finally:
        _SHARD.reset(token)


def seed(device: torch.device) -> torch.Tensor:
    """While tracing: a fresh int64 of shape [1]. A checkpoint's recomputation sees the same."""
    drawn, shard = SEEDS(1, device), _SHARD.get()
    return drawn if shard is None else drawn ^ (shard * 0x2545F4914F6CDD1D % 2**63)


def share_seeds(module: fx.GraphModule) -> None:
    """Makes a device's seeds parts of one tensor, which is saved for backward and never redrawn."""
    by_device: dict[torch.device, list[fx.Node]] = {}
    for node in module.graph.find_nodes(op="call_function", target=SEEDS):
        by_device.setdefault(node.meta["val"].device, []).append(node)
    for nodes in by_device.values():
        _share(module.graph, nodes)


def _share(graph: fx.Graph, nodes: list[Any]) -> None:
    example = nodes[0].meta["val"]
    with example.fake_mode:
        fake = example.new_empty(sum(node.args[0] for node in nodes))
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            shared = graph.call_function(SEEDS, (len(fake), fake.device))
        shared.meta["val"] = fake
        aot.must_save(shared)
        start = 0
        for node in nodes:
            end = start + node.args[0]
            node.target, node.args = aten.slice.Tensor, (shared, 0, start, end)
            node.meta["val"] = fake[start:end]
            start = end


GOLDEN = 0x9E3779B97F4A7C15


def _mix(x: Scalar) -> Scalar:
    """The finaliser of SplitMix64."""
    x = (x ^ x.shift_in_zeros(30)) * 0xBF58476D1CE4E5B9
    x = (x ^ x.shift_in_zeros(27)) * 0x94D049BB133111EB
    return x ^ x.shift_in_zeros(31)


def advance(ctx: Context, seeds: Value) -> Value:
    """The next step's seeds, for a module that has no generator to draw them from."""
    return ctx.map(lambda seed: _mix(seed + 0x2545F4914F6CDD1D), seeds)


@lowers(DRAW)
def _draw(ctx: Context, seeds: Value, shape: Any, dtype: torch.dtype) -> Value:
    """Floats are uniform in [0, 1), and an int64 has 63 random bits."""
    sizes = ctx.result.shape

    def body(key: Scalar) -> Scalar:
        row = ctx.scalar(0)
        for dim, size in enumerate(sizes[:-1]):
            row = row * size + ctx.position(dim)
        key = _mix(key + (row + 1) * GOLDEN)
        column = ctx.position(len(sizes) - 1) if sizes else ctx.scalar(0)
        if dtype.itemsize == 8:
            word = _mix(key + (column + 1) * GOLDEN)
            if dtype == torch.int64:
                return word.shift_in_zeros(1)
            return word.shift_in_zeros(11).to(dtype) * 2.0**-53
        # The 64-bit work is done once for a row. An element takes three 32-bit multiplies.
        x = column.to(torch.int32) + key.to(torch.int32)
        x = (x ^ x.shift_in_zeros(17)) * 0xED5AD4BB
        x = (x ^ x.shift_in_zeros(11) ^ key.shift_in_zeros(32).to(torch.int32)) * 0xAC4C1B51
        x = (x ^ x.shift_in_zeros(15)) * 0x31848BAB
        # No more bits than the dtype holds, or rounding could give 1.
        bits = 1 - round(math.log2(torch.finfo(dtype).eps))
        return x.shift_in_zeros(32 - bits).to(torch.float32) * 2.0**-bits

    return ctx.map(body, ctx.reshape(seeds, []), dtype=dtype, shape=sizes)


def _uniform(shape: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
    return DRAW(seed(torch.device(device or "cpu")), shape, dtype)


def _normal(shape: Sequence[Any], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """By the Box-Muller transform."""
    radius, turn = (_uniform(shape, compute_dtype(dtype), device) for _ in range(2))
    return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(2 * math.pi * turn)).to(dtype)


def _like(model: torch.Tensor, values: torch.Tensor, **options: Any) -> torch.Tensor:
    """`values` with the dtype and strides that the op promises."""
    if model.is_contiguous() and not options.get("memory_format"):
        return values.to(options.get("dtype") or model.dtype)
    return aten.copy(torch.empty_like(model, **options), values)


def _below(x: torch.Tensor, p: Any) -> torch.Tensor:
    return _uniform(x.shape, torch.float32, x.device) < p


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x.shape, torch.float32, x.device) >= p
    return x * kept * (0.0 if p == 1 else 1 / (1 - p)), kept


def _factory(draw: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def make(shape: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
        dtype = dtype or torch.get_default_dtype()
        return NotImplemented if dtype.is_complex else draw(shape, dtype, device)

    return make


def _factory_like(draw: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def make(x: torch.Tensor, **options: Any) -> Any:
        dtype, device = options.get("dtype") or x.dtype, options.get("device") or x.device
        return (
            NotImplemented
            if dtype.is_complex
            else _like(x, draw(x.shape, dtype, device), **options)
        )

    return make


def _integers(
    low: Any, high: Any, shape: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    if high - low > 2**40:  # A remainder would no longer be close to uniform.
        return NotImplemented
    return (_uniform(shape, torch.int64, device) % (high - low) + low).to(dtype or torch.int64)


def _integers_like(x: torch.Tensor, low: Any, high: Any, **options: Any) -> Any:
    values = _integers(low, high, x.shape, device=options.get("device") or x.device)
    return values if values is NotImplemented else _like(x, values, **options)


def _refill(values: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    """The decomposition of an op that replaces a tensor's elements, unless it has a generator."""

    def make(x: torch.Tensor, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
        if generator is not None or x.is_complex():
            return NotImplemented
        return _like(x, values(x, *args, **kwargs))

    return make


def _between(x: torch.Tensor, low: float = 0, high: float = 1) -> torch.Tensor:
    return _uniform(x.shape, x.dtype, x.device) * (high - low) + low


def _around(x: torch.Tensor, mean: float = 0, std: float = 1) -> torch.Tensor:
    return _normal(x.shape, compute_dtype(x.dtype), x.device) * std + mean


def _exponential(x: torch.Tensor, lambd: float = 1) -> torch.Tensor:
    # Never zero, since a Gumbel draw takes its logarithm.
    return -torch.log1p(-_uniform(x.shape, compute_dtype(x.dtype), x.device).clamp(2**-25)) / lambd


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.rand.default: _factory(_uniform),
    aten.randn.default: _factory(_normal),
    aten.rand_like.default: _factory_like(_uniform),
    aten.randn_like.default: _factory_like(_normal),
    aten.randint.default: lambda *args, **options: _integers(0, *args, **options),
    aten.randint.low: _integers,
    aten.randint_like.default: lambda x, high, **options: _integers_like(x, 0, high, **options),
    aten.randint_like.low_dtype: _integers_like,
    aten.bernoulli.default: _refill(lambda x: _below(x, x)),
    aten.bernoulli.p: _refill(_below),
    aten.bernoulli.Tensor: _refill(_below),
    aten.uniform.default: _refill(_between),
    aten.normal_functional.default: _refill(_around),
    aten.exponential.default: _refill(_exponential),
}
