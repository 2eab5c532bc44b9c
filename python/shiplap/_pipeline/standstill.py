"""Lets a background thread start a transfer while the program can start no collective."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# How long a transfer waits for a program to come to a `send`, a `recv` or a gradient.
PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.002

_changed = threading.Condition()
_waiters = _holders = 0


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """The program only waits in this context. It cannot leave while it is `held`."""
    global _waiters
    with _changed:
        _waiters += 1
        _changed.notify_all()
    try:
        yield
    finally:
        with _changed:
            _waiters -= 1
            _changed.wait_for(lambda: not _holders)


@contextlib.contextmanager
def held(is_pointless: Callable[[], bool] = lambda: False) -> Iterator[bool]:
    """Keeps the program `waiting`. Gives False if it did not begin to in time."""
    global _holders
    deadline = time.monotonic() + PATIENCE_SECONDS
    with _changed:
        while not _waiters and time.monotonic() < deadline and not is_pointless():
            _changed.wait(_POLL_SECONDS)
        is_held = _waiters > 0
        _holders += is_held
    try:
        yield is_held
    finally:
        with _changed:
            _holders -= is_held
            _changed.notify_all()
