"""Makes all ranks raise an error that one has met, so that none is left waiting for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._distributed.control import Control
from .._runtime.library import DivisionError
from .._support.errors import MemoryLimitError

# The other ranks raise the first of these that the error is. Any other becomes the last.
_KINDS = MemoryLimitError, DivisionError, IndexError, ValueError, RuntimeError


def raise_together(control: Control, own: Exception | None) -> None:
    """A collective. A rank with no error of its own raises that of the first rank that has one."""
    kind = next((at for at, kind in enumerate(_KINDS) if isinstance(own, kind)), -1)
    details = [own.least] if isinstance(own, MemoryLimitError) else []
    errors = control.all_gather_object(own and [kind, str(own), *details])
    if own:
        raise own
    for rank, error in enumerate(errors):
        if error:
            kind, message, *details = error
            raise _KINDS[kind](f"on {control.name([rank])}, {message}", *details)


@contextlib.contextmanager
def failing_together(control: Control, kind: type[Exception]) -> Iterator[None]:
    """A collective. If the block raises such an error on one rank, it does on all."""
    own = None
    try:
        yield
    except kind as error:
        own = error
    raise_together(control, own)
