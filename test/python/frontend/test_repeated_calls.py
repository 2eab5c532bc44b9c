"""A call like earlier ones takes quicker ways, which must still notice all that differs."""

import contextlib
from unittest import mock

import pytest
import shiplap
import torch
from shiplap._compile import shortcuts
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

attend = shiplap.scaled_dot_product_attention


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def test_each_output_keeps_its_place_and_a_misaligned_input_is_copied():
    def function(x, y):
        return y * torch.tensor([1.0, 2.0]).sum(), x, len(x) + 1, (x + y)[1:], x.sum(0)

    compiled, x, y = shiplap.compile(function, strict=True), *torch.randn(2, 4, 32)
    for given in x, x, x, misaligned(x), x:
        torch.testing.assert_close(compiled(given, y), function(given, y))


def test_a_torch_function_sees_sizes_being_read_without_being_compiled():
    class Counted(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    compiled = shiplap.compile(lambda x: x.view(len(x), 2, 4) * 2, strict=True)
    with Counted():
        for rows in 3, 5, 5:
            assert compiled(torch.ones(rows, 8)).sum() == 16 * rows


@pytest.fixture
def through_dynamo():
    with mock.patch.object(shortcuts, "learn", wraps=shortcuts.learn) as learn:
        yield learn


@pytest.mark.gpu
def test_attention_passes_dynamo_by_for_equal_calls_alone(device, through_dynamo):
    def check(q, k, v, **options):
        wanted = F.scaled_dot_product_attention(*(x.cpu() for x in (q, k, v)), **options)
        for _ in range(2):
            through_dynamo.reset_mock()
            got = attend(q, k, v, **options)
            torch.testing.assert_close(got.cpu(), wanted, atol=1e-4, rtol=1e-4)
            assert got.requires_grad == wanted.requires_grad
        assert not through_dynamo.called

    q, k, v = (torch.randn(2, 2, 16, 16, device=device) for _ in range(3))
    check(q, k, k)
    check(q, k, v)
    check(k, v, q)
    check(q, k, v.mT)
    check(q, k, v, scale=0.5)
    check(q, k, v.requires_grad_())
    with pytest.raises(ValueError, match="one dtype"):
        attend(q, k, v.half())
    with pytest.raises(ValueError, match="one length"):
        attend(q, k, v[:, :, 1:])


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.device("cpu"),
        lambda: torch.autograd.forward_ad.dual_level(),
        lambda: contextlib.nullcontext(torch.compiler.reset()),
    ],
)
def test_attention_follows_pytorchs_state(change, through_dynamo):
    q, k, v = (torch.randn(2, 2, 16, 16) for _ in range(3))
    wanted = attend(q, k, v)
    through_dynamo.reset_mock()
    with change():
        torch.testing.assert_close(attend(q, k, v), wanted)
    assert through_dynamo.called


def test_a_graph_without_gradients_keeps_views_and_the_grad_mode():
    def turn_off(x):
        torch.set_grad_enabled(False)
        return x * 2

    x = torch.randn(4, 4, requires_grad=True)
    assert not shiplap.compile(lambda x: x.detach().sin(), strict=True)(x).requires_grad
    view = shiplap.compile(lambda x: (x[1:], x > 0), strict=True)(x)[0]
    assert view.requires_grad and view.data_ptr() == x[1:].data_ptr()
    with torch.enable_grad():
        shiplap.compile(turn_off)(x)
        assert not torch.is_grad_enabled()
