"""Sharded attention, and tensor parallelism together with data parallelism."""

import copy
import re
from unittest import mock

import dense
import pytest
import ranks
import shiplap
import torch
from compare import assert_near
from replicas import assert_identical
from shiplap import _runtime
from shiplap._distributed import machine
from shiplap._distributed.control import control_of
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Communicator = _runtime.ProcessGroupCommunicator
START = Communicator.start
RATES = {"flops": 1e9, "half_flops": 1e9, "bandwidth": 1e9, "launch": 1e-7}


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


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Blocks(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.table, self.breaks = nn.Embedding(2048, 32), breaks
        self.first, self.second, self.third = Block(), Block(), Block()

    def forward(self, tokens):
        x = self.first(self.table(tokens))
        if self.breaks:
            torch._dynamo.graph_break()
        return self.third(self.second(x)).square().mean()


def unequal_lengths(rank, size, lengths, breaks):
    """Gives the collectives of each backward pass, in the order in which they started."""
    mesh = init_device_mesh(ranks.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    own = mesh["data"].get_local_rank()
    model = Blocks(breaks[own]).to(ranks.device)
    reference = copy.deepcopy(model).double()
    for block in (model.first, model.second, model.third):
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
    # Here a long sequence's gradients take longer to compute than to send, and a short one's not.
    control_of(mesh["data"].get_group(), ranks.device).link = {"latency": 1e-7, "bandwidth": 1e7}
    passes = []
    with mock.patch.object(machine, "measure", lambda *_: RATES):
        wrapper = shiplap.DistributedDataParallel(model, device_mesh=mesh["data"])
        for _ in range(2):
            tokens = [torch.randint(2048, (2, length)).to(ranks.device) for length in lengths]
            wrapper.zero_grad()
            reference.zero_grad()
            loss = wrapper(tokens[own])
            with mock.patch.object(Communicator, "start", autospec=True, side_effect=START) as spy:
                loss.backward()
            started = (call.args for call in spy.call_args_list)
            data = mesh["data"].get_group()
            passes.append([c.name if by.group is data else "tensor" for by, c in started])
            (sum(map(reference, tokens)) / 2).backward()
            for (name, ours), theirs in zip(model.named_parameters(), reference.parameters()):
                assert_near(whole(ours.grad), theirs.grad, 1e-4, name)
    return passes


def interleaves(names):
    """Whether some bucket starts between two collectives of the tensor group."""
    return re.search("tb+t", "".join("t" if name == "tensor" else "b" for name in names))


@pytest.mark.parametrize(
    "lengths, breaks",
    [
        ((600, 3), (False, True)),
        pytest.param((3, 600), (True, False), marks=pytest.mark.slow),
        pytest.param((3, 600), (False, True), marks=pytest.mark.slow),
        pytest.param((600, 3), (True, False), marks=pytest.mark.slow),
        pytest.param((3, 600), (False, False), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_ranks_of_unequal_lengths_start_all_collectives_in_one_order(lengths, breaks):
    first, *others = ranks.run(unequal_lengths, 4, lengths, breaks)
    assert interleaves(first[0]), first
    assert others == [first] * 3


class HalfBlock(Block):
    """One of two halves of a layer that is cut by hand, as a training step needs."""

    def forward(self, x):
        return x + funcol.all_reduce(self.down(F.gelu(self.up(self.norm(x)))), "sum", self.group)


def a_step_of_unequal_lengths(rank, size, lengths, shard):
    mesh = init_device_mesh(ranks.device.type, (2, 2), mesh_dim_names=("data", "tensor"))
    data, model = mesh["data"].get_group(), Blocks(breaks=False)
    model.first, model.second, model.third = blocks = HalfBlock(), HalfBlock(), HalfBlock()
    for block in blocks:
        block.group = mesh["tensor"].get_group()
    control_of(data, ranks.device).link = {"latency": 1e-7, "bandwidth": 1e7}
    with mock.patch.object(machine, "measure", lambda *_: RATES):
        optimizer = torch.optim.AdamW(model.parameters())
        step = shiplap.TrainingStep(model, optimizer, process_group=data, shard=shard, strict=True)
        tokens = torch.randint(2048, (2, lengths[data.rank()]))
        step(tokens)
        with mock.patch.object(Communicator, "start", autospec=True, side_effect=START) as spy:
            step(tokens)
    assert_identical(model.parameters(), data)
    return [c.name if by.group is data else "tensor" for by, c in (c.args for c in spy.mock_calls)]


@pytest.mark.parametrize(
    "lengths, shard",
    [
        ((600, 3), True),
        pytest.param((3, 600), True, marks=pytest.mark.slow),
        pytest.param((600, 3), False, marks=pytest.mark.slow),
        pytest.param((3, 600), False, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_steps_of_unequal_lengths_start_all_collectives_in_one_order(lengths, shard):
    first, *others = ranks.run(a_step_of_unequal_lengths, 4, lengths, shard)
    assert interleaves(first), first
    assert others == [first] * 3
