"""When buckets start, as recorded, and what runs between a gradient's last write and its bucket."""

import contextlib
import copy
import time
import warnings
from unittest import mock

import pytest
import ranks
import shiplap
import torch
import torch.distributed as dist
from replicas import Replicas, assert_identical, batch, mlp
from shiplap import _runtime
from shiplap._distributed import costs, machine
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.gpu
WIDTH = 32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).view(1, -1, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)


class Stack(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.first, self.second, self.third = Layer(), Layer(), Layer()
        self.breaks = breaks

    def forward(self, x):
        x = self.first(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.third(self.second(x))


def x_of(rank, cast=lambda x: x):
    return cast(batch(rank, 9, WIDTH))


def plain(model, rank, cast):
    return model(x_of(rank, cast)).square().mean()


def penalty_after(model, rank, cast):
    loss = plain(model, rank, cast)
    for parameter in model.parameters():
        loss = loss + 0.01 * (1 + rank) * parameter.square().sum()
    return loss


def penalty_before(model, rank, cast):
    return sum(p.square().sum() for p in model.parameters()) / 100 + plain(model, rank, cast)


def two_forwards(model, rank, cast):
    return (model(x_of(rank, cast)) * model(x_of(rank + 5, cast))).mean()


def early_buckets(replicas, loss_of):
    """How many start before the last attention backward, of how many, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for set_to_none in (True, False):
            replicas.zero_grad(set_to_none)
            replicas.backward(loss_of)
        replicas.zero_grad()
        with shiplap.record() as recording:
            replicas.backward(loss_of)
    # The emulator's streams run in any order that is allowed, so a GPU's times prove nothing.
    events = recording.events
    if ranks.device.type == "cpu":
        events = sorted(events, key=lambda event: event.begin)
    last = max(at for at, event in enumerate(events) if "attention_backward" in event.name)
    starts = [at for at, event in enumerate(events) if event.kind == "start"]
    said = [str(warning.message) for warning in caught if "overlap" in str(warning.message)]
    return sum(at < last for at in starts), len(starts), said


def explained_early(model):
    buckets = shiplap.explain(model, x_of(0)).buckets
    early = [any("attention_backward" in k.name for k in bucket.overlaps) for bucket in buckets]
    return sum(early), len(buckets)


def overlap_survives(rank, size, breaks):
    replicas = Replicas(Stack(breaks), bucket_cap_mb=0.015)
    for loss_of in (plain, two_forwards) + (penalty_after, penalty_before) * (not breaks):
        early, count, said = early_buckets(replicas, loss_of)
        assert early >= 2 and not said, (loss_of.__name__, early, count, said)
        assert (early, count) == explained_early(replicas.model), loss_of.__name__


@pytest.mark.parametrize("breaks", [False, True], ids=["one graph", "two graphs"])
def test_buckets_start_before_the_last_attention_backward(breaks):
    ranks.run(overlap_survives, 2, breaks)


def with_hooks(replicas):
    for parameter in replicas.model.parameters():
        parameter.register_hook(lambda gradient: gradient)
    return plain


def penalty_and_input_gradient(replicas):
    return lambda model, rank, cast: penalty_after(model, rank, lambda x: cast(x).requires_grad_())


def reentrant(replicas):
    def loss_of(model, rank, cast):
        return checkpoint(torch.sin, model(x_of(rank, cast)), use_reentrant=True).mean()

    return loss_of


def overlap_is_lost(rank, size, spoil, cause):
    replicas = Replicas(Stack(), bucket_cap_mb=0.015)
    early, count, own = early_buckets(replicas, spoil(replicas))
    dist.all_gather_object(everyones := [None] * size, own)
    (said,) = sum(everyones, [])
    assert early == 0 and cause in said
    assert any(f"'{name}'" in said for name, _ in replicas.model.module.named_parameters())
    assert explained_early(replicas.model) == (0, count)
    assert cause in str(shiplap.explain(replicas.model, x_of(0)))


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (with_hooks, "has a hook"),
        (penalty_and_input_gradient, "term from outside"),
        (reentrant, "use_reentrant=True"),
    ],
)
def test_lost_overlap_gets_one_warning_and_explain_agrees(spoil, cause):
    ranks.run(overlap_is_lost, 2, spoil, cause)


class Table(nn.Module):
    """Its gradients come from a scatter, matmuls, and reductions over rows, columns and both."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(19, 13), nn.LayerNorm(13)
        self.layer, self.scale = nn.Linear(13, 37), nn.Parameter(torch.tensor(0.5))
        self.rows = nn.Parameter(torch.randn(5, 1))

    def forward(self, tokens):
        x = self.norm(self.table(tokens))
        return (self.layer(x).flatten(1) * self.rows * self.scale).square().mean()


def no_pass_of_their_own(rank, size):
    tokens = torch.randint(19, (size, 5, 41)).to(ranks.device).unbind()
    loss_of = lambda model, rank, cast: model(tokens[rank])
    replicas = Replicas(Table())
    alone = shiplap.compile(copy.deepcopy(replicas.model.module))

    def commands(step):
        # On a busy machine Gloo lets go of a bucket late, and the next pass then takes new memory.
        time.sleep(0.2)
        step()
        time.sleep(0.2)
        with (
            shiplap.record() as recording,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
        ):
            step()
        in_pytorch = {event.name for event in profile.events()}
        return sum(event.kind not in ("start", "wait") for event in recording.events), in_pytorch

    bare, _ = commands(lambda: loss_of(alone, rank, None).backward())
    for clears in (True, False):
        count, in_pytorch = commands(
            lambda clears=clears: (
                clears and replicas.model.zero_grad(),
                loss_of(replicas.model, rank, None).backward(),
            )
        )
        assert count <= bare, (count, bare)
        assert not in_pytorch & {"aten::div_", "aten::mul", "aten::add_"}, (clears, in_pytorch)
    replicas.zero_grad()
    for _ in range(3):
        replicas.backward(loss_of)


def test_the_mean_and_accumulation_are_part_of_the_kernels():
    ranks.run(no_pass_of_their_own, 3)


class Odd(nn.Module):
    """Gradients that are views, slices, broadcasts, equal to each other, or empty."""

    def __init__(self):
        super().__init__()
        shapes = {
            "a": (6, 5),
            "b": (6, 2),
            "c": (7,),
            "d": (7,),
            "e": (2, 3, 7),
            "f": (0,),
            "g": (9, 7),
        }
        self.weights = nn.ParameterDict({n: torch.randn(shape) for n, shape in shapes.items()})

    def forward(self, x, breaks):
        w = self.weights
        y = x @ torch.cat([w["a"], w["b"]], 1) + (w["c"] + w["d"])
        if breaks:
            torch._dynamo.graph_break()
        left, right = w["e"].permute(1, 0, 2).reshape(6, 7).chunk(2)
        z = torch.cat([y @ left.T, y @ right.T, y @ w["g"][2:5].T], 1).sin()
        return z.sum() + w["f"].sum() + w["g"].sum() + w["c"].square().sum()


def odd_gradients(rank, size, options):
    replicas = Replicas(Odd(), **options)
    for breaks in (False, rank == 0):
        replicas.zero_grad()
        for _ in range(2):
            loss_of = lambda model, rank, cast, breaks=breaks: model(cast(batch(rank)), breaks)
            replicas.backward(loss_of, 2**-5 if "reduce_dtype" in options else 1e-4)


@pytest.mark.parametrize(
    "options", [{"bucket_cap_mb": 0}, {"reduce_dtype": torch.bfloat16}], ids=str
)
def test_gradients_of_every_form_are_updated_in_place(options):
    ranks.run(odd_gradients, 2, options)


def compressed_under_autocast(rank, size):
    def launches(model):
        for _ in range(2):
            model.zero_grad()
            with shiplap.record() as recording:
                with torch.autocast(ranks.device.type, torch.bfloat16):
                    loss = model(batch(rank)).float().square().sum()
                loss.backward()
        return sum(event.kind == "launch" for event in recording.events)

    module = mlp(6, 16, 16, 8)
    whole = shiplap.DistributedDataParallel(copy.deepcopy(module))
    compressed = shiplap.DistributedDataParallel(module, reduce_dtype=torch.bfloat16)
    # Each weight's matmul writes its bucket in either dtype, so no kernel converts it.
    assert launches(compressed) == launches(whole)
    for ours, theirs in zip(compressed.parameters(), whole.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=2**-6, atol=2**-6)


def test_a_matmul_writes_a_compressed_bucket_itself():
    ranks.run(compressed_under_autocast, 2)


def stays_in_the_runtime(rank, size):
    model = shiplap.DistributedDataParallel(Stack().to(ranks.device), bucket_cap_mb=0.015)
    plain(model, rank, lambda x: x).backward()
    model.zero_grad()
    loss, pauses = plain(model, rank, lambda x: x), []
    perform = _runtime.Run._perform

    def spy(run, index, command):
        pauses.append(command.kind)
        perform(run, index, command)

    communicator = _runtime.communicator_for(None, ranks.device)
    before = communicator.started
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_runtime.Run, "_perform", spy))
        for owner, name in ((dist, "all_reduce"), (_runtime.NcclCommunicator, "start")):
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError))
        loss.backward()
    assert pauses == ["start", "wait"]  # for the ranks to agree, and with every bucket under way
    assert communicator.started - before == len(model._reducer.state.plan.buckets) > 2


@pytest.mark.needs_gpu
def test_on_nccl_no_python_starts_a_bucket():
    ranks.run(stays_in_the_runtime, 2)


class WithBuffer(Stack):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.sum()
        return super().forward(x)


def one_rank_is_late(rank, size, folder):
    """Rank 1 begins its backward pass only when rank 0 has run kernels of its own."""
    replicas = Replicas(WithBuffer(), bucket_cap_mb=0.015)
    replicas.backward(plain)
    signal, stopped_at = folder / "ran", []
    proceed = _runtime.Run.proceed

    def spy(run, until):
        proceed(run, until)
        commands = run._binding.commands
        if not stopped_at and any(command.kind == "start" for command in commands):
            stopped_at.extend([commands[:until], commands[until:]])
            signal.touch()

    def loss_of(model, own, cast):
        loss = plain(model, own, cast)
        deadline = time.monotonic() + 60
        while model is replicas.model and rank == 1 and not signal.exists():
            assert time.monotonic() < deadline, "rank 0 has waited before its first kernel"
            time.sleep(0.01)
        return loss

    replicas.zero_grad()
    with mock.patch.object(_runtime.Run, "proceed", spy), shiplap.record() as recording:
        replicas.backward(loss_of)
    with torch.no_grad():
        replicas.model(torch.zeros_like(x_of(0)))
    assert_identical(replicas.model.buffers())
    if rank == 0:
        on_gpu = ranks.device.type == "cuda"
        done, left = ({command.kind for command in part} for part in stopped_at)
        # On a GPU the runtime starts buckets itself, so only the kernels before the first can run.
        assert "matmul" in done and ("start" not in done if on_gpu else left == {"wait"})
        assert "the other ranks to end" in [event.name for event in recording.events]


def test_a_late_rank_does_not_hold_up_anothers_kernels(tmp_path):
    ranks.run(one_rank_is_late, 2, tmp_path)


def beside_collectives(rank, size):
    def share(bandwidth):
        rates = {"flops": 1e9, "half_flops": 1e9, "bandwidth": 1e9, "launch": 1e-5}
        given = costs.Costs({"latency": 1e-9, "bandwidth": bandwidth}, rates)
        with mock.patch.object(machine, "measure"):
            model = shiplap.DistributedDataParallel(Stack().to(ranks.device), bucket_cap_mb=0.015)
        with mock.patch.object(model._reducer.state, "costs", lambda: given):
            plain(model, rank, lambda x: x).backward()
        (program,) = model._reducer.state.plan.programs.values()
        kernels = [c for c in program.report["commands"] if c["kind"] in ("launch", "matmul")]
        return sum(command["beside_collective"] for command in kernels) / len(kernels)

    assert share(1e13) == 0 and share(1e6) > 0.5


def test_only_kernels_beside_a_busy_link_leave_it_room():
    ranks.run(beside_collectives, 2)
