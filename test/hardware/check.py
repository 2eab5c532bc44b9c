"""Tests and times Shiplap on this machine's GPU, writes a JSON report and prints a summary.

Its exit status is 1 if anything failed, and otherwise 3 if anything has yet to run.
"""

import argparse
import dataclasses
import os
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
STARTED = time.monotonic()
sys.path.append(str(ROOT / "benchmarks"))

import attention_gpu  # noqa: E402
import gpt2_gpu  # noqa: E402
import gpu_timing  # noqa: E402
import layers_gpu  # noqa: E402
import sanitizer  # noqa: E402
import suite  # noqa: E402
from report import COMPILING, GOOD, UNFINISHED, Report  # noqa: E402
from shiplap._api.check import jobs  # noqa: E402
from shiplap._api.check.isolation import Job, Result, Runner  # noqa: E402

PARTS = "kernels", "gpt2", "attention", "sanitizer", "tests", "models", "layers"
# The ranks' NCCL kernels spin through their turns on a card that they share.
TESTS_WITH_RANKS_AT_ONCE = 2


@dataclasses.dataclass
class Round:
    """Each entry is a part, and a job or a case of it.

    together: jobs that share the card. The cases of `timed` compile beside them.
    timed: cases that then have the card to themselves, in turn.
    """

    together: list = dataclasses.field(default_factory=list)
    timed: list = dataclasses.field(default_factory=list)
    workers: int | None = None

    def only(self, keeps):
        pick = lambda entries: [(part, each) for part, each in entries if keeps(part, each.name)]
        return Round(pick(self.together), pick(self.timed), self.workers)


def of(part, entries):
    return [(part, entry) for entry in entries]


def compiling_jobs(cases, limit):
    """Inductor's steps take longest, so they start first. SDPA has nothing to compile."""
    pairs = [(c, system) for c in cases for system in c.systems if system not in attention_gpu.SDPA]
    pairs.sort(key=lambda pair: (pair[1].startswith(gpu_timing.OURS), -pair[0].gib))
    return [
        Job(
            f"{c.name}: {system}", gpu_timing.fill_caches, (c, system), limit, c.gib, jobs.UNCHECKED
        )
        for c, system in pairs
    ]


class Check:
    def __init__(self, options, runner, report):
        self.options, self.runner, self.report = options, runner, report
        self.gib = jobs.usable_gib(runner.first.log)
        self.setting = gpu_timing.Setting(report.is_rehearsal, self.gib)

    def seconds_left(self):
        return self.options.seconds - (time.monotonic() - STARTED)

    def is_asked_for(self, part, name):
        """pytest applies `-k` to the tests itself."""
        return part in self.options.only and (part == "tests" or self.options.k in name)

    def plan(self, round):
        """Its entries count as not run until they have."""
        round = round.only(self.is_asked_for)
        entries = round.together + round.timed
        for part in dict.fromkeys(part for part, _ in entries):
            self.report.record(part, *(Result(e.name, "not run") for p, e in entries if p == part))
        return round

    def rounds(self):
        """In the order of their importance. The tests are listed only when their turn comes."""
        setting, (usual, *others) = self.setting, attention_gpu.LENGTHS
        gpt2, alibi, *models = gpt2_gpu.cases(setting)
        attention = of("attention", attention_gpu.cases(setting, [usual]))
        timed = [("gpt2", gpt2), *attention[:4], ("gpt2", alibi), *attention[4:]]
        first = self.plan(Round(of("kernels", jobs.comparisons("cuda")), timed))
        sanitized = self.plan(Round(of("sanitizer", sanitizer.all_jobs(self.options.limit))))
        timed = of("models", models) + of("layers", layers_gpu.cases(setting))
        timed += of("attention", attention_gpu.cases(setting, others))
        more = self.plan(Round(timed=timed))
        if has_tests := "tests" in self.options.only:
            self.report.record("tests", Result(suite.COLLECTION, "not run"))
        yield first
        yield sanitized
        alone, with_ranks = self.list_tests() if has_tests else ([], [])
        last = self.plan(Round(of("tests", with_ranks), workers=TESTS_WITH_RANKS_AT_ONCE))
        yield self.plan(Round(of("tests", alone)))
        yield more
        yield last

    def list_tests(self):
        options = self.options
        listed, *tests = suite.collect(self.runner, options.k, options.limit, self.seconds_left())
        self.report.record("tests", listed)
        return tests

    def run(self):
        """What failed in an earlier run comes last, so that a hang cannot take every run's time."""
        outcome, retries = self.report.outcome, []
        for round in self.rounds():
            retries.append(round.only(lambda *key: outcome(*key) not in (*GOOD, *UNFINISHED)))
            self.run_round(round.only(lambda *key: outcome(*key) in UNFINISHED))
        for round in retries:
            self.run_round(round)

    def run_round(self, round):
        options, cases = self.options, [case for _, case in round.timed]
        together = round.together + of(COMPILING, compiling_jobs(cases, options.limit))
        # A case that has not compiled by then does so in its own turn.
        seconds = self.seconds_left() / (2 if cases else 1)
        self.run_jobs(together, seconds, min(round.workers or options.workers, options.workers))
        timed = [(p, Job(c.name, gpu_timing.measure, (c,), options.limit)) for p, c in round.timed]
        self.run_jobs(timed, self.seconds_left(), 1)

    def run_jobs(self, entries, seconds, workers):
        if not entries or seconds <= 0:
            return
        part_of = {job.name: part for part, job in entries}
        parts = ", ".join(dict.fromkeys(part_of.values()))
        print(f"{parts}: {len(entries)} jobs, {workers} at a time, in {seconds:.0f} s", flush=True)
        record = lambda result: self.report.record(part_of[result.name], result)
        self.runner.run(
            [job for _, job in entries],
            seconds=seconds,
            workers=workers,
            gib=self.gib,
            on_result=record,
            on_rows=record,
        )


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    add, cores = parser.add_argument, len(os.sched_getaffinity(0))
    add("--report", type=Path, default=Path("gpu-report.json"), help="where to write the report")
    add(
        "--resume",
        nargs="?",
        const=True,
        type=Path,
        metavar="REPORT",
        help="go on from that report, or from this one",
    )
    add("--seconds", type=float, default=560, help="for the whole run (560)")
    add("--limit", type=float, default=240, help="seconds for one job (240)")
    add("--workers", type=int, default=min(16, cores), help="jobs at a time")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    add("--small", action="store_true", help="tiny sizes and eager peers, as in the emulator")
    add(
        "-k",
        default="",
        metavar="TEXT",
        help="selects cases by their names, and tests as pytest does",
    )
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    options.report = options.report.resolve()
    if options.resume is True:
        options.resume = options.report if options.report.exists() else None
    elif options.resume:
        if not options.resume.is_file():
            parser.error(f"there is no report {options.resume}")
        options.resume = options.resume.resolve()
    return options


def main():
    options = parse_options()
    os.chdir(ROOT)
    runner = Runner.that_passes(jobs.describe_machine, "cuda")
    machine, stamp = runner.first.log.strip(), ROOT / "REVISION"
    if runner.first.outcome != "passed":
        sys.exit(f"{machine}\nThere is no GPU to use. scripts/on-emulator rehearses this.")
    revision = stamp.read_text().strip() if stamp.exists() else None
    is_rehearsal = options.small or machine.startswith("Shiplap emulator")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    report = Report(options.report, machine, revision, is_rehearsal)
    if options.resume:
        report.resume(options.resume)
    Check(options, runner, report).run()
    if not report.parts:
        sys.exit(f"No case has {options.k!r} in its name.")
    sys.exit(report.summarise())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("SHIPLAP_CACHE_DIR", f"{cache}/shiplap")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/inductor"  # Importing torch has set it.
        # Each job would otherwise start a process for every core.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        main()
