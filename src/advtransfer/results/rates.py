"""Attack success counts and rates, with their Wilson intervals."""

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

# The predicted class of a victim whose output is NaN or infinite.
NO_PREDICTION = -1
# The predicted class of a defense that abstains.
ABSTAINED = -2
# The half-width of a 95% normal interval, in standard errors.
Z_95 = NormalDist().inv_cdf(0.975)


class Rate(NamedTuple):
    """A binomial proportion with its 95% Wilson interval.

    Attributes:
        successes: The number of successes.
        trials: The number of trials.
        rate: `successes / trials`; NaN if `trials` is 0.
        low: The interval's lower bound; NaN if `trials` is 0.
        high: The interval's upper bound; NaN if `trials` is 0.
    """

    successes: int
    trials: int
    rate: float
    low: float
    high: float

    @classmethod
    def from_outcomes(cls, outcomes: ArrayLike) -> "Rate":
        """Count the true values among the booleans `outcomes`."""
        successes = int(np.count_nonzero(outcomes))
        trials = int(np.size(outcomes))
        low, high = compute_wilson_interval(successes, trials)
        return cls(successes, trials, successes / trials if trials else math.nan, low, high)


class SuccessMasks(NamedTuple):
    """Boolean arrays (N,) that classify each image's outcome on one victim."""

    # The clean prediction is the label.
    correct: np.ndarray
    # The adversarial prediction is not the label or, with targets, is the target. It does not imply `correct`.
    success: np.ndarray
    # The victim's output on the clean or the adversarial image is NaN or infinite.
    nonfinite: np.ndarray


@dataclass(frozen=True)
class Scores:
    """The results of one victim on one set of adversarial images.

    A success is a misclassification or, in a targeted attack, a prediction of the target class. An abstention is
    neither correct nor a success. Rates are in [0, 1], and NaN if their denominator is 0.

    Attributes:
        images: The number of images.
        correct: The number of clean images that the victim classifies correctly.
        fooled: The number of successes among the `correct` images.
        rate: The attack success rate (ASR), `fooled / correct`.
        rate_low: The lower bound of the ASR's 95% Wilson interval.
        rate_high: The upper bound of that interval.
        raw_rate: The successes among all images, clean misclassifications included, divided by `images`.
        top5_rate: The top-5 ASR: the fraction of the `correct` images whose label is not among the top five
            adversarial classes or, in a targeted attack, whose target is.
        top5_rate_low: The lower bound of the top-5 ASR's 95% Wilson interval.
        top5_rate_high: The upper bound of that interval.
        clean_abstained: The number of clean images on which the defense abstained.
        abstained: The number of adversarial images on which the defense abstained.
        flagged: The number of images on which the attack failed to run (zero gradient, NaN or no change), or the
            victim's output was NaN or infinite.
    """

    images: int
    correct: int
    fooled: int
    rate: float
    rate_low: float
    rate_high: float
    raw_rate: float
    top5_rate: float
    top5_rate_low: float
    top5_rate_high: float
    clean_abstained: int
    abstained: int
    flagged: int

    @classmethod
    def from_predictions(
        cls,
        labels: ArrayLike,
        clean_predictions: ArrayLike,
        predictions: ArrayLike,
        top5_classes: Iterable[Container[int]],
        targets: ArrayLike | None,
        is_flagged: ArrayLike = False,
    ) -> Self:
        """Compute the scores from one value per image. `predictions` and `top5_classes` are the adversarial ones."""
        predictions = np.asarray(predictions)
        masks = compute_success_masks(labels, clean_predictions, predictions, targets)
        reference_classes = np.asarray(labels if targets is None else targets).tolist()
        is_in_top5 = np.array(
            [index in top5 for index, top5 in zip(reference_classes, top5_classes, strict=True)], bool
        )
        top5_success = (~is_in_top5 if targets is None else is_in_top5) & (predictions >= 0)
        success_rate = Rate.from_outcomes(masks.success[masks.correct])
        top5_rate = Rate.from_outcomes(top5_success[masks.correct])
        return cls(
            images=len(masks.correct),
            correct=success_rate.trials,
            fooled=success_rate.successes,
            rate=success_rate.rate,
            rate_low=success_rate.low,
            rate_high=success_rate.high,
            raw_rate=Rate.from_outcomes(masks.success).rate,
            top5_rate=top5_rate.rate,
            top5_rate_low=top5_rate.low,
            top5_rate_high=top5_rate.high,
            clean_abstained=int(np.sum(np.asarray(clean_predictions) == ABSTAINED)),
            abstained=int(np.sum(predictions == ABSTAINED)),
            flagged=int(np.sum(masks.nonfinite | np.asarray(is_flagged, bool))),
        )


def compute_success_masks(
    labels: ArrayLike, clean_predictions: ArrayLike, predictions: ArrayLike, targets: ArrayLike | None
) -> SuccessMasks:
    """Classify each image from its class indices, each of shape (N,). `predictions` are the adversarial ones."""
    labels = np.asarray(labels)
    clean_predictions = np.asarray(clean_predictions)
    predictions = np.asarray(predictions)
    correct = (clean_predictions == labels) & (clean_predictions >= 0)
    if targets is None:
        success = predictions != labels
    else:
        success = predictions == np.asarray(targets)
        # In an unlabeled run, a randomly drawn target can equal the victim's clean prediction.
        correct &= labels != np.asarray(targets)
    return SuccessMasks(
        correct=correct,
        success=success & (predictions >= 0) & (labels >= 0),
        nonfinite=(clean_predictions == NO_PREDICTION) | (predictions == NO_PREDICTION),
    )


def compute_destruction_rate(is_fooled: ArrayLike, is_correct_after_transform: ArrayLike) -> Rate:
    """Return the fraction of successful adversarial images that a transform makes correct (Kurakin et al., 2017)."""
    return Rate.from_outcomes(np.asarray(is_correct_after_transform, bool)[np.asarray(is_fooled, bool)])


def compute_wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return the bounds of the 95% Wilson score interval, or two NaNs if `trials` is 0."""
    # scipy.stats has this function, but importing it would double the run time of `advtransfer report`.
    if not trials:
        return math.nan, math.nan
    center = successes + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4)
    denominator = trials + Z_95**2
    low = (center - half_width) / denominator if successes > 0 else 0.0
    high = (center + half_width) / denominator if successes < trials else 1.0
    return low, high
