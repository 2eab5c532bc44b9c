"""Microbatches give the whole batch's loss and update."""

import copy
import warnings

import pytest
import shiplap
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.nn.attention.flex_attention import create_block_mask
from training import Pair, near, workspace_of


def sgd(model):
    return [optim.SGD(model.parameters(), 0.3)]


def is_cut(pair, *batch):
    """Whether the step runs its matmuls once for each part."""
    whole = shiplap.TrainingStep(pair.model, pair.optimizers, pair.loss_of)
    count = lambda step: sum(k.name == "matmul" for k in shiplap.explain(step, *batch).kernels)
    return count(pair.step) > count(whole)


def labelled(counts):
    def batch_of(step, rank=0, device="cpu"):
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(len(counts), 8, 6, generator=generator)
        labels = torch.randint(5, (len(counts), 8), generator=generator)
        labels[torch.arange(8) >= torch.tensor(counts)[:, None]] = -100
        return x.to(device), labels.to(device)

    return batch_of


def entropy(model, x, labels, **options):
    return F.cross_entropy(model(x).mT, labels, **options)


def with_metrics(model, x, labels):
    logits = model(x)
    right = (logits.argmax(-1) == labels).sum() / (labels >= 0).sum()
    rows = logits.mean((1, 2))
    loss = F.cross_entropy(logits.mT, labels)
    return {"loss": loss, "right": right, "rows": rows, "most": logits.max()}


LOSSES = {
    "tokens": entropy,
    "sum": lambda *args: entropy(*args, reduction="sum") / 20,
    "weights": lambda *args: entropy(*args, weight=torch.arange(1.0, 6)),
    "rows": lambda m, x, y: (
        entropy(m, x, y, reduction="none").sum(1) / (y >= 0).sum(1).clamp(1)
    ).mean(),
    "penalty": lambda m, *rest: (
        entropy(m, *rest) + sum(p.square().sum() for p in m.parameters()) / 9
    ),
    "root": lambda m, x, y: m(x).square().mean().sqrt(),
    "metrics": with_metrics,
}


def mlp():
    return nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 5))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_over_rows_with_unequal_counts(name):
    pair = Pair(mlp(), sgd, LOSSES[name], microbatches=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for counts in ([8, 7, 2, 1], [8, 8, 0, 0], [0, 3, 1, 8, 2], [4]):
            pair.run(1, labelled(counts))
    assert is_cut(pair, *labelled([8, 7, 2, 1])(0))


def test_a_contrastive_loss_has_all_its_negatives():
    def loss(model, x, _):
        z = F.normalize(model(x), dim=-1)
        return F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(x)))

    pair = Pair(mlp(), sgd, loss, microbatches=3)
    pair.run(2, labelled([8] * 7))
    assert is_cut(pair, *labelled([8] * 7)(0))


def test_batch_norms_make_the_batch_run_whole_and_say_where():
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6))))
    pair = Pair(model, sgd, lambda m, x, _: m(x[:, 0]).sin().mean(), microbatches=2)
    with pytest.warns(UserWarning, match="test_microbatches.py:.* mixes the rows") as said:
        pair.run(3, labelled([8] * 6))
    assert len(said) == 1


def test_the_memory_of_activations_shrinks():
    model = nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(64, 64), nn.Tanh())))
    loss, x = lambda m, x: m(x).square().mean(), torch.randn(4096, 64)
    assert workspace_of(model, loss, x, microbatches=4) < 0.3 * workspace_of(model, loss, x)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 3 * 16)

    def heads(self, x):
        return self.project(x).unsqueeze(-3).chunk(3, -1)

    def forward(self, x, lengths):
        mask = create_block_mask(lambda b, h, q, k: k < lengths[b], len(x), None, 8, 8, x.device)
        return shiplap.flex_attention(*self.heads(x), block_mask=mask).sin().mean()


def test_a_mask_function_reads_the_whole_batchs_row():
    def batch_of(step, rank=0, device="cpu"):
        return labelled([8] * 4)(step)[0], torch.tensor([8, 1, 3, 6]).roll(step)

    pair = Pair(Attends(), sgd, microbatches=2)
    pair.run(2, batch_of)
    assert is_cut(pair, *batch_of(0))


def test_offsets_beside_one_packed_row_are_not_rows():
    def loss(model, x, offsets):
        document = torch.bucketize(torch.arange(12), offsets, right=True)
        same = document[:, None] == document
        return F.scaled_dot_product_attention(*model.heads(x), attn_mask=same).sin().mean()

    batch = torch.randn(1, 12, 6), torch.tensor([0, 3, 8, 12])
    Pair(Attends(), sgd, loss, microbatches=2).run(2, lambda *_: batch)


@pytest.mark.gpu
def test_dropout_draws_as_for_the_whole_batch(device):
    model = nn.Sequential(nn.Linear(6, 12), nn.Dropout(), nn.Linear(12, 5)).to(device)
    models = [model, copy.deepcopy(model)]
    for parts, model in enumerate(models, 1):
        step = shiplap.TrainingStep(model, sgd(model), entropy, microbatches=parts, strict=True)
        torch.manual_seed(0)
        for number in range(4):
            step(*labelled([8, 7, 2])(number, 0, device))
    near(*(model.state_dict() for model in models))


def test_convolutions_whose_weights_get_symbolic_sizes():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 4)
    )
    pair = Pair(model, sgd, lambda m, x: m(x).square().mean(), microbatches=2, strict=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Shiplap falls back")
        warnings.filterwarnings("error", ".*mixes the rows")
        for rows in (4, 5):
            x = torch.randn(rows, 3, 4, 4)
            pair.run(1, lambda *_, x=x: (x,))


def tiny(kind, **more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=13, **sizes | heads | more)
    return transformers.AutoModelForCausalLM.from_config(config)


def encoded(step, rank=0, device="cpu"):
    from transformers import BatchEncoding

    ids = torch.randint(13, (4, 8), generator=torch.Generator().manual_seed(step))
    kept = torch.arange(8) < torch.tensor([[8], [7], [3], [2]])
    fields = {"input_ids": ids, "attention_mask": kept.long(), "labels": ids.where(kept, -100)}
    return BatchEncoding(fields), kept.sum()


def test_a_llama_that_is_given_the_count_and_a_tokenizers_batch():
    loss = lambda model, batch, count: model(**batch, num_items_in_batch=count).loss
    pair = Pair(tiny("llama"), sgd, loss, microbatches=2)
    pair.run(2, encoded)
    assert is_cut(pair, *encoded(0))


@pytest.mark.filterwarnings("error:.*mixes the rows")
@pytest.mark.parametrize("balances", [False, True])
def test_a_mixtral_that_has_never_run(balances):
    model = tiny("mixtral", num_local_experts=4, router_aux_loss_coef=0.5, num_hidden_layers=2)
    loss = lambda model, batch, _: model(**batch, output_router_logits=balances).loss
    pair = Pair(model, sgd, loss, microbatches=3)
    pair.run(2, encoded)


class Experts(nn.Module):
    def __init__(self, drops):
        super().__init__()
        self.router, self.weights, self.drops = (
            nn.Linear(8, 3),
            nn.Parameter(torch.randn(3, 8, 8)),
            drops,
        )

    def forward(self, x):
        x = x.flatten(0, 1)
        weights, experts = self.router(x).softmax(-1).topk(2)
        order = experts.flatten().argsort(stable=True)
        ones = torch.ones_like(order, dtype=torch.int32)
        counts = torch.zeros(3, dtype=torch.int32).index_add(0, experts.flatten(), ones)
        y = F.grouped_mm(x[order // 2], self.weights, offs=counts.cumsum(0, dtype=torch.int32))
        y = y * weights.flatten()[order, None]
        if self.drops:  # By the position in the whole batch's order
            y = y * (torch.arange(len(y)) < 30)[:, None]
        return torch.zeros_like(x).index_add(0, order // 2, y).sin().mean()


@pytest.mark.parametrize("drops", [False, True])
def test_experts_of_ones_own_with_symbolic_sizes(drops):
    pair = Pair(Experts(drops), sgd, microbatches=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore" if drops else "error", UserWarning)
        for shape in ((5, 6, 8), (3, 7, 8)):
            x = torch.randn(shape)
            pair.run(1, lambda *_, x=x: (x,))
    assert drops or is_cut(pair, torch.randn(5, 6, 8))
