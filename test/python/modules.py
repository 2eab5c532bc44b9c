"""Compiles hand-written IR, for the tests of the runtime and the tools."""

import functools
import subprocess
import tempfile
from pathlib import Path

import ranks
import shiplap
import torch
from shiplap import _runtime

NATIVE = Path(shiplap.__file__).parent / "_native"
TYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
}


def compile_ir(text, target=None):
    """The bytes of a module, by default for the device that the test runs on."""
    return _compile(text, target or _runtime.target_for("cuda" if ranks.use_gpus else "cpu"))


@functools.cache
def _compile(text, target):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "module.slap")
        command = [NATIVE / "bin/shiplap-compile", "-o", path]
        command += ["--target", target]
        subprocess.run(command, input=text, text=True, check=True)
        return path.read_bytes()


def tensor_type(symbols, dtype):
    """A tensor whose sizes are the symbols with these numbers."""
    sizes = ", ".join(f"s{symbol}" for symbol in symbols)
    return f"tensor<{'?x' * len(symbols)}{TYPES[dtype]}, #lap.sizes<{sizes}>>"


def matmul_ir(dtype, flips="NNN", batched=False, bias=False):
    """lhs x rhs for any sizes. Each T in `flips` stores lhs, rhs or the result transposed."""
    batch = [3] if batched else []
    swap = "[0, 2, 1]" if batched else "[1, 0]"
    plain, stored = [], []
    for flip, dims in zip(flips, ([0, 1], [1, 2], [0, 2])):
        plain.append(tensor_type(batch + dims, dtype))
        stored.append(tensor_type(batch + (dims[::-1] if flip == "T" else dims), dtype))
    same = "[0, 1, 2]" if batched else "[0, 1]"
    order = [swap if flip == "T" else same for flip in flips]
    row = f", {tensor_type([2], dtype)}" if bias else ""
    hints = ", ".join(["64"] * (3 + batched))
    return f"""
    func.func @product(%a: {stored[0]}, %b: {stored[1]}{row.replace(",", ", %bias:", 1)})
        -> {stored[2]} attributes {{lap.symbols = array<i64: {hints}>}} {{
      %lhs = lap.permute %a {order[0]} : {stored[0]} -> {plain[0]}
      %rhs = lap.permute %b {order[1]} : {stored[1]} -> {plain[1]}
      %c = lap.matmul %lhs, %rhs {"bias %bias" if bias else ""}
          : ({plain[0]}, {plain[1]}{row}) -> {plain[2]} loc("model.py":3:0)
      %result = lap.permute %c {order[2]} : {plain[2]} -> {stored[2]}
      return %result : {stored[2]}
    }}"""
