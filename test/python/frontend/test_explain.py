"""What a printed report says first, and what it says of each kernel."""

import pytest
import shiplap
import torch
from torch import nn


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        layer = lambda: nn.ModuleDict({"small": nn.Linear(8, 8), "mlp": nn.Linear(8, 2048)})
        self.layers = nn.ModuleList(layer() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer.mlp(layer.small(x))[:, :8]
        return torch.linalg.pinv(x) if x.sum() > -torch.inf else x


def test_kernels_name_their_modules_and_problems_come_first():
    report = shiplap.explain(Branching(), torch.randn(512, 8))
    for graph in "forward", "backward":
        matmuls = [k for k in report.kernels if k.name == "matmul" and k.graph == graph]
        assert {"layers.0.small", "layers.1.mlp"} <= {kernel.module for kernel in matmuls}
    first = next(kernel for kernel in report.kernels if kernel.name == "matmul")
    assert (first.flops, first.bytes) == (2 * 512 * 8 * 8, 4 * (2 * 512 * 8 + 8 * 8 + 8))

    _, fallbacks, breaks, modules, *_ = str(report).split("\n\n")
    assert "pinv" in fallbacks and "branches on a tensor's value" in breaks
    assert modules.splitlines()[2].startswith("layers.*.mlp")


@pytest.mark.parametrize("classes", [1000, 32000])
def test_a_meta_model_gets_the_report_of_a_real_one(classes):
    def flops(device):
        with torch.device(device):
            body, head = nn.TransformerEncoderLayer(16, 2, 32), nn.Linear(16, classes)
            x, labels = torch.randn(4, 8, 16), torch.zeros(32).long()

        def loss(x, labels):
            hidden = body(x).flatten(0, 1)
            return nn.functional.cross_entropy(head(torch.where(hidden > 0, hidden, 0)), labels)

        report = shiplap.explain(loss, x, labels)
        assert not report.fallbacks and not report.graph_breaks
        return sorted(k.flops for k in report.kernels if k.name == "matmul")

    assert flops("meta") == flops("cpu")
    with torch.autocast("cpu"):  # As in PyTorch, it leaves meta tensors alone.
        assert flops("meta")
