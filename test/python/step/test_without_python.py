"""An exported step trains under shiplap-run, and in the C example."""

import itertools
import os
import re
import subprocess

import gpt
import pytest
import ranks
import shiplap
import torch
from modules import NATIVE
from safetensors.torch import load_file, save, save_file
from tool_runs import build_c_example, compile_folder, launch
from torch import nn
from training import Pair, Tied, muon, near, tokens_of

STEPS = 4


def compile_step(folder, step, *args):
    shiplap.export(step, folder, *args)
    return compile_folder(folder)


def make_step(device):
    torch.manual_seed(0)
    model = gpt.Gpt(30, 1, 32, 2).to(device)
    # A key's bias has no gradient but rounding errors, which the usual eps would turn into steps.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-5)
    return model, shiplap.TrainingStep(model, optimizer, max_grad_norm=1.0)


def batch_of(step, rank):
    generator = torch.Generator().manual_seed(2 * step + rank)
    tokens = torch.randint(30, (2, 9 + 2 * step + rank), generator=generator)
    return {"tokens": tokens, "targets": (tokens + 1) % 30}


def in_python(rank, size):
    (model, step), losses = make_step(ranks.device), []
    for number in range(STEPS):
        tokens, targets = (t.to(ranks.device) for t in batch_of(number, rank).values())
        losses.append(step(tokens, targets, gpt.causal_mask(tokens.shape[1], ranks.device)).item())
    return losses, dict(model.named_parameters())


@pytest.mark.gpu
@pytest.mark.starts_program
def test_two_ranks_train_the_gpt_to_the_same_losses(tmp_path, device):
    sample = (tensor.to(device) for tensor in batch_of(0, 0).values())
    module = compile_step(tmp_path, make_step(device)[1], *sample, gpt.causal_mask(9, device))
    for step in range(STEPS):
        for rank in range(2):
            save_file(batch_of(step, rank), tmp_path / f"batch-{rank}-{step}")
    state, wanted = tmp_path / "state.safetensors", ranks.run(in_python, 2)
    files = ["-i", state, "-i", tmp_path / "batch-{rank}-{step}", "--steps", str(STEPS)]
    for outputs, (losses, parameters) in zip(launch(tmp_path, module, [{}, {}], *files), wanted):
        assert outputs.keys() == {"loss", *load_file(state)}
        near(outputs["loss"].item(), losses[-1])
        near({name: outputs[name] for name in parameters}, parameters, 1e-3)
        assert outputs["optimizer.steps"].eq(STEPS).all()
    if device.type == "cuda":
        return
    program, processes = build_c_example(tmp_path) / "train", []
    save_file({name: x + 1 for name, x in load_file(state).items()}, tmp_path / "other")
    for rank, state in (("0", "state.safetensors"), ("1", "other")):
        batches = [f"batch-{rank}-{step}" for step in range(STEPS)]
        command = [program, "step.slap", rank, "2", tmp_path, state, *batches]
        processes.append(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
    for process, (losses, _) in zip(processes, wanted):
        near(losses_in(process.communicate(timeout=60)[0]), losses)


def export_after_a_step(rank, size, folder):
    pair = Pair(Tied(), muon, shard=True, max_grad_norm=0.5)
    pair.run(1, lambda step, *_: tokens_of(step), tolerance=2e-2)
    shiplap.export(pair.step, folder / str(rank), *tokens_of(0))
    return pair.reference, [optimizer.state_dict() for optimizer in pair.eager]


def test_a_sharded_step_trains_on_any_ranks_from_whole_files(tmp_path):
    reference, saved = ranks.run(export_after_a_step, 2, tmp_path)[0]
    pair = Pair(reference, muon, max_grad_norm=0.5)
    for optimizer, own in zip(pair.eager, saved):
        optimizer.load_state_dict(own)
    module, state = compile_folder(tmp_path / "0"), load_file(tmp_path / "0/state.safetensors")
    scheduled = (tmp_path / "0/scheduled.mlir").read_text()
    assert "lap.reduce_scatter_start" in scheduled and "lap.all_gather_start" in scheduled

    def check(outputs, size):
        pair.ranks = size
        pair.reference.zero_grad()
        pair.backward([tokens_of(1, rank) for rank in range(size)], 0)
        nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.5)
        for optimizer in pair.eager:
            optimizer.step()
        for name, parameter in pair.reference.named_parameters():
            near(outputs[name], parameter, 5e-3)
            for key, value in (
                (pair.eager[0].state | pair.eager[1].state).get(parameter, {}).items()
            ):
                if key != "step":
                    near(outputs[f"{name}.{key}"], value, 5e-3)

    for size in (3, 1, 2):
        for rank in range(size):
            save_file({"tokens": tokens_of(1, rank)[0]}, tmp_path / f"batch-{rank}-0")
        # All take rank 0's state.
        others = [{name: x + 1 for name, x in state.items()}] * (size - 1)
        files = ["-i", tmp_path / "batch-{rank}-{step}", "--steps", "1"]
        first, *rest = launch(tmp_path, module, [state, *others], *files)
        check(first, size)
        state = {name: x for name, x in first.items() if name != "loss"}
        assert all(torch.equal(x, own[name]) for own in rest for name, x in state.items())


def compile_counter(folder):
    """A sharded step whose momentum grows by the rows of each batch."""
    model = nn.Linear(4, 3)
    optimizer, loss = torch.optim.SGD(model.parameters(), 0.0, 1.0), lambda m, x: m(x).sum()
    compile_step(folder, shiplap.TrainingStep(model, optimizer, loss, shard=True), torch.ones(2, 4))


def test_sharded_ranks_save_every_step_before_a_bad_batch(tmp_path):
    """The files that are checked before the first step are all good."""
    compile_counter(tmp_path)
    (name,) = load_file(tmp_path / "inputs.safetensors")
    for rank, step in itertools.product(range(2), range(1, 40)):
        save_file({name: torch.ones(2, 4)}, tmp_path / f"batch-{rank}-{step}")
    command = [NATIVE / "bin/shiplap-run", "step.slap", "--steps", "40", "-o", "out{rank}"]
    command += ["-i", "state.safetensors", "-i", "batch-{rank}-{step}", "--rendezvous", "meet"]
    for rank in range(2):
        os.mkfifo(tmp_path / f"batch-{rank}-0")
    processes = [
        subprocess.Popen(
            [*command, "--world-size", "2", "--rank", rank], cwd=tmp_path, stderr=subprocess.PIPE
        )
        for rank in "01"
    ]
    for rank in (1, 0):
        with open(tmp_path / f"batch-{rank}-0", "wb") as pipe:  # It opens in the first step.
            if rank:
                save_file({name: torch.ones(2, 5)}, tmp_path / "batch-1-30")
            pipe.write(save({name: torch.ones(2, 4)}))
    for rank, process in enumerate(processes):
        assert b"outputs of step 29 are saved" in process.communicate(timeout=60)[1]
        saved = load_file(tmp_path / f"out{rank}")
        near(saved["weight.momentum_buffer"], torch.full((3, 4), 60.0), 0)


def test_sharded_ranks_that_are_stopped_save_one_whole_step(tmp_path):
    compile_counter(tmp_path)
    command = [NATIVE / "bin/shiplap-run", "step.slap", "--steps", "100000000", "-o", "out{rank}"]
    command += ["-i", "state.safetensors", "-i", "inputs.safetensors", "--rendezvous", "meet"]
    processes = [
        subprocess.Popen([*command, "--world-size", "2", "--rank", rank], cwd=tmp_path, stdout=out)
        for rank, out in (("0", subprocess.PIPE), ("1", subprocess.DEVNULL))
    ]
    assert processes[0].stdout.readline()
    processes[1].terminate()
    steps = 1 + len(processes[0].stdout.readlines())
    for rank, process in enumerate(processes):
        assert process.wait(60)
        saved = load_file(tmp_path / f"out{rank}")
        near(saved["weight.momentum_buffer"], torch.full((3, 4), 2.0 * steps), 0)


def losses_in(text):
    return [float(number) for number in re.findall(r"loss (\S+)", text)]


def test_dropout_buffers_rates_and_resuming(tmp_path):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9)
    step = shiplap.TrainingStep(model, optimizer, lambda model, x: model(x).square().mean())
    compile_step(tmp_path, step, torch.randn(16, 4))
    assert not optimizer.state

    def run(state, output, steps, *more):
        files = ["-i", state, "-i", "inputs.safetensors", "-o", output, "--steps", str(steps)]
        command = [NATIVE / "bin/shiplap-run", "step.slap", *files, *more]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return result.stderr or losses_in(result.stdout)

    losses = run("state.safetensors", "after{step}", 4)
    assert len(set(losses)) == 4 and run("after1", "end", 2) == losses[2:]
    assert load_file(tmp_path / "end")["1.num_batches_tracked"] == 4
    assert torch.equal(load_file(tmp_path / "end")["0.weight"], model[0].weight)
    save_file({"optimizer.0.lr": torch.tensor(0.5, dtype=torch.float64)}, tmp_path / "rate0")
    assert run("state.safetensors", "end", 1, "-i", "rate{step}") == losses[:1]
    assert not torch.equal(load_file(tmp_path / "end")["0.weight"], model[0].weight)
    assert "cannot read 'rate1'" in run("state.safetensors", "end", 2, "-i", "rate{step}")
    assert run("after1", "after{step}", 2) == losses[2:]
