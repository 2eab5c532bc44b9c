"""Each functional collective, compiled in strict mode, against values worked out by hand."""

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as funcol

pytestmark = pytest.mark.gpu


def values_of(rank):
    return torch.arange(24.0, device=ranks.device).view(6, 4) * (rank + 1) - 7


def every_collective(rank, size):
    group = dist.group.WORLD
    sent, received = [1, 2, 3], [rank + 1] * 3

    def communicate(x):
        reshard = torch.ops._dtensor.shard_dim_alltoall
        return {
            **{op: funcol.all_reduce(x.t(), op, group) for op in ("sum", "avg", "min", "max")},
            "product": funcol.all_reduce(x.long(), "product", group),
            "coalesced": funcol.all_reduce_coalesced([x, x[0] * 2], "sum", group),
            "gather": funcol.all_gather_tensor(x.t().contiguous(), 0, group).t(),
            "scatter": funcol.reduce_scatter_tensor(x, "sum", 0, group),
            "equal": funcol.all_to_all_single(x, None, None, group),
            "unequal": funcol.all_to_all_single(x, received, sent, group),
            "reshard": reshard(x, 1, 0, group.group_name),
            "broadcast": funcol.broadcast(x, 2, group),
        }

    x = values_of(rank)
    results = shiplap.compile(communicate, strict=True)(x)
    assert torch.equal(x, values_of(rank))
    return results


def test_every_collective():
    inputs = torch.stack([values_of(rank) for rank in range(3)])
    for rank, results in enumerate(ranks.run(every_collective, 3)):
        share, start = slice(2 * rank, 2 * rank + 2), [0, 1, 3][rank]
        expected = {
            "sum": inputs.sum(0).t(),
            "avg": inputs.mean(0).t(),
            "min": inputs.amin(0).t(),
            "max": inputs.amax(0).t(),
            "product": inputs.long().prod(0),
            "coalesced": [inputs.sum(0), inputs.sum(0)[0] * 2],
            "gather": torch.cat([*inputs], 1),
            "scatter": inputs.sum(0)[share],
            "equal": inputs[:, share].flatten(0, 1),
            "unequal": inputs[:, start : start + rank + 1].flatten(0, 1),
            "reshard": torch.cat([*inputs[:, share]], 1),
            "broadcast": inputs[2],
        }
        torch.testing.assert_close(results, expected)


def unused_on_one_rank(rank, size):
    def twice(x):
        first = funcol.all_reduce(x, "sum", dist.group.WORLD)
        second = funcol.all_reduce(x, "sum", dist.group.WORLD)
        third = funcol.all_reduce(x * 2, "sum", dist.group.WORLD)
        return first + second + third if rank else third + 0

    return (shiplap.compile(twice, strict=True) if rank == 0 else twice)(
        torch.ones(2, device=ranks.device)
    ).tolist()


def test_no_collective_is_dropped_or_merged():
    assert ranks.run(unused_on_one_rank, 2, timeout=60) == [[4, 4], [8, 8]]
