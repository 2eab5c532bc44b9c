"""`TrainingStep` in one process."""

import copy
import gc
import logging
import warnings
import weakref

import gpt
import pytest
import shiplap
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from training import Pair, Tied, adamw, muon, near, rows_of, tokens_of, workspace_of

OPTIMIZERS = {
    "AdamW": adamw,
    "Adam": lambda m: [optim.Adam(m.parameters(), 1e-2, weight_decay=0.1, amsgrad=True)],
    "fused": lambda m: [optim.AdamW(m.parameters(), torch.tensor(1e-3), maximize=True, fused=True)],
    "SGD": lambda m: [optim.SGD(m.parameters(), 0.1, 0.9, dampening=0.5, weight_decay=0.01)],
    "Nesterov": lambda m: [optim.SGD(m.parameters(), 0.1, 0.9, nesterov=True)],
    "plain": lambda m: [optim.SGD(m.parameters(), 0.1)],
    "Muon": muon,
}
ON_GPU = ("AdamW", "Muon")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name in ON_GPU)) for name in OPTIMIZERS]
)
def test_twenty_steps_under_a_scheduler_equal_an_eager_loop(name, device):
    clip = 0.5 if name in ("AdamW", "SGD") else None
    model = Tied().to(device)
    model.down.weight.data = (
        model.down.weight.data.contiguous() if name == "fused" else model.down.weight.data
    )
    pair = Pair(model, OPTIMIZERS[name], max_grad_norm=clip)
    cycles = name != "plain"  # It changes the momentum or the first beta too.
    schedulers = [
        optim.lr_scheduler.OneCycleLR(each, 0.02, 30, cycle_momentum=cycles)
        for each in (*pair.optimizers, *pair.eager)
    ]
    # Muon rounds to bfloat16, where a sum in another order gives another matrix.
    tolerance = 2e-2 if name == "Muon" else 1e-4
    options = {"after": lambda: [each.step() for each in schedulers], "tolerance": tolerance}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        pair.run(1, **options)
        before = shiplap.stats()
        pair.run(19, **options)
    assert shiplap.stats() == before
    pair.check_state(tolerance)


@pytest.mark.parametrize("scale", [None, "match_rms_adamw"])
def test_muons_update_is_near_pytorchs(scale):
    model = nn.ParameterList([torch.zeros(24, 40), torch.zeros(40, 24)])
    targets = [torch.randn_like(parameter) for parameter in model]
    loss = lambda model: sum((p * target).sum() for p, target in zip(model, targets))
    make = lambda m: [optim.Muon(m.parameters(), 1.0, nesterov=not scale, adjust_lr_fn=scale)]
    pair = Pair(model, make, loss)
    pair.step()
    loss(pair.reference).backward()
    pair.eager[0].step()
    for ours, theirs in zip(model, pair.reference):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.gpu
def test_microbatches_of_unequal_sizes_equal_the_whole_batch(device):
    Pair(Tied().to(device), microbatches=3, max_grad_norm=1.0).run(4)


def test_the_user_may_change_the_optimizer_and_the_model_between_steps():
    pair = Pair(Tied(), lambda m: [optim.AdamW([m.embedding.weight, m.up.weight], 1e-2)])
    both = list(zip((pair.model, pair.reference), (*pair.optimizers, *pair.eager)))
    pair.run(2)
    saved = copy.deepcopy(pair.eager[0].state_dict())
    pair.run(1)
    for _, optimizer in both:
        optimizer.load_state_dict(copy.deepcopy(saved))
    pair.run(1)
    for model, optimizer in both:
        optimizer.add_param_group({"params": model.norm.parameters(), "lr": 0.1})
        model.up.weight.requires_grad_(False)
    pair.run(2)
    for model, optimizer in both:  # A step by hand
        model.zero_grad()
        model(*tokens_of(0)).backward()
        optimizer.step()
        model.zero_grad()
    pair.run(1)
    pair.check_state()


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(6, 6, bias=False), nn.BatchNorm1d(6)
        self.register_buffer("history", torch.randn(6))
        self.register_buffer("level", torch.zeros(()))
        # A view that starts at an odd address
        self.gain = nn.Parameter(torch.randn(7)[1:])

    def forward(self, x):
        with torch.no_grad():
            self.linear.weight.clamp_(-0.2, 0.2)
        y = self.norm(self.linear(x)) * self.gain + self.history.clone()
        self.history.copy_(self.history.roll(1) + y.detach()[0])
        self.level = 0.5 * self.level + y.detach().std()
        self.last = y
        return y.sin().mean()


@pytest.mark.gpu
def test_a_forward_pass_that_writes_buffers_and_parameters(device):
    pair = Pair(Stateful().to(device), OPTIMIZERS["Nesterov"])
    pair.run(5, rows_of)
    near(pair.model.last, pair.reference.last)


def test_float64_and_a_parameter_outside_the_model():
    model, scales = nn.Linear(6, 3).double(), {}

    def make(model):
        scales[id(model)] = model.__dict__["scale"] = nn.Parameter(torch.ones(3).double())
        return [optim.Adam([*model.parameters(), model.scale], 0.1)]

    pair = Pair(model, make, lambda model, x: (model(x.double()) * model.scale).cos().sum())
    for _ in range(3):
        pair.run(1, rows_of, tolerance=1e-12)
        pair.reference.scale.grad = None
    near(*scales.values(), 1e-12)


def test_dropout_autocast_and_checkpoints_equal_the_compiled_models(monkeypatch):
    model = gpt.Gpt(30, 2, 32, 2, dropout=0.2)
    twin, forward = copy.deepcopy(model), gpt.Block.forward
    tokens, mask = torch.randint(30, (3, 12)), gpt.causal_mask(12, "cpu")

    def loss(model, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens, tokens, mask)

    step = shiplap.TrainingStep(model, optim.SGD(model.parameters(), 0.1), loss, strict=True)
    matmuls = lambda: sum(k.name == "matmul" for k in shiplap.explain(step, tokens).kernels)
    plain = matmuls()
    torch.compiler.reset()
    checkpointed = lambda *args: checkpoint(forward, *args, use_reentrant=False)
    monkeypatch.setattr(gpt.Block, "forward", checkpointed)
    assert matmuls() >= plain + 2 * 3
    compiled, optimizer = shiplap.compile(loss), optim.SGD(twin.parameters(), 0.1)
    for seed in range(3):
        torch.manual_seed(seed)
        ours = step(tokens)
        torch.manual_seed(seed)
        (theirs := compiled(twin, tokens)).backward()
        optimizer.step()
        optimizer.zero_grad()
        near(ours, theirs, 2**-8)
    near(model.state_dict(), twin.state_dict(), 2**-7)


def test_hugging_faces_gpt2_with_equal_layers():
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_embd=16, n_layer=4, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    twin = copy.deepcopy(model)
    ours, theirs = (optim.SGD(each.parameters(), 0.1, 0.9) for each in (model, twin))
    step = shiplap.TrainingStep(model, ours, strict=True)
    for number in range(3):
        (ids,) = tokens_of(number)
        (loss := twin(ids, labels=ids).loss).backward()
        theirs.step()
        theirs.zero_grad()
        near(step(input_ids=ids, labels=ids), loss)
    near(model.state_dict(), twin.state_dict())


def test_each_update_is_one_kernel_and_follows_the_backward_pass():
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(6)))
    step = shiplap.TrainingStep(model, optim.AdamW(model.parameters()), lambda m, x: m(x).sum())
    kernels = shiplap.explain(step, torch.randn(64, 1024)).kernels
    updates = [at for at, kernel in enumerate(kernels) if "adam" in kernel.name]
    assert len(updates) == 6 and not any(kernel.name.startswith("copy") for kernel in kernels)
    assert all(kernels[at].bytes < 7.01 * 4 * 2**20 for at in updates)
    assert not any(kernel.name == "matmul" for kernel in kernels[updates[0] :])
    assert {kernel.module for kernel in kernels} == {"", *"012345"}


def test_the_logits_are_never_whole():
    model = nn.Sequential(nn.Embedding(8192, 16), nn.LayerNorm(16), nn.Linear(16, 8192, bias=False))
    loss = lambda model, ids: nn.functional.cross_entropy(model(ids), ids)
    assert workspace_of(model, loss, torch.randint(8192, (8192,))) < 0.3 * 4 * 8192**2


def test_checkpoints_save_memory():
    block = lambda: nn.Sequential(nn.Linear(16, 256), nn.Tanh(), nn.Linear(256, 16))
    model, x = nn.Sequential(*(block() for _ in range(6))), torch.randn(4096, 16)

    def checkpointed(model, x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x.sin().sum()

    whole = workspace_of(model, lambda model, x: model(x).sin().sum(), x)
    assert workspace_of(model, checkpointed, x) < 0.6 * whole


def test_predictions_order_the_schedules():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(12)))

    def predict(bandwidth, **options):
        optimizer = optim.AdamW(model.parameters())
        step = shiplap.TrainingStep(model, optimizer, lambda m, x: m(x).sum(), **options)
        return shiplap.explain(step, torch.randn(2048, 512)).predict(2, bandwidth, 1e-6)

    fast = predict(1e12)
    assert fast.compute <= fast.step < 1.01 * fast.compute and "Modelled" in str(fast)
    link = 12 * 2**20 / fast.compute
    whole, overlapped = predict(link), predict(link, shard=True, overlap_gather=True)
    assert fast.compute < overlapped.step < whole.step


def test_an_op_without_a_kernel_falls_back_unless_strict():
    loss = lambda model, x: torch.linalg.pinv(model(x)).sum()
    make = lambda model: [optim.SGD(model.parameters(), 1e-3)]
    with pytest.warns(UserWarning, match="falls back"):
        Pair(nn.Linear(6, 3), make, loss, strict=False).run(2, rows_of)
    with pytest.raises(RuntimeError, match="strict mode"):
        Pair(nn.Linear(6, 3), make, loss).run(1, rows_of)


def test_a_failed_forward_pass_changes_nothing():
    pair = Pair(Tied())
    pair.run(2)
    with pytest.raises(IndexError):
        pair.step(torch.full((5, 4), 11))
    pair.run(1)
    pair.check_state()


@pytest.mark.needs_gpu
@pytest.mark.parametrize("steps_before", [1, 3])
def test_a_gpu_that_faults_writes_nothing(steps_before, device):
    """The third step with one shape is a replay."""
    pair, same_shape = Pair(Tied().to(device)), lambda step, *rest: tokens_of(3 * step, *rest)
    pair.run(steps_before, same_shape)
    pair.step(torch.full((5, 4), 11, device=device))
    near(pair.model.state_dict(), pair.reference.state_dict())
    with pytest.raises(IndexError):
        pair.run(1, same_shape)
    pair.run(2, same_shape)
    pair.check_state()


def breaks(model, x):
    print(end="")
    return model(x).sum()


def hooked(model):
    model.bias.register_hook(lambda gradient: gradient * 2)
    return optim.SGD(model.parameters())


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("differentiable", {"make": lambda m: optim.SGD(m.parameters(), differentiable=True)}),
        ("'weight' would be updated twice", {"make": lambda m: [optim.SGD([m.weight])] * 2}),
        ("hook on the gradient of 'bias'", {"make": hooked}),
        ("that the optimizer has", {"make": lambda m: optim.SGD(nn.Linear(1, 1).parameters())}),
        ("breaks at .*test_step.py.*DistributedDataParallel", {"loss": breaks}),
        ("nonzero.*DistributedDataParallel", {"loss": lambda m, x: m(x).sum() * len(x.nonzero())}),
        ("scalar tensor", {"loss": None}),
        ("needs shard=True", {"overlap_gather": True}),
        ("max_grad_norm", {"max_grad_norm": 0}),
        ("microbatches must", {"microbatches": 0}),
        ("no gradient back", {"x": lambda: torch.randn(4, 6, requires_grad=True) * 2}),
    ],
)
def test_what_a_strict_step_cannot_do_is_refused_by_name(words, options):
    model, options = nn.Linear(6, 3), {"loss": lambda m, x: m(x).sum(), "strict": True, **options}
    make = options.pop("make", lambda model: optim.SGD(model.parameters()))
    x, before = options.pop("x", lambda: torch.randn(4, 6))(), model.weight.clone()
    with pytest.raises((RuntimeError, ValueError), match=words):
        shiplap.TrainingStep(model, make(model), **options)(x)
    assert torch.equal(model.weight, before)


def test_a_dropped_step_frees_its_model():
    model = nn.Linear(6, 3)
    step = shiplap.TrainingStep(model, optim.AdamW(model.parameters()), lambda m, x: m(x).sum())
    step(torch.randn(4, 6))
    weight = weakref.ref(model.weight)
    del model, step
    gc.collect()
    gc.collect()
    assert weight() is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_compiled_optimizer_step_needs_no_fallback(name, device):
    models = [nn.Linear(6, 3).to(device)]
    models.append(copy.deepcopy(models[0]))
    options = {"momentum": 0.9} if name == "SGD" else {}
    ours, theirs = (
        getattr(optim, name)(m.parameters(), 0.1, foreach=True, **options) for m in models
    )
    compiled = torch.compile(lambda: ours.step(), backend="shiplap", options={"strict": True})
    for step in range(3):
        for model in models:
            model.zero_grad()
            model(*rows_of(step, device=device)).sin().sum().backward()
        compiled()
        theirs.step()
    near(*(model.state_dict() for model in models))


def test_a_note_that_transformers_logs_once_neither_breaks_the_graph_nor_prints(monkeypatch):
    logger = pytest.importorskip("transformers").utils.logging.get_logger("transformers.model")

    def loss(model, x):
        logger.warning_once("a warning")
        logger.info_once("a note")
        return model(x).square().mean()

    records = []
    monkeypatch.setattr(logging.Logger, "handle", lambda _, record: records.append(record))
    Pair(nn.Linear(4, 3), loss=loss).step(torch.randn(2, 4))
    assert not [record.msg for record in records if record.levelno >= logging.WARNING]
