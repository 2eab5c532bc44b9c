"""Maps torch's devices to the runtime's."""

import ctypes
import functools
import os

import torch

from .._support import settings
from .._torch import streams
from . import library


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
    return device.index if device.type == "cuda" else library.DEVICE_CPU


def target_for(device: torch.device | str) -> str:
    """The --target to compile for, so that the module runs on this device's tensors."""
    device, chosen = resolve(device), settings.target()
    # A program may use both kinds of device, and the setting names a target of only one.
    if chosen and not chosen.startswith("cpu" if device.type == "cuda" else "sm_"):
        return chosen
    return _best_target(ordinal(device))


@functools.cache
def _best_target(number: int) -> str:
    target = ctypes.c_char_p()
    library.check(library.load().shiplap_device_target(number, ctypes.byref(target)))
    return library.text(target.value or b"")


def reserve_for_collectives(device: torch.device, processors: int) -> None:
    """Kernels that run beside a collective leave it this many SMs."""
    library.check(
        library.load().shiplap_internal_set_collective_processors(device.index, processors)
    )


def launches_block() -> bool:
    return os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def current_stream(index: int) -> int:
    return streams.current_handle(index)
