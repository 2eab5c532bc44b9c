"""Large bf16 products on a CPU, with a remainder in each direction of each tile.

The operands are small whole numbers, so every sum is exact in any order.
"""

import pytest
import torch
from modules import compile_ir, matmul_ir, tensor_type
from shiplap._runtime import Module

# m, k, n
SHAPES = [(128, 128, 128), (1031, 129, 161), (133, 1101, 547)]


def whole_numbers(*shape, dtype=torch.bfloat16):
    return torch.randint(-4, 5, shape).to(dtype)


@pytest.fixture(autouse=True, params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("flips", ["NNN", "NTN", "TNN", "TTN"])
def test_a_batch_with_a_bias(flips):
    module = Module(compile_ir(matmul_ir(torch.bfloat16, flips, True, True)), torch.device("cpu"))
    for m, k, n in SHAPES:
        lhs, rhs, bias = whole_numbers(2, m, k), whole_numbers(2, k, n), whole_numbers(n)
        lhs[0, 1, 0] = rhs[1, 0, 1] = torch.inf  # It must reach no neighbour through the padding.
        inputs = [x.mT.contiguous() if flip == "T" else x for x, flip in zip((lhs, rhs), flips)]
        exact = (lhs.float() @ rhs.float() + bias).bfloat16()
        (result,) = module.run([*inputs, bias])
        torch.testing.assert_close(result, exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_mean_onto_an_old_value(dtype):
    a, b = (tensor_type(symbols, torch.bfloat16) for symbols in ([0, 1], [1, 2]))
    c = tensor_type([0, 2], dtype)
    text = f"""
    func.func @f(%a: {a}, %b: {b}, %c: {c}) -> {c}
        attributes {{lap.symbols = array<i64: 64, 64, 64>}} {{
      %p = lap.matmul %a, %b bias %c over <4> {{accumulate}} : ({a}, {b}, {c}) -> {c}
      return %p : {c}
    }}"""
    module = Module(compile_ir(text), torch.device("cpu"))
    for m, k, n in SHAPES:
        lhs, rhs, old = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(m, n, dtype=dtype)
        exact = ((lhs.float() @ rhs.float() + old) / 4).to(dtype)
        assert torch.equal(module.run([lhs, rhs, old])[0], exact)
