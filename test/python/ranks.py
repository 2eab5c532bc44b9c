"""Runs a function on several ranks.

    def add(rank, size, scale):  # at the top level of a test file
        total = torch.tensor(rank * scale)
        dist.all_reduce(total)
        return total

    assert ranks.run(add, 2, 10) == [10, 10]

Each call gets a new default process group on Gloo, the caller's environment, a reset Dynamo and
seed 0. Importing torch costs more than most tests, so the processes are forked from one that has
done it, and are used again until one fails. Undo whatever else a test changes in them.
In a `gpu` test with a GPU the group is on NCCL, and `ranks.device` is the rank's own.
"""

import contextlib
import dataclasses
import datetime
import faulthandler
import functools
import gc
import importlib.util
import inspect
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
import types
import warnings

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["shiplap", "torch._functorch.partitioners", "pytest"])
_workers = []
_gpu_runs = 0

use_gpus = False
device = torch.device("cpu")


@dataclasses.dataclass
class Failure:
    """Stands for the result of a rank that raised, died or did not answer."""

    kind: str  # the exception's class, "died" or "hung"
    message: str
    traceback: str = ""


@functools.cache
def _stores():
    """A group on NCCL polls its store until the next job, and hangs if the file has gone."""
    return tempfile.TemporaryDirectory()


def run(function, size, *args, timeout=120.0, deadline=280.0, check=True, **kwargs):
    """What `function(rank, size, *args, **kwargs)` returns on each rank.

    timeout: the process group's, in seconds.
    deadline: the seconds after which a rank counts as hung.
    check: if False, a rank that fails gives a `Failure` instead of failing the test.
    """
    global _gpu_runs
    _gpu_runs += use_gpus
    while len(_workers) < size:
        ours, theirs = _context.Pipe()
        process = _context.Process(target=_serve, args=(theirs,), daemon=True)
        process.start()
        theirs.close()
        _workers.append((process, ours))
    source = function.__module__, inspect.unwrap(function).__globals__["__file__"]
    call = pickle.dumps((function, args, kwargs))
    results = {}
    folder = tempfile.mkdtemp(dir=_stores().name)
    try:
        for rank, (_, pipe) in enumerate(_workers[:size]):
            pipe.send((rank, size, folder, timeout, use_gpus, dict(os.environ), source, call))
        _collect(results, size, time.monotonic() + deadline, check)
    finally:
        if len(results) < size or any(isinstance(r, Failure) for r in results.values()):
            stop()
    failures = [(rank, r) for rank, r in results.items() if isinstance(r, Failure)]
    if check and failures:
        raise AssertionError(
            "\n".join(f"rank {rank}: {f.kind}: {f.message}\n{f.traceback}" for rank, f in failures)
        )
    return [results[rank] for rank in range(size)]


def gpu_uses():
    """Grows whenever this process, or a rank that it has started, uses a GPU."""
    if not torch.cuda.is_initialized():
        return _gpu_runs
    counts = (torch.cuda.memory_stats(index) for index in range(torch.cuda.device_count()))
    return _gpu_runs + sum(each.get("allocation.all.allocated", 0) for each in counts)


def sharing_gpus(rank):
    """The environment that lets up to four ranks run on fewer GPUs."""
    if torch.cuda.device_count() >= 4:
        return {}
    # NCCL shares a card from 2.30 on. Earlier releases must take the ranks for separate hosts.
    return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_HOSTID": str(rank), "NCCL_SOCKET_IFNAME": "lo"}


def stop():
    """Ends the processes, so that the next call starts from new ones."""
    while _workers:
        process, pipe = _workers.pop()
        process.kill()
        process.join()
        pipe.close()


def _collect(results, size, end, stop_early):
    waiting = {pipe: rank for rank, (_, pipe) in enumerate(_workers[:size])}
    while waiting:
        ready = multiprocessing.connection.wait(waiting, max(0, end - time.monotonic()))
        if not ready:
            for rank in waiting.values():  # It prints where its threads are.
                os.kill(_workers[rank][0].pid, signal.SIGUSR1)
            time.sleep(0.5)
            results.update({rank: Failure("hung", "no answer") for rank in waiting.values()})
            return
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank] = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                process = _workers[rank][0]
                process.join(5)
                results[rank] = Failure("died", f"exit code {process.exitcode}")
            if stop_early and isinstance(results[rank], Failure):
                end = min(end, time.monotonic() + 2)


def _load(name, path):
    """Makes a test file importable under the name that pytest gave it."""
    if getattr(sys.modules.get(name), "__file__", None) == path:
        return
    parts = name.split(".")
    for count in range(1, len(parts)):
        parent = ".".join(parts[:count])
        sys.modules.setdefault(parent, types.ModuleType(parent))
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _join(rank, size, folder, timeout, on_gpu):
    global device
    device = (
        torch.device("cuda", rank % torch.cuda.device_count()) if on_gpu else torch.device("cpu")
    )
    if on_gpu:
        os.environ.update(sharing_gpus(rank))
        torch.cuda.set_device(device)
    # With a `device_id`, torch 2.11 crashes when it splits a process's second default group.
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.FileStore(os.path.join(folder, "store")),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=120),
    )
    # Ranks may take longer to start than a test wants its collectives to wait.
    dist.barrier(device_ids=[device.index] if on_gpu else None)
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=timeout))


def _serve(pipe):
    torch.set_num_threads(1)
    faulthandler.register(signal.SIGUSR1)
    gc.freeze()  # A collection would otherwise copy the pages that the ranks share.
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            rank, size, folder, timeout, on_gpu, environment, source, call = pipe.recv()
            if dist.is_initialized():
                dist.destroy_process_group()
            os.environ.clear()
            os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
            try:
                _load(*source)
                function, args, kwargs = pickle.loads(call)
                torch.compiler.reset()
                torch.manual_seed(0)
                _join(rank, size, folder, timeout, on_gpu)
                with warnings.catch_warnings():
                    before, result = gpu_uses(), function(rank, size, *args, **kwargs)
                if on_gpu:
                    torch.cuda.synchronize()
                    assert gpu_uses() > before, "a gpu test must use the GPU on every rank"
                answer = pickle.dumps(tree_map_only(torch.Tensor, _for_the_caller, result))
            except BaseException as error:
                failure = Failure(type(error).__name__, str(error), traceback.format_exc())
                answer = pickle.dumps(failure)
            result = None
            sys.stdout.flush()
            pipe.send_bytes(answer)


def _for_the_caller(tensor):
    return tensor.detach().cpu() if tensor.is_cuda else tensor
