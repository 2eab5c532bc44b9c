"""A soft-capped loss head on the CPU: a step's time, and how far peak memory grows in it."""

import argparse
from collections.abc import Callable
from typing import Any

import shiplap
import torch
from timing import (
    forget_peak_memory,
    interleaved,
    memory_mib,
    milliseconds,
    print_table,
    require_vectorised_inductor,
)
from torch.nn import functional as F

TOKENS, WIDTH, CLASSES = 8192, 768, 50257


def head(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor, returns_logits: bool) -> Any:
    logits = F.linear(x, weight)
    loss = F.cross_entropy((30 * torch.tanh(logits / 30)).flatten(0, 1), labels.flatten())
    return loss, logits.detach() if returns_logits else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    require_vectorised_inductor()
    x = torch.randn(8, TOKENS // 8, WIDTH).requires_grad_()
    weight = (torch.randn(CLASSES, WIDTH) / 50).requires_grad_()
    labels = torch.randint(CLASSES, x.shape[:2])
    growth: dict[str, float] = {}

    def step_of(name: str, compiled: Any, returns_logits: bool) -> Callable[[], None]:
        def step() -> None:
            x.grad = weight.grad = None
            before = memory_mib("VmRSS")
            forget_peak_memory()
            compiled(x, weight, labels, returns_logits)[0].backward()
            growth[name] = memory_mib("VmHWM") - before

        return step

    systems = {
        "Shiplap": (shiplap.compile(head, strict=True), False),
        "Shiplap, with the logits returned": (shiplap.compile(head, strict=True), True),
        "Inductor": (torch.compile(head), False),
    }
    times = interleaved({name: step_of(name, *how) for name, how in systems.items()}, rounds)
    logits = 4 * TOKENS * CLASSES / 2**20
    rows = [
        (name, milliseconds(time), f"{time / times['Shiplap']:.2f}", f"{growth[name] / logits:.2f}")
        for name, time in times.items()
    ]
    print_table(("Measured", "Step", "Ratio", "Growth, in logits"), rows)


if __name__ == "__main__":
    main()
