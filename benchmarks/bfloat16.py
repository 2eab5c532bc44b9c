"""A Llama's step in bfloat16 beside Inductor, its share of the processor's peak, and its parts."""

import argparse
import collections
import ctypes
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable

import shiplap
import torch
from models import BATCH, COMPILERS, LENGTH, MODELS, step_of
from timing import interleaved, milliseconds, print_table, require_vectorised_inductor

SUMS, ROUNDS = 16, 20_000_000
#: One instruction multiplies and adds 32 pairs of numbers.
PEAK_FLOPS = 64 * SUMS * ROUNDS
PRODUCTS = "".join(f"vdpbf16ps %zmm31, %zmm31, %zmm{i};" for i in range(SUMS))
PEAK_LOOP = f"""
void multiply(void) {{
  for (long round = 0; round < {ROUNDS}; ++round)
    __asm__ volatile("{PRODUCTS}");
}}
"""


def peak_rate() -> float:
    """Of AVX-512's bf16 products, in operations a second: one core's, times the threads."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O1", "-shared", "-xc", "-", "-o", f"{folder}/peak.so"]
        subprocess.run(command, input=PEAK_LOOP, text=True, check=True)
        multiply = ctypes.CDLL(f"{folder}/peak.so").multiply
    seconds = interleaved({"peak": multiply}, 5, time.thread_time)["peak"]
    return PEAK_FLOPS / seconds * torch.get_num_threads()


def shares_of(step: Callable[[], None]) -> list[float]:
    """Of one step's time: matmuls, attention, other kernels, and the rest."""
    with shiplap.record() as recording:
        begin = time.monotonic_ns()
        step()
        whole = time.monotonic_ns() - begin
    parts: collections.Counter[str] = collections.Counter()
    for event in recording.events:
        kind = event.name.partition("_")[0]
        parts[kind if kind in ("matmul", "attention") else "loops"] += event.end - event.begin
    times = parts["matmul"], parts["attention"], parts["loops"], whole - parts.total()
    return [part / whole for part in times]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cpu.get_capabilities().get("avx512_bf16"):
        raise SystemExit("This processor has no bf16 instructions")
    require_vectorised_inductor()
    model = MODELS["Llama"]().bfloat16()
    steps = {compiler: step_of(model, compiler) for compiler in COMPILERS}
    theirs, ours = interleaved(steps, 9).values()

    ids = torch.zeros(BATCH, LENGTH, dtype=torch.long)
    kernels = shiplap.explain(model, input_ids=ids, labels=ids).kernels
    flops = sum(k.flops for k in kernels if k.name.startswith(("matmul", "attention")))
    share = flops / ours / peak_rate()
    row = milliseconds(theirs), milliseconds(ours), f"{theirs / ours:.2f}x", f"{share:.0%}"
    print_table(("A step", *COMPILERS, "Ratio", "Of the peak"), [("Llama, bfloat16", *row)])

    shares = map(statistics.median, zip(*(shares_of(steps["Shiplap"]) for _ in range(9))))
    print_table(
        ("Matmuls", "Attention", "Other kernels", "Python and allocation"),
        [[f"{share:.0%}" for share in shares]],
    )


if __name__ == "__main__":
    main()
