"""Picks items of a list with no loop in Python, for what each call of a model does."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Picker = Callable[[Sequence[Any]], Sequence[Any]]


def picker(positions: Iterable[int]) -> Picker:
    """As `operator.itemgetter`, but it gives a sequence for one position, or for none, too."""
    listed = list(positions)
    if len(listed) > 1:
        return operator.itemgetter(*listed)
    return operator.itemgetter(slice(listed[0], listed[0] + 1) if listed else slice(0))
