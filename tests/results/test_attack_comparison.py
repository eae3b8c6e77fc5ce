"""The tables "passes" and "differences"."""

import numpy as np
import pytest
from helpers import read_results, run_test_study

import advtransfer as at
from advtransfer.results.bootstrap import TRANSFER_MEAN

RESAMPLE_COUNT = 20_000


def compute_reference_interval(results, attack, budget):
    """Return the 95% interval of the mean transfer ASR by a Bayesian bootstrap with one worst-case image."""
    generator = np.random.default_rng(1)
    rows = results.query("attack == @attack and budget == @budget and not white_box")
    rows = rows.assign(fooled=rows["correct"] & rows["hit"])
    # Both have shape (images, victims), with the seeds summed.
    fooled_counts = rows.pivot_table("fooled", "id", "victim", "sum").to_numpy(float)
    correct_counts = rows.pivot_table("correct", "id", "victim", "sum").to_numpy(float)
    weights = generator.dirichlet(np.ones(len(correct_counts) + 1), RESAMPLE_COUNT)
    seed_counts = np.full(correct_counts.shape[1], rows["seed"].nunique())
    trials = weights @ np.vstack([correct_counts, seed_counts])
    lower_rates = weights @ np.vstack([fooled_counts, 0 * seed_counts]) / trials
    upper_rates = weights @ np.vstack([fooled_counts, seed_counts]) / trials
    return [np.percentile(lower_rates.mean(1), 2.5), np.percentile(upper_rates.mean(1), 97.5)]


def test_comparison_tables_pool_seeds_per_attack_and_pass_budget(project):
    summary = run_test_study(
        victims=["a.yaml", "b.yaml", "c.yaml"],
        attacks=["noise", "dim", "bsr"],
        budgets=[10, 20],
        seeds=[0, 1],
        eps="12/255",
    )
    tables, results = at.measures_of("run"), read_results()
    counts = summary[~summary["white_box"]].groupby(["attack", "budget", "victim"])[["fooled", "correct"]].sum()
    expected_rates = counts["fooled"] / counts["correct"]
    assert expected_rates.nunique() > 2

    assert len(tables["passes"]) == 3 * 2  # attacks, pass budgets
    for row in tables["passes"].itertuples():
        assert row.rate == pytest.approx(expected_rates[row.attack, row.budget].mean())
        assert row.seeds == 2
        assert row.passes == (0 if row.attack == "noise" else row.budget)
        expected_interval = compute_reference_interval(results, row.attack, row.budget)
        assert [row.rate_low, row.rate_high] == pytest.approx(expected_interval, abs=0.025)

    assert len(tables["differences"]) == 3 * 2 * 3  # pairs of attacks, pass budgets, two victims and their mean
    for row in tables["differences"].itertuples():
        gaps = expected_rates[row.attack, row.budget] - expected_rates[row.against, row.budget]
        assert row.gap == pytest.approx(gaps.mean() if row.victim == TRANSFER_MEAN else gaps[row.victim])

    html = (project / "run/report.html").read_text()
    for heading in ("ASR against cost", "Paired differences", "SSIM"):
        assert heading in html
