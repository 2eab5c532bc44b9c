"""Records when each command of each run began and ended."""

import contextlib
import ctypes
import dataclasses
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._support.files import write_whole
from . import timeline
from .binding import Binding
from .timeline import Event


@dataclasses.dataclass
class Recording:
    events: list[Event] = dataclasses.field(default_factory=list)

    def save(self, path: str | os.PathLike[str], title: str = "") -> None:
        """Writes an SVG timeline if the name ends in .svg, and otherwise a Chrome trace."""
        draw = timeline.svg if os.fspath(path).lower().endswith(".svg") else timeline.chrome_trace
        write_whole({Path(path): draw(self.events, title).encode()})


# Not local to a thread: autograd runs a GPU's backward pass on its own.
active: list[Recording] = []


@contextlib.contextmanager
def record() -> Iterator[Recording]:
    """Records every run in the process while it is open."""
    recording = Recording()
    active.append(recording)
    try:
        yield recording
    finally:
        active[:] = [other for other in active if other is not recording]


def note_collective(name: str, times: Sequence[int], waited_from: int) -> None:
    """Records one that ran outside any module, and the wait for it, which has just ended.

    `times` has its start and, if that is known, its end.
    """
    thread, now = threading.get_native_id(), time.monotonic_ns()
    for recording in active:
        recording.events.append(Event("start", name, "", times[0], (*times, now)[1], thread))
        recording.events.append(Event("wait", name, "", waited_from, now, thread))


@contextlib.contextmanager
def waiting_for(name: str) -> Iterator[None]:
    """Records the block as a wait, for something other than a collective."""
    begin = time.monotonic_ns()
    yield
    for recording in active:
        end, thread = time.monotonic_ns(), threading.get_native_id()
        recording.events.append(Event("wait", name, "", begin, end, thread))


class Timer:
    """The times of one run."""

    def __init__(self, binding: Binding, on_cpu: bool) -> None:
        commands, self._module_of = binding.commands, binding.module_of
        self.intervals = (ctypes.c_int64 * (2 * len(commands)))()
        self._commands = commands
        self._on_cpu = on_cpu
        self._ended: dict[int, int] = {}
        self._begun: dict[int, int] = {}
        self._unsent: set[int] = set()
        self._published: set[int] = set()

    def watch(self, index: int, handle: Any) -> None:
        """Notes when a collective ends. Without this it seems to last until its wait does."""
        if handle is None:  # The group is this rank alone.
            self._unsent.add(index)
        elif active and self._on_cpu and hasattr(handle, "get_future"):
            with contextlib.suppress(RuntimeError):  # not every kind of work has a future
                handle.get_future().add_done_callback(
                    lambda _: self._ended.setdefault(index, time.monotonic_ns())
                )

    def restart(self, index: int) -> None:
        """The run has stood still before this command, which begins only now."""
        if self._on_cpu:
            self._begun[index] = time.monotonic_ns()

    def publish(self, until: int | None = None) -> None:
        """The commands that have ended before that one. A GPU's times come only at the end."""
        if until and not (active and self._on_cpu):
            return
        done = list(enumerate(self._commands[:until]))
        ended = {c.id for _, c in done if c.kind == "wait"} | {
            i for i, c in done if c.kind != "start"
        }
        new, self._published = sorted(ended - self._published), ended
        thread, events = threading.get_native_id(), []
        for index in new if active else ():
            command = self._commands[index]
            if (command.id if command.kind == "wait" else index) in self._unsent:
                continue
            begin, end = self.intervals[2 * index], self.intervals[2 * index + 1]
            begin, end = self._begun.get(index, begin), min(end, self._ended.get(index, end))
            origin = command.kind, command.name, command.source
            events.append(Event(*origin, begin, end, thread, self._module_of(index)))
        for recording in active:
            recording.events += events
