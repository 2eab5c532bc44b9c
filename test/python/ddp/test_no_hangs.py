"""Ranks that do different things get right sums, or errors that say who did what."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import ranks
import torch
from compare import widen
from replicas import Replicas, assert_identical, batch, mlp
from shiplap import DistributedDataParallel, _runtime
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 30}
        self.bert = BertModel(BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))
        self.bert.requires_grad_(False)
        self.head = nn.Linear(16, 2)

    def forward(self, ids):
        return self.head(self.bert(ids).pooler_output)


def evaluate_alone(rank, size):
    model = DistributedDataParallel(Classifier().to(ranks.device), strict=True)
    optimizer = torch.optim.SGD(model.module.head.parameters(), 0.1)
    for step in range(5):
        optimizer.zero_grad()
        model.train()(
            torch.randint(30, (2 + rank, 5), device=ranks.device)
        ).square().sum().backward()
        optimizer.step()
        if rank == 0:
            with torch.set_grad_enabled(step % 2 == 0):
                model.train(step >= 2)(torch.randint(30, (3, 7), device=ranks.device))
    assert_identical(model.parameters())


def test_one_rank_evaluates_a_frozen_bert_alone():
    ranks.run(evaluate_alone, 2)


def step(model):
    model(batch(0)).sum().backward()


def another_model(rank, size):
    DistributedDataParallel(mlp(6, 9 if rank == 1 else 8, 3))


def another_trainable_set(rank, size):
    step(model := DistributedDataParallel(mlp()))
    model.module[0].bias.requires_grad_(rank != 1)
    step(model)


def skipped_backward(rank, size):
    model = DistributedDataParallel(mlp())
    for number in range(3):
        loss = model(batch(0)).sum()
        if (rank, number) != (1, 1):
            loss.backward()
        if rank == 0:
            model(batch(0))  # An evaluation does not make up for it.


def skipped_backward_outside_a_loop(rank, size):
    step(model := DistributedDataParallel(mlp()))
    loss = model(batch(0)).sum()
    if rank != 1:
        loss.backward()
    step(model)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function, words",
    [
        (
            another_model,
            ["models", "ranks 0 and 2 there is '0.weight' of float32 [8, 6]", "[9, 6]"],
        ),
        (another_trainable_set, ["trainable", "ranks 0 and 2 there is '0.bias'", "rank 1"]),
        (skipped_backward, ["ranks 0 and 2 this is step 2", "rank 1 this is step 3"]),
        (skipped_backward_outside_a_loop, ["0 and 2 this is step 2", "rank 1 this is step 3"]),
    ],
)
def test_every_rank_is_told_what_differs(function, words):
    for failure in ranks.run(function, 3, check=False):
        assert failure.kind == "DisagreementError", failure
        assert all(word in failure.message for word in words), failure.message


def lose_a_rank(rank, size, how):
    step(model := DistributedDataParallel(mlp()))
    torch.distributed.barrier()
    if rank == 1 and how == "interrupted":
        time.sleep(3)
    elif rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if how == "killed" else time.sleep(16)
    else:
        if how == "interrupted":
            # A shell's background jobs start with the signal ignored.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        step(model)


@pytest.mark.gpu(slow=True)
@pytest.mark.parametrize("how", ["killed", "stalled"])
def test_a_lost_rank_is_an_error_that_names_the_bucket(how):
    first, _, third = ranks.run(lose_a_rank, 3, how, timeout=12, deadline=60, check=False)
    for failure in (first, third):
        assert failure.kind == "CommunicationError", failure
        assert "the bucket '2." in failure.message and "no answer from rank 1" in failure.message


class StreamOrdered(_runtime.Communicator):
    """Like a group on NCCL, whose waits return at once. Only its first collective ever ends."""

    def __init__(self):
        self.names, self.aborted = [], False

    def start(self, collective):
        self.names.append(collective.name)

    def wait(self, handle):
        pass

    def oldest_unfinished(self):
        return "" if self.aborted else self.names[1]

    def abort(self, device):
        self.aborted = True


def die_between_buckets(rank, size):
    step(model := DistributedDataParallel(mlp(6, 40, 40, 3), bucket_cap_mb=0.002))
    engine = StreamOrdered()
    if rank == 1:
        engine.start = lambda _: (time.sleep(0.5), os._exit(1))
    replaced = mock.patch.object(_runtime, "communicator_for", lambda *_: engine)
    with replaced, pytest.raises(RuntimeError) as caught:
        step(model)
    return str(caught.value), engine.names, engine.aborted


def test_a_rank_lost_while_only_the_stream_waits_names_the_bucket_and_aborts():
    message, buckets, aborted = ranks.run(die_between_buckets, 2, check=False)[0]
    assert f"the bucket '{buckets[1]}'" in message and "no answer from rank 1" in message
    assert aborted


def die_after_agreeing(rank, size):
    step(model := DistributedDataParallel(mlp()))
    loss = model(batch(0)).sum()
    if rank == 1:
        _runtime.Module.run = lambda *_, **__: (time.sleep(0.5), os._exit(1))
    loss.backward()


@pytest.mark.gpu
def test_a_rank_that_dies_inside_the_pass_is_an_error_that_names_the_bucket():
    failure = ranks.run(die_after_agreeing, 2, timeout=20, deadline=90, check=False)[0]
    assert failure.kind == "CommunicationError", failure
    assert "the bucket '2." in failure.message and "no answer from rank 1" in failure.message


def steady_rounds(rank, size):
    """Each call of Gloo in a step whose ranks agree."""
    step(model := DistributedDataParallel(mlp()))
    control = model._reducer.state.replicas.control
    with mock.patch.object(control, "_gloo", mock.Mock(wraps=control._gloo)) as gloo:
        step(model)
    assert control.maximum([rank, -rank, 7 * (rank == 2)], 5) == [size - 1, 0, 7]
    return [call[0] for call in gloo.method_calls]


def test_a_steady_step_takes_a_logarithmic_number_of_rounds():
    # Three rounds at each end of the pass.
    assert ranks.run(steady_rounds, 5) == [["recv", "send"] * 6] * 5


def test_ctrl_c_ends_a_wait():
    assert ranks.run(lose_a_rank, 2, "interrupted", check=False)[0].kind == "KeyboardInterrupt"


def at_random(rank, size, seed):
    def program(step, rank):
        """Each rank's microbatches: their rows, and whether an evaluation follows."""
        choice = random.Random(f"{seed} {step} {rank}")
        return [(choice.randint(1, 9), choice.random() < 0.4) for _ in range(choice.randint(1, 3))]

    replicas = Replicas(mlp(6, 40, 40, 3), bucket_cap_mb=0.002)
    model = replicas.model
    for step in range(8):
        replicas.zero_grad(set_to_none=(step + rank) % 3 != 0)
        if (step + rank) % 5 == 4:
            torch.compiler.reset()
        own = program(step, rank)
        for index, (rows, evaluates) in enumerate(own):
            with contextlib.nullcontext() if index == len(own) - 1 else model.no_sync():
                model.train()(batch(rows + rank, rows)).square().sum().backward()
            if evaluates:
                with torch.set_grad_enabled(rows % 2 == 0):
                    model.eval()(batch(0, rows))
        for other in range(size):
            for rows, _ in program(step, other):
                loss = replicas.reference(widen(batch(rows + other, rows))).square().sum()
                (loss / size).backward()
        replicas.check()
        assert_identical(p.grad for p in model.parameters())


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.gpu), 4])
def test_ranks_with_random_programs(size):
    ranks.run(at_random, size, seed=size)


class MallocInfo(ctypes.Structure):
    _fields_ = [
        ("_before", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_between", ctypes.c_size_t * 2),
        ("in_use", ctypes.c_size_t),
        ("_after", ctypes.c_size_t * 2),
    ]


def long_run(rank, size):
    model = DistributedDataParallel(mlp(6, 256, 256, 3))
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = MallocInfo

    def memory_after(steps):
        for _ in range(steps):
            model.zero_grad()
            step(model)
        gc.collect()
        # Which of the heap's holes are resident depends on what the process ran before.
        libc.malloc_trim(ctypes.c_size_t(0))
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        heap = libc.mallinfo2()
        return resident, heap.mapped + heap.in_use, len(gc.get_objects())

    before, after = memory_after(1000), memory_after(1000)
    resident, allocated, objects = (a - b for a, b in zip(after, before))
    # The gradients of the thousand steps take 270 MB.
    assert resident < 2 << 20 and allocated < 64 << 10 and objects < 100, (before, after)


def test_memory_does_not_grow(monkeypatch):
    # PyTorch's flight recorder replaces thousands of small blocks, which swings the heap by tens
    # of kilobytes. A process reads its size once.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    ranks.stop()
    ranks.run(long_run, 2)
    ranks.stop()
