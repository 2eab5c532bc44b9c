"""The kernels' comparisons under compute-sanitizer, which does not rely on the emulator."""

import os
import shutil
import subprocess
import sys

from shiplap._api.check import jobs, kernels, large
from shiplap._api.check.isolation import Job

COMPARE = """
import sys
from shiplap._api.check import jobs
sys.exit(jobs.compare(sys.argv[1], "cuda") != "passed")
"""


def _run(tool, case):
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:{home}/bin")
    if not program:
        print("There is no compute-sanitizer.")
        return "unavailable"
    options = ["--tool", tool, "--error-exitcode", "1", "--print-limit", "5"]
    # Libraries find out what a driver has by calls that fail. The compiler uses no GPU.
    options += ["--report-api-errors", "no", "--target-processes", "application-only"]
    command = [program, *options, sys.executable, "-c", COMPARE, case]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode == 0:
        return "passed"
    print(result.stdout)
    return "unavailable" if "Device not supported" in result.stdout else "failed"


def all_jobs(limit):
    # Without PyTorch's cache, each tensor is an allocation with bounds of its own.
    environment = jobs.UNCHECKED | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    gib = dict.fromkeys(kernels.CASES, 2.0) | dict.fromkeys(large.ATTENTION, large.GIB)
    return [
        Job(f"{tool}: {case}", _run, (tool, case), limit, gib[case], environment)
        for case in gib
        for tool in ("memcheck", "racecheck")
    ]
