"""The bundle's command keeps every figure, and its verdicts are true."""

import dataclasses
import importlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from shiplap._api.check.isolation import Result

ROOT = Path(__file__).parents[3]


@pytest.fixture
def load(monkeypatch):
    for folder in ("benchmarks", "test/hardware"):
        monkeypatch.syspath_prepend(ROOT / folder)
    return importlib.import_module


def timed(name, times, agrees="yes, 3e-03"):
    rows = [{"System": s, "Time, ms": str(time), "Agrees": agrees} for s, time in times.items()]
    return Result(name, "passed", rows=rows)


def step(name, ours, graphs, **options):
    times = {"Shiplap, TrainingStep": ours, "Inductor": 200, "Inductor, CUDA graphs": graphs}
    return timed(name, {system: time for system, time in times.items() if time}, **options)


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        (step("b", 100, 116), "met"),
        (step("b", 100, 114), "not met"),
        (step("b", 100, 116, agrees="no, inf"), "not met: wrong results in b"),
        (step("b", 100, None), "met so far"),
        (Result("b", "not run"), "met so far"),
    ],
)
def test_the_steps_bar_needs_right_results_and_the_faster_peer(load, second, verdict):
    assert load("bars").BARS[0].judge([step("a", 100, 150), second])["Verdict"] == verdict


def test_attentions_bar_holds_for_each_masked_variant(load):
    bar, flex = load("bars").BARS[2], lambda n, t: timed(n, {"Shiplap": 1, "flex_attention": t})
    assert bar.judge([flex("plain, width 64", 2)])["Verdict"] == "not measured"
    assert bar.judge([flex("plain, width 64", 1), flex("ALiBi", 1.31)])["Verdict"] == "met"
    row = bar.judge([flex("causal", 3), flex("window", 1.29)])
    assert (row["Verdict"], row["Least"]) == ("not met", "1.29x (window)")


def test_a_resumed_report_keeps_its_figures_until_there_are_better(load, tmp_path, capsys):
    report = load("report").Report(tmp_path / "first.json", "H100\nx", "r", False)
    figures = dataclasses.replace(step("a", 100, 150), outcome="failed")
    report.record("gpt2", figures)
    resumed = load("report").Report(tmp_path / "second.json", "H200\ny", "r", False)
    resumed.resume(report.path)
    resumed.record("gpt2", Result("a", "not run"), Result("b", "not run"))
    written = json.loads(resumed.path.read_text())
    assert written["parts"]["gpt2"][0] == dataclasses.asdict(figures)
    assert written["machines"] == ["H100\nx", "H200\ny"]
    statuses = []
    for result in (figures, step("a", 100, 120), step("b", 100, 130)):
        resumed.record("gpt2", result)
        statuses.append(resumed.summarise())
    assert statuses == [1, 3, 0]
    assert "1.15x | 2 of 2 | 2 | 1.20x (a) | met |" in capsys.readouterr().out


@pytest.mark.needs_gpu
@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.2, "failed"), (None, "failed")])
@pytest.mark.parametrize("kind", ["Case", "Steps"])
def test_a_benchmark_fails_on_other_results_than_the_peers(load, device, kind, factor, outcome):
    timing = load("gpu_timing")

    def make(system):
        scale = (factor or float("nan")) if system == "Shiplap" else 1
        x = torch.full((), 4.0, device=device)
        return (lambda: [x * scale]) if kind == "Case" else (lambda: x.sub_(scale / 4).clone())

    case = getattr(timing, kind)("case", make, ["Shiplap", "peer"], 1, timing.Setting(True, 8))
    assert timing.measure(case) == outcome


@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        ("true", "passed"),
        ("echo Race; false", "failed"),
        ("echo Device not supported; false", "unavailable"),
    ],
)
def test_the_sanitizers_findings_fail_a_job(load, tmp_path, monkeypatch, script, outcome):
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    job = load("sanitizer").all_jobs(60)[0]
    assert job.function(*job.arguments) == outcome


def check(path, *options, **environment):
    command = [sys.executable, ROOT / "test/hardware/check.py", "--report", path, "--resume"]
    status = subprocess.run([*command, *options], env=os.environ | environment).returncode
    return status, json.loads(path.read_text())["parts"]


@pytest.mark.gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_the_command_goes_on_until_a_case_is_compiled_compared_and_timed(tmp_path):
    path, options = (
        tmp_path / "report.json",
        ["--only", "attention", "-k", "causal, width 64, length 1024"],
    )
    status, parts = check(path, *options, "--seconds", "0")
    assert status == 3 and [result["outcome"] for result in parts["attention"]] == ["not run"]
    status, parts = check(path, *options)
    assert status == 0 and [result["outcome"] for result in parts["compiling"]] == ["passed"] * 2
    ours, *peers = parts["attention"][0]["rows"]
    assert ours["Agrees"].startswith("yes") and len(peers) == 3


@pytest.mark.gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_a_test_that_needs_two_gpus_is_no_failure(tmp_path):
    options = ["--only", "tests", "-k", "test_a_wait_is_noticed or not_the_current_one"]
    status, parts = check(tmp_path / "report.json", *options, SHIPLAP_EMULATOR_DEVICES="1")
    outcomes = sorted(result["outcome"] for result in parts["tests"])
    assert status == 0 and outcomes == ["passed", "passed", "unavailable"]


@pytest.mark.gpu
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_the_emulators_kernels_for_pytorch_may_be_packed(tmp_path):
    folder = ROOT / "build/emulator" / f"torch-{torch.__version__.partition('+')[0]}"
    shutil.copy(folder / "libshiplap-emulated-torch.so", tmp_path)
    subprocess.run([ROOT / "scripts/check-portable", tmp_path], check=True)


@pytest.mark.gpu(slow=True)
@pytest.mark.needs_emulator
@pytest.mark.starts_program
def test_the_packed_bundle_collects_its_tests_and_runs_one(tmp_path):
    subprocess.run([ROOT / "scripts/gpu-bundle"], check=True)
    subprocess.run(["tar", "xf", ROOT / "dist/shiplap-gpu.tar.gz"], cwd=tmp_path, check=True)
    command = ["shiplap-gpu/scripts/on-emulator", "shiplap-gpu/run", "--only", "tests"]
    bare = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable}
    subprocess.run([*command, "-k", "test_a_wait_is_noticed"], cwd=tmp_path, env=bare, check=True)
