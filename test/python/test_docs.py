"""The manual's examples run, its links lead somewhere, and its generated pages are current.

A page's Python blocks form one script. A block is left out if `<!-- not run -->` precedes it, and
is a script of its own, run under torchrun, if `<!-- ranks: N -->` does. The tutorial's blocks
run one by one, and each excerpt there must be in what the block before it printed.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- (not run|ranks: \d+) -->\n+)?```python\n(.*?)```", re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"


def scripts():
    for page in (page for page in PAGES if page != TUTORIAL):
        blocks = BLOCK.findall(page.read_text())
        if plain := [code for note, code in blocks if not note]:
            yield pytest.param("\n".join(plain), 0, id=page.name)
        for note, code in blocks:
            if note.startswith("ranks"):
                yield pytest.param(code, int(note.split()[1]), id=f"{page.name}-ranks")


@pytest.mark.parametrize("code, ranks", list(scripts()))
def test_examples_run(code, ranks, tmp_path):
    (tmp_path / "example.py").write_text(code)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*launcher, "--nproc-per-node", str(ranks)] if ranks else []
    result = subprocess.run(
        [sys.executable, *launcher, "example.py"],
        cwd=tmp_path,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


def test_the_tutorial(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed, blocks = "", re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)
    for language, text in blocks:
        if command := {"python": [sys.executable], "sh": ["bash", "-e"]}.get(language):
            options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}
            printed = subprocess.check_output([*command, "-c", text], **options)
            continue
        lines = iter(printed.splitlines())
        for excerpt in text.splitlines():
            pattern = ".*".join(map(re.escape, excerpt.strip().split("...")))
            assert any(re.fullmatch(pattern, line.strip()) for line in lines), excerpt
    assert (tmp_path / "out1.safetensors").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_current(tmp_path):
    subprocess.run([ROOT / "scripts/generate-reference", tmp_path], check=True)
    read = lambda folder: {page.name: page.read_text() for page in folder.iterdir()}
    assert read(tmp_path) == read(ROOT / "docs/reference"), "run `make docs`"
