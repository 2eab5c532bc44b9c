"""The options of a `TrainingStep`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Options:
    loss: Callable[..., Any] | None
    max_grad_norm: float | None
    microbatches: int
    shard: bool
    overlap_gather: bool
    skip_nonfinite: bool

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise TypeError(
                f"loss must be a function of the model and the batch, not {self.loss!r}"
            )
        if self.max_grad_norm is not None and not self.max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be positive or None, not {self.max_grad_norm}")
        if not isinstance(self.microbatches, int) or self.microbatches < 1:
            raise ValueError(f"microbatches must be a positive integer, not {self.microbatches!r}")
        if self.overlap_gather and not self.shard:
            raise ValueError("overlap_gather needs shard=True: only shards are gathered")

    def shared(self) -> list[str]:
        """Those that all ranks must have in common."""
        names = "max_grad_norm", "shard", "overlap_gather", "skip_nonfinite"
        return [f"{name}={getattr(self, name)}" for name in names]
