"""One sequence over several CPU ranks, beside one rank and beside two methods written by hand.

scripts/slow-link 2gbit torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 \
    benchmarks/context_parallel.py
"""

import argparse
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import shiplap
import torch
import torch.distributed as dist
from context_peers import exchange_heads, flex_kernel, gather_keys, mask_of, sdpa_kernel
from data_parallel import gpt, measure
from shiplap._runtime import memory
from timing import milliseconds, print_table
from torch import Tensor, nn

ALONE, OURS = "One rank", "context_group"
PEERS = {
    "Gathered keys, Shiplap's kernels": (gather_keys, flex_kernel),
    "Ulysses, Shiplap's kernels": (exchange_heads, flex_kernel),
    "Gathered keys, stock": (gather_keys, sdpa_kernel),
    "Ulysses, stock": (exchange_heads, sdpa_kernel),
}
VOCABULARY = 1024


def draw_documents(length: int, seed: int) -> list[int]:
    """Their ends. Lengths are log-normal, with a median of 2,048 and a sigma of 1.2."""
    lengths = (
        2048 * (1.2 * torch.randn(length, generator=torch.Generator().manual_seed(seed))).exp()
    )
    return [*(end for end in lengths.ceil().cumsum(0).long().tolist() if end < length), length]


def make(name: str, model: nn.Module, batch: Tensor, ends: Sequence[int]) -> Callable[[], Any]:
    """A step, which gives this rank's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if name in (ALONE, OURS):
        own = dist.new_subgroups(1)[0]
        groups = {"process_group": own} if name == ALONE else {"context_group": dist.group.WORLD}
        step = shiplap.TrainingStep(model, optimizer, strict=True, **groups)  # type: ignore
        return functools.partial(step, *batch, mask_of(ends, range(ends[-1])))
    spread, kernel = PEERS[name]
    tokens, targets = batch[..., spread(model, ends, kernel)]
    library: Any = nn.parallel if kernel is sdpa_kernel else shiplap
    wrapper = library.DistributedDataParallel(model)

    def run() -> Tensor:
        loss = wrapper(tokens, targets, None)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


def compare(model: nn.Module, batch: Tensor, ends: Sequence[int], options: Any) -> list[str]:
    steps = {name: make(name, copy.deepcopy(model), batch, ends) for name in options.systems}
    losses: dict[str, list[Tensor]] = {name: [] for name in steps}

    def run(name: str) -> None:
        if name != ALONE or dist.get_rank() == 0:  # The other cores stay idle.
            losses[name].append(steps[name]())

    times = measure({name: functools.partial(run, name) for name in steps}, options.rounds)
    for name in steps.keys() - {ALONE}:
        dist.all_reduce(mean := torch.stack(losses[name]) / dist.get_world_size())
        if losses[ALONE]:
            torch.testing.assert_close(mean, torch.stack(losses[ALONE]), rtol=1e-3, atol=0)
    ideal = times[ALONE].step / dist.get_world_size()
    share = lambda name: "" if name == ALONE else f", {ideal / times[name].step:.0%}"
    return [milliseconds(times[name].step) + share(name) for name in steps]


def count_activations(name: str, model: nn.Module, batch: Tensor) -> int:
    """The bytes of the largest workspace, which has the gradients too."""
    memory.cpu_workspace.shelf.kept = None
    step = make(name, copy.deepcopy(model), batch, [batch.shape[-1]])
    step()
    dist.all_reduce(most := torch.tensor(len(memory.cpu_workspace.shelf.kept)), dist.ReduceOp.MAX)  # type: ignore
    return int(most)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0], help="of the documents")
    parser.add_argument("--memory", action="store_true", help="only the activations")
    options = parser.parse_args()
    options.systems, length = [ALONE, OURS, *options.peers], options.length
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    model = gpt.Gpt(VOCABULARY, options.layers, options.width, options.width // 64)
    batch = torch.randint(VOCABULARY, (2, 1, length))
    if options.memory:
        alone, ours = (count_activations(name, model, batch) for name in (ALONE, OURS))
        heading: Sequence[str] = "One rank", "The fullest of all", "Share"
        rows: Any = [(f"{alone >> 20:,} MiB", f"{ours >> 20:,} MiB", f"{ours / alone:.2f}")]
    else:
        masks = {f"Documents, seed {seed}": draw_documents(length, seed) for seed in options.seeds}
        masks = {"Causal": [length], **masks}
        columns = [compare(model, batch, ends, options) for ends in masks.values()]
        heading, rows = (
            ("Step, and share of the ideal speed", *masks),
            zip(options.systems, *columns),
        )
    if dist.get_rank() == 0:
        print_table(heading, list(rows))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
