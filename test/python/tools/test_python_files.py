"""The files that `export` and a recording write appear whole or not at all."""

import contextlib
import json
import os
import resource

import pytest
import shiplap
import torch
from shiplap._runtime.recording import Recording
from shiplap._support.files import write_whole
from torch import nn


class Model(nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_an_export_that_fails_halfway_leaves_the_earlier_one(tmp_path):
    shiplap.export(Model(4, 4), tmp_path, torch.randn(3, 4))
    before = contents(tmp_path)
    with pytest.raises(OSError, match="state.safetensors"), files_of_at_most(3 << 20):
        shiplap.export(Model(1024, 1024), tmp_path, torch.randn(3, 1024))
    assert contents(tmp_path) == before


def test_a_folder_in_the_way(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").mkdir()
    with pytest.raises(IsADirectoryError):
        write_whole({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert contents(tmp_path) == {"a": b"old", "b": False}


def test_an_interrupt_between_two_renames(tmp_path, monkeypatch):
    def replace(new, target):
        if target.name == "c":
            raise KeyboardInterrupt
        os.rename(new, target)

    for name in "ac":
        (tmp_path / name).write_text("old")
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        write_whole({tmp_path / name: b"new" for name in "abc"})
    assert contents(tmp_path) == {"a": b"old", "c": b"old"}


def test_a_recording_that_cannot_be_saved_leaves_the_earlier_one(tmp_path):
    (tmp_path / "trace").write_text("old")
    with pytest.raises(OSError, match="trace"), files_of_at_most(1 << 20):
        Recording().save(tmp_path / "trace", "long" * 2**20)
    assert contents(tmp_path) == {"trace": b"old"}


def test_links_pipes_and_open_files_are_written_into(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "private").touch(0o600)
    with (
        open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe,
        open(tmp_path / "held", "w+") as held,
    ):
        targets = ["pipe", "private", "absent", f"/proc/self/fd/{held.fileno()}"]
        for number, target in enumerate(targets):
            (link := tmp_path / f"link{number}").symlink_to(target)
            Recording().save(link)
            assert link.is_symlink()
        texts = [pipe.read(), held.read(), *((tmp_path / t).read_text() for t in targets[1:3])]
    assert all("traceEvents" in json.loads(text) for text in texts)
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
