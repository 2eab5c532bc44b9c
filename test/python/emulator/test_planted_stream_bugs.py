"""Bugs planted in Shiplap's use of streams. Each must be caught in every trial."""

import ctypes
import os
import subprocess
import sys
from unittest import mock

import pytest
import ranks
import shiplap
import torch
from replicas import batch, mlp
from shiplap._runtime import Run, devices, memory

pytestmark = [pytest.mark.gpu, pytest.mark.needs_emulator]
TRIALS = 5


def report_of(program):
    """What the emulator says of a program, whose fault it then forgets."""
    try:
        program()
        torch.cuda.synchronize()
    except RuntimeError as error:
        ctypes.CDLL(None).cuDevicePrimaryCtxReset_v2(0)
        ctypes.CDLL(None).cudaGetLastError()
        return str(error)
    return ""


@pytest.fixture
def model(device):
    compiled = shiplap.compile(mlp().to(device).requires_grad_(False), strict=True)
    compiled(batch(0).to(device))
    return compiled


def test_a_run_on_the_wrong_stream(device, model):
    x, other = batch(0).to(device), torch.cuda.Stream()
    program = lambda: model(x + 1).sum()
    assert report_of(program) == ""
    with mock.patch.object(devices, "current_stream", lambda _: other.cuda_stream):
        for _ in range(TRIALS):
            assert "race between streams" in report_of(program)


def test_a_workspace_that_is_freed_before_its_run(device, model):
    class Freed:
        def __init__(self, size, device):
            address = torch.empty(size, dtype=torch.uint8, device=device).data_ptr()
            self.data_ptr = lambda: address

    x = batch(0).to(device)
    with mock.patch.object(memory, "allocate", Freed):
        for _ in range(TRIALS):
            assert "out of bounds" in report_of(lambda: model(x))


def test_an_input_that_is_freed_while_another_stream_reads_it(device, model):
    side = torch.cuda.Stream()

    def program(records):
        x = torch.ones(4, 6, device=device)
        address = x.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            model(x)
        if records:
            x.record_stream(side)
        del x
        assert (torch.zeros(4, 6, device=device).data_ptr() == address) != records

    for _ in range(TRIALS):
        assert "race between streams" in report_of(lambda: program(False))
    assert report_of(lambda: program(True)) == ""


def drop_the_wait_for_buckets(rank, size):
    model = shiplap.DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        optimizer.zero_grad()
        model(batch(rank)).sum().backward()
        optimizer.step()

    step()
    with mock.patch.object(Run, "finish"):
        step()
    torch.cuda.synchronize()


def test_a_dropped_wait_for_a_bucket(monkeypatch):
    for seed in range(3):
        monkeypatch.setenv("SHIPLAP_EMULATOR_SEED", str(seed))
        for failure in ranks.run(drop_the_wait_for_buckets, 2, check=False):
            assert "race between streams" in failure.message and "all-reduce" in failure.message


def test_a_new_tensor_is_poisoned_and_has_bounds_of_its_own(device):
    torch.ones(100, device=device)
    x = torch.empty(100, device=device)
    assert x.isnan().all()
    clear = lambda count: ctypes.CDLL(None).cudaMemset(ctypes.c_void_p(x.data_ptr()), 0, count)
    assert report_of(lambda: clear(400)) == ""
    assert "out of bounds" in report_of(lambda: clear(401))


@pytest.mark.starts_program
def test_a_child_process_has_the_gpus_that_are_visible():
    code = "import torch; print(torch.cuda.device_count(), torch.cuda.is_available())"
    for change, wanted in (({}, "2 True"), ({"CUDA_VISIBLE_DEVICES": "1"}, "1 True")):
        output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | change)
        assert output.decode().strip() == wanted
