"""`TrainingStep` with a context group, beside one device that has the whole sequence."""

import copy
import functools
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
import torch.nn.functional as F
from replicas import assert_identical
from safetensors.torch import load_file, save_file
from shiplap._runtime import Module
from shiplap._support.errors import FallbackWarning
from tool_runs import compile_folder, launch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from training import Pair, near


def causal(b, h, i, j):
    return i >= j


class Block(nn.Module):
    """Four heads share two of keys."""

    def __init__(self, attend):
        super().__init__()
        self.norm, self.attend = nn.LayerNorm(32), attend
        self.qkv, self.out, self.gate = nn.Linear(32, 64), nn.Linear(32, 32), nn.Linear(32, 4)
        self.slopes = nn.Parameter(torch.linspace(0.01, 0.1, 4))

    def forward(self, x, documents):
        y = self.norm(x)
        q, k, v = self.qkv(y).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        return x + self.out(self.attend(self, y, q, k, v, documents).transpose(1, 2).flatten(2))


class Model(nn.Module):
    """It has learned positions, a tied embedding, and labels that are shifted and ignored."""

    def __init__(self, *kinds, length=700):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(23, 32), nn.Parameter(torch.randn(length, 32))
        self.blocks = nn.ModuleList(map(Block, kinds))

    def forward(self, tokens, documents):
        x = self.embedding(tokens) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x, documents)
        logits = F.linear(x[:, :-1], self.embedding.weight) / 8
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), ignore_index=0)


def sdpa(block, x, q, k, v, documents):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def distances(block, x, q, k, v, documents):
    """A softmax would not notice a shift of `i - j`. No key is kept in every fifth row."""
    score = lambda s, b, h, i, j: s - block.slopes[h] * (i - j).abs()
    keeps = lambda b, h, i, j: ((i - j).abs() < 90) & (i % 5 != 0)
    mask = create_block_mask(keeps, None, None, q.shape[2], k.shape[2], q.device)
    return shiplap.flex_attention(q, k, v, score, mask, enable_gqa=True)


def steep(block, x, q, k, v, documents):
    """Most tiles weigh nothing, and a neighbouring row's maximum would outweigh them all."""
    score = lambda s, b, h, i, j: s - 10 * block.slopes[h] * (i - j).abs() + 100 * ((i + h + b) % 2)
    return shiplap.flex_attention(q, k, v, score, enable_gqa=True)


def packed(block, x, q, k, v, documents):
    keeps = lambda b, h, i, j: (i >= j) & (documents[b, i] == documents[b, j])
    mask = create_block_mask(keeps, len(q), None, q.shape[2], k.shape[2], q.device)
    output, lse = shiplap.flex_attention(q, k, v, None, mask, enable_gqa=True, return_lse=True)
    return output * (lse - block.slopes[:, None]).sigmoid()[..., None]


def dense_mask(block, x, q, k, v, documents):
    mask = documents[:, None, :, None] == documents[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def written(block, x, q, k, v, documents):
    k, v = (y.repeat_interleave(2, 1) for y in (k, v))
    apart = documents[:, None, :, None] != documents[:, None, None]
    return (q @ k.mT / 3).masked_fill(apart, -1e9).softmax(-1) @ v


def forgetting(block, x, q, k, v, documents):
    kept = F.logsigmoid(block.gate(x) + 3).cumsum(1)
    score = lambda s, b, h, i, j: torch.where(i >= j, s + kept[b, i, h] - kept[b, j, h], -torch.inf)
    return shiplap.flex_attention(q, k, v, score, enable_gqa=True)


def dropping(block, x, q, k, v, documents):
    y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True, enable_gqa=True)
    return F.dropout(y, 0.2)


def checkpointed(block, x, q, k, v, documents):
    return torch.utils.checkpoint.checkpoint(
        sdpa, block, x, q, k, v, documents, use_reentrant=False
    )


LENGTHS = 600, 389, 7


def batch_of(step, rank=0, device=None):
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens = torch.randint(23, (2, LENGTHS[step % len(LENGTHS)] - rank), generator=generator)
    documents = (torch.rand(tokens.shape, generator=generator) < 0.006).cumsum(1)
    return tokens.to(device or ranks.device), documents.to(device or ranks.device)


def sgd(model):
    """Adam would hide a gradient that is wrong by a factor."""
    return [torch.optim.SGD(model.parameters(), 0.3, momentum=0.5)]


def train(rank, size, kinds, sharing=None, steps=3, **options):
    sharing = sharing or size
    group = dist.new_subgroups(sharing)[0] if sharing < size else dist.group.WORLD
    model = Model(*kinds).to(ranks.device)
    pair = Pair(model, sgd, ranks=size // sharing, context_group=group, **options)
    eager = pair.loss_of
    pair.loss_of = torch.compiler.set_stance("force_eager")(eager)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", FallbackWarning)
        pair.run(steps, batch_of, rank=rank // sharing)
    assert_identical(parameter.contiguous() for parameter in model.parameters())
    return [str(w.message) for w in said if w.category is FallbackWarning]


@pytest.mark.parametrize(
    ("size", "kinds", "options"),
    [
        (2, [sdpa, steep], {"memory_limit": 1 << 30}),
        (3, [distances, packed], {}),
        (2, [dense_mask, written], {}),
        (4, [checkpointed], {"sharing": 2, "shard": True, "microbatches": 2, "max_grad_norm": 1}),
        pytest.param(2, [packed], {"steps": 2}, marks=pytest.mark.gpu),
    ],
    ids=lambda value: "-".join(f.__name__ for f in value) if isinstance(value, list) else None,
)
def test_it_equals_one_device(size, kinds, options):
    assert ranks.run(train, size, kinds, **options) == [[]] * size


def test_an_op_that_mixes_tokens_is_right_and_named_once():
    said = sum(ranks.run(train, 2, [forgetting, forgetting]), [])
    assert len(said) == 1 and "cumsum" in said[0] and "mixes tokens" in said[0]


def drop_out(rank, size):
    model = Model(dropping).to(ranks.device)
    results = []
    for own, group in ((copy.deepcopy(model), None), (model, dist.group.WORLD)):
        step = shiplap.TrainingStep(own, sgd(own), context_group=group)
        torch.manual_seed(rank if group else 0)
        loss = step(*batch_of(1))
        with torch.compiler.set_stance("force_eager"):
            results.append([loss, step(*batch_of(2)), own.state_dict()])
    near(*results)


@pytest.mark.gpu
def test_dropout_is_that_of_the_first_rank_alone():
    ranks.run(drop_out, 2)


def export(rank, size, folder):
    model = Model(packed, dropping)
    step = shiplap.TrainingStep(model, sgd(model), context_group=dist.group.WORLD, shard=True)
    shiplap.export(step, folder / str(rank), *batch_of(0))


@pytest.mark.starts_program
def test_an_exported_step_runs_on_two_groups_of_two(tmp_path):
    """The reference is the same file with no context, on two ranks. Dropout follows the seeds."""
    ranks.run(export, 2, tmp_path)
    folder, results = tmp_path / "0", []
    text = (folder / "step.mlir").read_text()
    whole = re.sub(
        r'lap.context = "shiplap.context",|, #lap.group<"shiplap.context".*?>>', "", text
    )
    for sharing, source in ((1, whole), (2, text)):
        (folder / "step.mlir").write_text(source)
        module, state = compile_folder(folder), load_file(folder / "state.safetensors")
        for rank in range(2 * sharing):
            tokens, documents = batch_of(1, rank // sharing)
            seeds = state["random.seeds"]
            own = {
                "tokens": tokens,
                "documents": documents,
                "random.seeds": seeds + 2 * rank // sharing,
            }
            save_file(own, folder / f"batch-{rank}-0")
        files = ["-i", folder / "state.safetensors", "-i", folder / "batch-{rank}-{step}"]
        results.append(launch(folder, module, [{}] * 2 * sharing, *files, "--steps", "1")[-1])
    near(*results)


def refuse(rank, size):
    model = Model(sdpa)
    with pytest.raises(ValueError, match="process_group must hold all the ranks"):
        alone = dist.new_subgroups(1)[0]
        shiplap.TrainingStep(model, sgd(model), process_group=alone, context_group=dist.group.WORLD)
    with pytest.raises(RuntimeError, match="a context group of 2.*a context group of 1"):
        shiplap.TrainingStep(model, sgd(model), context_group=None if rank else dist.group.WORLD)
    before = copy.deepcopy(model.state_dict())
    step = shiplap.TrainingStep(model, sgd(model), context_group=dist.group.WORLD)
    tokens, documents = batch_of(2)
    differ = functools.partial(
        pytest.raises, RuntimeError, match="ranks 0 and 1 are in one context"
    )
    with differ():
        step(tokens.roll(rank, 1), documents)
    with differ(), torch.compiler.set_stance("force_eager"):
        step(tokens.roll(rank, 1), documents)
    scaled = lambda model, *batch: model(*batch) * (1.5 + rank)
    with differ():
        shiplap.TrainingStep(model, sgd(model), scaled, context_group=dist.group.WORLD)(
            tokens, documents
        )
    near(model.state_dict(), before, 0)


def test_what_would_be_wrong_is_refused():
    ranks.run(refuse, 2)


def meet_a_bad_label(rank, size, optimizers_of):
    """Only the middle rank has that token."""
    model = Model(sdpa)

    def loss(model, tokens, labels):
        x = model.blocks[0](model.embedding(tokens), None)
        return F.cross_entropy(x.flatten(0, 1), labels.flatten())

    pair = Pair(model, optimizers_of, loss, context_group=dist.group.WORLD)
    tokens = batch_of(0)[0]
    labels = tokens.clone()
    labels[1, 300] = 32
    with pytest.raises(IndexError, match="^index 32" if rank else "^on rank 1, index 32"):
        pair.step(tokens, labels)
    near(model.state_dict(), pair.reference.state_dict(), 0)
    pair.run(1, lambda *_: (tokens, tokens))


def adagrad(model):
    return [torch.optim.Adagrad(model.parameters(), eps=1e-2)]


@pytest.mark.parametrize("optimizers_of", [sgd, adagrad])
def test_all_ranks_raise_a_bad_label_and_go_on(optimizers_of):
    ranks.run(meet_a_bad_label, 2, optimizers_of)


def test_causal_work_is_even_and_a_window_sends_little():
    sys.path.append(str(Path(__file__).parents[3] / "benchmarks"))
    from context_counts import count

    assert count(4, 4096, 4096) == (4096 * 4097 / 2, 1, 0.75)
    pairs, busiest, sent = count(4, 4096, 65)
    # Six of the seven borders between chunks lie between ranks, and 64 keys cross each.
    assert pairs == 65 * 4096 - 64 * 65 / 2 and busiest < 1.01 and sent == 6 * 64 / (3 * 4096)


def count_bytes(rank, size):
    model, received = Model(packed), []
    step = shiplap.TrainingStep(model, sgd(model), context_group=dist.group.WORLD)
    tokens = torch.ones(1, 512, dtype=torch.int64)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        for length in (512, 256, 128):
            step(tokens, torch.arange(512)[None] // length)
            received.append(spy.call_args_list[-6].args[0].nbytes // (16 * 4))
    return received


def test_documents_decide_which_keys_travel():
    """Rank 0 has the first and the last chunk of 128."""
    assert ranks.run(count_bytes, 2) == [[256, 128, 0], [128, 128, 0]]


def in_bfloat16(rank, size):
    model, results = Model(distances), []

    def loss(model, *batch):
        with torch.autocast("cpu"):
            return model(*batch)

    for function, group in ((None, None), (loss, None), (loss, dist.group.WORLD)):
        own = copy.deepcopy(model)
        shiplap.TrainingStep(own, sgd(own), function, context_group=group)(*batch_of(0))
        results.append(torch.cat([p.flatten() for p in own.parameters()]))
    exact, alone, shared = results
    assert (shared - exact).norm() < 1.2 * (alone - exact).norm()


def test_bfloat16_is_as_accurate_as_on_one_device():
    ranks.run(in_bfloat16, 2)


def train_experts(rank, size):
    """It has windows, sinks, written attention and experts with biases."""
    from transformers import GptOssConfig, GptOssForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 50}
    config = GptOssConfig(
        vocab_size=23, num_local_experts=4, num_experts_per_tok=2, **sizes, **heads
    )
    loss = lambda model, tokens, _: model(tokens, labels=tokens, use_cache=False).loss
    pair = Pair(GptOssForCausalLM(config), sgd, loss, context_group=dist.group.WORLD)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        pair.run(1, batch_of)


def test_each_rank_sorts_its_own_tokens_for_the_experts():
    ranks.run(train_experts, 2)


def balance(rank, size):
    """Of twelve blocks of 128, the fixed chunks would give the middle rank most of the work."""
    lengths = torch.tensor([128] * 3 + [512] + [128] * 5)
    documents = torch.arange(len(lengths)).repeat_interleave(lengths)[None, :-5]
    model = Model(packed, length=1536)
    pair = Pair(model, sgd, context_group=dist.group.WORLD)
    pair.loss_of = torch.compiler.set_stance("force_eager")(pair.loss_of)
    with mock.patch.object(Module, "run", autospec=True, side_effect=Module.run) as spy:
        pair.run(1, lambda *_: (torch.arange(1531)[None] % 23, documents))
    later, earlier = torch.tensor(spy.call_args.args[2][-2 * (size - 1) :]).view(-1, 2).T
    return (later - earlier).tolist()


def test_the_borders_follow_the_documents():
    first, *others = ranks.run(balance, 3)
    assert others == [first] * 2
    work = torch.tensor([1, 1, 1, 1, 2, 3, 4, 1, 1, 1, 1, 1])

    def busiest(shifts):
        a, b = shifts
        return max(work[: 2 + a].sum() + work[10 + a :].sum(), work[4 + b : 8 + b].sum())

    assert busiest([0, 0]) == 10 and busiest(first) <= 7
