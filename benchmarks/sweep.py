"""Times ops, attention, models and interfaces at seeded sizes, beside eager and Inductor.

It checks each result, and prints the worst jobs first. Both compilers keep their caches.
"""

import argparse
import dataclasses
import fnmatch
import logging
import math
import os
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jobs import JOBS, PRECISIONS, STOPWATCH, SYSTEMS, Draw
from timing import interleaved, print_table, processor_time, require_vectorised_inductor

#: A shorter run is repeated, so that the clock's own cost does not show.
LEAST_SAMPLE_SECONDS = 0.004
#: Eager's time, below which a job measures little but the cost of a call.
TINY_SECONDS = 200e-6
BAR = 0.9


@dataclasses.dataclass
class Result:
    name: str
    draw: Draw
    seconds: dict[str, float]
    is_right: bool

    @property
    def ratio(self) -> float:
        peers = (seconds for system, seconds in self.seconds.items() if system != "Shiplap")
        return min(peers) / self.seconds["Shiplap"]

    def row(self, systems: Sequence[str]) -> list[str]:
        draw = self.draw
        work = "with backward" if draw.backward else "forward"
        setting = f"{draw.precision}, {work}, {draw.threads} thread{'s' * (draw.threads > 1)}"
        times = (
            f"{1e3 * self.seconds[s]:,.3f} ms" if s in self.seconds else "Fails" for s in systems
        )
        ratio = f"{self.ratio:.2f}x" + ("" if self.is_right else ", WRONG")
        return [f"`{self.name}`", ", ".join(map(str, draw.sizes)), setting, *times, ratio]


def errors(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each tensor's distance from the right one, over that one's norm."""
    pairs = zip(actual, expected, strict=True)
    return torch.stack([(a.double() - e).norm() / (e.double().norm() + 1e-30) for a, e in pairs])


def time_runs(runs: dict[str, Callable[[], Any]], options: argparse.Namespace) -> dict[str, float]:
    once = interleaved(runs, 1, STOPWATCH, warm_up=1).values()
    repeats = math.ceil(LEAST_SAMPLE_SECONDS / min(once))
    rounds = max(3, min(25, int(options.seconds / (repeats * sum(once)))))

    def repeated(run: Callable[[], Any]) -> Callable[[], None]:
        def sample() -> None:
            for _ in range(repeats):
                run()

        return sample

    contenders = {system: repeated(run) for system, run in runs.items()}
    samples = interleaved(contenders, rounds, STOPWATCH, warm_up=0)
    return {system: seconds / repeats for system, seconds in samples.items()}


def run_job(name: str, seed: int, options: argparse.Namespace) -> Result:
    torch.compiler.reset()
    fixed = {"backward": options.backward, "threads": options.threads}
    draw = Draw(seed, name, precision=options.precision, **fixed)
    torch.set_num_threads(draw.threads)
    contest, runs, outcomes = JOBS[name](draw), {}, {}
    for system in options.systems:
        run = contest.enter(system)
        try:
            outcomes[system] = [x.detach() for x in contest.outcome(run())]
            runs[system] = run
        except torch._dynamo.exc.TorchDynamoException:
            if system != "Inductor":
                raise

    # The right result is eager's in float32. Shiplap may be off by about as much as eager is.
    exact = JOBS[name](Draw(seed, name, precision="float32", **fixed))
    expected = [x.detach() for x in exact.outcome(exact.enter("Eager")())]
    floor = 1e-3 if draw.precision == "float32" else 2e-2
    allowed = 3 * errors(outcomes["Eager"], expected) + max(floor, contest.noise)
    is_right = bool((errors(outcomes["Shiplap"], expected) <= allowed).all())
    del exact, expected, outcomes
    return Result(name, draw, time_runs(runs, options), is_right)


def print_summary(results: list[Result], systems: Sequence[str]) -> None:
    results = sorted(results, key=lambda result: (result.is_right, result.ratio))
    print_table(("Job", "Sizes", "Setting", *systems, "Ratio"), [r.row(systems) for r in results])
    mean = statistics.geometric_mean(result.ratio for result in results)
    slow = sum(result.ratio < BAR for result in results)
    print(f"\nThe geometric mean of {len(results)} jobs is {mean:.2f}x. Under {BAR}x: {slow}.")
    times = (result.seconds for result in results)
    if tiny := [each for each in times if each["Eager"] < TINY_SECONDS and "Inductor" in each]:
        mean = statistics.geometric_mean(each["Inductor"] / each["Shiplap"] for each in tiny)
        print(f"That of the {len(tiny)} tiny ones, against Inductor alone, is {mean:.2f}x.")


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("jobs", nargs="*", default=["*"], help="names or patterns, such as 'attention*'")
    add("--list", action="store_true", help="print the jobs' names")
    add("--seed", type=int, default=random.randrange(10**6), help="a new one by default")
    add("--seeds", type=int, default=1, help="how many to use, counting up from that one")
    add("--no-inductor", action="store_true", help="compare with eager alone, which is far quicker")
    add("--precision", choices=PRECISIONS, help="in place of each job's draw")
    add("--backward", action=argparse.BooleanOptionalAction, help="likewise")
    add("--threads", type=int, help="likewise")
    add("--seconds", type=float, default=0.6, help="for timing each job")
    add("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    options = parser.parse_args(arguments)
    for pattern in options.jobs:
        if not fnmatch.filter(JOBS, pattern):
            parser.error(f"no job matches {pattern!r}; --list names them all")
    options.jobs = [name for name in JOBS if any(fnmatch.fnmatch(name, p) for p in options.jobs)]
    options.systems = [s for s in SYSTEMS if s != "Inductor" or not options.no_inductor]
    return options


def main() -> None:
    options = parse_options(sys.argv[1:])
    if options.list:
        return print(*options.jobs, sep="\n")
    if not options.no_inductor:
        require_vectorised_inductor()
    if options.cpu_time:
        STOPWATCH.clock = processor_time
    os.environ["SHIPLAP_PROGRESS"] = "0"
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print("Seed:", options.seed)
    results = []
    for seed in range(options.seed, options.seed + options.seeds):
        for name in options.jobs:
            results.append(run_job(name, seed, options))
            print(*results[-1].row(options.systems), sep="  ", file=sys.stderr, flush=True)
    print_summary(results, options.systems)
    if not all(result.is_right for result in results):
        raise SystemExit("Some results are wrong")


if __name__ == "__main__":
    main()
