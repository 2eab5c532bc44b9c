"""A linear layer and its cross-entropy, computed some tokens at a time."""

import types

import pytest
import shiplap
import torch
import torch.nn.functional as F
from compare import check
from torch import nn

CLASSES, WIDTH = 4099, 16


class Head(nn.Module):
    def __init__(self, loss, bias=False):
        super().__init__()
        self.loss, self.linear = loss, nn.Linear(WIDTH, CLASSES, bias)

    def forward(self, x, labels):
        return 3 * self.loss(self.linear, x, labels)


def soft_capped(linear, x, labels):
    logits = 2 * torch.tanh(linear(x) / 2)
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), label_smoothing=0.1)


def shifted(linear, x, labels):
    logits = (x @ linear.weight.T).sigmoid()[:, :-1] * 5
    return F.cross_entropy(logits.transpose(1, 2), labels[:, 1:], reduction="sum")


def stock(linear, x, labels):
    options = {"linear_bias": linear.bias, "options": nn.LinearCrossEntropyOptions()}
    return F.linear_cross_entropy(x.flatten(0, 1), linear.weight, labels.flatten(), **options)


def batch(rows, length, device="cpu"):
    labels = torch.randint(CLASSES, (rows, length), device=device)
    labels[0, ::3], labels[-1, -1] = -100, CLASSES - 1
    return torch.randn(rows, length, WIDTH, device=device, requires_grad=True), labels


def matmuls(report, graph):
    return [k for k in report.kernels if k.name == "matmul" and k.graph == graph]


@pytest.mark.parametrize("loss, bias", [(soft_capped, True), (shifted, False), (stock, True)])
def test_it_is_exact_and_repeats_no_matmul(loss, bias):
    if loss is stock and not hasattr(F, "linear_cross_entropy"):
        pytest.skip("this PyTorch has no linear_cross_entropy")
    model = Head(loss, bias)
    compiled = check(model, *batch(3, 401), tolerance=2e-5)
    compiles = shiplap.stats().compiles
    for sizes in (2, 5), (4, 256):  # One chunk, and chunks with nothing left over.
        check(model, *batch(*sizes), compiled=compiled, tolerance=2e-5)
    assert shiplap.stats().compiles == compiles

    report = shiplap.explain(model, *batch(4, 512))
    tokens = 4 * (511 if loss is shifted else 512)
    assert sum(k.flops for k in matmuls(report, "forward")) == 6 * tokens * WIDTH * CLASSES
    assert not matmuls(report, "backward")
    assert max(k.bytes for k in report.kernels) < 0.6 * 4 * tokens * CLASSES


def test_frozen_weights_ignored_labels_evaluation_and_bad_labels():
    model = Head(soft_capped).requires_grad_(False)
    x, labels = batch(2, 300)
    compiled = check(model, x, labels, tolerance=2e-5)
    check(model, x, torch.full_like(labels, -100), compiled=compiled)  # NaN, with zero gradients
    with torch.no_grad():
        check(model, x, labels, compiled=compiled, tolerance=2e-5)
    labels[1, 7] = CLASSES
    with pytest.raises(IndexError):
        compiled(x, labels)


def test_a_weight_that_is_an_argument():
    loss = lambda x, labels, weight: shifted(types.SimpleNamespace(weight=weight), x, labels)
    weight = torch.randn(CLASSES, WIDTH, requires_grad=True)
    assert len(matmuls(shiplap.explain(loss, *batch(4, 512), weight), "forward")) > 3


def test_logits_that_are_returned_stay_whole():
    def both(x, labels, weight):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), logits

    check(both, *batch(2, 300), torch.randn(CLASSES, WIDTH, requires_grad=True))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast(dtype, device):
    model = Head(soft_capped, bias=True).to(device)
    with torch.autocast(device.type, dtype):
        check(model, *batch(2, 130, device), tolerance=2e-2)


def test_hugging_face_gets_it_when_only_the_loss_is_returned():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    settings = transformers.Gemma2Config(vocab_size=CLASSES, use_cache=False, **sizes, **heads)
    model, ids = transformers.Gemma2ForCausalLM(settings), torch.randint(CLASSES, (8, 256))
    report = shiplap.explain(lambda ids: model(input_ids=ids, labels=ids).loss, ids)
    assert not report.fallbacks and not report.graph_breaks
    assert max(k.bytes for k in report.kernels) < 0.6 * 4 * ids.numel() * CLASSES
