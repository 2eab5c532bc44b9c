"""An earlier run's plan is used again only while it suits the link."""

import pytest
import torch
from shiplap._compile.graphs import Graph
from shiplap._distributed.costs import Costs
from shiplap._distributed.plan import BackwardGraphs
from shiplap._distributed.plan_cache import stable_layout
from torch.fx.experimental.proxy_tensor import make_fx

RATES = {"flops": 1e10, "half_flops": 1e10, "bandwidth": 1e10, "launch": 1e-6}
NAMES = [f"layer{number}" for number in range(12)]


@pytest.fixture
def plan_for(tmp_path, monkeypatch):
    """Each gradient takes 3.4 ms to compute, and at 1e8 bytes a second 2.6 ms to send."""
    monkeypatch.setenv("SHIPLAP_CACHE_DIR", str(tmp_path))

    def backward(x):
        return [x := x @ x for _ in NAMES]

    weight = torch.empty(256, 256)
    graph = Graph(make_fx(backward, tracing_mode="fake")(weight), "backward", None)
    graphs = BackwardGraphs([(graph, dict(enumerate(NAMES)))], dict.fromkeys(NAMES, weight), None)

    def plan(latency, bandwidth=1e8, name="gloo [2]"):
        measured = Costs({"latency": latency, "bandwidth": bandwidth}, RATES, name)
        layout, costs = stable_layout(graphs, measured, torch.device("cpu"))
        return len(layout["buckets"]), costs.link["latency"]

    return plan


def test_a_plan_for_another_latency_is_not_reused(plan_for):
    few, _ = plan_for(3.9e-3)
    many, latency = plan_for(1e-3)
    assert many > few and latency == 1e-3


def test_a_plan_that_is_still_good_stays_with_its_costs(plan_for):
    first = plan_for(1e-5)
    assert plan_for(1.2e-5) == first == plan_for(3e-5, 1.2e8)


def test_each_link_has_its_own_plans(plan_for):
    plan_for(1e-5)
    assert plan_for(1.2e-5, name="gloo [1, 1]")[1] == 1.2e-5
