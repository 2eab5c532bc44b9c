"""Attention from its definition, with every score in memory."""

import math
import warnings

import torch


def _on_grid(function, *grids):
    """Calls a function of one pair on all pairs."""
    for _ in range(4):
        function = torch.vmap(function)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*batching rule")
        return function(*grids)


def attention(q, k, v, score_mod=None, mask_mod=None, scale=None, kept=None):
    """The output and the log-sum-exp. `kept` multiplies the weights, as dropout does."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (1 / math.sqrt(q.size(-1)) if scale is None else scale)
    grid = torch.meshgrid(*(torch.arange(n, device=q.device) for n in scores.shape), indexing="ij")
    if score_mod:
        scores = _on_grid(score_mod, scores, *grid).to(scores.dtype)
    if mask_mod:
        scores = scores.masked_fill(~_on_grid(mask_mod, *grid), -math.inf)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)
    lse = scores.logsumexp(-1).masked_fill(empty.squeeze(-1), -math.inf)
    return (weights if kept is None else weights * kept) @ v, lse


def inputs(device, batch, heads, queries, width, **options):
    keys, groups = options.get("keys", queries), options.get("groups", heads)
    shapes = [
        (batch, heads, queries, width),
        (batch, groups, keys, width),
        (batch, groups, keys, options.get("value_width", width)),
    ]
    dtype = options.get("dtype", torch.float32)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def results(function, tensors, dtype=None):
    """The output of `function(*tensors)`, and the gradient of each floating-point tensor."""
    if dtype:
        tensors = [
            t.detach().to(dtype).requires_grad_(t.requires_grad) if t.is_floating_point() else t
            for t in tensors
        ]
    output = function(*tensors)
    generator = torch.Generator().manual_seed(1)
    seed = (torch.randint(-8, 9, output.shape, generator=generator) / 8).to(output)
    learned = [t for t in tensors if t.requires_grad]
    return [output, *torch.autograd.grad(output, learned, seed, materialize_grads=True)]


def check(fused, plain, *tensors):
    """In fp32 the error is at most 1e-4 of the largest element. In half precision it is at most
    twice that of `plain` in that dtype."""
    got, exact = results(fused, tensors), results(plain, tensors, torch.float64)
    dtype = got[0].dtype
    rounded = exact if dtype == torch.float32 else results(plain, tensors, dtype)
    # A gradient that is zero in theory, as with a single key, is rounding noise.
    noise = 1e-2 * max(x.abs().max().item() for x in exact if x.numel())
    for index, (ours, theirs, wanted) in enumerate(zip(got, rounded, exact, strict=True)):
        assert ours.shape == wanted.shape
        if wanted.numel():
            error = (ours.double() - wanted).abs().max().item()
            allowed = max(
                1e-4 * max(wanted.abs().max().item(), noise),
                2 * (theirs.double() - wanted).abs().max().item(),
            )
            assert error <= allowed, f"result {index} is off by {error}, but {allowed} is allowed"
    return got
