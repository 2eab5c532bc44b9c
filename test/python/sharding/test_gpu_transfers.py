"""send and recv on NCCL. The emulator's runs a process's transfers strictly in their order."""

import os
import random
import time
from unittest import mock

import pytest
import ranks
import torch
from shiplap._pipeline import wire
from shiplap._runtime import NcclCommunicator, emulated
from shiplap.distributed import recv, send

pytestmark = pytest.mark.gpu
needs_emulator = pytest.mark.skipif(not emulated(), reason="needs a GPU for each rank")


def all_send_at_once(rank, size):
    others = [other for other in range(size) if other != rank]
    value = lambda source, target, turn: torch.full((500,), 100.0 * turn + 10 * source + target)
    transfer = NcclCommunicator.transfer
    with mock.patch.object(NcclCommunicator, "transfer", autospec=True) as spy:
        spy.side_effect = transfer
        for turn in range(4):
            random.Random(f"{rank} {turn}").shuffle(others)
            own = {other: value(rank, other, turn).requires_grad_() for other in others}
            tokens = [send(tensor, other) for other, tensor in own.items()]
            received = {other: recv(torch.empty(500), other) for other in others}
            for other, tensor in received.items():
                assert torch.equal(tensor, value(other, rank, turn))
            sum(tensor.square().sum() for tensor in received.values()).backward()
            sum(tokens).backward()
            assert all(torch.equal(tensor.grad, 2 * tensor) for tensor in own.values())
    return sum(call.args[1] == "recv" for call in spy.call_args_list)


@needs_emulator
def test_transfers_that_cross_or_form_cycles_all_travel_on_nccl():
    # Each turn brings a tensor and a gradient from each of three ranks.
    assert ranks.run(all_send_at_once, 4, timeout=60) == [24] * 4


def fail_in_a_transfer(rank, size, how):
    def transfer(*_):
        time.sleep(0.3 if how == "dies" else 8)
        os._exit(1)

    if rank == 0:
        NcclCommunicator.transfer = transfer
        send(torch.ones(2, requires_grad=True), 1).backward()
    else:
        recv(torch.ones(2), 0)


@needs_emulator
@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_an_aborted_transfer_is_an_error_and_delivers_nothing(how):
    timeout = 60 if how == "dies" else 4
    failure = ranks.run(fail_in_a_transfer, 2, how, timeout=timeout, check=False)[1]
    assert failure.kind == "CommunicationError", failure
    assert "rank 1 received no float32 [2] from rank 0" in failure.message
    assert ("NCCL reports" if how == "dies" else "4 s") in failure.message


def answer_behind_an_unfilled_tensor(rank, size):
    x = torch.ones(2, requires_grad=True)
    if rank == 0:
        send(x, 1).backward()
        torch.distributed.barrier()
        return x.grad, recv(x, 1).tolist()
    unused = recv(x, 0)
    # As on a GPU, where this tensor would come after the collective.
    barrier = torch.distributed.barrier(async_op=True)
    with mock.patch.object(wire.Payload, "wait", lambda _: barrier.wait()):
        send(3 * x.detach(), 0)
        barrier.wait()
    del unused


def test_an_answer_overtakes_a_tensor_that_the_gpu_has_yet_to_fill():
    assert ranks.run(answer_behind_an_unfilled_tensor, 2, timeout=30)[0] == (None, [3, 3])
