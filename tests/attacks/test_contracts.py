"""Properties that every registered attack must have."""

import copy
import json
import math

import pytest
import torch
from attack_cases import (
    ATTACK_SPECS,
    COMBINED_SPECS,
    GRADIENT_ATTACK_SPECS,
    IMAGES,
    LABELS,
    THREATS,
    make_surrogates,
)
from nets import make_small_net

import advtransfer as at
from advtransfer.attacks import (
    Ascent,
    Attack,
    CrossEntropy,
    CurrentPoint,
    MetaGradient,
    MultiModelMethod,
    RoundRobin,
    Steepest,
    Update,
)
from advtransfer.attacks.methods import Search
from advtransfer.attacks.pass_budget import fit_to_pass_budget


def compute_ensemble_loss(models, images, classes):
    return torch.nn.functional.cross_entropy(torch.stack([model(images) for model in models]).mean(0), classes)


def assert_outperforms_noise(attack, models):
    clean_loss = compute_ensemble_loss(models, IMAGES, LABELS)
    noisy_images = at.attack("noise", eps=8 / 255)(models, IMAGES, LABELS)
    noise_effect = abs(compute_ensemble_loss(models, noisy_images, LABELS) - clean_loss)
    assert compute_ensemble_loss(models, attack(models, IMAGES, LABELS), LABELS) > clean_loss + noise_effect
    targets = (LABELS + 1) % 4
    targeted_loss = compute_ensemble_loss(models, attack(models, IMAGES, LABELS, targets=targets), targets)
    assert targeted_loss < compute_ensemble_loss(models, IMAGES, targets) - noise_effect


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_output_is_within_bound_and_pixel_range_on_8_bit_grid(spec, threat):
    adversarial = at.attack(spec, **threat)(make_surrogates(spec), IMAGES, LABELS)
    levels = adversarial.double() * 255
    assert (levels - levels.round()).abs().max() < 1e-4
    assert 0 <= adversarial.min() <= adversarial.max() <= 1
    norms = (adversarial - IMAGES).flatten(1).norm(2 if "norm" in threat else torch.inf, dim=1)
    assert (norms <= threat["eps"] + 1e-6).all() and (norms > threat["eps"] / 4).all()


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_minimum_eps_changes_every_image_by_exactly_one_level(spec):
    adversarial = at.attack(spec, eps=1 / 255)(make_surrogates(spec), IMAGES, LABELS)
    assert ((adversarial - IMAGES) * 255).abs().amax((1, 2, 3)).tolist() == pytest.approx([1] * len(IMAGES), abs=1e-3)


def test_zero_eps_returns_copy_of_images_without_passes_or_flags():
    attack = at.attack("pi-fgsm", eps=0)  # its update divides by eps
    result = attack.run(make_surrogates(), IMAGES, LABELS)
    assert torch.equal(result.images, IMAGES) and result.images.data_ptr() != IMAGES.data_ptr()
    assert result.passes.sum() == attack.count_passes(3) == 0
    assert result.flags == [""] * len(IMAGES)


@pytest.mark.parametrize("spec", GRADIENT_ATTACK_SPECS)
def test_attack_changes_loss_more_than_noise(spec):
    assert_outperforms_noise(at.attack(spec, eps=8 / 255), make_surrogates(spec))


class ZeroUpdate(Update):
    def apply(self, direction, state, context):
        return direction * 0, state


@pytest.mark.parametrize(
    ("attack", "expected_error"),
    [(Attack(method=Ascent(update=ZeroUpdate())), at.InputError), (at.attack("noise", eps=8 / 255), AssertionError)],
)
def test_loss_check_rejects_ineffective_attack(attack, expected_error):
    with pytest.raises(expected_error):
        assert_outperforms_noise(attack, make_surrogates())


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_config_round_trips_through_json(spec):
    attack = at.attack(spec, eps=8 / 255)
    assert Attack.from_config(json.loads(json.dumps(attack.to_config()))) == attack


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_output_is_independent_of_batch_size_and_order(spec, monkeypatch):
    attack, models, images = at.attack(spec, eps=8 / 255), make_surrogates(spec), IMAGES.double()
    expected = attack(models, images, LABELS, seed=3)
    monkeypatch.setattr("advtransfer.engine.surrogate.compute_micro_batch_size", lambda *_: 2)
    for indices in ([4, 1, 3], [2], [0]):
        assert torch.equal(attack(models, images[indices], LABELS[indices], seed=3), expected[indices])


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_pass_and_query_counts_equal_rows_counted_by_forward_hook(spec):
    attack, models = at.attack(spec, eps=8 / 255), make_surrogates(spec)
    batch_sizes = []
    for model in models:
        model.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    attack.run(models, IMAGES[:1], LABELS[:1])
    single_image_row_count = sum(batch_sizes)
    batch_sizes.clear()
    result = attack.run(models, IMAGES, LABELS)
    if isinstance(attack.method, Search):
        assert result.passes.max() <= attack.count_passes(3) and result.queries.max() <= attack.count_queries()
    else:
        assert result.passes.tolist() == [attack.count_passes(3)] * 5
        assert result.queries.sum() == attack.count_queries() == 0
    # Preparing the models takes the same number of rows in both calls.
    assert (result.passes + 3 * result.queries)[1:].sum() == sum(batch_sizes) - single_image_row_count


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_attack_does_not_mutate_models_inputs_or_global_rng(spec):
    models = [model.train() for model in make_surrogates(spec)]
    images, labels = IMAGES.clone(), LABELS.clone()
    state_dicts = [copy.deepcopy(model.state_dict()) for model in models]
    rng_state = torch.get_rng_state()
    at.attack(spec, eps=8 / 255)(models, images, labels)
    assert torch.equal(images, IMAGES) and torch.equal(labels, LABELS) and not images.requires_grad
    assert torch.equal(torch.get_rng_state(), rng_state)
    for model, state_dict in zip(models, state_dicts, strict=True):
        torch.testing.assert_close(model.state_dict(), state_dict, rtol=0, atol=0)
        assert all(module.training for module in model.modules())
        assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


class ZeroLogitsOnDarkImages(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, images):
        return self.module(images) * (images.mean((1, 2, 3)) > 0.2)[:, None]


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("spec", GRADIENT_ATTACK_SPECS)
def test_zero_gradient_gives_finite_output_and_flag(spec, norm):
    images = torch.cat([torch.zeros_like(IMAGES[:1]), IMAGES[1:]])
    models = [ZeroLogitsOnDarkImages(model) for model in make_surrogates(spec)]
    result = at.attack(spec, eps=8 / 255, norm=norm).run(models, images, LABELS)
    assert result.images.isfinite().all() and result.flags == ["zero gradient", "", "", "", ""]


def remove_item(items, index):
    return items[:index] + items[index + 1 :]


def iter_ascent_ablations(ascent):
    """Yield settings for `ascent.replace` that each remove one part, or reset it to its default."""
    for index in range(len(ascent.views)):
        yield {"views": remove_item(ascent.views, index)}
    for index in range(len(ascent.edits)):
        yield {"edits": remove_item(ascent.edits, index)}
    if ascent.estimator != CurrentPoint():
        yield {"estimator": CurrentPoint()}
    if ascent.loss != CrossEntropy():
        yield {"loss": CrossEntropy()}
    required_keys = {key for part in ascent.estimator.iter_parts() for key in part.required_state_keys}
    for index, update in enumerate(ascent.update):
        is_required_by_next_update = update == Steepest() and index < len(ascent.update) - 1
        if required_keys.isdisjoint(update.state_keys) and not is_required_by_next_update:
            yield {"update": remove_item(ascent.update, index)}


def iter_attack_ablations(attack):
    method = attack.method
    round_robins = [part for part in attack.iter_parts() if isinstance(part, RoundRobin)]
    for changes in iter_ascent_ablations(round_robins[0].small if round_robins else method.find_ascent()):
        if isinstance(method, Search) and "update" in changes:  # it has its own step rule
            continue
        yield attack.replace(method=method.map_ascent(lambda ascent, changes=changes: ascent.replace(**changes)))
    if attack.random_start:
        yield attack.replace(random_start=False)
    if isinstance(method, MultiModelMethod):
        yield attack.replace(method=method.base)
    if isinstance(method, MetaGradient) and method.inner_steps:
        yield attack.replace(method=method.replace(inner_steps=0))


@pytest.mark.parametrize("spec", GRADIENT_ATTACK_SPECS)
def test_removing_any_part_changes_output(spec):
    attack = at.attack(spec, eps=32 / 255, precision="fp32")
    # A small std makes the models less linear, so that their gradients change between steps.
    models = [at.Model(module, mean=0.5, std=0.1) for module in make_surrogates(spec)]
    full_output = attack(models, IMAGES, LABELS)
    for ablation in iter_attack_ablations(attack):
        try:
            assert not torch.equal(ablation(models, IMAGES, LABELS), full_output), ablation
        except at.InputError as error:
            assert "unchanged" in str(error)


# The minimum passes of each case on 3 surrogates, from the definitions of the attacks. With one view and no setup, it
# is the cost of one step. Otherwise it is surrogates x (steps x gradient calls + setup), with one view and one sample.
MIN_PASSES_BY_NAME = {
    "noise": 0,
    **dict.fromkeys(["auto", "mgaa-no-meta-train"], 1),
    **dict.fromkeys(["fgsm", "i-fgsm", "pgd", "mi-fgsm", "ni-fgsm", "pi-fgsm", "dim", "tim", "ti-dim"], 3),
    **dict.fromkeys(["sgm", "linbp", "bpa", "ghost", "pna", "tgr", "logit", "cfm", "vr-fgsm", "mgaa-no-meta-test"], 3),
    **dict.fromkeys(["sim", "si-ni"], 3 * 10),
    **dict.fromkeys(["vr-igsm", "m-vr-igsm"], 3 * 5),
    **dict.fromkeys(["emi-fgsm", "mef", "admix", "dem", "ssa", "sia", "bsr", "ops"], 3 * 4),
    **dict.fromkeys(["vmi-fgsm", "vni-fgsm", "gra", "pgn", "decowa"], 3 * 4 * 2),
    "fia": 3 * (4 + 1),
    "bfa": 3 * (4 + 2),
    "ila": 3 * (4 + 3),
    "mgaa": 2 * 2 + 1,
    "svre": 3 * (1 + 2),
    "cwa": 3 * 2,
    **dict.fromkeys(["apgd", "apgd-dlr"], 3 * 2),
    "apgd-t": 3 * 2 * 2,
    "square": 2,  # one query is half a pass on each surrogate
}
MIN_PASSES_OF_COMBINED_SPECS = [
    2 * 1 + 1,  # MGAA over auto
    3,  # MI-FGSM with a warp
    3 * (5 * 2 + 1),  # MGAA over vr-IGSM
    3 * (1 * 2 + 1),  # MGAA over BSR
    3 * (1 * 2 + 1) + 3,  # MGAA over FIA
    3 * 3,  # SGM with noise
    3 * 3 * 2,  # DEM with the two-point estimator
    3 * (3 * 2 + 1),  # FIA with variance tuning
    3 * 3 * 2 * 2,  # CWA over VMI-FGSM
]


def get_min_passes(spec):
    if spec in COMBINED_SPECS:
        return MIN_PASSES_OF_COMBINED_SPECS[COMBINED_SPECS.index(spec)]
    return MIN_PASSES_BY_NAME[spec.partition(":")[0]]


@pytest.mark.parametrize("spec", ATTACK_SPECS)
def test_attack_fits_pass_budget_unless_minimum_cost_exceeds_it(spec):
    min_passes = get_min_passes(spec)
    for budget in {2, 30, 200, max(min_passes - 1, 0), min_passes}:
        # Without its label, no count of the attack is explicit.
        fitted = fit_to_pass_budget(at.attack(spec, eps=8 / 255).replace(name="attack"), budget, 3)
        if fitted is None:
            assert min_passes > budget
        else:
            assert min_passes <= (fitted.count_passes(3) or math.ceil(3 * fitted.count_queries() / 2)) <= budget
            assert fitted.steps * fitted.absolute_step_size >= 8 / 255 - 1e-9


@pytest.mark.parametrize("spec", ["vr-igsm:sigma=0,samples=2,steps=10,step_size=eps/10", "mi-fgsm:decay=0"])
def test_degenerate_settings_equal_i_fgsm(spec):
    expected = at.attack("i-fgsm")(make_surrogates(), IMAGES.double(), LABELS)
    assert torch.equal(at.attack(spec)(make_surrogates(), IMAGES.double(), LABELS), expected)


def test_random_streams_depend_on_seed_and_image_id():
    attack, model, duplicates = at.attack("vr-fgsm:samples=2"), make_small_net(0), IMAGES[[0, 0]]
    with_default_ids = attack(model, duplicates, [0, 0])
    with_distinct_ids = attack(model, duplicates, [0, 0], ids=["a", "b"])
    assert torch.equal(*with_default_ids) and not torch.equal(*with_distinct_ids)
    assert not torch.equal(attack(model, duplicates, [0, 0], seed=1), with_default_ids)
