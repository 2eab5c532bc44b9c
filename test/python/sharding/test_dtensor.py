"""Models with DTensor parameters and inputs, in strict mode, against one process."""

import copy
import sys
from pathlib import Path

import pytest
import ranks
import shiplap
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

ROOT = Path(__file__).parents[3]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(model, reference):
    actual = {name: whole(p.grad) for name, p in model.named_parameters()}
    expected = {name: p.grad.float() for name, p in reference.named_parameters()}
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def mean_of_shards(rank, size, rows):
    x = torch.arange(rows * 4.0).view(rows, 4)
    x = distribute_tensor(
        x, init_device_mesh(ranks.device.type, (size,)), [Shard(0)]
    ).requires_grad_()
    mean = shiplap.compile(lambda x: x.mean().full_tensor(), strict=True)(x)
    mean.backward()
    return mean.item(), x.grad.full_tensor()


@pytest.mark.parametrize("rows, expected", [(3, 5.5), (1, 1.5)])
def test_the_mean_of_uneven_and_empty_shards(rows, expected):
    for mean, gradient in ranks.run(mean_of_shards, 2, rows):
        assert mean == expected
        torch.testing.assert_close(gradient, torch.full((rows, 4), 1 / (4 * rows)))


def views(rank, size):
    def reshuffle(x):
        y = x.view(4, 2, 3, 5).transpose(1, 3).reshape(4, 30).sin()
        y = y.redistribute(placements=[Shard(1)]) * 2
        return y.t().softmax(0).full_tensor()

    x = torch.randn(4, 6, 5, dtype=torch.float64, requires_grad=True)
    mesh, seed = (
        init_device_mesh(ranks.device.type, (size,)),
        torch.randn(30, 4, dtype=torch.float64),
    )
    sharded = distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_()
    actual = shiplap.compile(reshuffle, strict=True)(sharded)
    expected = (x.view(4, 2, 3, 5).transpose(1, 3).reshape(4, 30).sin() * 2).t().softmax(0)
    torch.autograd.backward([actual, expected], [seed, seed])
    torch.testing.assert_close((actual, sharded.grad.full_tensor()), (expected, x.grad))


def test_views_and_reshards():
    ranks.run(views, 2)


def feed_forward(rank, size, hidden, sequence):
    layers = nn.LayerNorm(8), nn.Linear(8, hidden), nn.GELU(), nn.Linear(hidden, 8)
    reference = copy.deepcopy(model := nn.Sequential(*layers).to(ranks.device)).double()
    edge = Shard(1) if sequence else Replicate()
    plan = {
        "1": ColwiseParallel(input_layouts=edge, use_local_output=False),
        "3": RowwiseParallel(output_layouts=edge),
        **({"0": SequenceParallel()} if sequence else {}),
    }
    model = parallelize_module(model, init_device_mesh(ranks.device.type, (size,)), plan)
    compiled = shiplap.compile(model, strict=True)
    share = lambda tensor: tensor.chunk(size, 1)[rank] if sequence else tensor
    for length in (4, 6):
        x, seed = torch.randn(2, 3, length, 8).to(ranks.device)
        local, x = share(x).clone().requires_grad_(), x.double().requires_grad_()
        actual, expected = compiled(local), reference(x)
        torch.autograd.backward([actual, expected], [share(seed), seed.double()])
        torch.testing.assert_close(actual, share(expected).float())
        torch.testing.assert_close(local.grad, share(x.grad).float())
    assert_same_gradients(model, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden, sequence", [(16, False), (16, True), (7, False), (1, False)])
def test_column_row_and_sequence_parallel_layers(hidden, sequence):
    ranks.run(feed_forward, 2, hidden, sequence)


class Conv1D(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, x):
        y = torch.addmm(self.bias, x.view(-1, x.size(-1)), self.weight)
        return y.view(*x.shape[:-1], -1)


def sharded_conv1d(mesh, x, weight, bias):
    shard = lambda tensor, dim: distribute_tensor(tensor, mesh, [Shard(dim)], src_data_rank=None)
    return Conv1D(shard(weight, 1), shard(bias, 0)), shard(x, 1)


def conv1d(rank, size, shape):
    x, weight, bias = (torch.randn(each).to(ranks.device) for each in (shape, (8, 12), 12))
    model, sharded = sharded_conv1d(init_device_mesh(ranks.device.type, (size,)), x, weight, bias)
    reference = Conv1D(weight, bias).double()
    actual, expected = shiplap.compile(model, strict=True)(sharded), reference(x.double())
    (actual.full_tensor().square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(actual.full_tensor(), expected.float())
    assert_same_gradients(model, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6, 8), (1, 6, 8)])
def test_a_sharded_conv1d(shape):
    ranks.run(conv1d, 2, shape)


def explain_conv1d(rank, size, kind):
    mesh = init_device_mesh(ranks.device.type, (size,))
    with FakeTensorMode() if kind == "fake" else torch.device("meta"):
        model, x = sharded_conv1d(mesh, torch.empty(6, 8), torch.empty(8, 12), torch.empty(12))
    report = shiplap.explain(model, x) if rank == 0 else None  # It communicates nothing.
    return report and (report.ir, report.fallbacks)


@pytest.mark.parametrize("kind", ["fake", "meta"])
def test_explain_needs_only_shapes(kind):
    ir, fallbacks = ranks.run(explain_conv1d, 2, kind)[0]
    assert "lap.matmul" in ir and "lap.wait" in ir
    assert not fallbacks


def pipeline_example(rank, size):
    sys.path.append(str(ROOT / "examples"))
    from pipeline import weight_gradient

    return [weight_gradient(by_hand, ranks.device.type).tolist() for by_hand in (False, True)]


@pytest.mark.gpu
def test_the_pipeline_example():
    first, second = [[[2, 4], [2, 4]]] * 2, [[[3, 3], [3, 3]]] * 2
    assert ranks.run(pipeline_example, 4) == [first, first, second, second]
