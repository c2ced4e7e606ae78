"""Stops glibc from handing big tensors back to the kernel, which would page each one in afresh."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
# The bytes that are paged in at a time.
PIECE = 64 << 20


def use_one_heap() -> None:
    """Must come before any thread starts: a thread's own heap is always returned, in pieces of 64 MB."""
    _set(M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    _set(M_TRIM_THRESHOLD, -1)
    _set(M_MMAP_MAX, 0)


@contextmanager
def paging_in(size: int) -> Iterator[None]:
    """Meanwhile another core pages in up to so many bytes, which the heap then keeps for tensors."""
    import numpy

    is_over = threading.Event()

    def touch() -> None:
        with suppress(MemoryError):  # the tensor that does not fit will say what to lower
            block = numpy.empty(size if _is_glibc() else 0, numpy.uint8)  # one, so that a large tensor fits in it
            for start in range(0, len(block), PIECE):
                if not is_over.is_set():
                    block[start : start + PIECE] = 1

    thread = threading.Thread(target=touch, name="rlexp-paging", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _is_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _set(option: int, value: int) -> None:
    if _is_glibc():
        ctypes.CDLL(None).mallopt(option, value)
