"""Refusal of work that does not fit in the host's memory."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from advtransfer.core.errors import InputError, get_first_line

# A lower bound on a run's peak memory per pixel value of one image. The float32 buffers of SSIM dominate it.
_MIN_BYTES_PER_VALUE = 64
_CGROUP_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
# PyTorch's CPU allocator raises a plain RuntimeError.
_TORCH_ALLOCATOR_NAME = "DefaultCPUAllocator"


def read_memory_limit() -> float:
    """Return the least of the physical memory and the process's limits, in bytes. It is infinite on Windows."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):  # no container, or the value "max"
        limits.append(int(_CGROUP_LIMIT_FILE.read_text()))
    return min(limit for limit in limits if limit != resource.RLIM_INFINITY)


def check_image_fits_in_memory(shape: tuple[int, int, int]) -> None:
    """Raise `InputError` if a run on even one image of `shape` (C, H, W) needs more than `read_memory_limit`."""
    required_bytes, limit = math.prod(shape) * _MIN_BYTES_PER_VALUE, read_memory_limit()
    if required_bytes > limit:
        raise InputError(
            f"An image of {shape[2]}x{shape[1]} pixels needs at least {required_bytes / 1e9:.1f} GB of memory, "
            f"but the limit is {limit / 1e9:.1f} GB. Use a smaller --size."
        )


@contextmanager
def convert_allocation_errors() -> Iterator[None]:
    """Raise `InputError` for a failed allocation of host memory. It also works as a decorator."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and _TORCH_ALLOCATOR_NAME not in str(error):
            raise
        raise InputError(
            f"Out of memory, with a limit of {read_memory_limit() / 1e9:.1f} GB ({get_first_line(error)}). "
            "Use a smaller --size or --unit-size, or fewer models."
        ) from error
