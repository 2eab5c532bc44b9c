"""A `TrainingStep` beside the eager loop that it must equal."""

import copy

import ranks
import shiplap
import torch
from torch import nn


class Tied(nn.Module):
    """It has odd sizes, a scalar, and tied, frozen, unused and transposed parameters."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(11, 16), nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 37), nn.Linear(37, 16)
        self.down.weight = nn.Parameter(self.down.weight.detach().T.contiguous().T)
        self.temperature, self.unused = nn.Parameter(torch.tensor(0.3)), nn.Linear(2, 2)
        self.down.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.embedding(tokens)
        x = self.norm(x + self.down(self.up(x).tanh()))
        logits = self.temperature * nn.functional.linear(x, self.embedding.weight)
        return nn.functional.cross_entropy(logits.flatten(0, 1), (tokens.flatten() + 1) % 11)


def tokens_of(step, rank=0, device=None):
    generator = torch.Generator().manual_seed(100 * step + rank)
    tokens = torch.randint(11, (5, 4 + (step + rank) % 3), generator=generator)
    return (tokens.to(device or ranks.device),)


def adamw(model):
    matrices, others = (
        [p for p in model.parameters() if (p.dim() > 1) == m] for m in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "betas": (0.8, 0.9)}]
    return [torch.optim.AdamW(groups, lr=1e-2, weight_decay=0)]


def muon(model):
    matrices = [model.up.weight, model.down.weight]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-2)]


class Pair:
    """The reference runs on the CPU, and computes every rank's gradient itself."""

    def __init__(self, model, optimizers_of=adamw, loss=None, ranks=1, **options):
        self.model, self.reference = model, copy.deepcopy(model).cpu()
        self.optimizers, self.eager = optimizers_of(model), optimizers_of(self.reference)
        self.step = shiplap.TrainingStep(
            model, self.optimizers, loss, **{"strict": True, **options}
        )
        self.loss_of = loss or (lambda model, *args: model(*args))
        self.ranks, self.clip = ranks, options.get("max_grad_norm")
        self.count = 0

    def run(self, steps, batch_of=tokens_of, rank=0, tolerance=1e-4, after=lambda: None):
        for _ in range(steps):
            device = next(self.model.parameters()).device
            loss = self.step(*batch_of(self.count, rank, device))
            self.reference.zero_grad()
            batches = (batch_of(self.count, other, "cpu") for other in range(self.ranks))
            losses = [self.loss_of(self.reference, *batch) for batch in batches]
            (sum(losses) / self.ranks).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.reference.parameters(), self.clip)
            for optimizer in self.eager:
                optimizer.step()
            near(loss, losses[rank], tolerance)
            self.count += 1
            after()
        near(self.model.state_dict(), self.reference.state_dict(), tolerance)
        assert all(parameter.grad is None for parameter in self.model.parameters())

    def check_state(self, tolerance=1e-4):
        for ours, theirs in zip(self.optimizers, self.eager):
            near(ours.state_dict()["state"], theirs.state_dict()["state"], tolerance)


def near(got, wanted, tolerance=1e-4):
    options = {"check_device": False, "rtol": tolerance, "atol": tolerance / 4}
    torch.testing.assert_close(got, wanted, **options)
