"""One run of a bound module, and the commands that the runtime leaves to its caller."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import profiler

from .._torch import core
from . import library, recording, timeline
from .binding import Binding, Command
from .communicator import Collective, Communicator

HostCall = Callable[[list[torch.Tensor], list[torch.Tensor]], object]
"""Fills the second list from the first. Both are views that last only for the call."""
HostCalls = Sequence[HostCall] | Mapping[int, HostCall]

_STATE_SIZE = ctypes.sizeof(library.RunState)


class Run:
    """The runtime pauses instead of calling back, so no exception has to cross its frames.

    `buffers` and `addresses` have an entry for each of the binding's buffers.
    """

    def __init__(
        self,
        binding: Binding,
        buffers: list[Any],
        addresses: "ctypes.Array[ctypes.c_void_p]",
        calls: HostCalls,
        engines: list[Communicator],
        flags: int,
        stands_still: bool = False,
        faults: list[Exception] | None = None,
    ) -> None:
        """stands_still: whether it will `advance`, perhaps in a recording that begins later.
        faults: as in `Module.run`.
        """
        self._faults = faults
        flags |= 0 if faults is None else library.RUN_PAST_FAULTS
        self._binding, self._buffers, self._calls, self._engines = binding, buffers, calls, engines
        self._addresses = addresses  # The state points at them.
        self._started: dict[int, Any] = {}
        self._uncounted = binding.starts[::-1] if engines else []
        self._timer: recording.Timer | None = None
        self._profiling = core.is_profiling()
        self.state = state = library.RunState(_STATE_SIZE, ctypes.addressof(addresses))
        state.flags = flags | library.RUN_STEP if self._profiling else flags
        if engines:
            self._handles = (ctypes.c_void_p * len(engines))(*[e.handle for e in engines])
            state.communicators = ctypes.addressof(self._handles)
        if recording.active or (stands_still and buffers[-1].is_cpu):
            self._timer = recording.Timer(binding, on_cpu=buffers[-1].is_cpu)
            state.timings = ctypes.addressof(self._timer.intervals)

    def proceed(self, until: int) -> None:
        """Runs up to that command, or to the end if it is 0."""
        state = self.state
        state.pause_at = until
        if state.internal:
            status = self._resume()
        else:
            status = library.load().shiplap_run(self._binding.handle, state)
        while (status := status and self._pass_fault(status)) == library.PAUSED:
            self._count_starts(state.command)
            if until and state.command == until:
                return
            status = self._resume()
        library.check(status)
        self._count_starts(sys.maxsize)
        if self._timer:
            self._timer.publish()

    def _pass_fault(self, status: int) -> int:
        """Notes a fault that the run has gone past. Gives the status that it stands in for."""
        if self._faults is None or status == library.PAUSED:
            return status
        try:
            library.check(status)
        except (IndexError, ZeroDivisionError) as fault:
            self._faults.append(fault)
        return library.PAUSED if self.state.internal else 0

    def proceed_as_inputs_arrive(self, arrivals: Mapping[int, Callable[[], object]]) -> None:
        """Calls each input's function just before its first use. The run stays paused."""
        lifetimes = self._binding.lifetimes
        for index in sorted(arrivals, key=lambda index: lifetimes[index].begin):
            if self.state.command < (first := lifetimes[index].begin) < lifetimes[index].end:
                self.proceed(first)
            arrivals[index]()

    def advance(self, until: int) -> bool:
        """As `proceed`, for a run that has stood still. Gives whether it has ended."""
        state = self.state
        if state.internal and not 0 < until <= state.command:
            if self._timer:
                self._timer.restart(state.command)
            self.proceed(until)
            if self._timer and state.internal:
                self._timer.publish(until)
        return not state.internal

    def finish(self) -> None:
        """Performs the waits of a run that has left its collectives in flight."""
        self.advance(0)

    def cancel(self) -> None:
        library.load().shiplap_cancel(self._binding.handle, self.state)

    def _count_starts(self, end: int) -> None:
        while self._uncounted and self._uncounted[-1][0] < end:
            engine = self._engines[self._uncounted.pop()[1]]
            if engine.handle:
                engine.started += 1

    def _resume(self) -> int:
        index, resume = self.state.command, library.load().shiplap_resume
        command = self._binding.command(index)
        if not self._profiling:
            self._perform(index, command)
            return resume(self._binding.handle, self.state)
        label = timeline.label(command.name, self._binding.module_of(index))
        with profiler.record_function(f"shiplap::{command.kind} {label}"):
            self._perform(index, command)
            return resume(self._binding.handle, self.state)

    def _perform(self, index: int, command: Command) -> None:
        """Performs a command, unless it is the runtime's own."""
        if command.kind == "wait":
            engine = self._engines[command.group]
            if not engine.handle and command.id in self._started:
                engine.wait(self._started[command.id])
                del self._started[command.id]  # Only now, as a run may go on after Ctrl-C.
        if command.kind != "call" and (
            command.kind != "start" or self._engines[command.group].handle
        ):
            return
        inputs = [view.within(self._buffers[view.buffer]) for view in command.inputs]
        outputs = [view.within(self._buffers[view.buffer]) for view in command.outputs]
        if command.kind == "call":
            try:
                call = self._calls[command.id]
            except LookupError:
                message = f"no function for host call {command.id} '{command.name}'"
                raise ValueError(message) from None
            try:
                call(inputs, outputs)
            except Exception as fault:
                if self._faults is None:
                    raise
                self._faults.append(fault)
                for output in outputs:  # They may decide the size of a message.
                    output.zero_()
            return
        splits = [command.input_splits, command.output_splits]
        if len(inputs) == 2:
            sent, received = splits = inputs.pop().view(2, -1).tolist()
            inputs, outputs = [inputs[0][: sum(sent)]], [outputs[0][: sum(received)]]
        self._started[index] = self._engines[command.group].start(
            Collective(
                command.collective,
                command.name,
                inputs[0] if inputs else None,
                outputs[0] if outputs else None,
                command.reduction,
                command.peer,
                *splits,
            )
        )
        if self._timer:
            self._timer.watch(index, self._started[index])
