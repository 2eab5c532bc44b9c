"""Counts each rank's pairs and bytes for one attention over many ranks, in one process.

Each rank's module really runs. Its queries are zero, so a row's sum counts the keys that it keeps.
"""

import argparse
import statistics
from typing import Any

import torch
from shiplap import _runtime
from shiplap._programs.compiler_process import compile_ir
from timing import print_table

PROGRAM = """
!heads = tensor<1x1x?x8xf32, #lap.sizes<s0>>
!rows = tensor<1x1x?xf32, #lap.sizes<s0>>
func.func @count(%x: !heads) -> !rows attributes {
    lap.symbols = array<i64: 65536, 0>, lap.context = "context",
    lap.groups = [#lap.group<"context", size = <RANKS>, rank = <s1>>]} {
  %out, %max, %log = lap.attention %x, %x, %x scale 1.0
      : (!heads, !heads, !heads) -> (!heads, !rows, !rows)
  mask {
  ^bb0(%b: index, %h: index, %i: index, %j: index):
    %window = arith.constant WINDOW : index
    %distance = arith.subi %i, %j : index
    %past = arith.cmpi sge, %i, %j : index
    %near = arith.cmpi slt, %distance, %window : index
    %keep = arith.andi %past, %near : i1
    lap.yield %keep : i1
  }
  return %log : !rows
}
"""


class Counter:
    """Stands for the other ranks, whose keys are zero too."""

    handle, started = None, 0

    def __init__(self) -> None:
        self.received = self.pairs = 0.0

    def start(self, collective: Any) -> None:
        if collective.name in ("keys", "values"):
            self.received += collective.output.nbytes
        else:  # The gather of the result, in which a rank sends its rows to each.
            own = collective.input[: collective.input_splits[0]]
            self.pairs = own.double().exp().round().sum().item()
        collective.output.zero_()

    def wait(self, started: None) -> None:
        pass


def count(ranks: int, length: int, window: int) -> tuple[float, float, float]:
    """All the pairs, the busiest rank's over the mean, and the bytes over a full gather's."""
    text = PROGRAM.replace("RANKS", str(ranks)).replace("WINDOW", str(window))
    module = _runtime.Module(compile_ir(text, "cpu", "counts").module)
    x, counters = torch.zeros(1, 1, length, 8), [Counter() for _ in range(ranks)]
    for rank, counter in enumerate(counters):
        module.run([x], [length, rank], communicators={"context": counter})
    pairs = [counter.pairs for counter in counters]
    sent = sum(counter.received for counter in counters) / (2 * (ranks - 1) * x.nbytes)
    return sum(pairs), max(pairs) / statistics.mean(pairs), sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--length", type=int, default=65536)
    options = parser.parse_args()
    rows = []
    for name, window in (("Causal", options.length), ("Window of 1,024", 1024)):
        _, busiest, sent = count(options.ranks, options.length, window)
        rows.append((name, f"{busiest:.3f}", f"{sent:.1%}"))
    print_table(("Mask", "Busiest rank's pairs over the mean", "Bytes over a full gather's"), rows)


if __name__ == "__main__":
    main()
