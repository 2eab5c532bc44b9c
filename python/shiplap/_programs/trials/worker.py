"""Runs a `Bench` in a process of its own, where a kernel may hang or fault at no cost."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from ..._support.errors import ShiplapError
from .bench import Bench

_MAIN = """
import sys
sys.path[:] = sys.argv[2:]
from shiplap._programs.trials.worker import serve
serve(int(sys.argv[1]))
"""
_PR_SET_PDEATHSIG = 1
# Starting, compiling and the CPU's reference get this long.
_PATIENCE_SECONDS = 600.0


class KernelFailure(Exception):
    """The kernel hung or faulted, or could not be built. The message says how."""


class NoRoom(Exception):
    """The card has no room for the job, which says nothing of the kernel."""


class Worker:
    """The process starts with the first call, and again after a kernel has ruined it.

    A card in exclusive mode, or one that is nearly full, takes no second process. The bench then
    runs in this one, where the kernel would have run anyway.
    """

    def __init__(self, device: torch.device, target: str) -> None:
        self._bench = device, target
        self._process: subprocess.Popen[bytes] | None = None
        self._local: Bench | None = None

    def call(self, method: str, *args: Any, limit: float = _PATIENCE_SECONDS) -> Any:
        """Calls that method of the bench."""
        if not self._process and not self._local:
            try:
                self._start()
            except (KernelFailure, NoRoom, OSError):
                self.move_here()
        if self._local:
            # A new thread has none of the user's modes, such as autocast or a default device.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                return _unpack(thread.submit(self._call_here, method, args).result())
        return self._ask((method, args), limit)

    def move_here(self) -> bool:
        """False if the bench is in this process already."""
        is_new = not self._local
        self.close()
        self._local = Bench(*self._bench)
        return is_new

    def close(self) -> None:
        if self._local:
            self._local.close()
        if process := self._process:
            self._process = None
            self._pipe.close()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _call_here(self, method: str, args: Any) -> tuple[str, Any]:
        device = self._bench[0]
        with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
            return _attempt(self._local, method, args)

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        # The launcher gives each rank one thread, but the other ranks are waiting for this one.
        environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        self._ask(self._bench, _PATIENCE_SECONDS)

    def _ask(self, message: Any, limit: float) -> Any:
        assert self._process
        try:
            self._pipe.send(message)
            answer = (
                self._pipe.recv()
                if self._pipe.poll(limit)
                else ("fault", f"it did not end in {limit:.0f} s")
            )
        except (EOFError, OSError):
            status = self._process.wait()
            # Only the system kills it so, for want of memory.
            answer = (
                "no room" if status == -signal.SIGKILL else "fault",
                f"its process ended with status {status}",
            )
        if answer[0] == "fault" or self._process.poll() is not None:
            self.close()
        return _unpack(answer)


def _attempt(bench: Any, method: str, args: Any) -> tuple[str, Any]:
    try:
        return "result", getattr(bench, method)(*args)
    except (MemoryError, torch.OutOfMemoryError) as error:
        return "no room", str(error)
    except Exception as error:
        is_harmless = isinstance(error, ShiplapError | NotImplementedError)
        return "refusal" if is_harmless else "fault", str(error).strip().partition("\n")[0]


def _unpack(answer: tuple[str, Any]) -> Any:
    kind, value = answer
    if kind != "result":
        raise (NoRoom if kind == "no room" else KernelFailure)(value)
    return value


def serve(descriptor: int) -> None:
    # A kernel that hangs must not outlive the program.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    pipe = Connection(descriptor)
    bench = Bench(*pipe.recv())
    pipe.send(_attempt(bench, "start", ()))
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_attempt(bench, *pipe.recv()))
    os._exit(0)
