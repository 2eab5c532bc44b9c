"""The loss head and a grouped matmul on a GPU in bf16, forward and backward, beside Inductor."""

import functools
from collections.abc import Callable
from typing import Any

import gpu_timing
import shiplap
import torch
from gpu_timing import OURS, Case, Setting
from torch.nn import functional as F

Layer = tuple[Callable[..., torch.Tensor], list[torch.Tensor], torch.Tensor]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def loss_head(is_small: bool) -> Layer:
    tokens, width, classes = (16, 16, 67) if is_small else (8192, 2048, 128256)
    targets = torch.randint(classes, (tokens,), device="cuda")
    loss = lambda x, weight: F.cross_entropy(F.linear(x, weight).float(), targets)
    inputs = [random(tokens, width), random(classes, width) / width**0.5]
    return loss, inputs, torch.ones((), device="cuda")


def experts(is_small: bool) -> Layer:
    rows, width, count = (256, 16, 4) if is_small else (65536, 2048, 64)
    shares = (0.5 + torch.rand(count, device="cuda")).cumsum(0)
    ends = (shares / shares[-1] * rows).round().int()
    inputs = [random(rows, width), random(count, width // 2, width)]
    return lambda x, w: F.grouped_mm(x, w.mT, offs=ends), inputs, random(rows, width // 2)


LAYERS = {"The loss head, 128,256 classes": loss_head, "A grouped matmul, 64 experts": experts}


def make(setting: Setting, name: str, system: str) -> Callable[[], Any]:
    function, inputs, gradient = LAYERS[name](setting.is_rehearsal)
    ours = functools.partial(shiplap.compile, strict=True)
    compiled = (ours if system == OURS else setting.inductor)(function)
    return gpu_timing.forward_and_backward(compiled, inputs, gradient)


def cases(setting: Setting) -> list[Case]:
    return [
        Case(name, functools.partial(make, setting, name), [OURS, "Inductor"], 8.0, setting)
        for name in LAYERS
    ]


if __name__ == "__main__":
    gpu_timing.main(__doc__, cases)
