"""What a step asks of the parameters that it updates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._ir import ELEMENTS
from .._support.errors import ShiplapError


class _Span(NamedTuple):
    begin: int
    end: int
    name: str
    parameter: torch.Tensor


def check_parameters(names: Sequence[str], parameters: Sequence[torch.Tensor]) -> torch.device:
    """Gives their device."""
    devices = {parameter.device for parameter in parameters}
    if len(devices) != 1:
        found = " and ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"the parameters must lie on one device, but they have {found}")
    spans = []
    for name, parameter in zip(names, parameters):
        if isinstance(parameter, DTensor):
            raise NotImplementedError(
                f"a TrainingStep cannot have DTensors, such as '{name}'. Use "
                "shiplap.DistributedDataParallel or shiplap.compile"
            )
        is_float = parameter.dtype in ELEMENTS and parameter.is_floating_point()
        if parameter.requires_grad and not is_float:
            raise ShiplapError(f"'{name}' has the unsupported dtype {parameter.dtype}")
        if parameter.numel() and not parameter.is_meta:
            last = sum((size - 1) * step for size, step in zip(parameter.shape, parameter.stride()))
            begin = parameter.data_ptr()
            spans.append(_Span(begin, begin + (last + 1) * parameter.itemsize, name, parameter))
    reaching: list[_Span] = []
    for span in sorted(spans, key=lambda span: span.begin):
        reaching = [earlier for earlier in reaching if earlier.end > span.begin]
        if earlier := next((earlier for earlier in reaching if _overlap(earlier, span)), None):
            raise ValueError(
                f"'{span.name}' would be updated twice: it is in two groups, or shares its memory "
                f"with '{earlier.name}'"
            )
        reaching.append(span)
    return devices.pop()


def _overlap(first: _Span, second: _Span) -> bool:
    """Two views may interleave without sharing an element, as a matrix's two halves do."""
    taken = torch.zeros(max(first.end, second.end) - first.begin, dtype=torch.bool, device="cpu")

    def bytes_of(span: _Span) -> torch.Tensor:
        size = span.parameter.itemsize
        strides = (*(stride * size for stride in span.parameter.stride()), 1)
        return taken.as_strided((*span.parameter.shape, size), strides, span.begin - first.begin)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())
