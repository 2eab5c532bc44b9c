"""Hugging Face's mixtures of experts, unchanged and in strict mode."""

import copy

import pytest
import ranks
import shiplap
import torch
import transformers
from compare import assert_near
from replicas import Replicas

SIZES = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "use_cache": False,
    "experts_implementation": "grouped_mm",
}


def mixtral(layers=1):
    config = transformers.MixtralConfig(
        num_hidden_layers=layers, num_local_experts=12, output_router_logits=True, **SIZES
    )
    return transformers.MixtralForCausalLM(config)


def qwen():
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=1, num_experts=12, moe_intermediate_size=24, **SIZES
    )
    return transformers.Qwen3MoeForCausalLM(config)


def by_loop(model):
    """It runs each expert on its own tokens, in any dtype."""
    reference = copy.deepcopy(model)
    reference.set_experts_implementation("eager")
    return reference


@pytest.mark.parametrize("build", [mixtral, pytest.param(qwen, marks=pytest.mark.gpu)])
def test_changing_lengths_and_idle_experts(build, device):
    model = build()
    reference, compiled = by_loop(model).double(), shiplap.compile(model.to(device), strict=True)
    compiles = []
    for shape in ((3, 11), (2, 2)):  # Eight choices leave some of twelve experts idle.
        ids = torch.randint(61, shape)
        for each, given in ((reference, ids), (compiled, ids.to(device))):
            each.zero_grad()
            each(input_ids=given, labels=given).loss.backward()
        # A gradient that is zero in theory is rounding noise.
        floor = 1e-3 * max(p.grad.abs().max().item() for p in reference.parameters())
        for (name, ours), theirs in zip(model.named_parameters(), reference.parameters()):
            assert_near(ours.grad.cpu(), theirs.grad, 1e-4, name, floor)
        compiles.append(shiplap.stats().compiles)
    assert compiles[0] == compiles[1]


def overlap(rank, size):
    model = mixtral(layers=2)
    replicas = Replicas(model, by_loop(model), strict=True, bucket_cap_mb=0.1)
    batches = [torch.randint(61, (2, 7 + other)) for other in range(size)]
    loss_of = lambda model, r, _: model(input_ids=batches[r], labels=batches[r]).loss
    with shiplap.record() as recording:
        replicas.backward(loss_of)
    events = sorted(recording.events, key=lambda event: event.begin)
    last = max(at for at, event in enumerate(events) if "attention_backward" in event.name)
    assert sum(event.kind == "start" for event in events[:last]) >= 2


def test_buckets_overlap():
    ranks.run(overlap, 2)
