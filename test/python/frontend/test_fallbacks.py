"""PyTorch's samples of all its ops and modules. Compiled, with fallbacks, each equals eager.

A share of them runs by default, in one dtype besides float32. `--slow` runs all, in every dtype.
"""

import contextlib
import itertools
import sys
import zlib
from unittest import mock

import pytest
import shiplap
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch.testing._internal import common_methods_invocations as invocations
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
SHARE = 40
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.complex32: 1e-2}
DTYPES = [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool, torch.uint8]
DTYPES += [torch.int8, torch.int16, torch.int32, torch.int64]
# Eager updates running statistics again when it repeats a checkpoint, and Shiplap does not.
NOT_IN_A_CHECKPOINT = ("_batch_norm_with_update", "nn.functional.batch_norm")
# On integers, the order of ties is not specified, and eager's interpolation is in fixed point.
LOOSE_ON_INTEGERS = ("topk", "nn.functional.interpolate", "nn.functional.upsample_bilinear")
# These need NVRTC and cuDNN, which the emulator lacks.
NOT_EMULATED = ("jiterator", "_batch_norm_with_update") * ("emulated_torch" in sys.modules)
OPS = [op for op in invocations.op_db if not op.name.startswith(NOT_EMULATED)]


def cases(infos, name_of):
    for info in infos:
        name = name_of(info)
        number = zlib.crc32(name.encode())
        yield pytest.param(info, False, id=name, marks=[pytest.mark.slow] * bool(number % SHARE))
        yield pytest.param(info, True, id=f"{name}-all", marks=pytest.mark.slow)


def dtypes_of(name, supported, takes_all):
    others = [dtype for dtype in DTYPES if dtype in supported]
    one = others[zlib.crc32(name.encode()) // SHARE % max(1, len(others)) :][:1]
    return [torch.float32] * (torch.float32 in supported) + (others if takes_all else one)


def separate(tree):
    """Copies with the same strides, gaps included."""

    def one(x):
        if x.layout != torch.strided:
            return x.detach().clone().requires_grad_(x.requires_grad)
        memory = x.untyped_storage().clone()
        twin = x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())
        twin = twin.conj() if x.is_conj() else torch._neg_view(twin) if x.is_neg() else twin
        return twin.requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, one, tree)


def real(x):
    x = x.to_dense().resolve_conj()
    return torch.view_as_real(x) if x.is_complex() else x


def compare(got, wanted, dtype, is_random):
    for index, (ours, theirs) in enumerate(zip(tree_leaves(got), tree_leaves(wanted), strict=True)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs or theirs != theirs
            continue
        assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout)
        if not is_random:
            tolerance = TOLERANCES.get(dtype, 2e-4)
            assert_near(real(ours), real(theirs), tolerance, f"{dtype} result {index}", floor=0.1)


def run_both(function, calls, dtype, is_random=False, parameters=()):
    """Results, gradients and the inputs afterwards."""

    def run(function):
        own = separate(calls)
        return outputs_and_gradients(function, (own,), {}, parameters), own

    wanted = run(function)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="shiplap", dynamic=False)
    try:
        got = run(compiled)
    except RuntimeError as error:  # PyTorch cannot trace this one, and names it.
        if "aten::polygamma_" in str(error):
            return
        raise
    try:
        compare(got, wanted, dtype, is_random)
    except AssertionError:
        if dtype != torch.float32:
            raise
        # Eager's own rounding may be the larger, as in a layer norm of one element.
        own = widen(calls)
        exact = outputs_and_gradients(function, (own,), {}, parameters), own
        narrow = lambda x: x.float() if x.dtype == torch.float64 else x
        compare(got, tree_map_only(torch.Tensor, narrow, exact), dtype, is_random)


def runs_in_eager(function, call):
    with contextlib.suppress(Exception):
        outputs_and_gradients(function, ([separate(call)],), {}, [])
        return True
    return False


@pytest.mark.gpu
@pytest.mark.starts_program  # Some ops have no kernel there, so nothing runs.
@pytest.mark.parametrize("op, takes_all", list(cases(OPS, lambda op: op.full_name)))
def test_an_op(device, op, takes_all):
    is_seeded = "wrapper_set_seed" in getattr(getattr(op.op, "__code__", None), "co_names", ())
    is_random = is_seeded or op.has_nondeterministic_output or "empty" in op.name

    def plainly(calls):
        return [op.op(first, *args, **kwargs) for first, args, kwargs in calls]

    def in_several_ways(calls):
        (first, args, kwargs), *others = calls
        results = [plainly(calls[:-1] or calls)]
        if op.name not in NOT_IN_A_CHECKPOINT:
            results.append(checkpoint(plainly, others[-1:], use_reentrant=False))
        if op.inplace_variant and not any(
            getattr(x, "requires_grad", 0) for x in tree_leaves(calls)
        ):
            results.append(op.inplace_variant(first, *args, **kwargs))
        return results

    unseeded = lambda op, *args, **kwargs: op(*args, **kwargs)
    for dtype in dtypes_of(op.full_name, op.supported_dtypes("cpu"), takes_all):
        is_loose = op.name in LOOSE_ON_INTEGERS and not dtype.is_floating_point
        is_loose |= op.name == "topk" and dtype.itemsize == 2  # These floats have ties too.
        learns = op.supports_autograd and dtype == torch.float32
        samples = list(itertools.islice(op.sample_inputs(device, dtype, requires_grad=learns), 30))
        samples = samples[:: -(-len(samples) // 3) or 1]
        with contextlib.suppress(Exception):  # Sparse tensors have no strides.
            samples[1::2] = [sample.noncontiguous() for sample in samples[1::2]]
        if op.name in ("sort", "argsort"):  # Or else eager puts ties in any order.
            for sample in samples:
                named = dict(zip(("dim", "descending"), sample.args))
                sample.args, sample.kwargs = (), {**named, **sample.kwargs, "stable": True}
        calls = [(sample.input, sample.args, sample.kwargs) for sample in samples]
        with mock.patch.object(invocations, "wrapper_set_seed", unseeded):
            calls = [call for call in calls if runs_in_eager(plainly, call)]
            if calls:
                fits = runs_in_eager(lambda _, calls=calls: in_several_ways(separate(calls)), ())
                run_both(in_several_ways if fits else plainly, calls, dtype, is_random or is_loose)


@pytest.mark.parametrize(
    "info, takes_all", list(cases(module_db, lambda info: info.formatted_name))
)
def test_a_module(device, info, takes_all):
    for dtype in (torch.float32, torch.float64)[: 1 + takes_all]:
        samples = info.module_inputs_func(info, device, dtype, requires_grad=True, training=False)
        for sample in samples[:: -(-len(samples) // (1 + 5 * takes_all))]:
            built, given = sample.constructor_input, sample.forward_input
            model = info.module_cls(*built.args, **built.kwargs).to(device, dtype).eval()
            call = given.args, given.kwargs
            model(*separate(call)[0], **given.kwargs)  # A lazy module takes shape.
            wanted, got = (
                outputs_and_gradients(run, *separate(call), list(model.parameters()))
                for run in (model, shiplap.compile(model))
            )
            compare(got, wanted, dtype, is_random="Fractional" in info.formatted_name)
