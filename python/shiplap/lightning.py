"""Lightning's `DDPStrategy` with Shiplap's wrapper. Importing it registers `strategy="shiplap"`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import strategies
from torch import nn

from ._ddp.wrapper import DistributedDataParallel
from ._torch import core, watcher

__all__ = ["DDPStrategy"]

# What a step asks of Lightning is no part of the model. It runs in PyTorch, with no warning.
_OF_THE_MODULE = """
    log log_dict print all_gather manual_backward optimizers lr_schedulers clip_gradients
    toggle_optimizer untoggle_optimizer zero_grad
"""
_OF_AN_OPTIMIZER = "step zero_grad"


class DDPStrategy(strategies.DDPStrategy):
    """Compiles the steps of `fit`, and overlaps the all-reduces with their backward passes."""

    strategy_name = "shiplap"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        of_the_strategy = inspect.signature(strategies.DDPStrategy).parameters
        self._options = {name: kwargs[name] for name in kwargs.keys() - of_the_strategy.keys()}
        self._forward_redirection = self._run_step  # type: ignore[assignment]

    def _setup_model(self, model: nn.Module) -> Any:
        device_ids: Any = self.determine_ddp_device_ids()
        return _Wrapper(model, device_ids, **self._options)

    def _run_step(
        self, wrapper: _Wrapper, module: Any, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        """Stock Lightning would swap `forward` for a new closure at each step."""
        services = [(module, _OF_THE_MODULE)]
        if not module.automatic_optimization:
            optimizers = core.leaves(module.optimizers())
            services += [(optimizer, _OF_AN_OPTIMIZER) for optimizer in optimizers]
            services += [(config.scheduler, "step") for config in self.lr_scheduler_configs]
        with contextlib.ExitStack() as stack:
            for owner, names in services:
                stack.enter_context(_outside_graphs(owner, names.split()))
            # In manual optimisation, each backward pass happens within the step.
            return wrapper._run(getattr(module, name), args, kwargs, module.automatic_optimization)

    def pre_backward(self, closure_loss: torch.Tensor) -> None:
        module: Any = self.lightning_module
        if isinstance(self.model, _Wrapper) and not module.automatic_optimization:
            self.model._expect_backward(closure_loss)

    def post_backward(self, closure_loss: torch.Tensor) -> None:
        """The stock one drives PyTorch's reducer."""


class _Wrapper(DistributedDataParallel):
    def _get_ddp_logging_data(self) -> dict[str, Any]:
        """Lightning's teardown asks for advice on PyTorch's reducer."""
        return {}


@contextlib.contextmanager
def _outside_graphs(owner: Any, names: list[str]) -> Iterator[None]:
    own = {name: vars(owner)[name] for name in names if name in vars(owner)}
    vars(owner).update({name: _uncompiled(getattr(owner, name)) for name in names})
    try:
        yield
    finally:
        for name in names:
            del vars(owner)[name]
        vars(owner).update(own)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compiler.disable(watcher.unwatched(function))


strategies.StrategyRegistry.register(
    DDPStrategy.strategy_name, DDPStrategy, "Shiplap's data-parallel wrapper", override=True
)
