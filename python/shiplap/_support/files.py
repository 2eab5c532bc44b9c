"""Writes the files that a user asks for. tools/files does the same for the native tools."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path


def write_whole(files: Mapping[Path, bytes]) -> None:
    """Replaces all of the files or none. It follows links, and writes into pipes and devices."""
    with contextlib.ExitStack() as cleanup:
        staged: dict[Path, Path] = {}
        streams = [path for path in files if _is_stream(path)]
        for path, contents in files.items():
            if path not in streams:
                target = Path(os.path.realpath(path))
                try:
                    staged[target] = _stage(target, contents, cleanup)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, str(path)) from None
        for path in streams:
            with open(path, "ab") as stream:
                stream.write(files[path])
        _swap_in(staged)


def _is_stream(path: Path) -> bool:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return True
    except FileNotFoundError:
        return False
    # A link in /proc, where /dev/stdout leads, stands for a file that some process holds open.
    while path.is_symlink():
        if path.parent.resolve().is_relative_to("/proc"):
            return True
        path = path.parent / path.readlink()
    return False


def _stage(target: Path, contents: bytes, cleanup: contextlib.ExitStack) -> Path:
    """Writes the new file in a hidden folder beside the target, so that a rename can move it."""
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    folder = tempfile.TemporaryDirectory(prefix=".shiplap-", dir=target.parent)
    new = Path(cleanup.enter_context(folder), "new")
    with open(new, "wb") as file:
        with contextlib.suppress(OSError):
            shutil.copymode(target, new)
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())
    return new


def _swap_in(staged: Mapping[Path, Path]) -> None:
    if len(staged) == 1:
        ((target, new),) = staged.items()
        return os.replace(new, target)
    # The old files all leave first, so that no reader ever finds them mixed with new ones.
    try:
        for target, new in staged.items():
            with contextlib.suppress(FileNotFoundError):
                os.rename(target, new.with_name("old"))
        for target, new in staged.items():
            os.replace(new, target)
    except BaseException:
        for target, new in staged.items():
            if new.with_name("old").exists():
                os.rename(new.with_name("old"), target)
            elif not new.exists():
                target.unlink()
        raise
