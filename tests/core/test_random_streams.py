"""Per-image random streams, and seeding of the global generator."""

import pytest
import torch

from advtransfer.core.random_streams import RandomStreams, fork_global_rng

SAMPLING_METHODS = ["uniform", "normal_like", "uniform_like"]


def sample_rows(rng, method_name, sample_count=8):
    argument = sample_count if method_name == "uniform" else torch.empty(len(rng.keys), sample_count)
    return getattr(rng, method_name)(argument)


@pytest.mark.parametrize("method_name", SAMPLING_METHODS)
def test_samples_do_not_depend_on_batch_composition(method_name):
    full_batch = sample_rows(RandomStreams.from_image_ids(0, ["a", "b", "c"]), method_name)
    subset = sample_rows(RandomStreams.from_image_ids(0, ["c", "a"]), method_name)
    assert torch.equal(subset, full_batch[[2, 0]])


@pytest.mark.parametrize("method_name", SAMPLING_METHODS)
def test_repeated_calls_are_uncorrelated_and_independent_of_batch(method_name):
    rng, subset_rng = RandomStreams.from_image_ids(0, range(2000)), RandomStreams.from_image_ids(0, [7])
    samples = torch.cat([sample_rows(rng, method_name, 1) for _ in range(3)], 1)
    assert torch.allclose(samples.T.corrcoef().float(), torch.eye(3), atol=0.1)
    assert torch.equal(torch.cat([sample_rows(subset_rng, method_name, 1) for _ in range(3)], 1), samples[[7]])


@pytest.mark.parametrize("method_name", SAMPLING_METHODS)
def test_samples_differ_by_seed_image_id_and_folded_key(method_name):
    rng = RandomStreams.from_image_ids(0, ["a"])
    variants = [rng, RandomStreams.from_image_ids(1, ["a"]), RandomStreams.from_image_ids(0, ["b"])]
    variants += [rng.fold_in(1, 23), rng.fold_in(12, 3)]
    samples = torch.cat([sample_rows(variant, method_name) for variant in variants])
    assert len(samples.unique(dim=0)) == len(variants)


@pytest.mark.parametrize(
    ("method_name", "expected_mean", "expected_std"),
    [("uniform", 0.5, 12**-0.5), ("uniform_like", 0.5, 12**-0.5), ("normal_like", 0, 1)],
)
def test_samples_have_expected_mean_and_std(method_name, expected_mean, expected_std):
    samples = sample_rows(RandomStreams.from_image_ids(0, range(4)), method_name, sample_count=10_000)
    assert float(samples.mean()) == pytest.approx(expected_mean, abs=0.02)
    assert float(samples.std()) == pytest.approx(expected_std, rel=0.02)


def test_uniform_returns_float64_in_unit_interval():
    samples = RandomStreams.from_image_ids(0, range(3)).uniform(1000)
    assert (samples.shape, samples.dtype) == ((3, 1000), torch.float64)
    assert 0 <= samples.min() <= samples.max() < 1


def test_normal_like_returns_same_noise_in_float32_and_float64():
    rng, batch = RandomStreams.from_image_ids(0, range(2)), torch.empty(2, 3, 4, 4)
    noise = rng.fold_in(0).normal_like(batch.double())
    assert noise.dtype == torch.float64
    assert torch.equal(noise, rng.fold_in(0).normal_like(batch).double())


def test_fold_in_per_row_equals_fold_in_on_each_source_stream():
    rng = RandomStreams.from_image_ids(0, ["a", "b"])
    assert rng.fold_in_per_row([1, 0], [5, 7]).keys == (rng.fold_in(5).keys[1], rng.fold_in(7).keys[0])


def test_fork_global_rng_seeds_by_key_and_restores_state():
    initial_state, samples = torch.get_rng_state(), []
    for key in ("a", "a", "b"):
        with fork_global_rng(key):
            samples.append(torch.rand(4).tolist())
    assert samples[0] == samples[1] != samples[2]
    assert torch.equal(torch.get_rng_state(), initial_state)
