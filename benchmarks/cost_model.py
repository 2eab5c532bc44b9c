"""Compares the time that `explain` models on this CPU with the time that is measured.

The cases are the sweep's models, and attention with several score functions and masks.
"""

import argparse
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import shiplap
import torch
from jobs import JOBS, Draw, models
from timing import print_table
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

#: What to explain, and a run of it with its backward pass.
Case = tuple[str, Callable[[], Any], Callable[[], Any]]


def model_cases(seed: int) -> Iterator[Case]:
    for name, job in JOBS.items():
        if job.__module__ == models.__name__:
            draw = Draw(seed, name, precision="float32", backward=True)
            with mock.patch.object(models, "call", wraps=models.call) as call:
                run = job(draw).enter("Shiplap")
            yield (
                f"`{name}`, seed {seed}",
                functools.partial(shiplap.explain, *call.call_args.args[1:]),
                run,
            )


def attention_cases(length: int = 2048) -> Iterator[Case]:
    slopes, table, documents = torch.rand(4) / 8, torch.randn(4, 32), torch.arange(length) // 200

    def buckets(s: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return s + table[h, (4 * (i - j).abs().float().log1p()).long().clamp(max=31)]

    def same_document(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (i >= j) & (documents[i] == documents[j])

    causal = lambda b, h, i, j: i >= j
    for name, score, mask in (
        ("causal", None, causal),
        ("ALiBi", lambda s, b, h, i, j: s + slopes[h] * (j - i), causal),
        ("soft cap", lambda s, b, h, i, j: 30 * (s / 30).tanh(), causal),
        ("T5's buckets", buckets, causal),
        ("documents", None, same_document),
    ):
        blocks = create_block_mask(mask, None, None, length, length, "cpu")
        inputs = [torch.randn(1, 4, length, 64, requires_grad=True) for _ in range(3)]
        attend = functools.partial(flex_attention, score_mod=score, block_mask=blocks)
        run = models.call(Draw(0, name, precision="float32", backward=True), attend, *inputs)
        yield (
            f"Attention, {name}",
            functools.partial(shiplap.explain, attend, *inputs),
            run.enter("Shiplap"),
        )


def measure(run: Callable[[], Any]) -> tuple[float, float]:
    """The seconds of a whole run, and of the kernels and fallbacks in it."""
    run()
    wholes, kernels = [], []
    for _ in range(7):
        begin = time.perf_counter()
        run()
        wholes.append(time.perf_counter() - begin)
        with shiplap.record() as recording:
            run()
        kernels.append(sum(event.end - event.begin for event in recording.events) / 1e9)
    return statistics.median(wholes), statistics.median(kernels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = []
    for cases in (*map(model_cases, range(options.seeds)), attention_cases()):
        for name, explain, run in cases:
            modelled = explain().seconds
            whole, kernels = measure(run)
            times = (f"{1e3 * seconds:,.2f} ms" for seconds in (modelled, kernels, whole))
            rows.append([name, *times, f"{modelled / kernels:.2f}x", f"{modelled / whole:.2f}x"])
    print_table(
        [
            "Case",
            "Modelled",
            "Its commands",
            "The whole call",
            "Over the commands",
            "Over the call",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
