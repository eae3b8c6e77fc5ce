"""Measurements of how well a gradient serves an attack on the audited model, on a few images."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advtransfer.attacks import Apgd, Ascent, Attack, Linf, Margin, Threat, View
from advtransfer.attacks.context import create_context
from advtransfer.attacks.methods.apgd import rank_rivals
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import Indices
from advtransfer.core.png import Pixels, get_image_shape
from advtransfer.core.random_streams import RandomStreams
from advtransfer.core.sizes import MAX_LEVEL
from advtransfer.core.tensors import convert_to_float
from advtransfer.engine.devices import Precision
from advtransfer.engine.tracing.model_state import fork_all_rngs
from advtransfer.study.execution.local_worker import LocalWorker
from advtransfer.study.execution.worker import AttackRequest, VictimRequest

_PRECISION: Precision = "fp32"
_DIRECTION_COUNT = 32
# The points of a segment, from -1 to 1, at which the gradient is averaged.
_PATH_POSITIONS = (-0.69, 0.03, 0.65)
_TRIAL_STEPS = 10
_UNBOUNDED_THREAT = Linf(eps=0.5)
_UNBOUNDED_STEPS = 20
_TWIN_TEST_LEVELS = (1, 2, 3, 5, 8, 12, 20, 32, 64, 127)


@dataclass(frozen=True)
class GradientSource:
    """A model that gives the gradients for attacking the audited one, and the views in front of it."""

    model_name: str
    views: tuple[View, ...]
    # From the audited model's classes to this model's.
    class_index_map: Indices


@dataclass(frozen=True)
class GradientTester:
    worker: LocalWorker
    victim: VictimRequest
    pixels: Pixels
    # The victim's predictions on `pixels`.
    classes: Indices
    draw_count: int

    def find_gradient_error(self, source: GradientSource) -> str:
        """Return why `source` gives no usable gradient, or "" if it does."""
        try:
            self.worker.check_gradient((source.model_name,), _PRECISION, self.pixels)
        except InputError as error:
            return str(error)
        return ""

    def measure_agreement(self, source: GradientSource, radius: float, block_size: int) -> float:
        """Return the cosine between finite differences of a logit margin and their prediction by the gradient.

        Each difference spans a random direction of `radius` 8-bit levels either way, constant on square blocks of
        `block_size` pixels. The gradient is averaged along the segment, so a correct one gives nearly 1 despite the
        network's curvature.
        """
        indices = np.arange(_DIRECTION_COUNT) % len(self.pixels)
        images, classes = convert_to_float(self.pixels[indices]), source.class_index_map[self.classes[indices]]
        engine = self.worker.get_engine((source.model_name,), get_image_shape(self.pixels), _PRECISION)
        rng = RandomStreams.from_image_ids(0, range(len(images)))
        context = create_context(engine, Linf(), 0, images, torch.tensor(classes), False, rng)
        views = tuple(view.with_view_count(1) for view in source.views)

        def evaluate(points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            # A random model makes the same draws at every point.
            with engine.activate(), fork_all_rngs("finite differences"):
                return Ascent(views=views, loss=Margin()).gradient.evaluate(points, context)

        context = replace(context, rival_classes=rank_rivals(evaluate(context.clean)[2], 1, context)[:, 0])
        height, width = images.shape[2:]
        blocks = torch.empty(*images.shape[:2], math.ceil(height / block_size), math.ceil(width / block_size))
        signs = F.interpolate(rng.normal_like(blocks).sign(), scale_factor=block_size)[:, :, :height, :width]
        offsets = signs.to(context.clean) * radius / MAX_LEVEL
        start, end = (context.clean - offsets).clamp(0, 1), (context.clean + offsets).clamp(0, 1)
        gradient = torch.stack([evaluate(start.lerp(end, (1 + t) / 2))[0] for t in _PATH_POSITIONS]).mean(0)
        predicted = (gradient * (end - start)).sum((1, 2, 3)).cpu().double()
        actual = (evaluate(end)[1] - evaluate(start)[1]).cpu().double()
        # Without this scale, the images with the largest gradient would decide alone.
        scale = (predicted.abs() + actual.abs()).clamp_min(1e-30).sqrt()
        return float(F.cosine_similarity(predicted / scale, actual / scale, 0, 1e-30).nan_to_num())

    def measure_progress(self, source: GradientSource, threats: list[Threat]) -> float:
        """Return the mean fraction of the victim's margin, up to 1, that a short attack removes under `threats`."""
        clean_margins = self._compute_margins(self.pixels).clip(min=1e-12)
        fractions = [
            1 - self._compute_margins(self._attack(source, threat, _TRIAL_STEPS)) / clean_margins for threat in threats
        ]
        return float(np.clip(fractions, -1, 1).mean())

    def count_unbounded_survivors(self, source: GradientSource) -> int:
        """Return the number of images that stay correct under a bound at which any image can turn gray."""
        adversarial = self._attack(source, _UNBOUNDED_THREAT, _UNBOUNDED_STEPS)
        return int((self._compute_margins(adversarial) > 0).sum())

    def measure_twin_agreement(self, twin_name: str, source: GradientSource) -> float:
        """Return the fraction of images on which the smallest tested perturbation that fools the twin fools the victim.

        Clean images and large perturbations would not do, since any two accurate models agree on those.
        """
        twin, twin_classes = replace(self.victim, name=twin_name), source.class_index_map[self.classes]
        is_pending, is_equal = np.ones(len(self.pixels), bool), np.zeros(len(self.pixels), bool)
        for level in _TWIN_TEST_LEVELS:
            pixels = self._attack(source, Linf(eps=level / MAX_LEVEL), _TRIAL_STEPS, stop_early=False)
            is_fooled = self.worker.compute_margins(twin, pixels, twin_classes, self.draw_count).mean(1) < 0
            is_equal |= is_pending & is_fooled & (self._compute_margins(pixels) < 0)
            is_pending &= ~is_fooled
            if not is_pending.any():
                break
        return float(is_equal.mean())

    def _attack(self, source: GradientSource, threat: Threat, step_count: int, stop_early: bool = True) -> Pixels:
        method = Apgd(ascent=Ascent(views=source.views), stop_early=stop_early and self.draw_count == 1)
        request = AttackRequest(
            attack=Attack(threat=threat, method=method, steps=step_count, step_size="eps/0.5", precision=_PRECISION),
            model_names=(source.model_name,),
            precision=_PRECISION,
            clean=self.pixels,
            attack_classes=source.class_index_map[self.classes],
            targeted=False,
            rng=RandomStreams.from_image_ids(0, self.victim.image_ids),
            victim=replace(self.victim, class_index_map=source.class_index_map),
        )
        return self.worker.run_attack(request)[0]

    def _compute_margins(self, pixels: Pixels) -> np.ndarray:
        margins: np.ndarray = self.worker.compute_margins(self.victim, pixels, self.classes, self.draw_count).mean(1)
        return margins
