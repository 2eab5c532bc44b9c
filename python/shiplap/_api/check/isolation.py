"""Runs jobs in processes of their own, so that a hang or a crash costs only that job.

A fault on a GPU ruins its process for good. Importing torch takes longer than most jobs do, so they
are forked from a server that has imported it and has never touched CUDA.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

_LOG_CHARACTERS = 6000


@dataclasses.dataclass
class Job:
    name: str
    function: Callable[..., str | None]  # gives an outcome, or None for "passed"
    arguments: tuple[Any, ...] = ()
    limit: float = 60.0  # seconds
    gib: float = 1.0  # about the most that it takes of a GPU's memory
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Result:
    name: str
    outcome: str  # passed, unavailable, skipped, failed, crashed, timed out, running, or not run
    seconds: float = 0.0
    log: str = ""  # the end of what it printed
    # The rows of the Markdown tables that it printed, each keyed by its table's headings.
    rows: list[dict[str, str]] = dataclasses.field(default_factory=list)


def table_lines(log: str) -> list[str]:
    return [line for line in log.splitlines() if line.startswith("|") and line.endswith("|")]


def _rows(log: str) -> list[dict[str, str]]:
    """Other output may lie between a table's rows."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table_lines(log)]
    rows, headings = [], list[str]()
    for cells, following in itertools.pairwise([*lines, []]):
        if following[:1] == ["---"]:
            headings = cells
        elif cells[0] != "---":
            rows.append(dict(zip(headings, cells)))
    return rows


def _work(job: Job, log: str, pipe: Any) -> None:
    os.setsid()
    os.environ.update(job.environment)
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    try:
        outcome = job.function(*job.arguments)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        outcome = "failed"
    sys.stdout.flush()
    pipe.send(outcome or "passed")


class _Running:
    def __init__(self, job: Job, context: Any, deadline: float) -> None:
        self.job, self.started = job, time.monotonic()
        self.own_end = self.started + job.limit
        self.end = min(self.own_end, deadline)
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.rows_seen = 0
        self.pipe, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(job, self.log.name, theirs))
        self.process.start()
        theirs.close()

    def is_over(self) -> bool:
        return self.pipe.poll() or not self.process.is_alive() or time.monotonic() >= self.end

    def result(self, outcome: str) -> Result:
        log, seconds = (
            Path(self.log.name).read_text(errors="replace"),
            time.monotonic() - self.started,
        )
        return Result(self.job.name, outcome, round(seconds, 1), log[-_LOG_CHARACTERS:], _rows(log))

    def finish(self) -> Result:
        """Ends the process and whatever it started."""
        outcome = "timed out" if self.end == self.own_end else "not run"
        if self.pipe.poll() or not self.process.is_alive():
            outcome = "crashed"
            with contextlib.suppress(EOFError):
                outcome = self.pipe.recv() if self.pipe.poll() else outcome
            self.process.join(2)  # It may still be removing its temporary files.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join(5)
        with self.log, self.pipe:
            return self.result(outcome)


class Runner:
    first: Result

    def __init__(self, method: str = "forkserver") -> None:
        self._context: Any = multiprocessing.get_context(method)
        self._context.set_forkserver_preload(["shiplap"])

    @classmethod
    def that_passes(cls, function: Callable[..., None], *arguments: Any) -> Runner:
        """One that forks, unless this job then fails. `first` is the job's result."""
        # Otherwise asking whether there is a GPU starts CUDA, which a fork does not survive.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        for method in ("forkserver", "spawn"):
            runner = cls(method)
            (runner.first,) = runner.run([Job("machine", function, arguments, 120)])
            if runner.first.outcome == "passed":
                break
        return runner

    def run(
        self,
        jobs: Sequence[Job],
        *,
        seconds: float = math.inf,
        workers: int = 1,
        gib: float = math.inf,
        on_result: Callable[[Result], None] = lambda result: None,
        on_rows: Callable[[Result], None] = lambda result: None,
    ) -> list[Result]:
        """One result for each job, in order. What `seconds` leave no time for is "not run".

        Jobs that run together need at most `gib` of memory. One that does not fit yet is overtaken.
        `on_rows` gets a running job's result so far, whenever that has a new row.
        """
        deadline = time.monotonic() + seconds
        results = [Result(job.name, "not run") for job in jobs]
        waiting, running = dict(enumerate(jobs)), dict[int, _Running]()
        try:
            while running or (waiting and time.monotonic() < deadline):
                for index, job in list(waiting.items()):
                    if len(running) >= workers or time.monotonic() >= deadline:
                        break
                    if not running or job.gib + sum(e.job.gib for e in running.values()) <= gib:
                        running[index] = _Running(waiting.pop(index), self._context, deadline)
                multiprocessing.connection.wait([entry.pipe for entry in running.values()], 0.2)
                for index, entry in list(running.items()):
                    if entry.is_over():
                        results[index] = running.pop(index).finish()
                        on_result(results[index])
                    elif len((so_far := entry.result("running")).rows) > entry.rows_seen:
                        entry.rows_seen = len(so_far.rows)
                        on_rows(so_far)
        finally:
            for entry in running.values():
                entry.finish()
        return results
