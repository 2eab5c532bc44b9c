"""The options of a `TrainingStep`."""

from __future__ import annotations

import dataclasses
import math
import numbers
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
    memory_limit: int | None = None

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
        limit = "memory_limit=None" if self.memory_limit is None else "a memory_limit"
        return [*(f"{name}={getattr(self, name)}" for name in names), limit]


def count_bytes(given: Any) -> int | None:
    """A float such as 80e9 will do."""
    if given is None:
        return None
    message = f"memory_limit must be a number of bytes, such as 40 * 2**30, or None, not {given!r}"
    if isinstance(given, bool) or not isinstance(given, numbers.Real):
        raise TypeError(message)
    if not 1 < float(given) < math.inf:  # PyTorch's budget is a share, from 0 to 1.
        raise ValueError(message)
    return min(int(float(given)), 2**62)
