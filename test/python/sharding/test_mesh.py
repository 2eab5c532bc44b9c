"""Sharded attention, and tensor parallelism together with data parallelism."""

import copy

import dense
import pytest
import ranks
import shiplap
import torch
from compare import assert_near
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_attention(rank, size, dim):
    mesh, qkv = (
        init_device_mesh(ranks.device.type, (size,)),
        dense.inputs(ranks.device, 3, 3, 40, 8),
    )
    shapes = (3, 3), (1, 3, 40, 40)
    table, bias = (torch.randn(shape).to(ranks.device).requires_grad_() for shape in shapes)
    blocks = create_block_mask(
        lambda b, h, i, j: j <= i + 9 * h - 3 * b, 3, 3, 40, 40, ranks.device, 16
    )
    score_mod = lambda s, b, h, i, j: s * table[b, h]
    functions = {
        lambda *qkv: shiplap.flex_attention(*qkv, score_mod, blocks, dropout_p=0.3): table,
        lambda *qkv: shiplap.scaled_dot_product_attention(*qkv, bias, dropout_p=0.3): bias,
    }
    for function, learned in functions.items():
        shards = [distribute_tensor(x.detach(), mesh, [Shard(dim)]).requires_grad_() for x in qkv]
        results = []
        for inputs in (shards, qkv):
            torch.manual_seed(5)
            output = whole(shiplap.compile(function, strict=True)(*inputs))
            gradients = torch.autograd.grad(output.square().sum(), [*inputs, learned])
            results.append([output, *map(whole, gradients)])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [0, pytest.param(1, marks=pytest.mark.gpu)])
def test_functions_masks_and_dropout_see_global_indices(dim):
    ranks.run(sharded_attention, 2, dim)


def changing_lengths(rank, size):
    mesh, slopes = (
        init_device_mesh(ranks.device.type, (size,)),
        torch.tensor([0.5, 0.25, 0.125, 1.0]),
    )
    function = lambda *qkv: shiplap.flex_attention(*qkv, lambda s, b, h, i, j: s + j * slopes[h])
    compiled = shiplap.compile(function, strict=True)
    for length in (20, 33, 7, 12):
        qkv = dense.inputs(ranks.device, 2, 4, length, 8)
        shards = [distribute_tensor(x.detach(), mesh, [Shard(1)]).requires_grad_() for x in qkv]
        results = []
        for run, inputs in ((compiled, shards), (function, qkv)):
            output = whole(run(*inputs))
            results.append([output, *map(whole, torch.autograd.grad(output.sum(), inputs))])
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_sharded_inputs_of_changing_lengths():
    ranks.run(changing_lengths, 2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2, self.attend = nn.LayerNorm(32), nn.LayerNorm(32), flex_attention
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
        self.register_buffer("slopes", torch.exp2(-torch.arange(4.0)))

    def forward(self, x):
        normed = self.norm1(x)
        parts = (f(normed).unflatten(-1, (4, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = self.attend(*parts, lambda s, b, h, i, j: s - (i - j).abs() * self.slopes[h])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def two_by_two(rank, size):
    mesh = init_device_mesh(ranks.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    model = nn.Sequential(Layer(), Layer()).to(ranks.device)
    reference = copy.deepcopy(model).double()
    for ours, theirs in zip(model, reference):
        theirs.attend = lambda *args: dense.attention(*args)[0]
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("q", "k", "v", "up")}
        plan.update(out=RowwiseParallel(), down=RowwiseParallel())
        parallelize_module(ours, mesh["tensor"], plan)
    wrapper = shiplap.DistributedDataParallel(model, device_mesh=mesh["data"], strict=True)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, foreach=False) for m in (model, reference)]
    for step in range(10):
        x = torch.randn(2, 3, 12, 32).to(ranks.device)
        wrapper(x[mesh["data"].get_local_rank()]).square().mean().backward()
        reference(x.flatten(0, 1).double()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
    for (name, ours), theirs in zip(model.named_parameters(), reference.parameters()):
        assert_near(whole(ours), theirs, 1e-4, name)
    backward = shiplap.explain(wrapper, x[0]).ir.split("@backward")[1]
    assert (
        'on "shiplap.data"' in backward
        and f'on "{mesh["tensor"].get_group().group_name}"' in backward
    )


@pytest.mark.gpu(slow=True)
def test_tensor_and_data_parallelism_match_one_process():
    ranks.run(two_by_two, 4)
