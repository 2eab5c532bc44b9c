"""How long a narrow Llama takes to start, with empty caches and with full ones, beside Inductor.

Each start is a new process. Its time is that of the first step, less the second.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import transformers
from models import COMPILERS, LLAMA, step_of
from timing import forget_peak_memory, memory_mib, print_table, require_vectorised_inductor


def start(layers: int, compiler: str) -> tuple[float, float]:
    """The seconds, and the second step's peak memory."""
    sizes = {"hidden_size": 128, "intermediate_size": 344, "num_hidden_layers": layers}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**LLAMA, **sizes}))
    step, seconds = step_of(model, compiler), []
    for _ in range(2):
        forget_peak_memory()
        begin = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - begin)
    return seconds[0] - seconds[1], memory_mib("VmHWM")


def cold_and_warm(layers: int, compiler: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {**os.environ, "SHIPLAP_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        command = [sys.executable, __file__, "--one", str(layers), compiler]
        outputs = [subprocess.check_output(command, env=settings) for _ in range(2)]
    (cold, _), (warm, memory) = (json.loads(output.splitlines()[-1]) for output in outputs)
    return [cold, warm, memory]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    if one := parser.parse_args().one:
        return print(json.dumps(start(int(one[0]), one[1])))
    require_vectorised_inductor()
    cases = [*((12, compiler) for compiler in COMPILERS), (48, "Shiplap")]
    results = [(case, cold_and_warm(*case)) for case in cases]
    rows = [(*case, f"{c:.1f} s", f"{w:.1f} s", f"{m:,.0f} MiB") for case, (c, w, m) in results]
    print_table(("Layers", "System", "Cold", "Warm", "Peak memory"), rows)


if __name__ == "__main__":
    main()
