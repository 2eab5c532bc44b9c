"""What the compiler's cost model is told, and how the link is measured."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import socket
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._ir import Raw
from .._ir.attributes import float_literal
from .._programs import compiler_process
from .._runtime import Collective, Communicator
from .._support import cache
from . import machine
from .control import Control

_PROBES, _PROBE_SECONDS = 3, 0.1
# How far apart two measurements of the same thing may be, on a machine that is shared.
_SAME_BANDWIDTH, _SAME_LATENCY, _SAME_RATE = 1.5, 8.0, 3.0
_REMEMBERED = 32


@dataclasses.dataclass(frozen=True)
class Costs:
    """The entries of `lap.link` and `lap.machine`."""

    link: dict[str, float]
    machine: dict[str, float]

    def snapped_to_cache(self, device: torch.device) -> Costs:
        """Each measurement that is close to an earlier one is replaced by it. A plan then stays
        the same from one run to the next, and so its modules are in the cache."""
        link = {
            "latency": _remembered("latency", self.link["latency"], _SAME_LATENCY),
            "bandwidth": _remembered("link", self.link["bandwidth"], _SAME_BANDWIDTH),
        }
        is_gpu = device.type == "cuda"
        model = torch.cuda.get_device_name(device) if is_gpu else compiler_process.host_processor()
        kind = hashlib.sha256(f"{model} {is_gpu or torch.get_num_threads()}".encode()).hexdigest()
        rates = {
            n: _remembered(f"{n}-{kind}", rate, _SAME_RATE) for n, rate in self.machine.items()
        }
        return Costs(link, rates)

    def slowed(self, factor: float) -> Costs:
        """The same link, and a device whose rates are lower by that factor."""
        rates = {name: rate / factor for name, rate in self.machine.items() if name != "launch"}
        return Costs(self.link, {**self.machine, **rates})

    def attributes(self, backlog: float = 0.0) -> dict[str, Raw]:
        def text(kind: str, entries: dict[str, float]) -> Raw:
            pairs = (f"{name} = {float_literal(value, 'f64')}" for name, value in entries.items())
            return Raw(f"#lap.{kind}<{', '.join(pairs)}>")

        link = text("link", {**self.link, "backlog": backlog})
        return {
            "lap.link": link,
            **({"lap.machine": text("machine", self.machine)} if self.machine else {}),
        }


def _remembered(name: str, value: float, tolerance: float) -> float:
    key = f"measured-{name}"
    known = json.loads(cache.read(key) or b"[]")
    for earlier in reversed(known):
        if earlier / tolerance <= value <= earlier * tolerance:
            return earlier
    cache.write(key, json.dumps([*known[1 - _REMEMBERED :], value]).encode())
    return value


def measure_link(
    control: Control,
    group: dist.ProcessGroup,
    device: torch.device,
    communicator: Communicator | None = None,
) -> None:
    """A collective, which sets `control.link` and `control.link_cpu_share`.

    communicator: what will carry the gradients, if the group itself will not.
    """

    largest = (64 if device.type == "cuda" else 16) << 20
    memory = torch.zeros(largest // 4, dtype=torch.float32, device=device)

    def all_reduce(size: int) -> Callable[[], object]:
        data = memory[: size // 4]
        if communicator is None:
            return lambda: dist.all_reduce(data, group=group)
        probe = Collective("all_reduce", "the link's probe", data, data)
        return lambda: communicator.wait(communicator.start(probe))

    latency = min(control.gather(machine.seconds(all_reduce(64), device, 6)))
    # Growing the message also uses up any burst that the link allows.
    size = 1 << 20
    while True:
        send = all_reduce(size)
        if min(control.gather(machine.seconds(send, device))) >= _PROBE_SECONDS or size == largest:
            break
        size *= 2
    # One rank may finish a message early and pay for it in the next, so only the sum counts.
    busy = time.process_time()
    seconds = machine.seconds(send, device, _PROBES, sum)
    share = min((time.process_time() - busy) / seconds, 1.0)
    results = control.gather([seconds / _PROBES, share, socket.gethostname()])
    each, shares, hosts = zip(*results)
    moving = max(statistics.mean(each) - latency, statistics.mean(each) / 2)
    control.link = {"latency": latency, "bandwidth": size / moving}
    threads = torch.get_num_threads()
    has_spare_cores = len(os.sched_getaffinity(0)) >= hosts.count(hosts[control.rank]) * (
        threads + 1
    )
    control.link_cpu_share = (
        0.0 if device.type == "cuda" or has_spare_cores else max(shares) / threads
    )
