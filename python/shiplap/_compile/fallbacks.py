"""A fallback is an error in strict mode. Otherwise it gets one warning, if that is of use."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

from .._ir import Location
from .._lower.boundary import Fallback
from .._support import settings
from .._support.errors import FallbackError, FallbackWarning
from .._torch import groups


def refuse_if_strict(fallbacks: Iterable[Fallback], strict: bool) -> None:
    if strict or settings.strict():
        distinct = {fallback.op: fallback for fallback in reversed(list(fallbacks))}
        if distinct:
            listed = "; ".join(map(str, reversed(distinct.values())))
            raise FallbackError(f"strict mode forbids a fallback to PyTorch for {listed}")


class Announcer:
    """Warns once of each op of one model, whichever of its graphs meets it first."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._told: set[str] = set()
        self.covered: set[str] = set()  # the source lines that a caller's own warning tells of

    @property
    def is_strict(self) -> bool:
        return self.strict or settings.strict()

    def announce(self, fallbacks: list[Fallback], topic: str = "") -> None:
        """Those of one `topic` share a warning, whatever their ops."""
        refuse_if_strict(fallbacks, self.strict)
        for fallback in fallbacks:
            # An op's backward falls back for the same reason that it does.
            op = topic or fallback.op.removesuffix("_backward")
            if not (
                op in self._told or fallback.is_library_call or fallback.source in self.covered
            ):
                self.warn_once(op, f"Shiplap falls back to PyTorch for {fallback}", fallback)

    def warn_once(self, topic: str, message: str, fallback: Fallback) -> None:
        if topic not in self._told:
            self._told.add(topic)
            warn(message, fallback)

    def pass_on(self, said: Iterable[Mapping[str, str]]) -> None:
        """The compiler's own warnings, from a report."""
        for warning in said:
            file, _, line = warning["source"].rpartition(":")
            place = Location("", file, int(line or 0))
            module = warning["module"] and f", in the module '{warning['module']}',"
            message = f"{warning['op']} at {place}{module} {warning['text']}"
            self.warn_once(message, message, Fallback(warning["op"], warning["text"], place))


def warn(message: str, fallback: Fallback) -> None:
    """Of the ranks of a job that have one message, only the first gives it."""
    if not groups.is_first_to_say(message):
        return
    place = fallback.location
    warnings.warn_explicit(message, FallbackWarning, place.file or "<shiplap>", place.line)
