"""Times each guess in the GPU kernels beside its default, so that one run on a card picks them.

A ratio under 1 means that the other value is faster. lowering/kernels/Tuning.cpp has the defaults.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import shiplap
import torch
from timing import RatioTable
from torch.nn import functional as F

CALLS = 10
Case = tuple[Callable[..., torch.Tensor], list[torch.Tensor]]


def leaves(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(s, dtype=dtype, device="cuda", requires_grad=True) for s in shapes]


def attention(width: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[bool], Case]:
    def case(small: bool) -> Case:
        shape = (1, 1, 40, width) if small else (4, 16, 4096, width)
        causal = lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True)
        return causal, leaves(dtype, shape, shape, shape)

    return case


def softmax(small: bool) -> Case:
    return lambda x: x.softmax(-1), leaves(torch.bfloat16, (2, 8201) if small else (4096, 50257))


def layer_norm(small: bool) -> Case:
    shapes = (40 if small else 16384, 768), (768,), (768,)
    return lambda x, *weights: F.layer_norm(x, [768], *weights), leaves(torch.float32, *shapes)


def feed_forward(small: bool) -> Case:
    tokens, width = (16, 16) if small else (16384, 768)

    def layers(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor, *biases: Any) -> torch.Tensor:
        with torch.autocast("cuda", torch.bfloat16):
            return F.linear(F.gelu(F.linear(x, up, biases[0]), approximate="tanh"), down, biases[1])

    weights = (4 * width, width), (width, 4 * width), (4 * width,), (width,)
    return layers, [*leaves(torch.bfloat16, (tokens, width)), *leaves(torch.float32, *weights)]


SM90 = "section-mib=4 section-mib=32 sm90-columns=64 tickets=0"
SM80 = "sm80-columns=16 sm80-warps=8 five-matmuls=0"
# A name, whether it takes the sm_80 kernels on any card, its function, and the values to try.
SWEEPS = [
    ("Attention, width 64", False, attention(64), f"{SM90} sm90-stages=2"),
    ("Attention, width 128", False, attention(128), SM90),
    ("sm_80, width 64", True, attention(64), f"{SM80} sm80-columns=32"),
    ("sm_80, width 128", True, attention(128), SM80),
    ("sm_80, float32", True, attention(64, torch.float32), f"{SM80} split-tiles=0"),
    ("A feed-forward layer", False, feed_forward, "epilogues=0"),
    ("A long softmax", False, softmax, "row-cache-kib=0 row-cache-kib=48"),
    ("Layer norm", False, layer_norm, "column-sum-parts=132 column-sum-parts=528"),
]


def compiled_with(case: Case, settings: list[str], calls: int) -> Callable[[], None]:
    function, inputs = case
    compiled: Any = shiplap.compile(function, strict=True)
    grad = torch.randn_like(inputs[0])

    def step() -> None:
        with mock.patch.object(
            shiplap._programs.compiler_process, "tuning", [f"--tune-{s}" for s in settings]
        ):
            for _ in range(calls):
                torch.autograd.grad(compiled(*inputs), inputs, grad)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to rehearse")
    small = parser.parse_args().small
    calls = 1 if small else CALLS
    table = RatioTable(["Kernels"], rounds=1 if small else 5, calls=calls)
    for name, is_sm80, make, settings in SWEEPS:
        case = make(small)
        with mock.patch.dict(os.environ, {"SHIPLAP_TARGET": "sm_80"} if is_sm80 else {}):
            others = {each: compiled_with(case, [each], calls) for each in settings.split()}
            table.compare([name], compiled_with(case, [], calls), others)
    table.finish()


if __name__ == "__main__":
    main()
