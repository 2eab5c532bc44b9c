"""Loads a module and runs it on torch tensors."""

import ctypes
import operator
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import devices, faults, library, memory
from .binding import Binding, View
from .communicator import Alone, Communicator
from .execution import HostCalls, Run
from .rerun import Rerun

_MAX_BINDINGS = 64


class Module:
    """A compiled module on one device. Threads may share it, and runs may nest.

    Raises ModuleError if the bytes are damaged.
    """

    def __init__(
        self,
        data: bytes,
        device: torch.device | str = "cpu",
        module_of: Callable[[int], str] = lambda _: "",
    ) -> None:
        """module_of: gives the user's module of a command, for recordings and the profiler."""
        self._module_of = module_of
        self._runtime = runtime = library.load()
        self.device = devices.resolve(device)
        self._ordinal = devices.ordinal(self.device)
        self._on_cpu = self._ordinal == library.DEVICE_CPU
        self._flags = library.RUN_SYNCHRONIZE if devices.launches_block() else 0

        handle = ctypes.c_void_p()
        library.check(
            runtime.shiplap_module_load(bytes(data), len(data), self._ordinal, ctypes.byref(handle))
        )
        self._handle = handle.value or 0
        weakref.finalize(self, runtime.shiplap_module_release, handle).atexit = False

        if self._on_cpu:
            memory.release_with(self)
        else:
            faults.report_at_exit(self.device)

        signature = runtime.shiplap_module_signature(handle).contents
        self.target = library.text(signature.target)
        self.symbol_count: int = signature.symbol_count
        self.inputs = list(map(library.text, signature.input_names[: signature.input_count]))
        self.outputs = list(map(library.text, signature.output_names[: signature.output_count]))
        self.groups = list(map(library.text, signature.group_names[: signature.group_count]))
        self._bindings: dict[object, Binding] = {}
        self._lock = threading.RLock()

    def run(
        self,
        inputs: list[torch.Tensor],
        symbols: Sequence[int | None] | None = None,
        *,
        calls: HostCalls = (),
        communicators: Mapping[str, Communicator] | None = None,
        donate: bool = True,
        consume: bool = False,
        in_flight: tuple[str, list[Run]] | None = None,
        before_start: tuple[str, Callable[[], object]] | None = None,
        arrivals: Mapping[int, Callable[[], object]] | None = None,
        take: Callable[[int, torch.device], torch.Tensor] | None = None,
        pause: tuple[int, list[Run]] | None = None,
        faults: list[Exception] | None = None,
    ) -> list[Any]:
        """Gives the outputs, which know nothing of autograd. One that lies in an input is None.

        An input with other strides than the compiled ones, or misaligned, is copied first, and back
        if the module writes it.

        symbols: the value of each symbol. None, for one or for all, infers from the inputs.
        calls: the function of each host call, by its number.
        communicators: what performs the collectives of each of `groups`.
        donate: False keeps even the inputs that were compiled as donated intact.
        consume: empties the list of inputs, and lets go of each one soon after its last use.
        in_flight: a group and a list. If the module ends by waiting for collectives of that
            group, the run stops before that and joins the list. Finish or cancel it later.
        before_start: a group, and what to call just before the run's first collective on it.
        arrivals: for some inputs, what to call before the first command that uses them.
        take: gives the workspace, for its size and the device.
        pause: a command and a list. The run may stop there, join the list and keep its workspace.
        faults: on a CPU, gets the errors of kernels and host calls. The run then goes on with
            wrong values, so that other ranks still get their collectives.
        """
        engines = [self._engine(group, communicators) for group in self.groups]
        flags = 0 if donate else library.BIND_KEEP_INPUTS
        if engines and all(type(engine) is Alone for engine in engines):
            flags |= library.BIND_WITHOUT_COLLECTIVES
        if symbols is None or None in symbols:
            key: object = (
                symbols and tuple(symbols),
                flags,
                *[(t.shape, t.stride()) for t in inputs],
            )
        else:
            key = (flags, *symbols)
        binding = self._bindings.get(key)
        if binding is None or len(inputs) != len(binding.inputs):
            binding = self._bind(key, symbols, inputs, flags)

        buffers: list[Any] = [None] * len(binding.bytes)
        addresses = binding.addresses()
        if not self._place_inputs(inputs, binding, buffers, addresses, arrivals or {}):
            self._bind(key, symbols, inputs, flags)  # raises the error that explains it
        copied = [(inputs[i], i) for i in binding.written if buffers[i] is not inputs[i]]
        is_from_the_shelf = self._on_cpu and not take
        take = take or (memory.cpu_workspace.shelf.take if self._on_cpu else memory.allocate)
        buffers[-1] = workspace = take(binding.bytes[-1], self.device)
        addresses[-1] = workspace.data_ptr()

        pause = None if copied else pause
        run = Run(binding, buffers, addresses, calls, engines, self._flags, bool(pause), faults)
        if self._on_cpu:
            run.state.threads = torch.get_num_threads()
        else:
            run.state.stream = devices.current_stream(self._ordinal)
        stages = binding.one_stage
        if consume:
            inputs.clear()
            stages = binding.stages
        stop = pause[0] if pause else 0
        if in_flight and in_flight[0] in self.groups:
            stop = binding.closing_waits(self.groups.index(in_flight[0]))
        first_start = None
        if before_start and before_start[0] in self.groups:
            group = self.groups.index(before_start[0])
            first_start = next((at for at, own in binding.starts if own == group), None)
        try:
            for released, allocated, end in stages:
                for index in released:
                    buffers[index] = addresses[index] = None
                for index in allocated:
                    buffers[index] = self._new(index, binding)
                    addresses[index] = buffers[index].data_ptr()
                if arrivals:
                    run.proceed_as_inputs_arrive(arrivals)
                if before_start and first_start is not None and (not end or first_start < end):
                    if run.state.command < first_start:
                        run.proceed(first_start)
                    before_start[1]()
                    first_start = None
                run.proceed(end or stop)
        except BaseException:
            run.cancel()
            raise
        for tensor, index in copied:
            tensor.detach().copy_(binding.inputs[index].within(buffers[index]))
        # Not after a failure: a collective may still be writing to it.
        if pause:
            pause[1].append(run)
        elif is_from_the_shelf:
            memory.cpu_workspace.shelf.kept = workspace

        outputs = [
            None
            if view.buffer < len(binding.inputs)
            else buffers[view.buffer]
            if view.buffer in binding.whole
            else view.within(buffers[view.buffer])
            for view in binding.outputs
        ]
        if in_flight and stop:
            buffers.clear()
            in_flight[1].append(run)
        return outputs

    def make_rerun(
        self, inputs: Sequence[torch.Tensor], symbols: Sequence[int], consume: bool
    ) -> Rerun | None:
        """A quicker `run` for inputs like these, if the module makes no host call and has run with
        these symbols. None if such a run has more to do than to allocate the outputs."""
        binding = self._bindings.get((0, *symbols))
        if not (binding and self._on_cpu and not self.groups and Rerun.serves(binding)):
            return None
        if consume and len(binding.stages) > 1:
            return None
        buffers: list[Any] = [None] * len(binding.bytes)
        fit = self._place_inputs(inputs, binding, buffers, binding.addresses(), {})
        return Rerun(binding, inputs) if fit and all(map(operator.is_, inputs, buffers)) else None

    def describe(self, symbols: Sequence[int]) -> Binding:
        """The layout for these values of the symbols."""
        return Binding(self._handle, symbols, [], 0)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises any error that a GPU has yet to report."""
        stream = devices.current_stream(self._ordinal) if self.device.type == "cuda" else None
        library.check(self._runtime.shiplap_synchronize(self._ordinal, stream))

    def _bind(
        self,
        key: object,
        symbols: Sequence[int | None] | None,
        inputs: Sequence[torch.Tensor],
        flags: int,
    ) -> Binding:
        if len(inputs) != len(self.inputs):
            raise ValueError(f"the module takes {len(self.inputs)} inputs, but got {len(inputs)}")
        for name, tensor in zip(self.inputs, inputs):
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
                raise TypeError(f"input '{name}' must be a dense tensor")
            if tensor.dtype not in library.DTYPES:
                raise ValueError(f"input '{name}' has the unsupported dtype {tensor.dtype}")
            if tensor.device != self.device:
                raise ValueError(
                    f"input '{name}' is on {tensor.device}, but the module is on {self.device}"
                )
        binding = Binding(self._handle, symbols, inputs, flags)
        binding.module_of = self._module_of
        with self._lock:
            if len(self._bindings) >= _MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            self._bindings[key] = binding
        return binding

    @staticmethod
    def _engine(group: str, communicators: Mapping[str, Communicator] | None) -> Communicator:
        if not communicators or group not in communicators:
            raise ValueError(f"the module needs a communicator for the group '{group}'")
        return communicators[group]

    def _place_inputs(
        self,
        inputs: Sequence[torch.Tensor],
        binding: Binding,
        buffers: list[Any],
        addresses: Any,
        arrivals: Mapping[int, Callable[[], object]],
    ) -> bool:
        """Fills in the first buffers and their addresses. False if some input does not fit."""
        device = self.device
        for tensor, view, alignment in zip(inputs, binding.inputs, binding.alignments):
            if (
                tensor.shape != view.sizes
                or tensor.dtype is not view.dtype
                or tensor.device != device
            ):
                return False
            if tensor.is_neg():
                tensor = tensor.resolve_neg()
            address = tensor.data_ptr()
            if address % alignment or (tensor.stride() != view.strides and not view.fits(tensor)):
                if view.buffer in arrivals:
                    arrivals[view.buffer]()
                tensor = self._copy(tensor, view, binding)
                address = tensor.data_ptr()
            buffers[view.buffer], addresses[view.buffer] = tensor, address
        return True

    def _new(self, index: int, binding: Binding) -> torch.Tensor:
        """An output buffer."""
        size, whole = binding.bytes[index], binding.whole.get(index)
        if whole is None:
            tensor = memory.allocate(size, self.device)
        else:
            tensor = torch.empty_strided(
                whole.sizes, whole.strides, dtype=whole.dtype, device=self.device
            )
            if size >= memory.HUGE_PAGE and self._on_cpu:
                memory.prefer_huge_pages(tensor.data_ptr(), size)
        return tensor

    def _copy(self, tensor: torch.Tensor, view: View, binding: Binding) -> torch.Tensor:
        buffer = memory.allocate(binding.bytes[view.buffer], self.device)
        source = tensor.detach()
        if view.fits(tensor):
            # Only misaligned. Moving the whole span also serves views that overlap themselves.
            span = source.as_strided((view.span // tensor.element_size(),), (1,))
            buffer[: view.span].view(view.dtype).copy_(span)
            return buffer
        reach = 1
        for stride, size in sorted(zip(view.strides, view.sizes)):
            if size > 1 and stride < reach:
                raise ValueError(
                    f"input '{self.inputs[view.buffer]}' has strides {tensor.stride()}, but the "
                    f"module was compiled for the overlapping strides {view.strides}"
                )
            reach += (size - 1) * stride
        view.within(buffer).copy_(source)
        return buffer
