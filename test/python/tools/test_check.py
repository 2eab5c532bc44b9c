"""`python -m shiplap.check`, and the bundle's command, must get a true verdict on every job."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from shiplap._api.check import kernels

ROOT = Path(__file__).parents[3]

SCRIPT = """
import dataclasses, json, os, subprocess, time
from shiplap._api.check.isolation import Job, Runner

def hang():
    child = subprocess.Popen(["sleep", "600"])
    print(f"| pid |\\n|---|\\nnoise\\n| {child.pid} |")
    time.sleep(600)

if __name__ == "__main__":
    jobs = [
        Job("passes", print, ("| a | b |\\n|---|---|\\n| 1 | 2 |",)),
        Job("hangs", hang, limit=6),
        Job("crashes", os._exit, (1,)),
        Job("raises", int, ("x",)),
    ]
    runner, early = Runner(), []
    results = runner.run(jobs, workers=2, on_rows=early.append) + runner.run(jobs[:1], seconds=0)
    print(json.dumps([list(map(dataclasses.asdict, each)) for each in (results, early)]))
"""


def test_a_job_that_hangs_or_crashes_costs_only_itself(tmp_path):
    (tmp_path / "jobs.py").write_text(SCRIPT)
    results, early = json.loads(subprocess.check_output([sys.executable, tmp_path / "jobs.py"]))
    outcomes = [result["outcome"] for result in results]
    assert outcomes == ["passed", "timed out", "crashed", "failed", "not run"]
    assert results[0]["rows"] == [{"a": "1", "b": "2"}]
    assert "ValueError" in results[3]["log"]
    (row,) = results[1]["rows"]
    assert [row] in [result["rows"] for result in early if result["outcome"] == "running"]
    state = subprocess.run(["cat", f"/proc/{row['pid']}/stat"], capture_output=True).stdout
    assert not state or b") Z " in state


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_is_noticed(factor, monkeypatch):
    def spoiled(function, strict):
        return lambda x: function(x * factor - x.detach() * (factor - 1))

    monkeypatch.setattr(kernels, "compile", spoiled)
    error, allowed = kernels.compare("embedding, with atomics", torch.device("cpu"))
    assert error > allowed


@pytest.mark.needs_gpu
@pytest.mark.starts_program
def test_the_check_passes_and_says_on_what():
    result = subprocess.run([sys.executable, "-m", "shiplap.check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith(torch.cuda.get_device_name())
    assert result.stdout.count("| passed |") == len(kernels.CASES) + 1
    assert "| Causal attention | Shiplap | SDPA |" in result.stdout


def test_a_device_that_is_absent_is_an_error():
    command = [sys.executable, "-m", "shiplap.check", "--device", "cuda:99"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "cannot use the device cuda:99" in result.stderr


@pytest.mark.gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_the_bundles_command_fails_until_every_test_has_run(tmp_path):
    path = tmp_path / "report.json"
    command = [sys.executable, ROOT / "test/hardware/check.py", "--report", path, "--resume"]
    command += ["--only", "tests", "-k", "test_a_wait_is_noticed"]
    for options, outcome in ((["--seconds", "0"], "not run"), ([], "passed")):
        status = subprocess.run(command + options).returncode
        results = json.loads(path.read_text())["parts"]["tests"]
        assert [result["outcome"] for result in results] == ["passed", outcome]
        assert status == (outcome != "passed")
