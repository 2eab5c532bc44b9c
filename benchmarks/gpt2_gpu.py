"""Steps of GPT-2 and other models on a GPU, with AdamW and bf16 autocast, beside Inductor."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gpu_timing
import shiplap
import torch
from gpu_timing import OURS, Case, Setting, Steps

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import gpt  # noqa: E402

Loss = Callable[[Any, torch.Tensor], torch.Tensor]
WHOLE_STEP, COMPILED = f"{OURS}, TrainingStep", f"{OURS}, compile"
INDUCTOR = {"Inductor": "default", "Inductor, CUDA graphs": "reduce-overhead"}
# At 1e-4 the loss of GPT-2 has spikes, and two correct runs part ways within ten steps.
LEARNING_RATE = 1e-5


class Sizes(NamedTuple):
    vocabulary: int
    layers: int
    width: int


def alibi(sizes: Sizes, length: int) -> tuple[Any, Loss]:
    mask = gpt.causal_mask(length, "cuda")
    model = gpt.Gpt(*sizes, sizes.width // 64)
    return model, lambda model, tokens: model(tokens[0], tokens[1], mask)


def language_loss(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(input_ids=tokens[0], labels=tokens[0]).loss


def gpt2(sizes: Sizes, length: int) -> tuple[Any, Loss]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=sizes.vocabulary,
        n_layer=sizes.layers,
        n_embd=sizes.width,
        n_head=sizes.width // 64,
        n_positions=length,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Otherwise a warning would break Inductor's graph.
    return model, language_loss


def like_llama(family: str, sizes: Sizes, length: int) -> tuple[Any, Loss]:
    """Four query heads share each key. A Mixtral takes two of eight experts, of half the size."""
    import transformers

    config = getattr(transformers, f"{family}Config")(
        vocab_size=sizes.vocabulary,
        num_hidden_layers=sizes.layers,
        hidden_size=sizes.width,
        intermediate_size=sizes.width * 11 // (8 if family == "Mixtral" else 4),
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    return getattr(transformers, f"{family}ForCausalLM")(config), language_loss


MODELS: dict[str, tuple[Callable[[Sizes, int], tuple[Any, Loss]], Sizes]] = {
    "GPT-2": (gpt2, Sizes(50257, 12, 768)),
    "ALiBi GPT": (alibi, Sizes(50257, 12, 768)),
    "Llama": (functools.partial(like_llama, "Llama"), Sizes(32000, 8, 1024)),
    "Mixtral": (functools.partial(like_llama, "Mixtral"), Sizes(32000, 4, 1024)),
}


def make(setting: Setting, name: str, batch: int, length: int, system: str) -> Callable[[], Any]:
    build, sizes = MODELS[name]
    sizes = Sizes(67, 1, 64) if setting.is_rehearsal else sizes
    with torch.device("cuda"):
        model, loss_of = build(sizes, length)
        # Some tokens are common, as in a text, so that the loss falls from the first step.
        tokens = (sizes.vocabulary ** torch.rand(2, batch, length)).long() - 1
    if setting.is_rehearsal:  # Among so few tokens, dropout would hide the fall.
        model.eval()
        if name == "Mixtral" and system in INDUCTOR:  # The emulator lacks an op of the default.
            model.set_experts_implementation("eager")
    autocast = torch.autocast("cuda", torch.bfloat16)
    rate = 1e-3 if setting.is_rehearsal else LEARNING_RATE  # A tiny model would hardly move.
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=system != WHOLE_STEP)
    if system == WHOLE_STEP:
        whole = shiplap.TrainingStep(model, optimizer, loss_of, strict=True)
        return functools.partial(autocast(whole), tokens)
    # Only the loss leaves the graph, so neither compiler has to keep the logits.
    if system == COMPILED:
        compiled = shiplap.compile(loss_of, strict=True)
    else:
        compiled = setting.inductor(loss_of, mode=INDUCTOR[system])

    def step() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        with autocast:
            loss = compiled(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach().clone()  # The next replay of Inductor's graph overwrites it.

    return step


def cases(setting: Setting, names: Sequence[str] = tuple(MODELS)) -> list[Case]:
    # All four systems lie on the card together.
    batch, length = 16 if setting.gib >= 56 else 8 if setting.gib >= 32 else 4, 1024
    if setting.is_rehearsal:
        batch, length = 2, 32
    return [
        Steps(
            f"{name}, {batch} x {length}",
            functools.partial(make, setting, name, batch, length),
            [WHOLE_STEP, COMPILED, *INDUCTOR],
            3 + 0.75 * batch,
            setting,
        )
        for name in names
    ]


if __name__ == "__main__":
    gpu_timing.main(__doc__, cases)
