"""Ways to write attention around a softmax. Each takes q, k and v of [batch, heads, length, width],
and any tensors of `extras` that it names."""

import inspect
import math

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

FUSED, UNFUSED = {}, {}


def fused(function, ops=1):
    FUSED[function.__name__] = function, ops
    return function


def unfused(reason):
    return lambda function: UNFUSED.setdefault(function.__name__, (function, reason))[0]


def inputs(function, batch=2, length=70, dtype=torch.float32, device="cpu"):
    """The second batch is padded on the left, so a causal mask leaves it rows with no key."""
    heads, width = 4, 16
    learned = lambda *shape: torch.randn(shape).to(device, dtype).requires_grad_()
    kept = (torch.arange(length) >= 5 * torch.arange(batch)[:, None]).to(device)
    both = kept[:, None, None] & torch.ones(length, length, device=device).tril().bool()
    extras = {
        **{name: learned(batch, heads, length, width) for name in ("q", "k", "v", "q2", "k2")},
        "slopes": learned(heads),
        "table": learned(32, heads),
        "bias": learned(1, heads, length, length),
        "gate": learned(batch, heads, length, 1),
        "points": learned(batch, length, 3),
        "temperature": learned(),
        "kept": kept,
        "both": both,
        "added": torch.zeros_like(both, dtype=dtype).masked_fill(~both, torch.finfo(dtype).min),
        "documents": (torch.arange(length, device=device) // 30).repeat(batch, 1),
    }
    return [extras[name] for name in inspect.signature(function).parameters]


def distance(q):
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions[:, None] - positions


@fused
def bare(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


@fused
def tril(q, k, v):
    n = q.size(2)
    s = q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1)))
    s = s.masked_fill(torch.tril(torch.ones(n, n, device=q.device)) == 0, float("-inf"))
    return F.softmax(s, dim=-1) @ v


@fused
def added_triu(q, k, v):
    n = q.size(2)
    mask = torch.full((n, n), -math.inf, device=q.device, dtype=q.dtype).triu(1)
    return torch.matmul(torch.softmax(torch.matmul(q, k.mT) / 4 + mask, -1), v)


@fused
def in_place(q, k, v, kept):
    s = q @ k.mT
    s *= 0.25
    s.masked_fill_(~kept[:, None, None], -1e9)
    s += distance(q).abs() * -0.1
    return s.softmax(-1) @ v


@fused
def assigned(q, k, v):
    s = q @ k.mT
    s[:, :, distance(q) < 0] = -math.inf
    return s.softmax(-1) @ v


@fused
def einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bihd,bjhd->bhij", q, k).mul(0.25).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


@fused
def heads_last(q, k, v, slopes):
    s = torch.einsum("bhid,bhjd->bijh", q, k) * slopes
    return torch.einsum("bijh,bhjd->bihd", s.softmax(2), v)


@fused
def transposed(q, k, v):
    s = (k @ q.mT).masked_fill(distance(q) > 0, -math.inf)
    return v.mT @ s.softmax(-2)


@fused
def merged_heads(q, k, v, slopes, added):
    b, h, n, d = q.shape
    alibi = (slopes[:, None] * torch.arange(n, device=q.device) / n).to(q.dtype).repeat(b, 1)
    q, k, v = (x.reshape(b * h, n, d) for x in (q, k, v))
    s = alibi[:, None].baddbmm(q, k.mT, beta=1.0, alpha=0.25).view(b, h, n, n) + added
    return torch.bmm(F.softmax(s, -1, dtype=torch.float32).to(q.dtype).view(b * h, n, n), v)


@fused
def one_head(q, k, v):
    return torch.softmax(q[0, 0] @ k[0, 0].t(), 1).mm(v[0, 0])


@fused
def no_heads(q, k, v, kept):
    s = torch.bmm(q[:, 0], k[:, 0].mT) + (1.0 - kept[:, None].to(q.dtype)) * -10000.0
    return torch.bmm(s.softmax(2), v[:, 0])


@fused
def windows(q, k, v, table):
    q, k, v = (x[:, :, :60].unflatten(2, (6, 10)).transpose(1, 2) for x in (q, k, v))
    return (q @ k.mT + table[distance(q) + 9].permute(2, 0, 1)).softmax(-1) @ v


@fused
def repeated_heads(q, k, v):
    k, v = (x[:, :2].repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT).softmax(-1) @ v


@fused
def tiled_heads(q, k, v, slopes):
    k, v = (x[:, :2].repeat(1, 2, 1, 1) for x in (k, v))
    return (q @ k.mT * slopes[:, None, None]).softmax(-1) @ v


@fused
def one_key_head(q, k, v):
    return (q @ k[:, :1].mT).softmax(-1) @ v[:, :1]


@fused
def grouped_einsum(q, k, v, bias):
    s = torch.einsum("bgrid,bgjd->bgrij", q.unflatten(1, (2, 2)), k[:, :2])
    s = s + bias.unflatten(1, (2, 2))
    return torch.einsum("bgrij,bgjd->bgrid", s.softmax(-1), v[:, :2])


@fused
def shared_queries(q, k, v):
    return (q[:1, :, :9] @ k.mT).softmax(-1) @ v[..., :8]


@unfused("a length is always 1")
def one_query(q, k, v, kept):
    s = (q[:, :, -1:] @ k.mT).masked_fill(~kept[:, None, None], -math.inf)
    return s.softmax(-1) @ v


@fused
def soft_cap(q, k, v, added):
    return (torch.tanh(q @ k.mT / 5) * 5 + added).softmax(-1) @ v


@fused
def cap_after_mask(q, k, v):
    s = (q @ k.mT).masked_fill(distance(q) < 0, -1e9)
    return (2 * torch.tanh(s / 2)).softmax(-1) @ v


@fused
def clamped_mask(q, k, v, added):
    s = q @ k.mT + added + added
    s = torch.max(s, torch.tensor(torch.finfo(s.dtype).min, device=s.device, dtype=s.dtype))
    return s.softmax(-1) @ v


@fused
def mild_mask(q, k, v):
    return (q @ k.mT - 1000).masked_fill(distance(q) <= 0, -1000.0).softmax(-1) @ v


@fused
def scaled_mask(q, k, v):
    return ((q @ k.mT).masked_fill(distance(q) < 0, -1e4) * -1e-4).softmax(-1) @ v


@fused
def two_levels(q, k, v, kept):
    s = torch.where(distance(q) >= 0, q @ k.mT, -1e4)
    return s.masked_fill(~kept[:, None, None], -1e9).softmax(-1) @ v


@fused
def empty_rows_are_uniform(q, k, v, both):
    return (q @ k.mT).masked_fill(~both, torch.finfo(q.dtype).min).softmax(-1) @ v


@fused
def empty_rows_of_a_sum(q, k, v, both):
    return (q @ k.mT + (~both) * -1e30).softmax(-1) @ v


@fused
def empty_rows_are_nan(q, k, v, both):
    return torch.where(both, q @ k.mT, -math.inf).softmax(-1) @ v


@fused
def empty_rows_cleared(q, k, v, both):
    return (q @ k.mT).masked_fill(~both, -math.inf).softmax(-1).nan_to_num() @ v


@fused
def masked_twice(q, k, v, both):
    return (q @ k.mT).masked_fill(~both, -1e9).softmax(-1).masked_fill(~both, 0.0) @ v


@fused
def padded_queries(q, k, v, kept):
    pairs = kept[:, None, :, None] & kept[:, None, None]
    return (q @ k.mT).masked_fill(~pairs, -1e9).softmax(-1) @ v


@fused
def packed(q, k, v, documents):
    same = (documents[:, :, None] == documents[:, None]) & (distance(q) >= 0)
    return (q @ k.mT).masked_fill(~same[:, None], -math.inf).softmax(-1) @ v


@fused
def window(q, k, v, slopes):
    s = q @ k.mT - slopes.view(-1, 1, 1) * distance(q)
    return s.masked_fill((distance(q) < 0) | (distance(q) > 9), -math.inf).softmax(-1) @ v


@fused
def buckets(q, k, v, table):
    far = (distance(q).abs().float().clamp(min=1).log() * 3.3).long().clamp(max=15)
    bias = F.embedding(far + 16 * (distance(q) > 0), table).permute(2, 0, 1).unsqueeze(0)
    return (q @ k.mT + bias).softmax(-1) @ v


@fused
def dense_bias(q, k, v, bias, temperature):
    return ((q @ k.mT + bias) * temperature.sigmoid()).softmax(-1) @ v


@fused
def in_space(q, k, v, points):
    squares = (points[:, :, None] - points[:, None]).square().sum(-1)
    return (q @ k.mT - squares[:, None]).softmax(-1) @ v


@fused
def forgetting(q, k, v, gate):
    decay = F.logsigmoid(gate).cumsum(2)
    return (q @ k.mT + decay - decay.mT).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v


@fused
def relative_keys(q, k, v, k2):
    near = q @ k2[0, 0, :9].mT
    index = (distance(q).clamp(-4, 4) + 4).expand(*q.shape[:2], -1, -1)
    return (q @ k.mT + near.gather(-1, index)).softmax(-1) @ v


@fused
def scores_read_twice(q, k, v):
    s = q @ k.mT / 4
    return (F.leaky_relu(s) + s.detach().sin() * s).softmax(-1) @ v


@fused
def mask_from_scores(q, k, v):
    s = q @ k.mT
    return s.masked_fill(s < 7, -math.inf).softmax(-1) @ v


@fused
def subtracted_maximum(q, k, v):
    s = q @ k.mT
    s = s - s.amax(-1, keepdim=True).detach()
    return s.masked_fill(distance(q) < 0, -torch.finfo(s.dtype).max).softmax(-1) @ v


@fused
def by_hand(q, k, v):
    s = q @ k.mT
    powers = (s - s.max(-1, keepdim=True).values).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


@fused
def logarithms(q, k, v):
    return (q @ k.mT).log_softmax(-1).exp() @ v


@fused
def sink(q, k, v, slopes, added):
    sinks = slopes.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    s = torch.cat([q @ k.mT / 4 + added, sinks], -1)
    return (s - s.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


@fused
def sink_of_zero(q, k, v, both):
    s = (q @ k.mT).masked_fill(~both, -math.inf)
    return F.pad(s, (1, 0)).softmax(-1)[..., 1:] @ v


@fused
def gated_rows(q, k, v, gate, slopes):
    return (q @ k.mT).softmax(-1) * gate * slopes[:, None, None] @ v


@fused
def checkpointed(q, k, v, slopes):
    attend = lambda q, k, v: (q @ k.mT * slopes[:, None, None]).softmax(-1) @ v
    return checkpoint(attend, q, k, v, use_reentrant=False)


@fused
def written_afterwards(q, k, v):
    k = k.clone()
    s = q @ k.detach().mT.clone()
    k.mul_(2)
    return s.softmax(-1) @ (v + k)


@fused
def cached_keys(q, k, v):
    cache = torch.zeros_like(k)
    cache[:, :, :40] = k[:, :, :40]
    output = (q @ cache.mT).softmax(-1) @ v
    return output + cache


@fused
def chunks(q, k, v):
    q, k, v = (x[:, :, : x.shape[2] // 5 * 5].unflatten(2, (-1, 5)) for x in (q, k, v))
    return (q @ k.mT).masked_fill(distance(q) < 0, -1e9).softmax(-1) @ v


@fused
def pooled(q, k, v):
    return F.linear(q, k[0, 0]).softmax(-1) @ v[0, 0]


@fused
def without_gradients(q, k, v, bias):
    with torch.no_grad():
        extra = bias.sin()
    return (q @ k.mT + extra + bias.data).softmax(-1) @ v


@fused
def shapes_and_tuples(q, k, v):
    shape, parts = q.size()[:-1] + (16,), torch.cat([k, v], -1).chunk(2, -1)
    return (q.view(shape) @ parts[0].view(shape).mT).softmax(-1) @ parts[1].view(shape)


@fused
def shortened(q, k, v, gate):
    q, k, v, gate = (x[:, :, 1:].sin() for x in (q, k, v, gate))
    attend = lambda q, k, v: (q @ k.mT + gate.mT).masked_fill(distance(q) < 0, -1e9).softmax(-1) @ v
    return checkpoint(attend, q, k, v, use_reentrant=False)


@fused
def with_a_prefix(q, k, v, k2):
    k, v = (torch.cat([k2[:, :, :3], x], 2) for x in (k, v))
    kept = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(3)
    return (q @ k.mT).masked_fill(~kept, -math.inf).softmax(-1) @ v


@fused
def activations(q, k, v):
    s = q @ k.mT / 4
    s = (
        F.elu(s)
        + F.gelu(s)
        + F.softplus(s)
        - F.silu(s)
        - F.mish(s)
        + F.hardtanh(s)
        + F.logsigmoid(s)
    )
    return (s + F.hardswish(s) - s.relu().square() / 8).softmax(-1) @ v


@fused
def all_written_afterwards(q, k, v, bias):
    q, bias = q.mT.contiguous().mT + 1, bias + 1
    output = (q / 4 @ k.mT + bias).softmax(-1) @ v
    output += q.mul_(2)
    return output * bias.zero_().add_(2)[..., :1]


def differential(q, k, v, q2, k2, temperature):
    return ((q @ k.mT).softmax(-1) - temperature * (q2 @ k2.mT).softmax(-1)) @ v


def two_values(q, k, v, k2):
    return (q @ k.mT).softmax(-1) @ v + (k @ q.mT).softmax(-1) @ k2


def stacked(q, k, v):
    return bare(bare(q, k, v), k, v)


for twice in (differential, two_values, stacked):
    fused(twice, ops=2)


@unfused("its result is returned")
def returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


@unfused("its result is returned, or read elsewhere")
def entropy(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v + (weights * weights.log()).mean()


@unfused("its scores are returned, or read elsewhere")
def scores_returned(q, k, v):
    s = q @ k.mT
    return s.softmax(-1) @ v, s.logsumexp(-1)


@unfused("another dimension")
def over_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


@unfused("not pointwise")
def cumulative(q, k, v):
    return (q @ k.mT / 8).cumsum(-1).softmax(-1) @ v


@unfused("other pairs")
def symmetric(q, k, v):
    s = q @ k.mT
    return (s + s.mT).softmax(-1) @ v


@unfused("is applied to its result")
def squared_weights(q, k, v):
    return (q @ k.mT).softmax(-1).square() @ v


@unfused("its result is masked")
def masked_afterwards(q, k, v, both):
    return (q @ k.mT).softmax(-1).masked_fill(~both, 0) @ v


@unfused("not pointwise")
def maximum_then_cap(q, k, v):
    s = q @ k.mT
    return (s - s.amax(-1, keepdim=True)).tanh().softmax(-1) @ v


@unfused("not pointwise")
def maximum_of_columns(q, k, v):
    s = q @ k.mT
    return (s - s.amax(-2, keepdim=True)).softmax(-1) @ v


@unfused("between two masks")
def maximum_between_masks(q, k, v, both):
    s = (q @ k.mT).masked_fill(~both, -1e9)
    return (s - s.amax(-1, keepdim=True)).masked_fill(distance(q) < 0, -1e4).softmax(-1) @ v


@unfused("does not subtract the maximum")
def bare_powers(q, k, v, both):
    powers = (q @ k.mT).masked_fill(~both, -1e9).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


@unfused("hook")
def hooked(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    weights.register_hook(lambda grad: grad * 2)
    return weights @ v


@unfused("hidden from autograd")
def clamped_data(q, k, v):
    s = q @ k.mT
    s.data.clamp_(-3, 3)
    return s.softmax(-1) @ v


@unfused("not pointwise")
def top_keys(q, k, v):
    s = q @ k.mT
    return s.masked_fill(s < s.topk(8).values[..., -1:], -math.inf).softmax(-1) @ v


@unfused("not computed pointwise")
def talking_heads(q, k, v, table):
    s = torch.einsum("bhij,hg->bgij", q @ k.mT, table[:4])
    return s.softmax(-1) @ v


@unfused("read elsewhere")
def diagonal_of_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v - weights.diagonal(0, -2, -1)[..., None] * v


@unfused("not pointwise")
def relative_shift(q, k, v):
    s = q @ k.mT
    shifted = F.pad(s, (1, 0)).view(*s.shape[:2], -1, s.shape[2])[:, :, 1:]
    return shifted.softmax(-1) @ v
