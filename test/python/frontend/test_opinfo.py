"""PyTorch's own samples of the ops that transformers use, compiled in strict mode."""

import pytest
import shiplap
import sweeps
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

NAMES = """
    abs add addcdiv addcmul addmm all amax amin any arange argmax argmin atan2 baddbmm bmm cat ceil
    chunk clamp clone constant_pad_nd cos cumsum diagonal diagonal_scatter div einsum eq erf exp
    expand expm1 flatten flip floor floor_divide fmod full_like gather ge index_add index_put
    index_select isfinite le lerp linalg.vector_norm log log1p log_softmax logical_and logsumexp
    masked_fill matmul max maximum mean min mm mul narrow native_layer_norm ne neg outer permute pow
    reciprocal remainder repeat reshape roll round rsqrt rsub scatter scatter_add select sigmoid
    sign sin slice softmax split sqrt square squeeze stack std sub sum take_along_dim tanh transpose
    tril triu unbind unflatten unsqueeze var var_mean where __getitem__ nn.functional.cross_entropy
    nn.functional.elu nn.functional.embedding nn.functional.gelu nn.functional.glu
    nn.functional.group_norm nn.functional.layer_norm nn.functional.leaky_relu nn.functional.linear
    nn.functional.mse_loss nn.functional.nll_loss nn.functional.normalize nn.functional.relu
    nn.functional.rms_norm nn.functional.silu nn.functional.softplus
    nn.functional.binary_cross_entropy_with_logits masked_scatter ldexp hypot fmax fmin
    sort topk cummax cummin nn.functional.avg_pool2d
""".split()  # noqa: SIM905
OPS = [op for op in op_db if op.name in NAMES]
# Options that need an op which Shiplap leaves to PyTorch.
LEFT_OUT = ("max_norm", "sparse", "scale_grad_by_freq", "reduce")


def is_covered(op, sample):
    tensors = [x for x in tree_leaves(sample.args) if torch.is_tensor(x)]
    # In these, some size depends on a tensor's elements.
    if op.name == "narrow" and tensors:
        return False
    if op.name in ("index_put", "__getitem__") and any(x.dtype == torch.bool for x in tensors):
        return False
    return not any(map(sample.kwargs.get, LEFT_OUT))


def check_samples(op, device, most):
    samples = list(op.sample_inputs(device, torch.float32, requires_grad=op.supports_autograd))
    samples = [sample for sample in samples if is_covered(op, sample)]
    samples = samples[:: -(-len(samples) // most)]

    def run_all(calls):
        return [op.op(first, *args, **kwargs) for first, args, kwargs in calls]

    # Some samples share a tensor, whose gradients would be summed.
    separate = lambda x: x.detach().requires_grad_(x.requires_grad)
    calls = tree_map_only(torch.Tensor, separate, [(s.input, s.args, s.kwargs) for s in samples])
    static = torch.compile(run_all, backend="shiplap", dynamic=False, options={"strict": True})
    before = shiplap.stats()
    got = tree_leaves(outputs_and_gradients(static, (calls,), {}, []))
    wanted = tree_leaves(outputs_and_gradients(run_all, (widen(calls),), {}, []))
    assert shiplap.stats() != before
    for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        assert_near(ours, theirs, 1e-4, f"result {index}", floor=0.1)


def name_of(op):
    return op.full_name


def test_every_name_is_known():
    assert {op.name for op in OPS} == set(NAMES)


@pytest.mark.parametrize("op", sweeps.every(2, OPS), ids=name_of)
def test_some_samples(op, device):
    check_samples(op, device, 4)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS, ids=name_of)
def test_many_samples(op, device):
    check_samples(op, device, 24)
