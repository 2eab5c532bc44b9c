"""Counts a rank's training steps, and tells a skipped one from an evaluation.

Both are a forward pass that gets no backward pass. Only a skipped step is called from the same
place in the program as the steps that do get one.
"""

from __future__ import annotations

import dataclasses
import traceback
from collections import deque
from collections.abc import Sequence


@dataclasses.dataclass(eq=False)
class Forward:
    """A synchronised forward pass in training mode."""

    place: int  # stands for the call stack, alike in every process
    is_pending: bool = True  # neither it nor a later one has had a backward pass
    is_skipped: bool = False


class Steps:
    """
    place: that of the last backward pass's newest forward pass, or 0.
    passed_place: that of a forward pass which it left behind as an evaluation, or 0. This rank has
        never trained from there, but another may be doing so now.
    """

    def __init__(self) -> None:
        self.backwards = self.skipped = self.place = self.passed_place = 0
        self._pending: deque[Forward] = deque()
        self._latest: Forward | None = None
        self._training_places: set[int] = set()

    @property
    def count(self) -> int:
        return self.backwards + self.skipped

    def forward(self) -> Forward:
        self._latest = Forward(hash(tuple(line for _, line in traceback.walk_stack(None))))
        self._pending.append(self._latest)
        return self._latest

    def answer(self, forwards: Sequence[Forward]) -> None:
        """A backward pass goes through these. If none is known, it is the latest."""
        if not forwards and self._latest:
            forwards = [self._latest]
        self._training_places.update(forward.place for forward in forwards)
        self.place = self.passed_place = 0
        for forward in forwards:
            self.skipped -= forward.is_skipped  # Its backward pass was only late.
            forward.is_skipped = False
        while any(forward.is_pending for forward in forwards):
            oldest = self._pending.popleft()
            oldest.is_pending = False
            if oldest in forwards:
                self.place = oldest.place
            elif oldest.place in self._training_places:
                oldest.is_skipped = True
                self.skipped += 1
            else:
                self.passed_place = oldest.place

    def reset_skips(self) -> None:
        """After uneven inputs, all ranks count alike again."""
        self.skipped = 0
        while self._pending:
            self._pending.pop().is_pending = False
