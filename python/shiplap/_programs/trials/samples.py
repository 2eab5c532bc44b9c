"""Inputs on which to check a kernel, and what the CPU makes of them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ... import _runtime
from ..._runtime.binding import View
from ..compiler_process import compile_ir
from . import families
from .trial import Trial

_TILE, _TASKS_OF_A_BLOCK = 128, 3
# No sample has more scores than this, which two cores take a few seconds over.
_MOST_PAIRS = 1 << 29


@dataclasses.dataclass
class Sample:
    program: str
    symbols: list[int]
    inputs: dict[str, Tensor]
    wanted: dict[str, Tensor]


def make_samples(trial: Trial, processors: int) -> list[Sample]:
    """For a card with that many SMs."""
    torch.manual_seed(0)
    side = 64 * math.isqrt(processors) + 8
    if trial.is_loops:
        return [_sample(families.loops(trial.family, processors), [], fill)]
    if trial.matmul:
        return [_sample(families.matmul(trial.family, [side] * 3, **trial.matmul), [], fill)]
    if trial.is_attention:
        return _attention_samples(trial, processors)
    sizes = {"rows": 2 * side + 3, "depth": side + 32, "columns": side + 16, "groups": 5}
    symbols = _with_sizes(trial, sizes)

    lhs, rhs, _ = (view.sizes for view in _load(trial.program).describe(symbols).inputs)

    def with_ends(name: str, view: View) -> Tensor:
        if name != "ends":
            return fill(name, view)
        # One group is empty, and some rows come after the last.
        length = lhs[0] if len(rhs) == 3 else lhs[1]
        shares = torch.tensor([0.9, 0.3, 0.3, 0.05, 0.8])[: view.sizes[0]].sort().values
        return (shares * length).ceil().int()

    return [_sample(trial.program, symbols, with_ends)]


def fill(name: str, view: View, device: torch.device | str = "cpu") -> Tensor:
    """Floats are few bits long, so that sums of their products are the same on every device.
    Integers rise from 0 to 3, as the numbers of documents would."""
    if view.dtype.is_floating_point:
        return (torch.randint(-12, 13, view.sizes, dtype=torch.int8, device=device) / 8).to(
            view.dtype
        )
    if view.dtype == torch.bool:
        return torch.randint(4, view.sizes, dtype=torch.int8, device=device) > 0
    if name == "block_map":
        return torch.ones(view.sizes, dtype=view.dtype, device=device)
    return _ramp(view, 0, 4, device)


def _ramp(view: View, first: int, end: int, device: torch.device | str = "cpu") -> Tensor:
    """Along the last dimension that is longer than 1."""
    dim = max((dim for dim, size in enumerate(view.sizes) if size > 1), default=None)
    count = 1 if dim is None else view.sizes[dim]
    values = first + torch.arange(count, device=device) * (end - first) // count
    shape = [count if at == dim else 1 for at in range(len(view.sizes))]
    return values.view(shape).expand(view.sizes).to(view.dtype)


def place(view: View, values: Tensor, memory: Tensor) -> Tensor:
    """`view` of the memory, holding the values. Where it repeats an element, it takes the first."""
    placed = view.within(memory)
    once = tuple(slice(None) if stride else slice(1) for stride in view.strides)
    placed[once].copy_(values[once])
    return placed


def _load(program: str) -> _runtime.Module:
    return _runtime.Module(compile_ir(program, "cpu", "reference for a kernel").module)


def _sample(program: str, symbols: list[int], values: Callable[[str, View], Tensor]) -> Sample:
    module = _load(program)
    binding = module.describe(symbols)
    inputs = {
        name: place(view, values(name, view), torch.empty(view.span, dtype=torch.uint8))
        for name, view in zip(module.inputs, binding.inputs)
    }
    outputs = module.run(list(inputs.values()), symbols)
    return Sample(program, symbols, inputs, dict(zip(module.outputs, outputs)))


def _with_sizes(trial: Trial, sizes: Mapping[str, int]) -> list[int]:
    """A symbol that had the same value as one of these, as a mask's length has, keeps in step."""
    roles = {role: at for role, at in trial.roles.items() if role in sizes}
    moves = {
        trial.symbols[at]: sizes[role] for role, at in roles.items() if role not in trial.fixed
    }
    symbols = [moves.get(value, value) for value in trial.symbols]
    for role, at in roles.items():
        symbols[at] = sizes[role]
    return symbols


def _attention_sizes(trial: Trial, heads: int, processors: int) -> Iterator[list[int]]:
    """The best come first. The captures may not allow more batches or tokens than the user's."""
    own = {role: trial.symbols[at] for role, at in trial.roles.items()}
    tasks = _TASKS_OF_A_BLOCK * processors
    for may_grow in (("batch", "queries", "keys"), ("queries", "keys"), ()):
        tiles = min(9, math.isqrt(tasks))
        if "batch" not in may_grow:
            tiles = max(tiles, min(32, tasks // (heads * max(1, own["batch"]))))
        sizes: dict[str, int] = {
            role: _TILE * tiles + 5 for role in ("queries", "keys") if role in own
        }
        for role, size in sizes.items():
            if role in trial.fixed or role not in may_grow:
                sizes[role] = min(size, own[role])
        sizes["batch"] = math.ceil(
            tasks / (heads * math.ceil(max(1, sizes.get("queries", 1)) / _TILE))
        )
        if "batch" not in may_grow:
            sizes["batch"] = min(sizes["batch"], own["batch"])
        yield _with_sizes(trial, sizes)
    if heads * math.prod(own.values()) <= _MOST_PAIRS:
        yield trial.symbols


@dataclasses.dataclass(frozen=True)
class _Captures:
    """What a score function's tensors hold. Its own meaning for them is not known."""

    integers: tuple[int, int]  # the range of a ramp
    magnitude: float
    marks_blocks: bool

    def __call__(self, name: str, view: View) -> Tensor:
        if name == "block_map" and self.marks_blocks:
            return torch.tensor([0, 1, 1, 1, 1, 2])[torch.randint(6, view.sizes)].to(view.dtype)
        if not name.startswith("capture"):
            return fill(name, view)
        if view.dtype.is_floating_point:  # positive, for a root or a logarithm
            return (torch.randint(4, 17, view.sizes) * self.magnitude / 16).to(view.dtype)
        if view.dtype != torch.bool:
            return _ramp(view, *self.integers)
        kept = fill(name, view)
        if kept.dim() > 1:
            kept[..., 1:2, :] = False
        return kept


def _attention_samples(trial: Trial, processors: int) -> list[Sample]:
    forward = trial.forward or trial.program
    module = _load(forward)
    views = dict(zip(module.inputs, module.describe(trial.symbols).inputs))
    dtypes = [view.dtype for name, view in views.items() if name.startswith("capture")]
    has_integers = any(not d.is_floating_point and d != torch.bool for d in dtypes)
    # Large slopes would hide the far keys, and small biases their own errors.
    magnitudes = (1.0, 1 / 64) if any(d.is_floating_point for d in dtypes) else (1.0,)
    # PyTorch's kernels read a mask itself, so its map must not say more than it does.
    markings = (True, False) if "block_map" in views and not trial.stock else (False,)
    sizes = list(_attention_sizes(trial, views["query"].sizes[1], processors))

    def liveliest(symbols: list[int], marks: bool, magnitude: float) -> Sample | None:
        keys = symbols[trial.roles["keys"]] if "keys" in trial.roles else 1
        ramps = [(0, 4), (keys // 2, keys), (1, 1), (0, 0)]
        found: list[tuple[float, Sample]] = []
        for ramp in ramps if has_integers else ramps[:1]:
            with contextlib.suppress(IndexError, ZeroDivisionError, ValueError):
                sample = _sample(forward, symbols, _Captures(ramp, magnitude, marks))
                if sample.wanted["output"].isfinite().all():
                    found.append((float(sample.wanted["log_sum"].mean()), sample))
        # The earlier ramps mask more, which is better unless they leave the rows nearly empty.
        most = max((spread for spread, _ in found), default=0)
        return next((sample for spread, sample in found if spread >= most / 2), None)

    for symbols, marks in itertools.product(sizes, markings):
        if samples := list(filter(None, (liveliest(symbols, marks, m) for m in magnitudes))):
            return [_backward_of(trial.program, s) if trial.forward else s for s in samples]
    # No inputs were found on which the user's functions are defined.
    sample = _sample(trial.plain.get("forward") or trial.plain["program"], sizes[0], fill)
    return [_backward_of(trial.plain["program"], sample) if trial.forward else sample]


def _backward_of(program: str, forward: Sample) -> Sample:
    """A row's gradients sum to zero, so a capture's could be nothing but rounding. An output that
    is halved, and a gradient that leans its way, give each row a sum that is clearly positive."""
    output = forward.wanted["output"]
    known = {**forward.inputs, **forward.wanted, "output": output / 2}

    def values(name: str, view: View) -> Tensor:
        if name == "output_grad":
            return fill(name, view) + output.sign() / 2
        return known[name] if name in known else fill(name, view)

    return _sample(program, forward.symbols, values)
