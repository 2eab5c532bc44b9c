"""The one interface over all that performs collectives."""

from typing import Any, NamedTuple, Protocol

import torch


class Collective(NamedTuple):
    """A collective on dense tensors, which stay valid until it has been waited for."""

    kind: str  # one of library.COLLECTIVES
    name: str
    input: torch.Tensor | None  # None for recv
    output: torch.Tensor | None  # None for send; the input's memory for all_reduce and broadcast
    reduction: str = "sum"  # one of library.REDUCTIONS
    peer: int = 0  # a rank within the group
    input_splits: list[int] | None = None  # all_to_all, in elements
    output_splits: list[int] | None = None


class Communicator(Protocol):
    """On a GPU both methods are ordered by the current stream.

    A run that fails does not wait for what it has started through them.
    """

    # A shiplap_communicator, with which a run performs its collectives and never calls these.
    handle: int | None = None
    started: int = 0  # how many collectives, through the handle too

    def start(self, collective: Collective) -> Any:
        """Gives what `wait` takes. If that has a `get_future`, a recording uses it."""

    def wait(self, started: Any) -> None: ...


class GroupCommunicator(Communicator, Protocol):
    """That of a process group."""

    def oldest_unfinished(self) -> str:
        """The name of the first collective that has failed or has not ended, or ""."""

    def abort(self, device: torch.device) -> None:
        """Frees a GPU from collectives that will never end, so that the process can exit."""


class Alone(Communicator):
    """A group of this rank alone, whose all-reduces change nothing."""

    def start(self, collective: Collective) -> None:
        assert collective.kind == "all_reduce"

    def wait(self, started: None) -> None:
        pass
