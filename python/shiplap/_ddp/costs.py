"""Measures the link and the device, for the compiler's cost model."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import socket
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from .. import _cache, _runtime
from .._compiler import compile_ir
from .._ir import Function, Raw, TensorType, Value, i64_array
from .._ir.attributes import float_literal
from .control import Control

# How often the device is timed.
FOR_A_PLAN, FOR_A_PREDICTION = 3, 15
_PROBES, _PROBE_SECONDS = 3, 0.1
_SAME_RATE, _SAME_LATENCY = 1.15, 4.0
_REMEMBERED = 32


@dataclasses.dataclass(frozen=True)
class Costs:
    """The entries of `lap.link` and `lap.machine`."""

    link: dict[str, float]
    machine: dict[str, float]

    def steadied(self) -> Costs:
        """Each measurement that is close to an earlier one is replaced by it. A plan then stays
        the same from one run to the next, and so its modules are in the cache."""
        link = {
            "latency": _remembered("latency", self.link["latency"], _SAME_LATENCY),
            "bandwidth": _remembered("link", self.link["bandwidth"], _SAME_RATE),
        }
        machine = {name: _remembered(name, rate, _SAME_RATE) for name, rate in self.machine.items()}
        return Costs(link, machine)

    def slowed(self, factor: float) -> Costs:
        """The same link, and a device whose rates are lower by that factor."""
        rates = {name: rate / factor for name, rate in self.machine.items() if name != "launch"}
        return Costs(self.link, {**self.machine, **rates})

    def attributes(self) -> dict[str, Raw]:
        def text(entries: dict[str, float]) -> Raw:
            pairs = (f"{name} = {float_literal(value, 'f64')}" for name, value in entries.items())
            return Raw("{" + ", ".join(pairs) + "}")

        return {"lap.link": text(self.link), "lap.machine": text(self.machine)}


def _seconds(
    action: Callable[[], object],
    device: torch.device,
    repeats: int = 1,
    combine: Callable[[list[float]], float] = min,
) -> float:
    times = []
    for _ in range(repeats):
        begin = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - begin)
    return combine(times)


def _remembered(name: str, value: float, tolerance: float) -> float:
    key = f"measured-{name}"
    known = json.loads(_cache.read(key) or b"[]")
    for earlier in known:
        if earlier / tolerance <= value <= earlier * tolerance:
            return earlier
    _cache.write(key, json.dumps([*known[1 - _REMEMBERED :], value]).encode())
    return value


def measure_link(control: Control, group: dist.ProcessGroup, device: torch.device) -> None:
    """A collective, which sets `control.link` and `control.burden`."""

    def all_reduce(size: int) -> Callable[[], object]:
        data = torch.zeros(size // 4, dtype=torch.float32, device=device)
        return lambda: dist.all_reduce(data, group=group)

    latency = min(control.gather(_seconds(all_reduce(64), device, 6)))
    # Growing the message also uses up any burst that the link allows.
    size, largest = 1 << 20, (64 if device.type == "cuda" else 16) << 20
    while True:
        send = all_reduce(size)
        if min(control.gather(_seconds(send, device))) >= _PROBE_SECONDS or size == largest:
            break
        size *= 2
    # One rank may finish a message early and pay for it in the next, so only the sum counts.
    busy = time.process_time()
    seconds = _seconds(send, device, _PROBES, sum)
    share = min((time.process_time() - busy) / seconds, 1.0)
    results = control.gather([seconds / _PROBES, share, socket.gethostname()])
    each, shares, hosts = zip(*results)
    moving = max(statistics.mean(each) - latency, statistics.mean(each) / 2)
    control.link = {"latency": latency, "bandwidth": size / moving}
    threads = torch.get_num_threads()
    has_spare_cores = len(os.sched_getaffinity(0)) >= hosts.count(hosts[control.rank]) * (
        threads + 1
    )
    control.burden = 0.0 if device.type == "cuda" or has_spare_cores else max(shares) / threads


def _linear_layer(
    dtype: torch.dtype, device: torch.device, tokens: int, narrow: int, wide: int
) -> Callable[[], object]:
    """Its three products, forward and backward, with a model's transpositions and new outputs."""
    function = Function("probe")
    shapes = (tokens, narrow), (wide, narrow), (tokens, wide)
    x, weight, dy = (function.add_argument(TensorType(shape, dtype)).value for shape in shapes)

    def transposed(matrix: Value) -> Value:
        result = TensorType(matrix.shape[::-1], dtype)
        return function.builder.op1("lap.permute", [matrix], result, {"order": i64_array([1, 0])})

    for left, right in ((x, transposed(weight)), (dy, weight), (transposed(dy), x)):
        result = TensorType([left.shape[0], right.shape[1]], dtype)
        function.add_result(function.builder.op1("lap.matmul", [left, right], result))
    compiled = compile_ir(function.text(), _runtime.target_for(device), "probe")
    inputs = [torch.ones(shape, dtype=dtype, device=device) for shape in shapes]
    return functools.partial(_runtime.Module(compiled.module, device).run, inputs)


@functools.cache
def measure_machine(device: torch.device, threads: int, repeats: int) -> dict[str, float]:
    """Times the matmul library as modules call it, and a pass over memory."""
    if _runtime.emulated():  # Its times mean nothing, so these are roughly a current GPU's.
        return {"flops": 5e13, "half_flops": 6e14, "bandwidth": 2e12, "launch": 5e-6}
    on_gpu = device.type == "cuda"
    sizes = (8192, 2048, 4096) if on_gpu else (1024, 512, 2048)
    data = torch.ones(2, (32 if on_gpu else 4) << 20, dtype=torch.float32, device=device)
    probes = {
        "flops": (6 * math.prod(sizes), _linear_layer(torch.float32, device, *sizes)),
        "half_flops": (6 * math.prod(sizes), _linear_layer(torch.bfloat16, device, *sizes)),
        "bandwidth": (data.nbytes, lambda: data[0].copy_(data[1])),
    }
    # They take turns, so that each starts with cold caches. The first turn only warms up.
    turns = [[_seconds(run, device) for _, run in probes.values()] for _ in range(1 + repeats)]
    times = map(statistics.median, zip(*turns[1:]))
    rates = {name: work / seconds for (name, (work, _)), seconds in zip(probes.items(), times)}
    return {**rates, "launch": 5e-6 if on_gpu else 2e-6}
