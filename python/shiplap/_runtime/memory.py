"""Allocates a run's buffers through torch."""

import ctypes
import mmap
import threading

import torch

HUGE_PAGE = 2 << 20
# A kept workspace goes after this many runs in a row that used under a quarter of it.
_PATIENCE = 1024

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def prefer_huge_pages(address: int, size: int) -> None:
    """A large CPU allocation is fresh pages, and faulting them in 4 KiB at a time costs
    more than the kernel that fills them."""
    begin = -(-address // HUGE_PAGE) * HUGE_PAGE
    end = (address + size) // HUGE_PAGE * HUGE_PAGE
    if begin < end:
        _madvise(begin, end - begin, mmap.MADV_HUGEPAGE)


def return_free_pages() -> None:
    """Compiling puts lasting objects between a first step's tensors, so later steps lie elsewhere
    in the heap. glibc would keep the pages of both."""
    if trim := getattr(_libc, "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def allocate(size: int, device: torch.device) -> torch.Tensor:
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    if size >= HUGE_PAGE and device.type == "cpu":
        prefer_huge_pages(buffer.data_ptr(), size)
    return buffer


class _CpuWorkspace(threading.local):
    """Keeps one workspace for each thread, since torch caches no CPU memory.

    A run takes it away, so a run inside one of its host calls gets another.
    """

    kept: torch.Tensor | None = None
    underused = 0

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        kept, self.kept = self.kept, None
        if kept is not None and size <= (capacity := kept.numel()):
            self.underused = self.underused + 1 if size < capacity // 4 else 0
            if self.underused < _PATIENCE:
                return kept
        del kept
        self.underused = 0
        return allocate(size, device)


cpu_workspace = _CpuWorkspace()
