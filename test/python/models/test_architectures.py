"""Architectures from Transformers, shrunk, against eager PyTorch. docs/models.md has this table."""

import copy

import pytest
import shiplap
import sweeps
import torch
import transformers
from compare import assert_near

SMALL = {
    "vocab_size": 61,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 8},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "moe_intermediate_size": 16},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "first_k_dense_replace": 1,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
SOLVE = {"aten.linalg_solve_triangular"}

# For each model type: its settings, its layers of attention, and the ops that PyTorch runs.
ARCHITECTURES = {
    "bloom": ({}, 2, set()),
    "gpt2": ({}, 2, set()),
    "gptj": ({"rotary_dim": 4}, 2, set()),
    "gpt_neo": ({"attention_types": [[["global", "local"], 1]], "window_size": 5}, 2, set()),
    "gpt_neox": ({}, 2, set()),
    "opt": ({"ffn_dim": 48, "word_embed_proj_dim": 32}, 2, set()),
    "mpt": ({}, 2, set()),
    "falcon": ({"alibi": True, "attn_implementation": "eager"}, 2, set()),
    "llama": (GROUPED, 2, set()),
    "mistral": ({**GROUPED, "sliding_window": 5}, 2, set()),
    "phi3": ({}, 2, set()),
    "qwen3": (GROUPED, 2, set()),
    "gemma2": ({**GROUPED, "sliding_window": 5, "attn_implementation": "eager"}, 2, set()),
    "gemma3_text": ({**GROUPED, "sliding_window": 5}, 2, set()),
    "diffllama": ({**GROUPED, "attn_implementation": "eager"}, 4, set()),
    "gpt_oss": ({**GROUPED, **EXPERTS, "sliding_window": 5}, 2, set()),
    "mixtral": ({**GROUPED, **EXPERTS}, 2, set()),
    "deepseek_v2": (LATENT, 2, set()),
    "deepseek_v3": (LATENT, 2, set()),
    "llama4_text": ({**GROUPED, "num_local_experts": 2, "intermediate_size_mlp": 48}, 2, set()),
    "mamba": ({"state_size": 4}, 0, set()),
    "mamba2": (
        {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 4, "chunk_size": 8},
        0,
        set(),
    ),
    "bamba": ({**MAMBA, "num_key_value_heads": 2, "attn_layer_indices": [1]}, 1, set()),
    "lfm2": ({"num_key_value_heads": 2, "full_attn_idxs": [1]}, 1, set()),
    "qwen3_next": (
        {
            **GROUPED,
            **{"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]},
            **{"linear_key_head_dim": 8, "linear_value_head_dim": 8},
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        },
        1,
        SOLVE,
    ),
    "bert": ({}, 2, set()),
    "modernbert": ({"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}, 2, set()),
    "deberta-v2": (
        {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        2,
        set(),
    ),
    "t5": ({"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0}, 6, set()),
}
HEADS = dict.fromkeys(("bert", "modernbert", "deberta-v2"), "MaskedLM") | {"t5": "Seq2SeqLM"}


def build(name):
    config = transformers.AutoConfig.for_model(name, **SMALL, **ARCHITECTURES[name][0])
    head = getattr(transformers, f"AutoModelFor{HEADS.get(name, 'CausalLM')}")
    return head.from_config(config).eval()  # Dropout would draw other numbers.


def batch(size, length):
    """One sequence is padded on the left, which leaves rows with no key, and one on the right."""
    ids, mask = torch.randint(3, 61, (size, length)), torch.ones(size, length, dtype=torch.int64)
    mask[0, :3] = mask[1, -4:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


@pytest.mark.parametrize("name", sweeps.every(len(ARCHITECTURES), ARCHITECTURES))
def test_it_compiles_whole_with_attention_fused(name):
    (_, layers, in_pytorch), theirs = ARCHITECTURES[name], build(name)
    ours, inputs = copy.deepcopy(theirs), batch(3, 21)
    report = shiplap.explain(ours, **inputs)
    assert all("Logger" in each.reason for each in report.graph_breaks)  # GPT-2's loss warns.
    assert {f.op for f in report.fallbacks} == in_pytorch
    assert report.ir.count("= lap.attention_backward ") == layers, report.unfused
    compiled = shiplap.compile(ours, strict=not in_pytorch)
    got, wanted = compiled(**inputs), theirs(**inputs)
    (got.loss + wanted.loss).backward()
    assert_near(got.logits, wanted.logits, 1e-4)
    pairs = [(a, b) for a, b in zip(ours.parameters(), theirs.parameters()) if b.grad is not None]
    floor = 1e-3 * max(b.grad.abs().max().item() for _, b in pairs)
    for a, b in pairs:
        assert_near(a.grad, b.grad, 1e-4, floor=floor)
