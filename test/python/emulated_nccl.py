"""Gives a rank's process groups the emulator's NCCL, as PyTorch's NCCL groups would lend theirs."""

import ctypes
import functools
import os

import torch
import torch.distributed as dist
from shiplap import _runtime
from shiplap._runtime import devices


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


@functools.cache
def communicator_for(group, device):
    nccl = ctypes.CDLL(os.path.join(os.environ["SHIPLAP_CUDA_LIBRARY_DIR"], "libnccl.so.2"))
    identifier, comm = UniqueId(), ctypes.c_void_p()
    assert nccl.ncclGetUniqueId(ctypes.byref(identifier)) == 0
    dist.broadcast(torch.frombuffer(identifier, dtype=torch.uint8), group=group, group_src=0)
    with devices.lent_to_emulator([], []):  # It makes the context current.
        place = group.size(), identifier, group.rank()
        assert nccl.ncclCommInitRankConfig(ctypes.byref(comm), *place, None) == 0
    abort = functools.partial(nccl.ncclCommAbort, comm)
    return _runtime.NcclCommunicator.borrow(comm.value, device, 120, abort)


def install():
    _runtime.communicator_for = communicator_for
