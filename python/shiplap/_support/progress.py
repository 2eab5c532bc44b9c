"""Notes on standard error while a long compile goes on."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from . import settings

_QUIET_SECONDS = 5.0
_MOST_SECONDS_APART = 60.0


class _Wait:
    """Stages that follow each other closely are one wait, since the user sees no break in it."""

    def __init__(self) -> None:
        self.stages: list[str] = []
        self.began = self.due = 0.0
        self.ended = -_QUIET_SECONDS

    def begin(self) -> None:
        if (now := time.monotonic()) - self.ended >= _QUIET_SECONDS:
            self.began, self.due = now, now + _QUIET_SECONDS

    def report_until(self, over: threading.Event) -> None:
        while not over.wait(self.due - time.monotonic()):
            waited = time.monotonic() - self.began
            for stage in self.stages[-1:]:
                print(f"shiplap: {stage}: {waited:.0f} s so far", file=sys.stderr, flush=True)
            self.due = self.began + waited + min(waited, _MOST_SECONDS_APART)


# A GPU's backward graph compiles on autograd's thread, so all threads share one.
_wait = _Wait()


@contextlib.contextmanager
def stage(label: str) -> Iterator[None]:
    """Stages may nest. A note names the innermost."""
    with contextlib.ExitStack() as stack:
        is_outermost = not _wait.stages
        _wait.stages.append(label)
        stack.callback(_wait.stages.remove, label)
        if is_outermost and settings.flag("SHIPLAP_PROGRESS") is not False:
            over = threading.Event()
            _wait.begin()
            reporter = threading.Thread(target=_wait.report_until, args=(over,), daemon=True)
            reporter.start()
            stack.callback(lambda: setattr(_wait, "ended", time.monotonic()))
            stack.callback(reporter.join)
            stack.callback(over.set)
        yield
