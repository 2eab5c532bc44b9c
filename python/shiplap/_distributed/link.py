"""Measures the link between the ranks of a group, for the compiler's cost model."""

from __future__ import annotations

import os
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch
import torch.distributed as dist

from .._runtime import Collective, Communicator, ProcessGroupCommunicator
from . import machine
from .control import Control

# Buckets queue behind each other, so the probes do too. Such a run of all-reduces is a "train".
_SMALL_BYTES, _SMALL_TRAIN, _LARGE_TRAIN = 256, 8, 4
_REPEATS = 3
# A train of large messages grows until it takes this long.
_PROBE_SECONDS = 0.1


def measure_link(
    control: Control,
    group: dist.ProcessGroup,
    device: torch.device,
    communicator: Communicator | None = None,
) -> None:
    """A collective, which sets the `link`, `link_name` and `link_cpu_share` of `control`.

    communicator: what will carry the gradients, if the group itself will not.
    """
    carrier = communicator or ProcessGroupCommunicator(group)
    largest = (64 if device.type == "cuda" else 16) << 20
    memory = torch.zeros(largest // 4, dtype=torch.float32, device=device)

    def train(count: int, total_bytes: int) -> Callable[[], None]:
        parts = memory[: total_bytes // 4].chunk(count)
        probes = [Collective("all_reduce", "the link's probe", part, part) for part in parts]

        def send() -> None:
            for started in [carrier.start(probe) for probe in probes]:
                carrier.wait(started)

        return send

    def fastest(send: Callable[[], None], repeats: int) -> float:
        """A rank that begins early also waits for the others, so the least time is the link's."""
        return min(control.all_gather_object(machine.seconds(send, device, repeats)))

    latency = fastest(train(_SMALL_TRAIN, _SMALL_TRAIN * _SMALL_BYTES), _REPEATS) / _SMALL_TRAIN
    # Growing the train also uses up any burst that the link allows.
    size, overhead = 1 << 20, _LARGE_TRAIN * latency
    while True:
        send = train(_LARGE_TRAIN, size)
        if fastest(send, 1) >= max(_PROBE_SECONDS, 3 * overhead) or size == largest:
            break
        size *= 2
    # One rank may finish a train early and pay for it in the next, so only the sum counts.
    busy = time.process_time()
    seconds = machine.seconds(send, device, _REPEATS, sum)
    share = min((time.process_time() - busy) / seconds, 1.0)
    results = control.all_gather_object([seconds / _REPEATS, share, socket.gethostname()])
    times, shares, hosts = zip(*results)
    mean = statistics.mean(times)
    control.link = {"latency": latency, "bandwidth": size / max(mean - overhead, mean / 4)}
    # A scheduler gives each job other hosts, so only their number and their ranks count.
    control.link_name = f"{dist.get_backend(group)} {sorted(Counter(hosts).values())}"
    threads, neighbours = torch.get_num_threads(), hosts.count(hosts[control.rank])
    has_spare_cores = len(os.sched_getaffinity(0)) >= neighbours * (threads + 1)
    if device.type != "cuda" and not has_spare_cores:
        control.link_cpu_share = max(shares) / threads
