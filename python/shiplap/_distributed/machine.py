"""Measures a device, for the compiler's cost model."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

from .. import _runtime
from .._ir import Function, TensorType, Value, i64_array
from .._programs.compiler_process import compile_probe

# How many times each probe is repeated.
FOR_A_PLAN, FOR_A_PREDICTION = 3, 15
# With cuBLASLt's workspace, a GPU's probes then need under 100 MiB.
_GPU_SIDES = {torch.float32: 2048, torch.bfloat16: 2816}
_GPU_PIECES, _GPU_PIECE_BYTES = 6, 16 << 20
# Work that takes this long hides the cost of launching and waiting for it.
_GPU_SECONDS = 0.004


def seconds(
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


def measure(device: torch.device, repeats: int = FOR_A_PLAN) -> dict[str, float]:
    """The entries of `lap.machine`. A process measures them once."""
    if device.type == "cuda":
        return _measure_gpu(device, repeats)
    return _measure_cpu(torch.get_num_threads(), repeats)


def _linear_layer(
    dtype: torch.dtype, device: torch.device, tokens: int, narrow: int, wide: int
) -> Callable[[], object]:
    """Gives a call that runs a linear layer's three matmuls, forward and backward."""
    function = Function("probe")
    shapes = (tokens, narrow), (wide, narrow), (tokens, wide)
    x, weight, dy = (function.add_argument(TensorType(shape, dtype)).value for shape in shapes)

    def transposed(matrix: Value) -> Value:
        result = TensorType(matrix.shape[::-1], dtype)
        return function.builder.op1("lap.permute", [matrix], result, {"order": i64_array([1, 0])})

    for left, right in ((x, transposed(weight)), (dy, weight), (transposed(dy), x)):
        result = TensorType([left.shape[0], right.shape[1]], dtype)
        function.add_result(function.builder.op1("lap.matmul", [left, right], result))
    compiled = compile_probe(function.text(), _runtime.target_for(device))
    ones = {shape: torch.ones(shape, dtype=dtype, device=device) for shape in set(shapes)}
    inputs = [ones[shape] for shape in shapes]
    return functools.partial(_runtime.Module(compiled.module, device).run, inputs)


@functools.cache
def _measure_cpu(threads: int, repeats: int) -> dict[str, float]:
    device, sizes = torch.device("cpu"), (1024, 512, 2048)
    data = torch.ones(2, 4 << 20, dtype=torch.float32, device=device)
    probes = {
        "flops": (6 * math.prod(sizes), _linear_layer(torch.float32, device, *sizes)),
        "half_flops": (6 * math.prod(sizes), _linear_layer(torch.bfloat16, device, *sizes)),
        "bandwidth": (data.nbytes, lambda: data[0].copy_(data[1])),
    }
    # They take turns, so that each starts with cold caches. The first turn only warms up.
    turns = [[seconds(run, device) for _, run in probes.values()] for _ in range(1 + repeats)]
    times = map(statistics.median, zip(*turns[1:]))
    rates = {name: work / taken for (name, (work, _)), taken in zip(probes.items(), times)}
    return {**rates, "launch": 2e-6}


@functools.cache
def _measure_gpu(device: torch.device, repeats: int) -> dict[str, float]:
    """One probe at a time holds memory, and PyTorch's cache keeps none of it."""

    def steady(action: Callable[[], object], once: float) -> float:
        count = math.ceil(_GPU_SECONDS / once)

        def queue() -> None:
            for _ in range(count):
                action()

        return seconds(queue, device, repeats, statistics.median) / count

    def flops(dtype: torch.dtype, side: int = 128) -> float:
        """The products grow until they take long enough, or have all the memory that they may."""
        torch.cuda.empty_cache()
        run = _linear_layer(dtype, device, side, side, side)
        once = seconds(run, device, 3)
        if once >= _GPU_SECONDS or side == _GPU_SIDES[dtype]:
            return 6 * side**3 / steady(run, once)
        del run
        return flops(dtype, min(2 * side, _GPU_SIDES[dtype]))

    def bandwidth() -> float:
        """The pieces together are larger than an H100's cache."""
        torch.cuda.empty_cache()
        count = _GPU_PIECE_BYTES // 4
        pieces = [torch.ones(count, dtype=torch.float32, device=device) for _ in range(_GPU_PIECES)]
        sweep = lambda: [piece.neg_() for piece in pieces]
        return 2 * _GPU_PIECES * _GPU_PIECE_BYTES / steady(sweep, seconds(sweep, device, 2))

    rates = {"flops": flops(torch.float32), "half_flops": flops(torch.bfloat16)}
    rates.update(bandwidth=bandwidth(), launch=5e-6)
    torch.cuda.empty_cache()
    return rates
