"""A thread pool for per-image functions that release the GIL."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# For smaller images the interpreter dominates the run time, so threads only contend for the GIL.
_MIN_BYTES_PER_IMAGE = 10_000
_MAX_THREAD_COUNT = 8


def map_images[T](function: Callable[..., T], *iterables: Iterable[Any], bytes_per_image: int) -> list[T]:
    """Return `list(map(function, *iterables))`, computed in threads if `bytes_per_image` is large enough."""
    if bytes_per_image < _MIN_BYTES_PER_IMAGE:
        return list(map(function, *iterables))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT)) as executor:
        return list(executor.map(function, *iterables))
