"""The parts of the plain loop that a step leaves to PyTorch when one module cannot do them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from .._compile.joint import NO_LOSS, with_loss
from .._torch import core, optim
from .averager import Averager
from .optimizers import Optimizers
from .rules import FOREIGN

Gradients = Mapping[int, torch.Tensor]


@contextlib.contextmanager
def _own_grads(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Each `.grad` starts as None, and ends as the user left it."""
    kept = {parameter: parameter.grad for parameter in parameters}
    try:
        for parameter in kept:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in kept.items():
            parameter.grad = gradient


def differentiate(
    forward: Callable[[], Any],
    optimizers: Optimizers,
    others: Iterable[torch.Tensor],
    averager: Averager | None,
) -> tuple[Any, Gradients]:
    """What the step returns, and the gradients. `others` are parameters that get none.

    With an averager, the gradients are the ranks' mean.
    """

    def backward(loss: Any) -> torch.Tensor:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise ValueError(NO_LOSS)
        with core.without_autocast():
            (averager.averaged(loss) if averager else loss).backward()
        return loss

    with _own_grads([*optimizers.parameters, *others]):
        with averager.only_within() if averager else contextlib.nullcontext():
            result = core.map_tensors(torch.Tensor.detach, with_loss(forward(), backward))
        torch.clear_autocast_cache()  # It has copies of the old parameters.
        _refuse_sparse(optimizers, averager.were_sparse if averager else ())
        return result, _gradients_of(optimizers, range(len(optimizers.parameters)))


def _refuse_sparse(optimizers: Optimizers, were_sparse: Collection[str]) -> None:
    """Gradients travel dense. The rules do not mind, but another optimizer may."""
    for name, parameter, group in zip(optimizers.names, optimizers.parameters, optimizers.group_of):
        is_sparse = parameter.grad is not None and parameter.grad.is_sparse
        if group.rule is FOREIGN and (is_sparse or name in were_sparse):
            raise NotImplementedError(
                f"a TrainingStep cannot give its optimizer the sparse gradient of '{name}'. Use "
                "sparse=False, or SGD"
            )


def _gradients_of(optimizers: Optimizers, numbers: Iterable[int]) -> Gradients:
    pairs = ((i, optimizers.parameters[i]) for i in numbers)
    return {i: p.grad.to_dense().to(p.dtype) for i, p in pairs if p.grad is not None and p.numel()}


def call_optimizers(
    optimizers: Optimizers, gradients: Gradients, apply: Callable[[Gradients], None]
) -> None:
    """Calls each one's `step()`. Where it has a rule, `apply` does its work, inside its hooks."""
    with _own_grads(optimizers.parameters), core.without_autocast():
        for i, gradient in gradients.items():
            optimizers.parameters[i].grad = gradient
        for optimizer in optimizers.all:
            with _replacing_its_work(optimizers, optimizer, apply):
                optimizer.step()


@contextlib.contextmanager
def _replacing_its_work(
    optimizers: Optimizers, optimizer: torch.optim.Optimizer, apply: Callable[[Gradients], None]
) -> Iterator[None]:
    """PyTorch's own code then finds no gradients, so it neither works nor sees sharded state."""
    members = optimizers.members_of(optimizer)
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as hidden:

        def before(*_: Any) -> None:
            if gradients := _gradients_of(optimizers, members):
                apply(gradients)
            hidden.enter_context(_own_grads(optimizers.parameters[i] for i in members))

        if members:
            first = hooks.enter_context(optimizer.register_step_pre_hook(before))
            last = hooks.enter_context(optimizer.register_step_post_hook(lambda *_: hidden.close()))
            optim.make_innermost(optimizer, first, last)
        yield
