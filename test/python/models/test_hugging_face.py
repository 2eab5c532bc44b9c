"""Hugging Face models, unchanged and in strict mode."""

import copy

import pytest
import ranks
import shiplap
import sweeps
import torch
import transformers
from compare import assert_near, check
from replicas import Replicas

VOCABULARY = 61


def build(name, dropout=0.0, **options):
    options = {"vocab_size": VOCABULARY, **options}
    common = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32, **options}
    if name == "gpt2":
        rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
        tokens = {"bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**common, **rates, **tokens))
    if name == "bert":
        rates = dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
        config = transformers.BertConfig(intermediate_size=48, **common, **rates)
        return transformers.BertForMaskedLM(config)
    if name == "llama":
        sizes = {"intermediate_size": 48, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(attention_dropout=dropout, **sizes, **common)
        return transformers.LlamaForCausalLM(config)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(
        dropout_rate=dropout, decoder_start_token_id=0, **sizes, **options
    )
    return transformers.T5ForConditionalGeneration(config)


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask, labels=ids).loss


def batch(size, length, device="cpu"):
    lengths = torch.tensor([length] + [length - 3] * (size - 1))
    ids = torch.randint(VOCABULARY, (size, length))
    return ids.to(device), (torch.arange(length) < lengths[:, None]).long().to(device)


NAMES = ["gpt2", "bert", "llama", "t5"]


@pytest.mark.parametrize(
    "name", [pytest.param("llama", marks=pytest.mark.gpu), *sweeps.every(2, ["bert", "gpt2", "t5"])]
)
def test_padded_batches_of_changing_lengths(name, device):
    model = Loss(build(name)).to(device)
    compiled = check(model, *batch(3, 11, device))
    before = shiplap.stats()
    check(model, *batch(2, 70 if name == "llama" else 19, device), compiled=compiled)
    assert shiplap.stats() == before


@pytest.mark.parametrize("name", sweeps.every(len(NAMES), NAMES))
def test_dropout_autocast_and_checkpointing(name):
    model = build(name, dropout=0.1)
    model.gradient_checkpointing_enable()
    compiled = shiplap.compile(model.train(), strict=True)
    optimizer, (ids, mask), losses = torch.optim.AdamW(model.parameters(), 1e-2), batch(2, 12), []
    for _ in range(25):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = compiled(input_ids=ids, attention_mask=mask, labels=ids).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2


def test_llama_with_flex_attention():
    plain = Loss(build("llama"))
    flexible = copy.deepcopy(plain)
    flexible.model.set_attn_implementation("flex_attention")
    inputs = batch(2, 20)
    for model in (plain, shiplap.compile(flexible, strict=True)):
        model(*inputs).backward()
    for ours, theirs in zip(flexible.parameters(), plain.parameters()):
        assert_near(ours.grad, theirs.grad, 1e-4)


def test_vit():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "image_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    check(transformers.ViTForImageClassification(config), torch.randn(2, 3, 8, 8))


def data_parallel(rank, size):
    batches = [batch(2 + other, 9 + other) for other in range(size)]
    Replicas(Loss(build("gpt2")), strict=True).backward(lambda model, r, _: model(*batches[r]))


def test_gpt2_under_the_data_parallel_wrapper():
    ranks.run(data_parallel, 2)
