"""Times several contenders side by side, and prints Markdown tables."""

import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence

import torch


def interleaved(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds. They take turns, so that drift in the machine meets them all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(2 + rounds):
        for name, run in contenders.items():
            begin = time.perf_counter()
            run()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - begin)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def print_table(heading: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [heading, ["---"] * len(heading), *rows]
    print("", *("| " + " | ".join(map(str, line)) + " |" for line in lines), sep="\n", flush=True)


class RatioTable:
    """Prints each figure as soon as it is taken, since time on a GPU may run out."""

    def __init__(self, heading: Sequence[str], rounds: int, calls: int = 1) -> None:
        """Each contender makes `calls` calls of what is timed."""
        self._rounds, self._calls, self._failures = rounds, calls, 0
        print_table([*heading, "System", "Time", "Shiplap is faster by"], [])

    def compare(
        self,
        case: Sequence[object],
        ours: Callable[[], object],
        peers: Mapping[str, Callable[[], object]],
    ) -> None:
        """Shiplap alone, and then in turns with each peer. One that fails costs only its row."""
        for name, run in {"Shiplap": ours, **peers}.items():
            try:
                times = interleaved({"Shiplap": ours, name: run}, self._rounds)
                ratio = f"{times[name] / times['Shiplap']:.2f}x" if name in peers else ""
                cells = [milliseconds(times[name] / self._calls), ratio]
            except Exception:
                traceback.print_exc()
                self._failures, cells = self._failures + 1, ["failed", ""]
            print("|", " | ".join(map(str, [*case, name, *cells])), "|", flush=True)

    def finish(self) -> None:
        if self._failures:
            raise SystemExit(f"{self._failures} of the figures could not be taken")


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
