"""Runs shiplap-run, on the CPU with Gloo and on GPUs with NCCL."""

import os
import subprocess
from pathlib import Path

import ranks
import torch
from modules import NATIVE
from safetensors.torch import load_file, save_file


def launch(folder, module, inputs, *options, environment=lambda rank: {}):
    """One process for each entry of `inputs`. Gives each one's outputs, or its error."""
    folder = folder / "a földer 名"
    folder.mkdir(exist_ok=True)
    (folder / "m.slap").write_bytes(module)
    command = [NATIVE / "bin/shiplap-run", "m.slap", "-i", "in{rank}", "-o", "out{rank}", *options]
    processes = []
    for rank, tensors in enumerate(inputs):
        path = folder / f"in{rank}"
        path.write_bytes(tensors) if isinstance(tensors, bytes) else save_file(tensors, path)
        group = ["--rank", str(rank), "--world-size", str(len(inputs)), "--rendezvous", "meet"]
        group += ["--timeout", "60"]
        variables = {**os.environ, **environment(rank)}
        if ranks.use_gpus:
            group += ["--device", str(rank % torch.cuda.device_count())]
            variables.update(ranks.sharing_gpus(rank))
        settings = {"cwd": folder, "env": variables, "stderr": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen([*command, *group], **settings))
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert all(process.returncode == bool(error) for process, error in zip(processes, errors)), (
        errors
    )
    return [error or load_file(folder / f"out{rank}") for rank, error in enumerate(errors)]


def build_c_example(folder):
    """Against an installed copy of the runtime. Gives the folder that has the programs."""
    root, prefix, build = Path(__file__).parents[2], folder / "prefix", folder / "build"
    source = ["-S", root / "examples/c", "-B", build, "-G", "Ninja"]
    for arguments in (
        ["--install", root / "build", "--prefix", prefix],
        [*source, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return build


def compile_folder(folder):
    for command in (
        ["shiplap-opt", "--lap-schedule=latency=1e-7", "step.mlir", "-o", "scheduled.mlir"],
        ["shiplap-compile", "scheduled.mlir", "-o", "step.slap"],
    ):
        subprocess.run([NATIVE / "bin" / command[0], *command[1:]], cwd=folder, check=True)
    return (folder / "step.slap").read_bytes()
