"""What the wrapper does to the compiler's buckets."""

import pytest
import torch
from shiplap._ddp import costs, plan


@pytest.mark.parametrize(
    "latency, expected", [(1e-2, ["abcd", "e"]), (8e-5, ["ab", "cd", "e"]), (0, [*"abcde"])]
)
def test_a_bucket_closes_once_its_latency_is_negligible(latency, expected):
    parameters = {name: torch.empty(1100) for name in "abcde"}
    buckets = [[(name, 1100) for name in names] for names in ("abcd", "e")]
    parted = plan.hedged(
        buckets, parameters, costs.Costs({"latency": latency, "bandwidth": 1e6}, {})
    )
    assert ["".join(name for name, _ in members) for members in parted] == expected
