"""The smallest perturbation with which an attack succeeds on each victim."""

import math
from collections.abc import Iterable

import pandas as pd
from torch import Tensor

from advtransfer.attacks import Attack, Linf, Threat
from advtransfer.core.errors import InputError
from advtransfer.core.parts import register_part
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import LEVEL_TOLERANCE, MAX_LEVEL
from advtransfer.core.tensors import resolve_image_ids, validate_images
from advtransfer.engine.gradients import GradientEngine
from advtransfer.engine.victim import VictimRunner
from advtransfer.evaluation.predictions import compute_predictions
from advtransfer.measures.measure import Measure, MeasureInput, MeasureSetup
from advtransfer.measures.model_arguments import Device, Labels, resolve_labels, wrap_victims
from advtransfer.models.model import ModelLike, wrap_models
from advtransfer.results.rates import compute_success_masks

_L2_CANDIDATE_COUNT = 16
# The typical number of eps values that the search tries per image, for the cost estimate.
_EXPECTED_ATTEMPT_COUNT = 8
_RESULT_COLUMNS = ["eps", "linf", "l1", "l2"]


def least_perturbation(
    attack: Attack,
    surrogate: ModelLike,
    victims: ModelLike,
    images: Tensor,
    labels: Labels,
    *,
    seed: int = 0,
    ids: Iterable[object] | None = None,
    device: Device = None,
) -> pd.DataFrame:
    """Find the smallest eps at which an untargeted attack succeeds, for each image and victim.

    The search is linear, because success is not monotonic in eps. It tries 1/255, 2/255 and so on under the L-inf
    norm, and multiples of eps/16 under the L2 norm.

    Args:
        attack: The attack. Its eps is the upper limit of the search.
        surrogate: A model, or a list of models that form one ensemble.
        victims: A model, or a list of models with unique names.
        images: The clean images, a float tensor (N, C, H, W) in [0, 1].
        labels: Class indices (N,). For models with different label spaces, a mapping from each model's name to its
            indices; an ensemble's name is "a+b".
        seed: The attack's seed.
        ids: One id per image, which seeds the attack together with `seed`. Defaults to a digest of the pixels.
        device: The device of the models. Defaults to a GPU if one is available.

    Returns:
        One row per victim and clean image that it classifies correctly. The columns are "image" (the index into
        `images`), "victim", and four values on the [0, 1] scale that are NaN if the attack never succeeded: "eps",
        "linf" (the largest absolute change), "l1" (the mean absolute change per value) and "l2" (the mean over
        pixels of the L2 norm over channels).

    Raises:
        InputError: If `images` or `labels` are invalid, two victims have the same name, the attack's eps is 0, or
            the surrogate's gradient is zero or NaN on every image.
    """
    images = validate_images(images).cpu()
    surrogate_models = wrap_models(surrogate)
    attack.method.check_setup(len(surrogate_models), attack.threat)
    engine = GradientEngine(surrogate_models, images.shape[1:], attack.engine_precision, device)
    rng = RandomStreams.from_image_ids(seed, resolve_image_ids(ids, images))
    surrogate_labels = resolve_labels(labels, surrogate_models, engine.class_count, len(images))

    runners: dict[str, VictimRunner] = {}
    victim_labels: dict[str, Tensor] = {}
    # (image index, victim name) for each correctly classified clean image.
    pairs: list[tuple[int, str]] = []
    for victim in wrap_victims(victims):
        runner = runners[victim.name] = VictimRunner([victim], images.shape[1:], device)
        victim_labels[victim.name] = resolve_labels(labels, [victim], runner.class_count, len(images))
        is_correct = compute_predictions(runner(images)) == victim_labels[victim.name]
        pairs += [(index, victim.name) for index in is_correct.nonzero().flatten().tolist()]

    pending_pairs = set(pairs)
    results = {pair: dict.fromkeys(_RESULT_COLUMNS, math.nan) for pair in pairs}
    for attempt_index, eps in enumerate(_list_candidate_eps(attack.threat)):
        if not pending_pairs:
            break
        indices = sorted({index for index, _ in pending_pairs})
        batch_rng = RandomStreams(tuple(rng.keys[index] for index in indices))
        bounded_attack = attack.replace(threat=attack.threat.replace(eps=eps))
        attack_result = bounded_attack.run_on_engine(
            engine, images[indices], surrogate_labels[indices], False, batch_rng
        )
        if attempt_index == 0:
            attack_result.raise_if_all_failed([model.name for model in surrogate_models])
        for victim_name, runner in runners.items():
            batch_labels = victim_labels[victim_name][indices]
            predictions = compute_predictions(runner(attack_result.images))
            success_mask = compute_success_masks(batch_labels, batch_labels, predictions, None).success
            for index, adversarial, is_success in zip(indices, attack_result.images, success_mask, strict=True):
                if is_success and (index, victim_name) in pending_pairs:
                    pending_pairs.remove((index, victim_name))
                    results[index, victim_name] = {"eps": eps, **_compute_norms(adversarial - images[index])}
    rows = [{"image": index, "victim": victim_name, **values} for (index, victim_name), values in results.items()]
    return pd.DataFrame(rows, columns=["image", "victim", *_RESULT_COLUMNS])


@register_part("least-perturbation")
class LeastPerturbation(Measure):
    """The smallest perturbation, up to eps, with which each attack succeeds on each victim."""

    is_per_example_set = True

    def check_setup(self, spec: str, setup: MeasureSetup) -> None:
        if not setup.has_untargeted_attack:
            raise InputError(f"{spec} reruns an untargeted attack at smaller eps. Remove --targeted and --adversarial.")

    def estimate_passes(self, attack_passes: int) -> int:
        return _EXPECTED_ATTEMPT_COUNT * (attack_passes + 1)

    def compute(self, inputs: MeasureInput) -> pd.DataFrame:
        assert inputs.attack is not None
        return least_perturbation(
            inputs.attack,
            inputs.surrogate,
            inputs.victims,
            inputs.images,
            inputs.labels,
            seed=inputs.seed,
            ids=inputs.ids,
            device=inputs.device,
        )


def _list_candidate_eps(threat: Threat) -> list[float]:
    """Return ascending perturbation bounds from one 8-bit level up to `threat.eps`."""
    if threat.eps == 0:
        raise InputError("The attack's eps is the upper limit of the search and must be positive, got 0.")
    if isinstance(threat, Linf):
        max_level = int(threat.eps * MAX_LEVEL + LEVEL_TOLERANCE)
        return [level / MAX_LEVEL for level in range(1, max_level + 1)]
    candidates = [threat.eps * multiple / _L2_CANDIDATE_COUNT for multiple in range(1, _L2_CANDIDATE_COUNT + 1)]
    return [eps for eps in candidates if eps >= 1 / MAX_LEVEL]


def _compute_norms(perturbation: Tensor) -> dict[str, float]:
    """Return the columns "linf", "l1" and "l2" for one perturbation (C, H, W)."""
    magnitude = perturbation.abs()
    return {"linf": float(magnitude.max()), "l1": float(magnitude.mean()), "l2": float(magnitude.norm(dim=0).mean())}
