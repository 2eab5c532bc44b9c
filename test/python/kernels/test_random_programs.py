"""Seeded random programs, in which views, copies, products and reductions meet in every order."""

import random

import pytest
import torch
import torch.nn.functional as F
from compare import check

LARGEST = 20000


def steps(choice, x):
    """Lines that could come next. `x` and `y` stand for earlier values. Some will not run."""
    pick, rank = choice.choice, x.dim()
    d, e = choice.randrange(rank), choice.randrange(rank)
    start, step, parts = pick([0, 1, 2]), pick([1, 1, 2, 3]), pick([2, 3, 4])
    window = "[" + ":, " * d + f"{start}:{pick(['', -1])}:{step}]"
    padding = [pick([0, 0, 1, 2, -1]) for _ in range(2 * min(rank, pick([1, 2, 3])))]
    return [
        f"x.permute({choice.sample(range(rank), rank)})",
        f"x.transpose({d}, {e}).flatten({min(d, e)}, {max(d, e)})",
        f"x.flatten({min(d, e)}, {max(d, e)})",
        f"x.unflatten({d}, {pick([(parts, -1), (-1, parts)])})",
        f"x.reshape(-1, {parts})",
        f"x{window}",
        f"x.select({d}, {pick([0, -1])})",
        f"x.chunk({parts}, {d})[{pick([0, -1])}]",
        f"x.unsqueeze({d}).expand(*x.shape[:{d}], {parts}, *x.shape[{d}:])",
        f"x.unfold({d}, 2, {step})",
        f"x.flip({d})",
        f"x.roll({step}, {d})",
        f"x.repeat_interleave(2, {d})",
        f"x.diagonal({start - 1}, {d}, {e})",
        "x.tril()",
        "x.contiguous()",
        f"F.pad(x, {padding})",
        f"torch.cat([x, y], {d})",
        f"torch.cat([x{window}, x.sin(), x], {d})",
        f"torch.stack([x, y], {d})",
        f"x.index_select({d}, torch.arange(5, device=x.device) * 3 % x.shape[{d}])",
        f"x.index_add({d}, torch.arange(x.shape[{d}], device=x.device) // 2, x.cos())",
        f"(t := x * 2, t{window}.mul_(x{window}.cos()))[0]",
        "x * y.cos()",
        "torch.where(y.cos() > 0.3, x, y)",
        "(x + y).sin()",
        "(x @ y / 16).sin()",
        "(x @ x.mT / 16).sin()",
        "(x.mT @ y / 16).sin()",
        f"x.mean({d}, keepdim={pick([True, False])})",
        f"x - x.mean({[d, e][: 1 + (d != e)]}, keepdim=True) / 2",
        f"x.softmax({d}) + x / 2",
        f"x.cumsum({d}).sin()",
        "F.layer_norm(x, x.shape[-1:], eps=0.1) + x",
        "F.scaled_dot_product_attention(x, y, y)",
    ]


def generate(seed, inputs, length=14):
    """The source of a function that runs on each list of inputs."""
    choice, lines = random.Random(seed), []
    runs = [[x.detach().cpu() for x in tensors] for tensors in inputs]
    while len(lines) < length:
        count = len(runs[0])
        x, y = max(choice.randrange(count), count - choice.randint(1, 3)), choice.randrange(count)
        line = f"(lambda x, y: {choice.choice(steps(choice, runs[0][x]))})(v[{x}], v[{y}])"
        try:
            values = [eval(line, {"torch": torch, "F": F, "v": v}) for v in runs]
        except (RuntimeError, IndexError, ValueError):
            continue
        if all(1 <= value.dim() <= 5 and 1 < value.numel() <= LARGEST for value in values):
            lines.append(line)
            for v, value in zip(runs, values):
                v.append(value)
    body = "".join(f"    v.append({line})\n" for line in lines)
    results = ", ".join(f"v[{i}]" for i in choice.sample(range(2, length), 2))
    return f"def program(*v):\n    v = list(v)\n{body}    return v[-1], v[-2].sin(), {results}\n"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 400))]
)
def test_a_random_program(device, seed):
    inputs = [
        [torch.randn(batch, length, 12, device=device, requires_grad=True) for _ in range(2)]
        for batch, length in ((4, 6), (5, 18))
    ]
    source, scope, compiled = generate(seed, inputs), {"torch": torch, "F": F}, None
    print(source)
    exec(source, scope)
    if seed % 2:  # Fixed sizes take other paths, in PyTorch too.
        options = {"backend": "shiplap", "dynamic": False, "options": {"strict": True}}
        compiled, inputs = torch.compile(scope["program"], **options), inputs[1:]
    for tensors in inputs:
        compiled = check(scope["program"], *tensors, compiled=compiled)
