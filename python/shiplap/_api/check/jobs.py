"""The check's jobs. Each prints its findings, as rows of a Markdown table where it has figures."""

from __future__ import annotations

import importlib.metadata
import math
import os
import platform
import re
import warnings
from pathlib import Path

import torch

from ... import _runtime
from . import kernels, large, speed
from .isolation import Job

_DRIVER = Path("/proc/driver/nvidia/version")
_SETTINGS = ("SHIPLAP_", "CUDA_", "NCCL_", "TORCH_", "PYTORCH_")
_SECRETS = re.compile("KEY|PASS|SECRET|TOKEN")
_SPECIAL = {
    "dropout: the share that is kept": kernels.compare_dropout,
    "a TrainingStep, float32": kernels.compare_steps,
}
# A first run would otherwise replace a wrong kernel, and time kernels on a card that is shared.
UNCHECKED = {"SHIPLAP_CHECK_KERNELS": "0"}
LIMIT_SECONDS = 120.0


def _device(name: str) -> torch.device:
    return _runtime.devices.resolve(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def describe_machine(name: str) -> None:
    warnings.simplefilter("ignore")
    device = _device(name)
    torch.zeros(1, device=device).item()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB"
        place = f"{device} of {torch.cuda.device_count()}"
        print(f"{gpu.name} ({place}), sm_{gpu.major}{gpu.minor}, {size}")
        print(_DRIVER.read_text().splitlines()[0] if _DRIVER.exists() else "Driver unknown")
    else:
        print(f"CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    version = importlib.metadata.version("shiplap")
    print(f"Shiplap {version} for {_runtime.target_for(device)}, torch {torch.__version__}")
    print(f"Python {platform.python_version()}, {platform.platform()}")
    names = [n for n in sorted(os.environ) if n.startswith(_SETTINGS) and not _SECRETS.search(n)]
    print(*(f"{variable}={os.environ[variable]}" for variable in names))


def usable_gib(description: str) -> float:
    """Of the GPU that `describe_machine` has described."""
    found = re.search(r" SMs, (\d+) GiB$", description, re.MULTILINE)
    return 0.9 * int(found[1]) if found else math.inf


def compare(case: str, name: str) -> str:
    torch.set_num_threads(1)
    device = _device(name)
    if case in _SPECIAL:
        error, allowed = _SPECIAL[case](device)
    else:
        made = kernels.CASES.get(case) or large.case_for(case, device)
        error, allowed = kernels.compare(made, device)
    print(f"| Case | Error | Allowed |\n|---|---|---|\n| {case} | {error:.1e} | {allowed:.1e} |")
    return "passed" if error <= allowed else "failed"


def _time(name: str) -> str:
    shape, ours, theirs, difference = speed.time_attention(_device(name))
    print("| Causal attention | Shiplap | SDPA | Shiplap is faster by | Results differ by |")
    print("|---|---|---|---|---|")
    times = f"{1e3 * ours:.2f} ms | {1e3 * theirs:.2f} ms | {theirs / ours:.2f}x"
    print(f"| {shape} | {times} | {difference:.1e} |")
    return "passed" if difference <= speed.ALLOWED_DIFFERENCE else "failed"


def comparisons(device: str) -> list[Job]:
    """An empty `device` stands for the GPU if there is one, and otherwise for the CPU."""
    gib = dict.fromkeys([*kernels.CASES, *_SPECIAL], 1.0) | dict.fromkeys(large.CASES, large.GIB)
    return [Job(c, compare, (c, device), LIMIT_SECONDS, gib[c], UNCHECKED) for c in gib]


def timing(device: str) -> Job:
    return Job("attention beside SDPA", _time, (device,), LIMIT_SECONDS, environment=UNCHECKED)
