"""The paired bootstrap of attack success rates."""

import numpy as np
import pandas as pd
import pytest

from advtransfer.results.bootstrap import TRANSFER_MEAN, bootstrap_rates, compute_interval_columns


def compute_gap_interval(first_successes, second_successes):
    """Return the bootstrapped ASR difference of two attacks, from one boolean per image and attack."""
    image_count = len(first_successes)
    outcomes = pd.DataFrame(
        {
            "image": np.tile(np.arange(image_count), 2),
            "attack": np.repeat(["first", "second"], image_count),
            "victim": "victim",
            "correct": True,
            "fooled": np.concatenate([first_successes, second_successes]),
        }
    )
    estimates = bootstrap_rates(outcomes)["victim"]
    return compute_interval_columns("gap", estimates["first"] - estimates["second"])


def sample_correlated_successes(generator, image_count):
    """Return the outcomes of two attacks with true ASRs of 0.6 and 0.5 that mostly succeed on the same images."""
    difficulty = generator.random(image_count)
    return difficulty < 0.6, difficulty + generator.normal(0, 0.05, image_count) < 0.5


def test_bootstrap_interval_matches_paired_normal_interval():
    first_successes, second_successes = sample_correlated_successes(np.random.default_rng(0), 2000)
    differences = first_successes.astype(float) - second_successes
    half_width = 1.96 * differences.std(ddof=1) / np.sqrt(len(differences))
    interval = compute_gap_interval(first_successes, second_successes)
    assert interval["gap"] == pytest.approx(differences.mean())
    assert interval["gap"] - interval["gap_low"] == pytest.approx(half_width, rel=0.1)
    assert interval["gap_high"] - interval["gap"] == pytest.approx(half_width, rel=0.1)


def test_bootstrap_interval_covers_true_gap_and_is_narrower_than_unpaired_interval():
    generator = np.random.default_rng(0)
    intervals = pd.DataFrame([compute_gap_interval(*sample_correlated_successes(generator, 100)) for _ in range(60)])
    unpaired_width = 2 * 1.96 * np.sqrt(2 * 0.25 / 100)
    assert len(intervals.query("gap_low <= 0.1 <= gap_high")) >= 54
    assert (intervals["gap_high"] - intervals["gap_low"]).mean() < 0.6 * unpaired_width


def test_bootstrap_interval_is_wide_for_five_identical_outcomes():
    interval = compute_gap_interval(np.ones(5, bool), np.ones(5, bool))
    assert interval["gap"] == 0
    assert interval["gap_low"] < -0.2
    assert interval["gap_high"] > 0.2


def test_bootstrap_excludes_images_that_an_attack_has_not_finished():
    outcomes = pd.DataFrame(
        {"image": [0, 1, 2, 0], "attack": ["a", "a", "a", "b"], "fooled": [False, True, True, False]}
    )
    estimates = bootstrap_rates(outcomes.assign(victim="victim", correct=True))[TRANSFER_MEAN]
    assert (estimates["a"].observed, estimates["b"].observed) == (0, 0)


def bootstrap_transfer_mean(is_fooled):
    """Return the estimates of the mean over victims by attack index, for booleans (images, attacks, victims)."""
    index = pd.MultiIndex.from_product(map(range, is_fooled.shape), names=["image", "attack", "victim"])
    return bootstrap_rates(pd.DataFrame({"fooled": is_fooled.ravel(), "correct": True}, index).reset_index())[
        TRANSFER_MEAN
    ]


@pytest.mark.parametrize("victim_count", [1, 8])
def test_interval_for_no_success_equals_clopper_pearson_for_any_victim_count(victim_count):
    interval = compute_interval_columns("rate", bootstrap_transfer_mean(np.zeros((48, 1, victim_count), bool))[0])
    assert interval == {"rate": 0, "rate_low": 0, "rate_high": pytest.approx(1 - 0.025 ** (1 / 48), rel=0.1)}


@pytest.mark.parametrize(("true_rate", "agreement"), [(0.04, 1), (0.06, 0.8), (0.5, 0.8), (0.96, 1)])
def test_intervals_cover_true_mean_and_gap_in_simulation(true_rate, agreement):
    """Each victim shares an image's difficulty with probability `agreement`. The second attack has 20% of the ASR."""
    generator, trial_count = np.random.default_rng(0), 100
    true_rates = np.array([true_rate, 0.2 * true_rate])
    rate_cover_count = gap_cover_count = 0
    for _ in range(trial_count):
        is_shared = generator.random((48, 1, 8)) < agreement
        difficulty = np.where(is_shared, generator.random((48, 1, 1)), generator.random((48, 1, 8)))
        estimates = bootstrap_transfer_mean(difficulty < true_rates[:, None])
        rate = compute_interval_columns("rate", estimates[0])
        gap = compute_interval_columns("gap", estimates[0] - estimates[1])
        rate_cover_count += rate["rate_low"] <= true_rate <= rate["rate_high"]
        gap_cover_count += gap["gap_low"] <= 0.8 * true_rate <= gap["gap_high"]
    assert min(rate_cover_count, gap_cover_count) >= 0.95 * trial_count
