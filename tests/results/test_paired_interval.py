"""The paired interval of a difference in accuracy: its coverage by simulation, and its width."""

import numpy as np
import pytest
from scipy.stats import binomtest

from advtransfer.results.paired_interval import compute_min_paired_image_count, compute_paired_interval
from advtransfer.results.rates import Z_95, compute_wilson_interval

TRIAL_COUNT = 4000


@pytest.mark.parametrize(
    ("image_count", "gain_probability", "loss_probability"),
    [
        (8, 0.3, 0.3),
        (8, 0.0, 0.9),
        (30, 0.1, 0.2),
        (30, 0.0, 0.1),
        (60, 0.2, 0.1),
        (200, 0.0, 0.001),
        (200, 0.0, 0.02),
        (200, 0.02, 0.04),
        (1000, 0.002, 0.01),
    ],
)
def test_each_bound_misses_in_at_most_2_5_percent_of_trials(image_count, gain_probability, loss_probability):
    probabilities = [gain_probability, loss_probability, 1 - gain_probability - loss_probability]
    counts = np.random.default_rng(1).multinomial(image_count, probabilities, TRIAL_COUNT)[:, :2].tolist()
    low, high = np.array([compute_paired_interval(*pair, image_count) for pair in counts]).T
    difference = gain_probability - loss_probability
    max_miss_rate = 0.025 + 2 * np.sqrt(0.025 * 0.975 / TRIAL_COUNT)
    assert (low > difference).mean() <= max_miss_rate and (high < difference).mean() <= max_miss_rate
    assert ((low <= difference) & (difference <= high)).mean() >= 0.95


@pytest.mark.parametrize("lost_count", [0, 1, 5, 40])
def test_lower_bound_without_gains_is_clopper_pearson(lost_count):
    expected = -binomtest(lost_count, 400).proportion_ci(method="exact").high
    assert compute_paired_interval(0, lost_count, 400)[0] == pytest.approx(expected, rel=0.02)


def test_interval_of_nearly_equal_models_is_narrower_than_either_accuracy_interval():
    low, high = compute_paired_interval(2, 2, 400)
    accuracy_low, accuracy_high = compute_wilson_interval(200, 400)
    assert low == -high and high - low < (accuracy_high - accuracy_low) / 3


def test_interval_approaches_normal_interval():
    standard_error = np.sqrt((0.25 - 0.05**2) / 10_000)
    expected = (-0.05 - Z_95 * standard_error, -0.05 + Z_95 * standard_error)
    assert compute_paired_interval(1000, 1500, 10_000) == pytest.approx(expected, abs=3e-4)


def test_interval_includes_extreme_differences():
    assert compute_paired_interval(0, 5, 5)[0] == -1 and compute_paired_interval(5, 0, 5)[1] == 1


@pytest.mark.parametrize("max_regression", [0.005, 0.02, 0.5])
def test_min_image_count_is_where_equal_models_start_to_pass(max_regression):
    count = compute_min_paired_image_count(max_regression)
    assert compute_paired_interval(0, 0, count - 1)[0] < -max_regression <= compute_paired_interval(0, 0, count)[0]
