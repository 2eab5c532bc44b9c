"""Attention on a GPU in bf16, forward and backward, beside PyTorch's kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import gpu_timing
import shiplap
import torch
from gpu_timing import OURS, Case, Setting
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

FLEX = "flex_attention"
SDPA = {"SDPA, cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA, flash": SDPBackend.FLASH_ATTENTION}
VARIANTS = "causal", "ALiBi", "window", "document", "softcap", "plain", "shared keys"
LENGTHS = 4096, 16384, 1024


def mods_of(variant: str, heads: int, length: int) -> tuple[Any, Any]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    document = torch.arange(length, device="cuda") * 6 // length
    causal = lambda b, h, i, j: i >= j
    return {
        "causal": (None, causal),
        "ALiBi": (lambda s, b, h, i, j: s + (j - i) * slopes[h], causal),
        "window": (None, lambda b, h, i, j: (i >= j) & (i - j < 512)),
        "document": (None, lambda b, h, i, j: (i >= j) & (document[i] == document[j])),
        "softcap": (lambda s, b, h, i, j: 30 * torch.tanh(s / 30), causal),
        "plain": (None, None),
        "shared keys": (None, causal),
    }[variant]


def sdpa(backend: SDPBackend, *qkv: torch.Tensor, **options: bool) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(*qkv, **options)


def make(setting: Setting, variant: str, width: int, length: int, system: str) -> Callable[[], Any]:
    # Each case has 16,384 tokens, and heads that are 2,048 wide together.
    batch, heads = 16384 // length, 2048 // width
    if setting.is_rehearsal:
        batch, heads, length = 1, 4, 64
    shared = variant == "shared keys"
    key_heads = heads // 4 if shared else heads
    *qkv, gradient = (
        torch.randn(batch, count, length, width, device="cuda", dtype=torch.bfloat16)
        for count in (heads, key_heads, key_heads, heads)
    )
    score_mod, mask_mod = mods_of(variant, heads, length)
    attend: Any
    if system in SDPA:
        backend = SDPBackend.MATH if setting.is_rehearsal else SDPA[system]
        attend = functools.partial(sdpa, backend, is_causal=bool(mask_mod), enable_gqa=shared)
    else:
        blocks = mask_mod and create_block_mask(mask_mod, None, None, length, length, "cuda")
        flex = shiplap.flex_attention if system == OURS else setting.inductor(flex_attention)
        attend = functools.partial(flex, score_mod=score_mod, block_mask=blocks, enable_gqa=shared)
    return gpu_timing.forward_and_backward(attend, qkv, gradient)


def cases(
    setting: Setting, lengths: Sequence[int] = LENGTHS, variants: Sequence[str] = VARIANTS
) -> list[Case]:
    return [
        Case(
            f"{variant}, width {width}, length {length}",
            functools.partial(make, setting, variant, width, length),
            [OURS, FLEX, *(SDPA if variant in ("causal", "plain", "shared keys") else ())],
            1.5 if length <= 4096 else 4.0,
            setting,
        )
        for length in lengths
        for variant in variants
        for width in (128, 64)
    ]


if __name__ == "__main__":
    gpu_timing.main(__doc__, cases)
