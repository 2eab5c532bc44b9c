"""Each way in which a CPU walks a loop kernel, at sizes that leave a tail in every loop."""

import ctypes
import mmap

import pytest
import shiplap
import torch
from compare import check
from torch.nn import functional as F


@pytest.fixture(autouse=True, params=["cpu", "cpu-avx2"])
def target(request, monkeypatch):
    monkeypatch.setenv("SHIPLAP_TARGET", request.param)


def rows(x, weight, labels):
    return (
        x.softmax(-1),
        F.layer_norm(x, x.shape[-1:], weight),
        x.logsumexp(-1),
        x.max(-1),
        (x > 2).any(-1),
        F.cross_entropy(x, labels, reduction="none"),
    )


@pytest.mark.parametrize("width", [11, 200])
def test_blocks_of_short_rows(width):
    compiled = None
    for count in 1003, 16, 2:
        x, weight = (torch.randn(n, requires_grad=True) for n in ((count, width), width))
        compiled = check(rows, x, weight, torch.randint(width, (count,)), compiled=compiled)


def test_a_bad_index_in_the_last_block_of_rows():
    labels = torch.zeros(37, dtype=torch.long)
    compiled = shiplap.compile(F.cross_entropy, strict=True)
    compiled(torch.randn(37, 20), labels)
    labels[-1] = 20
    with pytest.raises(IndexError, match="20"):
        compiled(torch.randn(37, 20), labels)


def test_columns_and_middle_dimensions():
    def reduce(narrow, wide):
        return narrow.sum(0), narrow.amax(0), wide.softmax(1), wide - wide.mean(1, keepdim=True)

    compiled = None
    for count, side in (3001, 31), (5, 2):
        narrow, wide = torch.randn(count, 33), torch.randn(3, 21, side, 45)
        compiled = check(reduce, narrow.requires_grad_(), wide.requires_grad_(), compiled=compiled)


def test_costly_bodies_on_several_registers():
    activate = lambda x, y: (F.gelu(x) * F.silu(y), x.exp().sum(-1))
    compiled = None
    for count in 67, 3:
        x, y = (torch.randn(count, 1021, requires_grad=True) for _ in range(2))
        compiled = check(activate, x, y, compiled=compiled)


def test_a_tiny_last_dimension():
    def spread(x, pair):
        twice = x[..., None].expand(*x.shape, 2) * pair + torch.arange(2)
        return twice, x.unflatten(1, (-1, 2))[..., :1] * torch.arange(8), x[:, :4].tril(1)

    compiled = None
    for count in 101, 2:
        x, pair = (torch.randn(shape, requires_grad=True) for shape in ((count, 6), 2))
        compiled = check(spread, x, pair, compiled=compiled)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [9, 30, 211])
def test_indices_that_lie_close_together(dtype, width):
    x, count = torch.randn(3, width).to(dtype), 2 * width + 1
    select = shiplap.compile(lambda x, index: x.index_select(1, index), strict=True)
    steps = torch.arange(count)
    for index in steps // 2, -steps, steps ^ 1, 2 * steps, 3 * steps, steps * steps:
        assert torch.equal(select(x, index % width), x[:, index % width])
    for wrong in -1, width, 1 << 32:
        with pytest.raises(IndexError):
            select(x, torch.where(steps == count - 2, wrong, steps // 3))


def before_an_unreadable_page(tensor):
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, size + mmap.PAGESIZE)
    end = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + size
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0)
    options = {"dtype": tensor.dtype, "count": tensor.numel(), "offset": size - tensor.nbytes}
    return torch.frombuffer(memory, **options).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("width", [3, 4])
def test_no_tail_reads_past_its_tensor(width):
    norm = lambda x, weight: F.rms_norm(x, (width,), weight)
    x, grad = (before_an_unreadable_page(torch.randn(6, 37, width).double()) for _ in range(2))
    inputs = x.requires_grad_(), torch.randn(width).double().requires_grad_()
    gradients = (
        torch.autograd.grad(f(*inputs), inputs, grad) for f in (shiplap.compile(norm), norm)
    )
    torch.testing.assert_close(*gradients)
