"""Jobs as their users write them, each against the plain loop on two ranks."""

import copy
import re
import warnings

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from replicas import assert_identical
from shiplap._support.errors import FallbackWarning, OverlapWarning
from torch import nn, optim
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training import near


def follow(models, optimizer_of, loss_of, batch_of, after=lambda model: None, **options):
    """Trains the first model with a step, and the second by hand. Gives this rank's warnings."""
    ours, theirs = models
    trained = [p for p in theirs.parameters() if p.requires_grad]
    optimizer = optimizer_of(trained)
    own = optimizer_of([p for p in ours.parameters() if p.requires_grad])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        step = shiplap.TrainingStep(ours, own, loss_of, max_grad_norm=1.0, **options)
        for number in range(3):
            torch.manual_seed(10 * number + dist.get_rank())
            batch = batch_of(number)
            got = step(**batch)
            after(ours)

            optimizer.zero_grad()
            wanted = loss_of(theirs, **batch) if loss_of else theirs(**batch).loss
            (wanted["loss"] if isinstance(wanted, dict) else wanted).backward()
            for parameter in trained:
                if parameter.grad is not None:
                    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
            near(step.grad_norm, nn.utils.clip_grad_norm_(trained, 1.0))
            optimizer.step()
            after(theirs)
            near(got, wanted)
    near(ours.state_dict(), theirs.state_dict())
    assert_identical(ours.parameters())
    return [str(w.message) for w in said if w.category in (FallbackWarning, OverlapWarning)]


def twice(model):
    return model, copy.deepcopy(model)


def momentum(parameters):
    return optim.SGD(parameters, 0.1, 0.9)


def llama():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=50, num_attention_heads=2, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def padded(number):
    """Its length differs from step to step, and from rank to rank."""
    length = 9 + number + dist.get_rank()
    ids = torch.randint(50, (4, length))
    mask = (torch.arange(length) < torch.tensor([length, 7, 3, 6])[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}


def preference_loss(model, input_ids, attention_mask, labels):
    """The first half of the rows is chosen, and the second rejected."""

    def log_probabilities():
        logits = model(input_ids=input_ids, attention_mask=attention_mask).logits
        losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return -losses.sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = log_probabilities()
    chosen, rejected = (log_probabilities() - reference).chunk(2)
    return {"loss": -F.logsigmoid(chosen - rejected).mean(), "margin": (chosen - rejected).mean()}


def dpo(rank, size):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    models = twice(peft.get_peft_model(llama(), config))
    return follow(models, momentum, preference_loss, padded, shard=True)


def test_dpo_with_lora():
    uncompiled, step = sum(ranks.run(dpo, 2), [])
    assert "`preference_loss`: it changes requires_grad" in uncompiled
    assert re.search(r"test_real_jobs.py:\d+ \(in peft/.*, it changes requires_grad", step)


class Clip(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.words = nn.Conv2d(3, 16, 4, 4), nn.Embedding(50, 16)
        self.scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, images, texts):
        seen = F.normalize(self.patches(images).flatten(2).tanh().mean(2))
        read = F.normalize(self.words(texts).mean(1))
        seen = torch.cat(differentiable.all_gather(seen))
        read = torch.cat(differentiable.all_gather(read))
        logits, labels = self.scale.exp() * seen @ read.T, torch.arange(len(seen))
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def clip(rank, size):
    batch_of = lambda _: {"images": torch.randn(4, 3, 8, 8), "texts": torch.randint(50, (4, 5))}
    return follow(twice(Clip()), momentum, lambda model, **batch: model(**batch), batch_of)


def test_clip_with_a_differentiable_gather():
    (said,) = sum(ranks.run(clip, 2), [])
    assert re.search(r"graph break at \S*test_real_jobs.py", said)


class DiffusionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.out = nn.Conv2d(2, 16, 2, 2), nn.Linear(16, 8)
        self.modulation, self.qkv = nn.Linear(16, 48), nn.Linear(16, 48, bias=False)

    def forward(self, images, times):
        x = self.patches(images).flatten(2).mT
        angles = times[:, None] * 100 ** -(torch.arange(8) / 8)
        condition = self.modulation(F.silu(torch.cat([angles.cos(), angles.sin()], 1)))
        shift, scale, gate = condition[:, None].chunk(3, -1)
        heads = self.qkv(F.layer_norm(x, [16]) * (1 + scale) + shift).unflatten(-1, (3, 2, 8))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + gate * mixed.transpose(1, 2).flatten(2)
        return F.pixel_shuffle(self.out(x).mT.unflatten(2, (4, 4)), 2)


def flow_loss(model, images, noise, times):
    share = times[:, None, None, None]
    return F.mse_loss(model(images.lerp(noise, share), times), noise - images)


def diffusion(rank, size):
    def batch_of(_):
        images, noise = torch.randn(2, 4, 2, 8, 8).unbind()
        return {"images": images.clone(), "noise": noise.clone(), "times": torch.rand(4)}

    models = twice(DiffusionTransformer())
    averages = {m: AveragedModel(m, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for m in models}
    after = lambda model: averages[model].update_parameters(model)
    said = follow(models, optim.Adafactor, flow_loss, batch_of, after, shard=True, microbatches=2)
    near(*(average.state_dict() for average in averages.values()))
    return said


def test_a_diffusion_transformer_with_an_average_and_adafactor():
    assert ranks.run(diffusion, 2) == [[], []]


def fine_tune(rank, size, name):
    """PyTorch's flex attention cannot train on a CPU, so the plain loop has SDPA."""
    import transformers

    options = {"num_hidden_layers": 2, "dtype": torch.float32, "use_cache": False}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **options) if name else llama()
    ours, theirs = twice(model.train())
    ours.set_attn_implementation("flex_attention")
    return follow((ours, theirs), momentum, None, padded, shard=True, strict=True)


@pytest.mark.parametrize(
    "name", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow)]
)
def test_a_padded_fine_tune_with_flex_attention(name):
    assert ranks.run(fine_tune, 2, name) == [[], []]
