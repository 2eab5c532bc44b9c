"""`shiplap.export`: a model's loss and gradients, as files for the command-line tools."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._compile import original_of
from .._ddp.wrapper import DistributedDataParallel
from .function import build
from .trace import trace


def export(model: nn.Module, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
    """Writes the loss of `model(*args, **kwargs)` and its gradients as one `lap` function.

    The loss is the model's scalar result, or its `.loss`. The folder gets the function as
    `step.mlir`, the parameters, buffers and constants as `state.safetensors`, and the arguments as
    `inputs.safetensors`. The model does not run, and stays as it was.
    """
    from safetensors.torch import save

    if not isinstance(model, nn.Module):
        raise TypeError(f"shiplap.export takes a module, not {model!r}")
    model = original_of(model.module if isinstance(model, DistributedDataParallel) else model)
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(cards), torch.enable_grad():
        text, state, inputs = build(trace(model, args, kwargs))
    plain = lambda tensor: tensor.detach().to(
        "cpu", copy=True, memory_format=torch.contiguous_format
    )
    files = {"step.mlir": text.encode()}
    for name, tensors in (("state", state), ("inputs", inputs)):
        files[f"{name}.safetensors"] = save({key: plain(value) for key, value in tensors.items()})
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        Path(folder, name).write_bytes(contents)
