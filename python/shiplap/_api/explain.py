"""`shiplap.explain`: compiles a model's step, and leaves the model as it was."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from .._compile import eager_ops
from .._compile.api import Captured, original_of
from .._compile.backend import Backend
from .._compile.breaks import plainly
from .._compile.changing_numbers import ChangingNumberError
from .._compile.graphs import BackwardGraph, Graph
from .._compile.joint import NotOneGraph
from .._ddp.reducer import Reducer
from .._ddp.wrapper import DistributedDataParallel
from .._ir import Location
from .._lower.boundary import Fallback
from .._programs.program import Program
from .._step import TrainingStep
from .._support import settings
from .._torch import aot, core, dynamo, watcher
from .explained_pass import ExplainedPass
from .explained_step import explain_step, with_update
from .masks import Skipped, skipped_by_masks
from .report import Report


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What Shiplap makes of `model(*args, **kwargs)` and its backward pass. Print it for a table.

    The tensors may be fake or on the meta device. Gradients, buffers and the random generators
    are left as they were, and no collective runs.
    """
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"shiplap.explain takes a module or a function, not {model!r}")
    if isinstance(model, TrainingStep):
        try:
            report = explain_step(model, args, kwargs)
        except (NotOneGraph, ChangingNumberError) as error:
            averager = model._runner.averager
            report = _explain_call(model._function, model._model, averager, args, kwargs)
            return with_update(report, model, error.fallback)
        return dataclasses.replace(report, unfused=list(model._tracer.unfused))
    if isinstance(model, DistributedDataParallel):
        return _explain_call(model.module, model.module, model._reducer, args, kwargs)
    return _explain_call(model, model, None, args, kwargs)


def _explain_call(
    function: Callable[..., Any], model: Any, reducer: Reducer | None, args: Any, kwargs: Any
) -> Report:
    """`model` has the parameters, if it is a module."""
    backend, outside = _Explainer(), list[Fallback]()
    backend.is_data_parallel = reducer is not None
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        mode = core.fake_mode_of((args, kwargs))
        stack.enter_context(core.real_tensors())
        stack.enter_context(torch.random.fork_rng(cards))
        stack.callback(backend.restore)
        breaks = stack.enter_context(dynamo.graph_breaks())
        if mode:
            stack.enter_context(mode)
        with eager_ops.watch(outside.extend):
            Captured(backend).call(original_of(function), args, kwargs)

    forwards = [graph for graph in backend.ran if not isinstance(graph, BackwardGraph)]
    backwards = [backend.backward_of[graph] for graph in forwards if graph in backend.backward_of]
    with core.real_tensors():
        step = ExplainedPass(model, forwards, backwards[::-1], reducer)
    programs = step.forward_programs + step.backward_programs
    # Dynamo may give one break twice, in different words.
    distinct = {(plainly(why), file, line): why for why, file, line in breaks}
    graph_breaks = [
        Fallback("graph break", why, Location("", *at[1:])) for at, why in distinct.items()
    ]
    report = Report._of(
        programs, [*backend.in_pytorch, *outside], graph_breaks, step, backend.skipped
    )
    return dataclasses.replace(report, unfused=list(backend.unfused))


class _Explainer(Backend):
    """Runs a forward graph where it can, since the code after a break may branch on its values."""

    def __init__(self) -> None:
        super().__init__(None)
        self.ran: dict[Graph, None] = {}
        self.backward_of: dict[Graph, BackwardGraph] = {}
        self.in_pytorch: list[Fallback] = []
        self.skipped: Skipped = {}
        self._made: list[Graph] = []
        self._originals: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._made = []
        run = super().__call__(graph, inputs)
        forwards = [made for made in self._made if not isinstance(made, BackwardGraph)]
        self.backward_of.update(zip(forwards, (g for g in self._made if g not in forwards)))  # type: ignore[misc]
        descriptions = [d for made in forwards for d in aot.output_descriptions(made.module)]
        mutated = {aot.mutated_input(description) for description in descriptions}

        def keeping_originals(*args: Any) -> Any:
            for position, tensor in enumerate(args):
                if isinstance(tensor, torch.Tensor) and (position in mutated or not forwards):
                    self._originals.append((tensor.data, tensor.data.clone()))
            return run(*args)

        return watcher.unwatched(keeping_originals)

    def is_for_gpu(self, inputs: Sequence[Any]) -> bool:
        chosen = settings.target()
        return chosen.startswith("sm_") if chosen else super().is_for_gpu(inputs)

    def restore(self) -> None:
        for tensor, original in reversed(self._originals):
            if not core.is_fake(tensor):
                tensor.copy_(original)

    def run_in_pytorch(self, graph: fx.GraphModule, fallback: Fallback) -> Callable[..., Any]:
        self.in_pytorch.append(fallback)
        return super().run_in_pytorch(graph, fallback)

    def made(self, graph: Graph) -> Callable[[list[Any]], list[Any]]:
        self._made.append(graph)

        def run(args: list[Any]) -> list[Any]:
            self.ran[graph] = None
            with core.real_tensors():
                program = graph.program
                self.skipped |= skipped_by_masks(graph.module, args)
            return program.run(args) if _can_run(program, args) else program.blank_outputs(args)

        return core.takes_list(run)


def _can_run(program: Program, args: Sequence[Any]) -> bool:
    tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
    if core.fake_mode_of(tensors) or program.device.type == "meta":
        return False
    on_gpu = program.device.type == "cuda"
    communicates = any(command["kind"] == "start" for command in program.report["commands"])
    return program.target.startswith("sm_") == on_gpu and not communicates
