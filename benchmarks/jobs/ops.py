"""Each family of ops in docs/reference/ops.md, alone or with its usual neighbours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .job import JOBS, Contest, Draw, call, call_random, job


def on_matrices(name: str, function: Callable[..., Any], count: int = 1, **widths: int) -> None:
    def make(draw: Draw) -> Contest:
        x = draw.matrix(**widths)
        return call(draw, function, x, *(draw.tensor(*x.shape) for _ in range(count - 1)))

    JOBS[name] = make


def on_images(name: str, layer: Callable[[int], Any], channels_last: bool = False) -> None:
    def make(draw: Draw) -> Contest:
        channels, side = draw.size(8, 256, 4), draw.size(8, 96)
        x = draw.tensor(draw.rows(channels * side * side, 1 << 22), channels, side, side)
        if channels_last:
            x = x.detach().to(memory_format=torch.channels_last).requires_grad_(draw.backward)
        function = layer(channels)
        return call(draw, draw.module(function) if isinstance(function, nn.Module) else function, x)

    JOBS[name] = make


def on_rows(name: str, layer: Callable[[int], nn.Module], **widths: int) -> None:
    def make(draw: Draw) -> Contest:
        x = draw.matrix(**widths)
        return call(draw, draw.module(layer(x.shape[1])), x)

    JOBS[name] = make


# Pointwise ops, views and creation
on_matrices("gelu", lambda x: F.gelu(x))
on_matrices("swiglu", lambda x, y: F.silu(x) * y, 2)
on_matrices("arithmetic", lambda x, y: (x * y + 1).clamp(-1, 2) - x.abs(), 2)
on_matrices("transcendental", lambda x: x.sin() + x.square().log1p() + x.tanh())
on_matrices("special_functions", lambda x: (x.abs() + 1).lgamma() + x.erf())
on_matrices("transpose", lambda x: x.t().contiguous())
on_matrices("concatenate", lambda x, y: torch.cat([x, y[:, 1:]], 1), 2)
on_matrices("pad_and_flip", lambda x: F.pad(x, (1, 2)).flip(1))
on_matrices("triangle", lambda x: x.tril() + torch.arange(x.shape[1]) / x.shape[1])

# Reductions, scans and sorts
on_matrices("sum_all", lambda x: x.square().sum())
on_matrices("sum_rows", lambda x: x.sum(1))
on_matrices("sum_columns", lambda x: x.sum(0))
on_matrices("variance", lambda x: torch.var_mean(x, 1))
on_matrices("max_with_index", lambda x: tuple(x.max(1)))
on_matrices("logsumexp", lambda x: x.logsumexp(1))
on_matrices("cumsum_rows", lambda x: x.cumsum(1))
on_matrices("cumsum_narrow", lambda x: x.cumsum(1), low=3, high=16)
on_matrices("cumsum_columns", lambda x: x.cumsum(0))
on_matrices("sort", lambda x: x.sort(stable=True)[0], high=1 << 17, most=1 << 20)
on_matrices("topk_router", lambda x: x.topk(4)[0], low=8, high=256, most=1 << 20)
on_matrices("topk_vocabulary", lambda x: x.topk(50)[0], low=30_000, high=150_000, most=1 << 22)

# Normalization
on_matrices("softmax", lambda x: x.softmax(1))
on_matrices("softmax_long", lambda x: x.log_softmax(1), low=30_000, high=1 << 21)
on_rows("layer_norm", nn.LayerNorm, low=128)
on_rows("rms_norm", nn.RMSNorm, low=128)
on_rows("rms_norm_narrow", nn.RMSNorm, low=8, high=128)
on_images("softmax_middle", lambda _: lambda x: x.softmax(1))
on_images("group_norm", lambda channels: nn.GroupNorm(4, channels))
on_images("batch_norm", nn.BatchNorm2d)
on_images("batch_norm_channels_last", nn.BatchNorm2d, channels_last=True)

# Pooling, resizing and convolutions
on_images("average_pool", lambda _: nn.AvgPool2d(2))
on_images("adaptive_pool", lambda _: nn.AdaptiveAvgPool2d(7))
on_images("max_pool", lambda _: nn.MaxPool2d(3, 2, 1))
on_images("max_pool_channels_last", lambda _: nn.MaxPool2d(3, 2, 1), channels_last=True)
on_images("bilinear", lambda _: nn.Upsample(scale_factor=2, mode="bilinear"))
on_images("nearest", lambda _: nn.Upsample(scale_factor=2))
on_images("patch_embedding", lambda channels: nn.Conv2d(channels, 192, 4, 4))


@job
def depthwise_conv1d(draw: Draw) -> Contest:
    channels, length = draw.size(64, 2048), draw.size(64, 2048)
    x = draw.tensor(draw.rows(channels * length, 1 << 22), channels, length)

    def convolve(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.silu(F.conv1d(x, weight, bias, padding=3, groups=channels)[..., :length])

    return call(draw, convolve, x, draw.tensor(channels, 1, 4), draw.tensor(channels))


@job
def sort_integers(draw: Draw) -> Contest:
    keys = torch.randint(draw.choose(64, 50_000, 1 << 40), (draw.size(1 << 12, 1 << 20),))
    return call(draw, lambda keys: tuple(keys.sort(stable=True)), keys)


@job
def dropout(draw: Draw) -> Contest:
    return call_random(draw, lambda x: F.dropout(x, 0.1), draw.matrix())


@job
def noise(draw: Draw) -> Contest:
    return call_random(draw, lambda x: x + torch.randn_like(x), draw.matrix())


@job
def foreach(draw: Draw) -> Contest:
    width = draw.size(32, 512)
    xs, ys = ([draw.tensor(width, width).detach() for _ in range(12)] for _ in range(2))
    return call(
        draw, lambda xs, ys: torch._foreach_lerp(xs, torch._foreach_mul(ys, ys), 0.1), xs, ys
    )


def rotary_inputs(draw: Draw) -> tuple[Tensor, Tensor]:
    length, width = draw.size(32, 2048), draw.choose(32, 64, 80, 128)
    x = draw.tensor(draw.rows(4 * length * width), 4, length, width)
    return x, torch.randn(length, width // 2)


@job
def rotary(draw: Draw) -> Contest:
    x, angles = rotary_inputs(draw)
    angles = angles.repeat(1, 2).to(x.dtype)

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin

    return call(draw, rotate, x, angles.cos(), angles.sin())


@job
def rotary_complex(draw: Draw) -> Contest:
    x, angles = rotary_inputs(draw)

    def rotate(x: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    return call(draw, rotate, x, torch.polar(torch.ones_like(angles), angles))


@job
def embedding(draw: Draw) -> Contest:
    table = draw.tensor(draw.size(256, 16_384), draw.size(32, 1024))
    ids = torch.randint(len(table), (draw.rows(table.shape[1]),))
    return call(draw, lambda ids, table: F.embedding(ids, table), ids, table)


@job
def gather(draw: Draw) -> Contest:
    x = draw.matrix(most=1 << 22)
    return call(draw, lambda x, index: x.gather(1, index), x, torch.randint(x.shape[1], x.shape))


@job
def index_add(draw: Draw) -> Contest:
    x = draw.matrix(high=1024)
    index = torch.randint(len(x), (len(x),))
    return call(draw, lambda x, index: torch.zeros_like(x).index_add(0, index, x), x, index)


@job
def cross_entropy(draw: Draw) -> Contest:
    x = draw.matrix(10, 50_000)
    labels = torch.randint(x.shape[1], (len(x),))
    return call(draw, lambda x, labels: F.cross_entropy(x, labels), x, labels)


@job
def linear(draw: Draw) -> Contest:
    x = draw.matrix(64, 2048, 1 << 21)
    return call(draw, draw.module(nn.Linear(x.shape[1], draw.size(64, 2048))), x)


@job
def linear_few_rows(draw: Draw) -> Contest:
    x = draw.tensor(draw.size(1, 8), draw.size(512, 4096))
    return call(draw, draw.module(nn.Linear(x.shape[1], draw.size(512, 4096))), x)


@job
def batched_matmul(draw: Draw) -> Contest:
    m, k, n = (draw.size(4, 192) for _ in range(3))
    batch = draw.rows(m * k + k * n + m * n)
    return call(draw, lambda x, y: x @ y, draw.tensor(batch, m, k), draw.tensor(batch, k, n))


@job
def grouped_matmul(draw: Draw) -> Contest:
    experts, k, n = draw.size(4, 64), draw.size(64, 512, 8), draw.size(64, 512, 8)
    x, weights = draw.tensor(draw.size(256, 4096), k), draw.tensor(experts, k, n)
    ends = torch.randint(experts, (len(x),)).bincount(minlength=experts).cumsum(0).int()
    return call(draw, lambda x, w, ends: F.grouped_mm(x, w, offs=ends), x, weights, ends)
