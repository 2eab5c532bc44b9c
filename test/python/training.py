"""A `TrainingStep` beside the eager loop that it must equal."""

import copy
import io

import ranks
import shiplap
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from shiplap._distributed.control import control_of
from shiplap._runtime import memory
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils import _pytree as pytree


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
        self.count, self.first_buffers = 0, None

    def run(self, steps, batch_of=tokens_of, rank=0, tolerance=1e-4, after=lambda: None):
        for _ in range(steps):
            device = next(self.model.parameters()).device
            loss = self.step(*batch_of(self.count, rank, device))
            for owner in (self.reference, *self.eager):
                owner.zero_grad()
            losses = self.backward(
                [batch_of(self.count, r, "cpu") for r in range(self.ranks)], rank
            )
            if self.clip:
                trained = [p for o in self.eager for g in o.param_groups for p in g["params"]]
                near(self.step.grad_norm, nn.utils.clip_grad_norm_(trained, self.clip), tolerance)
            for optimizer in self.eager:
                optimizer.step()
            near(loss, losses[rank], tolerance)
            self.count += 1
            after()
        near(self.model.state_dict(), self.reference.state_dict(), tolerance)
        assert all(parameter.grad is None for parameter in self.model.parameters())

    def backward(self, batches, rank):
        """As under DDP, each rank starts from the first one's buffers, and keeps what it writes."""
        start = self.first_buffers or self.buffers()
        losses, ends = [], []
        for batch in batches:
            self.set_buffers(start if self.ranks > 1 else {})
            losses.append(result := self.loss_of(self.reference, *batch))
            loss = result["loss"] if isinstance(result, dict) else pytree.tree_leaves(result)[0]
            loss.backward()
            ends.append(self.buffers())
        if self.ranks > 1:
            for parameter in self.reference.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self.ranks
            self.first_buffers = ends[0]
            self.set_buffers(ends[rank])
        return losses

    def buffers(self):
        return {name: buffer.clone() for name, buffer in self.reference.named_buffers()}

    def set_buffers(self, values):
        for name, value in values.items():
            self.reference.get_buffer(name).data.copy_(value)

    def check_state(self, tolerance=1e-4):
        for ours, theirs in zip(self.optimizers, self.eager):
            near(ours.state_dict()["state"], theirs.state_dict()["state"], tolerance)


def with_many_buckets():
    """A link of almost no latency, so that even a small model has several."""
    control_of(dist.group.WORLD, ranks.device).link = {"latency": 1e-9, "bandwidth": 1e7}


def near(got, wanted, tolerance=1e-4):
    options = {"check_device": False, "rtol": tolerance, "atol": tolerance / 4}
    torch.testing.assert_close(got, wanted, **options)


def rows_of(step, rank=0, device="cpu"):
    return (torch.randn(8, 6, generator=torch.Generator().manual_seed(step + 9 * rank)).to(device),)


def plain(model, x):
    return model(x).sin().mean()


def adam(model):
    return [optim.Adam(model.parameters(), 0.01)]


def pair_of(optimizers_of=adam, loss=plain, device="cpu", **options):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)).to(device)
    return Pair(model, optimizers_of, loss, **options)


def breaks(model, x):
    y = model(x)
    return y.sin().mean() if y.sum() > 0 else y.cos().mean()


def watch_by_hooks(optimizer, note):
    def halve(*_):
        optimizer.param_groups[0]["params"][0].grad.mul_(0.5)
        note()

    optimizer.register_step_pre_hook(halve)
    return optimizer.register_step_post_hook(note)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def checkpoint_of(model, optimizers):
    return dict(zip(("model", "optimizers"), get_state_dict(model, optimizers)))


def save(folder, model, optimizers):
    dcp.save(checkpoint_of(model, optimizers), checkpoint_id=folder)


def load(folder, model, optimizers):
    state = checkpoint_of(model, optimizers)
    dcp.load(state, checkpoint_id=folder)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizers"]}
    set_state_dict(model, optimizers, **parts)


def same_batches(step, rank, device):
    return tokens_of(step, 0, device)


def workspace_of(model, loss, *batch, **options):
    memory.cpu_workspace.shelf.kept = None
    step = shiplap.TrainingStep(model, optim.SGD(model.parameters()), loss, strict=True, **options)
    step(*batch)  # The workspace goes when the step does.
    return len(memory.cpu_workspace.shelf.kept)
