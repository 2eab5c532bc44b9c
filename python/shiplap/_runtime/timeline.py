"""Draws recorded events as a Chrome trace or an SVG timeline."""

import html
import json
import math
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Event(NamedTuple):
    """A command's run, in nanoseconds of time.monotonic_ns. A start lasts until its collective
    has ended, and a wait for as long as compute stood still."""

    kind: str
    name: str
    source: str
    begin: int
    end: int
    thread: int
    module: str = ""  # the user's, such as "layers.3.mlp"


def label(name: str, module: str) -> str:
    return f"{module}: {name}" if module else name


def _rows(events: Iterable[Event]) -> list[list[Event]]:
    """Spreads events over as few rows as keep them from overlapping."""
    rows: list[list[Event]] = []
    for event in sorted(events, key=lambda event: event.begin):
        row = next((row for row in rows if row[-1].end <= event.begin), None)
        if row is None:
            rows.append([event])
        else:
            row.append(event)
    return rows


def _lanes(events: Sequence[Event]) -> list[tuple[str, list[Event]]]:
    compute = _rows(event for event in events if event.kind != "start")
    communication = _rows(event for event in events if event.kind == "start")
    return [("compute", row) for row in compute] + [("communication", row) for row in communication]


def chrome_trace(events: Sequence[Event], title: str = "") -> str:
    """JSON for Perfetto. Ranks on one machine share the clock, so their traces line up."""
    process = os.getpid()

    def heading(what: str, lane: int, name: str) -> dict[str, object]:
        return {"ph": "M", "name": what, "pid": process, "tid": lane, "args": {"name": name}}

    entries = [heading("process_name", 0, title or "Shiplap")]
    for lane, (name, row) in enumerate(_lanes(events)):
        entries.append(heading("thread_name", lane, name))
        entries += [
            {
                "ph": "X",
                "name": f"wait for {event.name}"
                if event.kind == "wait"
                else label(event.name, event.module),
                "cat": event.kind,
                "pid": process,
                "tid": lane,
                "ts": event.begin / 1e3,
                "dur": (event.end - event.begin) / 1e3,
                "args": {"module": event.module, "source": event.source, "thread": event.thread},
            }
            for event in row
        ]
    return json.dumps({"traceEvents": entries, "displayTimeUnit": "ms"})


_COLOURS = {
    "matmul": "#4e79a7",
    "attention": "#b07aa1",
    "other kernel": "#76b7b2",
    "PyTorch": "#9c9c9c",
    "collective": "#f28e2b",
    "waiting": "#e15759",
}
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 960, 110, 20, 36, 26


def _category(event: Event) -> str:
    if event.kind in ("launch", "zero"):
        return "attention" if "attention" in event.name else "other kernel"
    return {"call": "PyTorch", "start": "collective", "wait": "waiting"}.get(event.kind, "matmul")


def _escape(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return html.escape("".join(c if c.isprintable() else " " for c in text))


def _summary(events: Sequence[Event], total: int) -> str:
    summary, busy, reached = f"{total / 1e6:.1f} ms", 0, 0
    for begin, end in sorted((e.begin, e.end) for e in events if e.kind == "start"):
        busy += max(0, end - max(begin, reached))
        reached = max(reached, end)
    if not busy:
        return summary
    waited = sum(event.end - event.begin for event in events if event.kind == "wait")
    return f"{summary}; {busy / 1e6:.1f} ms of communication, {waited / 1e6:.1f} ms waited for"


def svg(events: Sequence[Event], title: str = "") -> str:
    """Compute against communication. Each bar's tooltip names its command."""
    origin = min((event.begin for event in events), default=0)
    total = max(1, max((event.end for event in events), default=0) - origin)
    scale = (_WIDTH - _LEFT - _RIGHT) / total
    lanes = _lanes(events)
    bottom = _TOP + _ROW * len(lanes)
    heading = (f"{title}: " if title else "") + _summary(events, total)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 52}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-size="14">{_escape(heading)}</text>',
    ]

    decade = 10 ** math.floor(math.log10(max(1, total / 10)))
    step = next(decade * k for k in (1, 2, 5, 10) if total <= 10 * decade * k)
    for tick in range(0, total + 1, step):
        x = _LEFT + tick * scale
        parts.append(f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(
            f'<text x="{x:.1f}" y="{bottom + 14}" text-anchor="middle">{tick / 1e6:g}</text>'
        )
    parts.append(f'<text x="10" y="{bottom + 14}">milliseconds</text>')

    for lane, (name, row) in enumerate(lanes):
        y = _TOP + _ROW * lane
        if lane == 0 or lanes[lane - 1][0] != name:
            parts.append(f'<text x="10" y="{y + 15}">{name}</text>')
        for event in row:
            x, length = _LEFT + (event.begin - origin) * scale, event.end - event.begin
            outline = ' stroke="white"' if event.kind == "start" else ""
            parts.append(
                f'<rect x="{x:.2f}" y="{y}" width="{max(0.1, length * scale):.2f}" '
                f'height="{_ROW - 4}" fill="{_COLOURS[_category(event)]}"{outline}>'
                f"<title>{_escape(label(event.name, event.module))}: {length / 1e6:.3f} ms"
                "</title></rect>"
            )

    x, shown = _LEFT, {_category(event) for event in events}
    for name, colour in _COLOURS.items():
        if name in shown:
            parts.append(
                f'<rect x="{x}" y="{bottom + 30}" width="12" height="12" fill="{colour}"/>'
            )
            parts.append(f'<text x="{x + 16}" y="{bottom + 40}">{name}</text>')
            x += 110
    return "\n".join([*parts, "</svg>\n"])
