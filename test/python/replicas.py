"""A data-parallel model beside a float64 copy that does every rank's work in one process."""

import copy

import ranks
import shiplap
import torch
import torch.distributed as dist
from compare import assert_near, widen


def batch(seed, rows=4, width=6):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, width, generator=generator).to(ranks.device)


def mlp(*widths):
    layers = [torch.nn.Linear(*pair) for pair in zip(widths or (6, 8), widths[1:] or (8, 3))]
    modules = [module for layer in layers for module in (layer, torch.nn.Tanh())]
    return torch.nn.Sequential(*modules).to(ranks.device)


class Replicas:
    def __init__(self, module, reference=None, **options):
        self.model = shiplap.DistributedDataParallel(module.to(ranks.device), **options)
        self.reference = (reference or copy.deepcopy(module)).to(ranks.device).double()
        group = options.get("process_group")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def backward(self, loss_of, tolerance=1e-4):
        """`loss_of(model, rank, cast)` is a rank's loss. `cast` takes its inputs."""
        loss_of(self.model, self.rank, lambda x: x).backward()
        for rank in range(self.size):
            (loss_of(self.reference, rank, widen) / self.size).backward()
        self.check(tolerance)

    def check(self, tolerance=1e-4):
        pairs = list(zip(self.model.module.named_parameters(), self.reference.parameters()))
        wanted = [p.grad.flatten() for _, p in pairs if p.grad is not None]
        floor = 1e-3 * torch.cat(wanted).abs().max().item()
        for (name, ours), theirs in pairs:
            assert (ours.grad is None) == (theirs.grad is None), name
            if ours.grad is not None:
                assert_near(ours.grad, theirs.grad, tolerance, name, floor)

    def zero_grad(self, set_to_none=True):
        self.model.zero_grad(set_to_none)
        self.reference.zero_grad(set_to_none)


def assert_identical(tensors, group=None):
    flat = torch.cat([tensor.detach().flatten().double() for tensor in tensors])
    gathered = [torch.empty_like(flat) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, flat, group)
    assert all(torch.equal(other, flat) for other in gathered)
