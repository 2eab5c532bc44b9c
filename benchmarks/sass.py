"""Counts the instructions in the main loops of attention's kernels. It needs no GPU.

A count is what one warp issues for a tile that the mask keeps whole: the shortest way round the
loop that has all the tensor-core instructions.
"""

import argparse
import heapq
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import shiplap
import torch
from timing import print_table
from torch.nn.attention.flex_attention import create_block_mask

PTXAS = Path(__file__).parents[1] / ".venv/cuda/bin/ptxas"
LENGTH, HEADS = 1024, 2
VARIANTS = "causal", "alibi", "softcap", "dropout"


class Instruction(NamedTuple):
    is_conditional: bool
    name: str
    target: int | None  # of a branch


def attention(variant: str) -> Callable[..., Any]:
    slopes = torch.tensor([0.25, 0.03125])
    score = {
        "alibi": lambda s, b, h, i, j: s + (j - i) * slopes[h],
        "softcap": lambda s, b, h, i, j: 20 * torch.tanh(s / 20),
    }.get(variant)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, LENGTH, LENGTH, "cpu")
    rate = 0.1 * (variant == "dropout")
    return lambda *qkv: shiplap.flex_attention(*qkv, score, mask, dropout_p=rate)


def disassemble(variant: str, width: int, dtype: torch.dtype, target: str) -> str:
    torch.compiler.reset()
    inputs = [torch.zeros(2, HEADS, LENGTH, width, dtype=dtype).requires_grad_() for _ in "qkv"]
    with mock.patch.dict(os.environ, SHIPLAP_TARGET=target):
        graphs = shiplap.explain(attention(variant), *inputs).ir.split("// -----")
    compiler = Path(shiplap.__file__).parent / "_native/bin/shiplap-compile"
    nvdisasm = metadata.distribution("nvidia-cuda-nvdisasm").locate_file("nvidia/cu13/bin/nvdisasm")
    text = ""
    with tempfile.TemporaryDirectory() as folder:
        module, ptx, cubin = (f"{folder}/kernels.{end}" for end in ("slap", "ptx", "cubin"))
        for graph in graphs:
            options = ["-o", module, "--emit-code", ptx]
            subprocess.run([compiler, *options], input=graph, text=True, check=True)
            subprocess.run([PTXAS, "-arch", target, ptx, "-o", cubin], check=True)
            text += subprocess.check_output([str(nvdisasm), "-c", cubin], text=True)
    return text


def parse(sass: str, suffix: str) -> list[Instruction]:
    """The kernel whose name ends so."""
    sections = re.split(r"\.section\s+", sass)
    body = next(section for section in sections if re.match(rf"\S*{suffix},", section))
    labels, lines = dict[str, int](), list[str]()
    for label, line in re.findall(r"^(\.L_\w+):|/\*[0-9a-f]+\*/\s+(.*?);", body, re.MULTILINE):
        if label:
            labels[label] = len(lines)
        else:
            lines.append(line)

    def read(line: str) -> Instruction:
        name = line.split()[line.startswith("@")].split(".")[0]
        label = re.search(r"`\((\.L_\w+)\)", line) if name == "BRA" else None
        return Instruction(
            "@" in line or "," in line and bool(label), name, label and labels[label[1]]
        )

    return list(map(read, lines))


def count_main_loop(code: list[Instruction]) -> int:
    """Of the cycles that go through a tile's exponentials and matmuls, the shortest."""
    is_matmul = [instruction.name in ("HGMMA", "HMMA") for instruction in code]

    def following(at: int) -> list[int]:
        conditional, name, target = code[at]
        goes_on = at + 1 < len(code) and (conditional or name not in ("BRA", "EXIT"))
        return [at + 1] * goes_on + ([] if target is None else [target])

    def shortest(start: int) -> tuple[int, int]:
        """The most matmuls on a cycle from `start` with one backward jump, and its least length."""
        best, queue, seen = (0, 0), [(0, start, 0, False)], set()
        while queue:
            length, at, matmuls, has_turned = heapq.heappop(queue)
            if has_turned and at == start and matmuls > best[0]:
                best = matmuls, length
            if (has_turned and at >= start) or (at, matmuls, has_turned) in seen:
                continue
            seen.add((at, matmuls, has_turned))
            for to in following(at):
                if to > at or not has_turned:
                    step = length + 1, to, matmuls + is_matmul[at], has_turned or to <= at
                    heapq.heappush(queue, step)
        return best

    heads = {target for at, (_, _, target) in enumerate(code) if target is not None and target < at}
    cycles = [shortest(head) for head in heads]
    return min(length for matmuls, length in cycles if matmuls)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for variant in VARIANTS:
        kernels = [disassemble(variant, width, torch.bfloat16, "sm_90a") for width in (64, 128)]
        ends = "_forward", "_keys"
        rows.append([variant, *(count_main_loop(parse(k, end)) for end in ends for k in kernels)])
    print_table(("Counted, sm_90a", "Forward, 64", "128", "Backward, 64", "128"), rows)


if __name__ == "__main__":
    main()
