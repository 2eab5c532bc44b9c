"""Runs candidates on the card. A fault here ruins the process, so `worker.py` gives it its own."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _runtime
from ..._runtime.binding import Binding
from ..._torch import fused_attention
from ..compiler_process import compile_ir
from . import families
from .samples import Sample, fill, make_samples, place
from .trial import Candidate, Trial

# Every float of these bytes is NaN, so reading or leaving them shows in the results.
_GUARD, _GUARD_BYTES = 0xFF, 64 << 10
# A race may not show at once, so a check is repeated while that takes no longer than this.
_REPEATS, _REPEAT_SECONDS = 3, 0.2
# Work that takes this long hides the cost of launching it.
_TIMED_SECONDS, _MOST_RUNS, _ROUNDS = 0.002, 32, 7
# Of the largest element in a result's row, plus the result's typical element.
_TOLERANCE = {torch.bfloat16: 2**-5, torch.float16: 2**-7, torch.float32: 2**-10}


class GuardedModule(_runtime.Module):
    """Gives each buffer guard bytes before it, after it and between its elements."""

    def run_guarded(self, sample: Sample, calls: Sequence[Any]) -> dict[str, Tensor] | None:
        """The outputs, on the CPU. None if anything else was written."""
        self._whole: list[Tensor] = []
        views = self.describe(sample.symbols).inputs
        given = [sample.inputs[name] for name in self.inputs]
        inputs = [place(v, x, self._guarded(v.span, self.device)) for v, x in zip(views, given)]
        before = [(memory, memory.clone()) for memory in self._whole]
        outputs = self.run(inputs, sample.symbols, calls=calls, take=self._guarded)
        self.synchronize()
        results = {name: output.cpu() for name, output in zip(self.outputs, outputs)}
        workspace, *written = self._whole[len(inputs) :]
        workspace[_GUARD_BYTES:-_GUARD_BYTES] = _GUARD
        for output in outputs:
            output.unsqueeze(-1).view(torch.uint8).fill_(_GUARD)
        is_clean = all(bool((memory == _GUARD).all()) for memory in (workspace, *written))
        return results if is_clean and all(torch.equal(*pair) for pair in before) else None

    def _guarded(self, size: int, device: torch.device) -> Tensor:
        shape = (size + 2 * _GUARD_BYTES,)
        self._whole.append(torch.full(shape, _GUARD, dtype=torch.uint8, device=device))
        return self._whole[-1][_GUARD_BYTES:-_GUARD_BYTES]

    def _new(self, index: int, binding: Binding) -> Tensor:
        memory, whole = self._guarded(binding.bytes[index], self.device), binding.whole.get(index)
        return whole.within(memory) if whole else memory


def find_error(got: dict[str, Tensor], sample: Sample, is_pytorchs: bool = False) -> str:
    """What is wrong with the results, or "" if nothing is."""
    got, wanted = dict(got), dict(sample.wanted)
    tolerance = max(_TOLERANCE.get(x.dtype, 0) for x in wanted.values())
    if "query" in sample.inputs:
        tolerance = _TOLERANCE[sample.inputs["query"].dtype]
    if "allow_tf32" in sample.program:
        tolerance = max(tolerance, _TOLERANCE[torch.float16])
    if is_pytorchs and "row_max" in wanted:  # It knows only their sum.
        for results in (got, wanted):
            results["row_max"] = results["row_max"] + results.pop("log_sum")
    for name, exact in wanted.items():
        ours, exact = torch.atleast_1d(got[name].float(), exact.float())
        if not exact.numel():
            continue
        size = exact.nan_to_num(0, 0, 0).abs()
        scale = size.amax(-1, keepdim=True) + size.square().mean().sqrt() + 1e-30
        if name in ("row_max", "log_sum"):  # These are logarithms.
            scale = 1 + size / 256
        elif not wanted[name].is_floating_point():
            scale = torch.zeros(())
        is_right = ((ours - exact).abs() <= tolerance * scale) | (ours == exact) | exact.isnan()
        if not is_right.all():
            return f"{int((~is_right).sum())} of {exact.numel()} elements of '{name}' are wrong"
    return ""


class Bench:
    """Each `prepare` method does what takes long, so that a time limit can hold the next call."""

    def __init__(self, device: torch.device, target: str) -> None:
        self._device, self._target = device, target
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._pool = concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        self._compiles: dict[tuple[str, Candidate], concurrent.futures.Future[Any]] = {}
        self._counts: dict[str, int] = {}  # how many runs of each program are timed together
        self._sampled: tuple[Any, list[Sample]] = None, []

    def start(self) -> None:
        torch.cuda.set_device(self._device)
        torch.zeros(1, device=self._device).item()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _compile(self, program: str, candidate: Candidate) -> concurrent.futures.Future[Any]:
        if (program, candidate) not in self._compiles:
            arguments = program, self._target, "candidate kernel", [candidate.text]
            self._compiles[program, candidate] = self._pool.submit(compile_ir, *arguments)
        return self._compiles[program, candidate]

    def _load(self, trial: Trial, program: str, candidate: Candidate) -> None:
        self._module = GuardedModule(
            self._compile(program, candidate).result().module, self._device
        )
        methods = range(len(fused_attention.METHODS)) if trial.stock else ()
        self._calls = [functools.partial(trial.stock.run, m, strict=True) for m in methods]  # type: ignore[union-attr]
        self._is_pytorchs = candidate.method is not None
        if candidate.method is not None:
            fused_attention.enable(candidate.method)

    def prepare_check(self, trial: Trial, candidate: Candidate) -> None:
        if trial.checked_code != self._sampled[0]:
            if trial.is_attention:
                self._compile(trial.program, candidate)
            self._sampled = trial.checked_code, make_samples(trial, self._processors)
        self._load(trial, self._sampled[1][0].program, candidate)

    def check(self) -> str:
        """What is wrong with the candidate, or "" if nothing is."""
        end = time.monotonic() + _REPEAT_SECONDS
        for _ in range(_REPEATS):
            for sample in self._sampled[1]:
                got = self._module.run_guarded(sample, self._calls)
                if got is None:
                    return "it wrote outside its results"
                if error := find_error(got, sample, self._is_pytorchs):
                    return error
            if time.monotonic() > end:
                break
        return ""

    def prepare_timing(self, trial: Trial, candidates: Sequence[Candidate]) -> None:
        """For the first candidate. The others are compiled meanwhile."""
        program, self._symbols = trial.program, trial.symbols
        if trial.matmul:
            program, self._symbols = (
                families.matmul(trial.family, trial.symbols, **trial.matmul),
                [],
            )
        for (other, candidate), future in list(self._compiles.items()):
            if other != program and future.cancel():
                del self._compiles[other, candidate]
        for candidate in candidates:
            self._compile(program, candidate)
        self._load(trial, program, candidates[0])
        self._timed = program, self._compile(program, candidates[0]).result().module

    def time(self) -> float:
        """The seconds of one run at the user's sizes, with no time of the host's."""
        (program, code), device = self._timed, self._device
        module = _runtime.Module(code, device)
        torch.manual_seed(0)
        inputs = [
            place(view, fill(name, view, device), _runtime.memory.allocate(view.span, device))
            for name, view in zip(module.inputs, module.describe(self._symbols).inputs)
        ]
        run = lambda: module.run(inputs, self._symbols, calls=self._calls)

        def seconds(action: Callable[[], object]) -> float:
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            begin.record()
            action()
            end.record()
            # These inputs may be out of range for the user's code, which then runs on.
            with contextlib.suppress(IndexError, ZeroDivisionError):
                module.synchronize()
            return 1e-3 * begin.elapsed_time(end)

        first, graph = seconds(run), torch.cuda.CUDAGraph()
        if program not in self._counts:
            once = first if first > 1 else max(seconds(run), _TIMED_SECONDS / _MOST_RUNS)
            self._counts[program] = math.ceil(_TIMED_SECONDS / once)
        with torch.cuda.graph(graph):
            for _ in range(self._counts[program]):
                run()
        times = [seconds(graph.replay)]
        while len(times) < _ROUNDS and sum(times) < _REPEAT_SECONDS:
            times.append(seconds(graph.replay))
        return min(times) / self._counts[program]
