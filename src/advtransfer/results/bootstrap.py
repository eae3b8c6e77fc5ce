"""A paired bootstrap of attack success rates: all attacks and victims share each resample of the images.

It is the Bayesian bootstrap with one more, worst-case image for each end of the interval (Gaffke, 2005; Learned-Miller
and Thomas, 2019, arXiv:1905.06208). For one attack on one victim, this gives the Clopper-Pearson interval.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

# The value of the column "victim" for the mean over the black-box victims.
TRANSFER_MEAN = "transfer mean"

_RESAMPLE_COUNT = 2000
_RESAMPLE_BATCH_SIZE = 100


@dataclass(frozen=True)
class Estimate:
    """An observed value, with the resampled values for each end of its interval, shape (resamples,)."""

    observed: float
    lower_samples: np.ndarray
    upper_samples: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        return Estimate(
            self.observed - other.observed,
            self.lower_samples - other.upper_samples,
            self.upper_samples - other.lower_samples,
        )


def bootstrap_rates(outcomes: pd.DataFrame) -> dict[str, dict[str, Estimate]]:
    """Return the ASR estimates of each attack on each victim, and on TRANSFER_MEAN.

    Only images that every (attack, victim) pair has finished are included. The mean is over the victims that have
    results for all attacks.

    Args:
        outcomes: The columns "image", "attack", "victim", and the booleans "correct" and "fooled". Rows that repeat
            an image, such as those of several seeds, are pooled within that image.

    Returns:
        `estimates[victim][attack]`.
    """
    counts = outcomes.groupby(["image", "attack", "victim"], sort=False)[["fooled", "correct"]].sum()
    counts = counts.unstack(["attack", "victim"]).dropna().sort_index()
    pairs = counts["correct"].columns[counts["correct"].sum() > 0]
    if pairs.empty:
        return {}
    fooled_counts = counts["fooled"][pairs].to_numpy(np.float64)
    correct_counts = counts["correct"][pairs].to_numpy(np.float64)
    estimates: dict[str, dict[str, Estimate]] = {}
    for (attack, victim), estimate in zip(pairs, _resample_rates(fooled_counts, correct_counts), strict=True):
        estimates.setdefault(victim, {})[attack] = estimate
    attacks = pairs.unique("attack")
    complete_estimates = [by_attack for by_attack in estimates.values() if len(by_attack) == len(attacks)]
    if complete_estimates:
        estimates[TRANSFER_MEAN] = {
            attack: _average_estimates([by_attack[attack] for by_attack in complete_estimates]) for attack in attacks
        }
    return estimates


def compute_interval_columns(name: str, estimate: Estimate) -> dict[str, float]:
    """Return the observed value as `name`, and its 95% interval as `name`_low and `name`_high."""
    return {
        name: estimate.observed,
        f"{name}_low": float(np.percentile(estimate.lower_samples, 2.5)),
        f"{name}_high": float(np.percentile(estimate.upper_samples, 97.5)),
    }


def _average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    return Estimate(
        float(np.mean([estimate.observed for estimate in estimates])),
        np.mean([estimate.lower_samples for estimate in estimates], axis=0),
        np.mean([estimate.upper_samples for estimate in estimates], axis=0),
    )


def _resample_rates(fooled_counts: np.ndarray, correct_counts: np.ndarray) -> list[Estimate]:
    """Return the estimate of each pair, for counts of shape (images, pairs)."""
    generator = np.random.default_rng(0)
    lower_batches, upper_batches = [], []
    for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE):
        weights = generator.exponential(size=(_RESAMPLE_BATCH_SIZE, len(correct_counts)))
        # The additional image has one weight for all pairs. Independent weights would average out over the victims.
        pseudo_counts = generator.exponential(size=(_RESAMPLE_BATCH_SIZE, 1)) * correct_counts.max(0)
        successes, trials = weights @ fooled_counts, weights @ correct_counts + pseudo_counts
        lower_batches.append(successes / trials)
        upper_batches.append((successes + pseudo_counts) / trials)
    rates = fooled_counts.sum(0) / correct_counts.sum(0)
    return list(map(Estimate, rates, np.concatenate(lower_batches).T, np.concatenate(upper_batches).T))
