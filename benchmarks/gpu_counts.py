"""The memory traffic and launches of real-size models on an H100, beside Inductor's.

It needs no GPU: it traces fake CUDA tensors under the emulator, and runs nothing. Bytes and
launches are counted, and times are modelled. It also times the references with which a
first run checks its kernels. With a GPU it runs gpt2_gpu.py, which measures.
"""

import argparse
import contextlib
import functools
import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import shiplap
import torch
import transformers
from shiplap._programs import program
from shiplap._programs.trials import samples
from shiplap._programs.trials.trial import Trial, read_trials
from timing import milliseconds, print_table
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, graph
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama as llama

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "examples"))
import gpt  # noqa: E402

BATCH, LENGTH = 16, 1024
PROCESSORS = 132
Case = tuple[Callable[..., Any], Sequence[Any]]


class Count(NamedTuple):
    """Of the kernels that are neither matmuls nor attention."""

    megabytes: float
    launches: int


def tokens() -> torch.Tensor:
    return torch.zeros(BATCH, LENGTH, dtype=torch.long)


class CausalAttention(gpt.Attention):
    def attend(self, q: Any, k: Any, v: Any, mask: Any) -> torch.Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def plain_gpt2(layers: int) -> Case:
    with mock.patch.object(gpt, "Attention", CausalAttention):
        return gpt.Gpt(50257, layers, 768, 12), (tokens(), tokens(), None)


def hugging_face_gpt2(layers: int) -> Case:
    settings = transformers.GPT2Config(n_layer=layers, use_cache=False)
    blocks = transformers.models.gpt2.modeling_gpt2.GPT2Block
    settings._attn_implementation = "sdpa"
    model = nn.Sequential(*(blocks(settings, index) for index in range(layers)))
    return model, (torch.zeros(BATCH, LENGTH, 768, requires_grad=True),)


def llama_block() -> Case:
    settings = transformers.LlamaConfig(intermediate_size=14336, num_key_value_heads=8)
    settings._attn_implementation = "sdpa"
    layer = llama.LlamaDecoderLayer(settings, 0)
    x, angles = torch.zeros(BATCH, LENGTH, 4096, requires_grad=True), torch.zeros(1, LENGTH, 128)
    return lambda x, *turn: layer(x, position_embeddings=turn), (x, angles.cos(), angles.sin())


def explain(case: Case) -> Any:
    report = shiplap.explain(case[0], *case[1])
    assert not report.fallbacks and not report.graph_breaks, report
    return report


def count_shiplap(case: Case) -> Count:
    kernels = [k for k in explain(case).kernels if not k.name.startswith(("matmul", "attention"))]
    return Count(sum(kernel.bytes for kernel in kernels) / 1e6, len(kernels))


def flash_attention(q: Any, k: Any, v: Any, dropout_p: float = 0.0, **_: Any) -> torch.Tensor:
    """The op that SDPA picks on a real card."""
    q, k, v = (tensor.to(torch.bfloat16) for tensor in (q, k, v))
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, True)[0]


def count_inductor(case: Case) -> Count:
    """Inductor's own counts, once it has fused its loops. No Triton is compiled."""
    sizes: list[int] = []

    class Counted(BaseException):
        """Inductor would wrap an Exception in its own."""

    def count(lowering: Any) -> None:
        lowering.init_wrapper_code()
        lowering._update_scheduler()
        loops = (node for node in lowering.scheduler.nodes if not node.is_extern())
        sizes.extend(filter(None, (node.get_read_write_buffers_sizes() for node in loops)))
        raise Counted

    def stop(*_: Any) -> None:
        raise Counted

    def schedule(*args: Any, **options: Any) -> Any:
        with contextlib.suppress(Counted):
            compile_fx.compile_fx_inner(*args, **options)
        return make_boxed_func(stop)

    def backend(module: Any, inputs: Any) -> Any:
        return compile_fx.compile_fx(module, inputs, inner_compile=schedule)

    with (
        config.patch(shape_padding=False, force_disable_caches=True),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        mock.patch.object(graph.GraphLowering, "compile_to_module", count),
        mock.patch.object(F, "scaled_dot_product_attention", flash_attention),
    ):
        try:
            torch.compile(case[0], backend=backend, dynamic=False, fullgraph=True)(*case[1])
        except Counted:
            return Count(sum(sizes) / 1e6, len(sizes))
    raise AssertionError("Inductor ran the model")


def measure(count: Callable[[Case], Any], make: Callable[..., Case], *args: Any) -> Any:
    torch.compiler.reset()
    with FakeTensorMode(), torch.device("cuda"):
        case = make(*args)
    with torch.autocast("cuda", torch.bfloat16):
        return count(case)


def one_more_block(count: Callable[[Case], Count], make: Callable[[int], Case]) -> Count:
    two, three = measure(count, make, 2), measure(count, make, 3)
    return Count(three.megabytes - two.megabytes, three.launches - two.launches)


ROWS: dict[str, Callable[[Any], Count]] = {
    "A GPT-2 block": lambda count: one_more_block(count, plain_gpt2),
    "A block of Hugging Face's GPT-2, with dropout": lambda count: one_more_block(
        count, hugging_face_gpt2
    ),
    "A Llama block of width 4096": lambda count: measure(count, llama_block),
    "GPT-2 with 12 blocks and its loss": lambda count: measure(count, plain_gpt2, 12),
}


class Op(NamedTuple):
    function: Callable[[torch.Tensor], Any]
    shape: tuple[int, int]
    #: The fewest operations for each element that give the result. A sort's are comparisons.
    least_work: float


def comparisons(length: int) -> float:
    return math.lgamma(length + 1) / math.log(2) / length


OPS = {
    "Sort": Op(lambda x: x.sort(), (16384, 256), comparisons(256)),
    "Sort, one row": Op(lambda x: x.sort(), (1, 1 << 20), comparisons(1 << 20)),
    "Top 50": Op(lambda x: x.topk(50), (64, 128_256), 1),
    "Top 8": Op(lambda x: x.topk(8), (16384, 64), 1),
    "`cumsum` of rows": Op(lambda x: x.cumsum(1), (16384, 4096), 1),
    "`cumsum` of one row": Op(lambda x: x.cumsum(1), (1, 1 << 24), 1),
    "`cumsum` of columns": Op(lambda x: x.cumsum(0), (16384, 4096), 1),
    "Layer norm": Op(lambda x: F.layer_norm(x, (4096,)), (16384, 4096), 5),
    "RMS norm": Op(lambda x: F.rms_norm(x, (128,)), (1 << 19, 128), 3),
    "Softmax": Op(lambda x: x.softmax(1), (16384, 4096), 5),
    "Transpose": Op(lambda x: x.t().contiguous(), (16384, 4096), 0),
}


def count_op(op: Op) -> list[str]:
    """Forward, in fp32. The least traffic reads the input once, and writes the results."""

    def make() -> Case:
        return op.function, (torch.zeros(op.shape),)

    x = torch.zeros(op.shape, device="meta")
    least = sum(tensor.nbytes for tensor in (x, *tree_leaves(op.function(x))))
    kernels = [kernel for kernel in measure(explain, make).kernels if kernel.bytes]
    theirs = measure(count_inductor, make)
    return [
        "{:,} × {:,}".format(*op.shape),
        f"{sum(kernel.bytes for kernel in kernels) / 1e6:,.1f} MB",
        f"{theirs.megabytes:,.1f} MB" if theirs.launches else "Calls PyTorch",
        f"{least / 1e6:,.1f} MB",
        f"{sum(kernel.flops for kernel in kernels) / x.numel():.1f}",
        f"{op.least_work:.1f}",
        str(len(kernels)),
    ]


def print_ops() -> None:
    heading = "Counted", "Shape", "Bytes", "Inductor's", "Least", "Work", "Least", "Launches"
    print_table(heading, [(name, *count_op(op)) for name, op in OPS.items()])


def cpu_seconds() -> float:
    """Of all threads, and of the compiler's processes."""
    return sum(os.times()[:4])


def time_references(make: Callable[..., Case], *args: Any) -> tuple[int, str]:
    """How many checks a first run makes, and the CPU time of their references with no cache."""
    trials: dict[str, Trial] = {}

    def note(report: Any, _: torch.device, *rest: Any) -> dict[int, Any]:
        trials.update({repr(t.checked_code): t for t in read_trials(report, *rest).values()})
        return {}

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, SHIPLAP_CHECK_KERNELS="1", SHIPLAP_CACHE_DIR=cache),
        mock.patch.object(program, "choose_kernels", note),
    ):
        measure(explain, make, *args)
        started = cpu_seconds()
        for trial in trials.values():
            samples.make_samples(trial, PROCESSORS)
        return len(trials), f"{cpu_seconds() - started:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", action="store_true", help="sorts, scans, norms and transposes")
    options = parser.parse_args()
    if "emulated_torch" not in sys.modules:
        if torch.cuda.is_available() and not options.ops:
            os.execl(sys.executable, sys.executable, ROOT / "benchmarks/gpt2_gpu.py")
        os.environ.update(SHIPLAP_EMULATOR_SMS=str(PROCESSORS), SHIPLAP_CHECK_KERNELS="0")
        os.execl(ROOT / "scripts/on-emulator", "on-emulator", sys.executable, *sys.argv)
    # Inductor keeps asking for Triton's driver, which cannot load on the emulator.
    logging.getLogger("triton.runtime.build").setLevel(logging.ERROR)
    if options.ops:
        return print_ops()
    rows = []
    with_epilogues = functools.partial(program.compile_ir, kernels=['#lap.kernel<"epilogue">'])
    for name, row in ROWS.items():
        plain = row(count_shiplap)
        with mock.patch.object(program, "compile_ir", with_epilogues):
            counts = plain, row(count_shiplap), row(count_inductor)
        rows.append([name, *(f"{c.megabytes:,.0f}" for c in counts), *(c.launches for c in counts)])
    print_table(
        (
            "Counted",
            "MB",
            "With epilogues",
            "Inductor's",
            "Launches",
            "With epilogues",
            "Inductor's",
        ),
        rows,
    )

    seconds = dict.fromkeys(("matmul", "attention", "other"), 0.0)
    for kernel in measure(explain, plain_gpt2, 12).kernels:
        kind = kernel.name.partition("_")[0]
        seconds[kind if kind in seconds else "other"] += kernel.seconds
    print_table(("Modelled", *seconds), [("GPT-2's step", *map(milliseconds, seconds.values()))])
    print_table(
        ("A first run", "Checks", "CPU seconds of their references"),
        [
            ("GPT-2 small", *time_references(plain_gpt2, 12)),
            ("Hugging Face's blocks, with dropout", *time_references(hugging_face_gpt2, 12)),
        ],
    )


if __name__ == "__main__":
    main()
