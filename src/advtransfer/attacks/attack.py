"""The `Attack` class: a threat model, a method and a step schedule."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor

from advtransfer.attacks.attack_result import AttackResult, compute_flags
from advtransfer.attacks.context import Context, VictimQuery, create_context
from advtransfer.attacks.methods import Ascent, Method
from advtransfer.attacks.step_sizes import StepSize, resolve_step_size
from advtransfer.attacks.threats import Linf, Threat
from advtransfer.attacks.views import View
from advtransfer.core.errors import InputError, format_names
from advtransfer.core.parts import Part, register_part
from advtransfer.core.random_streams import RandomStreams, fork_global_rng
from advtransfer.core.sizes import MAX_COUNT, MAX_LEVEL, Count
from advtransfer.core.tensors import resolve_image_ids, validate_images, validate_labels
from advtransfer.engine.batching import compute_image_batch_size
from advtransfer.engine.devices import Precision, reset_torch_modes, select_device
from advtransfer.engine.gradients import GradientEngine, PassCounter
from advtransfer.models.model import ModelLike, wrap_models


@register_part("attack")
class Attack(Part):
    """An immutable, callable attack configuration. `advtransfer.attack` builds the published ones by name.

    Each of the `steps` steps adds the result of `method.move` to the images and projects them onto the threat model.

    Args:
        name: The label in results and error messages.
        threat: The norm and the perturbation bound `eps`, such as `Linf(eps=8 / 255)`.
        method: The algorithm of one step.
        steps: The number of steps.
        step_size: A size such as 2/255, or a fraction of the bound such as "eps/4". Defaults to eps / steps.
        random_start: Whether to start from a uniformly sampled point within the bound.
        precision: The surrogates' floating-point format: "auto", "fp32", "bf16" or "fp16". For APGD and Square
            Attack, "auto" is "fp32".
        max_passes: The maximum number of counted passes per image. More are an error. A pass budget sets it for a
            method that does not state its cost.

    Raises:
        InputError: If a setting is invalid, or all steps together are too small to change an 8-bit value.
    """

    omit_if_unset = ("max_passes",)
    name: str = "attack"
    threat: Threat = Linf()
    method: Method = Ascent()
    steps: Count = 10
    step_size: StepSize | None = None
    random_start: bool = False
    precision: Precision = "auto"
    max_passes: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_step_size(self) -> Self:
        if 0 < self.absolute_step_size * self.steps < 0.5 / MAX_LEVEL and not self.random_start:
            raise InputError(
                f"steps={self.steps} times step_size={self.absolute_step_size:.3g} is less than one 8-bit level. "
                "Increase steps or step_size."
            )
        return self

    @model_validator(mode="after")
    def _validate_step_count(self) -> Self:
        if self.steps < self.method.min_steps:
            raise InputError(
                f"Method '{self.method.get_name()}' needs steps of at least {self.method.min_steps}, got {self.steps}."
            )
        return self

    @model_validator(mode="after")
    def _validate_passes_per_step(self) -> Self:
        ascent = self.method.find_ascent()
        if ascent and ascent.count_passes(1) > MAX_COUNT:
            raise InputError(
                f"Views times samples is {ascent.count_passes(1)} passes per step, but the limit is {MAX_COUNT}. "
                "Reduce samples."
            )
        return self

    @property
    def absolute_step_size(self) -> float:
        """The step size as a number, in the threat model's norm."""
        return resolve_step_size(self.step_size or f"eps/{self.steps}", self.threat)

    @property
    def engine_precision(self) -> Precision:
        """The precision to build the engine with: `precision`, where "auto" is "fp32" if the method compares scores."""
        return "fp32" if self.precision == "auto" and self.method.compares_scores else self.precision

    def count_passes(self, model_count: int = 1) -> int | None:
        """Return the passes per image with `model_count` surrogates, or None if the method does not state them.

        For a method that stops early on some images, it is an upper bound.

        Raises:
            InputError: If the method does not support `model_count` surrogates.
        """
        self.method.check_setup(model_count, self.threat)
        if self.threat.eps == 0:
            return 0
        passes_per_step = self.method.count_passes(model_count)
        if passes_per_step is None:
            return None
        return self.method.count_setup_passes(model_count) + self.steps * passes_per_step

    def count_queries(self) -> int:
        """Return the maximum number of score queries per image. One query runs every surrogate forward once."""
        return self.method.count_queries(self.steps) if self.threat.eps else 0

    def check_surrogates(self, engine: GradientEngine) -> None:
        """Raise `InputError` if the attack does not apply to the surrogates of `engine`."""
        if self.method.uses_gradients:
            engine.check_gradients()
        with engine.activate():
            self.method.check_surrogates(engine)

    def with_steps(self, steps: int) -> Self:
        """Return a copy with `steps` steps. An explicit `step_size` is kept if it is at least eps / steps."""
        rescheduled = self.replace(steps=steps, step_size=None)
        if self.step_size is not None and self.absolute_step_size >= rescheduled.absolute_step_size:
            return rescheduled.replace(step_size=self.step_size)
        return rescheduled

    def with_views(self, *views: View | str) -> Self:
        """Return a copy that applies `views` (parts or specs) before the attack's own views."""
        return self.replace(method=self.method.map_ascent(lambda ascent: ascent.replace(views=views + ascent.views)))

    def __call__(
        self,
        model: ModelLike,
        images: Tensor,
        labels: Tensor | Sequence[int],
        *,
        targets: Tensor | Sequence[int] | None = None,
        seed: int = 0,
        ids: Iterable[object] | None = None,
        precision: Precision | None = None,
        device: str | torch.device | None = None,
    ) -> Tensor:
        """Compute adversarial examples for `images`.

        Args:
            model: The surrogate: a `Model`, a module that takes pixels in [0, 1], or a list of either.
            images: A float tensor of shape (N, C, H, W) with values in [0, 1].
            labels: The true class index of each image, shape (N,).
            targets: A target class index for each image, shape (N,). Makes the attack targeted.
            seed: Together with `ids`, determines every random number.
            ids: One key per image for its random stream. Defaults to a digest of the image's pixels.
            precision: Overrides the attack's precision. With "auto", float64 images are attacked in float64.
            device: The compute device. Defaults to CUDA if it is available.

        Returns:
            A tensor with the shape and device of `images`, within the perturbation bound and on the 8-bit grid.
            It is float64 if `images` is, and float32 otherwise.

        Raises:
            InputError: If an argument is invalid, or the attack fails on every image. A failure on only some
                images is a `RuntimeWarning`.
        """
        result = self.run(
            model, images, labels, targets=targets, seed=seed, ids=ids, precision=precision, device=device
        )
        failures = [f"{index} ({flag})" for index, flag in enumerate(result.flags) if flag]
        if failures:
            warnings.warn(f"The attack failed on image {format_names(failures)}.", RuntimeWarning, stacklevel=2)
        return result.images

    def run(
        self,
        model: ModelLike,
        images: Tensor,
        labels: Any,
        *,
        targets: Any = None,
        seed: int = 0,
        ids: Iterable[object] | None = None,
        precision: Precision | None = None,
        device: str | torch.device | None = None,
    ) -> AttackResult:
        """Compute adversarial examples with per-image diagnostics. The arguments are those of `__call__`.

        Returns:
            The adversarial images, with the pass count, query count and failure flag of each.

        Raises:
            InputError: If an argument is invalid, or the attack fails on every image.
        """
        models = wrap_models(model)
        self.method.check_setup(len(models), self.threat)
        if ids is not None:
            ids = ids.tolist() if isinstance(ids, Tensor) else list(ids)
        with reset_torch_modes(select_device(device)):
            images = validate_images(images)
            precision = precision or self.precision
            use_float64 = precision == "auto" and images.dtype == torch.float64
            if precision == "auto":
                precision = self.replace(precision=precision).engine_precision
            engine = GradientEngine(models, images.shape[1:], torch.float64 if use_float64 else precision, device)
            rng = RandomStreams.from_image_ids(seed, resolve_image_ids(ids, images))
            labels, targets = validate_labels(labels, targets, engine.class_count, ids or range(len(images)))
            classes = labels if targets is None else targets
            result = self.run_on_engine(engine, images, classes, targets is not None, rng)
        result.raise_if_all_failed([surrogate.name for surrogate in models])
        return result

    def run_on_engine(
        self,
        engine: GradientEngine,
        images: Tensor,
        classes: Tensor,
        targeted: bool,
        rng: RandomStreams,
        victim: VictimQuery | None = None,
    ) -> AttackResult:
        """Run the attack on validated input, and report per-image failures as flags.

        Args:
            engine: The surrogates, prepared for the shape of `images`.
            images: Clean images of shape (N, C, H, W).
            classes: Int64 class indices of shape (N,): the targets if `targeted`, else the labels.
            targeted: Whether to minimize the loss of `classes` instead of maximizing it.
            rng: One random stream per image.
            victim: Answers the attack's queries in place of the surrogates. It receives indices into `images`.
        """
        image_count, model_count = len(images), len(engine.surrogates)
        result = AttackResult(
            images=images.clone(),
            model_passes=torch.zeros(image_count, model_count, dtype=torch.float64),
            gradient_magnitude=torch.zeros(image_count, model_count),
            flags=[""] * image_count,
            extensions=torch.zeros(image_count, dtype=torch.int64),
            queries=torch.zeros(image_count, dtype=torch.float64),
        )
        if self.threat.eps == 0:
            return result
        self.check_surrogates(engine)
        batch_size = compute_image_batch_size(images.shape[2] * images.shape[3], engine.device)
        for start in range(0, image_count, batch_size):
            batch = slice(start, start + batch_size)
            batch_rng = RandomStreams(rng.keys[batch])
            context = create_context(
                engine, self.threat, self.absolute_step_size, images[batch], classes[batch], targeted, batch_rng
            )
            if victim:
                context = replace(context, victim=partial(_query_with_offset, victim, start))
            with engine.activate(), fork_global_rng(context.draws.keys):
                adversarial = self._perturb_batch(context)
            self._check_pass_count(context.pass_counter)
            result.images[batch] = adversarial
            result.model_passes[batch] = context.pass_counter.passes
            result.extensions[batch] = context.pass_counter.extensions
            result.queries[batch] = context.pass_counter.queries
            result.gradient_magnitude[batch] = context.pass_counter.gradient_magnitude
            result.flags[batch] = compute_flags(context, adversarial)
        return result

    def _check_pass_count(self, pass_counter: PassCounter) -> None:
        # An attack function's passes are divided among the images, which leaves a rounding error.
        pass_count = round(float(pass_counter.passes.sum(1).max()), 6)
        if self.max_passes is not None and pass_count > self.max_passes:
            raise InputError(
                f"Attack '{self.name}' took {pass_count:g} passes per image, but the pass budget is {self.max_passes}. "
                "Reduce its steps, or increase --budget."
            )

    def _perturb_batch(self, context: Context) -> Tensor:
        threat, clean = self.threat, context.clean
        images = self.method.run(context.sample_start() if self.random_start else clean, self.steps, context)
        if bool(images.isnan().any()):
            raise InputError(f"A part of attack '{self.name}' produced NaN. Check custom parts for division by zero.")
        adversarial = threat.round_to_levels(images, clean)
        if bool(threat.find_violations(adversarial, clean).any()):
            raise InputError(
                f"images are not on the 8-bit grid, and their rounding error alone exceeds eps={threat.eps:.4g}. "
                "Pass (images * 255).round() / 255."
            )
        return adversarial


def _query_with_offset(victim: VictimQuery, offset: int, images: Tensor, image_indices: Tensor) -> Tensor:
    return victim(images, image_indices + offset)
