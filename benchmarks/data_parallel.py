"""A data-parallel step on two CPU ranks, beside PyTorch's DistributedDataParallel.

scripts/slow-link 2gbit torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    benchmarks/data_parallel.py
"""

import argparse
import contextlib
import copy
import functools
import statistics
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import shiplap
import torch
import torch.distributed as dist
from shiplap._distributed import machine
from timing import (
    forget_peak_memory,
    memory_mib,
    milliseconds,
    print_table,
    require_vectorised_inductor,
)
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel as Stock

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import gpt  # noqa: E402

# Vocabulary, layers, width, heads; then batch and length.
SHAPES = {"alibi": (256, 6, 384, 6, 8, 256), "gpt2": (50257, 12, 768, 12, 2, 256)}
# The embedding, whose gradient is the last to be ready, is over half of this one.
SHAPES["tied"] = 32768, 6, 384, 6, 4, 256
FIXED_BYTES = {"1 MB buckets": 1 << 20, "4 MB buckets": 4 << 20, "25 MB buckets": 25 << 20}
FIXED_BYTES["no overlap"] = 1 << 60
_WARM_UP = 2  # rounds
_SILENT = "Shiplap, no communication"


class Timed(NamedTuple):
    step: float
    idle: float  # wall time less processor time, on the busier rank


def sample(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    around: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> dict[str, list[Timed]]:
    """Each contender's time in each round. Each runs in its own context, which is not timed.

    The order rotates from round to round and changes direction, so that no contender always runs
    first, or always after the same other.
    """
    samples: dict[str, list[Timed]] = {name: [] for name in steps}
    names = list(steps)
    for number in range(_WARM_UP + rounds):
        first = number // 2 % len(names)
        for name in (names[first:] + names[:first])[:: -1 if number % 2 else 1]:
            dist.barrier()
            with around(name):
                wall, busy = time.perf_counter(), time.process_time()
                steps[name]()
                wall, busy = time.perf_counter() - wall, time.process_time() - busy
            worst = torch.tensor([wall, busy - wall], dtype=torch.float64)
            dist.all_reduce(worst, dist.ReduceOp.MAX)
            samples[name].append(Timed(worst[0].item(), max(0, -worst[1].item())))
    return {name: times[_WARM_UP:] for name, times in samples.items()}


def measure(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    around: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> dict[str, Timed]:
    """The medians of `sample`."""
    samples = sample(steps, rounds, around)
    return {name: Timed(*map(statistics.median, zip(*own))) for name, own in samples.items()}


def with_spread(values: Sequence[float], form: str) -> str:
    """The median, and the range of the middle half."""
    low, middle, high = torch.tensor(values).quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


class DelayedAllReduce:
    """Stands in for `dist.all_reduce`, so that each asynchronous one first waits for some seconds.

    It makes a link of high latency where the kernel has no netem. Stock DDP does not call it.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._stock = seconds, dist.all_reduce
        self._link = futures.ThreadPoolExecutor(1)

    def __call__(self, *args: Any, async_op: bool = False, **kwargs: Any) -> Any:
        if not async_op:
            return self._stock(*args, **kwargs)

        def send() -> None:
            time.sleep(self._seconds)
            self._stock(*args, **kwargs)

        sent = self._link.submit(send)
        return types.SimpleNamespace(
            is_completed=sent.done, wait=lambda *_: sent.result(), get_future=lambda: sent
        )


def time_waits(step: Callable[[], object], timeline: str | None) -> float:
    """The median over five steps. The faster rank also waits for the slower, so it is left out."""
    least = []
    for _ in range(5):
        dist.barrier()
        with shiplap.record() as recording:
            step()
        waits = torch.zeros(dist.get_world_size())
        waits[dist.get_rank()] = sum(e.end - e.begin for e in recording.events if e.kind == "wait")
        dist.all_reduce(waits)
        least.append(waits.min().item() / 1e9)
    if timeline and waits.argmin() == dist.get_rank():
        recording.save(timeline, "One step of an ALiBi GPT, on the slower of two CPU ranks")
    return statistics.median(least)


def peak_memory(wrapper: Any, inputs: Sequence[Any], microbatches: int) -> float:
    """MiB, in the third step."""
    for _ in range(3):
        forget_peak_memory()
        wrapper.zero_grad()
        with wrapper.no_sync():
            for _ in range(microbatches - 1):
                wrapper(*inputs).backward()
        wrapper(*inputs).backward()
    return memory_mib("VmHWM")


def with_dense_bias(model: gpt.Gpt, length: int) -> gpt.Gpt:
    """PyTorch cannot train flex_attention on a CPU, so it gets ALiBi as a mask for SDPA."""
    model, positions = copy.deepcopy(model), torch.arange(length)
    distance = positions - positions[:, None]
    slopes = model.get_buffer("blocks.0.attention.slopes")
    bias = (distance * slopes[:, None, None]).masked_fill(distance > 0, -torch.inf)[None]

    def attend(q: Tensor, k: Tensor, v: Tensor, _: Any) -> Tensor:
        return nn.functional.scaled_dot_product_attention(q, k, v, bias)

    for block in model.blocks:
        block.get_submodule("attention").attend = attend  # type: ignore[assignment]
    return model


def regroup(report: Any, model: nn.Module, size: int) -> list[list[str]]:
    """The planned order, in whole gradients. A bucket closes once it has `size` bytes."""
    buckets: list[list[str]] = [[]]
    for name in dict.fromkeys(name for bucket in report.buckets for name in bucket.parameters):
        if sum(model.get_parameter(other).nbytes for other in buckets[-1]) >= size:
            buckets.append([])
        buckets[-1].append(name)
    return buckets


def follow(buckets: list[list[str]], first_step: Callable[[], object]) -> None:
    """Takes a wrapper's first step, in which it gets these buckets in the place of a plan."""
    wanted = {"buckets": [{"parameters": names, "others_after": 0} for names in buckets]}
    given = lambda graphs, costs, _: (graphs.lay_out(costs, following=wanted), costs)
    with mock.patch("shiplap._ddp.state.stable_layout", given):
        first_step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="alibi")
    parser.add_argument("--peers", choices=["stock", "fixed-buckets"], default="stock")
    parser.add_argument("--rounds", type=int, default=19)
    parser.add_argument("--latency", type=float, default=0, help="ms to add to each all-reduce")
    parser.add_argument("--timeline", help="where to save one of Shiplap's steps, as SVG or JSON")
    parser.add_argument("--memory", choices=["shiplap", "stock"], help="only that one's peak")
    parser.add_argument("--microbatches", type=int, default=1, help="in a step of --memory")
    options = parser.parse_args()
    if options.latency:
        if options.peers == "stock":
            parser.error("--latency needs --peers fixed-buckets: it cannot delay stock DDP")
        dist.all_reduce = DelayedAllReduce(options.latency / 1e3)  # type: ignore[assignment]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    *sizes, batch, length = SHAPES[options.shape]
    model = gpt.Gpt(*sizes)
    inputs = (*torch.randint(sizes[0], (2, batch, length)), gpt.causal_mask(length, "cpu"))

    def step(wrapper: Any, context: Any = contextlib.nullcontext) -> None:
        wrapper.zero_grad()
        with context():
            wrapper(*inputs).backward()

    if options.memory:
        if options.memory == "stock":
            wrapper: Any = Stock(with_dense_bias(model, length), gradient_as_bucket_view=True)
            del model
        else:
            wrapper = shiplap.DistributedDataParallel(model)
        peaks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(peaks, peak_memory(wrapper, inputs, options.microbatches))
        if dist.get_rank() == 0:
            print_table(
                ("Rank", "Peak memory"), [(r, f"{p:,.0f} MiB") for r, p in enumerate(peaks)]
            )
        return dist.destroy_process_group()

    ours = shiplap.DistributedDataParallel(copy.deepcopy(model))
    steps = {"Shiplap": functools.partial(step, ours)}
    step(ours)
    report, predictions = functools.cache(lambda: shiplap.explain(ours, *inputs)), []
    if options.peers == "stock":
        require_vectorised_inductor()
        plain = functools.partial(with_dense_bias, model, length)
        unsplit = functools.partial(torch._dynamo.config.patch, optimize_ddp=False)
        # With the same arguments, the two would share Dynamo's graphs.
        whole = torch.compile(Stock(plain()), dynamic=False)
        steps["Inductor, optimize_ddp=False"] = functools.partial(step, whole, unsplit)
        steps["Inductor, defaults"] = functools.partial(step, torch.compile(Stock(plain())))
        steps["Eager, defaults"] = functools.partial(step, Stock(plain()))
        steps["Eager, 2 MB buckets"] = functools.partial(step, Stock(plain(), bucket_cap_mb=2))
    else:
        for name, size in FIXED_BYTES.items():
            fixed = shiplap.DistributedDataParallel(copy.deepcopy(model))
            steps[f"Shiplap's kernels, {name}"] = its_step = functools.partial(step, fixed)
            follow(regroup(report(), model, size), its_step)
    steps[_SILENT] = functools.partial(step, ours, ours.no_sync)
    gradients = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    steps["all-reduce"] = lambda: dist.all_reduce(gradients, async_op=True).wait()

    def predict() -> None:
        """A shared machine's speed drifts, so the cost model times it anew in each round."""
        machine._measure_cpu.cache_clear()
        predictions.append(report().predict().step)
        steps[_SILENT]()  # Predicting frees memory, which the next contender would fault in again.

    times = sample({**steps, "model": predict}, options.rounds)
    del times["model"]
    waited = time_waits(steps["Shiplap"], options.timeline)
    if dist.get_rank() == 0:
        transfer = statistics.median(t.step for t in times.pop("all-reduce"))
        own, silent = times["Shiplap"], times[_SILENT]
        rows = [
            (
                name,
                milliseconds(statistics.median(t.step for t in each)),
                with_spread([t.step / o.step for t, o in zip(each, own)], ".2f"),
                with_spread(
                    [1 - (t.idle - s.idle) / transfer for t, s in zip(each, silent)], ".0%"
                ),
            )
            for name, each in times.items()
        ]
        print_table(("System", "Step", "Against Shiplap", "Hidden, net"), rows)
        print("\nBoth figures pair the steps of one round. The middle half is in brackets.", end="")
        print(f"\nThe all-reduce alone takes {milliseconds(transfer)}.")
        print(f"Shiplap's slower rank waits {milliseconds(waited)} for buckets and its peer.")
        errors = [seconds / t.step - 1 for seconds, t in zip(predictions[_WARM_UP:], own)]
        print(
            f"The cost model's error is {statistics.median(errors):+.0%}, "
            f"and from {min(errors):+.0%} to {max(errors):+.0%} in single rounds."
        )
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
