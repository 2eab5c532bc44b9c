"""Files that a release of format version 2 wrote, and the results that it gave for them."""

from pathlib import Path

import pytest
import ranks
import shiplap
import torch
from modules import compile_ir
from safetensors.torch import load_file
from tool_runs import launch

FIXTURES = Path(__file__).parents[2] / "fixtures"


@pytest.mark.starts_program
@pytest.mark.parametrize("stored", ["step.mlir", "scheduled.mlir", "step.slap"])
def test_an_exported_step(tmp_path, stored):
    """Three steps of attention, batch norm and dropout, under AdamW with clipping."""
    path = FIXTURES / "version2-step" / stored
    module = path.read_bytes() if path.suffix == ".slap" else compile_ir(path.read_text())
    inputs = load_file(path.with_name("inputs.safetensors"))
    options = ["-i", path.with_name("state.safetensors"), "--steps", "3"]
    outputs = launch(tmp_path, module, [inputs], *options)
    torch.testing.assert_close(outputs, [load_file(path.with_name("outputs.safetensors"))])


def check_saved_model(rank, size, name):
    model = torch.load(FIXTURES / "version2-saved" / name, weights_only=False)
    wanted, before = load_file(FIXTURES / "version2-saved/results.safetensors"), shiplap.stats()
    y = model(wanted["x"])
    y.square().sum().backward()
    got = {"x": wanted["x"], "y": y, "grad": next(model.parameters()).grad}
    torch.testing.assert_close(got, wanted)
    after = shiplap.stats()
    assert after.compiles + after.cache_hits > before.compiles + before.cache_hits


def test_a_saved_compiled_model():
    check_saved_model(0, 1, "compiled.pt")


def test_a_saved_wrapper():
    ranks.run(check_saved_model, 2, "wrapper.pt")
