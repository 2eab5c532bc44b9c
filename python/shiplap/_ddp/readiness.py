"""Which gradients a backward pass has finished, and so which buckets may start.

A pass that runs and one that is only explained both decide by this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from .._distributed.plan import Plan
from .variant import Duty


class Progress:
    def __init__(
        self, plan: Plan, terms: Mapping[str, int], reduce_dtype: torch.dtype | None
    ) -> None:
        self._buckets, self._reduce_dtype = plan.buckets, reduce_dtype
        self.missing = Counter(terms)  # how many of its terms each gradient has yet to get
        self.finished: set[str] = set()
        self.started = 0  # how many buckets

    def assign(self, outputs: Mapping[int, str], adds: Iterable[str]) -> Duty:
        """Takes it that a graph now writes these terms."""
        self.missing.subtract(outputs.values())
        finishes = frozenset(name for name in outputs.values() if not self.missing[name])
        self.finished |= finishes
        buckets = self.start_ready()
        return Duty(tuple(outputs.items()), frozenset(adds), finishes, buckets, self._reduce_dtype)

    def start_ready(self) -> range:
        """Takes it that the next buckets start, as far as their gradients are finished."""
        first = self.started
        for bucket in self._buckets[first:]:
            if not self.finished.issuperset(bucket.parameters):
                break
            self.started += 1
        return range(first, self.started)
