"""A module's layout for one set of symbol values, read once from the runtime."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import library
from .staging import Lifetime, Stage, plan_stages


class View(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: int
    offset: int  # in bytes

    @staticmethod
    def read(view: library.View) -> "View":
        sizes, strides = tuple(view.sizes[: view.rank]), tuple(view.strides[: view.rank])
        return View(library.DTYPES[view.dtype], sizes, strides, view.buffer, view.offset)

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        if 0 in self.sizes:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides))
        return (last + 1) * self.dtype.itemsize

    def fits(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor of these sizes has its elements where this view has them."""
        steps = zip(self.sizes, self.strides, tensor.stride())
        return 0 in self.sizes or all(size == 1 or a == b for size, a, b in steps)

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        """This view of the memory that starts at the first element of `buffer`.

        To autograd it is no view, so it has a version counter of its own.
        """
        if 0 in self.sizes:
            return torch.empty_strided(
                self.sizes, self.strides, dtype=self.dtype, device=buffer.device
            )
        start = int(buffer.storage_offset()) * buffer.element_size() + self.offset
        tensor = torch.empty(0, dtype=self.dtype, device=buffer.device)
        return tensor.set_(
            buffer.untyped_storage(), start // self.dtype.itemsize, self.sizes, self.strides
        )


class Command(NamedTuple):
    kind: str
    id: int
    name: str
    source: str
    inputs: list[View]
    outputs: list[View]
    group: int
    collective: str
    reduction: str
    peer: int
    input_splits: list[int] | None
    output_splits: list[int] | None

    @staticmethod
    def read(command: library.Command) -> "Command":
        splits = command.split_count
        return Command(
            library.COMMAND_KINDS[command.kind],
            command.id,
            library.text(command.name),
            library.text(command.source),
            [View.read(command.inputs[i]) for i in range(command.input_count)],
            [View.read(command.outputs[i]) for i in range(command.output_count)],
            command.group,
            library.COLLECTIVES[command.collective],
            library.REDUCTIONS[command.reduction],
            command.peer,
            command.input_splits[:splits] if command.input_splits else None,
            command.output_splits[:splits] if command.output_splits else None,
        )


def _integers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


class Binding:
    def __init__(
        self,
        module: int,
        symbols: Sequence[int | None] | None,
        inputs: Sequence[torch.Tensor],
        flags: int,
    ) -> None:
        runtime = library.load()
        known = [library.INFER if value is None else value for value in symbols or ()]
        if known and not library.INFER <= min(known) <= max(known) < -library.INFER:
            raise OverflowError(f"the symbol values {known} do not fit 64 bits")
        views = (library.View * len(inputs))()
        for view, tensor in zip(views, inputs):
            view.dtype, view.rank = library.DTYPES.index(tensor.dtype), tensor.dim()
            view.sizes, view.strides = _integers(tensor.shape), _integers(tensor.stride())
        handle = ctypes.c_void_p()
        values = None if symbols is None else _integers(known)
        arguments = (
            module,
            values,
            len(known),
            views or None,
            len(inputs),
            flags,
            ctypes.byref(handle),
        )
        if runtime.shiplap_bind(*arguments):
            # Other strides are no error here: the run copies such an input.
            for view in views:
                view.strides = None
            library.check(runtime.shiplap_bind(*arguments))
        self.handle = handle.value
        weakref.finalize(self, runtime.shiplap_binding_release, handle).atexit = False

        signature = runtime.shiplap_module_signature(module).contents
        layout = runtime.shiplap_binding_layout(handle).contents
        self._command_count = signature.command_count
        self._commands: dict[int, Command] = {}
        self.module_of: Callable[[int], str] = lambda _: ""  # the user's, for each command
        self.bytes: list[int] = layout.buffer_bytes[: layout.buffer_count]
        self.alignments: list[int] = layout.buffer_alignments[: layout.buffer_count]
        self.inputs = [View.read(layout.inputs[i]) for i in range(signature.input_count)]
        self.outputs = [View.read(layout.outputs[i]) for i in range(signature.output_count)]
        self.written = sorted({v.buffer for v in self.outputs if v.buffer < len(self.inputs)})
        self.addresses = ctypes.c_void_p * layout.buffer_count

        # An output that fills a buffer alone is allocated as itself.
        users: dict[int, list[View]] = {}
        for output in self.outputs:
            users.setdefault(output.buffer, []).append(output)
        self.whole: dict[int, View] = {}
        for index in range(len(self.inputs), layout.buffer_count - 1):
            views_of, size = users.get(index, []), self.bytes[index]
            if len(views_of) == 1 and not views_of[0].offset and views_of[0].span == size:
                self.whole[index] = views_of[0]
        self.one_stage = [Stage([], list(range(len(self.inputs), layout.buffer_count - 1)), 0)]

    @functools.cached_property
    def lifetimes(self) -> list[Lifetime]:
        layout = library.load().shiplap_binding_layout(self.handle).contents
        return [Lifetime(x.begin, x.end) for x in layout.buffer_lifetimes[: len(self.bytes)]]

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return plan_stages(self.lifetimes, self.bytes, len(self.inputs), self._command_count)

    def closing_waits(self, group: int) -> int:
        """The position from which every command is a wait on that group, or 0 if none is."""
        position = self._command_count
        while (last := self.command(position - 1)).kind == "wait" and last.group == group:
            position -= 1
        return position % self._command_count

    def command(self, index: int) -> Command:
        if index not in self._commands:
            command = library.load().shiplap_binding_command(self.handle, index)
            self._commands[index] = Command.read(command.contents)
        return self._commands[index]

    @functools.cached_property
    def commands(self) -> list[Command]:
        return list(map(self.command, range(self._command_count)))

    @functools.cached_property
    def starts(self) -> list[tuple[int, int]]:
        """The position and the group of each command that starts a collective."""
        return [(at, c.group) for at, c in enumerate(self.commands) if c.kind == "start"]
