"""Runs PTX on CPU tensors in the GPU emulator, without the rest of Shiplap.

    counters = launch(ptx, [x, y, ctypes.c_int32(n)], grid=4, threads=128)

It goes through the stand-in for the CUDA driver, and needs no `scripts/on-emulator`.
"""

import contextlib
import ctypes
import dataclasses
import functools
import json
import os
import re
import struct
import tempfile
from pathlib import Path
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parents[2]
LIBRARIES = ROOT / "build" / "emulator"
PTXAS = str(ROOT / ".venv" / "cuda" / "bin" / "ptxas")

_MAX_DYNAMIC_SHARED_BYTES = 8
_TENSOR_MAP_TYPES = {
    torch.uint8: 0,
    torch.int32: 3,
    torch.int64: 5,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}


class EmulatorError(RuntimeError):
    """The emulator refused a call or found a fault. The message is its report."""


@dataclasses.dataclass
class TensorMap:
    """A TMA descriptor of a tensor whose last stride is 1. `box` is outermost first."""

    tensor: torch.Tensor
    box: tuple
    swizzle_bytes: int = 0

    def encode(self):
        tensor, rank = self.tensor, self.tensor.dim()
        room = ctypes.create_string_buffer(128 + 64)
        start = -ctypes.addressof(room) % 64
        strides = [stride * tensor.element_size() for stride in tensor.stride()[:-1]]
        call(
            "cuTensorMapEncodeTiled",
            ctypes.byref(room, start),
            _TENSOR_MAP_TYPES[tensor.dtype],
            rank,
            ctypes.c_void_p(tensor.data_ptr()),
            (ctypes.c_uint64 * rank)(*reversed(tensor.shape)),
            (ctypes.c_uint64 * rank)(*reversed(strides)),
            (ctypes.c_uint32 * rank)(*reversed(self.box)),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            0,
            (0, 32, 64, 128).index(self.swizzle_bytes),
            0,
            0,
        )
        return room.raw[start : start + 128]


@functools.cache
def driver():
    library = ctypes.CDLL(str(LIBRARIES / "libcuda.so.1"))
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0"):  # The CPU's tests hide all GPUs.
        library.cuInit(0)
    return library


def call(name, *arguments):
    """Calls a function of the driver, and raises its report if it fails."""
    if status := getattr(driver(), name)(*arguments):
        report = ctypes.c_char_p()
        driver().cuGetErrorString(status, ctypes.byref(report))
        raise EmulatorError(report.value.decode())


@contextlib.contextmanager
def device(*tensors):
    """Makes the context current and the tensors' storage device memory; clears any fault after."""
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxPushCurrent_v2", context)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}.values()
    for storage in storages:
        start, size = ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes())
        call("cuMemHostRegister_v2", start, size, 0)
    try:
        yield
    finally:
        call("cuDevicePrimaryCtxReset_v2", 0)
        for storage in storages:
            call("cuMemHostUnregister", ctypes.c_void_p(storage.data_ptr()))
        call("cuCtxPopCurrent_v2", None)


@contextlib.contextmanager
def counting():
    """Gives a list that afterwards holds the counters of each launch made meanwhile."""
    launches = []
    with tempfile.NamedTemporaryFile("r") as log:
        with mock.patch.dict(os.environ, SHIPLAP_EMULATOR_COUNTERS=log.name):
            yield launches
        launches.extend(json.loads(line) for line in log)


def _tensors(argument):
    if isinstance(argument, (list, tuple)):
        return [tensor for member in argument for tensor in _tensors(member)]
    if isinstance(argument, TensorMap):
        return [argument.tensor]
    return [argument] if isinstance(argument, torch.Tensor) else []


def _encode(argument):
    if isinstance(argument, (list, tuple)):
        block = b"".join(map(_encode, argument))
        return block + bytes(-len(block) % 64)
    if isinstance(argument, TensorMap):
        return argument.encode()
    if isinstance(argument, torch.Tensor):
        return struct.pack("Q", argument.data_ptr())
    return struct.pack("q", argument) if isinstance(argument, int) else bytes(argument)


def _dim3(size):
    size = (size,) if isinstance(size, int) else tuple(size)
    return size + (1,) * (3 - len(size))


def launch(ptx, arguments, *, grid=1, threads=32, shared_bytes=0, entry=None, opt_in=True):
    """Runs one kernel to its end and returns its counters.

    There is one argument for each parameter: a tensor (its address), a TensorMap, an int, a ctypes
    value, or a list of those, which are packed side by side as Shiplap's kernels take them.
    `entry` defaults to the first.
    """
    entry = entry or re.search(r"\.entry\s+([\w$]+)", ptx)[1]
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with counting() as launches, device(*_tensors(arguments)):
        call("cuModuleLoadDataEx", ctypes.byref(module), ptx.encode(), 0, None, None)
        try:
            call("cuModuleGetFunction", ctypes.byref(function), module, entry.encode())
            if opt_in:
                call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
            values = (ctypes.c_char_p * len(arguments))(*map(_encode, arguments))
            shape = *_dim3(grid), *_dim3(threads)
            call("cuLaunchKernel", function, *shape, shared_bytes, None, values, None)
            call("cuCtxSynchronize")
        finally:
            call("cuModuleUnload", module)
    return launches[0]


def kernel(body, *, target="sm_90a", directives="", tensor_map=False):
    """Wraps instructions in a module whose entry takes one pointer, after a tensor map if asked.

    The body starts with the pointer in %data, the thread's number in %t, dynamic shared memory in
    %s, and the thread's own word of each in %mine and %slot. The map's address is in %map.
    """
    return f""".version 8.3
.target {target}
.address_size 64
.extern .shared .align 1024 .b8 room[];
.visible .entry test({".param .align 64 .b8 map[128], " * tensor_map}.param .u64 data) {directives}
{{
  .reg .pred %p<4>;
  .reg .b16 %h<4>;
  .reg .b32 %t, %s, %slot, %r<16>;
  .reg .b64 %data, %mine, %map, %d<4>;
  ld.param.u64 %data, [data];
  {"mov.b64 %map, map; cvta.param.u64 %map, %map;" * tensor_map}
  mov.u32 %t, %tid.x;
  mov.u32 %s, room;
  mad.wide.u32 %mine, %t, 4, %data;
  mad.lo.u32 %slot, %t, 4, %s;
  {body}
  ret;
}}
"""
