"""Decides which candidate of each kernel runs: the fastest of those that are right."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import re
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ..._runtime import library
from ..._support import cache, progress, settings
from ..._support.errors import KernelError, KernelWarning
from ..._torch import fused_attention
from .. import compiler_process
from .trial import Candidate, Trial, read_trials
from .worker import KernelFailure, NoRoom, Worker

# No candidate's timing starts after so many seconds of its kernel's, or of its graph's.
KERNEL_SECONDS, GRAPH_SECONDS = 5.0, 30.0
# A check takes a card milliseconds. One that takes this long has hung.
HANG_SECONDS = 60.0
# A candidate must be faster by this much, or else noise would choose it.
_MARGIN = 0.97
_BUG_REPORT = "Please report it, and attach the output of `python -m shiplap.check`"

_known: dict[tuple[Path, str], Any] = {}  # serves where the cache cannot be written
_warned: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Choice:
    candidate: Candidate
    reason: str
    is_default: bool
    had_rivals: bool = True


def choose_kernels(
    report: Mapping[str, Any], device: torch.device, symbols: Sequence[int], calls: Sequence[Any]
) -> dict[int, Choice]:
    """By the number of the trial. `symbols` and `calls` are those of the module's first run."""
    trials = read_trials(report, symbols, calls)
    with contextlib.ExitStack() as stack:
        chooser = _Chooser(device, report["target"], stack)
        # Everything is checked before anything is timed, and attention gets the clock first.
        safe = {number: chooser.first_right(trial) for number, trial in trials.items()}
        order = sorted(trials, key=lambda number: not trials[number].is_attention)
        return {number: chooser.fastest(trials[number], safe[number]) for number in order}


@functools.cache
def describe_card(device: torch.device) -> str:
    """The kind of card, its driver and the libraries, and Shiplap's build."""
    card = torch.cuda.get_device_properties(device)
    mapped = re.findall(
        r"/\S*/lib(?:cuda|cublasLt)\.so\S*$", Path("/proc/self/maps").read_text(), re.M
    )
    libraries = sorted((path.name, path.stat().st_size) for path in map(Path, set(mapped)))
    runtime = hashlib.sha256(library.PATH.read_bytes()).hexdigest()
    kind = card.name, card.major, card.minor, card.multi_processor_count
    return f"{kind} {libraries} {torch.__version__} {runtime}"


class _Chooser:
    def __init__(self, device: torch.device, target: str, stack: contextlib.ExitStack) -> None:
        self._device, self._target, self._stack = device, target, stack
        self._card = describe_card(device) + compiler_process.identity(target)
        self._spent = 0.0

    @functools.cached_property
    def _worker(self) -> Worker:
        """One process of a machine uses the cards at a time. The others then find its answers."""
        with progress.stage("waiting for another process's check of the GPU kernels"):
            self._stack.enter_context(cache.turn(self._key("turn")))
        self._stack.enter_context(progress.stage("checking and timing the kernels on this GPU"))
        return self._stack.enter_context(contextlib.closing(Worker(self._device, self._target)))

    def _key(self, *parts: Any) -> str:
        return hashlib.sha256(repr((self._card, parts)).encode()).hexdigest()

    def _remembered(self, question: Any, find: Callable[[Worker], Any]) -> Any:
        key = self._key(question)
        if (place := (settings.cache_folder(), key)) not in _known:
            stored = cache.read(key) or (self._worker and cache.read(key))
            if not stored:
                stored = json.dumps(find(self._worker)).encode()
                cache.write(key, stored)
            _known[place] = json.loads(stored)
        return _known[place]

    def _forget(self, question: Any) -> None:
        _known.pop((settings.cache_folder(), key := self._key(question)), None)
        cache.remove(key)

    def _fault_of(self, trial: Trial, candidate: Candidate) -> str:
        """What is wrong with it, or "" if nothing is."""

        def check(worker: Worker) -> str:
            try:
                worker.call("prepare_check", trial, candidate)
                return worker.call("check", limit=HANG_SECONDS)
            except KernelFailure as failure:
                return str(failure)
            except NoRoom as error:
                if worker.move_here():  # This process has the memory that PyTorch has cached.
                    return check(worker)
                message = f"there is no memory to check the kernel of {trial.name}: {error}"
                raise torch.OutOfMemoryError(message) from None

        return self._remembered(_verdict_of(trial, candidate), check)

    def first_right(self, trial: Trial) -> Choice:
        """Chooses with no clock."""
        order = [
            c
            for c in _allowed(trial)
            if trial.is_loops or not c.has_settings or c.method is not None
        ]
        faults: dict[Candidate, str] = {}
        for candidate in order:
            if fault := self._fault_of(trial, candidate):
                faults[candidate] = fault
                continue
            for failed, fault in faults.items():
                self._warn(trial, failed, fault, candidate)
            reasons = [f"{failed} failed its check" for failed in faults]
            return Choice(
                candidate, ", ".join(reasons) or "checked", not faults, bool(trial.candidates[1:])
            )
        # The cause may pass, as another program's load does, so the next run checks again.
        for candidate in faults:
            self._forget(_verdict_of(trial, candidate))
        listed = "; ".join(f"{candidate}: {fault}" for candidate, fault in faults.items())
        raise KernelError(
            f"Shiplap has no right kernel for {trial.name} on {self._name()}. Compared with the "
            f"CPU, {listed}. {self._advice(trial)}"
        )

    def fastest(self, trial: Trial, safe: Choice) -> Choice:
        allowed = _allowed(trial)
        failed = {c.family for c in allowed[: allowed.index(safe.candidate)]} - {
            safe.candidate.family
        }
        rivals = [c for c in allowed if c != safe.candidate and c.family not in failed]
        if not rivals:
            return safe
        if torch.are_deterministic_algorithms_enabled() or trial.is_update:
            why = "all ranks must update alike" if trial.is_update else "deterministic mode is on"
            return dataclasses.replace(safe, reason=f"{safe.reason}; not timed, since {why}")
        candidates, sizes = [safe.candidate, *rivals], [n.bit_length() for n in trial.symbols]
        question = "times", trial.checked_code, trial.program, sizes, candidates
        measured = self._remembered(question, lambda _: self._time_all(trial, candidates))
        times = {Candidate(text): seconds for text, seconds in measured.items()}
        if safe.candidate not in times:
            return dataclasses.replace(safe, reason=f"{safe.reason}; too large or too late to time")
        base, chosen, notes = times[safe.candidate], safe.candidate, [safe.reason]
        for candidate in sorted(times, key=times.__getitem__):
            if times[candidate] >= _MARGIN * base:
                break
            if not (fault := self._fault_of(trial, candidate)):
                chosen = candidate
                break
            self._warn(trial, candidate, fault, safe.candidate)
            notes.append(f"{candidate} failed its check")
        others = [c for c in times if c != chosen]
        milliseconds = lambda candidate: f"{float(f'{1e3 * times[candidate]:.3g}'):g}"
        timed = f"{milliseconds(chosen)} ms"
        if others:
            rival = (
                safe.candidate if safe.candidate in others else min(others, key=times.__getitem__)
            )
            timed += f", against {milliseconds(rival)} for {rival}; {len(times)} were timed"
        return Choice(chosen, "; ".join([*notes, timed]), chosen == trial.candidates[0])

    def _time_all(self, trial: Trial, candidates: list[Candidate]) -> dict[str, float]:
        times: dict[Candidate, float] = {}
        end = time.monotonic() + min(KERNEL_SECONDS, GRAPH_SECONDS - self._spent)
        started = time.monotonic()
        for waiting in _by_promise(candidates, times):
            if self._spent >= GRAPH_SECONDS or (len(times) > 1 and time.monotonic() > end):
                break
            if (seconds := self.measure(trial, waiting)) < math.inf:
                times[waiting[0]] = seconds
            elif not times:
                break
        self._spent += time.monotonic() - started
        return {candidate.text: seconds for candidate, seconds in times.items()}

    def measure(self, trial: Trial, waiting: list[Candidate]) -> float:
        """The seconds of the first candidate, or infinity if it cannot be timed."""
        try:
            self._worker.call("prepare_timing", trial, waiting)
            return self._worker.call("time", limit=KERNEL_SECONDS)
        except (KernelFailure, NoRoom):
            return math.inf

    def _name(self) -> str:
        return f"this {torch.cuda.get_device_name(self._device)}"

    def _advice(self, trial: Trial) -> str:
        path = trial.program and compiler_process.save_for_report(trial.program)
        return f"{_BUG_REPORT}{f' and {path}' if path else ''}"

    def _warn(self, trial: Trial, failed: Candidate, fault: str, instead: Candidate) -> None:
        """Once for each family. That PyTorch's kernel does not serve is no fault of ours."""
        if failed.method is None and failed.family not in _warned:
            _warned.add(failed.family)
            warnings.warn(
                f"Shiplap's {failed} kernel for {trial.name} failed its check against the CPU on "
                f"{self._name()}: {fault}. Results are right, since {instead} runs in its place, "
                f"but may come more slowly. {self._advice(trial)}",
                KernelWarning,
                stacklevel=1,
            )


def _verdict_of(trial: Trial, candidate: Candidate) -> Any:
    """The question whose answer is that verdict."""
    return "verdict", trial.checked_code, candidate


def _allowed(trial: Trial) -> list[Candidate]:
    """PyTorch's backward kernels add in no fixed order."""
    is_free = not torch.are_deterministic_algorithms_enabled()
    is_usable = lambda method: method is None or (is_free and fused_attention.is_enabled(method))
    return [candidate for candidate in trial.candidates if is_usable(candidate.method)]


def _by_promise(
    candidates: list[Candidate], times: Mapping[Candidate, float]
) -> Iterator[list[Candidate]]:
    """For each candidate to time: it, and those that will follow it.

    PyTorch's kernels and each family come first. Then come the settings of the fastest family.
    """
    first = [c for c in candidates[1:] if c.method is not None]
    first = [candidates[0], *first, *(c for c in candidates[1:] if not c.has_settings)]
    yield from (first[at:] for at in range(len(first)))
    best = min(times, key=times.__getitem__).family
    rest = [c for c in candidates if c.family == best and c not in first]
    yield from (rest[at:] for at in range(len(rest)))
