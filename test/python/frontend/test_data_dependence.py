"""Only the op that takes a size from data runs in PyTorch."""

import warnings

import pytest
import shiplap
import torch
from compare import check
from torch import nn
from torch.nn import functional as F


class Pruning(nn.Module):
    """Attention before and after tokens are dropped."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def attend(self, x):
        heads = x.view(1, x.shape[0], 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).reshape(x.shape)

    def forward(self, x, keep):
        x = self.attend(self.first(x))
        return self.second(self.attend(x[keep].tanh())), x.sum() * keep.sum().item()


def whole(model, **options):
    return torch.compile(model, backend="shiplap", fullgraph=True, options=options)


@pytest.mark.parametrize("compile", [shiplap.compile, pytest.param(whole, marks=pytest.mark.gpu)])
def test_attention_stays_compiled_on_both_sides(compile, device):
    model = Pruning().to(device)
    compiled, x = compile(model), torch.randn(9, 8, device=device, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for kept in (5, 7, 1, 0) if compile is whole else (5,):
            with shiplap.record() as recording:
                check(model, x, torch.arange(9, device=device) < kept, compiled=compiled)
            names = [event.name for event in recording.events]
            assert not kept or sum("attention_backward" in name for name in names) >= 2
    said = [str(w.message) for w in caught if "falls back" in str(w.message)]
    assert said and all("test_data_dependence.py" in text for text in said)
    assert not any(op in text for text in said for op in ("attention", "tanh", "addmm"))


def test_strict_mode_names_the_op():
    with pytest.raises(RuntimeError, match=r"nonzero at .*dependence.py:\d+ .*depends on data"):
        whole(lambda x: x.sin().nonzero() * 2, strict=True)(torch.ones(3))


def splits(x, counts):
    sizes = counts.tolist()
    first, second = x.exp().split(sizes)
    return first.sum(0), second * 2


def writes(x, counts):
    y = x.sin()
    y.index_add_(0, rows := (counts > 1).nonzero()[:, 0], x[rows])
    return y.mul_(2)


def reshapes(x, counts):
    y = x.cos()
    count = len(counts.unique())
    return y.unsqueeze_(0) * count


def scales(x, counts):
    with torch.autocast("cpu", torch.bfloat16):
        y = x.detach().float().round() @ torch.eye(4)
        return (y @ torch.eye(4) * (counts.max().item() - 7)).float() + x


@pytest.mark.filterwarnings("ignore:Shiplap falls back")
@pytest.mark.parametrize("function", [splits, writes, reshapes, scales])
def test_what_crosses_a_cut(function):
    compiled, x = whole(function), torch.randn(6, 4, requires_grad=True)
    for counts in ([2, 4], [5, 1], [0, 6]):
        check(function, x, torch.tensor(counts), compiled=compiled)
