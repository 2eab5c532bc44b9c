"""Which releases of PyTorch Shiplap is tested with."""

from __future__ import annotations

import re
import warnings

import torch

OLDEST, NEWEST = (2, 11), (2, 16)


def warn_if_untested() -> None:
    release = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
    if not OLDEST <= release <= NEWEST:
        oldest, newest = (".".join(map(str, version)) for version in (OLDEST, NEWEST))
        warnings.warn(
            f"Shiplap is tested with torch {oldest} to {newest}, not with {torch.__version__}",
            stacklevel=2,
        )
