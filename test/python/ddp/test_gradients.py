"""Unusual gradients under the wrapper: shared, injected, of another dtype, or kept."""

import copy
import warnings

import pytest
import ranks
import shiplap
import sweeps
import torch
import torch.distributed as dist
from compare import assert_near
from replicas import Replicas, assert_identical, batch, mlp
from torch import nn


def squares(model, rank, cast):
    return model(cast(batch(rank))).square().sum()


def tied_and_untied_between_steps(rank, size):
    warnings.simplefilter("error", shiplap._support.errors.OverlapWarning)
    pair = Replicas(mlp(6, 6, 6))
    changes = [
        lambda m: None,
        lambda m: setattr(m[2], "weight", m[0].weight),
        lambda m: setattr(m[2], "weight", nn.Parameter(m[0].weight.detach().clone())),
        lambda m: setattr(m[0], "weight", m[2].weight),
        lambda m: setattr(m[2].bias, "data", m[0].bias.data),
    ]
    for set_to_none in (True, False):
        for change in changes:
            change(pair.model.module), change(pair.reference)
            pair.zero_grad(set_to_none)
            pair.backward(squares)


def parameters_that_overlap(rank, size):
    def overlapping(dtype):
        torch.manual_seed(0)
        module, memory = mlp(6, 6, 6).to(dtype), torch.randn(8, 6).to(ranks.device, dtype)
        module[0].weight, module[2].weight = nn.Parameter(memory[:6]), nn.Parameter(memory[2:])
        module[0].bias = nn.Parameter(memory[0])
        return module

    pair = Replicas(overlapping(torch.float32), overlapping(torch.float64))
    for _ in range(2):
        pair.zero_grad()
        pair.backward(squares)
        for module in (pair.model, pair.reference):
            torch.optim.SGD(module.parameters(), 0.1, foreach=False).step()
    for ours, theirs in zip(pair.model.parameters(), pair.reference.parameters()):
        assert_near(ours, theirs, 1e-4)


class Injects(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, side_loss):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.3, 0.3), gradient.new_ones(())


class Balanced(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.gate = mlp(), mlp()

    def forward(self, x):
        return Injects.apply(self.layers(x), self.gate(x).square().sum())


def mean_over_ranks(module, passes=1):
    """The mean of the gradients that each rank would get alone."""
    for other in range(dist.get_world_size()):
        for _ in range(passes):
            squares(module, other, lambda x: x.to(next(module.parameters()).dtype)).backward()
    return [p.grad / dist.get_world_size() for p in module.parameters()]


def a_backward_that_is_not_linear(rank, size):
    reference = copy.deepcopy(module := Balanced())
    model = shiplap.DistributedDataParallel(module, strict=True)
    squares(model, rank, lambda x: x).backward()
    torch.testing.assert_close([p.grad for p in module.parameters()], mean_over_ranks(reference))


def float32_gradients_of_bfloat16_parameters(rank, size, **options):
    warnings.simplefilter("error", shiplap._support.errors.OverlapWarning)
    module = nn.Sequential(mlp(), nn.LayerNorm(3, device=ranks.device), mlp(3, 4, 2)).bfloat16()
    reference = copy.deepcopy(module).float()
    model, cast = shiplap.DistributedDataParallel(module, **options), torch.Tensor.bfloat16
    squares(model, rank, cast).backward()
    model.zero_grad()
    for parameter in list(module.parameters())[1:]:
        parameter.grad_dtype = torch.float32
    assert shiplap.explain(model, cast(batch(rank))).buckets
    with model.no_sync():
        squares(model, rank, cast).backward()
    squares(model, rank, cast).backward()
    gradients = [p.grad for p in module.parameters()]
    assert [g.dtype for g in gradients] == [torch.bfloat16] + [torch.float32] * 9
    for got, wanted in zip(gradients, mean_over_ranks(reference, passes=2)):
        assert_near(got, wanted, 0.1)
    assert_identical(gradients)
    if options:
        return
    # In bfloat16, 1 + 2**-12 would be 1.
    bias = module[1].bias
    bias.grad.fill_(1)
    (0 * squares(model, rank, cast) + (bias * 2**-11 * rank).sum()).backward()
    assert bias.grad.tolist() == [1 + 2**-12] * 3


def compressed_float32_gradients(rank, size):
    float32_gradients_of_bfloat16_parameters(rank, size, reduce_dtype=torch.bfloat16)


def kept_gradients_hold_their_own_bytes(rank, size):
    for keep, buffers in ((lambda grad: grad, 0), (lambda grad: grad.detach()[:2], 2)):
        module, kept, wanted = mlp(6, 200, 200, 3), [], []
        model = shiplap.DistributedDataParallel(module)
        for step in range(8):
            model.zero_grad()
            model(batch(rank + step)).sum().backward()
            kept.append(keep(module[4].bias.grad))
            wanted.append(kept[-1].clone())
        torch.testing.assert_close(kept, wanted, rtol=0, atol=0)
        assert sum(each.untyped_storage().nbytes() > 12 for each in kept) == buffers
        kept.clear()
        for _ in range(2):
            model.zero_grad()
            model(batch(rank)).sum().backward()
        assert len({p.grad.untyped_storage().data_ptr() for p in module.parameters()}) == 1


def one_rank_runs_in_pytorch_for_a_changing_number(rank, size):
    pair = Replicas(nn.Sequential(mlp(), nn.LayerNorm(3)))

    def loss(model, rank, cast):
        getattr(model, "module", model)[1].eps = 0.1 + rank * step
        return squares(model, rank, cast)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(8):  # noqa: B007
            pair.zero_grad()
            pair.backward(loss)
    assert ["`model.1.eps`" in str(warning.message) for warning in caught] == [True] * rank


SCENARIOS = [
    float32_gradients_of_bfloat16_parameters,
    tied_and_untied_between_steps,
    kept_gradients_hold_their_own_bytes,
    parameters_that_overlap,
    a_backward_that_is_not_linear,
    compressed_float32_gradients,
    one_rank_runs_in_pytorch_for_a_changing_number,
]


@pytest.mark.parametrize("function", sweeps.on_gpus_every(2, SCENARIOS))
def test(function):
    ranks.run(function, 2)
