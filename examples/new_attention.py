"""Tries a new kind of attention, from the formula to a comparison of losses.

The idea: each token decides how much of the past each head forgets. A score loses the sum of the
forgetting between its key and its query.

python examples/new_attention.py [FILE]
"""

import argparse
import math
from pathlib import Path

import shiplap
import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH, HEADS = 64, 4


def attend(q: Tensor, k: Tensor, v: Tensor, gates: Tensor | None) -> Tensor:
    """Written as in a paper. `gates` has one number for each batch, head and token."""
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if gates is not None:
        remembered = F.logsigmoid(gates).cumsum(-1)
        scores = scores + remembered[..., :, None] - remembered[..., None, :]
    is_future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return scores.masked_fill(is_future, -math.inf).softmax(-1) @ v


class Model(nn.Module):
    """One layer, which gives the loss of predicting each byte from those before it."""

    def __init__(self, forgets: bool) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(256, WIDTH), nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.head = nn.Sequential(nn.Linear(2 * WIDTH, 256), nn.GELU(), nn.Linear(256, 256))
        self.gates = nn.Linear(WIDTH, HEADS) if forgets else None

    def forward(self, text: Tensor) -> Tensor:
        x = self.norm(self.embedding(text[:, :-1]))
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = attend(q, k, v, self.gates(x).mT if self.gates else None)
        logits = self.head(torch.cat([x, mixed.transpose(1, 2).flatten(2)], -1))
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def check(model: Model, text: Tensor) -> None:
    """Before training: that the attention is fused, and that its gradients are eager PyTorch's."""
    report = shiplap.explain(model, text)
    assert not report.unfused, report.unfused
    for kernel in report.kernels:
        if kernel.name.startswith("attention"):
            print(f"{kernel.name}: {kernel.variant}")
    parameters = list(model.parameters())
    fused = torch.autograd.grad(shiplap.compile(model)(text), parameters)
    torch.testing.assert_close(fused, torch.autograd.grad(model(text), parameters))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=argparse.__file__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=256)
    options = parser.parse_args()
    data = torch.tensor(list(options.file.read_bytes()))
    if len(data) < 10 * (options.length + 1):
        parser.error(f"{options.file} has {len(data)} bytes, too few for --length")
    rows = data.unfold(0, options.length + 1, options.length + 1)
    training, held_out = rows[: len(rows) * 9 // 10], rows[len(rows) * 9 // 10 :]

    check(Model(forgets=True), training[:8])
    for name, forgets in ("plain", False), ("forgetting", True):
        torch.manual_seed(0)
        model = Model(forgets)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        step = shiplap.TrainingStep(model, optimizer, lambda model, text: model(text))
        for _ in range(options.steps):
            step(training[torch.randint(len(training), (8,))])
        with torch.no_grad():
            print(f"{name}: held-out loss {shiplap.compile(model)(held_out):.3f}")


if __name__ == "__main__":
    main()
