"""A backward pass that is not synchronised, and accumulates with no second copy of a gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from .._graphs import BackwardGraph
from .._torch import autograd
from .buffers import Buffers, is_plain
from .plan import Plan
from .streams import Streams
from .survey import Survey


class LocalPass:
    def __init__(
        self, plan: Plan, parameters: Mapping[str, Any], survey: Survey, buffers: Buffers
    ) -> None:
        self.task = autograd.current_task()
        self.finished: set[str] = set()  # the gradients that autograd will not see
        self._plan, self._parameters = plan, parameters
        self._survey, self._buffers = survey, buffers
        self.streams = Streams(next(iter(parameters.values())).device)

    def run(self, graph: BackwardGraph, args: list[Any]) -> list[Any] | None:
        direct = self._survey.direct(autograd.current_node(), graph)
        parameters = {name: self._parameters[name] for name in direct.values()}
        if not direct or not all(map(_can_add_to, parameters.values())):
            return None
        self.streams.enter()
        variant = self._plan.variant(graph, direct)
        if all(parameter.grad is None for parameter in parameters.values()):
            return variant.write(args, self._buffers.starting_at, lambda *_: None)
        for name, parameter in parameters.items():
            if parameter.grad is None:
                parameter.grad = self._buffers.slot(name).zero_()
        self.finished.update(parameters)
        return variant.add(args, {name: p.grad for name, p in parameters.items()}, lambda *_: None)


def _can_add_to(parameter: torch.Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None:
        return is_plain(parameter)
    return is_plain(gradient) and gradient.is_contiguous() and gradient.dtype == parameter.dtype
