"""Models that use side streams. In the emulator, a missing order between two is an error."""

import contextlib

import pytest
import ranks
import shiplap
import torch
from compare import widen
from replicas import Replicas, batch, mlp
from torch import nn

pytestmark = pytest.mark.needs_gpu


@torch.compiler.disable
def on_side_stream(stream, function, x):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        y = function(x)
    x.record_stream(stream)
    y.record_stream(torch.cuda.current_stream())
    return y


@torch.compiler.disable
def join(stream):
    torch.cuda.current_stream().wait_stream(stream)


class Branches(nn.Module):
    def __init__(self, compiles_side):
        super().__init__()
        self.main, self.side, self.last = (mlp(6, 6) for _ in range(3))
        self.register_buffer("offset", torch.ones(6))
        self.compiles_side = compiles_side

    def forward(self, x, stream):
        x = x + self.offset
        side = self.side
        if self.compiles_side and x.dtype == torch.float32:
            side = compiled_once(self.side)
        y = on_side_stream(stream, side, x)
        x = self.main(x)
        join(stream)
        return self.last(x + y)


@torch.compiler.disable
def compiled_once(module):
    if "compiled" not in vars(module):
        vars(module)["compiled"] = shiplap.compile(module)
    return vars(module)["compiled"]


def side_streams(rank, size, compiles_side, options):
    replicas, stream = Replicas(Branches(compiles_side), **options), torch.cuda.Stream()
    loss_of = lambda model, rank, cast: model(cast(batch(rank)), stream).square().sum()
    for step in range(4):
        replicas.zero_grad(set_to_none=step != 2)
        if step >= 2:
            with replicas.model.no_sync():
                loss_of(replicas.model, rank, lambda x: x).backward()
            for other in range(size):
                (loss_of(replicas.reference, other, widen) / size).backward()
        replicas.backward(loss_of, 2**-6 if "reduce_dtype" in options else 1e-4)


@pytest.mark.parametrize("compiles_side", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"bucket_cap_mb": 0, "reduce_dtype": torch.bfloat16}], ids=str
)
def test_the_wrappers_gradients(compiles_side, options):
    ranks.run(side_streams, 2, compiles_side, options)


def a_step_on_each_stream(rank, size):
    replicas = Replicas(mlp(6, 40, 3), bucket_cap_mb=0.0005)
    for stream in (torch.cuda.Stream(), torch.cuda.Stream(), torch.cuda.current_stream()):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            replicas.zero_grad()
            replicas.backward(lambda model, rank, cast: model(cast(batch(rank))).square().sum())
        torch.cuda.current_stream().wait_stream(stream)


def test_steps_on_changing_streams():
    ranks.run(a_step_on_each_stream, 2)


def test_a_stream_that_a_graph_enters_keeps_its_order(device):
    stream = torch.cuda.Stream()

    def function(x):
        with torch.cuda.stream(stream):
            return x * 2

    compiled = shiplap.compile(function, strict=True)
    for step in range(3):
        with torch.cuda.stream(stream):
            x = torch.full((100,), float(step), device=device)
        warns = pytest.warns(UserWarning, match="on one stream")
        with contextlib.nullcontext() if step else warns:
            y = compiled(x)
        with torch.cuda.stream(stream):
            assert y.sum().item() == 200 * step


@pytest.mark.filterwarnings("ignore:Shiplap runs a compiled graph on one stream")
def test_events_that_a_graph_waits_for_and_records(device):
    producer, side, consumer = (torch.cuda.Stream() for _ in range(3))
    filled, used = torch.cuda.Event(), torch.cuda.Event()

    def function(x, weight):
        torch.cuda.current_stream().wait_event(filled)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x * weight
        torch.cuda.current_stream().wait_stream(side)
        y = y + 1
        used.record()
        return y

    compiled = shiplap.compile(function, strict=True)
    weight = torch.ones(100, device=device, requires_grad=True)
    for step in range(3):
        with torch.cuda.stream(producer):
            x = torch.full((100,), float(step), device=device)
            filled.record()
        y = compiled(x, weight)
        with torch.cuda.stream(consumer):
            used.wait()
            assert y.sum().item() == 100 * (step + 1)
        y.sum().backward()
    assert weight.grad.unique().tolist() == [3]
