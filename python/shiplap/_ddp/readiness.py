"""Which gradients a backward pass has finished, and so which buckets may start.

A pass that runs and one that is only explained both decide by this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

import torch

from .._distributed.plan import Plan
from .variant import BackwardVariant


class BucketReadiness:
    """A bucket has the same place among the pass's other collectives on every rank, however the
    rank's graphs are broken. The place counts from the pass's end, so that it still holds if a
    later loss has more forward passes, or fewer."""

    def __init__(
        self, plan: Plan, terms: Mapping[str, int], reduce_dtype: torch.dtype | None
    ) -> None:
        self._buckets, self._reduce_dtype = plan.buckets, reduce_dtype
        self.missing = Counter(terms)  # how many of its terms each gradient has yet to get
        self.finished: set[str] = set()
        self.started = 0  # how many buckets
        self._others_here = self._others_later = 0

    def expect_others(self, here: int, later: int) -> None:
        """How many other collectives the graph that runs next has, and the graphs after it."""
        self._others_here, self._others_later = here, later

    def assign(self, outputs: Mapping[int, str], adds: Iterable[str]) -> BackwardVariant:
        """Notes that a graph now writes these terms, and gives the variant that it is to run."""
        self.missing.subtract(outputs.values())
        finishes = frozenset(name for name in outputs.values() if not self.missing[name])
        self.finished |= finishes
        buckets = self.start_ready()
        others_left = self._others_here + self._others_later if buckets else 0
        return BackwardVariant(
            tuple(outputs.items()),
            frozenset(adds),
            finishes,
            buckets,
            self._reduce_dtype,
            others_left,
        )

    def start_ready(self) -> range:
        """Gives the next buckets whose turn has come, and notes that the caller starts them."""
        first = self.started
        for bucket in self._buckets[first:]:
            is_due = bucket.others_after >= self._others_later
            if not (is_due and self.finished.issuperset(bucket.parameters)):
                break
            self.started += 1
        return range(first, self.started)
