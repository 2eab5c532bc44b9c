"""The sweep benchmark runs, and tells a wrong result from a right one."""

import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("lightning")


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    threads = torch.get_num_threads()
    yield importlib.import_module("sweep")
    torch.set_num_threads(threads)


def test_a_job_is_timed_and_checked(sweep, monkeypatch, capsys):
    options = sweep.parse_options(["tiny_*", "--no-inductor", "--seconds", "0", "--backward"])
    right = sweep.run_job(*options.jobs, 1, options)
    monkeypatch.setitem(sweep.SYSTEMS, "Shiplap", lambda model: lambda x: model(x) * 1.1)
    wrong = sweep.run_job(*options.jobs, 1, options)
    assert right.is_right and not wrong.is_right
    assert (
        right.draw.sizes == wrong.draw.sizes != sweep.run_job("tiny_model", 2, options).draw.sizes
    )

    sweep.print_summary([right, wrong], options.systems)
    first, second = (line for line in capsys.readouterr().out.splitlines() if "tiny_model" in line)
    assert "WRONG" in first and "WRONG" not in second
