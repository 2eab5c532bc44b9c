"""Averages the gradients that autograd computes for a step, while its backward pass runs."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .._ddp.reducer import Reducer
from .._ddp.state import WrapperState
from .._distributed.replicas import Replicas
from .optimizers import Optimizers


class Averager(Reducer):
    """The wrapper's reducer, for the optimizers' parameters. Use it in `only_within`.

    were_sparse: the names of the gradients that it has made dense since the forward pass began.
    """

    def __init__(self, model: nn.Module, optimizers: Optimizers, peers: Replicas) -> None:
        def parameters() -> dict[str, Any]:
            return dict(zip(optimizers.names, optimizers.parameters))

        super().__init__(WrapperState(model, peers, parameters))
        self.state.syncs_buffers = False  # The step has done that.
        self.state.sends_last = True
        self.were_sparse = set[str]()

    def before_forward(self) -> None:
        self.were_sparse.clear()
        super().before_forward()

    def averaged(self, loss: torch.Tensor) -> torch.Tensor:
        """The tensor to call `backward` on."""
        root = loss.clone()  # The loss may be a leaf, which has no node to begin the pass.
        self.after_forward([root], synchronised=True)
        return root

    def _arrived(self, name: str) -> None:
        parameter = self.state.parameters[name]
        if parameter.grad is not None and parameter.grad.is_sparse:
            self.were_sparse.add(name)
            parameter.grad = parameter.grad.to_dense()
        super()._arrived(name)
