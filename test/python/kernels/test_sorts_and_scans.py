"""Sorts and scans, on both sides of each length at which their kernels change their plan."""

import itertools

import pytest
import shiplap
import torch
from compare import assert_near

pytestmark = pytest.mark.gpu


def numbers(dtype, *shape):
    """With many ties, and each dtype's extremes."""
    x = torch.randint(-40, 40, shape)
    if dtype == torch.bool:
        return x > 0
    if dtype.is_floating_point:
        x, extremes = x / 8, [torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0]
    else:
        extremes = [torch.iinfo(dtype).min, torch.iinfo(dtype).max]
    x = x.to(dtype)
    for extreme in extremes:
        x[torch.rand(shape) < 0.01] = extreme
    return x


def assert_same(got, wanted):
    got = torch.utils._pytree.tree_map(torch.Tensor.cpu, got)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def first(x, k, dim, largest):
    """What `topk` gives if it breaks ties by position."""
    return [y.narrow(dim, 0, k) for y in x.sort(dim=dim, descending=largest, stable=True)]


DTYPES = "float32 float64 bfloat16 float16 int64 int32 int8 uint8 bool"


def test_each_dtype_in_each_layout(device):
    def sorts(tensors):
        return [
            list(x.sort(dim=at % 3, descending=at % 2 == 1, stable=True))
            for at, x in enumerate(tensors)
        ]

    tensors = [numbers(getattr(torch, name), 70, 3, 13) for name in DTYPES.split()]
    tensors[3] = tensors[3].permute(2, 0, 1)
    got = shiplap.compile(sorts, strict=True)([x.to(device) for x in tensors])
    assert_same(got, sorts(tensors))
    assert torch.equal(got[0][0].signbit().cpu(), sorts(tensors)[0][0].signbit())


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_one_module_selects_any_count_of_any_length(device, dtype):
    compiled = shiplap.compile(lambda x, k: list(x.topk(k)), strict=True)
    cases = [(5, 3), (64, 64), (65, 2), (2048, 7), (2049, 2049), (4200, 50), (4200, 2100)]
    if device.type == "cpu":  # The emulator is slow.
        cases += itertools.product([8192, 8193, 65_537, 200_003], [2, 50, 4096, 4097, 8192])
        cases += [(50_001, 50_001)]
    for length, k in cases:
        x = numbers(dtype, 2, length)
        x[1] = torch.arange(length)  # Each element beats all before it.
        assert_same(compiled(x.to(device), k), first(x, k, 1, True))


def test_long_rows_of_each_width_of_key(device):
    def sorts(tensors):
        return [list(x.sort(descending=at % 2 == 1, stable=True)) for at, x in enumerate(tensors)]

    length = 70_001 if device.type == "cpu" else 2100
    tensors = [numbers(dtype, 2, length) for dtype in (torch.float16, torch.bfloat16, torch.int64)]
    tensors[2][1] = torch.randint(-3, 9000, (length,))
    got = shiplap.compile(sorts, strict=True)([x.to(device) for x in tensors])
    assert_same(got, sorts(tensors))


def test_a_sort_may_overwrite_its_source(device):
    x = torch.randn(3, 100)
    own = x.to(device, copy=True)
    shiplap.compile(lambda x: x.copy_(x.sort().values), strict=True)(own)
    assert_same(own, x.sort().values)


def test_scans_of_any_shape(device):
    def scans(x):
        from_the_end = [x.flip(dim).cumsum(dim).flip(dim) for dim in range(2)]
        return [
            x.cumsum(0),
            x.cumsum(1),
            (x > 0).cumsum(1),
            x.flip(0).cumsum(1).flip(0),
            *from_the_end,
        ]

    compiled = shiplap.compile(scans, strict=True)
    shapes = [(5, 3), (33, 130), (2, 5001), (1100, 3)]
    if device.type == "cpu":
        shapes += [(3, 200_003), (70_001, 2), (300, 2100)]
    for shape in shapes:
        x = torch.randint(-9, 10, shape).float()
        assert_same(compiled(x.to(device)), scans(x))


def test_each_kind_of_scan(device):
    def exact(x, small, byte):
        extremes = [x.cummax(1), x.cummin(0), byte.cummax(1), small.cummin(1)]
        return [list(pair) for pair in extremes], byte.cumsum(1), small.cumsum(0), small.cumprod(1)

    args = [numbers(dtype, 9, 77) for dtype in (torch.float32, torch.int8, torch.uint8)]
    got = shiplap.compile(exact, strict=True)(*[x.to(device) for x in args])
    assert_same(got, exact(*args))


def test_gradients_of_scans(device):
    def total(x):
        return (x.cumsum(1).sin() + x.logcumsumexp(0).cos() + x.cummax(1).values.square()).sum()

    x = torch.randn(40, 70)
    own, exact = x.to(device, copy=True).requires_grad_(), x.double().requires_grad_()
    shiplap.compile(total, strict=True)(own).backward()
    total(exact).backward()
    assert_near(own.grad.cpu(), exact.grad, 1e-4, floor=1)


def test_a_long_sum_in_bfloat16_loses_no_terms(device):
    x = torch.ones(3000, dtype=torch.bfloat16)
    got = shiplap.compile(lambda x: x.cumsum(0), strict=True)(x.to(device))
    assert_same(got, torch.arange(1, 3001).bfloat16())
