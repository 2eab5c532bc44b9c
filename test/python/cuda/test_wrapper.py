"""What the data-parallel wrapper and NCCL groups do only on a GPU."""

import collections
import os
from unittest import mock

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import batch, mlp
from shiplap import _runtime
from shiplap._distributed import machine, plan
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.nn.utils.rnn import pack_sequence


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = mlp()

    def forward(self, sequence, extras):
        return self.layer(sequence.data).sum() * extras["weight"].sum()


def moved_inputs(rank, size):
    class Extras(dict):
        pass

    model = shiplap.DistributedDataParallel(Packed(), device_ids=[ranks.device])
    sequence = pack_sequence([torch.randn(3, 6), torch.randn(2, 6)])
    wanted = model.module(sequence.to(ranks.device), {"weight": torch.ones(2, device=ranks.device)})
    for kind in (Extras, collections.OrderedDict):
        torch.testing.assert_close(model(sequence, extras=kind(weight=torch.ones(2))), wanted)


@pytest.mark.needs_gpu
def test_device_ids_moves_inputs_as_stock_does():
    ranks.run(moved_inputs, 2)


def planning_memory(rank, size):
    module, x = mlp(), batch(rank)
    machine._measure_gpu.cache_clear()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    # The probes grow to their full size, as on a fast card, but no product is computed.
    queue_nothing = mock.patch.object(_runtime.execution.Run, "proceed")
    with queue_nothing, mock.patch.object(machine, "seconds", lambda f, *_: f() and 0 or 0.003):
        model = shiplap.DistributedDataParallel(module)
    machine._measure_gpu.cache_clear()
    planning = torch.cuda.max_memory_reserved() - before
    machine.measure(ranks.device)

    peaks = []
    for _ in range(2):
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        model(x).sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    return planning, peaks


@pytest.mark.needs_gpu
def test_planning_needs_little_memory_and_none_in_a_step():
    ranks.stop()  # Memory that earlier tests have left could be freed during the measurement.
    for planning, (first, second) in ranks.run(planning_memory, 2):
        assert 96 << 20 < planning < 128 << 20
        assert first < second + (1 << 20)


def out_of_memory(rank, size):
    model = shiplap.DistributedDataParallel(mlp())
    too_much = lambda *_: torch.empty(1 << 40, dtype=torch.uint8, device=ranks.device)
    with mock.patch.object(plan.BackwardGraphs, "lay_out", too_much):
        model(batch(rank)).sum().backward()


@pytest.mark.needs_gpu
def test_running_out_of_memory_is_reported_as_that():
    (failure,) = ranks.run(out_of_memory, 1, check=False)
    assert failure.kind == "OutOfMemoryError", failure


def total(x):
    return funcol.all_reduce(x * 2, "sum", dist.group.WORLD) + 1


def after_an_abort(rank, size):
    compiled, x = shiplap.compile(total, strict=True), torch.ones(3, device=ranks.device)
    assert compiled(x).tolist() == [5, 5, 5]
    assert isinstance(_runtime.communicator_for(None, ranks.device), _runtime.NcclCommunicator)
    dist.barrier()
    _runtime.ProcessGroupCommunicator().abort(ranks.device)
    compiled(x)


@pytest.mark.needs_gpu
def test_a_borrowed_communicator_is_not_used_after_its_group_is_aborted():
    for failure in ranks.run(after_an_abort, 2, check=False):
        assert failure.kind == "CommunicationError" and "aborted" in failure.message, failure


def non_blocking(rank, size):
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    group, x = dist.new_group(pg_options=options), torch.ones(3, device=ranks.device)
    dist.all_reduce(x, group=group)
    summed = shiplap.compile(lambda x: funcol.all_reduce(x, "sum", group) + 1, strict=True)(x)
    return summed.tolist(), type(_runtime.communicator_for(group, ranks.device)).__name__


@pytest.mark.needs_gpu
def test_a_communicator_that_pytorchs_watchdog_must_poll_alone_is_not_borrowed():
    assert ranks.run(non_blocking, 2) == [([5, 5, 5], "ProcessGroupCommunicator")] * 2


def without_an_interface(rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    shiplap.DistributedDataParallel(mlp())


@pytest.mark.gpu
def test_gloo_that_cannot_connect_says_what_to_set():
    for failure in ranks.run(without_an_interface, 2, check=False):
        assert failure.kind == "CommunicationError" and "set GLOO_SOCKET_IFNAME" in failure.message
