"""shiplap-run never loses a run: it refuses before the first step, or saves what is done."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from modules import NATIVE, compile_ir
from safetensors.torch import load_file, save, save_file
from tool_runs import build_c_example, launch

STEP = Path(__file__).parents[2] / "fixtures/version2-step"
BATCHES = "-i state -i batch{step}"
FOREVER = "-i state -i batch0 --steps 1000000000"
pytestmark = pytest.mark.starts_program


def batch(seed):
    tokens = torch.randint(12, (3, 5 + seed), generator=torch.Generator().manual_seed(seed))
    return {"tokens": tokens, "targets": (tokens + 1) % 12}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The stored step updates each parameter as soon as it can, so a failure finds it half done."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    shutil.copy(STEP / "step.slap", "module")
    shutil.copy(STEP / "state.safetensors", "state")
    for step in range(6):
        save_file(batch(step), f"batch{step}")
    yield
    while _processes:
        with _processes.pop() as process:
            process.kill()


_processes = []


def start(arguments, file_bytes=resource.RLIM_INFINITY):
    def prepare():
        resource.setrlimit(resource.RLIMIT_DATA, (768 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes,) * 2)
        for number in (signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)

    command = [NATIVE / "bin/shiplap-run", "module", *arguments.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    _processes.append(subprocess.Popen(command, text=True, preexec_fn=prepare, **pipes))
    return _processes[-1]


def start_ranks(*arguments):
    group = f"--world-size {len(arguments)} --rendezvous . --timeout 60"
    return [start(f"{own} --rank {rank} {group}") for rank, own in enumerate(arguments)]


def finish(process):
    """The numbers of the steps that it has printed, and its error."""
    output, error = process.communicate(timeout=60)
    assert bool(process.returncode) == bool(error), error
    return [int(step) for step in re.findall(r"step (\d+)", output)], error


def trained(arguments):
    assert not finish(start(f"{arguments} -o wanted"))[1]
    return load_file("wanted")


def trained_on_ranks(*arguments):
    processes = start_ranks(*(f"{own} -o wanted{{rank}}" for own in arguments))
    assert not any(finish(process)[1] for process in processes)
    return [load_file(f"wanted{rank}") for rank in range(len(arguments))]


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def refusal(arguments, **options):
    steps, error = finish(start(arguments, **options))
    assert not steps and error.count("\n") == 1 and not list(Path().glob(".*"))
    return error


def test_an_output_that_cannot_be_written_is_refused_first():
    for name in ("folder", "out3", "in0", "in1"):
        os.mkdir(name)
    os.symlink("absent/out", "link")
    for output in (
        "folder",
        "folder/",
        "absent/out",
        "link",
        "out{step}",
        "in{step}/out",
        "n" * 300,
    ):
        assert "cannot write" in refusal(f"{BATCHES} --steps 5 -o {output}")
    assert "too large" in refusal(f"{BATCHES} --steps 5 -o out", file_bytes=1000)
    os.link("batch4", "twin2")
    for output in ("state", "module", "batch3", "batch{step}", "twin{step}"):
        assert "is an input" in refusal(f"{BATCHES} --steps 5 -o {output}")


@pytest.mark.parametrize("step", [2, 4])
@pytest.mark.parametrize(
    "contents, message",
    [
        (save(batch(0))[:-1], "truncated"),
        (b"", "truncated"),
        (save({"tokens": batch(0)["tokens"]}), "no input file has the tensor 'targets'"),
        (save(batch(0) | {"tokens": torch.ones(3, 5)}), "float32"),
        (save(batch(0) | {"tokens": batch(1)["tokens"]}), "exported for sizes"),
        (save(batch(0) | {"optimizer.lr": torch.tensor(0.1)}), "no input 'optimizer.lr'"),
        (save(batch(0) | {"seeds": torch.tensor([1])}), "no input 'seeds'"),
    ],
    ids=range(7),
)
def test_a_bad_batch_is_refused_first(step, contents, message):
    Path(f"batch{step}").write_bytes(contents)
    error = refusal(f"{BATCHES} --steps 5 -o out")
    assert message in error and f"batch{step}" in error


def test_a_misnamed_tensor_in_a_file_for_all_steps():
    save_file({"lr": torch.tensor(0.1)}, "rate")
    assert "no input 'lr'" in refusal(f"{BATCHES} -i rate --steps 5 -o out")
    save_file(load_file("state") | {"optimizer.lr": torch.tensor(0.1)}, "state")
    assert "no input 'optimizer.lr'" in refusal(f"{BATCHES} --steps 5 -o out")


def test_a_step_that_fails_saves_those_before_it_and_the_run_goes_on_from_there():
    save_file(batch(3) | {"targets": torch.full((3, 8), 99)}, "batch3")
    steps, error = finish(start(f"{BATCHES} --steps 5 -o out"))
    assert steps == [0, 1, 2] and "out of range" in error and "step 2 are saved in 'out'" in error
    assert_same(load_file("out"), trained(f"{BATCHES} --steps 3"))
    save_file(batch(3), "batch3")
    assert_same(trained("-i out -i batch{step} --steps 2"), trained(f"{BATCHES} --steps 5"))


@pytest.mark.gpu
def test_a_step_that_fails_on_any_device(tmp_path):
    module, state = compile_ir((STEP / "step.mlir").read_text()), load_file("state")
    save_file(batch(1) | {"targets": torch.full((3, 6), 99)}, "batch1")
    options = ["-i", tmp_path / "batch{step}", "--steps"]
    wanted = launch(tmp_path, module, [state], *options, "1")
    (error,) = launch(tmp_path, module, [state], *options, "3", "-o", tmp_path / "out")
    assert "step 0 are saved" in error
    assert_same([load_file("out")], wanted)


def start_until_a_pipe(arguments):
    """It has done steps 0 and 1 when this returns, and waits for the third batch."""
    os.remove("batch2")
    os.mkfifo("batch2")
    process = start(f"{BATCHES} {arguments}")
    assert [process.stdout.readline()[:6] for _ in range(2)] == ["step 0", "step 1"]
    return process


def test_a_batch_that_goes_bad_during_the_run():
    process = start_until_a_pipe("--steps 5 -o out")
    Path("batch2").write_text("no tensors here")
    assert "cannot read 'batch2'" in finish(process)[1]
    assert_same(load_file("out"), trained(f"{BATCHES} --steps 2"))


def test_an_output_that_goes_bad_during_the_run():
    wanted = trained(f"{BATCHES} --steps 4")
    os.mkdir("folder")
    process = start_until_a_pipe("--steps 4 -o folder/out")
    os.rmdir("folder")
    Path("batch2").write_bytes(save(batch(2)))
    rescued = re.search(r"cannot write 'folder/out'.* saved in '(.*)'", finish(process)[1])
    assert_same(load_file(rescued[1]), wanted)


def test_the_run_outlives_the_reader_of_its_losses():
    wanted = trained(f"{BATCHES} --steps 4")
    process = start_until_a_pipe("--steps 4 -o out")
    process.stdout.close()
    Path("batch2").write_bytes(save(batch(2)))
    assert process.wait(60) == 0
    assert_same(load_file("out"), wanted)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
def test_a_signal_saves_what_is_done(number):
    process = start(f"{FOREVER} -o out")
    process.stdout.readline()
    process.send_signal(number)
    process.send_signal(number)
    error = finish(process)[1]
    assert process.returncode == -number and f"stopped by {number.name}" in error
    done = int(re.search(r"step (\d+) are saved", error)[1]) + 1
    assert_same(load_file("out"), trained(f"-i state -i batch0 --steps {done}"))


def test_a_signal_while_a_step_hangs():
    process = start_until_a_pipe("--steps 5 -o out")
    process.terminate()
    assert "stopped by SIGTERM" in finish(process)[1]
    assert_same(load_file("out"), trained(f"{BATCHES} --steps 2"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_one_rank_is_stopped_or_lost(number):
    first, second = start_ranks(*[f"{FOREVER} -o out{{rank}}"] * 2)
    first.stdout.readline()
    second.send_signal(number)
    done = int(re.search(r"step (\d+) are saved", finish(first)[1])[1]) + 1
    assert second.wait(60) == -number
    wanted = trained_on_ranks(*[f"-i state -i batch0 --steps {done}"] * 2)
    for rank in range(2 if number == signal.SIGTERM else 1):
        assert_same(load_file(f"out{rank}"), wanted[rank])


def test_resuming_keeps_the_earlier_checkpoints():
    wanted = trained(f"{BATCHES} --steps 6")
    assert finish(start(f"{BATCHES} --steps 4 -o trained{{step}}"))[0] == [0, 1, 2, 3]
    before = {path: path.read_bytes() for path in Path().glob("trained*")}
    os.symlink("trained3", "latest")
    shutil.copy("trained3", "copy")
    rest = "-i batch{step} --steps 2 -o trained{step}"
    assert "--first-step 4" in refusal(f"-i copy {rest}")
    for state in ("trained3", "latest", "copy --first-step 4"):
        assert finish(start(f"-i {state} {rest}"))[0] == [4, 5]
        assert_same(load_file("trained5"), wanted)
    assert all(path.read_bytes() == contents for path, contents in before.items())
    # Another pass over the batches, under another name, counts from 0.
    assert finish(start("-i trained5 -i batch{step} --steps 2 -o again{step}"))[0] == [0, 1]


@pytest.mark.parametrize("state", ["at-{rank}-1", "at-0-1"])
def test_ranks_resume(state):
    wanted = trained_on_ranks(*[f"{BATCHES} --steps 4"] * 2)
    for arguments in (BATCHES, f"-i {state} -i batch{{step}}"):
        processes = start_ranks(*[f"{arguments} --steps 2 -o at-{{rank}}-{{step}}"] * 2)
        results = [finish(process) for process in processes]
    assert results == [([2, 3], "")] * 2
    if "rank" in state:
        assert_same([load_file(f"at-{rank}-3") for rank in range(2)], wanted)


def test_ranks_start_from_rank_0s_state_and_draw_their_own_numbers():
    for name in ("hello.1", "answer.1"):
        Path(name).write_text("a user's file")
    state = load_file("state")
    save_file({n: x if n == "random.seeds" else x + 1 for n, x in state.items()}, "other")
    for step in range(3):
        save_file({"optimizer.0.lr": torch.tensor(9.0, dtype=torch.float64)}, f"rate{step}")
    own = f"{BATCHES} --steps 3"
    wanted = trained_on_ranks(own, own)
    assert wanted[0]["loss"] != wanted[1]["loss"]
    assert_same(wanted[0]["random.seeds"], trained(own)["random.seeds"])
    assert_same(wanted[0]["head.weight"], wanted[1]["head.weight"])
    assert_same(trained_on_ranks(own, own.replace("state", "other") + " -i rate{step}"), wanted)
    assert Path("hello.1").read_text() == Path("answer.1").read_text() == "a user's file"


def test_state_in_one_late_file_of_one_rank():
    for step in range(40):
        for rank in range(2):
            rate = {"optimizer.0.lr": torch.tensor(0.5 + rank, dtype=torch.float64)}
            save_file(rate if step == 30 + rank else {}, f"own{rank}-{step}")
    own = "-i state -i batch0 --steps 40 -i own"
    got = trained_on_ranks(*[own + "{rank}-{step}"] * 2)
    assert_same(got, trained_on_ranks(*[own + "0-{step}"] * 2))
    assert got[1]["optimizer.0.lr"] == 0.5


def test_ranks_that_would_run_different_numbers_of_steps():
    for process in start_ranks(*(f"{BATCHES} --steps {n} -o out{n}" for n in (2, 3))):
        steps, error = finish(process)
        assert not steps and "rank 0 would run 2 steps, but rank 1 would run 3" in error


def test_links_and_pipes_are_written_into():
    wanted = trained(f"{BATCHES} --steps 2")
    os.mkfifo("pipe")
    Path("private").touch(0o600)
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        for target in ("pipe", "private", "absent"):
            os.symlink(target, f"%{target}")
            assert not finish(start(f"{BATCHES} --steps 2 -o %{target}"))[1]
            assert os.path.islink(f"%{target}")
        Path("piped").write_bytes(pipe.read())
    assert_same([load_file(name) for name in ("piped", "private", "absent")], [wanted] * 3)
    assert os.stat("private").st_mode & 0o777 == 0o600


def test_a_billion_steps_cost_nothing_up_front():
    assert "cannot read 'batch6'" in refusal(f"{BATCHES} --steps 1000000000 -o out{{step}}")
    assert "64 bits" in refusal(f"{FOREVER} --first-step {2**63 - 5} -o out")
    assert start(f"{FOREVER} -o out{{step}}").stdout.readline().startswith("step 0")


def with_header(text):
    return len(text).to_bytes(8, "little") + text.encode()


def test_many_tensors_take_linear_time():
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    stored = save(batch(0))
    end = 8 + int.from_bytes(stored[:8], "little")
    header = json.loads(stored[8:end]) | {f"unused.{i}": empty for i in range(100_000)}
    Path("many").write_bytes(with_header(json.dumps(header)) + stored[end:])
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    got = trained("-i state -i many")
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 3
    assert_same(got, trained("-i state -i batch0"))


def test_huge_files_are_refused_unread():
    Path("values").write_bytes(with_header('{"a":[' + "[]," * 10**7 + "0]}"))
    assert "more than 2000000 values" in refusal("-i values -o out")
    tokens = {"dtype": "F32", "shape": [2**30], "data_offsets": [0, 2**32]}
    Path("floats").write_bytes(with_header(json.dumps({"tokens": tokens, "targets": tokens})))
    Path("zeros").touch()
    for name in ("floats", "zeros"):
        os.truncate(name, 2**33)
    assert "float32" in refusal("-i state -i floats -o out")
    assert "not a JSON object" in refusal("-i state -i zeros -o out")
    os.truncate("module", 2**30 + 1)
    assert "larger than 1 GiB" in refusal("--describe")


def test_the_c_example(tmp_path):
    program = build_c_example(tmp_path) / "train"

    def train(rank, size, *files):
        command = [program, "module", str(rank), str(size), ".", *files]
        return subprocess.Popen(
            command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )

    ranks = [train(rank, 2, "state", "batch0") for rank in range(2)]
    first, second = (process.communicate(timeout=60)[0] for process in ranks)
    alone = start("-i state -i batch0 --steps 1 -o out").communicate()[0]
    assert first == alone != second and second.startswith("step 0: loss")
    assert train(0, 1, "out", "batch1").communicate()[0].startswith("step 0: loss")
    save_file(batch(0) | {"optimizer.lr": torch.tensor(0.1)}, "misnamed")
    Path("short").write_bytes(save(batch(0))[:-1])
    for name, message in (("misnamed", "no input optimizer.lr"), ("short", "missing from short")):
        assert message in train(0, 1, "state", name).communicate()[0]
