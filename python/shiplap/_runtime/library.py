"""The declarations of shiplap/runtime.h and runtime/core/Internal.h, for ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_uint32
from ctypes import c_void_p as Pointer
from pathlib import Path

import torch

PATH = Path(__file__).parent.parent / "_native" / "lib" / "libshiplap_runtime.so"

PAUSED = 1
DEVICE_CPU = -1
INFER = -(2**63)
BIND_KEEP_INPUTS, BIND_WITHOUT_COLLECTIVES = 1, 1 << 30
RUN_SYNCHRONIZE, RUN_STEP, RUN_PAST_FAULTS = 1, 2, 4

# Each is in the order of its C enumeration.
COMMAND_KINDS = ("launch", "matmul", "zero", "start", "wait", "call")
COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "send",
    "recv",
)
REDUCTIONS = ("sum", "mean", "min", "max", "product")
DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.uint8,
    torch.bool,
)


class ModuleError(RuntimeError):
    """The bytes are not a module that this release can load."""


class CommunicationError(RuntimeError):
    """A collective failed, or another rank did not take part in time."""


class DivisionError(ZeroDivisionError, RuntimeError):
    """An integer division by zero, which is a RuntimeError in eager PyTorch."""


_ERRORS: dict[int, type[Exception]] = {
    2: ValueError,
    3: ModuleError,
    6: MemoryError,
    8: CommunicationError,
    9: IndexError,
    10: DivisionError,
}


class Signature(ctypes.Structure):
    _fields_ = [
        ("target", c_char_p),
        ("symbol_count", c_size_t),
        ("input_count", c_size_t),
        ("input_names", POINTER(c_char_p)),
        ("output_count", c_size_t),
        ("output_names", POINTER(c_char_p)),
        ("group_count", c_size_t),
        ("group_names", POINTER(c_char_p)),
        ("command_count", c_size_t),
    ]


class View(ctypes.Structure):
    _fields_ = [
        ("dtype", c_int),
        ("rank", c_uint32),
        ("sizes", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("buffer", c_size_t),
        ("offset", c_size_t),
    ]


class Lifetime(ctypes.Structure):
    _fields_ = [("begin", c_size_t), ("end", c_size_t)]


class Layout(ctypes.Structure):
    _fields_ = [
        ("buffer_count", c_size_t),
        ("buffer_bytes", POINTER(c_size_t)),
        ("buffer_alignments", POINTER(c_size_t)),
        ("inputs", POINTER(View)),
        ("outputs", POINTER(View)),
        ("symbols", POINTER(c_int64)),
        ("buffer_lifetimes", POINTER(Lifetime)),
    ]


class Command(ctypes.Structure):
    _fields_ = [
        ("kind", c_int),
        ("id", c_uint32),
        ("name", c_char_p),
        ("source", c_char_p),
        ("input_count", c_size_t),
        ("inputs", POINTER(View)),
        ("output_count", c_size_t),
        ("outputs", POINTER(View)),
        ("group", c_uint32),
        ("collective", c_int),
        ("reduction", c_int),
        ("peer", c_int32),
        ("split_count", c_size_t),
        ("input_splits", POINTER(c_int64)),
        ("output_splits", POINTER(c_int64)),
    ]


Abort = ctypes.CFUNCTYPE(None, Pointer)
Broadcast = ctypes.CFUNCTYPE(c_int, Pointer, Pointer, c_size_t)


class CommunicatorOptions(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("device", c_int32),
        ("timeout", c_double),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("rendezvous", c_char_p),
        ("address", c_char_p),
        ("nccl", Pointer),
        ("abort", Abort),
        ("abort_context", Pointer),
        ("broadcast", Broadcast),
        ("broadcast_context", Pointer),
    ]


class RunState(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_size_t),
        ("buffers", Pointer),
        ("communicators", Pointer),
        ("stream", Pointer),
        ("threads", c_int32),
        ("flags", c_uint32),
        ("timings", Pointer),
        ("pause_at", c_size_t),
        ("command", c_size_t),
        ("internal", Pointer),
    ]


_FUNCTIONS: dict[str, tuple[type | None, list[type]]] = {
    "last_error": (c_char_p, []),
    "device_target": (c_int, [c_int32, Pointer]),
    "module_load": (c_int, [c_char_p, c_size_t, c_int32, Pointer]),
    "module_release": (None, [Pointer]),
    "module_signature": (POINTER(Signature), [Pointer]),
    "bind": (c_int, [Pointer, Pointer, c_size_t, Pointer, c_size_t, c_uint32, Pointer]),
    "binding_release": (None, [Pointer]),
    "binding_layout": (POINTER(Layout), [Pointer]),
    "binding_command": (POINTER(Command), [Pointer, c_size_t]),
    "communicator_create": (c_int, [Pointer, Pointer]),
    "communicator_start": (c_int, [Pointer, POINTER(Command), Pointer, Pointer, Pointer]),
    "communicator_wait": (c_int, [Pointer, ctypes.c_uint64, Pointer]),
    "communicator_finish": (c_int, [Pointer, ctypes.c_uint64]),
    "communicator_release": (None, [Pointer]),
    "run": (c_int, [Pointer, POINTER(RunState)]),
    "resume": (c_int, [Pointer, POINTER(RunState)]),
    "cancel": (None, [Pointer, POINTER(RunState)]),
    "synchronize": (c_int, [c_int32, Pointer]),
    "internal_communicator_create": (c_int, [Pointer, Pointer, Pointer]),
    "internal_run_packed": (c_int, [c_char_p]),
    "internal_oldest_unfinished": (c_char_p, [Pointer]),
    "internal_watch_replay": (c_int, [c_int32, Pointer, c_char_p, Pointer]),
    "internal_set_collective_processors": (c_int, [c_int32, c_int32]),
}


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(PATH))
    except OSError as error:
        raise RuntimeError(f"cannot load Shiplap's runtime: {error}") from None
    for name, (result, arguments) in _FUNCTIONS.items():
        function = getattr(library, "shiplap_" + name)
        function.restype, function.argtypes = result, arguments
    return library


def text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def check(status: int) -> None:
    """Raises the exception that stands for a shiplap_status."""
    if status:
        raise _ERRORS.get(status, RuntimeError)(text(load().shiplap_last_error()))
