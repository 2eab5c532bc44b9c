"""What a mixture of experts needs: long sorts, histograms and grouped matmuls."""

import pytest
import shiplap
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch.nn import functional as F

pytestmark = pytest.mark.gpu


def test_a_stable_sort_of_any_length(device):
    route = lambda ids: (*ids.sort(stable=True), ids.float().histc(7, 0, 6))
    compiled = shiplap.compile(route, strict=True)
    # The emulator is slow. The last length is far beyond the one that was compiled for.
    for length in (300, 2, 17, 513) + (20_011,) * (device.type == "cpu"):
        ids = torch.randint(-1, 9, (length,))
        got = compiled(ids.to(device))
        torch.testing.assert_close([x.cpu() for x in got], list(route(ids)), rtol=0, atol=0)


def test_top_k_of_long_columns_with_nan(device):
    x = torch.randn(600, 2)
    x[[5, 599], [0, 1]] = torch.nan
    x[7] = torch.inf

    def select(x):
        return x.topk(9, dim=0), x.sort(dim=0, stable=True)

    got = shiplap.compile(select, strict=True)(x.to(device))
    for ours, theirs in zip(got, select(x)):
        torch.testing.assert_close([y.cpu() for y in ours], list(theirs), equal_nan=True)


def test_a_histogram_counts_its_edges_and_skips_the_rest(device):
    x = torch.cat([torch.randn(99), torch.tensor([-1.5, 2.0, torch.nan, torch.inf, 0.25])])
    histogram = lambda x: torch.histc(x, 14, -1.5, 2.0)
    assert torch.equal(shiplap.compile(histogram, strict=True)(x.to(device)).cpu(), histogram(x))


def by_loop(a, b, ends):
    parts = list(map(slice, [0, *ends.tolist()], ends.tolist()))
    if b.dim() == 3:
        rest = a.new_zeros(len(a) - ends[-1], b.shape[2])
        return torch.cat([*(a[part] @ w for part, w in zip(parts, b)), rest])
    if a.dim() == 3:
        return by_loop(b.mT, a.mT, ends).mT
    return torch.stack([a[:, part] @ b[part] for part in parts])


def grouped(a, b, ends):
    return F.grouped_mm(a, b, offs=ends)


def compare(compiled, a, b, ends, tolerance):
    args = a.requires_grad_(), b.requires_grad_(), torch.tensor(ends, device=a.device).int()
    got = outputs_and_gradients(compiled, args, {}, [])
    wanted = outputs_and_gradients(by_loop, widen(args), {}, [])
    for ours, theirs in zip([*got[0], *got[1]], [*wanted[0], *wanted[1]], strict=True):
        assert_near(ours, theirs, tolerance)


@pytest.mark.parametrize(
    "dtype, tolerance, transposed",
    [(torch.bfloat16, 2**-8, True), (torch.float32, 2e-6, True), (torch.float16, 2**-11, False)],
)
def test_groups_of_rows_with_idle_experts(dtype, tolerance, transposed, device):
    compiled = shiplap.compile(grouped, strict=True)
    weights = torch.randn(4, 136, 72).mT if transposed else torch.randn(4, 72, 136)
    for rows, ends in ((150, [0, 131, 131, 150]), (21, [3, 4, 11, 18]), (5, [0, 0, 0, 0])):
        x = torch.randn(rows, 72).to(device, dtype)
        compare(compiled, x, weights.to(device, dtype).detach(), ends, tolerance)


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 2**-8), (torch.float32, 2e-6)])
def test_fewer_experts_than_threads(dtype, tolerance, device):
    x, weights = (torch.randn(shape).to(device, dtype) for shape in ((150, 72), (4, 136, 72)))
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        compare(shiplap.compile(grouped), x, weights.mT, [0, 131, 131, 150], tolerance)
    finally:
        torch.set_num_threads(threads)


def test_more_groups_than_a_warp_has_lanes(device):
    ends = torch.randint(60, (70,)).sort().values.tolist()
    x, weights = (torch.randn(shape).to(device).bfloat16() for shape in ((60, 8), (70, 8, 8)))
    compare(shiplap.compile(grouped, strict=True), x, weights, ends, 2**-8)


@pytest.mark.parametrize("shapes", [((16, 40), (40, 24)), ((3, 16, 24), (24, 40))])
def test_groups_of_the_depth_and_of_columns(shapes, device):
    a, b = (torch.randn(shape).to(device).bfloat16() for shape in shapes)
    compare(shiplap.compile(grouped, strict=True), a, b, [7, 7, 40], 2**-8)


@pytest.mark.parametrize("ends", [[5, 3], [3, 9], [-1, 8]])
def test_ends_that_make_no_groups(ends, device):
    x, weights = (torch.randn(shape).to(device).bfloat16() for shape in ((8, 8), (2, 8, 8)))
    compiled = shiplap.compile(grouped, strict=True)
    with pytest.raises(IndexError, match=r"test_routing.py:\d+"):
        compiled(x, weights, torch.tensor(ends, device=device).int()).cpu()
        compiled(x, weights, torch.tensor([4, 8], device=device).int())
