"""PyTorch's fused attention kernels, as plain ops. A test must enable one for SDPA to use it.

Each gives its statistics in the shape that PyTorch's own fake kernel does, and wants them so.
"""

import math

import torch
from torch.nn import functional as F

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def _scores(q, k, bias, is_causal, scale):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1).float()
    scores = q.float() @ k.mT * scale + (0 if bias is None else bias)
    kept = torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).tril()
    return scores.masked_fill(~kept, -math.inf) if is_causal else scores


def _fake(op, *args, **kwargs):
    to_meta = lambda x: x.to("meta") if torch.is_tensor(x) else x
    return op(*map(to_meta, args), **kwargs)


def _forward(op):
    names = [argument.name for argument in op._schema.arguments]

    def run(*args, scale):
        given = dict(zip(names, args))
        q, k, v = args[:3]
        scores = _scores(q, k, given.get("attn_bias"), given.get("is_causal"), scale)
        lse = scores.exp().sum(-1).log().nan_to_num(neginf=0)
        v = v.repeat_interleave(q.shape[1] // v.shape[1], 1).float()
        _, statistics, *rest = _fake(op, *args, scale=scale)
        padded = F.pad(lse, (0, statistics.shape[2] - q.shape[2])).view(statistics.shape)
        rest = [torch.empty_like(x, device=q.device) if torch.is_tensor(x) else x for x in rest]
        return ((scores - lse[..., None]).exp() @ v).to(q.dtype), padded, *rest

    return run


def _backward(op, forward):
    names = [argument.name for argument in op._schema.arguments]

    def run(*args, scale):
        given = dict(zip(names, args))
        grad, q, k, v = args[:4]
        options = () if "attn_bias" not in names else (None, True)
        assert given["logsumexp"].shape == _fake(forward, q, k, v, *options)[1].shape
        scores = _scores(q, k, given.get("attn_bias"), given.get("is_causal"), scale)
        weights = (scores - given["logsumexp"].flatten(2)[..., : q.shape[2], None]).exp()
        count, grad = q.shape[1] // k.shape[1], grad.float()
        keys, values = (x.repeat_interleave(count, 1).float() for x in (k, v))
        change = scale * weights * (grad @ values.mT - (grad * given["out"]).sum(-1, keepdim=True))
        joined = [
            x.unflatten(1, (-1, count)).sum(2) for x in (change.mT @ q.float(), weights.mT @ grad)
        ]
        results = [x.to(q.dtype) for x in (change @ keys, *joined)]
        return *results, *[None] * (len(op._schema.returns) - 3)

    return run


def register():
    for method in ("cudnn", "flash", "efficient"):
        name = f"_scaled_dot_product_{method}_attention"
        forward, backward = (getattr(aten, name + end).default for end in ("", "_backward"))
        _LIBRARY.impl(forward, _forward(forward), "CUDA")
        _LIBRARY.impl(backward, _backward(backward, forward), "CUDA")
