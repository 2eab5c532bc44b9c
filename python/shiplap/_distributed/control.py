"""The small messages with which ranks check that they agree.

They travel on a Gloo group of their own. On the user's group, a rank that is out of step would
meet some other collective with them, which corrupts both or aborts the process.
"""

from __future__ import annotations

import contextlib
import json
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .._runtime import CommunicationError
from .._runtime.waiting import in_background, interruptibly, is_in_background, wait_in_slices
from .._torch import groups
from . import gloo

# How long a rank that has met an error waits for the others to say that they live.
_ROLL_CALL_SECONDS = 1.0
_Result = TypeVar("_Result")


class Control:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.ranks = dist.get_process_group_ranks(group)  # their global numbers
        self.timeout = groups.timeout_of(group, device)
        self.users = 0  # how many wrappers and training steps have been made on this group
        self.link: Any = None  # what `link.measure_link` found
        self.link_name = ""  # the same for links of the same kind, from one run to the next
        self.link_cpu_share = 0.0  # of a rank's compute, which a busy link takes away
        self._store = dist.PrefixStore("shiplap", groups.store_of(group))
        self._gloo: Any = gloo.connect(self._store, self.rank, self.size, self.timeout)
        self._pending: list[futures.Future[Any]] = []

    def start(self, exchange: Callable[[], _Result]) -> futures.Future[_Result]:
        """Calls `exchange`, which may use the other methods, in the background.

        Exchanges keep the order in which they were asked for, so they match those of other ranks.
        """
        earlier = [future for future in self._pending if not future.done()]

        def in_turn() -> _Result:
            futures.wait(earlier)
            return exchange()

        self._pending = [in_background(in_turn)]
        return self._pending[0]

    def _wait_for_turn(self) -> None:
        if self._pending and not is_in_background():
            futures.wait(self._pending)
            self._pending = []

    def maximum(self, numbers: Sequence[int], topic: int) -> list[int]:
        """The largest of each number over the ranks, in log2(ranks) rounds.

        In round k a rank tells the one 2**k ahead all that it has heard. One that cannot reach a
        neighbour passes that on too, so all the ranks fail at once. Calls with different topics
        never take each other's messages.
        """
        self._wait_for_turn()
        known = torch.tensor([0, *numbers], dtype=torch.int64, device="cpu")
        errors: list[RuntimeError] = []

        def attempt(action: Callable[..., Any], *args: Any) -> Any:
            try:
                return action(*args)
            except RuntimeError as error:
                errors.append(error)

        def spread() -> None:
            for k in range((self.size - 1).bit_length()):
                heard, tag = known.clone(), 64 * topic + k
                works = (
                    attempt(self._gloo.recv, [heard], (self.rank - 2**k) % self.size, tag),
                    attempt(self._gloo.send, [known], (self.rank + 2**k) % self.size, tag),
                )
                for work in filter(None, works):
                    attempt(work.wait)
                torch.maximum(known, heard, out=known)
                if errors:
                    known[0] = 1

        interruptibly(spread)
        failed, *largest = known.tolist()
        if failed:
            raise errors[0] if errors else RuntimeError("another rank has lost a connection")
        return largest

    def table(self, numbers: Sequence[int]) -> list[list[int]]:
        """Each rank's numbers. Its time grows with the ranks, so a steady step does without."""
        self._wait_for_turn()
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(numbers, device="cpu")
        wait_in_slices(self._gloo.allreduce([table]))
        return table.tolist()

    def all_gather_object(self, value: Any) -> list[Any]:
        """Each rank's value, which JSON must be able to hold."""
        data = bytearray(json.dumps(value).encode())
        lengths = [length for (length,) in self.table([len(data)])]
        joined = torch.zeros(sum(lengths), dtype=torch.uint8, device="cpu")
        parts = joined.split(lengths)
        parts[self.rank].copy_(torch.frombuffer(data, dtype=torch.uint8))
        wait_in_slices(self._gloo.allreduce([joined]))
        return [json.loads(bytes(part.tolist())) for part in parts]

    def name(self, members: Sequence[int]) -> str:
        """Such as "ranks 0 and 2"."""
        *others, last = (str(self.ranks[member]) for member in members)
        return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"

    def failure(
        self, subject: str, step: int, other_cause: str, error: Exception
    ) -> CommunicationError:
        """The error to raise in place of `error`. It names the ranks that do not answer."""
        return CommunicationError(
            f"{self.name([self.rank])} failed on {subject} in step {step}: another rank has died, "
            f"stalled for {self.timeout.total_seconds():g} s or {other_cause}.{self._roll_call()} "
            f"The cause: {error.__cause__ or error}"
        )

    def _roll_call(self) -> str:
        """Each rank that has failed says so in the store. Gives a sentence that names the rest."""
        with contextlib.suppress(RuntimeError):  # The store may have gone with its rank.
            self._store.set(f"failed/{self.rank}", "")
            deadline = time.monotonic() + _ROLL_CALL_SECONDS
            absent = list(range(self.size))
            while absent and time.monotonic() < deadline:
                time.sleep(0.05)
                absent = [rank for rank in absent if not self._store.check([f"failed/{rank}"])]
            if absent:
                return f" There was no answer from {self.name(absent)}."
        return ""


_CONTROLS: weakref.WeakKeyDictionary[Any, Control] = weakref.WeakKeyDictionary()


def control_of(group: dist.ProcessGroup, device: torch.device) -> Control:
    """The first call for a group is a collective."""
    if group not in _CONTROLS:
        _CONTROLS[group] = Control(group, device)
    return _CONTROLS[group]
