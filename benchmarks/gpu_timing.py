"""Times Shiplap beside its peers on a GPU, and compares their results."""

import argparse
import collections
import dataclasses
import math
import re
import statistics
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import shiplap
import torch
from shiplap._api.check import speed
from timing import interleaved, print_table

OURS = "Shiplap"  # how the name of each of its systems begins
TIME, AGREES = "Time, ms", "Agrees"
_HEADING = "Case", "System", TIME, "Speedup", "Host, ms", "Peak, MiB", "First call, s"
_TURN_SECONDS, _ROUNDS = 0.1, 5


@dataclasses.dataclass(frozen=True)
class Setting:
    """In a rehearsal, sizes are tiny and eager PyTorch stands in for each peer."""

    is_rehearsal: bool
    gib: float  # of the card's memory

    def inductor(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return function if self.is_rehearsal else torch.compile(function, dynamic=False, **options)


@dataclasses.dataclass
class _Contender:
    call: Callable[[], object]  # as a user makes it
    timed: Callable[[], object]
    results: Sequence[torch.Tensor]
    first_seconds: float
    peak_bytes: int


@dataclasses.dataclass(frozen=True)
class Case:
    """A function's forward and backward passes. They are timed as a CUDA graph, since a small
    case would otherwise time the host.

    make: for a system's name, a call that gives the results. All systems get the same inputs.
    systems: results are compared with those of the first that is not Shiplap's.
    gib: about the most memory that one system takes.
    """

    name: str
    make: Callable[[str], Callable[[], Any]]
    systems: Sequence[str]
    gib: float
    setting: Setting

    ALLOWED: ClassVar[float] = speed.ALLOWED_DIFFERENCE

    def settle(self, call: Callable[[], Any], first: Any) -> tuple[Callable[[], object], Any]:
        """After the first call: what to time, and the results as they will be after that."""
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            call()
        with torch.cuda.graph(graph, stream=side):
            results = call()
        for result in results:
            result.fill_(math.nan)
        return graph.replay, results

    def difference(self, got: Any, wanted: Any) -> float:
        return speed.difference(got, wanted)


class Steps(Case):
    """A call is a training step, and gives its loss. It is timed as a user would run it."""

    ALLOWED = 0.05

    def settle(self, call: Callable[[], Any], first: Any) -> tuple[Callable[[], object], Any]:
        return call, torch.stack([first, *(call() for _ in range(9))])

    def difference(self, got: Any, wanted: Any) -> float:
        """The largest between two losses, as a share of how far the peer's have fallen."""
        ratio = float((got - wanted).abs().max() / (wanted[0] - wanted.min()))
        return math.inf if math.isnan(ratio) else ratio


def forward_and_backward(
    function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor], gradient: torch.Tensor
) -> Callable[[], Sequence[torch.Tensor]]:
    inputs = [tensor.requires_grad_() for tensor in inputs]

    def call() -> Sequence[torch.Tensor]:
        output = function(*inputs)
        return output.detach(), *torch.autograd.grad(output, inputs, gradient)

    return call


def _seconds(call: Callable[[], Any], waits: bool = True) -> tuple[float, Any]:
    torch.cuda.synchronize()
    begin, result = time.perf_counter(), call()
    if waits:
        torch.cuda.synchronize()
    return time.perf_counter() - begin, result


def fill_caches(case: Case, system: str) -> None:
    """Compiles, which other processes may do at the same time."""
    torch.manual_seed(0)
    seconds, _ = _seconds(case.make(system))
    print_table(["Case", "System", "Compiling, s"], [[case.name, system, f"{seconds:.1f}"]])


def _prepare(case: Case, system: str) -> _Contender:
    torch.manual_seed(0)
    torch.cuda.reset_peak_memory_stats()
    before, call = torch.cuda.memory_allocated(), case.make(system)
    seconds, first = _seconds(call)
    # The first call may try out kernels, whose memory a later one does not need.
    torch.cuda.reset_peak_memory_stats()
    if case.setting.is_rehearsal and not (system.startswith(OURS) or isinstance(case, Steps)):
        timed, results = call, first  # The emulator cannot capture every op of PyTorch's.
    else:
        timed, results = case.settle(call, first)
    return _Contender(call, timed, results, seconds, torch.cuda.max_memory_allocated() - before)


def _time_in_turns(contenders: dict[str, _Contender], is_rehearsal: bool) -> dict[str, float]:
    """A turn is several calls, so that the host runs ahead as it does in training."""
    once = max(_seconds(contender.timed)[0] for contender in contenders.values())
    calls, rounds = (1, 1) if is_rehearsal else (max(3, math.ceil(_TURN_SECONDS / once)), _ROUNDS)

    def turn(contender: _Contender) -> Callable[[], object]:
        return lambda: [contender.timed() for _ in range(calls)]

    times = interleaved({name: turn(contender) for name, contender in contenders.items()}, rounds)
    return {name: seconds / calls for name, seconds in times.items()}


def measure(case: Case) -> str:
    """Prints a row for each system. It needs the card to itself.

    It gives "failed" if a system fails, which costs only its row, or if Shiplap's results differ.
    """
    contenders = {}
    for system in case.systems:
        try:
            contenders[system] = _prepare(case, system)
        except Exception:
            print(f"{system} failed:")
            traceback.print_exc()
    times = _time_in_turns(contenders, case.setting.is_rehearsal) if contenders else {}
    peer = next((system for system in contenders if not system.startswith(OURS)), None)
    rows, has_passed = [], len(contenders) == len(case.systems)
    for system, own in contenders.items():
        host = statistics.median(_seconds(own.call, waits=False)[0] for _ in range(3))
        speedup, agrees = "", ""
        if peer and system != peer:
            difference = case.difference(own.results, contenders[peer].results)
            speedup = f"{times[peer] / times[system]:.2f}x"
            agrees = f"{'yes' if difference <= case.ALLOWED else 'no'}, {difference:.0e}"
            has_passed &= difference <= case.ALLOWED or not system.startswith(OURS)
        figures = f"{1e3 * host:.2f}", own.peak_bytes >> 20, f"{own.first_seconds:.1f}"
        rows.append([case.name, system, f"{1e3 * times[system]:.3f}", speedup, *figures, agrees])
    print_table([*_HEADING, AGREES], rows)
    if isinstance(case, Steps):
        for system, own in contenders.items():
            print(f"The losses of {system}:", *(f"{loss:.3f}" for loss in map(float, own.results)))
        if ours := contenders.get(case.systems[0]):
            _print_where_the_time_goes(case.name, ours.call)
    return "passed" if has_passed else "failed"


def _print_where_the_time_goes(name: str, call: Callable[[], object]) -> None:
    with shiplap.record() as recording:
        call()
    times = collections.defaultdict(list)
    for event in recording.events:
        family = "matmul" if event.kind == "matmul" else re.sub(r"_k?\d+", "", event.name)
        times[family].append(event.end - event.begin)
    longest = sorted(times, key=lambda command: -sum(times[command]))[:8]
    rows = [[name, key, len(times[key]), f"{sum(times[key]) / 1e6:.2f}"] for key in longest]
    print_table(["Step", "Command", "Count", "In all, ms"], rows)


def main(description: str | None, cases_of: Callable[[Setting], Sequence[Case]]) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="tiny sizes, eager peers: to rehearse")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases whose name has it")
    options = parser.parse_args()
    setting = Setting(options.small, torch.cuda.get_device_properties().total_memory / 2**30)
    cases = [case for case in cases_of(setting) if options.k in case.name]
    if not cases:
        parser.error(f"no case has {options.k!r} in its name")
    failed = []
    for case in cases:
        torch.compiler.reset()
        if measure(case) != "passed":
            failed.append(case.name)
    if failed:
        raise SystemExit(f"These failed: {'; '.join(failed)}")
