"""Lets a run free its inputs and allocate its outputs as it goes.

A backward graph takes every activation and gives every gradient, but never needs all at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

# Each pause costs a little, so a stage has at least this many bytes, and this share of all outputs.
LEAST_STAGE_BYTES = 1 << 20
_MOST_STAGES = 32


class Lifetime(NamedTuple):
    """The commands that use a buffer lie in `range(begin, end)`."""

    begin: int
    end: int


class Stage(NamedTuple):
    released: list[int]  # buffers that no command from here on uses
    allocated: list[int]  # output buffers that are first used in this stage
    end: int  # the next stage's first command, or 0 for the last stage


def plan_stages(
    lifetimes: Sequence[Lifetime],
    sizes: Sequence[int],
    inputs: int,
    commands: int,
) -> list[Stage]:
    """The buffers are `inputs` inputs, then the outputs, and last the workspace."""
    outputs = sorted(range(inputs, len(sizes) - 1), key=lambda index: lifetimes[index].begin)
    enough = max(LEAST_STAGE_BYTES, sum(sizes[inputs:-1]) // _MOST_STAGES)
    held = sorted(range(inputs), key=lambda index: -lifetimes[index].end)
    stages, begin, filled = [Stage([], [], 0)], 0, 0
    for index in outputs:
        first = lifetimes[index].begin
        is_due = filled + sizes[index] > enough and begin < first < commands
        if is_due and held and lifetimes[held[-1]].end <= first:
            stages[-1] = stages[-1]._replace(end=first)
            stages.append(Stage([], [], 0))
            begin, filled = first, 0
            while held and lifetimes[held[-1]].end <= first:
                stages[-1].released.append(held.pop())
        stages[-1].allocated.append(index)
        filled += sizes[index]
    return stages
