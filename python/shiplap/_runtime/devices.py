"""Maps torch's devices to the runtime's, with or without the GPU emulator."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence

import torch

from . import library


def emulated() -> bool:
    """Whether CPU tensors stand for the memory of an emulated GPU."""
    return os.environ.get("SHIPLAP_EMULATOR") == "1"


def resolve(device: torch.device | str) -> torch.device:
    """Spells a device as its tensors do."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"Shiplap runs on CPU and CUDA tensors, not on {device}")
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def ordinal(device: torch.device) -> int:
    """The runtime's number for a resolved device."""
    if device.type == "cuda":
        return device.index
    on_gpu = emulated() and not os.environ.get("SHIPLAP_TARGET", "").startswith("cpu")
    return 0 if on_gpu else library.DEVICE_CPU


def target_for(device: torch.device | str) -> str:
    """The --target to compile for, so that the module runs on this device's tensors."""
    device = resolve(device)
    return os.environ.get("SHIPLAP_TARGET") or _best_target(ordinal(device))


@functools.cache
def _best_target(number: int) -> str:
    target = ctypes.c_char_p()
    library.check(library.load().shiplap_device_target(number, ctypes.byref(target)))
    return library.text(target.value or b"")


def current_stream(index: int) -> int:
    # The private function is thirty times cheaper than building a Stream.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return raw(index) if raw else torch.cuda.current_stream(index).cuda_stream


@functools.cache
def _emulator() -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver = ctypes.CDLL(os.path.join(os.environ["SHIPLAP_CUDA_LIBRARY_DIR"], "libcuda.so.1"))
    context = ctypes.c_void_p()
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    return driver, context


def poison(address: int, size: int) -> None:
    """All bits set is NaN, which shows up any read of emulated memory that nothing wrote."""
    ctypes.memset(address, 0xFF, size)


@contextlib.contextmanager
def lent_to_emulator(addresses: Sequence[int | None], sizes: Sequence[int]) -> Iterator[None]:
    """Makes host memory device memory. The emulator faults on any access outside it."""
    driver, context = _emulator()
    ranges = [(ctypes.c_void_p(a), ctypes.c_size_t(n)) for a, n in zip(addresses, sizes) if a and n]
    driver.cuCtxPushCurrent_v2(context)
    for address, size in ranges:
        driver.cuMemHostRegister_v2(address, size, 0)
    try:
        yield
    finally:
        driver.cuCtxSynchronize()
        for address, _ in ranges:
            driver.cuMemHostUnregister(address)
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
