"""Graphs that only a GPU's tensors give."""

import copy
import subprocess
import sys

import pytest
import shiplap
import torch
from compare import assert_near, outputs_and_gradients, widen
from torch import nn

pytestmark = pytest.mark.needs_gpu


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("function", [torch.linalg.inv, torch.linalg.cholesky])
def test_an_op_with_effects(device, function):
    x = (torch.eye(4) * 3 + 0.5).to(device).requires_grad_()
    compiled = shiplap.compile(lambda x: function(x * 2).sin())
    got, wanted = (
        outputs_and_gradients(f, (x,), {}, []) for f in (compiled, lambda x: function(x * 2).sin())
    )
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTMCell(5, 7),
        # Dynamo 2.11 cannot trace these two on a GPU.
        *[lambda: nn.LSTMCell(5, 7, bias=False), lambda: nn.GRUCell(5, 7)]
        * (torch.__version__ >= "2.12"),
        lambda: nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6, affine=False), nn.RMSNorm(6)),
        lambda: nn.Sequential(nn.Unflatten(1, (5, 1, 1)), nn.BatchNorm2d(5)),
        lambda: nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 1)),
    ],
)
def test_layers_give_what_they_do_on_the_cpu(device, layer):
    model, x = layer(), torch.randn(9, 5, requires_grad=True)
    reference = copy.deepcopy(model).double()
    args = (x,)
    if isinstance(model, nn.RNNCellBase):
        state = [torch.randn(9, 7, requires_grad=True) for _ in range(2)]
        args = x, tuple(state) if isinstance(model, nn.LSTMCell) else state[0]
    wanted = outputs_and_gradients(reference, widen(args), {}, reference.parameters())
    args = torch.utils._pytree.tree_map(lambda t: t.detach().to(device).requires_grad_(), args)
    compiled = shiplap.compile(model.to(device), strict=True)
    got = outputs_and_gradients(compiled, args, {}, model.parameters())
    for ours, theirs in zip([*got[0], *got[1]], [*wanted[0], *wanted[1]], strict=True):
        assert_near(ours.cpu(), theirs, 1e-4, floor=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, 0.1, amsgrad=True),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    ],
    ids=["AdamW", "SGD"],
)
def test_an_optimizers_step(device, make):
    models = [nn.Linear(5, 3).to(device)]
    models.append(copy.deepcopy(models[0]))
    ours, theirs = (make(model.parameters()) for model in models)
    compiled = shiplap.compile(lambda: ours.step())
    for number in range(3):
        for pair in zip(*(model.parameters() for model in models)):
            pair[0].grad = torch.randn_like(pair[0])
            pair[1].grad = pair[0].grad.clone()
        # The first step makes the state, in PyTorch.
        compiled() if number else ours.step()
        theirs.step()
    torch.testing.assert_close(*(list(model.parameters()) for model in models))
    assert not shiplap.explain(lambda: ours.step()).fallbacks


@pytest.mark.needs_gpu(count=2)
def test_a_graph_over_two_gpus_runs_in_pytorch(device):
    function, x = lambda x: x.sin().to("cuda:1") * 2, torch.randn(5, device=device)
    with pytest.warns(UserWarning, match="uses cuda:0 and cuda:1"):
        torch.testing.assert_close(shiplap.compile(function)(x), function(x))
    with pytest.raises(RuntimeError, match="strict mode.*cuda:0 and cuda:1"):
        shiplap.compile(function, strict=True)(x)


@pytest.mark.needs_gpu(count=2)
def test_a_gpu_that_is_not_the_current_one():
    model, x = nn.Linear(4, 3).to("cuda:1"), torch.randn(5, 4, device="cuda:1")
    torch.testing.assert_close(shiplap.compile(model, strict=True)(x), model(x))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("target", ["sm_80", "cpu-avx2"])
def test_a_target_holds_for_its_own_kind_of_device(device, target, monkeypatch):
    monkeypatch.setenv("SHIPLAP_TARGET", target)
    for x in (torch.ones(3), torch.ones(3, device=device)):
        assert shiplap.compile(lambda x: x + 1, strict=True)(x).tolist() == [2, 2, 2]


LOOKUP = """
import gc, os, shiplap, torch
table, lookup = torch.ones(4, device="cuda"), shiplap.compile(lambda t, i: t[i] + 1)
lookup(table, torch.tensor([0, INDEX], device="cuda")).cpu()
module = next(x for x in gc.get_objects() if type(x) is shiplap._runtime.Module)
if not os.fork():  # As a DataLoader's worker does, when it collects garbage.
    module._runtime.shiplap_module_release(module._handle)
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.starts_program
@pytest.mark.parametrize("index, status", [(3, 0), (4, 1)])
def test_a_fault_of_the_last_run_fails_the_program(index, status):
    command = [sys.executable, "-c", LOOKUP.replace("INDEX", str(index))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
    assert ("out of range" in result.stderr) == bool(status)
