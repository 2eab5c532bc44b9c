"""The check's jobs. Each prints its findings, as rows of a Markdown table where it has figures."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import warnings
from pathlib import Path

import torch

from ... import _runtime
from . import kernels, speed
from .isolation import Job

_DRIVER = Path("/proc/driver/nvidia/version")
_SETTINGS = ("SHIPLAP_", "CUDA_", "NCCL_", "TORCH_", "PYTORCH_")
_SECRETS = re.compile("KEY|PASS|SECRET|TOKEN")
_DROPOUT = "dropout: the share that is kept"
LIMIT_SECONDS = 120.0


def _device(name: str) -> torch.device:
    return _runtime.devices.resolve(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def describe_machine(name: str) -> None:
    warnings.simplefilter("ignore")
    device = _device(name)
    torch.zeros(1, device=device).item()
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        print(f"{gpu.name} ({device} of {torch.cuda.device_count()}), sm_{gpu.major}{gpu.minor}")
        print(_DRIVER.read_text().splitlines()[0] if _DRIVER.exists() else "Driver unknown")
    else:
        print(f"CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    version = importlib.metadata.version("shiplap")
    print(f"Shiplap {version} for {_runtime.target_for(device)}, torch {torch.__version__}")
    print(f"Python {platform.python_version()}, {platform.platform()}")
    names = [n for n in sorted(os.environ) if n.startswith(_SETTINGS) and not _SECRETS.search(n)]
    print(*(f"{variable}={os.environ[variable]}" for variable in names))


def _compare(case: str, name: str) -> str:
    torch.set_num_threads(1)
    device = _device(name)
    error, allowed = (
        kernels.compare_dropout(device) if case == _DROPOUT else kernels.compare(case, device)
    )
    print(f"| Case | Error | Allowed |\n|---|---|---|\n| {case} | {error:.1e} | {allowed:.1e} |")
    return "passed" if error <= allowed else "failed"


def _time(name: str) -> None:
    shape, ours, theirs = speed.time_attention(_device(name))
    print("| Causal attention | Shiplap | SDPA | Shiplap is faster by |\n|---|---|---|---|")
    print(f"| {shape} | {1e3 * ours:.2f} ms | {1e3 * theirs:.2f} ms | {theirs / ours:.2f}x |")


def comparisons(device: str) -> list[Job]:
    """An empty `device` stands for the GPU if there is one, and otherwise for the CPU."""
    return [Job(c, _compare, (c, device), LIMIT_SECONDS) for c in (*kernels.CASES, _DROPOUT)]


def timing(device: str) -> Job:
    return Job("attention beside SDPA", _time, (device,), LIMIT_SECONDS)
