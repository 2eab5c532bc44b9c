"""Attention on a GPU in bf16, forward and backward, beside PyTorch's kernels."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import shiplap
import torch
from timing import RatioTable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

DEVICE, CALLS = "cuda", 5


def variants(heads: int, length: int) -> dict[str, tuple[Any, Any]]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=DEVICE) / heads)
    document = torch.arange(length, device=DEVICE) * 6 // length
    causal = lambda b, h, i, j: i >= j
    return {
        "causal": (None, causal),
        "plain": (None, None),
        "ALiBi": (lambda s, b, h, i, j: s + (j - i) * slopes[h], causal),
        "window": (None, lambda b, h, i, j: (i >= j) & (i - j < 512)),
        "document": (None, lambda b, h, i, j: (i >= j) & (document[i] == document[j])),
        "softcap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), causal),
    }


def sdpa(backend: SDPBackend, is_causal: bool, *qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=is_causal)


def contenders(name: str, shape: tuple[int, ...]) -> dict[str, Callable[[], None]]:
    options: dict[str, Any] = {"device": DEVICE, "dtype": torch.bfloat16, "requires_grad": True}
    *qkv, gradient = (torch.randn(shape, **options) for _ in range(4))
    _, heads, length, _ = shape
    score_mod, mask_mod = variants(heads, length)[name]
    blocks = mask_mod and create_block_mask(mask_mod, None, None, length, length, DEVICE)
    mods = {"score_mod": score_mod, "block_mask": blocks}
    functions: dict[str, Any] = {
        "Shiplap": functools.partial(shiplap.flex_attention, **mods),
        "flex_attention": functools.partial(torch.compile(flex_attention, dynamic=False), **mods),
    }
    if name in ("plain", "causal"):
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
        for label, backend in backends.items():
            functions[f"SDPA, {label}"] = functools.partial(sdpa, backend, name == "causal")

    def steps(attend: Callable[..., torch.Tensor]) -> None:
        for _ in range(CALLS):
            torch.autograd.grad(attend(*qkv), qkv, gradient)

    return {key: functools.partial(steps, function) for key, function in functions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes and no peers, to rehearse")
    small = parser.parse_args().small
    # Each case has this many tokens, and heads that are this wide together.
    tokens, hidden, lengths = (64, 128, [64]) if small else (16384, 2048, [4096, 16384, 1024])
    torch._dynamo.config.recompile_limit = 256
    table = RatioTable(["Variant", "Width", "Length"], rounds=1 if small else 5, calls=CALLS)
    for length in lengths:
        for width in (128, 64):
            for name in variants(1, 1):
                peers = contenders(name, (tokens // length, hidden // width, length, width))
                ours = peers.pop("Shiplap")
                table.compare([name, width, length], ours, {} if small else peers)
    table.finish()


if __name__ == "__main__":
    main()
