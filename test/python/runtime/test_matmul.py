import itertools

import pytest
import torch
from modules import compile_ir, matmul_ir, tensor_type
from shiplap._runtime import Module

pytestmark = pytest.mark.gpu
FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# batch, m, k, n
SHAPES = [(3, 17, 9, 33), (1, 1, 5, 1), (2, 4, 1, 3), (2, 3, 0, 5), (2, 0, 3, 5), (5, 64, 40, 24)]
SHAPES += [(4, 13, 64, 16)]


def check(device, dtype, shapes, flips="NNN", batched=False, bias=False):
    module = Module(compile_ir(matmul_ir(dtype, flips, batched, bias)), device)
    for batch, m, k, n in shapes:
        lead = (batch,) if batched else ()
        lhs, rhs, row = (
            torch.randn(shape, device=device).to(dtype)
            for shape in ((*lead, m, k), (*lead, k, n), (n,))
        )
        inputs = [t.mT.contiguous() if flip == "T" else t for t, flip in zip((lhs, rhs), flips)]
        (result,) = module.run(inputs + [row] * bias)
        exact = lhs.double() @ rhs.double() + row.double() * bias
        # One rounding of the result, and sums in at least fp32.
        sums = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        torch.testing.assert_close(
            (result.mT if flips[2] == "T" else result).double(),
            exact,
            rtol=torch.finfo(dtype).eps,
            atol=2 * sums * (k + 1),
        )


@pytest.mark.parametrize("flips", list(map("".join, itertools.product("NT", repeat=3))))
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_transpositions(device, dtype, flips):
    check(device, dtype, SHAPES, flips, batched=flips.count("T") % 2 == 1)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_bias(device, dtype, batched):
    check(device, dtype, SHAPES, "NTN", batched, bias=True)


@pytest.mark.parametrize("flips", ["NTN", "TNN"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_several_tiles_on_several_threads(device, dtype, flips):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        shapes = [(1, 1030, 3, 40), (1, 9, 1100, 7), (3, 20, 30, 1100)]
        check(device, dtype, shapes, flips, batched=True, bias=True)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("flips", ["NTN", "TNN"])
def test_fewer_products_than_threads(device, flips):
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        shapes = [(3, 133, 20, 30), (2, 40, 70, 50)]
        check(device, torch.float32, shapes, flips, batched=True, bias=True)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("bias", [False, True])
def test_more_batches_than_a_grid_has_room_for(device, bias):
    check(device, torch.float32, [(2 * 65535 + 3, 2, 3, 2)], "NTN", batched=True, bias=bias)


@pytest.mark.needs_emulator
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_heuristic_that_refuses_every_option(device, dtype, monkeypatch):
    monkeypatch.setenv("SHIPLAP_EMULATOR_MATMUL_REFUSES", "options")
    check(device, dtype, SHAPES, "NTN", batched=True, bias=True)


@pytest.mark.needs_emulator
def test_a_heuristic_that_refuses_everything_is_an_error_with_the_sizes(device, monkeypatch):
    monkeypatch.setenv("SHIPLAP_EMULATOR_MATMUL_REFUSES", "all")
    with pytest.raises(RuntimeError, match="cuBLASLt cannot compute .*1 x 17 x 33 x 9"):
        check(device, torch.float32, SHAPES)


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_divisor_and_a_sum_in_place(device, dtype, accumulates):
    a, b, c = (tensor_type(symbols, dtype) for symbols in ([0, 1], [1, 2], [0, 2]))
    text = f"""
    func.func @f(%a: {a}, %b: {b}, %c: {c} {{lap.storage = array<i64: 0, 0>}})
        -> ({c} {{lap.storage = array<i64: 0, 0>}})
        attributes {{lap.symbols = array<i64: 64, 64, 64, 2>}} {{
      %p = lap.matmul %a, %b : ({a}, {b}) -> {c}
      %s = lap.scaled_sum %p {"onto %c" * accumulates} over <s3>
          : ({c}{f", {c}" * accumulates}) -> {c}
      return %s : {c}
    }}"""
    module = Module(compile_ir(text), device)
    for m, k, n in [(17, 9, 33), (3, 0, 5), (1, 5, 1), (40, 1100, 24)]:
        lhs, rhs, old = (torch.randn(s, device=device).to(dtype) for s in ((m, k), (k, n), (m, n)))
        exact = (lhs.double() @ rhs.double() + old.double() * accumulates) / 3
        result = old if accumulates else old.fill_(torch.nan)
        assert module.run([lhs, rhs, result], [m, k, n, 3]) == [None]
        sums = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        limits = {"rtol": 2 * torch.finfo(dtype).eps, "atol": 2 * sums * (k + 1)}
        torch.testing.assert_close(result.double(), exact, **limits)
    with pytest.raises(ValueError, match="divisor must be positive"):
        module.run([lhs, rhs, result], [m, k, n, 0])
