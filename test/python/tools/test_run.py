"""shiplap-run, on the CPU with Gloo and on GPUs with NCCL."""

import os
import re
import subprocess
from pathlib import Path

import dense
import pytest
import torch
from modules import NATIVE, compile_ir
from safetensors.torch import load_file
from shiplap import _runtime
from tool_runs import launch

ROOT = Path(__file__).parents[3]
FIXTURE = ROOT / "test/fixtures/version1"
pytestmark = pytest.mark.starts_program


def fixture_inputs(length=9):
    return {"x": torch.randn(1, 2, length, 4), "slopes": torch.tensor([0.5, 2.0])}


def check_fixture(folder, module, size):
    inputs = [fixture_inputs(9 + 70 * rank) for rank in range(size)]
    attended = [
        dense.attention(
            *[tensors["x"]] * 3,
            lambda s, b, h, i, j: s * (0.5 + 1.5 * h),
            lambda b, h, i, j: i >= j,
        )[0]
        for tensors in inputs
    ]
    gram = sum(2 * x.view(-1, 4).T @ x.view(-1, 4) for x in attended) / size
    wanted = [{"attended": x, "gram": gram} for x in attended]
    torch.testing.assert_close(launch(folder, module, inputs), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 3])
def test_the_ir_of_version_1(tmp_path, size):
    check_fixture(tmp_path, compile_ir(FIXTURE.with_suffix(".mlir").read_text()), size)


def test_the_module_of_version_1(tmp_path):
    check_fixture(tmp_path, FIXTURE.with_suffix(".slap").read_bytes(), 2)


@pytest.mark.parametrize("graph", ["forward", "backward"])
@pytest.mark.parametrize("stored", ["mlir", "slap"])
def test_a_gpt_of_version_1(tmp_path, graph, stored):
    """The wrapper's two graphs, and what that release gave for them."""
    read = lambda end: ROOT / f"test/fixtures/version1-gpt/{graph}.{end}"
    module = read("slap").read_bytes() if stored == "slap" else compile_ir(read("mlir").read_text())
    outputs = launch(tmp_path, module, [load_file(read("inputs.safetensors"))])
    torch.testing.assert_close(outputs, [load_file(read("outputs.safetensors"))])


COLLECTIVES = """
!x = tensor<6xTYPE>
func.func @f(%x: !x {lap.name = "x"}) -> (!x, !x, tensor<18xTYPE>, tensor<2xTYPE>, !x, !x) {
  %0 = lap.all_reduce_start mean %x on "g" : (!x) -> !lap.future<!x>
  %1 = lap.all_reduce_start max %x on "g" : (!x) -> !lap.future<!x>
  %2 = lap.all_gather_start %x on "g" : (!x) -> !lap.future<tensor<18xTYPE>>
  %3 = lap.reduce_scatter_start sum %x on "g" : (!x) -> !lap.future<tensor<2xTYPE>>
  %4 = lap.all_to_all_start %x on "g" : (!x) -> !lap.future<!x>
  %5 = lap.broadcast_start %x from 1 on "g" : (!x) -> !lap.future<!x>
  %a = lap.wait %0 : !lap.future<!x>
  %b = lap.wait %1 : !lap.future<!x>
  %c = lap.wait %2 : !lap.future<tensor<18xTYPE>>
  %d = lap.wait %3 : !lap.future<tensor<2xTYPE>>
  %e = lap.wait %4 : !lap.future<!x>
  %f = lap.wait %5 : !lap.future<!x>
  return %a, %b, %c, %d, %e, %f : !x, !x, tensor<18xTYPE>, tensor<2xTYPE>, !x, !x
}"""


@pytest.mark.gpu
@pytest.mark.parametrize("name, dtype", [("bf16", torch.bfloat16), ("i64", torch.int64)])
def test_every_collective(tmp_path, name, dtype):
    x = 3 * torch.randint(-9, 9, (3, 6))
    text = COLLECTIVES.replace("TYPE", name)
    module = compile_ir(text if dtype.is_floating_point else text.replace("mean", "min"))
    first = x.sum(0) // 3 if dtype.is_floating_point else x.amin(0)
    for rank, outputs in enumerate(launch(tmp_path, module, [{"x": row.to(dtype)} for row in x])):
        own = x[:, 2 * rank : 2 * rank + 2]
        wanted = first, x.amax(0), x.flatten(), own.sum(0), own.flatten(), x[1]
        assert [outputs[key].tolist() for key in sorted(outputs)] == [w.tolist() for w in wanted]


@pytest.mark.gpu
@pytest.mark.needs_emulator
def test_the_watchdog_does_not_poll_beside_a_call(tmp_path):
    """Rank 0 queues each collective while the one before is still waiting for rank 1."""
    module, x = compile_ir(COLLECTIVES.replace("TYPE", "f32")), {"x": torch.ones(6)}
    delay = lambda rank: {"SHIPLAP_EMULATOR_NCCL_DELAY_MS": str(120 if rank == 0 else 250)}
    for outputs in launch(tmp_path, module, [x] * 3, environment=delay):
        assert isinstance(outputs, dict), outputs
        assert [outputs[key].max() for key in sorted(outputs)] == [1, 1, 1, 3, 1, 1]


def test_ranks_with_different_sizes_are_told(tmp_path):
    module = compile_ir("""
    !x = tensor<?xf32, #lap.sizes<s0>>
    func.func @f(%x: !x {lap.name = "x"}) -> !x attributes {lap.symbols = array<i64: 4>} {
      %0 = lap.all_reduce_start sum %x on "g" : (!x) -> !lap.future<!x>
      %1 = lap.wait %0 : !lap.future<!x>
      return %1 : !x
    }""")
    first, _ = launch(tmp_path, module, [{"x": torch.ones(size)} for size in (3, 5)])
    assert "it has 3 elements of float32, but rank 1 has 5" in first


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda m, t: (m[:-100], t), "damaged"),
        (lambda m, t: (b"not a module at all", t), "not a Shiplap module"),
        (lambda m, t: (m, {"x": t["x"]}), "no input file has the tensor 'slopes'"),
        (lambda m, t: (m, {**t, "x": torch.ones(1, 3, 9, 4)}), "input 'x'"),
        (lambda m, t: (m, {**t, "x": t["x"].half()}), "float16"),
        (lambda m, t: (m, {**t, "x": t["x"].to(torch.float8_e5m2)}), "unsupported dtype F8_E5M2"),
        (lambda m, t: (m, b"\x10\0\0\0\0\0\0\0{}"), "truncated"),
        (lambda m, t: (m, (10**5).to_bytes(8, "little") + b"[" * 10**5), "nested too deeply"),
    ],
)
def test_bad_input_gives_one_error(tmp_path, change, message):
    module, tensors = change(FIXTURE.with_suffix(".slap").read_bytes(), fixture_inputs())
    (error,) = launch(tmp_path, module, [tensors])
    assert message in error and error.count("\n") == 1


def test_a_module_for_another_target_or_without_a_driver(tmp_path, monkeypatch):
    module = compile_ir(FIXTURE.with_suffix(".mlir").read_text(), "sm_90a")
    with pytest.raises(RuntimeError, match="sm_90a"):
        _runtime.Module(module, "cpu")
    monkeypatch.setenv("SHIPLAP_CUDA_LIBRARY_DIR", str(tmp_path))
    assert "CUDA driver" in launch(tmp_path, module, [fixture_inputs()])[0]
    monkeypatch.setenv("SHIPLAP_CUDA_LIBRARY_DIR", str(ROOT / "build/emulator"))
    monkeypatch.setenv("SHIPLAP_EMULATOR_ARCH", "80")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "compile it for sm_80" in launch(tmp_path, module, [fixture_inputs()])[0]


def test_the_runtime_is_small_and_links_no_framework():
    library = NATIVE / "lib/libshiplap_runtime.so"
    assert os.path.getsize(library) < 2 << 20
    needed = subprocess.check_output(["ldd", library], text=True).lower()
    assert not any(name in needed for name in ("llvm", "torch", "cuda", "nccl", "gloo", "dnnl"))


def test_driver_525_has_every_function_that_is_looked_up():
    header = (ROOT / ".venv/cuda/include/cudaTypedefs.h").read_text()
    for binary in ("lib/libshiplap_runtime.so", "bin/shiplap-run"):
        names = re.findall(
            r"\0(cu[A-Z][a-z][A-Za-z0-9]+)(?:_v(\d))?(?=\0)", (NATIVE / binary).read_text("latin1")
        )
        assert len(names) > 30
        for name, suffix in names:
            # A function has a type for each release that changed it, and then a higher suffix.
            releases = sorted(set(map(int, re.findall(rf"\*PFN_{name}_v(\d+)\)", header))))
            assert releases[-1 if suffix else 0] <= 12000, name
