"""What ranks must have in common, and the errors that say what differs."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._support.errors import ShiplapError
from .control import Control

# The topics of the exchanges in each pass.
AT_THE_START, AT_THE_END, BEFORE_AN_OPTIMIZER = 0, 1, 2
SAVING = "With shard=True, every rank must call this optimizer's state_dict()"


class DisagreementError(ShiplapError):
    """The ranks are not doing the same thing, so no gradient was summed."""


class Header(NamedTuple):
    """What each rank says at the start of a synchronised backward pass or of a training step."""

    owner: int  # the number of its wrapper or step, among those on the group
    passes: int  # how many it has begun before
    buckets: int  # how many it has started in those
    trainable: int  # a digest of the trainable parameters
    # The wrapper's:
    joined: int = 0  # 1 if it has run out of inputs, and only answers the others
    skipped: int = 0  # how many of its training steps had no backward pass
    call_site: int = 0  # this and the next are as in `SkipDetector`
    evaluation_site: int = 0
    buffers: int = 0  # a digest of their names and shapes
    needs_plan: int = 0
    # The training step's:
    used: int = 0  # a digest of the parameters that have a gradient
    plans: int = 0  # how many it has made
    saves: int = 0  # 1 if it is not at a step, but asks for an optimizer's state


class Agreement(NamedTuple):
    headers: list[Header]  # each rank's
    numbers: list[int]  # what each has given to `agree`

    @property
    def active(self) -> list[int]:
        """The ranks that have not joined."""
        return [rank for rank, header in enumerate(self.headers) if not header.joined]


def digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:7], "little")


def _by_value(control: Control, values: dict[int, Hashable], verb: str) -> str:
    members = defaultdict(list)
    for rank, value in values.items():
        members[value].append(rank)
    return "; ".join(f"on {control.name(ranks)} {verb} {value}" for value, ranks in members.items())


def check_same(control: Control, what: str, entries: Sequence[str]) -> None:
    """A collective. `entries` describe this rank's `what`."""
    if len({number for (number,) in control.table([digest(entries)])}) > 1:
        _explain(control, what, dict(enumerate(control.all_gather_object(entries))))


def _explain(control: Control, what: str, entries: dict[int, Sequence[str]]) -> None:
    for row in itertools.zip_longest(*entries.values(), fillvalue="nothing more"):
        if len(set(row)) > 1:
            details = _by_value(control, dict(zip(entries, row)), "there is")
            raise DisagreementError(f"the ranks have different {what}: {details}")


def agree(control: Control, own: Header, trainable: Sequence[str], number: int = 0) -> Agreement:
    """A collective. Raises an error that says how the ranks differ, if they cannot train together.

    `number` is not negative, and may differ.
    """
    count, numbers = len(own), [0] * control.size
    numbers[control.rank] = number
    extremes = control.maximum([*own, *(~n for n in own), *numbers], AT_THE_START)
    most, least = Header(*extremes[:count]), Header(*(~n for n in extremes[count : 2 * count]))
    numbers = extremes[2 * count :]
    # Call sites may differ, unless some rank has left a forward pass without a backward pass.
    if not most.evaluation_site and not least.evaluation_site:
        least = least._replace(call_site=most.call_site)
    if most == least:
        return Agreement([own] * control.size, numbers)
    headers = [Header(*row) for row in control.table(own)]
    _check_headers(control, headers, trainable)
    return Agreement(headers, numbers)


def _check_headers(control: Control, headers: Sequence[Header], trainable: Sequence[str]) -> None:
    active = {rank: header for rank, header in enumerate(headers) if not header.joined}
    if len({header.saves for header in headers}) > 1:
        savers = [rank for rank, header in enumerate(headers) if header.saves]
        raise DisagreementError(f"{SAVING}, but only {control.name(savers)} did")
    if len({header.owner for header in headers}) > 1:
        wrappers: Any = {rank: f"number {h.owner}" for rank, h in enumerate(headers)}
        raise DisagreementError(
            "the ranks are in the backward passes of different DistributedDataParallel wrappers: "
            + _by_value(control, wrappers, "it is")
        )
    sites = {header.call_site for header in active.values()} - {0}
    done = {r: (h.passes, h.skipped + (h.evaluation_site in sites)) for r, h in active.items()}
    if len(set(done.values())) > 1:
        steps: Any = {rank: f"step {sum(counts) + 1}" for rank, counts in done.items()}
        raise DisagreementError(
            f"a rank has skipped a backward pass: {_by_value(control, steps, 'this is')}. To "
            "evaluate on some ranks only, use model.eval() or torch.no_grad()"
        )
    if len({header.buckets for header in headers}) > 1:
        counts: Any = {rank: f"{h.buckets} buckets" for rank, h in enumerate(headers)}
        raise DisagreementError(
            "an earlier backward pass failed at different points: "
            + _by_value(control, counts, "all passes have started")
        )
    if len({header.trainable for header in active.values()}) > 1:
        sets = control.all_gather_object(list(trainable))
        _explain(control, "trainable parameters", {rank: sets[rank] for rank in active})
