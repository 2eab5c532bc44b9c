"""Random training runs against the plain loop. A seed draws the job and the events in it."""

import contextlib
import copy
import gc
import io
import random
import warnings

import pytest
import ranks
import sweeps
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from replicas import assert_identical
from shiplap._runtime import execution
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as checkpoints
from training import Pair, near

RUNS, STEPS, WIDTH, CLASSES = 500, 5, 8, 7


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.embedding = kind, nn.Embedding(CLASSES, WIDTH)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.head, self.gain = nn.Linear(WIDTH, CLASSES), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("center", torch.zeros(WIDTH))
        if kind == "transposed":
            self.first.weight.data = self.first.weight.data.T.contiguous().T

    def forward(self, tokens):
        x = self.first(self.embedding(tokens)).tanh()
        if self.kind == "attention":
            x = F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]
        if self.kind == "stateful":
            x = x - self.center.clone()
            if self.training:
                self.center.lerp_(x.detach().mean((0, 1)), 0.3)
        if self.kind == "experts":
            weights, chosen = self.head(x).softmax(-1).max(-1, keepdim=True)
            x = weights * torch.where(chosen > 2, x, self.first(x))
        if self.kind == "breaks":
            x = x.sin() if x.sum() > 0 else x.cos()
        return self.head(self.second(x)) * self.gain


def entropy(model, tokens, labels, **options):
    return F.cross_entropy(model(tokens).mT, labels, **options)


def contrastive(model, tokens, _):
    x = model(tokens)
    return F.cross_entropy(x[:, 0] @ x[:, -1].T, torch.arange(len(x)))


LOSSES = [
    entropy,
    contrastive,
    lambda *args: entropy(*args, reduction="sum") / 10,
    lambda *args: entropy(*args, weight=torch.arange(1.0, 1 + CLASSES)),
    lambda model, *rest: entropy(model, *rest) + 0.1 * model.second.weight.square().sum(),
    lambda model, *rest: (entropy(model, *rest), model.gain * 2),
]


def with_muon(model):
    others = [p for p in model.parameters() if p is not model.first.weight]
    return [optim.Muon([model.first.weight], 2e-3), optim.AdamW(others, 0.01, eps=1e-3)]


OPTIMIZERS = [
    lambda m: [optim.AdamW(m.parameters(), 0.02, eps=1e-3)],
    lambda m: [optim.Adam(m.parameters(), 0.02, eps=1e-3, weight_decay=0.1, amsgrad=True)],
    lambda m: [optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5)],
    lambda m: [optim.SGD(m.parameters(), 0.1)],
    lambda m: [optim.RMSprop(m.parameters(), 0.005, eps=1e-2)],
    with_muon,
]


def batch_of(step, rank, device=None):
    generator = torch.Generator().manual_seed(7 * step + rank)
    tokens, labels = torch.randint(CLASSES, (2, 3 + (step + rank) % 3, 6), generator=generator)
    is_padding = torch.arange(6) >= torch.randint(7, (len(tokens), 1), generator=generator)
    is_padding[0, 0] = False
    return tokens.clone(), labels.masked_fill(is_padding, -100)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Run:
    def __init__(self, seed, rank, size, folder):
        self.draw, self.rank, self.size, self.folder = random.Random(seed), rank, size, folder
        choose = self.draw.choice
        kind = choose(["plain", "transposed", "attention", "stateful", "experts", "breaks"])
        self.make, self.loss = choose(OPTIMIZERS), choose(LOSSES)
        self.options = {
            "max_grad_norm": choose([None, 0.3]),
            "microbatches": choose([1, 1, 2, 3]),
            "skip_nonfinite": choose([False, False, True]),
            **choose([{}, {"shard": True}, {"shard": True, "overlap_gather": True}]),
        }
        self.is_sharded = size > 1 and "shard" in self.options
        self.tolerance = 5e-3 if self.make is with_muon else 2e-4
        self.pair, self.hooks = self.new_pair(Model(kind)), 0
        self.both = lambda: [
            (self.pair.model, self.pair.optimizers),
            (self.pair.reference, self.pair.eager),
        ]
        self.story = [kind, self.options, OPTIMIZERS.index(self.make), LOSSES.index(self.loss)]

    def new_pair(self, model):
        return Pair(model, self.make, self.loss, self.size, strict=False, **self.options)

    def step(self, mode=contextlib.nullcontext):
        """An event comes at once after the step, before anything has read the parameters."""
        event = self.draw.choice(EVENTS)
        self.story.append(event.__name__)
        with mode():
            self.pair.run(1, batch_of, self.rank, self.tolerance, lambda: event(self))


def resume_from_own_file(run):
    for optimizer in run.pair.optimizers:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))


def resume_from_a_stock_optimizer(run):
    for ours, theirs in zip(run.pair.optimizers, run.pair.eager):
        ours.load_state_dict(through_a_file(theirs.state_dict()))


def resume_in_a_new_job(run):
    """By the manual's recipe, which needs a name and a state for each parameter."""
    old = run.pair
    if old.model.second.weight is old.model.first.weight or run.make is OPTIMIZERS[3]:
        return
    if not all(
        p.requires_grad and p in o.state for o in old.eager for p in o.param_groups[0]["params"]
    ):
        return
    as_dict = lambda *pair: dict(zip("mo", checkpoints.get_state_dict(*pair)))
    folder = f"{run.folder}/{old.count}"
    dcp.save(as_dict(old.model, old.optimizers), checkpoint_id=folder)
    own = copy.deepcopy(dict(old.model.named_buffers()))
    new = run.new_pair(Model(old.model.kind))
    dcp.load(state := as_dict(new.model, new.optimizers), checkpoint_id=folder)
    parts = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
    checkpoints.set_state_dict(new.model, new.optimizers, **parts)
    new.model.load_state_dict(own, strict=False)
    old.model, old.optimizers, old.step = new.model, new.optimizers, new.step
    for _ in range(run.hooks):
        hook(old.model, old.optimizers)


def freeze_or_thaw(run):
    name = run.draw.choice(["gain", "embedding.weight", "first.bias"])
    for model, _ in run.both():
        model.get_parameter(name).requires_grad ^= True


def tie(run):
    for model, _ in run.both():
        model.second.weight = model.first.weight


def schedule(run):
    for _, optimizers in run.both():
        optimizers[-1].param_groups[0]["lr"] *= 0.5


def hook(model, optimizers):
    optimizers[-1].register_step_post_hook(lambda *_: model.head.bias.data.mul_(0.9))


def hook_the_optimizer(run):
    run.hooks += 1
    for pair in run.both():
        hook(*pair)


def step_by_hand(run):
    for model, optimizers in [] if run.is_sharded else run.both():
        for owner in (model, *optimizers):
            owner.zero_grad()
        sum(p.sin().sum() for p in model.parameters()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def evaluate(run):
    if run.rank == 0:
        with torch.no_grad():
            near(*(model.eval()(batch_of(0, 0)[0]) for model, _ in run.both()), run.tolerance)
        for model, _ in run.both():
            model.train()


def copy_the_model(run):
    twin = run.draw.choice([copy.deepcopy, through_a_file])(run.pair.model)
    near(twin.state_dict(), run.pair.reference.state_dict(), run.tolerance)


def write_a_parameter(run):
    for model, _ in run.both():
        with torch.no_grad():
            model.head.weight.clamp_(-0.25, 0.25)


def interrupt_a_step(run):
    """Before any of its modules has begun. A forward pass in PyTorch may have moved the buffers."""

    def interrupt(*_):
        raise KeyboardInterrupt

    run.pair.step.finish()
    if run.pair.model.kind != "stateful":
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(execution.Run, "proceed", interrupt)
            run.pair.step(*batch_of(9, run.rank))


EVENTS = [
    resume_from_own_file,
    resume_from_a_stock_optimizer,
    resume_in_a_new_job,
    freeze_or_thaw,
    tie,
    schedule,
    hook_the_optimizer,
    step_by_hand,
    evaluate,
    copy_the_model,
    write_a_parameter,
    interrupt_a_step,
]
MODES = [
    *[contextlib.nullcontext] * 12,
    lambda: torch.compiler.set_stance("force_eager"),
    lambda: torch.compiler.set_stance("eager_on_recompile"),
    torch.autograd.detect_anomaly,
    torch.autograd.graph.save_on_cpu,
]


def train(rank, size, seed, folder):
    if size > 1 and seed % 16 == 1:
        gc.collect()  # Earlier runs' process groups have threads.
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = Run(seed, rank, size, folder)
        try:
            for _ in range(STEPS):
                run.step(run.draw.choice(MODES))
        except Exception as error:
            error.add_note(f"The run was {run.story}")
            raise
    if dist.is_initialized():
        assert_identical(parameter.contiguous() for parameter in run.pair.model.parameters())


@pytest.mark.parametrize("seed", sweeps.every(63, range(RUNS)))
def test_a_random_run_is_the_plain_loop(seed, tmp_path):
    if seed % 2:
        ranks.run(train, 2, seed, tmp_path)
    else:
        train(0, 1, seed, tmp_path)
