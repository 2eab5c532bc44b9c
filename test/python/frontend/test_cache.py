import concurrent.futures
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import shiplap
import torch
from shiplap._programs import compiler_process
from shiplap._support import cache, versions

IR = (Path(__file__).parents[3] / "examples/c/gradient.mlir").read_text()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIPLAP_CACHE_DIR", str(tmp_path))
    return tmp_path / "modules"


def compiles(ir=IR, target="cpu"):
    before = shiplap.stats().compiles
    assert compiler_process.compile_ir(ir, target).report["target"] == target
    return shiplap.stats().compiles - before


def test_the_key_has_the_ir_and_the_target():
    assert [compiles(), compiles(), compiles(IR + " "), compiles(IR, "sm_80")] == [1, 0, 1, 1]


def test_many_writers_compile_once():
    before = shiplap.stats().compiles
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        modules = set(pool.map(lambda _: compiler_process.compile_ir(IR, "cpu").module, range(6)))
    assert len(modules) == 1 and shiplap.stats().compiles == before + 1


def test_a_damaged_entry_is_replaced(folder):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-5])
    assert [compiles(), compiles()] == [1, 0]


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SHIPLAP_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert [compiles(), compiles()] == [1, 1]
    test_a_failure_gives_the_command_that_repeats_it()


@pytest.mark.parametrize("variable", ["SHIPLAP_CACHE_DIR", "XDG_CACHE_HOME"])
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch, variable):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHIPLAP_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(variable, "~/50% $off")
    cache.write("a/key", b"data")
    (entry,) = tmp_path.rglob("*.entry")
    assert entry.is_relative_to(tmp_path / "home/50% $off") and cache.read("a/key") == b"data"


def test_only_its_own_files_are_deleted(folder, monkeypatch):
    theirs = ["yarn.lock", "notes.entry", "download.partial", "a" * 64]
    folder.mkdir()
    for name in [*theirs, *("b" * 64 + end for end in (".entry", ".lock", ".x_1.partial"))]:
        (folder / name).write_text("text")
        os.utime(folder / name, (0, 0))
    monkeypatch.setenv("SHIPLAP_CACHE_MB", "0")
    compiles()
    assert sorted(os.listdir(folder)) == sorted(theirs)


def test_few_writes_look_at_every_entry(folder, monkeypatch):
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    monkeypatch.setenv("SHIPLAP_CACHE_MB", "1")
    for number in range(2048):
        cache.write(str(number), bytes(1024 - 32))
    assert len(scans) == 11 and cache.read("2047") and not cache.read("0")
    assert 0.9 * 1024 - 1 <= len(os.listdir(folder)) <= 1024


def test_the_oldest_entry_goes_at_the_limit(folder, monkeypatch):
    compiles()
    size = next(folder.iterdir()).stat().st_size
    monkeypatch.setenv("SHIPLAP_CACHE_MB", str(2.5 * size / 2**20))
    assert [compiles(IR + " " * n) for n in (1, 2, 2, 0)] == [1, 1, 0, 1]


def test_a_failure_gives_the_command_that_repeats_it():
    with pytest.raises(RuntimeError, match="lap.matmul") as caught:
        compiles(IR.replace("%dyt, %x : (!xt", "%dy, %x : (!x"))
    command = shlex.split(re.search(r"  (.*shiplap-opt .*)", str(caught.value))[1])
    assert "lap.matmul" in subprocess.run(command, capture_output=True, text=True).stderr


def test_an_untested_torch_gets_a_warning(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    with pytest.warns(UserWarning, match="not with 3.1.0"):
        versions.warn_if_untested()
