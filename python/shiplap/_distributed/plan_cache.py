"""Keeps a plan the same from one run to the next, for as long as it is still a good one.

Modules are compiled for a plan and its costs. No two measurements are equal, so without this no
module would ever be found in the cache.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

import torch

from .._programs import compiler_process
from .._support import cache
from .costs import Costs
from .plan import BackwardGraphs, Layout

# An earlier plan stays if the new measurements make it no more than this much slower than the best.
_GOOD_ENOUGH = 1.01
# The factors by which two measurements' bandwidths, latencies and rates of compute may differ.
# Within the first, they are not worth planning again for: the planner allows for larger errors.
# Past the second, even equal buckets get new modules, whose schedules follow the costs too.
_SAME, _SIMILAR = (1.1, 1.5, 1.25), (1.5, 4.0, 3.0)
_REMEMBERED = 16


def stable_layout(
    graphs: BackwardGraphs, measured: Costs, device: torch.device
) -> tuple[Layout, Costs]:
    """A layout of the buckets that suits `measured`, and the costs for which it was made."""
    key = _key(graphs, measured, device)
    known: list[dict[str, Any]] = json.loads(cache.read(key) or b"[]")
    for entry in reversed(known):
        if _are_within(_SAME, Costs(*entry["measured"]), measured):
            return entry["layout"], Costs(*entry["costs"])
    layout, numbers = graphs.lay_out(measured), dataclasses.astuple(measured)
    entry = {"layout": layout, "costs": numbers}
    if similar := [old for old in known if _are_within(_SIMILAR, Costs(*old["costs"]), measured)]:
        latest = similar[-1]["layout"]
        if (
            latest["buckets"] == layout["buckets"]
            or graphs.lay_out(measured, latest)["finish"] <= _GOOD_ENOUGH * layout["finish"]
        ):
            entry = similar[-1]
    entries = [*known[1 - _REMEMBERED :], {**entry, "measured": numbers}]
    cache.write(key, json.dumps(entries).encode())
    return entry["layout"], Costs(*entry["costs"])


def _key(graphs: BackwardGraphs, measured: Costs, device: torch.device) -> str:
    if device.type == "cuda":
        processor = torch.cuda.get_device_name(device)
    else:
        processor = f"{compiler_process.host_processor()} {torch.get_num_threads()}"
    parts = compiler_process.identity(""), measured.link_name, processor, graphs.fingerprint()
    return f"plans-{hashlib.sha256(repr(parts).encode()).hexdigest()}"


def _are_within(factors: tuple[float, float, float], old: Costs, new: Costs) -> bool:
    def is_within(factor: float, before: float, now: float) -> bool:
        return before / factor <= now <= before * factor

    bandwidth, latency, compute = factors
    return (
        is_within(bandwidth, old.link["bandwidth"], new.link["bandwidth"])
        and is_within(latency, old.link["latency"], new.link["latency"])
        and all(is_within(compute, old.machine[n], rate) for n, rate in new.machine.items())
    )
