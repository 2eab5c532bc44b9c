"""Shiplap as a user gets it: a wheel, a CMake package, and beside the oldest PyTorch."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from shiplap._api import tools
from tool_runs import build_c_example

ROOT = Path(__file__).parents[3]

TRAIN = """
import pathlib, sys, torch, shiplap
assert pathlib.Path(shiplap.__file__).is_relative_to(sys.prefix)
model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0)
x, optimizer = torch.randn(5, 3, 16), torch.optim.SGD(model.parameters(), 0.1)
loss = torch.compile(model, backend="shiplap")(x)[..., 0].sum()
loss.backward()
optimizer.step()
assert model(x)[..., 0].sum() < loss and shiplap.stats().compiles == 2
assert sys.prefix in next(line for line in open("/proc/self/maps") if "shiplap_runtime" in line)
"""

LOAD = """
import ctypes
for name in ("libnccl.so.2", "libcublasLt.so.13"):
    ctypes.CDLL(name)
    assert "site-packages/nvidia/" in next(line for line in open("/proc/self/maps") if name in line)
"""


@pytest.mark.parametrize("folder", ["build", pytest.param("build-wheel", marks=pytest.mark.slow)])
def test_the_wheel_trains_outside_the_checkout(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("SHIPLAP_BUILD_DIR", folder)
    pip = [sys.executable, "-m", "pip"]
    build = [*pip, "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("shiplap-*-py3-none-manylinux_2_34_x86_64.whl")
    assert wheel.stat().st_size < 50 << 20

    home = tmp_path / "a home"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    python = home / "bin/python"
    subprocess.run([*pip, "--python", python, "install", "-q", "--no-deps", wheel], check=True)
    (site,) = home.glob("lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    assert (site / "shiplap/_native/include/shiplap/runtime.h").exists()
    bare = {"PATH": "/usr/bin:/bin", "SHIPLAP_CACHE_DIR": str(tmp_path), "SHIPLAP_STRICT": "1"}
    subprocess.run([python, "-c", TRAIN], check=True, cwd=tmp_path, env=bare)
    usage = subprocess.check_output([python, "-m", "shiplap.check", "--help"], env=bare)
    assert b"--device" in usage
    source = ROOT / "examples/c/gradient.mlir"
    planned = subprocess.check_output([home / "bin/shiplap-opt", "--lap-compile", source], env=bare)
    assert b"plan.matmul" in planned
    assert b"LLVM" not in subprocess.check_output(
        ["ldd", site / "shiplap/_native/bin/shiplap-compile"]
    )


def test_the_wheels_commands_find_the_cuda_libraries_that_pip_installed(monkeypatch):
    run = lambda *call: subprocess.run([sys.executable, "-c", LOAD], env=call[2], check=True)
    monkeypatch.setattr(os, "execve", run)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/users/own")
    assert tools.with_pips_cuda()["LD_LIBRARY_PATH"].startswith("/the/users/own:")
    tools.main()


def test_packing_refuses_a_binary_that_rhel_9_cannot_load(tmp_path):
    source = "unsigned arc4random(void); int main(void) { return arc4random(); }"
    command = ["cc", "-x", "c", "-", "-o", tmp_path / "tool", "-Wl,--no-as-needed", "-lzstd"]
    subprocess.run(command, input=source, text=True, check=True)
    check = [ROOT / "scripts/check-portable", tmp_path]
    result = subprocess.run(check, capture_output=True, text=True)
    assert result.returncode and "needs arc4random of GLIBC 2.36" in result.stderr
    assert "needs libzstd.so.1" in result.stderr


def test_a_missing_system_package_is_named(tmp_path):
    (tmp_path / "dpkg-query").write_text('#!/bin/sh\n[ "$4" = lld-22 ] || printf installed\n')
    (tmp_path / "dpkg-query").chmod(0o755)
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, "setup.py", "build_py"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode and result.stderr.endswith("apt-get install lld-22\n")


def test_the_c_example_builds_against_the_installed_package(tmp_path):
    build, source = build_c_example(tmp_path), ROOT / "examples/c/gradient.mlir"
    compiler = tmp_path / "prefix/bin/shiplap-compile"
    subprocess.run([compiler, source, "-o", tmp_path / "m.slap"], check=True)
    commands = [[build / "example", tmp_path / "m.slap", rank, "2", tmp_path] for rank in "01"]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [rank.communicate(timeout=60)[0] for rank in ranks] == ["4 6 5 0.5\n"] * 2
