"""A GPU's fault is raised by its next run. This reports one that no run comes after."""

import atexit
import ctypes
import functools
import os
import sys

import torch

from . import library


@functools.cache
def report_at_exit(device: torch.device) -> None:
    atexit.register(_report, device, os.getpid())


def _report(device: torch.device, process: int) -> None:
    if os.getpid() != process:
        return
    try:
        # An idle stream, since the program's may never end. What has not run has misled nobody.
        stream = torch.cuda.Stream(device).cuda_stream
        library.check(library.load().shiplap_synchronize(device.index, stream))
    except (IndexError, ZeroDivisionError) as error:
        print(f"shiplap: a result on {device} was wrong: {error}", file=sys.stderr, flush=True)
        # Python ignores what its own exit handlers raise, so the C library's sets the status.
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)
    except RuntimeError:  # A device that has failed has told PyTorch so.
        pass
