"""Buffers, hooks and collectives of the user's own, under data parallelism."""

import copy
import gc
import random
import warnings
import weakref

import pytest
import ranks
import shiplap
import sweeps
import torch
import torch.distributed as dist
from replicas import assert_identical, batch, mlp
from shiplap import DistributedDataParallel
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.register_buffer("table", torch.arange(4.0, device=ranks.device))
        self.register_buffer("scale", torch.ones(3, device=ranks.device))

    def forward(self, x):
        self.scale = 0.5 * self.scale + x[:, :3].abs().mean(0)
        return self.layers(x) * self.scale


def a_cache_that_grows_on_one_rank(rank, size):
    model = DistributedDataParallel(Scaled())
    for grower, length in ((1, 8), (0, 12)):
        if rank == grower:
            model.module.table = torch.arange(float(length), device=ranks.device) + rank
        before = model.module.table.clone()
        model(batch(rank)).sum().backward()
        model(batch(0))
        assert torch.equal(model.module.table, before)
        assert_identical([model.module.scale])


def each_backward_uses_its_forwards_buffer(rank, size):
    module = Scaled()
    references = [copy.deepcopy(module) for _ in range(size)]
    model = DistributedDataParallel(module)
    losses = [model(batch(rank + 10 * step)).sum() for step in range(2)]
    for step, loss in enumerate(losses):
        model.zero_grad()
        loss.backward()
        gradients = [
            torch.autograd.grad(own(batch(other + 10 * step)).sum(), own.layers[0].weight)[0]
            for other, own in enumerate(references)
        ]
        torch.testing.assert_close(module.layers[0].weight.grad, sum(gradients) / size)
    kept = module.table
    model(batch(0)).sum().backward()
    assert_identical(module.buffers())
    assert module.table is kept


def an_open_forward_pass_keeps_the_buffer_that_it_saved(rank, size):
    module = Scaled()
    model, reference = DistributedDataParallel(module), copy.deepcopy(module)
    model(batch(rank)).sum().backward(inputs=[module.layers[0].bias])
    module.scale = reference.scale.clone()
    first, second = (model(batch(rank + 10 * step)).sum() for step in range(2))
    first.backward()
    model(batch(0))
    wanted = [reference(batch(rank + 10 * step)).sum() for step in range(2)][1]
    got, wanted = (
        torch.autograd.grad(loss, own.layers[0].weight)
        for loss, own in ((second, module), (wanted, reference))
    )
    torch.testing.assert_close(got, wanted)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(6, 4, device=ranks.device)
        for name in ("load", "total", "bias"):
            self.register_buffer(name, torch.zeros(4, device=ranks.device))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long, device=ranks.device))
        self.register_buffer("large", torch.zeros(1 << 18, device=ranks.device))

    def forward(self, x):
        scores = self.gate(x) + self.bias
        chosen = nn.functional.one_hot(scores.argmax(1), 4)
        self.load += chosen.sum(0)
        self.total += chosen.sum(0)
        self.large[:4] += chosen.sum(0)
        self.calls += len(x)
        return scores.sin().sum()


BETWEEN_STEPS = [
    lambda router: None,
    lambda router: (
        dist.all_reduce(router.load),
        router.bias.sub_(router.load / 50),
        router.load.zero_(),
    ),
    lambda router: dist.all_reduce(router.load),
    lambda router: (router.load.data.fill_(2), router.large.data.fill_(1)),
    lambda router: setattr(router, "load", torch.ones_like(router.load)),
    lambda router: None,
]


def buffers_are_as_under_the_stock_wrapper(rank, size):
    def train(kind):
        torch.manual_seed(0)
        model, seen = kind(Router()), []
        for step, between in enumerate(BETWEEN_STEPS):
            if step == 4:
                with model.no_sync():
                    model(batch(rank, 7)).backward()
            model(batch(rank + 2 * step, 9 + rank)).backward()
            seen.append(copy.deepcopy(model.state_dict()))
            between(model.module)
        with torch.inference_mode(kind is DistributedDataParallel), torch.no_grad():
            model(batch(rank))
        return seen, model.state_dict()

    torch.testing.assert_close(
        *map(train, (DistributedDataParallel, nn.parallel.DistributedDataParallel))
    )


def a_buffer_that_rank_0_sets_follows_a_step_later(rank, size):
    model = DistributedDataParallel(Router())
    for step in range(3):
        if (rank, step) == (0, 1):
            model.module.bias.fill_(3)
        model(batch(rank)).backward()
    assert model.module.bias.tolist() == [3] * 4


def buffers_are_sent_once(rank, size):
    module = Scaled()
    module.table += rank
    model = DistributedDataParallel(module, forward_sync_buffers=False)
    assert module.table[0] == 0 and model.forward_sync_buffers is False
    module.table += rank
    model(batch(rank)).sum().backward()
    assert module.table[0] == rank


def an_optimizer_in_backward_is_refused(rank, size):
    for when in ("before", "after"):
        module = mlp()
        with pytest.raises(NotImplementedError, match="_apply_optimizer_in_backward.*0.weight"):
            model = DistributedDataParallel(module) if when == "after" else None
            _apply_optimizer_in_backward(torch.optim.SGD, module.parameters(), {"lr": 1})
            (model or DistributedDataParallel(module))(batch(rank))
    model = DistributedDataParallel(mlp())
    bias = model.module[0].bias
    with bias.register_post_accumulate_grad_hook(lambda p: (p.detach().clamp_(0), None)[1]):
        model(batch(rank)).sum().backward()  # This change is the same on every rank.
    optimizer = torch.optim.SGD([bias], 1)
    bias.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[1])
    with pytest.raises(RuntimeError, match="a hook changed '0.bias'"):
        model(batch(rank)).sum().backward()


def warned(action, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return sum(words in str(warning.message) for warning in caught)


def backward_outside_no_sync(rank, size):
    model = DistributedDataParallel(mlp())
    reference = copy.deepcopy(model.module)

    def step(is_inside):
        model.zero_grad()
        with model.no_sync():
            loss = model(batch(rank)).sum()
            if is_inside:
                return loss.backward()
        loss.backward()

    assert warned(lambda: step(True), "no_sync") == 0
    assert warned(lambda: (step(False), step(False)), "inside no_sync") == 1
    reference(batch(rank)).sum().backward()
    torch.testing.assert_close(model.module[0].weight.grad, reference[0].weight.grad)


def inside_the_stock_wrapper(rank, size):
    for strict in (True, False):
        module = mlp(6, 600, 600, 3)
        reference = nn.parallel.DistributedDataParallel(copy.deepcopy(module))
        model = nn.parallel.DistributedDataParallel(
            shiplap.compile(module, strict), bucket_cap_mb=1
        )
        assert not warned(lambda model=model: model(batch(rank)).sum().backward(), "falls back")
        reference(batch(rank)).sum().backward()
        torch.testing.assert_close(module[0].weight.grad, reference.module[0].weight.grad)


class SumsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient)
        return gradient


def a_collective_in_a_custom_backward(rank, size):
    w = torch.ones(3, device=ranks.device, requires_grad=True)
    shiplap.compile(lambda w: SumsItsGradient.apply(2 * w), strict=True)(w).sum().backward()
    assert w.grad.tolist() == [4, 4, 4]


def attention_sharded_by_width_says_so(rank, size):
    q = batch(0, 8, 16).view(1, 2, 8, 8)
    shards = distribute_tensor(q, init_device_mesh(ranks.device.type, (size,)), [Shard(3)])
    attend, results = lambda q: nn.functional.scaled_dot_product_attention(q, q, q), []
    assert warned(lambda: results.append(shiplap.compile(attend)(shards)), "it is gathered")
    torch.testing.assert_close(results[0].full_tensor(), attend(q))


def shards_over_the_same_ranks_are_refused(rank, size):
    mesh = init_device_mesh(ranks.device.type, (1, size), mesh_dim_names=("data", "model"))
    module = parallelize_module(mlp(), mesh["model"], {"0": ColwiseParallel()})
    before = module[0].weight.to_local().clone()
    for options in ({}, {"device_mesh": mesh["model"]}):
        with pytest.raises(ValueError, match="'0.weight' is sharded over ranks 0 and 1"):
            DistributedDataParallel(module, **options)
    DistributedDataParallel(module, device_mesh=mesh["data"])
    assert torch.equal(module[0].weight.to_local(), before)
    model = DistributedDataParallel(mlp())
    parallelize_module(model.module, mesh["model"], {"0": ColwiseParallel()})
    with pytest.raises(ValueError, match="is sharded over"):
        model(batch(rank))


def a_dropped_wrapper_is_freed(rank, size):
    def train():
        model = DistributedDataParallel(mlp())
        model(batch(rank)).sum().backward()
        return [weakref.ref(t.untyped_storage()) for p in model.parameters() for t in (p, p.grad)]

    held = [*train(), *train()]
    gc.collect()
    assert [storage() for storage in held] == [None] * len(held)


class Updates(nn.Module):
    """Forward changes its buffers in a random way, and then uses them."""

    WAYS = [
        lambda self, name, new: setattr(self, name, new),
        lambda self, name, new: getattr(self, name).copy_(new),
        lambda self, name, new: getattr(self, name)[1:].lerp_(new[1:], 0.5),
        lambda self, name, new: getattr(self, name).data.mul_(0.5).add_(new),
    ]

    def __init__(self, seed):
        super().__init__()
        choice = random.Random(seed)
        self.layers, self.norm = mlp(), nn.BatchNorm1d(3, device=ranks.device)
        self.updates = [(choice.choice("ab"), choice.choice(self.WAYS)) for _ in range(3)]
        for name in "ab":
            self.register_buffer(name, torch.ones(3, device=ranks.device))

    def forward(self, x):
        y = self.norm(self.layers(x))
        for name, update in self.updates:
            with torch.no_grad():
                update(self, name, y.abs().mean(0) + self.a * self.b / 4)
        return (y * self.a + self.b).sin().sum()


def random_updates(rank, size, seed):
    model = DistributedDataParallel(Updates(seed))
    references = [copy.deepcopy(model.module)]
    for step in range(3):
        references = [copy.deepcopy(references[0]) for _ in range(size)]
        model.zero_grad()
        model(batch(rank + step, 4 + rank)).backward()
        for other, reference in enumerate(references):
            reference.zero_grad()
            reference(batch(other + step, 4 + other)).backward()
        gradients = zip(*([p.grad / size for p in own.parameters()] for own in references))
        got = [parameter.grad for parameter in model.parameters()], list(model.buffers())
        wanted = list(map(sum, gradients)), list(references[rank].buffers())
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))]
)
def test_buffers_that_forward_updates_at_random(seed):
    ranks.run(random_updates, 2, seed)


SCENARIOS = [
    a_cache_that_grows_on_one_rank,
    each_backward_uses_its_forwards_buffer,
    buffers_are_sent_once,
    buffers_are_as_under_the_stock_wrapper,
    an_open_forward_pass_keeps_the_buffer_that_it_saved,
    a_buffer_that_rank_0_sets_follows_a_step_later,
    an_optimizer_in_backward_is_refused,
    backward_outside_no_sync,
    inside_the_stock_wrapper,
    a_collective_in_a_custom_backward,
    attention_sharded_by_width_says_so,
    shards_over_the_same_ranks_are_refused,
    a_dropped_wrapper_is_freed,
]


@pytest.mark.parametrize("function", sweeps.on_gpus_every(3, SCENARIOS))
def test(function):
    ranks.run(function, 2)
