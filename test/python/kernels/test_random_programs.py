"""Seeded random programs, in which views, copies, products and reductions meet in every order."""

import contextlib
import random

import pytest
import shiplap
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


DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
VIEWS = ["", ".T", "[1:]", "[:, ::2]", "[1:3, 1:3]", "[2]", ".diagonal()", ".flatten()[3:7]"]
# Each keeps its values small and whole, so that every dtype holds them exactly.
WRITES = [
    "{x}.copy_({y} > 2)",
    "{x}.add_(({y} % 2).to({x}.dtype))",
    "{x}.mul_(({y} > 1).to({x}.dtype))",
    "{x}.masked_fill_({y} > 3, 1)",
    "{x}.index_add_(0, torch.tensor([1, 1], device=a.device), ({x}[:2] > 1).to({x}.dtype))",
    "{x}.fill_({y}.amax() > 2)",
    "{x}.copy_({y}.flip(0).cumsum(0) % 5)",
    "{x}.copy_({y}.to(torch.uint8).sort().values)",
    "{x}.zero_()",
    "{x}",
]


def writing_program(choice, inputs):
    lines = ["t = a.clone()"]
    while len(lines) < 7:
        x, y = (choice.choice("abct") + choice.choice(VIEWS) for _ in range(2))
        line = f"r{len(lines)} = " + choice.choice(WRITES).format(x=x, y=y)
        scope = dict(zip("abc", inputs()), torch=torch)
        with contextlib.suppress(RuntimeError, IndexError, TypeError):
            exec("\n".join([*lines, line]), scope)
            lines.append(line)
    body = "".join(f"    {line}\n" for line in lines)
    return f"def program(a, b, c):\n{body}    return t, r2, r6, r4.sum()\n"


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::shiplap._support.errors.FallbackWarning")
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 200))]
)
def test_a_random_program_that_writes(device, seed):
    """Its inputs have any dtypes, are slices of larger tensors, and in later calls overlap."""
    choice = random.Random(seed)
    wholes = [torch.randint(5, (8, 8)).to(device, choice.choice(DTYPES)) for _ in range(2)]
    cut = choice.choice(
        [lambda x: x[:4, :4], lambda x: x[::2, 1:5].T, lambda x: x.view(4, 4, 4)[1]]
    )

    def inputs(shift, wholes=wholes):
        first, second = (whole.clone() for whole in wholes)
        third = first.flip(0) if shift is None else first.flatten()[shift:][:16].view(4, 4)
        return cut(first), cut(second), third[:4, :4], first, second

    source, scope = writing_program(choice, lambda: inputs(None)), {"torch": torch}
    print(source)
    exec(source, scope)
    compiled = shiplap.compile(scope["program"])
    for shift in choice.sample([None, 48, 17, 20], 3):
        ours, theirs = inputs(shift), inputs(shift)
        wanted = scope["program"](*theirs[:3])
        torch.testing.assert_close((compiled(*ours[:3]), ours), (wanted, theirs), rtol=0, atol=0)
