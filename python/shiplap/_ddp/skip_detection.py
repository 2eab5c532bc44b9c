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

    call_site: int  # a hash of the call stack, which is the same in every process
    is_pending: bool = True  # neither it nor a later one has had a backward pass
    is_skipped: bool = False


class SkipDetector:
    """
    skipped: how many training steps have had no backward pass.
    call_site: where the latest backward pass's forward pass was called from, or 0.
    evaluation_site: where a forward pass was called from that came before that one and got no
        backward pass, or 0. It counts as an evaluation, because this rank has never trained from
        there. If another rank is training from there now, it was a skipped step after all.
    """

    def __init__(self) -> None:
        self.skipped = self.call_site = self.evaluation_site = 0
        self._pending: deque[Forward] = deque()
        self._latest: Forward | None = None
        self._training_sites: set[int] = set()

    def note_forward(self) -> Forward:
        self._latest = Forward(hash(tuple(line for _, line in traceback.walk_stack(None))))
        self._pending.append(self._latest)
        return self._latest

    def note_backward(self, forwards: Sequence[Forward]) -> None:
        """A backward pass goes through these forward passes. With none, it is the latest one's."""
        if not forwards and self._latest:
            forwards = [self._latest]
        self._training_sites.update(forward.call_site for forward in forwards)
        self.call_site = self.evaluation_site = 0
        for forward in forwards:
            self.skipped -= forward.is_skipped  # Its backward pass was only late.
            forward.is_skipped = False
        while any(forward.is_pending for forward in forwards):
            oldest = self._pending.popleft()
            oldest.is_pending = False
            if oldest in forwards:
                self.call_site = oldest.call_site
            elif oldest.call_site in self._training_sites:
                oldest.is_skipped = True
                self.skipped += 1
            else:
                self.evaluation_site = oldest.call_site

    def reset_skips(self) -> None:
        """After uneven inputs, all ranks count alike again."""
        self.skipped = 0
        while self._pending:
            self._pending.pop().is_pending = False
