"""What travels between the ranks in a step, and in which order. It is the same on all of them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence

from .._distributed.costs import Costs
from .shares import Shares

# A bucket is gathered no sooner than this many times its size has left after it. So the link has
# work queued while the ranks wait for the bucket and update it.
_LAG = 4
# On a link that is just fast enough, reduce-scatters fill three quarters of the backward pass. With
# `overlap_gather`, gathers of this share of their bytes fill most of the rest. Those are taken
# evenly from the layers, so that the others keep pace with all of the next forward pass.
_EARLY_SHARE = 1 / 4
# None starts beside this last share of the buckets, which the next step needs first.
_LAST_SHARE = 1 / 6


@dataclasses.dataclass(frozen=True)
class Transfer:
    """A sharded bucket. Either all its parameters have an owner, or none has."""

    members: tuple[int, ...]
    label: str
    elements: int
    is_owned: bool


@dataclasses.dataclass(eq=False)
class Exchange:
    """used: the numbers of the parameters for which some rank has a gradient.
    buckets: the compiler's plan, in which a parameter that is cut stands several times. Without it
        the compiler chooses when it schedules the step.
    first_read: the parameters in the order in which the forward pass needs them.
    """

    used: Collection[int]
    max_norm: float | None
    reduction: str = "sum"
    costs: Costs | None = None
    buckets: Sequence[Sequence[int]] | None = None
    names: Sequence[str] = ()
    shares: Shares | None = None
    first_read: Sequence[int] = ()
    overlaps: bool = False

    @functools.cached_property
    def transfers(self) -> list[Transfer]:
        assert self.shares is not None
        shares, transfers = self.shares, []
        last = {i: number for number, bucket in enumerate(self.buckets or ()) for i in bucket}
        for number, bucket in enumerate(self.buckets or ()):
            owners = {i: shares[self.names[i]].owner for i in bucket if last[i] == number}
            cut = [i for i, owner in owners.items() if owner is None]
            owned = sorted(owners.keys() - cut, key=lambda i: (owners[i], i))
            for members in filter(None, (cut, owned)):
                more = f" and {len(members) - 1} more" if members[1:] else ""
                elements = sum(math.prod(shares[self.names[i]].shape) for i in members)
                label = self.names[members[0]] + more
                transfers.append(Transfer(tuple(members), label, elements, members is owned))
        return transfers

    @functools.cached_property
    def gathers(self) -> Mapping[Transfer | None, list[Transfer]]:
        """Those that start after each transfer's reduction. Those under None end the step."""
        waiting, sent, credit = list(self.transfers), 0, 0.0
        gathers: dict[Transfer | None, list[Transfer]] = {t: [] for t in self.transfers}
        total, due = sum(t.elements for t in waiting), dict[Transfer, int]()
        for transfer in self.transfers if self.max_norm is None else ():
            sent += transfer.elements
            if self.overlaps and sent > (1 - _LAST_SHARE) * total:
                break
            due[transfer] = sent + _LAG * transfer.elements
            credit += transfer.elements * (_EARLY_SHARE if self.overlaps else 1)
            for earlier in list(reversed(due) if self.overlaps else due):
                if due[earlier] <= sent and earlier.elements <= credit:
                    credit -= earlier.elements
                    gathers[transfer].append(earlier)
                    waiting.remove(earlier)
                    del due[earlier]
        if self.overlaps:
            order = {i: position for position, i in enumerate(self.first_read)}
            waiting.sort(key=lambda transfer: min(order[i] for i in transfer.members))
        return {**gathers, None: waiting}
