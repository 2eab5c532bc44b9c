"""A whole step with AdamW on CPU ranks, beside PyTorch's ways to do it.

scripts/slow-link 1gbit torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    benchmarks/training_step.py
"""

import argparse
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import shiplap
import torch
import torch.distributed as dist
from data_parallel import SHAPES, gpt, measure, with_dense_bias
from timing import forget_peak_memory, memory_mib, milliseconds, print_table
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel as Stock

OVERLAPPED, ALONE = "TrainingStep, overlap_gather", "The compute alone"
FORWARD, LINK = "Its forward pass", "The link alone"
OURS: dict[str, dict[str, Any]] = {
    OVERLAPPED: {"shard": True, "overlap_gather": True},
    "TrainingStep, shard": {"shard": True},
    "TrainingStep": {},
}
PEERS = ["Shiplap's wrapper", "Stock DDP", "ZeroRedundancyOptimizer", "FSDP2"]


def make(name: str, model: Any, clip: float | None, length: int) -> tuple[Any, Any]:
    """The step, and the optimizer that has this rank's state."""
    adamw = functools.partial(torch.optim.AdamW, fused=True)
    if name in (*OURS, ALONE):
        options = OURS[name] if name in OURS else {"process_group": dist.new_subgroups(1)[0]}
        own = adamw(model.parameters())
        return shiplap.TrainingStep(model, own, max_grad_norm=clip, **options), own
    if name == PEERS[0]:
        model = shiplap.DistributedDataParallel(model)
    elif name == "FSDP2":
        model, mesh = (
            with_dense_bias(model, length),
            init_device_mesh("cpu", (dist.get_world_size(),)),
        )
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=False)
    else:
        model = Stock(with_dense_bias(model, length), bucket_cap_mb=2, gradient_as_bucket_view=True)
    optimizer: Any
    if name == "ZeroRedundancyOptimizer":
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, parameters_as_bucket_view=True, fused=True
        )
    else:
        optimizer = adamw(model.parameters())

    def step(*inputs: Any) -> None:
        model(*inputs).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()

    return step, getattr(optimizer, "optim", optimizer)


def report_memory(step: Callable[..., object], optimizer: Any, inputs: Sequence[Any]) -> None:
    for _ in range(3):
        forget_peak_memory()
        step(*inputs)
    tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
    held = sum((t.to_local() if isinstance(t, DTensor) else t).nbytes for t in tensors)
    rows: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(rows, (held, memory_mib("VmHWM")))
    if dist.get_rank() == 0:
        total = sum(held for held, _ in rows)
        table = [(f"{held / total:.3f}", f"{peak:,.0f} MiB") for held, peak in rows]
        print_table(("A rank's share of the state", "Its peak memory"), table)


def time_update(step: Callable[[], object]) -> float:
    """The kernels that follow the last gradient."""
    with shiplap.record() as recording:
        step()
    first = min(e.begin for e in recording.events if e.name.startswith(("count_", "gradient_norm")))
    return (max(event.end for event in recording.events) - first) / 1e9


def floor_of(times: dict[str, float], update: float) -> float:
    """The gathers can hide only behind the forward pass, and the reduce-scatters only behind the
    backward pass. Each is half of an all-reduce. The ranks share the update."""
    forward, half = times[FORWARD], times[LINK] / 2
    backward = times[ALONE] - forward - update
    return max(forward, half) + max(backward, half) + update / dist.get_world_size()


def compare(model: nn.Module, inputs: Sequence[Any], options: argparse.Namespace) -> None:
    length = inputs[0].shape[1]
    made = {n: make(n, copy.deepcopy(model), options.clip, length)[0] for n in options.systems}
    steps = {name: functools.partial(step, *inputs) for name, step in made.items()}
    gradients = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    steps[LINK] = functools.partial(dist.all_reduce, gradients)

    if ALONE in made:
        steps[FORWARD] = functools.partial(shiplap.compile(copy.deepcopy(model)), *inputs)

    @contextlib.contextmanager
    def steady(name: str) -> Iterator[None]:
        """Such a step begins while the last one's gathers travel."""
        if name == OVERLAPPED:
            steps[name]()
        yield
        if name == OVERLAPPED:
            made[name].finish()

    times = {name: timed.step for name, timed in measure(steps, options.rounds, steady).items()}
    predicted = {n: shiplap.explain(made[n], *inputs).predict().step for n in OURS if n in made}
    limit = floor_of(times, time_update(steps[ALONE])) if ALONE in made else times[LINK]
    times["The floor"] = limit
    if dist.get_rank() == 0:
        error = lambda name: f"{predicted[name] / times[name] - 1:+.0%}" if name in OURS else ""
        rows = [(n, milliseconds(t), f"{t / limit:.2f}", error(n)) for n, t in times.items()]
        print_table(("System", "Step", "Against the floor", "Cost model's error"), rows)


def main() -> None:
    systems = [*OURS, *PEERS, ALONE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--clip", type=float, help="the most that the gradients' norm may be")
    parser.add_argument("--memory", choices=systems, help="only that one's state and peak")
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    *sizes, batch, length = SHAPES["alibi"]
    inputs = (*torch.randint(sizes[0], (2, batch, length)), gpt.causal_mask(length, "cpu"))
    if options.memory:
        report_memory(*make(options.memory, gpt.Gpt(*sizes), options.clip, length), inputs)
    else:
        compare(gpt.Gpt(*sizes), inputs, options)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
