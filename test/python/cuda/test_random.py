"""Each random op follows its own device's generator, and each shard draws its own numbers."""

import pytest
import ranks
import shiplap
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@pytest.mark.needs_gpu
@pytest.mark.parametrize("cpu_first", [False, True])
def test_each_device_has_its_own_generator(device, cpu_first):
    def function(x):
        on_cpu = torch.rand(50) if cpu_first else None
        dropped = F.dropout(x, 0.5)
        return dropped, on_cpu if cpu_first else torch.rand(50)

    compiled = shiplap.compile(function, strict=True)
    x = torch.ones(200, device=device, requires_grad=True)

    def draw(cpu_seed, gpu_seed):
        torch.default_generator.manual_seed(cpu_seed)
        torch.cuda.manual_seed(gpu_seed)
        return compiled(x)

    first = draw(1, 1)
    assert first[1].is_cpu
    for seeds, same in (((1, 1), [1, 1]), ((2, 1), [1, 0]), ((1, 2), [0, 1])):
        assert list(map(torch.equal, first, draw(*seeds))) == same


FALLBACKS = {
    "poisson": lambda x: x * torch.poisson(torch.full_like(x, 3.0)),
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "randperm": lambda x: x * torch.randperm(32, device=x.device),
    "multinomial": lambda x: x * torch.multinomial(x.detach(), 32, replacement=True),
}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("name", FALLBACKS)
def test_a_checkpoint_sees_the_draw_of_its_fallback_again(device, name):
    compiled = shiplap.compile(lambda x: checkpoint(FALLBACKS[name], x, use_reentrant=False))
    x, results = torch.ones(32, device=device, requires_grad=True), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        results.append(y := compiled(x))
        # Each is linear, so at 1 it equals its gradient.
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(results[0], results[2]) and not torch.equal(results[0], results[1])


def draws(x):
    recomputed = checkpoint(torch.nn.Dropout(0.5), x, use_reentrant=False)
    return F.dropout(x, 0.5), recomputed, x * torch.rand_like(x), x * x.detach().clone().normal_()


def sharded(rank, size):
    mesh = init_device_mesh(ranks.device.type, (2, 2))
    x = distribute_tensor(torch.ones(8, 64), mesh, [Replicate(), Shard(0)]).requires_grad_()
    results = shiplap.compile(draws, strict=True)(x)
    assert all(y.placements == x.placements for y in results)
    # Each is linear, so at 1 it equals its gradient.
    total = sum(y.to_local() for y in results)
    torch.testing.assert_close(torch.autograd.grad(total.sum(), x)[0].to_local(), total)
    return [y.to_local().detach() for y in results]


@pytest.mark.gpu
def test_shards_draw_apart_and_replicas_alike():
    for first, second, first_again, second_again in zip(*ranks.run(sharded, 4)):
        assert torch.equal(first, first_again) and torch.equal(second, second_again)
        assert abs(torch.corrcoef(torch.stack([first, second]).flatten(1))[0, 1]) < 0.2
