"""Allocates a run's buffers through torch."""

import ctypes
import mmap
import threading
import weakref

import torch

HUGE_PAGE = 2 << 20
_FIRST_PATIENCE, _MOST_PATIENCE = 16, 1024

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


class _Shelf:
    """One thread's workspace, and how well it has been used."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.kept: torch.Tensor | None = None
        self._underused = 0  # runs in a row that needed under half of it
        self._patience = _FIRST_PATIENCE  # after that many, it shrinks
        self._dropped = 0  # the size that it had before it last shrank

    def take(self, size: int, device: torch.device) -> torch.Tensor:
        kept, self.kept = self.kept, None
        if kept is not None and size <= (capacity := kept.numel()):
            self._underused = self._underused + 1 if size < capacity // 2 else 0
            if self._underused < self._patience:
                return kept
            kept, self._dropped = None, capacity
            return_free_pages()
        elif self._dropped and size >= self._dropped // 2:  # Large runs are rare, but not over.
            self._patience, self._dropped = min(2 * self._patience, _MOST_PATIENCE), 0
        kept, self._underused = None, 0
        return allocate(size, device)


_SHELVES: weakref.WeakSet[_Shelf] = weakref.WeakSet()


class _CpuWorkspace(threading.local):
    """Keeps one workspace for each thread, since torch caches no CPU memory.

    A run takes it away, so a run inside one of its host calls gets another.
    """

    def __init__(self) -> None:
        self.shelf = _Shelf()
        _SHELVES.add(self.shelf)


cpu_workspace = _CpuWorkspace()


def release_with(owner: object) -> None:
    """Every thread's workspace goes when `owner` does. The next run makes one of its own size."""
    weakref.finalize(owner, _release).atexit = False


def _release() -> None:
    for shelf in list(_SHELVES):
        shelf.clear()
