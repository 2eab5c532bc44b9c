"""A training step of GPT-2 on a GPU, with AdamW and bf16 autocast, beside Inductor."""

import argparse
import copy
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shiplap
import torch
from timing import RatioTable

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gpt  # noqa: E402

Loss = Callable[[Any, torch.Tensor], torch.Tensor]


def alibi(vocabulary: int, layers: int, width: int, length: int) -> tuple[Any, Loss]:
    mask = gpt.causal_mask(length, "cuda")
    model = gpt.Gpt(vocabulary, layers, width, width // 64)
    return model, lambda model, tokens: model(tokens[0], tokens[1], mask)


def hugging_face(vocabulary: int, layers: int, width: int, length: int) -> tuple[Any, Loss]:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "n_positions": length}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, use_cache=False, **sizes, **tokens))
    return model, lambda model, tokens: model(input_ids=tokens[0], labels=tokens[0]).loss


def training_step(
    compile: Callable[[Any], Any], model: Any, loss_of: Loss, tokens: torch.Tensor
) -> Callable[[], None]:
    model = copy.deepcopy(model).cuda().train()
    compiled, optimizer = compile(model), torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(compiled, tokens)
        loss.backward()
        optimizer.step()

    return step


def whole_step(model: Any, loss_of: Loss, tokens: torch.Tensor) -> Callable[[], object]:
    model = copy.deepcopy(model).cuda().train()
    step = shiplap.TrainingStep(model, torch.optim.AdamW(model.parameters()), loss_of, strict=True)
    return functools.partial(torch.autocast("cuda", torch.bfloat16)(step), tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="tiny sizes and no peer, to rehearse")
    small = parser.parse_args().small
    vocabulary, layers, width, batch, length = (
        (67, 1, 64, 2, 32) if small else (50257, 12, 768, 16, 1024)
    )
    tokens = torch.randint(vocabulary, (2, batch, length), device="cuda")
    table = RatioTable(["Model"], rounds=1 if small else 10)
    for name, make in (("ALiBi GPT", alibi), ("Hugging Face's GPT-2", hugging_face)):
        model, loss_of = make(vocabulary, layers, width, length)
        step_of = functools.partial(training_step, model=model, loss_of=loss_of, tokens=tokens)
        ours = step_of(functools.partial(shiplap.compile, strict=True))
        peers = {} if small else {"Inductor": step_of(torch.compile)}
        table.compare([name], ours, peers)
        table.compare([f"{name}, as a TrainingStep"], whole_step(model, loss_of, tokens), peers)
    table.finish()


if __name__ == "__main__":
    main()
