"""`shiplap.export`: a model's loss and gradients, as files for the command-line tools."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._compile.api import original_of
from ..._ddp.wrapper import DistributedDataParallel
from ..._step import TrainingStep
from ..._support.files import write_whole
from .function import Tensors, build, build_step
from .trace import trace


def export(
    model: nn.Module | TrainingStep, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any
) -> None:
    """Writes the loss of `model(*args, **kwargs)` and its gradients as one `lap` function.

    The loss is the model's scalar result, or its `.loss`. The folder gets the function as
    `step.mlir`, the parameters, buffers and constants as `state.safetensors`, and the arguments as
    `inputs.safetensors`. The model does not run, and stays as it was.

    Of a `TrainingStep`, the function gives the loss and the new state, the optimizer's included.
    Once a sharded step has run, every rank must make this call, which gathers that state.
    """
    from safetensors.torch import save

    if not isinstance(model, nn.Module | TrainingStep):
        raise TypeError(f"shiplap.export takes a module or a TrainingStep, not {model!r}")
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(cards):
        if isinstance(model, TrainingStep):
            text, state, inputs = _of_step(model, args, kwargs)
        else:
            model = model.module if isinstance(model, DistributedDataParallel) else model
            parameters = dict(model.named_parameters())
            text, state, inputs = build(trace(original_of(model), None, parameters, args, kwargs))
    plain = lambda tensor: tensor.detach().to(
        "cpu", copy=True, memory_format=torch.contiguous_format
    )
    files = {"step.mlir": text.encode()}
    for name, tensors in (("state", state), ("inputs", inputs)):
        files[f"{name}.safetensors"] = save({key: plain(value) for key, value in tensors.items()})
    Path(folder).mkdir(parents=True, exist_ok=True)
    write_whole({Path(folder, name): contents for name, contents in files.items()})


def _of_step(step: TrainingStep, args: Any, kwargs: Any) -> tuple[str, Tensors, Tensors]:
    options, optimizers = step._runner.options, step._runner.optimizers
    if options.microbatches > 1:
        raise ValueError("an exported step runs its batch whole, so it must have microbatches=1")
    if options.memory_limit:
        raise ValueError(
            "an exported step serves any sizes, so it must have no memory_limit. Give the limit to "
            "shiplap-opt, as in --lap-schedule=memory-limit=1000000"
        )
    step.finish()
    optimizers.refresh()
    if optimizers.must_be_called():
        raise NotImplementedError(
            "an exported step never calls optimizer.step(), so it takes only PyTorch's own AdamW, "
            "Adam, SGD and Muon, and their hooks would not run"
        )
    optimizers.upload()
    parameters = dict(step._model.named_parameters())
    parameters.update(zip(optimizers.names, optimizers.parameters))
    traced = trace(step._model, options.loss, parameters, args, kwargs)
    return build_step(traced, optimizers, options, step._runner.context)
