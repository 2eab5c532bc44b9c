"""Blocks on a process group's work without spinning, yet lets Ctrl-C through."""

import atexit
import concurrent.futures
import datetime
import functools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

# A blocked wait wakes this often, to let Python handle a signal.
_SIGNAL_INTERVAL = datetime.timedelta(seconds=0.25)
_THREAD_NAME = "shiplap-wait"
_Result = TypeVar("_Result")

# The queue of each thread that has nothing to wait for. An executor's threads would not do: one
# that is still blocked after Ctrl-C would keep the process from ending.
_IDLE: list[queue.SimpleQueue[Any]] = []
os.register_at_fork(after_in_child=_IDLE.clear)


@atexit.register
def _let_gloo_let_go() -> None:
    """Its threads take the GIL to free a finished collective's tensors. If Python has begun to shut
    down by then, the process aborts. They cannot be joined while anything holds their group."""
    if _IDLE:
        time.sleep(0.1)


def wait_in_slices(work: Any) -> None:
    """The group's own timeout still holds."""
    while not work.is_completed():
        begin = time.monotonic()
        try:
            work.wait(_SIGNAL_INTERVAL)
            return
        except RuntimeError:
            if time.monotonic() - begin < _SIGNAL_INTERVAL.total_seconds() / 2:
                raise
    work.wait()


def interruptibly(block: Callable[[], object]) -> None:
    """For work that a wait with a timeout would break, or that ignores the timeout."""
    if is_in_background():
        block()
    else:
        in_background(block).result()


def in_background(block: Callable[[], _Result]) -> concurrent.futures.Future[_Result]:
    """Calls `block` on another thread."""
    try:
        jobs = _IDLE.pop()
    except IndexError:
        jobs = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name=_THREAD_NAME, daemon=True).start()
    ended = concurrent.futures.Future[_Result]()
    jobs.put((block, ended))
    return ended


def is_in_background() -> bool:
    return threading.current_thread().name == _THREAD_NAME


def _serve(jobs: queue.SimpleQueue[Any]) -> None:
    while True:
        block, ended = jobs.get()
        try:
            finish = functools.partial(ended.set_result, block())
        except Exception as error:
            finish = functools.partial(ended.set_exception, error)
        del block  # A process group must not be freed here, while the interpreter shuts down.
        _IDLE.append(jobs)
        finish()
        del ended, finish
