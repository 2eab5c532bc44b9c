"""`shiplap.TrainingStep`. It decides whether one module or autograd computes the gradients."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._compile.api import Captured, original_of
from .._compile.backend import Backend
from .._compile.changing_numbers import ChangingNumberError
from .._compile.fallbacks import Announcer
from .._compile.joint import Joint, NotCompiled, NotOneGraph, Tracer, spell
from .._ddp.sources import HAS_A_HOOK
from .._ir import Location
from .._lower.boundary import Fallback
from .._support.errors import MemoryLimitError
from .._torch import autograd, core, frames
from . import plain
from .context import ContextGroup
from .options import Options, count_bytes
from .runner import Runner, Terms

_ADVICE = ". For such a model, use shiplap.DistributedDataParallel or shiplap.compile"
_NO_GRADIENT_BACK = (
    "a TrainingStep sends no gradient back into its arguments: detach them, or compute them in "
    "`loss`"
)
_AUTOGRAD_SETTINGS = "anomaly detection, hooks on saved tensors, or compiling being turned off"
_PATIENCE = 16  # A trace that breaks is tried again after this many times as many steps as before.


class _Overruled(Exception):
    """Another rank uses autograd, so this one must too."""


class _TiedSinceTracing(Exception):
    """One parameter has become two inputs of the graph."""


class TrainingStep:
    """`zero_grad`, the loss, `backward`, the mean over ranks, clipping and `optimizer.step`.

    Call it with a batch. It gives what `loss` does on this rank, detached, and sets no `.grad`. If
    there is a process group, the step is data-parallel, and making it is a collective.

    optimizer: any, or a list. It keeps the state, and its settings are read at each step. PyTorch's
        `AdamW`, `Adam`, `SGD` and `Muon` become part of the compiled module.
    loss: `loss(model, *args, **kwargs)`, by default the model itself. It gives a scalar, an object
        with a `.loss`, a tuple that starts with the loss, or a mapping with a "loss".
    max_grad_norm: clips as `clip_grad_norm_` does, over the optimizers' parameters.
    microbatches: runs the batch in so many parts, to save memory. The result is the whole batch's.
    shard: each rank keeps and updates its share of the optimizers' state, as DTensors.
    overlap_gather: with `shard`, the new parameters travel beside the next forward pass.
    skip_nonfinite: leaves out a step whose gradients are not finite, and counts it in `skipped`.
    context_group: ranks of `process_group` that get the same whole batch, and share its tokens.
    memory_limit: the most bytes that the step may hold on its device, with the model and the
        optimizers' state. It computes activations again rather than keep them, as far as it must.
    strict: as in `shiplap.compile`. The loss and its gradients must also be one graph.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        loss: Callable[..., Any] | None = None,
        *,
        max_grad_norm: float | None = None,
        microbatches: int = 1,
        process_group: dist.ProcessGroup | None = None,
        shard: bool = False,
        overlap_gather: bool = False,
        skip_nonfinite: bool = False,
        context_group: dist.ProcessGroup | None = None,
        memory_limit: float | None = None,
        strict: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"TrainingStep takes a module, not {model!r}")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            raise TypeError("a TrainingStep is data-parallel itself: give it the wrapper's .module")
        if process_group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not in the process group")
        options = Options(
            loss,
            max_grad_norm,
            microbatches,
            shard,
            overlap_gather,
            skip_nonfinite,
            count_bytes(memory_limit),
        )
        self._announcer = Announcer(strict or getattr(model, "_shiplap_strict", False))
        self._model = model = original_of(model)
        group: Any = process_group or (dist.group.WORLD if dist.is_initialized() else None)
        group = group if group and group.size() > 1 else None
        context = ContextGroup.within(context_group, group)
        self._runner = Runner(model, optimizer, options, group, self._announcer, context)
        self._function = (lambda *args, **kwargs: loss(model, *args, **kwargs)) if loss else model
        self._tracer = self._new_tracer()
        backend = Backend(self._announcer)
        backend.is_data_parallel = backend.labels = group is not None
        self._captured = Captured(backend)
        self._breaks, self._steps_until_a_trace = 0, 0

    @property
    def grad_norm(self) -> torch.Tensor | None:
        """The last step's, before clipping. It is None until there has been one."""
        if self._runner.options.max_grad_norm is None:
            raise AttributeError("grad_norm needs max_grad_norm, which may be math.inf")
        return self._runner.grad_norm

    @property
    def skipped(self) -> torch.Tensor:
        """How many steps `skip_nonfinite` has left out."""
        return self._runner.optimizers.skipped.clone()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        runner.gathers.unguard()
        try:
            self._check_call(args, kwargs)
            runner.begin()
            return self._step(args, kwargs)
        finally:
            runner.gathers.guard()
            runner.signals.restore()

    def finish(self) -> None:
        """With `overlap_gather`, waits until this rank's parameters are whole, as any use of them
        does. No other rank needs to call it."""
        self._runner.gathers.finish()

    def _check_call(self, args: Any, kwargs: Any) -> None:
        if not torch.is_grad_enabled():
            raise RuntimeError(
                "a TrainingStep trains, so it cannot be called under no_grad or inference_mode. "
                "To evaluate, call the model"
            )
        if any(getattr(leaf, "grad_fn", None) for leaf in core.leaves((args, kwargs))):
            raise ValueError(_NO_GRADIENT_BACK)
        on_gpu = self._runner.optimizers.device.type == "cuda"
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a TrainingStep makes its own CUDA graphs: call it outside yours")

    def _new_tracer(self) -> Tracer:
        tracer = Tracer(self._function, "a TrainingStep", self._model, _ADVICE)
        tracer.is_data_parallel = self._runner.peers is not None
        tracer.before_tracing = self._runner.signals.deliver
        weakref.finalize(self, tracer.forget_function)
        return tracer

    def _step(self, args: Any, kwargs: Any) -> Any:
        terms, obstacle, compiles = None, None, not torch.is_anomaly_enabled()
        self._steps_until_a_trace -= 1
        wants_autograd = not compiles or frames.is_dynamo_off() or autograd.has_saved_tensor_hooks()
        if not wants_autograd and self._steps_until_a_trace < 0:
            try:
                return self._as_one_graph(args, kwargs)
            except NotCompiled:
                compiles = False
            except _Overruled as overruled:
                (terms,) = overruled.args
            except (NotOneGraph, ChangingNumberError) as error:
                if self._announcer.is_strict:
                    raise
                obstacle, compiles = error.fallback, isinstance(error, NotOneGraph)
                is_break = isinstance(error, NotOneGraph) and error.is_break
                if is_break and not self._runner.options.memory_limit:
                    self._steps_until_a_trace = _PATIENCE**self._breaks - 1
                    self._breaks += 1
        return self._with_autograd(args, kwargs, terms, obstacle, compiles)

    def _as_one_graph(self, args: Any, kwargs: Any) -> Any:
        # Dynamo's guards swallow any exception, KeyboardInterrupt too.
        self._runner.signals.postpone()
        try:
            return self._tracer.call(self._run, args, kwargs)
        except _TiedSinceTracing:
            self._tracer = self._new_tracer()
        return self._tracer.call(self._run, args, kwargs)

    def _run(self, joint: Joint, values: Sequence[Any]) -> list[Any]:
        """Stands for Dynamo's graph."""
        runner = self._runner
        runner.signals.deliver()
        differentiated = list(map(values.__getitem__, joint.gradients))
        if len(set(map(id, differentiated))) < len(differentiated):
            raise _TiedSinceTracing
        self._refuse_hooks(joint, values)
        graph = runner.graph_of(joint, values, is_cut=True)
        arguments = graph.arguments(values)
        terms = runner.agree(graph, arguments)
        if terms.uses_autograd:
            raise _Overruled(terms)
        return runner.run(graph, values, arguments, terms)

    def _refuse_hooks(self, joint: Joint, values: Sequence[Any]) -> None:
        if needy := autograd.with_hooks_or_history(map(values.__getitem__, joint.gradients)):
            raise self._obstacle_of(needy[0], joint, values)

    def _obstacle_of(self, tensor: torch.Tensor, joint: Joint, values: Sequence[Any]) -> Exception:
        names = {id(value): spell(source) for value, source in zip(values, joint.sources)}
        names.update((id(parameter), name) for name, parameter in self._model.named_parameters())
        name = names[id(tensor)]
        if tensor.grad_fn is None:
            what, reason = f"the hook on the gradient of '{name}'", "only autograd can run it"
        elif self._announcer.is_strict:
            return ValueError(f"{_NO_GRADIENT_BACK}. '{name}' was computed before the call")
        else:
            what, reason = f"the gradient of '{name}'", "it was computed before the call"
        return self._tracer.refusal(Fallback(what, reason, Location()))

    def _with_autograd(
        self, args: Any, kwargs: Any, terms: Terms | None, obstacle: Fallback | None, compiles: bool
    ) -> Any:
        runner = self._runner
        runner.signals.deliver()
        runner.gathers.finish()
        cause = "another rank" if terms else obstacle or _AUTOGRAD_SETTINGS
        modes = (module.training for module in self._model.modules())
        terms = terms or runner.agree(
            None, [*core.leaves((args, kwargs)), *modes] if runner.context else ()
        )
        if runner.options.memory_limit:
            raise MemoryLimitError(
                "memory_limit needs the loss and its gradients in one graph, but this step would "
                f"leave its backward pass to autograd because of {cause}. Remove that cause, or "
                "the limit"
            )
        forward = functools.partial(self._captured.call, self._function, args, kwargs)
        if obstacle and obstacle.location.file:
            self._announcer.covered.add(obstacle.source)
        if runner.averager:  # The warning below tells of a hook.
            runner.averager.is_worth_a_warning = lambda cause: compiles and cause != HAS_A_HOOK
        with contextlib.ExitStack() as stack:
            if not compiles:
                stack.enter_context(frames.without_compiling())
            if runner.context:
                stack.enter_context(runner.context.drawing_alike(runner.optimizers.device))
            result, gradients = plain.differentiate(
                forward, runner.optimizers, self._model.parameters(), runner.averager
            )
        if obstacle:
            where = " on each rank of the context group" if runner.context else ""
            self._announcer.warn_once(
                obstacle.op,
                f"this TrainingStep leaves its backward pass to autograd because of {obstacle}. "
                f"The result is the same, but the batch runs whole{where}, and with no CUDA graph. "
                "To avoid that, move the cause out of the model and the loss",
                obstacle,
            )
        runner.run_after_autograd(gradients, terms)
        return result
