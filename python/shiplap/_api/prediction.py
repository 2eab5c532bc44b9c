"""What `predict` gives, and the cluster that it can be asked about."""

from __future__ import annotations

import dataclasses

import torch

from .._distributed import costs, machine


@dataclasses.dataclass(frozen=True)
class Prediction:
    """Seconds from the cost model, for all that was explained. Nothing here was measured."""

    step: float
    compute: float
    buckets: int

    def __repr__(self) -> str:
        return (
            f"Modelled, not measured: {1e3 * self.step:.1f} ms a step, of which "
            f"{1e3 * (self.step - self.compute):.1f} ms waits for {self.buckets} buckets"
        )


def costs_of_ring(
    device: torch.device, ranks: int | None, bandwidth: float | None, latency: float | None
) -> costs.Costs:
    if ranks is None or bandwidth is None or latency is None:
        raise ValueError("describe the cluster with all of ranks, bandwidth and latency")
    if ranks < 2 or not bandwidth > 0 or not latency >= 0:
        raise ValueError("a cluster has 2 ranks or more, some bandwidth and no negative latency")
    # A ring passes 1/n of the data on, 2(n - 1) times.
    hops = 2 * (ranks - 1)
    link = {"latency": float(hops * latency), "bandwidth": bandwidth * ranks / hops}
    device = torch.device("cpu") if device.type == "meta" else device
    return costs.Costs(link, machine.measure(device, machine.FOR_A_PREDICTION))
