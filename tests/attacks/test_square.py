"""Square Attack: its schedule, its candidates, models without gradients, and the accounting of queries."""

import itertools
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import read_results, run_test_study
from nets import WrappedModule, make_noise_images, make_small_net
from torch import nn

import advtransfer as at
from advtransfer.attacks import L2, Attack, Linf, RandomStreams, Square
from advtransfer.attacks.methods.square import compute_area_factor
from advtransfer.attacks.pass_budget import fit_to_pass_budget
from advtransfer.engine.gradients import GradientEngine

THREATS = [Linf(eps=8 / 255), L2(eps=0.5)]
IMAGES = make_noise_images(4)
LABELS = torch.zeros(4, dtype=torch.int64)


def make_linear_model(shape, class_count):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(torch.Size(shape).numel(), class_count)).eval()


def record_queries(attack, images, compute_logits):
    """Run `attack` on class 0 against the victim `compute_logits(batch, indices)`. Return the result and batches."""
    model = at.Model(make_linear_model(images.shape[1:], 2), gradients=False)
    engine, batches = GradientEngine([model], images.shape[1:], attack.engine_precision), []

    def query_victim(batch, image_indices):
        batches.append(batch.cpu().clone())
        return compute_logits(batch.cpu(), image_indices)

    rng = RandomStreams.from_image_ids(0, range(len(images)))
    return attack.run_on_engine(engine, images, LABELS[: len(images)], False, rng, query_victim), batches


def compute_constant_logits(batch, image_indices):
    return torch.tensor([1.0, 0.0]).expand(len(batch), 2)


@pytest.mark.parametrize(
    ("query_count", "expected_indices"),
    [
        (10_000, [10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000]),
        (5000, [5, 25, 100, 250, 500, 1000, 2000, 3000, 4000]),
        (1000, [1, 5, 20, 50, 100, 200, 400, 600, 800]),
    ],
)
def test_area_is_halved_after_rescaled_query_indices(query_count, expected_indices):
    factors = [compute_area_factor(index, query_count) for index in range(query_count)]
    assert [index for index, (old, new) in enumerate(itertools.pairwise(factors)) if old != new] == expected_indices
    assert sorted(set(factors), reverse=True) == [0.5**exponent for exponent in range(10)]


def test_linf_starts_from_stripes_and_changes_one_square_per_query_on_plateau():
    images = torch.full((1, 1, 16, 20), 128 / 255)
    result, batches = record_queries(at.attack("square:queries=200", 8 / 255), images, compute_constant_logits)
    levels = ((torch.cat(batches) - images) * 255).round()[:, 0]
    assert len(levels) == result.queries == 200 and levels.abs().unique().tolist() == [8]
    assert (levels[0] == levels[0, 0]).all() and len(levels[0].unique()) == 2
    for index, is_changed in enumerate(levels.diff(dim=0) != 0):
        side = max(round((0.8 * compute_area_factor(index, 200) * 16 * 20) ** 0.5), 1)
        positions = is_changed.nonzero()
        assert len(positions) and (positions.amax(0) - positions.amin(0) < side).all()
    assert torch.equal(result.images, batches[-1]) and result.flags == [""]


@pytest.mark.parametrize("threat", [Linf(eps=0.05), L2(eps=1 / 255), L2(eps=0.1), L2(eps=1.5)], ids=str)
@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 5, 23), (6, 9, 7), (1, 1, 30)], ids=str)
def test_every_query_is_valid_8_bit_image_that_rounding_preserves(threat, shape):
    images = make_noise_images(2, shape=shape)
    _, batches = record_queries(Attack(method=Square(), threat=threat, steps=30), images, compute_constant_logits)
    queries, clean = torch.cat(batches), images.repeat(30, 1, 1, 1)
    assert torch.equal(threat.round_to_levels(queries, clean), queries)
    assert not threat.find_violations(queries, clean).any() and 0 <= queries.min() <= queries.max() <= 1
    assert threat.compute_norm(queries - clean).median() > 0.7 * threat.eps


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_queries_respect_bound_around_images_between_levels(threat):
    images = IMAGES * 0.9 + 0.013
    result, batches = record_queries(Attack(method=Square(), threat=threat, steps=30), images, compute_constant_logits)
    assert not threat.find_violations(torch.cat(batches), images.repeat(30, 1, 1, 1)).any()
    assert torch.equal(result.images, batches[-1])


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("is_targeted", [False, True])
@pytest.mark.parametrize(("shape", "class_count"), [((1, 6, 14), 2), ((5, 9, 6), 3), ((3, 8, 8), 10)])
def test_images_that_stop_early_succeed(threat, is_targeted, shape, class_count):
    model, images = make_linear_model(shape, class_count), 0.4 + make_noise_images(6, shape=shape).mul(50).round() / 255
    labels, runners_up = model(images).topk(2).indices.T
    attack = Attack(method=Square(), threat=threat.replace(eps=threat.eps * 3), steps=300)
    result = attack.run(model, images, labels, targets=runners_up if is_targeted else None)
    predictions = model(result.images).argmax(1)
    assert (predictions == runners_up if is_targeted else predictions != labels).all()
    assert result.queries.max() < 300 and result.passes.sum() == 0 and not any(result.flags)


def test_each_image_stops_at_its_first_success_which_may_be_a_tie():
    query_indices = itertools.count()

    def compute_logits(batch, image_indices):
        is_success = (next(query_indices) == 3 * image_indices).float()
        return torch.stack([is_success, torch.ones(len(batch))], 1)

    engine = GradientEngine([at.Model(make_small_net(0, classes=2))], IMAGES.shape[1:], "fp32")
    rng = RandomStreams.from_image_ids(0, range(4))
    result = at.attack("square:queries=8").run_on_engine(engine, IMAGES, LABELS + 1, False, rng, compute_logits)
    assert result.queries.tolist() == [1, 4, 7, 8]


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_from_start_keeps_optimal_start_without_flag(threat):
    def compute_logits(batch, image_indices):
        distances = (batch - IMAGES[image_indices]).abs().sum((1, 2, 3))
        return torch.stack([1 + distances, torch.zeros(len(batch))], 1)

    attack = Attack(method=Square(from_start=True), threat=threat, steps=10)
    result, batches = record_queries(attack, IMAGES, compute_logits)
    assert torch.equal(batches[0], IMAGES) and not torch.equal(batches[1], IMAGES)
    assert torch.equal(result.images, IMAGES) and result.flags == [""] * 4


@pytest.mark.parametrize("has_gradients", [False, True])
def test_model_without_gradients_gives_same_images_and_rejects_gradient_attack(has_gradients):
    module = make_small_net(0)
    model = at.Model(WrappedModule(module, after=torch.Tensor.detach), gradients=has_gradients)
    attack, labels = at.attack("square:queries=20"), module(IMAGES).argmax(1)
    assert torch.equal(attack(model, IMAGES, labels), attack(module, IMAGES, labels))
    with pytest.raises(at.InputError, match="zero gradient" if has_gradients else "gives no gradients"):
        at.attack("apgd:steps=2")(model, IMAGES, labels)


def test_nan_output_is_an_error_and_not_a_success():
    model = WrappedModule(make_small_net(0), after=lambda logits: logits * torch.nan)
    with pytest.raises(at.InputError, match="NaN or infinite output"):
        at.attack("square:queries=5")(model, IMAGES, LABELS)


@pytest.mark.parametrize(
    ("spec", "expected"), [("square", "fp32"), ("apgd", "fp32"), ("square:precision=bf16", "bf16"), ("pgd", "auto")]
)
def test_searches_default_to_float32(spec, expected):
    assert at.attack(spec).engine_precision == expected


def test_budget_charges_half_a_pass_per_query_and_surrogate():
    assert fit_to_pass_budget(at.attack("square"), 100, 1).count_queries() == 200
    assert fit_to_pass_budget(at.attack("square"), 100, 3).count_queries() == 66
    assert fit_to_pass_budget(at.attack("square:queries=150"), 100, 1).count_queries() == 150
    assert fit_to_pass_budget(at.attack("square:queries=201"), 100, 1) is None


@pytest.mark.parametrize("spec", ["mgaa:base=square", "mgaa:base=apgd", "square:views=gaussian-noise", "apgd:steps=1"])
def test_settings_that_would_disable_search_are_rejected(spec):
    with pytest.raises(at.InputError, match=r"has no single step|Cannot set views|steps of at least 2"):
        at.attack(spec)


def test_study_reports_queries_apart_from_passes(project, run_cli):
    arguments = ["run", "--images", "photos", "--surrogate", "a.yaml", "--victim", "b.yaml", "--eps", "2/255"]
    arguments += ["--attack", "square", "--attack", "i-fgsm", "--budget", 10, "--limit", 4, "--out", "run"]
    status, output = run_cli(*arguments, "--dry-run")
    assert status == 0 and "40 passes and at most 80 queries" in " ".join(output.split())
    status, output = run_cli(*arguments)
    assert status == 0 and "queries" in output and "Queries<br>" in Path("run/report.html").read_text()
    costs = pd.read_csv("run/summary.csv").groupby("attack")[["passes", "queries"]].max()
    assert costs.loc["i-fgsm"].tolist() == [10, 0]
    assert costs.loc["square", "passes"] == 0 and 1 < costs.loc["square", "queries"] <= 20
    assert read_results().groupby("attack")["queries"].mean().equals(costs["queries"])
    cost_table = at.measures_of("run")["passes"].set_index("attack")
    assert cost_table["pass_equivalents"].to_dict() == {"i-fgsm": 10, "square": costs.loc["square", "queries"] / 2}


def test_chunks_without_queries_column_count_zero_queries(project):
    run_test_study(limit=2)
    for path in Path("run/units").rglob("*.parquet"):
        pd.read_parquet(path).drop(columns="queries", errors="ignore").to_parquet(path)
    assert at.write_report("run")["queries"].tolist() == [0]
    assert run_test_study(limit=4)["queries"].tolist() == [0] and read_results()["queries"].tolist() == [0] * 4
    assert "Queries<br>" not in Path("run/report.html").read_text()
