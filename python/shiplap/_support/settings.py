"""The environment variables, read each time they are needed."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from .errors import ShiplapError

_getenv = ctypes.PyDLL(None).getenv  # It keeps Python's lock, as `os.putenv` does.
_getenv.restype = ctypes.c_char_p


def flag(name: str) -> bool | None:
    """None if the variable is not set."""
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else None


def strict() -> bool:
    """Each call of a model asks, and `os.environ` takes five times as long to miss a name."""
    return _getenv(b"SHIPLAP_STRICT") is not None and bool(flag("SHIPLAP_STRICT"))


def checks_kernels() -> bool:
    return flag("SHIPLAP_CHECK_KERNELS") is not False


def cache_folder() -> Path:
    """No shell expands a `~` that comes from a Dockerfile, a job's file or `os.environ`."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shiplap")
    return Path(os.path.expanduser(os.environ.get("SHIPLAP_CACHE_DIR") or default))


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("SHIPLAP_CACHE_MB") or "2048"
    try:
        return max(0, int(float(text) * 2**20))
    except (ValueError, OverflowError):
        raise ShiplapError(f"SHIPLAP_CACHE_MB must be a number, not {text!r}") from None


def target() -> str | None:
    return os.environ.get("SHIPLAP_TARGET") or None
