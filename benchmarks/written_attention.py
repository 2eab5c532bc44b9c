"""Attention that is written around a softmax: beside flex_attention, and beside itself unfused.

Times are CPU time on one thread, which other work on the machine disturbs least.
"""

import argparse
import math
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import shiplap
import torch
import transformers
from shiplap._runtime import memory
from timing import (
    forget_peak_memory,
    interleaved,
    memory_mib,
    milliseconds,
    print_table,
    require_vectorised_inductor,
)
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import dropout

HEADS, WIDTH = 8, 64
SLOPES = torch.exp2(-torch.arange(1.0, HEADS + 1))


def distance(q: Any) -> Any:
    positions = torch.arange(q.shape[2])
    return positions[:, None] - positions


def with_dropout(q: Any, k: Any, v: Any, kept: Any) -> Any:
    return dropout((q @ k.mT / 8).softmax(-1), 0.2) @ v


def alibi(q: Any, k: Any, v: Any, kept: Any) -> Any:
    scores = q @ k.mT / 8 - SLOPES[:, None, None] * distance(q)
    return scores.masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v


def capped(q: Any, k: Any, v: Any, kept: Any) -> Any:
    mask = torch.where((distance(q) >= 0) & kept, 0, torch.finfo(q.dtype).min)
    return (30 * torch.tanh(q @ k.mT / 8 / 30) + mask).softmax(-1) @ v


def as_flex(kept: Any) -> dict[Any, dict[str, Any]]:
    blocks = lambda mask: create_block_mask(mask, None, None, len(kept), len(kept), "cpu")
    return {
        with_dropout: {"dropout_p": 0.2},
        alibi: {
            "score_mod": lambda s, b, h, i, j: s - SLOPES[h] * (i - j),
            "block_mask": blocks(lambda b, h, i, j: i >= j),
        },
        capped: {
            "score_mod": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
            "block_mask": blocks(lambda b, h, i, j: (i >= j) & kept[j]),
        },
    }


NAMES = {with_dropout: "Dropout", alibi: "Causal ALiBi", capped: "Causal, padded, soft cap"}


def step_of(attend: Callable[..., Any], batch: int, length: int) -> Callable[[], Any]:
    *qkv, seed = (torch.randn(batch, HEADS, length, WIDTH, requires_grad=True) for _ in range(4))
    kept = torch.arange(length) < length * 7 // 8
    step = lambda: torch.autograd.grad(attend(*qkv, kept), qkv, seed)
    step()
    return step


def peak(step: Callable[[], Any]) -> str:
    memory.cpu_workspace.shelf.clear()  # So that it counts.
    memory.return_free_pages()
    forget_peak_memory()
    before = memory_mib("VmRSS")
    step()
    return f"{memory_mib('VmHWM') - before:,.0f} MiB"


def at_long_lengths() -> None:
    rows = []
    for function, options in as_flex(torch.arange(4096) < 3584).items():
        flex = lambda q, k, v, _, options=options: shiplap.flex_attention(q, k, v, **options)
        compiled = shiplap.compile(function, strict=True)
        steps = {"written": step_of(compiled, 1, 4096), "flex": step_of(flex, 1, 4096)}
        ours, theirs = interleaved(steps, 7, time.process_time).values()
        peaks = [peak(step_of(compiled, 1, length)) for length in (4096, 8192)]
        times = milliseconds(theirs), milliseconds(ours), f"{ours / theirs:.2f}"
        rows.append((NAMES[function], *times, *peaks))
    print_table(("4,096 tokens", "`flex_attention`", "Written", "Ratio", "Peak", "At 8,192"), rows)


def at_short_lengths() -> None:
    rows, lengths = [], (8, 16, 32, 64, 128, 256)
    for function, name in NAMES.items():
        fused, unfused, ratios = shiplap.compile(function), shiplap.compile(function), []
        for length in lengths:
            steps = {"fused": step_of(fused, 1024 // length, length)}
            with mock.patch("shiplap._compile.written_attention.fuse", return_value=[]):
                steps["unfused"] = step_of(unfused, 1024 // length, length)
            ours, theirs = interleaved(steps, 31, time.process_time).values()
            ratios.append(f"{ours / theirs:.2f}")
        rows.append((name, *ratios))
    print_table(("Fused over unfused, at length", *map(str, lengths)), rows)


SIZES: dict[str, Any] = {
    **{"vocab_size": 4000, "hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8},
    "use_cache": False,
}
MODELS: dict[str, dict[str, Any]] = {
    "bloom": {},
    "gpt_oss": {"intermediate_size": 512, "num_key_value_heads": 2, "num_local_experts": 8},
}


def in_models() -> None:
    require_vectorised_inductor()
    rows, ids = [], torch.randint(4000, (1, 2048))
    for name, sizes in MODELS.items():
        config = transformers.AutoConfig.for_model(name, **SIZES, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)

        def step(compiled: Any) -> None:
            compiled.zero_grad()
            compiled(input_ids=ids, labels=ids).loss.backward()

        both = {"Inductor": torch.compile(model), "Shiplap": shiplap.compile(model, strict=True)}
        steps = {key: lambda compiled=compiled: step(compiled) for key, compiled in both.items()}
        theirs, ours = interleaved(steps, 3, time.process_time).values()
        times = milliseconds(theirs), milliseconds(ours), f"{theirs / ours:.2f}x"
        rows.append((name, *times, *map(peak, steps.values())))
    print_table(
        ("A step", "Inductor", "Shiplap", "Faster by", "Inductor's peak", "Shiplap's"), rows
    )


if __name__ == "__main__":
    parts = {"long": at_long_lengths, "short": at_short_lengths, "models": in_models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    torch.set_num_threads(1)
    for part in parser.parse_args().parts:
        parts[part]()
