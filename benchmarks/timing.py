"""Times several contenders side by side, and prints Markdown tables."""

import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch


def interleaved(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
    warm_up: int = 2,
) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that drift in the machine meets them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_up + rounds):
        for name, run in contenders.items():
            begin = clock()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(clock() - begin)
    return {name: statistics.median(values[warm_up:]) for name, values in times.items()}


def processor_time() -> float:
    """Of all threads, and of the child processes that have ended."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [heading, ["---"] * len(heading), *rows]
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.0f} ms" if seconds >= 0.02 else f"{1e3 * seconds:.2f} ms"


def memory_mib(field: str) -> float:
    """A line of /proc/self/status, such as VmRSS, or VmHWM for its peak."""
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(field)) / 1024


def forget_peak_memory() -> None:
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")


def require_vectorised_inductor() -> None:
    from torch._inductor import cpu_vec_isa

    if not cpu_vec_isa.pick_vec_isa():
        raise SystemExit("Inductor finds no vector instructions here, so it would be no fair peer")
