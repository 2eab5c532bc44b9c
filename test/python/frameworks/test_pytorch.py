"""Shiplap beside PyTorch's own FSDP2, ZeroRedundancyOptimizer and torch.compile."""

import copy
import warnings

import pytest
import ranks
import shiplap
import torch
from replicas import Replicas, assert_identical
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(2)))


def batch(rank):
    return torch.randn(5, 8, generator=torch.Generator().manual_seed(rank))


def train(model, optimizer, numbers):
    for _ in range(3):
        optimizer.zero_grad()
        sum(model(batch(number)).square().mean() / len(numbers) for number in numbers).backward()
        optimizer.step()


def sharded(rank, size):
    warnings.simplefilter("error", shiplap._support.errors.FallbackWarning)
    plain = blocks()
    zero = shiplap.DistributedDataParallel(copy.deepcopy(plain), strict=True)
    fsdp = nn.Sequential(*(shiplap.compile(block) for block in copy.deepcopy(plain)))
    for part in (*fsdp, fsdp):
        fully_shard(part)
    with pytest.raises(NotImplementedError, match="FSDP2"):
        shiplap.DistributedDataParallel(fsdp)

    train(plain, torch.optim.Adam(plain.parameters()), range(size))
    train(zero, ZeroRedundancyOptimizer(zero.parameters(), torch.optim.Adam), [rank])
    with shiplap.record() as recording:
        train(fsdp, torch.optim.Adam(fsdp.parameters()), [rank])
    assert any(event.kind == "matmul" for event in recording.events)
    wanted = list(plain.parameters())
    torch.testing.assert_close(list(zero.parameters()), wanted)
    torch.testing.assert_close([p.full_tensor() for p in fsdp.parameters()], wanted)
    assert_identical([*zero.parameters(), *(p.full_tensor() for p in fsdp.parameters())])


def test_sharded_state():
    ranks.run(sharded, 2)


def leftover_compile(rank, size):
    def refuse(*_):
        raise AssertionError("the other compiler got a graph")

    module = blocks()
    inside = Replicas(torch.compile(module, backend=refuse), copy.deepcopy(module), strict=True)
    inside.backward(lambda model, rank, cast: model(cast(batch(rank))).sum())
    outside = Replicas(blocks(), strict=True)
    compiled = torch.compile(outside.model, backend=refuse)
    pick = lambda model: compiled if model is outside.model else model
    outside.backward(lambda model, rank, cast: pick(model)(cast(batch(rank))).sum())
    for pair in (inside, outside):
        torch.optim.SGD(pair.model.parameters(), 0.1).step()
        assert_identical(pair.model.parameters())


def test_a_leftover_compile_is_harmless():
    ranks.run(leftover_compile, 2)
