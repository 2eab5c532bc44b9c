"""`one_hot` without the assertions of PyTorch's decomposition, which no kernel can make."""

from __future__ import annotations

import torch
from torch import fx
from torch.nn import functional


def rewrite(module: fx.GraphModule) -> None:
    """A pass over Dynamo's graph."""
    for node in module.graph.find_nodes(op="call_function", target=functional.one_hot):
        node.target = _one_hot


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if num_classes <= 0 or input.dtype != torch.int64:
        return functional.one_hot(input, num_classes)
    classes = torch.arange(num_classes, device=input.device)
    # Looking a class up makes one that is out of range an error.
    return (functional.embedding(input, classes.unsqueeze(1)) == classes).long()
