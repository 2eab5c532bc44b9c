"""A training step of Hugging Face models on the CPU, beside Inductor."""

import argparse
import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import shiplap
import torch
import transformers
from timing import interleaved, milliseconds, print_table, require_vectorised_inductor

BATCH, LENGTH = 4, 256
COMPILERS: dict[str, Any] = {"Inductor": torch.compile, "Shiplap": shiplap.compile}


LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 512,
    "intermediate_size": 1376,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "use_cache": False,
}
SHALLOW = {**LLAMA, "num_hidden_layers": 4}
MODELS: dict[str, Callable[[], Any]] = {
    "GPT-2 small": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
    "Llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)),
    "Mixtral": lambda: transformers.MixtralForCausalLM(transformers.MixtralConfig(**SHALLOW)),
    "Qwen3-MoE": lambda: transformers.Qwen3MoeForCausalLM(
        transformers.Qwen3MoeConfig(**SHALLOW, num_experts=64, moe_intermediate_size=256)
    ),
}


def step_of(model: Any, compiler: str) -> Callable[[], None]:
    compiled, ids = COMPILERS[compiler](model), torch.randint(32000, (BATCH, LENGTH))

    def step() -> None:
        model.zero_grad()
        compiled(input_ids=ids, labels=ids).loss.backward()

    return step


def hide_onednn() -> None:
    """Loads an empty library under its name, so that the runtime turns to PyTorch's MKL."""
    with tempfile.TemporaryDirectory() as folder:
        empty = f"{folder}/empty.so"
        link = ["cc", "-shared", "-xc", "/dev/null", "-Wl,-soname,libdnnl.so.2", "-o", empty]
        subprocess.run(link, check=True)
        ctypes.CDLL(empty)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--mkl", action="store_true", help="both multiply with MKL, on AMD too")
    options = parser.parse_args()
    if options.mkl:
        hide_onednn()
    require_vectorised_inductor()
    rows = []
    for name in options.models:
        torch.compiler.reset()
        model = MODELS[name]()
        theirs, ours = interleaved({each: step_of(model, each) for each in COMPILERS}, 5).values()
        rows.append((name, milliseconds(theirs), milliseconds(ours), f"{theirs / ours:.2f}"))
    print_table(("A step", *COMPILERS, "Ratio"), rows)


if __name__ == "__main__":
    main()
