"""What precedes a backward pass's first bucket: the ranks' agreement and the buffers' broadcast.

No bucket may leave before every rank is known to be in the same pass. Kernels need not wait for
that, so the agreement runs in the background.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._distributed.agreement import Agreement
from .._runtime import Collective, Communicator, recording
from .module_buffers import RootBuffers
from .state import WrapperState


class Opening:
    """Making it starts the agreement. `fields` are those of this rank's `Header`."""

    def __init__(self, wrapper: WrapperState, **fields: int) -> None:
        self._wrapper, self._replicas = wrapper, wrapper.replicas
        self._agreed = self._replicas.start_agreement(
            wrapper.described,
            wrapper.buffers(),
            trainable=wrapper.digest,
            needs_plan=wrapper.needs_plan,
            **fields,
        )
        self._lock = threading.Lock()
        self._held: list[_HeldStart] = []
        self._started_before = 0
        self.broadcast: RootBuffers | None = None  # None until buckets may leave

    @property
    def is_waiting(self) -> bool:
        """Whether some rank has yet to be heard."""
        return not self._agreed.done()

    @property
    def buckets_started(self) -> int:
        return self._replicas.communicator.started - self._started_before if self.broadcast else 0

    def wait_for_ranks(self) -> Agreement:
        """Raises an error if they disagree, or if one is lost."""
        plan = None if self._wrapper.needs_plan else self._wrapper.plan
        subject = f"the bucket '{plan.buckets[0].label}'" if plan and plan.buckets else ""
        with self._replicas.label_errors(subject or "the plan of the buckets"):
            if self.is_waiting:
                with recording.waiting_for("the other ranks to begin"):
                    self._agreed.exception()
            return self._agreed.result()[0]

    def finish(self) -> None:
        """Call it before a bucket starts. The broadcast begins here, so that it has the same place
        among a group's collectives on every rank."""
        if self.broadcast is None or self._held:
            self.wait_for_ranks()
            with self._replicas.label_errors("the buffers"):
                self._release()

    def hold(self, collective: Collective) -> _HeldStart:
        """Starts a bucket as soon as the ranks agree, without waiting for that."""
        with self._lock:
            self._held.append(held := _HeldStart(collective))
        opening = weakref.ref(self)  # The future keeps its callbacks, and this keeps the future.

        def release_if_agreed(agreed: Future[Any]) -> None:
            if (alive := opening()) and alive._held and not agreed.exception():
                alive._release()

        self._agreed.add_done_callback(release_if_agreed)
        return held

    def drop_held_buckets(self) -> None:
        """After an error. They must not start behind whatever the program sends next."""
        with self._lock:
            self._held.clear()

    def _release(self) -> None:
        """The agreement's thread may call it too."""
        communicator, control = self._replicas.communicator, self._replicas.control
        with self._lock:
            if self.broadcast is None:
                agreed, buffers = self._agreed.result()
                root, device = agreed.active[0], self._wrapper.device
                is_root = control.rank == root
                self.broadcast = RootBuffers(communicator, device, buffers, root, is_root)
                self._started_before = communicator.started
            while self._held:
                self._held[0].started.set_result(communicator.start(self._held[0].collective))
                del self._held[0]


class _HeldStart:
    def __init__(self, collective: Collective) -> None:
        self.collective = collective
        self.started: Future[Any] = Future()  # of what the real communicator's `wait` takes

    def get_future(self) -> _HeldStart:
        """With `add_done_callback`, this tells a recording when the collective ends."""
        return self

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self.started.add_done_callback(
            lambda started: started.result().get_future().add_done_callback(callback)
        )


class HoldingCommunicator(Communicator):
    """On a CPU, lets a module run past its buckets while a rank is late.

    The caller must finish the opening before anything else can start a collective, which would
    overtake the held buckets on this rank alone.
    """

    def __init__(self, opening: Opening, communicator: Communicator) -> None:
        self._opening, self._communicator = opening, communicator

    def start(self, collective: Collective) -> _HeldStart:
        return self._opening.hold(collective)

    def wait(self, held: _HeldStart) -> None:
        self._opening.finish()
        self._communicator.wait(held.started.result())
