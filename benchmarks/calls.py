"""What a call costs when it has almost nothing to compute, beside eager PyTorch and Inductor."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import shiplap
import torch
from timing import interleaved, print_table, require_vectorised_inductor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

CALLS, ROUNDS = 50, 101
PEERS = "Eager", "Inductor"
Job = tuple[Callable[..., Any], Callable[..., Any], list[Tensor]]


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v)


def with_bias(flex: Callable[..., Any]) -> Callable[..., Any]:
    def bias(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score + (j - i)

    return lambda q, k, v: flex(q, k, v, bias)


def jobs() -> dict[str, Job]:
    """What the peers run, what Shiplap runs, and the arguments."""
    model = nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
    activate = lambda x: x.relu() + 1
    x = torch.randn(8, 16, requires_grad=True)
    qkv = [torch.randn(2, 2, 4, 16, requires_grad=True) for _ in range(3)]
    return {
        "`compile` of a function": (activate, shiplap.compile(activate), [x]),
        "`compile` of a model": (model, shiplap.compile(model), [x]),
        "The backend": (model, torch.compile(model, backend="shiplap"), [x]),
        "`scaled_dot_product_attention`": (attend, shiplap.scaled_dot_product_attention, qkv),
        "`flex_attention`": (with_bias(flex_attention), with_bias(shiplap.flex_attention), qkv),
    }


def repeated(function: Callable[..., Any], args: list[Tensor], backward: bool) -> Any:
    gradient = torch.ones_like(args[0])

    def calls() -> None:
        with torch.set_grad_enabled(backward):
            for _ in range(CALLS):
                result = function(*args)
                if backward:
                    result.backward(gradient)

    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    require_vectorised_inductor()
    torch.set_num_threads(1)
    rows = []
    for name, (plain, ours, args) in jobs().items():
        systems = {"Eager": plain, "Inductor": torch.compile(plain), "Shiplap": ours}
        # On a CPU, stock flex attention has no backward pass, and refuses what would need one.
        trains = "flex" not in name
        args = args if trains else [x.detach() for x in args]
        for backward in (False, True)[: 1 + trains]:
            runs = {system: repeated(each, args, backward) for system, each in systems.items()}
            times = (f"{1e6 * s / CALLS:.1f} µs" for s in interleaved(runs, ROUNDS, clock).values())
            rows.append((name, "With backward" if backward else "Forward", *times))
    print_table(("Interface", "Work", *PEERS, "Shiplap"), rows)


if __name__ == "__main__":
    main()
