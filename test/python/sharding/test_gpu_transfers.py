"""send and recv on NCCL. The emulator's runs a GPU's operations strictly in their order."""

import contextlib
import os
import random
import time
from unittest import mock

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from shiplap._pipeline import connection, nccl_channel, standstill
from shiplap._runtime import NcclCommunicator
from shiplap.distributed import recv, send
from torch.distributed import _functional_collectives as funcol

pytestmark = pytest.mark.needs_gpu


def full(value, **options):
    return torch.full((500,), float(value), device=ranks.device, **options)


def connect(others):
    """A link's first tensor may find no peer yet."""
    with torch.no_grad():
        for other in others:
            send(torch.ones(1), other)
        for other in others:
            recv(torch.ones(1), other)


@contextlib.contextmanager
def received_on_nccl():
    """Gives a function that counts them. A busy machine does not make a rank late."""
    transfer = NcclCommunicator.transfer
    with (
        mock.patch.object(NcclCommunicator, "transfer", autospec=True) as spy,
        mock.patch.object(standstill, "PATIENCE_SECONDS", 60),
    ):
        spy.side_effect = transfer
        dist.barrier()
        yield lambda: sum(call.args[1] == "recv" for call in spy.call_args_list)


def all_send_at_once(rank, size):
    others = [other for other in range(size) if other != rank]
    value = lambda source, target, turn: full(100 * turn + 10 * source + target)
    connect(others)
    with received_on_nccl() as count:
        for turn in range(4):
            random.Random(f"{rank} {turn}").shuffle(others)
            own = {other: value(rank, other, turn).requires_grad_() for other in others}
            tokens = [send(tensor, other) for other, tensor in own.items()]
            received = {other: recv(full(0), other) for other in others}
            for other, tensor in received.items():
                assert torch.equal(tensor, value(other, rank, turn))
            sum(tensor.square().sum() for tensor in received.values()).backward()
            sum(tokens).backward()
            assert all(torch.equal(tensor.grad, 2 * tensor) for tensor in own.values())
    return count()


def test_transfers_that_cross_or_form_cycles_all_travel_on_nccl():
    # Each turn brings a tensor and a gradient from each of three ranks.
    assert ranks.run(all_send_at_once, 4, timeout=60) == [24] * 4


def fail_in_a_transfer(rank, size, how):
    def transfer(*_):
        time.sleep(0.3 if how == "dies" else 8)
        os._exit(1)

    connect([1 - rank])
    standstill.PATIENCE_SECONDS = 60
    if rank == 0:
        NcclCommunicator.transfer = transfer
        send(full(1, requires_grad=True), 1).backward()
    else:
        recv(full(1), 0)


@pytest.mark.needs_emulator
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_an_aborted_transfer_is_an_error_and_delivers_nothing(how):
    timeout = 60 if how == "dies" else 4
    failure = ranks.run(fail_in_a_transfer, 2, how, timeout=timeout, check=False)[1]
    assert failure.kind == "CommunicationError", failure
    assert "rank 1 received no float32 [500] from rank 0" in failure.message
    assert ("NCCL reports" if how == "dies" else "4 s") in failure.message


def answer_behind_an_unfilled_tensor(rank, size):
    x, total = full(1, requires_grad=True), full(1)
    if rank == 0:
        send(x, 1).backward()
        dist.all_reduce(total)
        return x.grad, recv(x, 1).unique().tolist()
    unused = recv(x, 0)
    dist.all_reduce(total)
    send(3 * total, 0)
    del unused


def test_an_answer_overtakes_a_tensor_that_the_gpu_has_yet_to_fill():
    assert ranks.run(answer_behind_an_unfilled_tensor, 2, timeout=30)[0] == (None, [6])


def beside_a_collective(rank, size, compiled, order):
    """`order` gives each rank's program: T for the transfer, and C for the collective."""

    def program(x):
        results = {}
        for step in order[rank]:
            if step == "C":
                results[step] = funcol.all_reduce(x.detach(), "sum", dist.group.WORLD)
            else:
                results[step] = recv(x, 0) if rank else send(3 * x, 1)
        return results["T"], results["C"] + 0

    def late_send(*args, real=nccl_channel.NcclChannel.send):
        time.sleep(0.2)
        return real(*args)

    program = shiplap.compile(program, strict=True) if compiled else program
    with mock.patch.object(nccl_channel.NcclChannel, "send", late_send):
        for step in range(3):
            x = full(step + rank, requires_grad=True)
            passed, total = program(x)
            (passed.square().sum() if rank else passed).backward()
            dist.barrier()
            assert torch.equal(total, full(2 * step + 1))
            assert torch.equal(*(passed, full(3 * step)) if rank else (x.grad, full(18 * step)))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("order", ["TC TC", "CT CT", "TC CT"])
def test_a_transfer_beside_a_collective_cannot_deadlock(compiled, order):
    ranks.run(beside_a_collective, 2, compiled, order.split(), timeout=60)


def then_a_collective(rank, size, compiled):
    stage = lambda x: recv(x, 0).square().sum() if rank else send(3 * x, 1)
    stage = shiplap.compile(stage, strict=True) if compiled else stage
    connect([1 - rank])
    with received_on_nccl() as count:
        for _ in range(3):
            loss = stage(full(1, requires_grad=True))
            dist.all_reduce(full(1))
            loss.backward()
            dist.all_reduce(full(1))
    return count()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_ranks_that_agree_on_the_order_stay_on_nccl(compiled):
    assert ranks.run(then_a_collective, 2, compiled) == [3, 3]


def always_late(rank, size):
    x = full(1)
    with mock.patch.object(connection, "_MANY_DETOURS", 2), torch.no_grad():
        if rank == 1:
            return [(dist.barrier(), recv(x, 0).sum().item())[1] for _ in range(5)]
        with pytest.warns(UserWarning, match="rank 0 to rank 1 go through host memory") as caught:
            for step in range(5):
                send(x * step, 1)
                dist.barrier()
    return sum("host memory" in str(warning.message) for warning in caught)


def test_many_detours_through_host_memory_give_one_warning():
    assert ranks.run(always_late, 2) == [1, [0, 500, 1000, 1500, 2000]]
