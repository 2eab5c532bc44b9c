"""Runs a graph that uses several streams on one, and keeps its order with all outside it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._torch import core, streams


def join(modules: Sequence[fx.GraphModule]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes streams and events out of Dynamo's graph. Gives what its compiled form then needs."""
    use = streams.remove_from(modules)
    if not (use.objects or use.blocks_host):
        return lambda run: run
    if use.switches:
        warnings.warn(
            "Shiplap runs a compiled graph on one stream, so its parts under torch.cuda.stream do "
            "not overlap. For that, enter the stream in a function under torch.compiler.disable",
            stacklevel=1,
        )

    def wrap(run: Callable[..., Any]) -> Callable[..., Any]:
        def run_in_order(*args: Any) -> Any:
            current = torch.accelerator.current_stream()
            objects = {index: streams.object_at(index) for index in use.objects}
            others = [x for x in objects.values() if isinstance(x, torch.Stream)]
            for other in others:
                current.wait_stream(other)
            for event in objects.values():
                if not isinstance(event, torch.Stream):
                    event.wait()
            outputs = run(*args)
            for index in use.recorded:
                objects[index].record()
            for other in others:
                other.wait_stream(current)
            # The caller may take a tensor's memory for that of any of the streams.
            for tensor in core.leaves((args, outputs)):
                if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
                    for stream in (current, *others):
                        core.local_of(tensor).record_stream(stream)
            if use.blocks_host:
                torch.accelerator.synchronize()
            return outputs

        return run_in_order

    return wrap
