"""From a model through shiplap-opt and shiplap-compile to shiplap-run."""

import re
import subprocess

import gpt
import pytest
import shiplap
import torch
from compare import assert_near
from modules import NATIVE
from replicas import mlp
from safetensors.torch import load_file
from tool_runs import launch
from torch import nn


def tool(name, *arguments, folder):
    command = [NATIVE / "bin" / f"shiplap-{name}", *arguments]
    return subprocess.check_output(command, cwd=folder, text=True)


def exported(folder, model, *args, **kwargs):
    """A function from each rank's arguments to each rank's outputs."""
    shiplap.export(model, folder, *args, **kwargs)
    tool("opt", "--lap-schedule", "step.mlir", "-o", "scheduled.mlir", folder=folder)
    tool("compile", "scheduled.mlir", "-o", "step.slap", folder=folder)
    module, sample = (folder / "step.slap").read_bytes(), load_file(folder / "inputs.safetensors")

    def run(*batches):
        inputs = [sample | {name: x.cpu() for name, x in batch.items()} for batch in batches]
        return launch(folder, module, inputs, "-i", folder / "state.safetensors")

    return run


def check(outputs, model, losses):
    """`losses` has a function for each rank."""
    model.zero_grad()
    for got, loss_of in zip(outputs, losses):
        assert isinstance(got, dict), got
        loss = loss_of()
        (loss / len(losses)).backward()
        assert_near(got["loss"], loss.detach().cpu(), 1e-4, "loss")
    wanted = {f"{n}.grad": p.grad.cpu() for n, p in model.named_parameters() if p.grad is not None}
    floor = 1e-3 * max(gradient.abs().max().item() for gradient in wanted.values())
    for got in outputs:
        assert {name for name in got if name.endswith(".grad")} == wanted.keys()
        for name, gradient in wanted.items():
            assert_near(got[name], gradient, 1e-4, name, floor)


@pytest.mark.gpu(slow=True)
@pytest.mark.starts_program
def test_the_gpt_with_dropout(tmp_path, device):
    model = gpt.Gpt(30, 2, 32, 2, dropout=0.25).to(device)

    def batch(size, length):
        tokens, targets = torch.randint(30, (2, size, length), device=device)
        return {"tokens": tokens, "targets": targets}

    def loss_of(batch):
        """Eager PyTorch draws other numbers, but a compiled model draws from the same seeds."""
        torch.manual_seed(1)
        return compiled(**batch, mask=gpt.causal_mask(batch["tokens"].shape[1], device))

    sample, compiled = batch(2, 12), shiplap.compile(model, strict=True)
    batches = [[batch(3, 21)], [batch(1, 135), batch(4, 5)]]
    torch.manual_seed(1)
    run = exported(tmp_path, model, *sample.values(), gpt.causal_mask(12, device))
    assert load_file(tmp_path / "inputs.safetensors").keys() == {*sample, "random.seeds"}
    assert all(parameter.grad is None for parameter in model.parameters())
    for each in batches:
        check(run(*each), model, [lambda own=own: loss_of(own) for own in each])
    (first,), (second,) = (run(sample | {"random.seeds": torch.arange(4) + n}) for n in (0, 9))
    assert first["loss"] != second["loss"]

    described = tool("run", "step.slap", "--describe", folder=tmp_path)
    assert "input tokens int64 [s0, s1]" in described and "output loss float32 []" in described
    assert "output embedding.weight.grad float32 [30, 32]" in described


@pytest.mark.gpu
@pytest.mark.starts_program
def test_llama(tmp_path, device):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 40}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)

    def batch(size, length):
        ids = torch.randint(40, (size, length), device=device)
        return {"input_ids": ids, "labels": (ids + 1) % 40}

    ids = batch(2, 8)["input_ids"]
    run = exported(tmp_path, model, ids, labels=ids)
    for each in ([batch(3, 17)], [batch(1, 6), batch(2, 33)]):
        check(run(*each), model, [lambda own=own: model(**own).loss for own in each])


class Regression(nn.Module):
    def __init__(self, extra=lambda x: x):
        super().__init__()
        self.layers, self.norm, self.extra = mlp(6, 64, 64, 3), nn.BatchNorm1d(3), extra
        self.unused, self.offset = nn.Linear(2, 2), torch.randn(3)
        self.layers[0].bias.requires_grad_(False)

    def forward(self, x, scale=1.0):
        y = self.extra(self.norm(self.layers(x))) + self.offset + torch.tensor([1.0, 2.0, 3.0])
        return (y * scale).sin().mean()


def test_buffers_constants_and_parameters_without_gradients(tmp_path):
    model, x = Regression(), torch.randn(9, 6)
    run = exported(tmp_path / "new földer", model, torch.randn(6, 4).T, scale=2.0)
    assert not model.norm.running_mean.any()
    (outputs,) = run({"x": x})
    check([outputs], model, [lambda: model(x, 2.0)])
    for name, buffer in model.named_buffers():
        torch.testing.assert_close(outputs[name], buffer)


def test_sizes_that_take_another_branch_are_refused(tmp_path):
    model = Regression(lambda y: y * 2 if 3 < len(y) <= 8 and len(y) % 2 == 0 else y)
    run = exported(tmp_path, model, torch.randn(4, 6))
    x = torch.randn(8, 6)
    check(run({"x": x}), model, [lambda: model(x)])
    for rows in (2, 5, 10):
        assert "was exported for sizes with" in run({"x": torch.randn(rows, 6)})[0]


@pytest.mark.parametrize("extra", [lambda y: y if len(y) == 1 else -y, lambda y: y.squeeze()[0]])
def test_a_size_of_one_is_refused_where_it_changes_the_meaning(tmp_path, extra):
    run = exported(tmp_path, Regression(extra).eval(), torch.randn(4, 6))
    assert "was exported for sizes with" in run({"x": torch.randn(1, 6)})[0]


def test_the_link_decides_the_buckets(tmp_path):
    shiplap.export(Regression(), tmp_path, torch.randn(4096, 6))

    def buckets(options):
        text = tool("opt", f"--lap-schedule={options}", "step.mlir", folder=tmp_path)
        return text.count("lap.all_reduce_start")

    assert buckets("latency=1") == 1 < buckets("latency=1e-7 bandwidth=1e8")
    assert buckets("latency=1 bucket-cap=1") == 7


def falls_back(y):
    return torch.linalg.pinv(y).T  # the line


def breaks(y):
    print(end="")  # the line
    return y


def depends_on_data(y):
    return y * len(y.nonzero())  # the line


@pytest.mark.parametrize("extra", [falls_back, breaks, depends_on_data])
def test_what_needs_python_is_an_error_that_names_its_line(tmp_path, extra):
    line = f"test_export.py:{extra.__code__.co_firstlineno + 1}"
    with pytest.raises(RuntimeError, match=re.escape(line)):
        shiplap.export(Regression(extra), tmp_path / "out", torch.randn(4, 6))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model", [mlp, lambda: Regression().requires_grad_(False)])
def test_a_model_without_a_loss_to_differentiate(tmp_path, model):
    with pytest.raises(ValueError, match="scalar tensor"):
        shiplap.export(model(), tmp_path, torch.randn(4, 6))
