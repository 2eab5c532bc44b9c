"""What shiplap-opt and shiplap-compile read and write."""

import json
import os
import resource
import socket
import subprocess
from pathlib import Path

import pytest
from modules import NATIVE
from shiplap._programs import compiler_process

IR = (Path(__file__).parents[3] / "examples/c/gradient.mlir").read_text()
IR = IR.replace("return %dw", "%e = linalg.exp ins(%dw : !w) outs(%dw : !w) -> !w\n  return %e")
both_tools = pytest.mark.parametrize("name", ["opt", "compile"])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.mlir").write_text(IR)


def tool(name, *arguments, file_bytes=resource.RLIM_INFINITY, **options):
    """Gives the error, if there is one. It has 768 MiB and 5 s of processor time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (768 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes,) * 2)

    command = [NATIVE / f"bin/shiplap-{name}", "in.mlir", *arguments]
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True, preexec_fn=cap, **options)
    assert result.returncode == bool(result.stderr), result.stderr[:1000]
    return result.stderr


@pytest.mark.parametrize(
    "command",
    [
        ["opt", "-o"],
        ["compile", "-o"],
        ["compile", "--emit=plan", "-o"],
        ["compile", "-o", "module", "--report"],
        ["compile", "-o", "module", "--emit-code"],
    ],
    ids=" ".join,
)
def test_links_pipes_and_odd_names(command, monkeypatch):
    os.mkdir("100%")
    monkeypatch.setenv("TMPDIR", "100%")
    Path("private").touch(0o600)
    os.mkfifo("pipe")
    with (
        open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe,
        open("held", "wb") as held,
    ):
        links = {"a": "private", "b": "absent", "c": "pipe", "d": f"/proc/self/fd/{held.fileno()}"}
        for link, target in links.items():
            os.symlink(target, link)
        for output in ["100%/%d", "n" * 255, *links]:
            assert not tool(*command, output, pass_fds=[held.fileno()])
        wanted = Path("100%/%d").read_bytes()
        assert wanted and pipe.read() == wanted and os.fstat(held.fileno()).st_size == len(wanted)
    assert all(Path(name).read_bytes() == wanted for name in ("private", "absent", "n" * 255))
    assert all(map(os.path.islink, links)) and os.stat("private").st_mode & 0o777 == 0o600
    assert os.listdir("100%") == ["%d"] and not list(Path().glob(".*"))


@both_tools
def test_an_output_that_cannot_be_written(name):
    os.symlink("loop", "loop")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
        for output in (".", "absent/out", "in.mlir/out", "loop", "socket"):
            assert f"cannot write '{output}'" in tool(name, "-o", output)
    Path("old").write_text("old")
    target = ["--target=sm_80"] * (name == "compile")
    assert "File too large" in tool(name, "-o", "old", *target, file_bytes=100)
    assert Path("old").read_text() == "old" and not list(Path().glob(".*"))


def test_the_outputs_of_a_compile_are_replaced_together():
    Path("in.mlir").write_text(using(f'"{"long " * 9999}"'))
    options = ["--target=sm_80", "-o", "module", "--report", "report"]
    assert not tool("compile", *options)
    fits = os.path.getsize("module")
    assert fits < os.path.getsize("report")
    Path("module").write_text("old")
    assert "cannot write 'report'" in tool("compile", *options, file_bytes=fits)
    assert "cannot write 'absent/code'" in tool("compile", *options, "--emit-code=absent/code")
    assert "two outputs" in tool("compile", *options, "--emit-code=./module")
    assert "two outputs" in tool("compile", "-o", "new", "--report=./new")
    assert Path("module").read_text() == "old" and json.loads(Path("report").read_text())


def test_the_marker_between_graphs_may_stand_in_a_name():
    named = IR.replace('"weight"', '"a // ----- b"')
    layout = compiler_process.lay_out_buckets([named, IR])
    assert '"a // ----- b"' in json.dumps(layout) and '"weight"' in json.dumps(layout)
    Path("in.mlir").write_text(f"{named}// -----\n{IR}")
    assert not tool("opt", "--split-input-file", "-o", "out")
    assert Path("out").read_text().count("func.func") == 2


def aliases(count, definition, first="1", sigil="#"):
    """Each names the one before, as @."""
    lines = [definition.replace("@", f"{sigil}a{i}") for i in range(count)]
    return "".join(f"{sigil}a{i} = {line}\n" for i, line in enumerate([first, *lines]))


def using(attribute):
    return IR.replace("attributes {", f"attributes {{note = {attribute}, ")


def affine(expression, dims="d0"):
    return using(f"affine_map<({dims}) -> ({expression})>")


EXCESSES = {
    "chain": (lambda: aliases(100_000, "[@]") + using("#a100000"), "nest deeper than 256"),
    "types": (lambda: aliases(9999, "() ->\n@", "f32", "!") + IR, "nest deeper than 256"),
    "doubling": (lambda: aliases(40, "[@, @]") + using("#a40"), "64 times as large"),
    "locations": (lambda: IR + aliases(40, "loc(callsite(@ at @))", 'loc("a")'), "64 times"),
    "early uses": (
        lambda: "module {} loc(#a13)\n" * 1000 + aliases(13, "loc(callsite(@ at @))", 'loc("a")'),
        "64 times",
    ),
    "minus": (lambda: affine("-" * 100_000 + "d0"), "1024 operators"),
    "terms": (lambda: affine("(" * 200 + "d0" + (" mod 3" * 999 + ")") * 200), "1024 operators"),
    "dims": (lambda: affine("0", ",".join(f"d{i}" for i in range(100_000))), "1024 operators"),
    "shape": (lambda: using(f"tensor<{'1x' * 10**6}f32>"), "4096 characters"),
    "number": (lambda: using("9" * 10**6), "4096 characters"),
    "after a comment": (lambda: "// text\r" + using("[" * 100_000), "nest deeper than 256"),
}


@both_tools
@pytest.mark.parametrize("kind", EXCESSES)
def test_ir_past_a_limit(name, kind):
    text, message = EXCESSES[kind]
    Path("in.mlir").write_text(text())
    assert message in tool(name, "-o", "out")


@both_tools
def test_ir_within_the_limits(name):
    bounds = f"affine_set<(d0) : ({'d0 <= 1, ' * 300}d0 >= 0)>"
    for text in (
        aliases(250, "@") + using("#a250"),
        aliases(12, "[@, @]") + using("#a12"),
        affine("-" * 1000 + "d0"),
        using(f'[{"-1.0e-5, " * 5000}"{"[-" * 5000}", {bounds}]') + "// " + "(-" * 5000,
    ):
        Path("in.mlir").write_text(text)
        assert not tool(name, "-o", "out")


@both_tools
def test_a_huge_file_is_refused_unread(name):
    os.truncate("in.mlir", 2**30 + 1)
    assert "larger than 1 GiB" in tool(name, "-o", "out")


@both_tools
def test_bytecode_has_the_same_limits(name):
    assert not tool("opt", "--emit-bytecode", "-o", "in.mlir") and not tool(name, "-o", "out")
    upstream = Path(os.environ.get("SHIPLAP_LLVM_ROOT", "/usr/lib/llvm-22"), "bin/mlir-opt")
    for count, definition, message in ((1000, "[@]", "nest deeper"), (40, "[@, @]", "64 times")):
        text = aliases(count, definition) + f"module attributes {{a.b = #a{count}}} {{}}"
        command = [upstream, "--emit-bytecode", "-o", "in.mlir"]
        subprocess.run(command, input=text, text=True, check=True, timeout=60)
        assert message in tool(name, "-o", "out")
