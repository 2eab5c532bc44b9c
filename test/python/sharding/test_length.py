"""Attention on DTensors that are sharded by length, and in PyTorch's `context_parallel`."""

import copy
from unittest import mock

import pytest
import ranks
import shiplap
import torch
import torch.nn.functional as F
from shiplap._compile.graphs import Graph
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from training import near


def with_gradients(attend, tensors):
    output = attend(*tensors)
    return output, *torch.autograd.grad(output.sin().sum(), tensors)


def compare(attend, placements, mesh, queries, keys):
    """The reference is the same function on whole tensors, which other tests hold to float64."""
    shapes = (2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 16), (4, keys)
    wholes = [torch.randn(shape).to(ranks.device).requires_grad_() for shape in shapes]
    shards = [distribute_tensor(x, mesh, [p]) for x, p in zip(wholes, [*placements, Replicate()])]
    results = []
    for tensors in (wholes, shards):
        torch.manual_seed(1)
        results.append(with_gradients(shiplap.compile(attend, strict=True), tensors))
    near([x.full_tensor() for x in results[1]], list(results[0]))


def flex_with_blocks_that_overrule_the_mask(rank, size):
    """Shares begin inside blocks. The last block of keys is full, though the mask is causal."""
    causal = lambda b, h, i, j: i >= j
    given = create_block_mask(causal, None, None, 301, 301, ranks.device, BLOCK_SIZE=64)
    counts, indices = given.full_kv_num_blocks.clone(), given.full_kv_indices.clone()
    counts[..., 0], indices[..., 0, 0] = 1, 4
    lists = given.kv_num_blocks, given.kv_indices, counts, indices
    mask = BlockMask.from_kv_blocks(*lists, 64, causal, seq_lengths=(301, 301))

    def attend(q, k, v, bias):
        score = lambda s, b, h, i, j: s + bias[h, j] - (i - j).abs() / 50
        return shiplap.flex_attention(q, k, v, score, mask, enable_gqa=True, dropout_p=0.25)

    compare(attend, [Shard(2)] * 3, init_device_mesh(ranks.device.type, (size,)), 301, 301)


def sdpa_with_a_bias(rank, size):
    def attend(q, k, v, bias):
        mask = bias[None, :, None]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    mesh = init_device_mesh(ranks.device.type, (size,))
    compare(attend, [Shard(2)] * 3, mesh, 70, 4)  # The last of three ranks has no key.
    compare(attend, [Shard(2), Replicate(), Replicate()], mesh, 70, 33)


@pytest.mark.parametrize(
    ("check", "size"),
    [
        pytest.param(flex_with_blocks_that_overrule_the_mask, 2, marks=pytest.mark.gpu),
        (sdpa_with_a_bias, 3),
    ],
)
def test_dtensors_give_one_devices_results(check, size):
    ranks.run(check, size)


def count_collectives(rank, size):
    mesh, shape = init_device_mesh("cpu", (size,)), (1, 1, 8, 8)
    tensors = [
        distribute_tensor(torch.ones(shape).requires_grad_(), mesh, [Shard(2)]) for _ in "qkv"
    ]
    attend = shiplap.compile(lambda *qkv: F.scaled_dot_product_attention(*qkv), strict=True)
    with mock.patch.object(Graph, "compile", autospec=True, side_effect=Graph.compile) as spy:
        with_gradients(attend, tensors)
    graphs = [call.args[0] for call in spy.call_args_list]
    kinds = [[command["kind"] for command in g.program.report["commands"]] for g in graphs]
    assert [g.collectives for g in graphs] == [own.count("start") for own in kinds] == [2, 4]


def test_python_foresees_the_messages_that_the_compiler_makes():
    """The wrapper places its buckets among them before any graph is compiled."""
    ranks.run(count_collectives, 2)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 48), nn.Linear(16, 48)

    def forward(self, x, targets):
        heads = lambda y: y.unflatten(2, (6, 8)).transpose(1, 2).chunk(3, 1)
        joined = lambda y: y.transpose(1, 2).flatten(2)
        x = x + joined(F.scaled_dot_product_attention(*heads(self.first(x)), is_causal=True))
        distance = lambda s, b, h, i, j: s - (i - j).abs() / 8
        x = x + joined(shiplap.flex_attention(*heads(self.second(x)), distance))
        return F.mse_loss(x, targets)


def wrapper_in_context_parallel(rank, size):
    """PyTorch reorders 100 and 120 tokens, and leaves 102 in order."""
    mesh, model = init_device_mesh(ranks.device.type, (size,)), Layers().to(ranks.device)
    alone = shiplap.compile(copy.deepcopy(model))
    wrapped = shiplap.DistributedDataParallel(model, strict=True)
    for length in (100, 120, 102):
        batch = list(torch.randn(2, 2, length, 16).to(ranks.device).unbind())
        alone(*batch).backward()
        batch = [x.clone() for x in batch]
        with context_parallel(mesh, buffers=batch, buffer_seq_dims=[1, 1]):
            wrapped(*batch).backward()
        near([p.grad for p in model.parameters()], [p.grad for p in alone.parameters()])

    q = torch.ones(1, 1, 4, 8, device=ranks.device)
    with (
        context_parallel(mesh, buffers=[q], buffer_seq_dims=[2]),
        pytest.raises(RuntimeError, match="which keys an attn_mask has"),
    ):
        shiplap.scaled_dot_product_attention(q, q, q, q[..., :2])


def test_context_parallel_gives_one_devices_gradients():
    ranks.run(wrapper_in_context_parallel, 2)
