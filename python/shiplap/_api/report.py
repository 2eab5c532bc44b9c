"""What `shiplap.explain` gives."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from .. import _runtime
from .._compile.breaks import plainly
from .._distributed.plan import GROUP
from .._ir import Location
from .._lower.boundary import Fallback
from .._programs.program import Program
from .._step.peak import Peak, spell_bytes
from .explained_pass import ExplainedPass
from .masks import Skipped
from .prediction import Prediction
from .pricing import Pricer

_NAMES_SHOWN = 3
_MODULES_SHOWN, _KERNELS_SHOWN, _ROWS_SHOWN = 6, 10, 6
_WIDEST_CELL = 72
_KERNEL_FIELDS = "name", "source", "bytes", "module"


class Forecast(Protocol):
    late: dict[str, str]  # gradients that leave after their graph, and why

    def predict(
        self, ranks: int | None, bandwidth: float | None, latency: float | None
    ) -> Prediction: ...


@dataclass(frozen=True)
class Kernel:
    """One launch of a generated kernel, or one call of the matmul library."""

    graph: str  # "forward", "backward", "inference" or "step"
    name: str
    variant: str
    source: str
    bytes: int = 0  # read and written, each element once
    flops: int = 0
    seconds: float = 0.0  # modelled
    module: str = ""  # such as "layers.3.mlp"
    choice: str = ""  # on a GPU, the candidate that runs and why, if there were several

    @classmethod
    def _of(cls, pricer: Pricer, command: dict[str, Any]) -> Kernel | None:
        """None for a command that is no kernel."""
        program = pricer.program
        choice = program.choices.get(command.get("trial", -1))
        reason = f"{choice.candidate}: {choice.reason}" if choice and choice.had_rivals else ""
        if command["kind"] == "call" and choice:
            name, variant = command["name"], f"fused, {choice.candidate}"
            return cls(
                program.name,
                name,
                variant,
                command["source"],
                module=command["module"],
                choice=reason,
            )
        if command["kind"] not in ("launch", "matmul"):
            return None
        fields = {key: command[key] for key in _KERNEL_FIELDS} | pricer.price(command)
        return cls(program.name, **fields, choice=reason)


@dataclass(frozen=True)
class Bucket:
    """One all-reduce, or a sharded step's reduce-scatter or gather."""

    name: str
    parameters: list[str]
    bytes: int
    overlaps: list[Kernel]  # what runs between its start and the wait for it


@dataclass(frozen=True)
class Report:
    target: str
    ir: str  # every graph after scheduling, as `shiplap-opt` reads it
    kernels: list[Kernel]  # in the order in which they run
    buckets: list[Bucket]
    fallbacks: list[Fallback]
    graph_breaks: list[Fallback]
    _step: Forecast = field(compare=False)
    unfused: list[Fallback] = field(default_factory=list)  # softmaxes between matmuls
    whole_logits: list[Fallback] = field(default_factory=list)  # heads that are not in chunks
    _peak: Peak | None = None
    _call_seconds: float = 0.0

    @property
    def seconds(self) -> float:
        """The modelled time of the kernels and the fallbacks, with no communication."""
        return sum(kernel.seconds for kernel in self.kernels) + self._call_seconds

    @property
    def peak_bytes(self) -> int:
        """The most that a `TrainingStep` holds on its device with this batch."""
        if self._peak is None:
            raise AttributeError(
                "peak_bytes is known only for a TrainingStep that is one graph, since otherwise "
                "autograd decides what is alive. Use "
                "shiplap.explain(shiplap.TrainingStep(model, optimizer), *batch)"
            )
        return self._peak.total

    def predict(
        self, ranks: int | None = None, bandwidth: float | None = None, latency: float | None = None
    ) -> Prediction:
        """What the cost model expects of this step under data parallelism.

        Give the ranks, and each one's bytes a second and seconds a message, to ask about a cluster
        of devices like this one. Give none to ask about the wrapper's own group.
        """
        return self._step.predict(ranks, bandwidth, latency)

    @classmethod
    def _of(
        cls,
        programs: Sequence[Program],
        outside: list[Fallback],
        breaks: list[Fallback],
        step: ExplainedPass,
        skipped: Skipped,
    ) -> Report:
        kernels: list[Kernel] = []
        starts: list[int] = []  # for each bucket, how many kernels have run when it starts
        pricers = [Pricer(program, program.symbols_of(), skipped) for program in programs]
        for program, pricer in zip(programs, pricers):
            if program in step.started_by:
                starts += [len(kernels)] * (step.started_before - len(starts))
            for command in program.report["commands"]:
                if kernel := Kernel._of(pricer, command):
                    kernels.append(kernel)
                elif command["kind"] == "start" and command["group"] == GROUP:
                    starts.append(len(kernels))
            starts += [len(kernels)] * (step.started_by.get(program, 0) - len(starts))
        starts += [len(kernels)] * (len(step.buckets) - len(starts))
        buckets = [
            Bucket(bucket.label, list(bucket.parameters), bucket.bytes, kernels[first:])
            for bucket, first in zip(step.buckets, starts)
        ]
        inside = [fallback for program in programs for fallback in program.fallbacks]
        return cls(
            programs[0].report["target"] if programs else _runtime.target_for("cpu"),
            "\n// -----\n\n".join(program.report["ir"] for program in programs),
            kernels,
            buckets,
            list(dict.fromkeys([*inside, *outside])),
            list(dict.fromkeys(breaks)),
            step,
            whole_logits=find_whole_logits(programs),
            _call_seconds=sum(map(Pricer.price_calls, pricers)),
        )

    def __repr__(self) -> str:
        counts = [
            _counted(len(self.kernels), "kernel"),
            _counted(len(self.buckets), "bucket"),
            _counted(len(self.fallbacks), "fallback"),
            _counted(len(self.graph_breaks), "graph break"),
        ]
        buckets = [
            (
                b.name,
                spell_bytes(b.bytes),
                _listed(b.parameters),
                _listed(k.name for k in b.overlaps),
            )
            for b in self.buckets
        ]
        late = [
            (_listed(name for name, own in self._step.late.items() if own == cause), cause)
            for cause in dict.fromkeys(self._step.late.values())
        ]
        places = dict.fromkeys((f.source, f.reason) for f in self.fallbacks)
        fallbacks = [
            (
                _listed(f.op for f in self.fallbacks if (f.source, f.reason) == place),
                _short(place[0]),
                place[1],
            )
            for place in places
        ]
        breaks = [(_short(f.source), plainly(f.reason)) for f in self.graph_breaks]
        unfused = list(dict.fromkeys((_short(f.source), f.reason) for f in self.unfused))
        logits = [(f.op, _short(f.source), f.reason) for f in self.whole_logits]
        sections = [
            f"Shiplap for {self.target}: {', '.join(counts)}. "
            f"Modelled time: {1e3 * self.seconds:,.2f} ms",
            _table(("Fallback", "Source", "Reason"), fallbacks),
            _table(("Graph break", "Reason"), breaks),
            _table(("Unfused softmax", "Reason"), unfused),
            _table(("Logits held whole", "Source", "Reason"), logits),
            _table(("Sent after its graph", "Reason"), late if self.buckets else []),
            _table(("Chosen on this GPU", "Choice"), _choices(self.kernels)),
            _table(("Memory at the peak", "Size"), self._peak.rows() if self._peak else []),
            _table(("Module", "Modelled time"), _time_by_module(self.kernels)),
            _table(("Bucket", "Size", "Parameters", "Overlaps"), _cut_short(buckets)),
            _table(
                ("Graph", "Runs", "Time", "Kernel", "Variant", "Module", "Source"),
                _grouped(self.kernels),
            ),
        ]
        return "\n\n".join(filter(None, sections))


def find_whole_logits(programs: Iterable[Program]) -> list[Fallback]:
    def read(remark: dict[str, str]) -> Fallback:
        file, _, line = remark["source"].rpartition(":")
        return Fallback(remark["op"], remark["text"], Location("", file, int(line or 0)))

    remarks = (remark for program in programs for remark in program.report["whole_logits"])
    return list(dict.fromkeys(map(read, remarks)))


def _family(kernel: Kernel) -> str:
    """Equal layers share a line."""
    return re.sub(r"(?<=\.)\d+\b", "*", kernel.module)


def _shares(kernels: Sequence[Kernel], key: Callable[[Kernel], Any]) -> dict[Any, float]:
    total, shares = sum(kernel.seconds for kernel in kernels) or 1, defaultdict[Any, float](float)
    for kernel in kernels:
        shares[key(kernel)] += kernel.seconds / total
    return shares


def _time_by_module(kernels: Sequence[Kernel]) -> list[tuple[str, ...]]:
    shares = sorted(_shares(kernels, _family).items(), key=lambda pair: -pair[1])
    rows = [(name or "(the model itself)", f"{share:.0%}") for name, share in shares]
    return list(rows[:_MODULES_SHOWN]) if len(rows) > 1 else []


def _grouped(kernels: Sequence[Kernel]) -> list[tuple[str, ...]]:
    """The slowest, and attention, whose variant says what it skips."""
    key = lambda k: (k.graph, k.name, k.variant, _family(k), _short(k.source))
    runs, shares = Counter(map(key, kernels)), _shares(kernels, key)
    ordered = sorted(shares, key=lambda row: -shares[row])
    shown = [
        r for at, r in enumerate(ordered) if at < _KERNELS_SHOWN or r[1].startswith("attention")
    ]
    rows = [(row[0], str(runs[row]), f"{shares[row]:.1%}", *row[1:]) for row in shown]
    if rest := set(ordered) - set(shown):
        count, share = (sum(of[row] for row in rest) for of in (runs, shares))
        rows.append(("", str(count), f"{share:.1%}", "(the others)", "", "", ""))
    return rows


def _cut_short(rows: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The last stays, since the last bucket has the least to hide behind."""
    if len(rows) <= _ROWS_SHOWN + 1:
        return list(rows)
    gap = f"({len(rows) - _ROWS_SHOWN} more)", *[""] * (len(rows[0]) - 1)
    return [*rows[: _ROWS_SHOWN - 1], gap, rows[-1]]


def _choices(kernels: Sequence[Kernel]) -> list[tuple[str, ...]]:
    """The launches of one op share a line."""
    first = {kernel.choice: kernel for kernel in reversed(kernels) if kernel.choice}
    return [(kernel.name, choice) for choice, kernel in reversed(first.items())]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _short(source: str) -> str:
    return os.path.basename(source)


def _listed(names: Iterable[str]) -> str:
    """Attention goes first, since it is what a bucket most often hides behind."""
    counts = sorted(Counter(names).items(), key=lambda pair: not pair[0].startswith("attention"))
    shown = [name if count == 1 else f"{count} x {name}" for name, count in counts[:_NAMES_SHOWN]]
    rest = sum(count for _, count in counts[_NAMES_SHOWN:])
    return ", ".join(shown) + (f" and {rest} more" if rest else "") or "nothing"


def _table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(heading, *rows)]
    lines = [heading, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
