"""What the user is told of a mistake in a score or mask function."""

from __future__ import annotations

import itertools
import linecache
import re
from typing import Any

import torch

from ..._support.errors import ShiplapError

_TO_DEBUG = 'To debug the function, run it under torch.compiler.set_stance("force_eager")'
# What the user's line and Dynamo's message mean.
_REASONS = {
    "Data-dependent branching": "Python cannot branch on a score or a position; use torch.where",
    "Unhandled tensor method|FakeTensor' object has no attr": "a tensor has no such method",
    "builtin operator `(print|breakpoint)`|pdb": "a kernel cannot print or stop",
    "side effect|Mutating a variable": "it changes a Python object outside the function",
    r"input mutation|^ *[\w.]+\[.*\] *[-+*]?=[^=]": "it writes to a tensor",
    "data-dependent|[Uu]nbacked|Tensor.item|index list-like": (
        "Python needs a plain number here, but scores and positions are tensors. Use torch's "
        "functions, and index a tensor rather than a list"
    ),
}
# Where its other messages say what is wrong.
_QUOTES = r"got \w+Error\(['\"](.*)['\"]\)", r"Explanation: (.*)", r"(.*)"


def of_tracing(line: tuple[str, int], message: str) -> ShiplapError:
    """For what stopped Dynamo at that line."""
    clues = linecache.getline(*line) + message
    plain = (words for mark, words in _REASONS.items() if re.search(mark, clues))
    quoted = (found[1] for mark in _QUOTES if (found := re.search(mark, message)))
    return at(line, next(itertools.chain(plain, quoted)).rstrip("."))


def at(line: tuple[str, int], reason: str) -> ShiplapError:
    code = linecache.getline(*line).strip()
    place = " at {}:{}".format(*line) if line[0] else ""
    return ShiplapError(
        f"cannot compile attention's score or mask function{place}: {reason}\n"
        + (f"    {code}\n" if code else "")
        + _TO_DEBUG
    )


def check_result(line: tuple[str, int], result: Any) -> None:
    """`result` is what the function at that line gave for one pair."""
    is_tensor = isinstance(result, torch.Tensor)
    numbers = bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool
    if result.numel() == 1 if is_tensor else isinstance(result, numbers):
        return
    kind = "None" if result is None else f"a {type(result).__name__}"
    given = f"a tensor of shape {tuple(result.shape)}" if is_tensor else kind
    raise ShiplapError("the function at {}:{} must return one number, not {}".format(*line, given))
