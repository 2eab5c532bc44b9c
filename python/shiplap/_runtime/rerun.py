"""Runs a binding on a CPU with as little Python as can be, which is most of a small call's time."""

import ctypes
from collections.abc import Sequence
from operator import mod

import torch

from .._torch import core
from . import library, memory, recording
from .binding import Binding

_STATE_SIZE = ctypes.sizeof(library.RunState)
_CPU = torch.device("cpu")
_address_of = torch.Tensor.data_ptr


class Rerun:
    """For a run that never pauses, on inputs that are laid out as these are."""

    def __init__(self, binding: Binding, inputs: Sequence[torch.Tensor]) -> None:
        self._binding, self._run = binding, library.load().shiplap_run
        self._fits = core.matcher_of(inputs)
        views = list(binding.whole.values())
        self._layouts = [(view.sizes, view.strides, view.dtype) for view in views]
        self._huge = [view.buffer for view in views if view.span >= memory.HUGE_PAGE]
        self._order = [view.buffer - len(inputs) for view in binding.outputs]

    @staticmethod
    def serves(binding: Binding) -> bool:
        """Whether each output has a new buffer to itself."""
        buffers = sorted(view.buffer for view in binding.outputs)
        return buffers == list(binding.whole) == binding.one_stage[0].allocated

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        """The outputs, or None if this run is one for `Module.run`."""
        if not self._fits(*inputs) or recording.active or core.is_profiling():
            return None
        binding, shelf = self._binding, memory.cpu_workspace.shelf
        places = list(map(_address_of, inputs))
        if any(map(mod, places, binding.alignments)):
            return None
        outputs = [core.empty_on_cpu(*layout) for layout in self._layouts]
        workspace = shelf.take(binding.bytes[-1], _CPU)
        addresses = binding.addresses()
        addresses[:] = *places, *map(_address_of, outputs), workspace.data_ptr()
        for buffer in self._huge:
            memory.prefer_huge_pages(addresses[buffer], binding.bytes[buffer])
        state = library.RunState(_STATE_SIZE, ctypes.addressof(addresses))
        state.threads = torch.get_num_threads()
        if status := self._run(binding.handle, state):
            library.check(status)
        shelf.kept = workspace
        return [outputs[index] for index in self._order]
