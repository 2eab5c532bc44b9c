"""Compiled modules and traces on disk.

An entry is one file, renamed into place when it is whole, so any number of processes may share the
folder. The cache only ever saves time: whatever goes wrong with it counts as a miss.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from . import settings

_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600
_PATIENCE_SECONDS = 300
# The folder may hold a user's files too. Only names of this form are ever deleted.
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(entry|lock|\w+\.partial)")
# The bytes in all entries, and the time at which they were last counted one by one.
_USAGE = struct.Struct("<qd")
# A full cache is cut to this share of its limit, so that many writes pass before the next count.
_KEPT_SHARE = 0.9


def _folder() -> Path:
    return settings.cache_folder() / "modules"


def _path(key: str, suffix: str) -> Path:
    return _folder() / (hashlib.sha256(key.encode()).hexdigest() + suffix)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def read(key: str) -> bytes | None:
    path = _path(key, ".entry")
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
    limit, size = settings.cache_limit(), _DIGEST_BYTES + len(data)
    with contextlib.suppress(OSError):
        if size <= limit:
            path = _path(key, ".entry")
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(".partial", f"{path.stem}.", path.parent)
            try:
                with open(handle, "wb") as file:
                    file.write(_digest(key, data) + data)
                os.replace(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
        _keep_within(limit, size if size <= limit else 0)


def remove(key: str) -> None:
    with contextlib.suppress(OSError):
        _path(key, ".entry").unlink()


def _keep_within(limit: int, added: int) -> None:
    """A running total spares most writes a look at every entry."""
    with _locked(settings.cache_folder() / ".shiplap-usage") as file:
        stored = file.read(_USAGE.size)
        used, counted = _USAGE.unpack(stored) if len(stored) == _USAGE.size else (0, 0.0)
        used += added
        if not (0 <= used <= limit and 0 <= time.time() - counted < _ABANDONED_SECONDS):
            used, counted = _evict(limit), time.time()
        file.seek(0)
        file.write(_USAGE.pack(used, counted))


def _evict(limit: int) -> int:
    """Gives the bytes that remain."""
    entries = []
    for file in os.scandir(_folder()):
        if name := _OWN_NAME.fullmatch(file.name):
            with contextlib.suppress(OSError):
                status = file.stat()
                if name[1] == "entry":
                    entries.append((status.st_mtime_ns, status.st_size, file.path))
                elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    os.unlink(file)
    used = sum(size for _, size, _ in entries)
    if used > limit:
        entries.sort(reverse=True)
        # The newest entry stays if it fits at all: other ranks may be waiting for it.
        while used > max(_KEPT_SHARE * limit, min(entries[0][1], limit) if entries else 0):
            _, size, path = entries.pop()
            with contextlib.suppress(OSError):
                os.unlink(path)
            used -= size
    return used


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    """Goes on without the lock if its holder takes too long, or the file system has no locks."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "r+b") as file:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(OSError):
            while time.monotonic() < deadline:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    time.sleep(0.05)
        yield file


@contextlib.contextmanager
def turn(key: str) -> Iterator[None]:
    """Waits while another process compiles `key`, so that ranks on one machine compile it once."""
    path = _path(key, ".lock")
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(_locked(path))
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()
