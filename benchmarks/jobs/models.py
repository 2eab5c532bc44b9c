"""Whole models. Each has few layers, since further ones add only compile time."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .job import Contest, Draw, call, job


class Loss(nn.Module):
    """A language model that takes tokens, and returns only its loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Any:
        return self.model(input_ids=ids, labels=ids).loss


def llama_sizes(draw: Draw, layers: int = 2) -> dict[str, Any]:
    heads = draw.size(2, 8, 2)
    width = heads * draw.choose(32, 64)
    return {
        "vocab_size": draw.size(1000, 16_000),
        "hidden_size": width,
        "intermediate_size": draw.size(2 * width, 4 * width, 8),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "use_cache": False,
    }


def make_llama(draw: Draw, layers: int = 2) -> Any:
    config = transformers.LlamaConfig(**llama_sizes(draw, layers))
    return draw.module(transformers.LlamaForCausalLM(config))


def tokens(draw: Draw, model: Any) -> Tensor:
    return torch.randint(model.config.vocab_size, (draw.size(2, 4), draw.size(48, 384)))


@job
def llama(draw: Draw) -> Contest:
    model = make_llama(draw)
    return call(draw, Loss(model), tokens(draw, model))


@job
def gpt2(draw: Draw) -> Contest:
    heads, vocabulary = draw.size(2, 8), draw.size(1000, 16_000)
    config = transformers.GPT2Config(
        vocab_size=vocabulary, n_embd=64 * heads, n_layer=2, n_head=heads, use_cache=False
    )
    # With no dropout, the results can be checked.
    model = draw.module(transformers.GPT2LMHeadModel(config)).eval()
    return call(draw, Loss(model), tokens(draw, model))


@job
def mixtral(draw: Draw) -> Contest:
    config = transformers.MixtralConfig(**llama_sizes(draw, 1), num_local_experts=draw.size(4, 16))
    model = draw.module(transformers.MixtralForCausalLM(config))
    return call(draw, Loss(model), tokens(draw, model))


@job
def vision_transformer(draw: Draw) -> Contest:
    heads, side = draw.size(2, 6), draw.size(64, 224, 16)
    width = 64 * heads
    patches = nn.Conv2d(3, width, 16, 16)
    layer = nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True)

    class Model(nn.ModuleList):
        def forward(self, images: Tensor) -> Any:
            return self[1](self[0](images).flatten(2).mT).mean(1)

    images = draw.tensor(draw.size(2, 16), 3, side, side).detach()
    return call(draw, draw.module(Model([patches, layer])), images)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Any:
        return (x + super().forward(x)).relu()


@job
def resnet(draw: Draw) -> Contest:
    width, side = draw.size(16, 64, 8), draw.size(32, 128)

    def convolve(inputs: int, *shape: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, width, *shape, bias=False), nn.BatchNorm2d(width)]

    model = nn.Sequential(
        *convolve(3, 7, 2, 3),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        Residual(*convolve(width, 3, 1, 1), nn.ReLU(), *convolve(width, 3, 1, 1)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(width, 100),
    )
    return call(draw, draw.module(model), draw.tensor(draw.size(4, 32), 3, side, side).detach())


@job
def tiny_model(draw: Draw) -> Contest:
    width = draw.size(4, 32)
    model = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    return call(draw, draw.module(model), draw.tensor(draw.size(2, 16), width))
