"""Tests and times Shiplap on this machine's GPU, writes a JSON report and prints a summary.

It fails unless everything that was asked for has run and passed.
"""

import argparse
import collections
import dataclasses
import itertools
import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

from shiplap._api.check import jobs
from shiplap._api.check.isolation import Job, Result, Runner

ROOT = Path(__file__).resolve().parents[2]

# The share of the time for each part, in the order they run. What one leaves goes to the rest.
SHARES = {"kernels": 10, "gpt2": 20, "attention": 20, "tuning": 15, "tests": 35}
SCRIPTS = {
    "gpt2": "benchmarks/gpt2_gpu.py",
    "attention": "benchmarks/attention_gpu.py",
    "tuning": "benchmarks/tune_gpu.py",
}
PYTEST = ["-q", "--tb=short", "-p", "no:cacheprovider", "-W", "ignore"]
# These have no test for a card, and import what the bundle lacks.
PYTEST += ["--ignore=test/python/emulator", "--ignore=test/python/frontend/test_opinfo.py"]


class _Observer:
    """A pytest plugin."""

    def __init__(self):
        self.names, self.skipped = [], False

    def pytest_collection_finish(self, session):
        self.names = [item.nodeid for item in session.items]

    def pytest_runtest_logreport(self, report):
        self.skipped |= report.skipped


def list_tests(selection, path):
    import pytest

    observer = _Observer()
    options = ["-q", "--collect-only", "--continue-on-collection-errors", "-m", "gpu"]
    status = pytest.main([*PYTEST, *options, "-k", selection, "test/python"], [observer])
    Path(path).write_text(json.dumps(observer.names))
    return "failed" if status else "passed"


def run_test(name):
    import pytest
    import torch

    torch.set_num_threads(1)
    observer = _Observer()
    if pytest.main([*PYTEST, "-rs", name], [observer]):
        return "failed"
    return "skipped" if observer.skipped else "passed"


def run_script(path, *arguments):
    sys.argv = [path, *arguments]
    sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "examples")]
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise


def interleave(names):
    """One case of each test function in turn, so that a run cut short has tried them all."""
    functions = collections.defaultdict(list)
    for name in names:
        functions[name.partition("[")[0]].append(name)
    return [name for turn in itertools.zip_longest(*functions.values()) for name in turn if name]


class Report:
    """It is written at every change, since the whole run may be stopped from outside."""

    def __init__(self, path, machine, resumes):
        revision = ROOT / "REVISION"
        self.path, self.started = path, time.monotonic()
        self.machine = machine
        self.revision = revision.read_text().strip() if revision.exists() else None
        self.parts = collections.defaultdict(dict)
        if resumes and path.exists():
            earlier = json.loads(path.read_text())
            if earlier["revision"] != self.revision:
                sys.exit(f"{path} is of revision {earlier['revision']}, not {self.revision}")
            for part, results in earlier["parts"].items():
                self.parts[part] = {result["name"]: Result(**result) for result in results}

    def record(self, part, *results):
        for result in results:
            is_plain_pass = result.outcome == "passed" and not result.rows
            self.parts[part][result.name] = (
                dataclasses.replace(result, log="") if is_plain_pass else result
            )
        parts = {p: list(map(dataclasses.asdict, r.values())) for p, r in self.parts.items()}
        content = {"machine": self.machine, "revision": self.revision, "parts": parts}
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(content, indent=1))
        draft.replace(self.path)

    def pending(self, part, planned):
        """Those that have yet to pass. They count as not run until they have."""
        passed = {name for name, r in self.parts[part].items() if r.outcome == "passed"}
        left = [job for job in planned if job.name not in passed]
        self.record(part, *(Result(job.name, "not run") for job in left))
        return left

    def summarise(self):
        """Prints it, and gives whether all has passed."""
        print(f"\n{self.machine}\n\n| Part | Outcome |\n|---|---|")
        for part, results in self.parts.items():
            counts = collections.Counter(result.outcome for result in results.values())
            print(f"| {part} | {', '.join(f'{n} {outcome}' for outcome, n in counts.items())} |")
        results = [result for results in self.parts.values() for result in results.values()]
        rows = [row for result in results for row in result.rows]
        for headings, table in itertools.groupby(rows, list):
            lines = [headings, ["---"] * len(headings), *(row.values() for row in table)]
            print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")
        bad = [result for result in results if result.outcome != "passed"]
        print("", *(f"{result.outcome}: {result.name}" for result in bad[:10]), sep="\n")
        return not bad


def plan(part, options, runner, report):
    if part == "kernels":
        return jobs.comparisons("cuda")
    if part in SCRIPTS:
        arguments = (SCRIPTS[part], *["--small"] * options.small)
        return [Job(part, run_script, arguments, options.seconds)]
    with tempfile.NamedTemporaryFile("r") as listing:
        report.record(
            part, *runner.run([Job("collection", list_tests, (options.k, listing.name), 300)])
        )
        names = interleave(json.loads(listing.read() or "[]"))
    return [Job(name, run_test, (name,), options.limit) for name in names]


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--report", type=Path, default=Path("gpu-report.json"), help="where to write the report")
    add("--resume", action="store_true", help="keep what has passed in that report")
    add("--seconds", type=float, default=1800, help="for the whole run (1800)")
    add("--limit", type=float, default=240, help="seconds for one test (240)")
    add("--workers", type=int, default=min(12, os.cpu_count()), help="tests at a time")
    add("--only", nargs="+", choices=SHARES, default=list(SHARES), help="the parts to run")
    add("--small", action="store_true", help="time tiny sizes and no peers, as in the emulator")
    add("-k", default="", metavar="EXPRESSION", help="selects tests, as in pytest")
    return parser.parse_args()


def main():
    options, started = parse_options(), time.monotonic()
    path = options.report.resolve()
    os.chdir(ROOT)
    runner = Runner.that_passes(jobs.describe_machine, "cuda")
    if runner.first.outcome != "passed":
        sys.exit(f"{runner.first.log}\nThere is no GPU to use. scripts/on-emulator rehearses this.")
    options.small |= runner.first.log.startswith("Shiplap emulator")

    report = Report(path, runner.first.log.strip(), options.resume)
    parts = [part for part in SHARES if part in options.only]
    pending = {part: report.pending(part, plan(part, options, runner, report)) for part in parts}
    parts = [part for part in parts if pending[part]]
    for index, part in enumerate(parts):
        left = options.seconds - (time.monotonic() - started)
        seconds = left * SHARES[part] / sum(SHARES[later] for later in parts[index:])
        print(f"{part}: at most {seconds:.0f} s", flush=True)
        record = lambda result, part=part: report.record(part, result)
        runner.run(
            pending[part],
            seconds=seconds,
            workers=options.workers,
            on_result=record,
            on_rows=record,
        )
    has_passed = report.summarise()
    print(f"The report is {path}")
    sys.exit(not has_passed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("SHIPLAP_CACHE_DIR", cache)
        main()
