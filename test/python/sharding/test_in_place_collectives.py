"""As in eager PyTorch, no gradient travels through `dist.all_gather` and its like."""

import warnings

import ranks
import shiplap
import torch
import torch.distributed as dist


def gather_and_put_back(x):
    parts = [torch.zeros_like(x) for _ in range(2)]
    dist.all_gather(parts, x)
    parts[dist.get_rank()] = x
    return torch.cat(parts)


def gather_into_one(x):
    whole = x.new_empty(4)
    dist.all_gather_into_tensor(whole, x)
    return whole * x.sum()


def reduce(x):
    dist.all_reduce(x)
    return x


def exchange(x):
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x)
    return received * x


def scatter(x):
    part = x.new_empty(1)
    dist.reduce_scatter_tensor(part, x)
    return part * x


def gradients(rank, size):
    warnings.simplefilter("ignore")  # Eager PyTorch says that these have no derivative.
    results = {}
    for function in (gather_and_put_back, gather_into_one, reduce, exchange, scatter):
        x = torch.tensor([1.0 + rank, 3.0 - rank], requires_grad=True)
        loss = lambda x: function(x * 1).square().sum()  # noqa: B023
        got = shiplap.compile(loss, strict=True)(x)
        results[function.__name__] = got, torch.autograd.grad(got, x)[0]
    return results


def test_gradients_stay_on_their_rank():
    results = ranks.run(gradients, 2)[0]
    assert {name: (loss.item(), grad.tolist()) for name, (loss, grad) in results.items()} == {
        "gather_and_put_back": (18, [2, 6]),
        "gather_into_one": (288, [144, 144]),
        "reduce": (34, [6, 10]),
        "exchange": (37, [2, 24]),
        "scatter": (90, [18, 54]),
    }
