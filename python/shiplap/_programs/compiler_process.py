"""Runs `shiplap-compile`, unless the cache has its answer."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import re
import shlex
import signal
import subprocess
import tempfile
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._ir.attributes import unquote
from .._support import cache, progress, settings
from .._support.errors import WAY_ROUND, CompileError, MemoryLimitError
from .._support.files import write_whole

_TOOLS = Path(__file__).parents[1] / "_native" / "bin"
_DIAGNOSTIC_CHARACTERS = 4000
_PLACE = re.compile(r'"([^"\n]*)":(\d+):0\)')
_LEAST_LIMIT = re.compile(r"lap.memory_limit is \d+, but the least that can be met is (\d+) bytes")


@dataclass
class Stats:
    """What this process has done so far."""

    compiles: int = 0  # modules that the compiler has made
    cache_hits: int = 0
    compile_seconds: float = 0.0


STATS = Stats()


@dataclass(frozen=True)
class Compiled:
    module: bytes
    packed_report: bytes

    @functools.cached_property
    def report(self) -> dict[str, Any]:
        """What `shiplap-compile --report` wrote."""
        return json.loads(zlib.decompress(self.packed_report))

    def module_of(self, index: int) -> str:
        """The user's module that a command computes for. A collective serves several."""
        command = self.report["commands"][index]
        return "" if command["kind"] in ("start", "wait") else str(command["module"])

    def to_bytes(self, lines: Sequence[bytes]) -> bytes:
        parts = self.module, self.packed_report, b"\0".join(lines)
        return b"".join(len(part).to_bytes(8, "little") for part in parts[:2]) + b"".join(parts)

    @classmethod
    def from_bytes(cls, data: bytes, lines: Sequence[bytes]) -> Compiled:
        """`lines` take the places of those that it was stored with."""
        middle = 16 + int.from_bytes(data[:8], "little")
        end = middle + int.from_bytes(data[8:16], "little")
        compiled = cls(data[16:middle], data[middle:end])
        moves = {old: new for old, new in zip(data[end:].split(b"\0"), lines) if old != new}
        return compiled._moved(moves) if moves else compiled

    def _moved(self, moves: dict[bytes, bytes]) -> Compiled:
        with tempfile.TemporaryDirectory(prefix="shiplap-") as name:
            old, new, listed = (Path(name) / part for part in ("old", "new", "lines"))
            old.write_bytes(self.module)
            listed.write_bytes(b"".join(line + b"\0" for move in moves.items() for line in move))
            command = [str(_compiler()), str(old), "-o", str(new), f"--move-lines={listed}"]
            status, diagnostics = _wait_for(command)
            if status != 0:
                raise CompileError(f"cannot update a cached module's source lines: {diagnostics}")
            lists = (self.report[name] for name in ("commands", "warnings", "whole_logits"))
            for entry in itertools.chain(*lists):
                source = entry["source"].encode()
                entry["source"] = moves.get(source, source).decode()
            return Compiled(new.read_bytes(), zlib.compress(json.dumps(self.report).encode(), 1))


def compile_ir(ir: str, target: str, label: str = "graph", kernels: Sequence[str] = ()) -> Compiled:
    """The module and the report for `ir`. `label` says what it is in progress and errors.

    `kernels` are values of the compiler's `--kernel`. They vary a module that `STATS` has counted.
    """
    return _cached(ir, target, label, [f"--kernel={kernel}" for kernel in kernels])


def compile_probe(ir: str, target: str) -> Compiled:
    """A module that times the device. It is none of the user's, so `STATS` does not count it."""
    counts = STATS.compiles, STATS.cache_hits
    compiled = compile_ir(ir, target, "probe")
    STATS.compiles, STATS.cache_hits = counts
    return compiled


def lay_out_buckets(graphs: Sequence[str], link_cpu_share: float = 0.0) -> dict[str, Any]:
    """What `BucketLayout::describe` gives for these graphs, which run in this order."""
    return _modelled(graphs, "buckets", link_cpu_share)


def replay_step(runs: Sequence[str], link_cpu_share: float) -> dict[str, float]:
    """The modelled seconds of the "step" that runs these scheduled functions in this order, and of
    its "compute"."""
    distinct = list(dict.fromkeys(runs))
    order = ",".join(str(distinct.index(run)) for run in runs)
    return _modelled(distinct, "replay", link_cpu_share, f"--replay={order}")


def _modelled(graphs: Sequence[str], label: str, link_cpu_share: float, *options: str) -> Any:
    share = [f"--link-cpu-share={link_cpu_share}"] if link_cpu_share else []
    return json.loads(_cached("\n// -----\n".join(graphs), "", label, [*options, *share]).module)


def fingerprint(ir: str) -> str:
    """It stays the same when the user's source lines move."""
    return hashlib.sha256(_without_lines(ir)[0].encode()).hexdigest()


def _cached(ir: str, target: str, label: str, choices: Sequence[str] = ()) -> Compiled:
    """Without a target, the answer is JSON from the cost model, in the place of a module."""
    numbered, lines = _without_lines(ir)
    lines = lines if target else []
    key = hashlib.sha256(f"{identity(target)}{list(choices)}\0{numbered}".encode()).hexdigest()
    stored = cache.read(key)
    if stored is None:
        with progress.stage(f"waiting for another process's {label}"), cache.turn(key):
            stored = cache.read(key)
            if stored is None:
                compiled = _run(ir, target, label, choices)
                cache.write(key, compiled.to_bytes(lines))
                return compiled
    STATS.cache_hits += not choices
    return Compiled.from_bytes(stored, lines)


def _without_lines(ir: str) -> tuple[str, list[bytes]]:
    """The IR with a number for each "file:line", and those lines. An edit moves them all."""
    numbers: dict[tuple[str, ...], int] = {}
    numbered = _PLACE.sub(lambda place: f"{numbers.setdefault(place.groups(), len(numbers))})", ir)
    return numbered, [unquote(file) + f":{line}".encode() for file, line in numbers]


def _compiler() -> Path:
    path = _TOOLS / "shiplap-compile"
    if not path.is_file():
        raise CompileError(f"the compiler is missing: no {path}. Reinstall Shiplap, or run `make`")
    return path


@functools.cache
def identity(target: str) -> str:
    """All that decides the module besides the IR, found without running the compiler."""
    with _compiler().open("rb") as file:
        # A rebuilt compiler may keep its version number. Its size and its first pages, which hold
        # the linker's build ID and the addresses of everything else, will not stay the same.
        size = file.seek(0, 2)
        file.seek(0)
        build = hashlib.sha256(file.read(1 << 20)).hexdigest()
    return f"{target} {size} {build} {host_processor() if target == 'cpu' else ''}"


def host_processor() -> str:
    fields = ("vendor_id", "cpu family", "model", "flags")
    with open("/proc/cpuinfo") as file:
        first = file.read(1 << 14).partition("\n\n")[0]
    return "\n".join(line for line in first.splitlines() if line.split(":")[0].strip() in fields)


def _mode(target: str) -> str:
    return f"--target={target}" if target else "--buckets-only"


def _run(ir: str, target: str, label: str, choices: Sequence[str]) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="shiplap-") as name:
        source, module, report = (Path(name) / f"graph.{end}" for end in ("mlir", "slap", "json"))
        source.write_text(ir, encoding="utf-8")
        options = ["-o", str(module), _mode(target), f"--report={report}", *choices]
        report.touch()
        started = time.monotonic()
        with progress.stage(f"compiling the {label}"):
            status, diagnostics = _wait_for([str(_compiler()), str(source), *options])
        STATS.compiles += not choices
        STATS.compile_seconds += time.monotonic() - started
        if status != 0 and (least := _LEAST_LIMIT.search(diagnostics)):
            raise MemoryLimitError(least[0], int(least[1]))
        if status != 0:
            raise CompileError(_failure(ir, target, label, status, diagnostics))
        return Compiled(module.read_bytes(), zlib.compress(report.read_bytes(), 1))


def _wait_for(command: list[str]) -> tuple[int, str]:
    try:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        try:
            output, _ = process.communicate()
            return process.returncode, output.decode(errors="replace")
        finally:
            process.kill()


def _first_line(ir: str) -> str:
    place = _PLACE.search(ir)
    return f", which has code from {unquote(place[1]).decode()}:{place[2]}" if place else ""


def _failure(ir: str, target: str, label: str, status: int, diagnostics: str) -> str:
    verb = f"was stopped by {signal.strsignal(-status)!r} on" if status < 0 else "refused"
    message = (
        f"Shiplap's compiler {verb} the {label}{_first_line(ir)}:\n"
        f"{diagnostics[:_DIAGNOSTIC_CHARACTERS].rstrip()}\n{WAY_ROUND}."
    )
    if not (path := save_for_report(ir)):
        return message
    passes = [str(_TOOLS / "shiplap-opt"), str(path), "--lap-compile"]
    passes += [] if target else ["--split-input-file"]
    whole = [str(_compiler()), str(path), "-o", "/dev/null", _mode(target)]
    return (
        f"{message}\nThe IR is saved. To run the passes again, or the whole compiler:\n"
        f"  {shlex.join(passes)}\n  {shlex.join(whole)}"
    )


def save_for_report(ir: str) -> Path | None:
    """In the cache's folder, or else in a new temporary one. None if neither can be written."""
    name = f"shiplap-{hashlib.sha256(ir.encode()).hexdigest()[:16]}.mlir"
    folders = (
        lambda: settings.cache_folder().absolute() / "failures",
        lambda: Path(tempfile.mkdtemp(prefix="shiplap-")),
    )
    for folder in folders:
        with contextlib.suppress(OSError):
            path = folder() / name
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole({path: ir.encode()})
            return path
    return None
