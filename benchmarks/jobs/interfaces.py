"""A Llama through each interface, beside the stock way to do the same.

`shiplap.compile` and the two attention functions have their jobs in the other modules.
"""

import copy
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import safetensors.torch
import shiplap
import shiplap.huggingface
import shiplap.lightning
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from .job import STOPWATCH, SYSTEMS, Contest, Draw, Run, call, job
from .models import Loss, make_llama, tokens

#: The steps of a run that starts a trainer or a process.
STEPS = 10
#: With the usual `eps`, the update of a gradient near zero is mostly rounding.
ADAMW: dict[str, Any] = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.0}
FOLDER = tempfile.TemporaryDirectory()


def training(draw: Draw, enter: Callable[[str, Loss, Tensor], Run]) -> Contest:
    """Each system trains a copy, and a run returns its parameters. Their change is checked."""
    draw.backward = True
    model = Loss(make_llama(draw, 1))
    ids = tokens(draw, model.model)
    return Contest(
        lambda system: enter(system, copy.deepcopy(model), ids),
        lambda trained: [x - first for x, first in zip(trained, model.parameters(), strict=True)],
    )


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), **ADAMW, fused=True)


def plain_loop(draw: Draw, model: Any, ids: Tensor, steps: int = 1) -> Run:
    optimizer = adamw(model)

    def run() -> Any:
        for _ in range(steps):
            optimizer.zero_grad()
            with draw.autocast():
                loss = model(ids)
            loss.backward()
            optimizer.step()
        return model.parameters()

    return run


def join_group() -> None:
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@job
def backend(draw: Draw) -> Contest:
    model = Loss(make_llama(draw, 1))
    ours = torch.compile(model, backend="shiplap")
    return call(draw, model, tokens(draw, model.model), Shiplap=ours)


@job
def wrapper(draw: Draw) -> Contest:
    """On one rank, so it has the buckets' cost without the link's."""

    def enter(system: str, model: Loss, ids: Tensor) -> Run:
        join_group()
        if system == "Shiplap":
            return plain_loop(draw, shiplap.DistributedDataParallel(model), ids)
        return plain_loop(draw, SYSTEMS[system](nn.parallel.DistributedDataParallel(model)), ids)

    return training(draw, enter)


def make_step(draw: Draw, model: Loss) -> shiplap.TrainingStep:
    def loss(model: Loss, ids: Tensor) -> Any:
        with draw.autocast():
            return model(ids)

    return shiplap.TrainingStep(model, torch.optim.AdamW(model.parameters(), **ADAMW), loss)


@job
def training_step(draw: Draw) -> Contest:
    def enter(system: str, model: Loss, ids: Tensor) -> Run:
        if system != "Shiplap":
            return plain_loop(draw, SYSTEMS[system](model), ids)
        step = make_step(draw, model)

        def run() -> Any:
            step(ids)
            return model.parameters()

        return run

    return training(draw, enter)


@job
def shiplap_run(draw: Draw) -> Contest:
    """Its time includes starting the process, and reading and writing the files."""

    def enter(system: str, model: Loss, ids: Tensor) -> Run:
        if system != "Shiplap":
            return plain_loop(draw, SYSTEMS[system](model), ids, STEPS)
        folder, tools = tempfile.mkdtemp(dir=FOLDER.name), Path(shiplap.__file__).parent
        shiplap.export(make_step(draw, model), folder, ids)

        def tool(name: str, arguments: str) -> None:
            command = [tools / "_native/bin" / name, *arguments.split()]
            settings = {**os.environ, "OMP_NUM_THREADS": str(draw.threads)}
            subprocess.run(command, cwd=folder, env=settings, check=True, stdout=subprocess.PIPE)

        def read() -> Any:
            trained = safetensors.torch.load_file(f"{folder}/trained")
            yield from (trained[name] for name, _ in model.named_parameters())

        def run() -> Any:
            files = "-i state.safetensors -i inputs.safetensors -o trained"
            tool("shiplap-run", f"step.slap --steps {STEPS} {files}")
            return read()

        tool("shiplap-compile", "step.mlir -o step.slap")
        return run

    return training(draw, enter)


class Clocked:
    """Starts the clock after a trainer's second step. Its first steps trace the model again."""

    def __init__(self) -> None:
        self.steps, self.started = 0, STOPWATCH()

    def count_step(self, *_: Any, **__: Any) -> None:
        self.steps += 1
        if self.steps == 2:
            STOPWATCH.turn_back(self.started)


class ClockedTrainer(Clocked, transformers.TrainerCallback):
    on_step_end = Clocked.count_step


class ClockedFit(Clocked, lightning.Callback):
    on_train_batch_end = Clocked.count_step


@job
def trainer(draw: Draw) -> Contest:
    def enter(system: str, model: Loss, ids: Tensor) -> Run:
        AcceleratorState._reset_state(reset_partial_state=True)
        arguments = transformers.TrainingArguments(
            FOLDER.name,
            max_steps=STEPS,
            per_device_train_batch_size=len(ids),
            learning_rate=ADAMW["lr"],
            adam_epsilon=ADAMW["eps"],
            bf16=draw.precision == "autocast",
            torch_compile=system == "Inductor",
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        kind = shiplap.huggingface.Trainer if system == "Shiplap" else transformers.Trainer
        data = [{"input_ids": row, "labels": row} for row in ids.repeat(STEPS, 1)]
        trainer = kind(model.model, arguments, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)

        def run() -> Any:
            trainer.add_callback(ClockedTrainer)
            trainer.train()
            trainer.remove_callback(ClockedTrainer)
            return model.parameters()

        return run

    return training(draw, enter)


class Lit(lightning.LightningModule):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def training_step(self, ids: Tensor) -> Any:
        return self.model(ids)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), **ADAMW)


@job
def lightning_fit(draw: Draw) -> Contest:
    def enter(system: str, model: Loss, ids: Tensor) -> Run:
        join_group()
        ours = system == "Shiplap"
        module = Lit(model if ours else SYSTEMS[system](model))

        def run() -> Any:
            lightning.Trainer(
                strategy="shiplap" if ours else "ddp",
                accelerator="cpu",
                precision="bf16-mixed" if draw.precision == "autocast" else "32-true",
                max_epochs=1,
                barebones=True,
                callbacks=ClockedFit(),
            ).fit(module, iter([ids] * STEPS))
            return model.parameters()

        return run

    return training(draw, enter)


@job
def generate(draw: Draw) -> Contest:
    draw.backward = False
    model = make_llama(draw).eval()
    prompt = tokens(draw, model)

    def same_token(ids: Tensor, scores: Tensor) -> Tensor:
        """A near tie must not lead the systems to different texts."""
        return scores.index_fill(1, torch.tensor(ids.shape[1]), torch.inf)

    def enter(system: str) -> Run:
        own = copy.deepcopy(model)
        own.forward = SYSTEMS[system](own.forward)

        def run() -> Any:
            with draw.autocast():
                return own.generate(
                    prompt,
                    attention_mask=torch.ones_like(prompt),
                    max_new_tokens=24,
                    use_cache=True,
                    logits_processor=[same_token],
                    output_logits=True,
                    return_dict_in_generate=True,
                ).logits

        return run

    return Contest(enter)
