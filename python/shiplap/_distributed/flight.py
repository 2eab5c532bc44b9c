"""A collective that no module started."""

from __future__ import annotations

import contextlib
import time

from .._runtime import Collective, CommunicationError, Communicator, recording


class Flight:
    """Making it starts the collective. It has `finish` and `cancel`, as a paused `Run` has."""

    def __init__(
        self, communicator: Communicator, collective: Collective, is_shown: bool = True
    ) -> None:
        """is_shown: whether `shiplap.record` shows it."""
        self._is_shown = is_shown
        self._communicator, self._collective = communicator, collective
        self._on_gpu = collective.input is not None and collective.input.is_cuda
        self._times = times = [time.monotonic_ns()]
        self._started = communicator.start(collective)
        self._is_open = True
        if recording.active and not self._on_gpu:
            future = self._started.get_future()
            future.add_done_callback(lambda _: times.append(time.monotonic_ns()))

    def finish(self) -> None:
        begin, self._is_open = time.monotonic_ns(), False
        self._communicator.wait(self._started)
        if self._is_shown:
            recording.note_collective(self._collective.name, self._times, begin)

    def cancel(self) -> None:
        """On a GPU, the stream must still wait before the memory is reused. On a CPU, the
        collective keeps its memory alive."""
        if self._on_gpu and self._is_open:
            with contextlib.suppress(CommunicationError):
                self.finish()
