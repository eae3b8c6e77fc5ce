"""Translates views, edits, an ensemble and a loss into an `Objective` that the engine differentiates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from advtransfer.attacks.context import BatchContext, Context
from advtransfer.attacks.edits import Edit
from advtransfer.attacks.ensembles import Ensemble
from advtransfer.attacks.return_checks import make_return_error, validate_tensor
from advtransfer.attacks.views import View
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.gradients import Objective
from advtransfer.engine.tracing.graph import Op
from advtransfer.engine.tracing.hooks import HookPlan, OpHook

if TYPE_CHECKING:  # feature losses import this module
    from advtransfer.attacks.losses import Loss


@dataclass(frozen=True)
class GradientFunction:
    """The gradient of `loss`, averaged over `views`, through the surrogates as modified by `edits`.

    It is always an ascent direction: for a targeted attack, it is the gradient of the negated loss.
    """

    loss: "Loss"
    views: tuple[View, ...] = ()
    edits: tuple[Edit, ...] = ()
    ensemble: Ensemble = field(default_factory=Ensemble)

    def __call__(self, images: Tensor, context: Context) -> Tensor:
        """Return the gradient with respect to `images`, shape (N, C, H, W)."""
        return self._compute_gradient(images, context, partial(self._build_hook_plan, context))

    def evaluate(self, images: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradient, the (N,) losses and the (N, K) logits, each averaged over the views and surrogates."""
        image_count = len(images)
        view_count = math.prod(view.view_count for view in self.views)
        losses = images.new_zeros(image_count, view_count)
        logits = images.new_zeros(image_count, view_count, context.engine.class_count)
        objective = self._build_objective(context, partial(self._build_hook_plan, context))

        def record_loss(outputs: Tensor, image_indices: Tensor, view_indices: Tensor) -> Tensor:
            row_losses = objective.compute_loss(outputs, image_indices, view_indices)
            rows = copy_to_device(images, image_indices), copy_to_device(images, view_indices)
            losses[rows], logits[rows] = row_losses.detach(), outputs.detach().mean(0)
            return row_losses

        recording_objective = replace(objective, compute_loss=record_loss)
        gradient = context.engine.compute_gradient(images, recording_objective, context.pass_counter)
        return gradient, losses.mean(1), logits.mean(1)

    def compute_layer_gradient(self, images: Tensor, context: Context, layer: str | None) -> Tensor:
        """Return the gradient with respect to the output of `layer`, shape (N, *feature shape).

        Args:
            images: The surrogate's input, shape (N, C, H, W).
            context: Must have a single surrogate; see `Context.select_model`.
            layer: A module name in the surrogate, or None for the default middle layer.
        """

        def build_hook_plan(model_index: int, image_indices: Tensor, view_indices: Tensor) -> HookPlan:
            plan = self._build_hook_plan(context, model_index, image_indices, view_indices)
            return replace(plan, backward_end=context.engine.surrogates[model_index].wiring.find_output_op(layer))

        return self._compute_gradient(images, context, build_hook_plan)

    def _compute_gradient(
        self, images: Tensor, context: Context, build_hook_plan: Callable[[int, Tensor, Tensor], HookPlan]
    ) -> Tensor:
        objective = self._build_objective(context, build_hook_plan)
        return context.engine.compute_gradient(images, objective, context.pass_counter)

    def _build_objective(
        self, context: Context, build_hook_plan: Callable[[int, Tensor, Tensor], HookPlan]
    ) -> Objective:
        group_size = math.prod(view.view_count for view in self.views if view.fuses_logits)
        return Objective(
            view_count=math.prod(view.view_count for view in self.views),
            model_mask=context.model_mask,
            apply_views=partial(self._apply_views, context),
            compute_loss=partial(self._compute_loss, context, group_size),
            make_hook_plan=build_hook_plan,
            source_image_indices=context.source_image_indices,
            group_size=group_size,
        )

    def _apply_views(self, context: Context, batch: Tensor, image_indices: Tensor, view_indices: Tensor) -> Tensor:
        indices_per_view = self._unravel_view_indices(view_indices)
        for position, view in enumerate(self.views):
            rng = BatchContext.create(context, image_indices, view_indices, "view", position)
            batch = validate_tensor(view.apply(batch, indices_per_view[position], rng), batch.shape, view.apply)
            if not batch.requires_grad:
                raise make_return_error(view.apply, "a tensor with a gradient (no detach, no_grad or NumPy)", batch)
        return batch

    def _unravel_view_indices(self, flat_indices: Tensor) -> dict[int, Tensor]:
        """Split indices into the product of all views into one index tensor per position in `views`."""
        indices_per_view = {}
        # Rows that share a loss must be adjacent, so the indices of views that fuse logits vary fastest.
        for position, view in sorted(enumerate(self.views), key=lambda item: not item[1].fuses_logits):
            indices_per_view[position] = flat_indices % view.view_count
            flat_indices = flat_indices // view.view_count
        return indices_per_view

    def _compute_loss(
        self, context: Context, group_size: int, outputs: Tensor, image_indices: Tensor, view_indices: Tensor
    ) -> Tensor:
        device_indices = copy_to_device(outputs, image_indices)
        classes = context.classes[device_indices]
        if group_size > 1:
            outputs = outputs.unflatten(1, (-1, group_size)).mean(2).repeat_interleave(group_size, 1)
        compute_objective = partial(self.loss.compute_objective, classes=classes, context=context)
        if context.rival_classes is not None:
            rival_classes = context.rival_classes[device_indices]
            compute_objective = partial(self.loss.compute_rival_loss, classes=classes, rival_classes=rival_classes)
        return self.ensemble.compute_loss(outputs, context.model_mask[image_indices], compute_objective)

    def _build_hook_plan(
        self, context: Context, model_index: int, image_indices: Tensor, view_indices: Tensor
    ) -> HookPlan:
        hooks: list[tuple[Op, OpHook]] = []
        for position, edit in enumerate(self.edits):
            rng = BatchContext.create(context, image_indices, view_indices, "edit", position, model_index)
            hooks.extend(edit.taps(context.engine.surrogates[model_index], rng))
        return HookPlan(hooks, forward_end=self.loss.make_early_exit(model_index, image_indices, context))
