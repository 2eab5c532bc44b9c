"""Compiled modules on disk.

An entry is one file, renamed into place when it is whole, so any number of processes may share the
folder. The cache only ever saves time: whatever goes wrong with it counts as a miss.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from . import settings

_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600
_PATIENCE_SECONDS = 300


def _folder() -> Path:
    return settings.cache_folder() / "modules"


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def read(key: str) -> bytes | None:
    path = _folder() / f"{key}.entry"
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    data = stored[_DIGEST_BYTES:]
    if stored[:_DIGEST_BYTES] != _digest(key, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entry that was used longest ago is evicted first.
    return data


def write(key: str, data: bytes) -> None:
    limit = settings.cache_limit()
    with contextlib.suppress(OSError):
        if len(data) + _DIGEST_BYTES <= limit:
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", dir=_folder())
            try:
                with open(handle, "wb") as file:
                    file.write(_digest(key, data) + data)
                os.replace(partial, _folder() / f"{key}.entry")
            finally:
                Path(partial).unlink(missing_ok=True)
        _evict(limit)


def _evict(limit: int) -> None:
    entries = []
    for path in _folder().iterdir():
        with contextlib.suppress(OSError):
            status = path.stat()
            is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
            if path.suffix == ".entry":
                entries.append((status.st_mtime_ns, status.st_size, path))
            elif path.suffix in (".partial", ".lock") and is_old:
                path.unlink()
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size


@contextlib.contextmanager
def turn(key: str) -> Iterator[None]:
    """Waits while another process compiles `key`, so that ranks on one machine compile it once."""
    path = _folder() / f"{key}.lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "wb"))
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.05)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
