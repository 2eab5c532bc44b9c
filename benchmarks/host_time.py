"""What a warm GPT-2 step with AdamW costs the host, on a driver that does nothing.

SHIPLAP_EMULATOR_IDLE=1 scripts/on-emulator python benchmarks/host_time.py
"""

import os
import sys

import shiplap
import torch
import transformers
from timing import interleaved, print_table


def main() -> None:
    if os.environ.get("SHIPLAP_EMULATOR_IDLE") != "1":
        sys.exit(__doc__)
    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
        ids = torch.zeros(2, 128, dtype=torch.long)
    step = shiplap.TrainingStep(model, torch.optim.AdamW(model.parameters()), strict=True)
    compiled = shiplap.compile(lambda ids: model(input_ids=ids, labels=ids).loss, strict=True)
    parameters = list(model.parameters())
    jobs = {
        "TrainingStep, replayed": lambda: step(input_ids=ids, labels=ids),
        "shiplap.compile, with no update": lambda: torch.autograd.grad(compiled(ids), parameters),
    }
    rows = []
    for name, job in jobs.items():
        with torch.autocast("cuda", torch.bfloat16):
            rows.append((name, f"{1e3 * interleaved({name: job}, 200)[name]:.2f} ms"))
    print_table(("A step", "Host time"), rows)


if __name__ == "__main__":
    main()
