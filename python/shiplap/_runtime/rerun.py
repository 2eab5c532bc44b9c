"""Runs a binding on a CPU with as little Python as can be, which is most of a small call's time."""

import struct
from collections.abc import Sequence
from itertools import starmap

import torch

from .._support.picking import picker
from .._torch import core
from . import library, memory, recording
from .binding import Binding

_CPU = torch.device("cpu")
_address_of = torch.Tensor.data_ptr


class Rerun:
    """For a run that never pauses, on inputs that are laid out as these are."""

    def __init__(self, binding: Binding, inputs: Sequence[torch.Tensor]) -> None:
        self._binding, self._run = binding, library.load().shiplap_internal_run_packed
        self._pack = struct.Struct(f"{2 + len(binding.bytes)}Q").pack
        self._fits = core.matcher_of(inputs)
        views = list(binding.whole.values())
        self._layouts = [(view.sizes, view.strides, view.dtype) for view in views]
        self._huge = [at for at, view in enumerate(views) if view.span >= memory.HUGE_PAGE]
        self._in_order = picker(view.buffer - len(inputs) for view in binding.outputs)

    @staticmethod
    def serves(binding: Binding) -> bool:
        """Whether each output has a new buffer to itself."""
        buffers = sorted(view.buffer for view in binding.outputs)
        return buffers == list(binding.whole) == binding.one_stage[0].allocated

    def run(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """The outputs, or None if this run is one for `Module.run`."""
        if not self._fits(*inputs) or recording.active or core.is_profiling():
            return None
        binding, shelf = self._binding, memory.cpu_workspace.shelf
        outputs = [*starmap(core.empty_on_cpu, self._layouts)]
        for at in self._huge:
            memory.prefer_huge_pages(outputs[at].data_ptr(), outputs[at].nbytes)
        workspace = shelf.take(binding.bytes[-1], _CPU)
        addresses = map(_address_of, [*inputs, *outputs, workspace])
        status = self._run(self._pack(binding.handle, torch.get_num_threads(), *addresses))
        shelf.kept = workspace
        if status and status != library.PAUSED:
            library.check(status)
        return None if status else self._in_order(outputs)
