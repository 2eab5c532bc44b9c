"""`python -m shiplap.check` must get a true verdict on every job."""

import json
import math
import subprocess
import sys

import pytest
import torch
from shiplap._api.check import jobs, kernels, large, speed

SCRIPT = """
import dataclasses, json, os, subprocess, time
from shiplap._api.check.isolation import Job, Runner

def hang():
    child = subprocess.Popen(["sleep", "600"])
    print(f"| pid |\\n|---|\\nnoise\\n| {child.pid} |")
    time.sleep(600)

def span():
    begin = time.monotonic()
    time.sleep(1)
    print(json.dumps([begin, time.monotonic(), os.getenv("SETTING")]))

if __name__ == "__main__":
    jobs = [
        Job("passes", print, ("| a | b |\\n|---|---|\\n| 1 | 2 |",)),
        Job("hangs", hang, limit=6),
        Job("crashes", os._exit, (1,)),
        Job("raises", int, ("x",)),
    ]
    runner, early = Runner(), []
    results = runner.run(jobs, workers=2, on_rows=early.append) + runner.run(jobs[:1], seconds=0)
    sized = [Job("", span, gib=gib, environment={"SETTING": str(gib)}) for gib in (6, 20, 3)]
    spans = runner.run(sized, workers=3, gib=10)
    print(json.dumps([list(map(dataclasses.asdict, each)) for each in (results, early, spans)]))
"""


def test_a_job_that_hangs_or_crashes_costs_only_itself(tmp_path):
    (tmp_path / "jobs.py").write_text(SCRIPT)
    results, early, spans = json.loads(
        subprocess.check_output([sys.executable, tmp_path / "jobs.py"])
    )
    outcomes = [result["outcome"] for result in results]
    assert outcomes == ["passed", "timed out", "crashed", "failed", "not run"]
    assert results[0]["rows"] == [{"a": "1", "b": "2"}]
    assert "ValueError" in results[3]["log"]
    (row,) = results[1]["rows"]
    assert [row] in [result["rows"] for result in early if result["outcome"] == "running"]
    state = subprocess.run(["cat", f"/proc/{row['pid']}/stat"], capture_output=True).stdout
    assert not state or b") Z " in state
    first, too_large, small = (json.loads(result["log"]) for result in spans)
    assert max(first[1], small[1]) < too_large[0] and [first[2], small[2]] == ["6", "3"]


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_gradient_is_noticed(factor, monkeypatch):
    def spoiled(function, strict):
        return lambda x: function(x * factor - x.detach() * (factor - 1))

    monkeypatch.setattr(kernels, "compile", spoiled)
    error, allowed = kernels.compare(kernels.CASES["embedding, with atomics"], torch.device("cpu"))
    assert error > allowed


def test_a_result_that_is_wrong_in_one_run_of_several_is_noticed():
    factors = iter([1, 1.01, 1])
    case = kernels.Case(lambda x: x * next(factors), [(8,)], reference=torch.clone, runs=3)
    error, allowed = kernels.compare(case, torch.device("cpu"))
    assert error > allowed


@pytest.mark.parametrize("spoiled", [0.0, math.nan])
def test_one_wrong_tile_among_thousands_is_noticed(spoiled):
    wanted = torch.randn(4096, 128, 4)
    got = wanted.bfloat16()
    assert speed.difference([got], [wanted]) < speed.ALLOWED_DIFFERENCE
    got[77, 16:32] = spoiled
    assert speed.difference([got], [wanted]) > speed.ALLOWED_DIFFERENCE


@pytest.mark.parametrize("processors", [4, 28, 108, 132, 148])
def test_each_sm_gets_four_tasks_of_attention(processors):
    for make in large.ATTENTION.values():
        _, heads, length, _ = make(processors).shapes[1]
        assert heads * math.ceil(length / 128) >= 4 * processors


def test_no_wrong_kernel_is_replaced_before_the_check_sees_it():
    every = [*jobs.comparisons(""), jobs.timing("")]
    assert {job.environment["SHIPLAP_CHECK_KERNELS"] for job in every} == {"0"}


@pytest.mark.needs_gpu
@pytest.mark.starts_program
def test_the_check_passes_and_says_on_what():
    result = subprocess.run([sys.executable, "-m", "shiplap.check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith(torch.cuda.get_device_name())
    assert result.stdout.count("| passed |") == len(jobs.comparisons(""))
    assert "| Causal attention | Shiplap | SDPA |" in result.stdout


def test_a_device_that_is_absent_is_an_error():
    command = [sys.executable, "-m", "shiplap.check", "--device", "cuda:99"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1 and "cannot use the device cuda:99" in result.stderr
