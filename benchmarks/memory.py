"""A 12-layer transformer on the CPU: a step's time against its peak memory.

It compares `memory_limit` with checkpoints around layers and with PyTorch's
`activation_memory_budget`, both under Inductor and with Shiplap's kernels.
"""

import argparse
import copy
import itertools
import time
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shiplap
import torch
from chart import draw_curves
from shiplap._runtime import memory
from timing import interleaved, milliseconds, print_table, require_vectorised_inductor
from torch import nn
from torch._functorch import config
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

LAYERS, LENGTH, CLASSES, HEAD_WIDTH = 12, 1024, 256, 64
SHARES = {"A half": 1 / 2, "A third": 1 / 3, "A quarter": 1 / 4}
CHECKPOINTED, BUDGETS = (7, LAYERS), (0.35, 0.15)
LIMIT = "memory_limit"


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.first(x)).unflatten(2, (3, -1, HEAD_WIDTH))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Transformer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.checkpointed = 0  # how many of the first layers
        self.embedding = nn.Embedding(CLASSES, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, CLASSES)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for number, layer in enumerate(self.layers):
            x = (
                checkpoint(layer, x, use_reentrant=False)
                if number < self.checkpointed
                else layer(x)
            )
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


@dataclass
class Point:
    step: Callable[[], object]
    peak: int
    seconds: float = 0.0


def under_inductor(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[..., None]:
    # With code of its own, since Dynamo's cache does not tell budgets apart.
    code = (lambda model, tokens: model(tokens)).__code__.replace()
    loss = torch.compile(types.FunctionType(code, globals()))

    def step(tokens: torch.Tensor) -> None:
        loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def allocated_in(step: Callable[[], object]) -> int:
    """The most that PyTorch's allocator has out during it. Shiplap's workspace comes from there."""
    memory.cpu_workspace.shelf.clear()
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    recorded: Any = profile.profiler
    events = [event for event in recorded.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def measure(
    model: Transformer, tokens: torch.Tensor, make: Any, checkpointed: int = 0, budget: float = 1.0
) -> Point:
    model = copy.deepcopy(model)
    model.checkpointed = checkpointed
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    made = make(model, optimizer)

    def step() -> None:
        with config.patch(activation_memory_budget=budget):
            made(tokens)

    step()
    states = (tensor for state in optimizer.state.values() for tensor in state.values())
    held = sum(tensor.nbytes for tensor in (tokens, *model.parameters(), *states))
    return Point(step, held + allocated_in(step))


def time_at(curve: list[Point], peak: int) -> float | None:
    """Between two points, as if some layers did as each does. None if the curve ends above it."""
    ordered = sorted(curve, key=lambda point: point.peak)
    times = [point.seconds for point in ordered if point.peak <= peak]
    for low, high in itertools.combinations(ordered, 2):
        if low.peak <= peak < high.peak:
            share = (peak - low.peak) / (high.peak - low.peak)
            times.append(low.seconds + share * (high.seconds - low.seconds))
    return min(times, default=None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-inductor", action="store_true")
    parser.add_argument("--processor-time", action="store_true", help="on one thread")
    parser.add_argument("--picture", type=Path, help="an SVG file to draw the curves in")
    options = parser.parse_args()
    if options.processor_time:
        torch.set_num_threads(1)
    model, tokens = Transformer(options.width), torch.randint(CLASSES, (options.batch, LENGTH))

    free = measure(model, tokens, shiplap.TrainingStep)
    limits = [int(share * free.peak) for share in SHARES.values()]
    limited = lambda limit: lambda *given: shiplap.TrainingStep(*given, memory_limit=limit)
    curves = {LIMIT: [free, *(measure(model, tokens, limited(limit)) for limit in limits)]}
    systems: dict[str, Any] = {"Shiplap": (shiplap.TrainingStep, free)}
    if not options.without_inductor:
        require_vectorised_inductor()
        systems["Inductor"] = under_inductor, measure(model, tokens, under_inductor)
    for name, (make, first) in systems.items():
        by_hand = (measure(model, tokens, make, checkpointed=count) for count in CHECKPOINTED)
        curves[f"Checkpoints, {name}"] = [first, *by_hand]
        by_budget = (measure(model, tokens, make, budget=budget) for budget in BUDGETS)
        curves[f"Budget, {name}"] = [first, *by_budget]

    points = {str(id(point)): point for curve in curves.values() for point in curve}
    clock = time.process_time if options.processor_time else time.perf_counter
    times = interleaved({key: point.step for key, point in points.items()}, options.rounds, clock)
    for key, seconds in times.items():
        points[key].seconds = seconds

    mib = lambda size: f"{size / 2**20:,.0f} MiB"
    ratio = lambda seconds: f"{seconds / free.seconds:.2f}" if seconds else "-"
    print(f"\nWithout a limit, a step takes {milliseconds(free.seconds)} and {mib(free.peak)}.")
    rows = [
        (name, mib(limit), mib(own.peak), ratio(own.seconds))
        + tuple(ratio(time_at(curve, own.peak)) for curve in list(curves.values())[1:])
        for name, limit, own in zip(SHARES, limits, curves[LIMIT][1:])
    ]
    print_table(("Of that peak", "Limit", "Measured peak", *curves), rows)
    rows = [
        (n, *(f"{mib(p.peak)}, {ratio(p.seconds)}" for p in c))
        for n, c in curves.items()
        if n != LIMIT
    ]
    print_table(("Peak and time", "Nothing recomputed", "Some", "Most"), rows)
    if options.picture:
        lines = {
            n: [(p.peak / 2**20, p.seconds / free.seconds) for p in c] for n, c in curves.items()
        }
        kind = "Processor time" if options.processor_time else "Time"
        options.picture.write_text(draw_curves(lines, "Peak memory, MiB", f"{kind}, relative"))


if __name__ == "__main__":
    main()
