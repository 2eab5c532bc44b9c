"""What a training script may do with PyTorch's wrapper."""

import copy
import warnings

import pytest
import ranks
import shiplap
import sweeps
import torch
import torch.distributed as dist
from compare import widen
from replicas import Replicas, assert_identical, batch, mlp
from shiplap import DistributedDataParallel
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.utils.checkpoint import checkpoint


def plain_loss(model, rank, cast, seed=0):
    return model(cast(batch(seed + rank, 4 + rank))).square().sum()


def inner(model):
    return getattr(model, "module", model)


def construction(rank, size):
    torch.manual_seed(rank)
    module = nn.Sequential(mlp(), nn.BatchNorm1d(3)).to(ranks.device)
    module[1].running_mean += rank
    stock = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
    model = DistributedDataParallel(module)
    assert model.module is module
    model(batch(rank)).sum().backward()
    assert list(model.state_dict()) == list(stock.state_dict())
    assert list(get_model_state_dict(model)) == list(get_model_state_dict(stock))
    torch.testing.assert_close(list(model.parameters()), list(stock.parameters()), rtol=0, atol=0)
    model.eval()(batch(rank))
    assert_identical(module.buffers())
    model.train()
    twin = copy.deepcopy(model)
    twin.zero_grad()
    twin(batch(rank)).square().sum().backward()
    assert_identical(p.grad for p in twin.parameters())

    apart = DistributedDataParallel(nn.BatchNorm1d(6).to(ranks.device), broadcast_buffers=False)
    apart(batch(rank)).sum().backward()
    torch.testing.assert_close(apart.module.running_mean, 0.1 * batch(rank).mean(0))


def accumulation(rank, size):
    replicas = Replicas(mlp(), static_graph=True)
    for set_to_none in (True, False, True):
        kept = [p.grad for p in replicas.model.parameters()]
        replicas.zero_grad(set_to_none)
        with replicas.model.no_sync():
            plain_loss(replicas.model, rank, lambda x: x, 10).backward()
        for other in range(size):
            (plain_loss(replicas.reference, other, widen, 10) / size).backward()
        replicas.backward(plain_loss)
        replicas.backward(plain_loss)
        assert set_to_none or all(p.grad is g for p, g in zip(replicas.model.parameters(), kept))


def earlier_gradients_are_not_overwritten(rank, size):
    replicas = Replicas(mlp())
    replicas.backward(plain_loss)
    kept = [(p.grad, p.grad.clone()) for p in replicas.model.parameters()]
    replicas.zero_grad()
    replicas.backward(lambda *args: plain_loss(*args, 5))
    assert all(torch.equal(*pair) for pair in kept)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(4))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, x, *chosen):
        for index in chosen:
            x = self.layers[index](x).tanh()
        return x


def unused_and_shared(rank, size):
    replicas = Replicas(Branches(), find_unused_parameters=True)
    run = lambda model, rank, cast, *chosen: model(cast(batch(rank)), *chosen).sum()
    for loss_of in (
        lambda model, rank, cast: run(model, rank, cast, rank),
        lambda *args: run(*args, 0, 1, 0),
        lambda *args: run(*args, 0, 1) + run(*args, 2, 1),
        lambda model, *args: run(model, *args, 0, 1) * inner(model).temperature,
        lambda model, *args: run(model, *args, 0, 1) + inner(model).layers[1].weight.norm(),
        lambda model, *args: inner(model).layers[3].bias.norm() + run(model, *args, 3),
    ):
        replicas.zero_grad()
        replicas.backward(loss_of)


def trainable_set_changes(rank, size):
    replicas = Replicas(mlp())
    for frozen in (None, 0, 2, None):
        for model in (replicas.model.module, replicas.reference):
            for index in (0, 2):
                model[index].requires_grad_(index != frozen)
        replicas.zero_grad()
        replicas.backward(plain_loss)


class Interrupted(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (mlp(6, 6) for _ in range(3))
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)

    def forward(self, x, breaks, reentrant=None):
        x = self.first(x)
        if breaks:
            torch._dynamo.graph_break()
        x = x + self.convolution(x.view(-1, 2, 1, 3).repeat(1, 1, 2, 1)).sum()
        if reentrant:
            return self.third(torch.compiler.disable(checkpoint)(self.third, x, use_reentrant=True))
        return self.first(checkpoint(self.second, x, use_reentrant=False))


def breaks_fallbacks_and_checkpoints(rank, size):
    warnings.simplefilter("ignore")
    replicas = Replicas(Interrupted(), bucket_cap_mb=0)
    for breaking, reentrant in ((0, False), (1, False), (None, True)):
        replicas.zero_grad()
        replicas.backward(
            lambda m, r, cast: m(cast(batch(r)), r == breaking, reentrant).sum()  # noqa: B023
        )
    assert inner(replicas.model).convolution.weight.grad.is_contiguous(
        memory_format=torch.channels_last
    )


def hooks(rank, size):
    replicas, seen = Replicas(mlp()), []
    replicas.backward(plain_loss)
    for model in (replicas.model.module, replicas.reference):
        model[0].weight.register_hook(lambda grad: 3 * grad)
    bias = replicas.model.module[2].bias
    bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    replicas.zero_grad()
    replicas.backward(plain_loss)
    local = plain_loss(replicas.reference, rank, widen)
    (local,) = torch.autograd.grad(local, replicas.reference[2].bias)
    torch.testing.assert_close(seen, [local.float()])


def by_hand_and_twice(rank, size):
    replicas = Replicas(mlp())
    loss = plain_loss(replicas.model, rank, lambda x: x)
    if rank == 0:  # It sums nothing, so one rank may do it alone.
        got = torch.autograd.grad(loss, list(replicas.model.parameters()), retain_graph=True)
        local = plain_loss(replicas.reference, 0, widen)
        wanted = torch.autograd.grad(local, list(replicas.reference.parameters()))
        torch.testing.assert_close(got, [gradient.float() for gradient in wanted])
    loss.backward(retain_graph=True)
    loss.backward(inputs=list(replicas.model.parameters()))
    for other in range(size):
        (2 * plain_loss(replicas.reference, other, widen) / size).backward()
    replicas.check()


def scaler_and_clipping(rank, size):
    model = DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler(ranks.device.type)
    for overflows in (True, False):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        loss = model(batch(rank)).sum() * (torch.inf if overflows and rank == 1 else 1)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        assert all(map(torch.equal, before.values(), model.state_dict().values())) == overflows
        assert_identical(model.parameters())


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        dtypes = torch.float32, torch.bfloat16, torch.float64
        self.weights = nn.ParameterList(torch.ones(3, dtype=dtype) for dtype in dtypes)

    def forward(self, x):
        return sum((weight * x).sum() for weight in self.weights)


def dtypes(rank, size):
    model = DistributedDataParallel(Mixed().to(ranks.device), strict=True)
    x = torch.tensor([1 + 2**-40, 2, 4], dtype=torch.float64, device=ranks.device)
    model(x * (1 + 2 * rank)).backward()
    mean = 2 * x
    assert all(torch.equal(p.grad, mean.to(p.dtype)) for p in model.parameters())


def compression(rank, size):
    by_option, by_hook = Replicas(mlp(), reduce_dtype=torch.bfloat16), Replicas(mlp())
    by_hook.model.register_comm_hook(None, default_hooks.bf16_compress_hook)
    for replicas in (by_option, by_hook):
        replicas.backward(plain_loss, tolerance=2**-6)
        assert all(
            torch.equal(p.grad, p.grad.bfloat16().float()) for p in replicas.model.parameters()
        )


def subgroups(rank, size):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    Replicas(mlp(), process_group=groups[rank % 2]).backward(
        lambda *args: plain_loss(*args, 10 * (rank % 2))
    )


def uneven_inputs(rank, size):
    for divides in (True, False):
        model = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(ranks.device))
        optimizer, gradients = torch.optim.SGD(model.parameters(), 1), []
        with model.join(divide_by_initial_world_size=divides):
            for _ in range([0, 3, 2][rank]):
                optimizer.zero_grad()
                model(torch.full((1, 1), 6.0 * rank, device=ranks.device)).sum().backward()
                gradients.append(model.module.weight.grad.item())
                optimizer.step()
        assert gradients == ([6, 6, 2] if divides else [9, 9, 6])[: len(gradients)]
        assert_identical(model.parameters())
        model.zero_grad()
        model(torch.full((1, 1), 3.0 * rank, device=ranks.device)).sum().backward()
        assert model.module.weight.grad.item() == 3


def refusals(rank, size):
    with pytest.raises(NotImplementedError, match="mixed_precision"):
        DistributedDataParallel(mlp(), mixed_precision=object())
    with pytest.raises(NotImplementedError, match="hook len"):
        DistributedDataParallel(mlp()).register_comm_hook(None, len)
    with pytest.raises(NotImplementedError, match="_register_buffer_comm_hook"):
        DistributedDataParallel(mlp())._register_buffer_comm_hook(None, len)
    with pytest.raises(RuntimeError, match="no parameter that requires"):
        DistributedDataParallel(mlp().requires_grad_(False))
    with pytest.raises(RuntimeError, match="strict mode"):
        compiled = shiplap.compile(nn.Conv1d(4, 1, 1).to(ranks.device), strict=True)
        DistributedDataParallel(compiled)(batch(0))


class Wide(nn.Module):
    """Large enough that PyTorch's wrapper cuts its graph."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(6, 600, 600, 600, 3)

    def forward(self, x):
        return self.layers(x)


def under_the_stock_wrapper(rank, size):
    replicas = Replicas(Wide())
    stock = nn.parallel.DistributedDataParallel(
        copy.deepcopy(replicas.model.module), bucket_cap_mb=1
    )
    replicas.model = torch.compile(stock, backend="shiplap")
    shiplap._compile.backend._advise_on_buckets.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        replicas.backward(plain_loss)
    assert sum("shiplap.DistributedDataParallel" in str(w.message) for w in caught) == 1


SCENARIOS = [
    (construction, 2),
    (accumulation, 3),
    (earlier_gradients_are_not_overwritten, 2),
    (unused_and_shared, 2),
    (trainable_set_changes, 2),
    (breaks_fallbacks_and_checkpoints, 2),
    (hooks, 2),
    (by_hand_and_twice, 2),
    (scaler_and_clipping, 2),
    (dtypes, 2),
    (compression, 2),
    (subgroups, 4),
    (uneven_inputs, 3),
    (refusals, 2),
    (under_the_stock_wrapper, 2),
]


@pytest.mark.parametrize("function, size", sweeps.on_gpus_every(3, SCENARIOS))
def test(function, size):
    ranks.run(function, size)
