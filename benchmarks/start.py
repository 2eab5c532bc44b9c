"""How long a job takes to start, with empty caches and with full ones.

The jobs are a narrow Llama, beside Inductor, and a `TrainingStep` of 2,000 small tensors.
Each start is a new process. Its time is that of the first step, less the second.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import shiplap
import torch
import transformers
from models import LLAMA, step_of
from timing import forget_peak_memory, memory_mib, print_table, require_vectorised_inductor
from torch import nn

Step = Callable[[], object]


def llama(layers: int, compiler: str) -> Step:
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": layers}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**LLAMA, **sizes}))
    return step_of(model, compiler)


def many_tensors(count: int) -> Step:
    """Its layers are too small to be traced once for all."""
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(count // 2)))
    optimizer = torch.optim.AdamW(model.parameters())
    loss = lambda model, x: model(x).square().mean()
    step = shiplap.TrainingStep(model, optimizer, loss, max_grad_norm=1.0)
    return partial(step, torch.randn(8, 16))


JOBS: dict[str, Callable[[], Step]] = {
    "12 layers, Inductor": partial(llama, 12, "Inductor"),
    "12 layers": partial(llama, 12, "Shiplap"),
    "48 layers": partial(llama, 48, "Shiplap"),
    "2,000 tensors": partial(many_tensors, 2000),
}


def start(job: str) -> tuple[float, float]:
    """The seconds, and the second step's peak memory."""
    step, seconds = JOBS[job](), []
    for _ in range(2):
        forget_peak_memory()
        begin = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - begin)
    return seconds[0] - seconds[1], memory_mib("VmHWM")


def cold_and_warm(job: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {**os.environ, "SHIPLAP_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        command = [sys.executable, __file__, "--one", job]
        outputs = [subprocess.check_output(command, env=settings) for _ in range(2)]
    (cold, _), (warm, memory) = (json.loads(output.splitlines()[-1]) for output in outputs)
    return [cold, warm, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return print(json.dumps(start(options.one)))
    require_vectorised_inductor()
    results = [(job, cold_and_warm(job)) for job in options.jobs]
    rows = [(job, f"{c:.1f} s", f"{w:.1f} s", f"{m:,.0f} MiB") for job, (c, w, m) in results]
    print_table(("Job", "Cold", "Warm", "Peak memory"), rows)


if __name__ == "__main__":
    main()
