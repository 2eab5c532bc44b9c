"""PyTorch's private names for process groups."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import hashlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.nn import functional

NN_REFUSES_TRACING = hasattr(functional, "_not_supported_under_compile")


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def store_of(group: Any) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def timeout_of(group: Any, device: torch.device | None = None) -> datetime.timedelta:
    """Without a device, the shortest of any."""
    backends = map(group._get_backend, [device] if device else group._device_types)
    timeouts = [backend.options._timeout for backend in backends if hasattr(backend, "options")]
    return min(timeouts, default=dist.default_pg_timeout)


def groups_with(peer: int) -> list[Any]:
    """This rank's process groups that also hold that global rank."""
    groups = list(dist.distributed_c10d._world.pg_group_ranks.items())
    return [g for g, ranks in groups if peer in ranks and isinstance(g, dist.ProcessGroup)]


def sequence_number(group: Any) -> int:
    """How many collectives PyTorch has issued on the group."""
    backends = {id(b): b for b in map(group._get_backend, group._device_types)}
    return sum(backend._get_sequence_number_for_group() for backend in backends.values())


def nccl_handle(group: Any, device: torch.device) -> int:
    """The group's `ncclComm_t`. It is 0 until a collective has made one, and after an abort."""
    backend = group._get_backend(device)
    try:
        with torch.cuda.device(device):
            return backend._comm_ptr() if hasattr(backend, "_comm_ptr") else 0
    except RuntimeError:
        return 0


def is_nccl_blocking(group: Any, device: torch.device) -> bool:
    asked = os.environ.get("TORCH_NCCL_USE_COMM_NONBLOCKING", "0").lower() in ("1", "y", "true")
    configured = group._get_backend(device).options.config.blocking == 0
    return not (asked or configured or os.environ.get("NCCL_COMM_BLOCKING") == "0")


def has_shared_nccl() -> bool:
    """False if PyTorch was linked with a private copy of the library."""
    try:
        libraries = [ctypes.CDLL(n, os.RTLD_NOLOAD) for n in ("libtorch_cuda.so", "libnccl.so.2")]
        return len({ctypes.cast(x.ncclCommCount, ctypes.c_void_p).value for x in libraries}) == 1
    except (OSError, AttributeError):
        return False


def most_nccl_blocks(group: Any, device: torch.device) -> int | None:
    """The user's limit on the blocks of the group's kernels. NCCL does not tell its own choice."""
    configured = group._get_backend(device).options.config.max_ctas
    limits = os.environ.get("NCCL_MAX_CTAS", configured), os.environ.get("NCCL_MAX_NCHANNELS")
    return min((int(n) for n in map(str, limits) if n.isdecimal() and int(n)), default=None)


@contextlib.contextmanager
def nccl_config(group: Any, device: torch.device) -> Iterator[int]:
    """The address of the group's `ncclConfig_t`, which is valid within the context."""
    config = group._get_backend(device).options.config
    yield config.unsafe_get_ptr()


def aborter(group: Any, device: torch.device) -> Callable[[], object]:
    return group._get_backend(device).abort


def is_first_to_say(text: str) -> bool:
    """Among the ranks. It needs no other rank, and is true if their store has gone."""
    if not dist.is_initialized():
        return True
    store, rank = dist.distributed_c10d._get_default_store(), str(dist.get_rank())
    key = f"shiplap/said/{hashlib.sha256(text.encode(errors='replace')).hexdigest()}"
    try:
        return store.compare_set(key, "", rank) == rank.encode()
    except (dist.DistError, RuntimeError):
        return True
