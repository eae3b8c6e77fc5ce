"""Reuse of freed memory across micro-batches under glibc, without changing any allocator setting.

glibc returns memory to the kernel when it frees a block that it obtained with mmap, and when much of the top of the
heap is free. Every micro-batch then page-faults on all of its activations again. A free region below a live block is
never trimmed, and malloc prefers it to mmap for blocks of any size. `reserve_heap` creates such a region.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# Just below 32 MiB, the maximum of glibc's dynamic mmap threshold.
_BLOCK_BYTES = 31 << 20


def _load_glibc() -> ctypes.CDLL | None:
    if platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        return None
    glibc = ctypes.CDLL(None)
    glibc.malloc.argtypes = [ctypes.c_size_t]
    glibc.malloc.restype = ctypes.c_void_p
    glibc.free.argtypes = [ctypes.c_void_p]
    glibc.free.restype = None
    return glibc


_GLIBC = _load_glibc()


@contextmanager
def reserve_heap(byte_count: int) -> Iterator[None]:
    """Keep glibc from returning about `byte_count` bytes of freed heap memory to the kernel until the context exits.

    The reservation takes address space only: a page becomes resident when an allocation first writes to it. It is
    capped at half of the physical memory. The context can be nested, and has no effect with other C libraries.
    """
    if _GLIBC is None or byte_count < _BLOCK_BYTES:
        yield
        return
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    block_count = min(byte_count, physical_bytes // 2) // _BLOCK_BYTES + 2
    # Freeing a block that came from mmap raises the dynamic threshold above its size, as freeing any large tensor
    # does. The blocks of the second round therefore come from the heap.
    _GLIBC.free(_allocate_top_block(_GLIBC, block_count))
    top_block = _allocate_top_block(_GLIBC, block_count)
    try:
        yield
    finally:
        _GLIBC.free(top_block)


def _allocate_top_block(glibc: ctypes.CDLL, block_count: int) -> int | None:
    """Allocate `block_count` blocks and free all but the highest. Return its address, or None if none was allocated."""
    addresses = [glibc.malloc(_BLOCK_BYTES) for _ in range(block_count)]
    top_address: int | None = max(filter(None, addresses), default=None)
    for address in addresses:
        if address != top_address:
            glibc.free(address)
    return top_address
