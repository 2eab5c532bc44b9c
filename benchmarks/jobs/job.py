"""What a job is: a function from a draw of sizes and settings to a contest between systems."""

import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Callable
from typing import Any

import shiplap
import torch
from torch import nn
from torch.utils import _pytree as pytree

SYSTEMS: dict[str, Callable[[Any], Any]] = {
    "Eager": lambda function: function,
    "Inductor": torch.compile,
    "Shiplap": shiplap.compile,
}
PRECISIONS = ("float32", "bfloat16", "autocast")
ALL_THREADS = torch.get_num_threads()
Run = Callable[[], Any]


class Stopwatch:
    """The sweep's clock. A run may turn it back, to leave out its own start."""

    def __init__(self) -> None:
        self.clock: Callable[[], float] = time.perf_counter
        self._left_out = 0.0

    def __call__(self) -> float:
        return self.clock() - self._left_out

    def turn_back(self, reading: float) -> None:
        self._left_out += self() - reading


STOPWATCH = Stopwatch()


class Draw:
    """A job's sizes and settings. They depend on the seed and the job's name alone."""

    def __init__(self, seed: int, name: str, **fixed: Any) -> None:
        self.random = random.Random(f"{seed} {name}")
        drawn = {
            "precision": self.random.choices(PRECISIONS, (5, 3, 2))[0],
            "backward": self.random.random() < 0.7,
            "threads": self.choose(1, ALL_THREADS),
        }
        drawn.update({key: value for key, value in fixed.items() if value is not None})
        self.precision, self.backward, self.threads = drawn.values()
        self.dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        self.sizes: list[int] = []
        torch.manual_seed(seed)

    def choose(self, *options: Any) -> Any:
        return self.random.choice(options)

    def _between(self, low: float, high: float) -> int:
        """Each doubling is as likely as any other."""
        return round(math.exp(self.random.uniform(math.log(low), math.log(high))))

    def size(self, low: float, high: float, unit: int = 1) -> int:
        """A multiple of `unit`. Half of the sizes are round, and the rest are whatever comes."""
        size = self._between(low, high)
        if self.random.random() < 0.5:
            unit = math.lcm(unit, 1 << max(size.bit_length() - 3, 0))
        self.sizes.append(max(size // unit, 1) * unit)
        return self.sizes[-1]

    def rows(self, row: int, most: int = 1 << 23) -> int:
        """How many rows of that many elements a tensor has."""
        return self.size(max(most / 256 / row, 2), max(most / row, 2))

    def matrix(self, low: int = 16, high: int = 8192, most: int = 1 << 23) -> torch.Tensor:
        width = self.size(low, high)
        return self.tensor(self.rows(width, most), width)

    def tensor(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape).to(self.dtype).requires_grad_(self.backward)

    def module(self, module: nn.Module) -> Any:
        return module.to(self.dtype)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.precision != "autocast":
            return contextlib.nullcontext()
        return torch.autocast("cpu", torch.bfloat16)


def tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor)]


@dataclasses.dataclass
class Contest:
    #: Prepares a system's run, given its name.
    enter: Callable[[str], Run]
    #: The tensors to check, from what a first run returns.
    outcome: Callable[[Any], list[torch.Tensor]] = tensors
    #: How far apart chance alone may put the outcomes, relative to their size.
    noise: float = 0.0


Job = Callable[[Draw], Contest]
JOBS: dict[str, Job] = {}


def job(function: Job) -> Job:
    JOBS[function.__name__] = function
    return function


def call(
    draw: Draw, function: Callable[..., Any], *args: Any, **systems: Callable[..., Any]
) -> Contest:
    """Each system compiles the function, unless `systems` has a function of its own for it."""
    parameters = function.parameters() if isinstance(function, nn.Module) else ()
    leaves = [tensor for tensor in (*tensors(args), *parameters) if tensor.requires_grad]
    draw.backward &= bool(leaves)
    gradient: list[torch.Tensor] = []

    def enter(system: str) -> Run:
        compiled = systems.get(system) or SYSTEMS[system](function)

        def run() -> Any:
            with torch.set_grad_enabled(draw.backward), draw.autocast():
                result = compiled(*args)
            if not draw.backward:
                return result
            first = result[0] if isinstance(result, tuple) else result
            if not gradient:
                values = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
                gradient.append(torch.empty_like(first).copy_(values))
            first.backward(gradient)
            gradients = [leaf.grad for leaf in leaves]
            for leaf in leaves:
                leaf.grad = None
            return result, gradients

        return run

    return Contest(enter)


def call_random(draw: Draw, function: Callable[..., Any], *args: Any, **systems: Any) -> Contest:
    """Systems draw different numbers, so only the norms of their results can agree."""
    enter = call(draw, function, *args, **systems).enter
    return Contest(enter, lambda result: [x.double().norm() for x in tensors(result)], 0.03)
