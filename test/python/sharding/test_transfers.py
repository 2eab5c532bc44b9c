"""shiplap.distributed.send and recv, eagerly and compiled."""

import gc
import os
import random
import time

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from shiplap._pipeline import tickets
from shiplap.distributed import recv, send
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

both_ways = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])


def stage(function, compiled):
    return shiplap.compile(function, strict=True) if compiled else function


def ones(*shape, **options):
    return torch.ones(shape, device=ranks.device, **options)


def weights(count=2):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randn(4, 4, generator=generator).to(ranks.device).requires_grad_()
        for _ in range(count)
    ]


def batches(count):
    generator = torch.Generator().manual_seed(2)
    return [torch.randn(2 + i % 3, 4, generator=generator).to(ranks.device) for i in range(count)]


def reference(stages, count):
    all_weights = [w.detach().double().requires_grad_() for w in weights(stages)]
    for x in batches(count):
        x = x.double()
        for w in all_weights:
            x = (x @ w).tanh()
        x.square().sum().backward()
    return [w.grad.float() for w in all_weights]


def run_schedule(rank, size, compiled, schedule):
    w = weights(size)[rank]

    def forward(x):
        y = ((recv(x, rank - 1) if rank else x) @ w).tanh()
        return send(y, rank + 1) if rank < size - 1 else y.square().sum()

    forward, losses = stage(forward, compiled), []
    if schedule == "one forward, one backward":
        for x in batches(5):
            losses.append(forward(x))
            if len(losses) >= size - rank:
                losses.pop(0).backward()
    else:
        losses = [forward(x) for x in batches(5)]
        random.Random(rank).shuffle(losses)
    while losses:
        losses.pop(0).backward()
    gc.collect()
    return w.grad, len(tickets._transfers)


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("schedule", ["one forward, one backward", "each rank in its own order"])
def test_microbatches_in_flight_get_their_own_gradients(compiled, schedule):
    ranks.stop()  # The count of transfers is of the whole process.
    results = ranks.run(run_schedule, 3, compiled, schedule)
    torch.testing.assert_close([gradient for gradient, _ in results], reference(3, 5))
    assert [kept for _, kept in results] == [0, 0, 0]


def prefetch(rank, size):
    w = weights()[rank]
    if rank == 0:
        sum(send((x @ w).tanh(), 1) for x in batches(4)).backward()
    else:
        for x in [recv(x, 0) for x in batches(4)]:
            (x @ w).tanh().square().sum().backward()
            time.sleep(0.15)
    return w.grad


def test_a_tensor_that_is_received_early_is_not_taken_for_unused():
    torch.testing.assert_close(ranks.run(prefetch, 2), reference(2, 4))


def three_outputs(rank, size, compiled, then):
    used, unused = ones(3, requires_grad=True), ones(2, requires_grad=True)
    ids = torch.tensor([2, 0, 2], device=ranks.device)
    if rank == 0:
        first = lambda: send(used * 2, 1) + send(unused * 3, 1) + send(ids, 1)
        stage(first, compiled)().backward()
        if then == "receives":
            send(ids, 1)
    else:
        kept = stage(lambda: [recv(like, 0) for like in (used, unused, ids)], compiled)()
        kept[0][kept[2]].sum().backward()
        if then == "receives":
            recv(ids, 0)
        elif then == "drops it":
            kept = None
            time.sleep(0.3)
    if then == "joins a collective":
        dist.barrier()
    if then == "joins a compiled collective":
        total = lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD) + 1
        assert shiplap.compile(total, strict=True)(ones(1)).item() == 3
    if then == "ends":
        dist.destroy_process_group()
        time.sleep(0.3)
    return used.grad, unused.grad


@pytest.mark.gpu(slow=True)
@both_ways
@pytest.mark.parametrize(
    "then", ["receives", "drops it", "joins a collective", "joins a compiled collective", "ends"]
)
def test_backward_answers_for_an_unused_tensor(compiled, then):
    used, unused = ranks.run(three_outputs, 2, compiled, then, timeout=60)[0]
    assert used.tolist() == [2, 0, 4]
    assert unused.tolist() == [0, 0] if compiled else unused is None


def ring(rank, size, compiled):
    def exchange(x):
        if rank % 2 == 0:
            token = send(x.t(), (rank + 1) % size)
            return recv(x.t(), (rank - 1) % size), token
        received = recv(x.t(), rank - 1)
        return received, send(x.t(), (rank + 1) % size)

    x = (torch.arange(6.0, device=ranks.device).view(2, 3) + 10 * rank).requires_grad_()
    received, token = stage(exchange, compiled)(x)
    (received.sum() * (rank + 1) + token).backward()
    return received.detach(), x.grad


@pytest.mark.gpu
@both_ways
def test_a_ring_of_transposed_tensors(compiled):
    for rank, (received, gradient) in enumerate(ranks.run(ring, 4, compiled)):
        assert torch.equal(received, torch.arange(6.0).view(2, 3).t() + 10 * ((rank - 1) % 4))
        assert torch.equal(gradient, torch.full((2, 3), (rank + 1) % 4 + 1.0))


def odd_tensors():
    values = torch.arange(6).view(2, 3)
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64]
    return [*(values.to(dtype) for dtype in dtypes), torch.tensor(2.5), torch.ones(0, 3)]


def send_odd_tensors(rank, size, compiled):
    tensors = [tensor.to(ranks.device) for tensor in odd_tensors()]
    with torch.no_grad():
        if rank == 1:
            return stage(lambda: [recv(like, 0) for like in tensors], compiled)()
        stage(lambda: [send(tensor, 1) for tensor in tensors], compiled)()
        for tensor in tensors:
            tensor.zero_()


@pytest.mark.gpu
@both_ways
def test_every_dtype_arrives_even_if_overwritten_at_once(compiled):
    received = ranks.run(send_odd_tensors, 2, compiled)[1]
    torch.testing.assert_close(received, odd_tensors(), rtol=0, atol=0)


def by_hand(rank, size, compiled):
    w, x = weights()[rank], batches(1)[0].requires_grad_()
    if rank == 0:
        loss = stage(lambda x: send((x @ w).tanh(), 1), compiled)(x)
    else:
        x = recv(x, 0)
        loss = stage(lambda x: (x @ w).tanh().square().sum(), compiled)(x)
    torch.autograd.grad(loss, x, retain_graph=True)
    (gradient,) = torch.autograd.grad(loss, w, retain_graph=True)
    loss.backward()
    assert torch.equal(gradient, w.grad)
    return gradient


@pytest.mark.gpu
@both_ways
def test_gradients_by_hand_for_inputs_and_then_weights(compiled):
    torch.testing.assert_close(ranks.run(by_hand, 2, compiled), reference(2, 1))


def sharded(rank, size, compiled, placement):
    mesh = init_device_mesh(ranks.device.type, (2, 2), mesh_dim_names=("stage", "tensor"))["tensor"]
    values = torch.arange(15.0, device=ranks.device).view(5, 3)
    if placement.is_partial():
        leaf = (values / 2).requires_grad_()
        x = DTensor.from_local(leaf, mesh, [placement])
    else:
        leaf = x = distribute_tensor(values, mesh, [placement]).requires_grad_()
    if rank < 2:
        stage(lambda x: send(x * 2, rank + 2), compiled)(x).backward()
        return leaf.grad.full_tensor() if isinstance(leaf, DTensor) else leaf.grad
    received = stage(lambda x: recv(x, rank - 2), compiled)(x.detach())
    assert received.placements == (placement,)
    whole = received.full_tensor()
    whole.square().sum().backward()
    return whole.detach()


@both_ways
@pytest.mark.parametrize(
    "placement", [pytest.param(Shard(0), marks=pytest.mark.gpu), Replicate(), Partial()], ids=str
)
def test_dtensors_keep_their_placements(compiled, placement):
    values = torch.arange(15.0).view(5, 3)
    expected = [8 * values, 8 * values, 2 * values, 2 * values]
    torch.testing.assert_close(ranks.run(sharded, 4, compiled, placement), expected)


def explained(rank, size):
    def middle(x, w):
        received = recv(x, 1 - rank)
        return send(received + (x @ w), 1 - rank)

    report = shiplap.explain(middle, torch.ones(3, 4), torch.ones(4, 4, requires_grad=True))
    return report.ir, report.fallbacks


def test_transfers_are_ops_of_the_graph_and_explaining_sends_nothing():
    ir, fallbacks = ranks.run(explained, 2, timeout=10)[0]
    assert not fallbacks
    assert (ir.count("lap.send_start"), ir.count("lap.recv_start")) == (2, 2)


def mismatch(rank, size, compiled, like):
    if rank == 0:
        send(ones(2, 3, requires_grad=True), 1).backward()
    else:
        like = like.to(ranks.device)
        stage(lambda: recv(like, 0), compiled)()


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize(
    "like, text",
    [(torch.ones(3, 2), "float32 [3, 2]"), (torch.ones(2, 3, dtype=torch.int32), "int32 [2, 3]")],
)
def test_a_mismatch_is_an_error_on_both_ranks(compiled, like, text):
    for failure in ranks.run(mismatch, 2, compiled, like, check=False):
        assert f"rank 1 expected {text} from rank 0, which sent float32 [2, 3]" in failure.message


def misuse(rank, size, how):
    x = ones(2, requires_grad=True)
    if how == "no sender":
        return recv(x, 0) if rank else None
    if how == "itself":
        return send(x, rank)
    if rank == 0:
        return send(x, 1).backward()
    received = recv(x, 0)
    if how == "dies":
        os._exit(1)
    if how == "late":
        dist.all_reduce(ones(1), async_op=True)
        time.sleep(0.5)
    received.sum().backward(retain_graph=True)
    received.square().sum().backward()


@pytest.mark.gpu(slow=True)
@pytest.mark.parametrize(
    "how, rank, text",
    [
        ("no sender", 1, "rank 1 received no float32 [2] from rank 0: the group's timeout of 2 s"),
        ("itself", 0, "rank 0 cannot exchange tensors with rank 0"),
        ("dies", 0, "rank 0 received no gradient from rank 1: the connection was lost"),
        ("late", 1, "rank 1 has a gradient too late for rank 0"),
        ("twice", 1, "rank 1 has a second, different gradient for rank 0"),
    ],
)
def test_misuse_is_an_error_that_names_both_ranks(how, rank, text):
    timeout = 2 if how == "no sender" else 60
    assert text in ranks.run(misuse, 2, how, timeout=timeout, check=False)[rank].message


def test_without_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        send(torch.ones(1), 1)
