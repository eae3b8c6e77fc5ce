"""The 95% interval of the difference between two accuracies on the same images.

It is the interval of `bootstrap.py`, computed from counts: the Bayesian bootstrap with one more, worst-case image for
each end. If no image changes, its half-width is the Clopper-Pearson bound for 0 of n, about 3.7 / n.
"""

import math
from functools import cache

import numpy as np

_TAIL_PROBABILITY = 0.025
_RESAMPLE_COUNT = 40_000


def compute_paired_interval(gained_count: int, lost_count: int, image_count: int) -> tuple[float, float]:
    """Return the bounds of the 95% interval of `(gained_count - lost_count) / image_count`."""
    return (
        _compute_lower_bound(gained_count, lost_count, image_count),
        -_compute_lower_bound(lost_count, gained_count, image_count),
    )


def compute_min_paired_image_count(max_regression: float) -> int:
    """Return the fewest images at which the lower bound reaches `-max_regression` (< 0) if no image changes."""
    return math.ceil(math.log(_TAIL_PROBABILITY) / math.log1p(-max_regression))


@cache
def _compute_lower_bound(gained_count: int, lost_count: int, image_count: int) -> float:
    if gained_count == lost_count == 0:  # exact, so that it agrees with `compute_min_paired_image_count`
        return math.expm1(math.log(_TAIL_PROBABILITY) / image_count)
    # The sum of k exponential weights has the gamma distribution of shape k.
    generator = np.random.default_rng(0)
    counts = (gained_count, lost_count + 1, image_count - gained_count - lost_count)
    gained, lost, unchanged = (generator.gamma(count, size=_RESAMPLE_COUNT) for count in counts)
    return float(np.quantile((gained - lost) / (gained + lost + unchanged), _TAIL_PROBABILITY))
