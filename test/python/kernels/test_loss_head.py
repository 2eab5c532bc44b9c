"""A linear layer and its cross-entropy, computed some tokens at a time."""

import re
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

    report = shiplap.explain(model, *batch(4, 1024))
    tokens = 4 * 1024
    assert sum(k.flops for k in matmuls(report, "forward")) == 6 * tokens * WIDTH * CLASSES
    assert not matmuls(report, "backward")
    assert max(k.bytes for k in report.kernels) < 0.6 * 4 * tokens * CLASSES


def flat(linear, x, labels):
    return linear(x).flatten(0, 1), labels.flatten()


def z_loss_and_accuracy(linear, x, labels):
    logits, labels = flat(linear, x, labels)
    right = (logits.argmax(1) == labels).float().mean() + logits.detach().abs().max()
    return F.cross_entropy(logits, labels) + 0.1 * logits.logsumexp(1).square().mean() + right


def weighted_tokens(linear, x, labels):
    losses = F.cross_entropy(*flat(linear, x, labels), reduction="none")
    return (losses * (labels.flatten() % 5)).mean()


def weighted_classes(linear, x, labels):
    return F.cross_entropy(*flat(linear, x, labels), weight=linear.bias.detach().abs())


def sliced_vocabulary(linear, x, labels):
    return F.cross_entropy(linear(x)[..., :4000].flatten(0, 1), labels.flatten().clamp(max=3999))


def distilled(linear, x, labels):
    teacher = F.linear(x.detach().sin(), linear.weight.detach().flip(1)).softmax(-1)
    return F.kl_div(linear(x).log_softmax(-1), teacher, reduction="sum") / labels.numel()


def preferred(linear, x, labels):
    chosen = linear(x).log_softmax(-1).gather(2, labels.clamp(min=0)[..., None]).mean((1, 2))
    return -F.logsigmoid(chosen[0] - chosen[1:]).mean()


def each_token(linear, x, labels):
    return F.cross_entropy(linear(x).div(2).flatten(0, 1), labels.flatten(), reduction="none")


class Clamped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def with_a_clamped_gradient(linear, x, labels):
    logits, labels = flat(linear, x, labels)
    return F.cross_entropy(Clamped.apply(logits), labels)


@pytest.mark.parametrize(
    "loss, products",
    [
        (z_loss_and_accuracy, 3),
        (preferred, 4),
        (distilled, 4),
        (with_a_clamped_gradient, 4),
        *(
            pytest.param(loss, 3, marks=pytest.mark.slow)
            for loss in (weighted_tokens, weighted_classes, sliced_vocabulary)
        ),
        pytest.param(each_token, 4, marks=pytest.mark.slow),
    ],
)
def test_whatever_works_row_by_row_stays_in_chunks(loss, products):
    model, (x, labels) = Head(loss, bias=True), batch(3, 500)
    check(model, x, labels, tolerance=5e-5)
    report = shiplap.explain(model, x, labels)
    flops = sum(k.flops for k in report.kernels if k.name == "matmul")
    assert flops == 2 * products * 4 * 512 * WIDTH * CLASSES
    assert not report.whole_logits
    assert max(k.bytes for k in report.kernels if k.name == "matmul") < 0.3 * 4 * 4 * 512 * CLASSES


@pytest.mark.parametrize(
    "head",
    [lambda x, w: F.linear(x[:, 1:], w.detach()), lambda x, w: torch.einsum("btd,vd->btv", x, w)],
    ids=["frozen", "einsum"],
)
def test_a_head_that_pytorch_batches_stays_in_chunks(head):
    def loss(linear, x, labels):
        logits = head(x, linear.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels[:, : logits.shape[1]].flatten())

    model, (x, labels) = Head(loss), batch(3, 500)
    check(model, x, labels, tolerance=5e-5)
    kernels = shiplap.explain(model, x, labels).kernels
    assert max(k.bytes for k in kernels if k.name == "matmul") < 0.3 * 4 * 4 * 512 * CLASSES


def test_a_view_whose_sizes_only_a_guard_relates():
    losses = lambda *args: F.cross_entropy(*flat(*args), reduction="none")
    check(
        Head(lambda f, x, y: losses(f, x, y).view_as(y).sum(1).square().mean()),
        *batch(3, 50),
        tolerance=5e-5,
    )


def test_explain_says_why_logits_are_whole():
    mixed = lambda linear, x, labels: linear(x).flatten(0, 1).cumsum(0).sin().mean()
    report = shiplap.explain(Head(mixed), *batch(2, 600))
    assert re.search(
        r"Logits held whole.*\n.*\ncumsum +test_loss_head.py:\d+ +this op", str(report)
    )
    (returned,) = shiplap.explain(Head(lambda f, x, _: f(x)), *batch(2, 600)).whole_logits
    assert "returns" in returned.reason


def test_a_wide_hidden_layer_is_no_head():
    hidden = nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.GELU(), nn.Linear(CLASSES, WIDTH))
    report = shiplap.explain(hidden, batch(2, 600)[0])
    assert (len(matmuls(report, "forward")), len(matmuls(report, "backward"))) == (2, 4)
    assert not report.whole_logits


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
