"""Scales the compiler's time for a kernel to one call on this machine.

A module serves many sizes and masks, so the compiler prices it at rounded sizes, with no mask's
values, and on a typical machine.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch

from .._distributed import machine
from .._programs.program import Program
from .._torch import core
from .masks import Skipped

_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max}
_SKIPS = re.compile(r", skips (\d+)% of tiles")


class Pricer:
    """For the commands of one program. `symbols` have the call's values."""

    def __init__(self, program: Program, symbols: Sequence[int], skipped: Skipped) -> None:
        self.program, self._skipped = program, skipped
        self._typical = _scope(program.report["symbols"])
        self._actual = self._typical | _scope(symbols)
        self._assumed = self._measured = program.report["machine"]
        if not program.target.startswith("sm_"):
            with core.real_tensors():
                self._measured = machine.measure(torch.device("cpu"))

    def price(self, command: dict[str, Any]) -> dict[str, Any]:
        """The command's `variant`, `flops` and `seconds`."""
        variant, kept = self._apply_mask(command)
        typical, actual = (
            [[eval(size, scope) for size in shape] for shape in command["shapes"]]
            for scope in (self._typical, self._actual)
        )
        assumed, measured = self._assumed, self._measured
        memory, spent = (
            command["bytes"] / assumed["bandwidth"],
            command["seconds"] - assumed["launch"],
        )
        is_product = command["kind"] == "matmul" or _is_attention(command)
        rate = "half_flops" if is_product and command["is_half"] else "flops"
        # The compiler's time is that of the slower of the two.
        arithmetic = spent if spent > 1.001 * memory else command["flops"] / assumed[rate]
        arithmetic *= kept * _ratio(_steps(command, actual), _steps(command, typical))
        memory *= _ratio(*(sum(map(math.prod, shapes)) for shapes in (actual, typical)))
        seconds = measured["launch"] + max(
            memory * assumed["bandwidth"] / measured["bandwidth"],
            arithmetic * assumed[rate] / measured[rate],
        )
        return {"variant": variant, "flops": round(kept * command["flops"]), "seconds": seconds}

    def price_calls(self) -> float:
        """The seconds of all the ops that PyTorch runs. Only their tensors' sizes are known."""
        calls = (each for each in self.program.report["commands"] if each["kind"] == "call")
        return sum(self.price(call)["seconds"] for call in calls)

    def _apply_mask(self, command: dict[str, Any]) -> tuple[str, float]:
        """The variant, and the share of the work that is left."""
        variant, said = command["variant"], _SKIPS.search(command["variant"])
        known = int(said[1]) / 100 if said else 0
        real = self._skipped.get((command["source"], command["module"]), 0)
        if real <= known or not _is_attention(command):
            return variant, 1
        return f"{_SKIPS.sub('', variant)}, skips {real:.0%} of tiles", (1 - real) / (1 - known)


def _scope(symbols: Sequence[int]) -> dict[str, Any]:
    """A size in a report is an expression of these names."""
    return {"__builtins__": {}, **_FUNCTIONS, **{f"s{n}": value for n, value in enumerate(symbols)}}


def _is_attention(command: dict[str, Any]) -> bool:
    ranks = [len(shape) for shape in command["shapes"][:3]]
    return bool(command["name"].startswith("attention")) and ranks == [4, 4, 4]


def _steps(command: dict[str, Any], shapes: list[list[int]]) -> int:
    """What a command's arithmetic is proportional to."""
    if command["kind"] == "matmul":
        return math.prod(shapes[0]) * shapes[1][-1]
    if _is_attention(command):
        return math.prod(shapes[0]) * shapes[1][2]
    return max(map(math.prod, shapes), default=0)


def _ratio(actual: int, typical: int) -> float:
    return actual / typical if typical else 1
