"""Process-wide tuning. Only the command line does it, since a library must not change its host process."""

import ctypes
import gc
import platform

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_INT32 = 2**31 - 1
_FULL_COLLECTION_INTERVAL = 1000


def tune_process() -> None:
    # Imports create a million objects, and each full collection traverses them all.
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_INTERVAL)
    if platform.system() == "Linux" and platform.libc_ver()[0] == "glibc":
        _disable_malloc_trim()


def _disable_malloc_trim() -> None:
    """Keep freed memory for the next micro-batch. Otherwise glibc returns it, and every page faults again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**30)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_INT32)
