"""A warm step never makes the host wait for the GPU, whatever it has on the CPU."""

import contextlib
import copy

import gpt
import pytest
import ranks
import shiplap
import torch
from torch import nn

pytestmark = pytest.mark.needs_gpu


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_wait_is_noticed(device):
    x = torch.ones(3, device=device)
    for wait in (x.cpu, x.nonzero, x[0].item, lambda: torch.ones(1).to(device)):
        with no_waits(), pytest.raises(RuntimeError, match="synchronizing"):
            wait()


@torch.library.custom_op("shiplap_test::scale", mutates_args=())
def scale(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    return x * factor.item()


scale.register_fake(lambda x, factor: torch.empty_like(x))
scale.register_autograd(
    lambda ctx, grad: (scale(grad, ctx.factor), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "factor", inputs[1]),
)

# Each has a function of a CUDA tensor and one more argument, and that argument at each step.
CASES = {
    "a constant": (lambda x, _: x * torch.tensor(2.8), lambda step: None),
    "where": (lambda x, _: torch.where(x > 0, x, torch.tensor(-1.0)), lambda step: None),
    "a float": (lambda x, t: (x / t).softmax(-1) * x, lambda step: 1.5 + step),
    "scalars": (
        lambda x, s: x * s[0] * (s[0] + s[1]).exp(),
        lambda step: (torch.tensor(step / 4), torch.tensor(0.5)),
    ),
    "pinned": (
        lambda x, y: x * y.to(x.device, non_blocking=True).mean(),
        lambda step: torch.full((300, 300), step + 1.0).pin_memory(),
    ),
    "a result": (lambda x, n: (x * n, n.sqrt(), n[None]), lambda step: torch.tensor(step + 2.0)),
    "a fallback's scalar": (lambda x, s: scale(x.sin(), s + 1), lambda step: torch.tensor(step)),
    "a fallback on the CPU": (
        lambda x, s: x * s.median(),
        lambda step: torch.arange(5.0) + step,
    ),
}


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("name", CASES)
def test_values_on_the_cpu(device, name):
    function, argument_at = CASES[name]
    compiled = shiplap.compile(function, strict="fallback" not in name)

    def step(function, x, argument):
        outputs = torch.utils._pytree.tree_leaves(function(x, argument))
        return outputs, torch.autograd.grad(outputs[0].sum(), x)

    for number in range(5):
        x, argument = torch.randn(4, 8, device=device, requires_grad=True), argument_at(number)
        with no_waits() if number > 2 else contextlib.nullcontext():
            got = step(compiled, x, argument)
        torch.testing.assert_close(got, step(function, x, argument))


def test_an_input_may_be_overwritten_as_soon_as_the_call_returns(device):
    compiled = shiplap.compile(lambda x, y: x + y.to(x.device), strict=True)
    for count in (4, 40_000):
        x, y = torch.zeros(count, device=device), torch.ones(count).pin_memory()
        result = compiled(x, y)
        y.zero_()
        assert result.sum().item() == count


class Counting(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer, self.steps = nn.Linear(8, 8, device=device), torch.zeros(())

    def forward(self, x):
        self.steps += 1
        return self.layer(x) / self.steps


def test_a_counter_on_the_cpu(device):
    model, x = Counting(device), torch.randn(4, 8, device=device)
    reference, compiled = copy.deepcopy(model), shiplap.compile(model, strict=True)
    for number in range(3):
        with no_waits() if number else contextlib.nullcontext():
            compiled(x).sum().backward()
        reference(x).sum().backward()
    assert model.steps.is_cpu and model.steps == 3
    torch.testing.assert_close(model.layer.weight.grad, reference.layer.weight.grad)


def data_parallel_steps(rank, size):
    model = gpt.Gpt(50, 1, 32, 2).to(ranks.device)
    model = shiplap.DistributedDataParallel(model, strict=True)
    optimizer = torch.optim.AdamW(model.parameters())
    inputs = *torch.randint(50, (2, 2, 20), device=ranks.device), gpt.causal_mask(20, ranks.device)
    for number in range(4):
        with no_waits() if number > 1 else contextlib.nullcontext():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                with model.no_sync():
                    model(*inputs).backward()
                model(*inputs).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()


def test_a_data_parallel_step():
    ranks.run(data_parallel_steps, 2)
