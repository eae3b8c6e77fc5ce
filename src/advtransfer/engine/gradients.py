"""Gradients of many views through many surrogates, in micro-batches, with every pass counted."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.core.sizes import PASSES_PER_QUERY
from advtransfer.core.tensors import copy_to_device
from advtransfer.engine.batching import estimate_heap_bytes
from advtransfer.engine.class_alignment import align_classes
from advtransfer.engine.devices import get_precision_name, reset_torch_modes, select_device, select_dtype
from advtransfer.engine.heap import reserve_heap
from advtransfer.engine.surrogate import Pullback, SurrogateRunner
from advtransfer.engine.tracing.hooks import HookPlan
from advtransfer.engine.tracing.model_state import preserve_state
from advtransfer.engine.tracing.profiling import is_shape_error, use_eval_mode
from advtransfer.models.model import Model

logger = logging.getLogger(__name__)

# On a CPU, `index_add_` adds element by element, so a Python loop is faster for rows with more elements than this.
_MAX_INDEX_ADD_ROW_SIZE = 20_000


@dataclass(frozen=True)
class Objective:
    """The function to differentiate.

    A row of a micro-batch is one view of one image. The callbacks receive each row's image index and view index as
    int64 tensors on the CPU.
    """

    # The number of views per image.
    view_count: int
    # (images, models) bool on the CPU: which surrogates each image passes through.
    model_mask: Tensor
    # (batch, image_indices, view_indices) -> the models' input, with the shape of the batch.
    apply_views: Callable[[Tensor, Tensor, Tensor], Tensor]
    # (logits of shape (models, rows, classes), image_indices, view_indices) -> the loss per row. Masked models have
    # zero logits.
    compute_loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    # (model_index, image_indices, view_indices) -> the op hooks for these rows in that surrogate.
    make_hook_plan: Callable[[int, Tensor, Tensor], HookPlan]
    # For each image, its index in the `PassCounter`.
    source_image_indices: Tensor
    # The number of consecutive views that share one loss, and therefore one micro-batch.
    group_size: int = 1


class PassCounter:
    """Pass counts and gradient statistics per image and surrogate.

    Attributes:
        passes: (images, models) float64 on the CPU: the number of passes.
        queries: (images,) float64 on the CPU: the number of score queries.
        extensions: (images,) int64 on the CPU: how often an attack found that it had not converged.
        gradient_magnitude: (images, models) on `device`: the sum over passes of the gradient's maximum absolute
            value. It is zero if every gradient was zero, and NaN if any gradient or queried output was not finite.
    """

    def __init__(self, image_count: int, model_count: int, device: torch.device) -> None:
        self.passes = torch.zeros(image_count, model_count, dtype=torch.float64)
        self.queries = torch.zeros(image_count, dtype=torch.float64)
        self.extensions = torch.zeros(image_count, dtype=torch.int64)
        self.gradient_magnitude = torch.zeros(image_count, model_count, device=device)

    def record_queries(self, image_indices: Tensor) -> None:
        """Count one score query for each entry of `image_indices`."""
        self.queries.index_add_(0, image_indices, self.queries.new_ones(len(image_indices)))

    def record_extensions(self, image_indices: Tensor) -> None:
        """Count one extension for each of the distinct `image_indices`."""
        self.extensions[image_indices] += 1

    def record_outputs(self, image_indices: Tensor, logits: Tensor) -> None:
        """Set `gradient_magnitude` to NaN for each entry of `image_indices` whose row of `logits` has no prediction."""
        nan_markers = logits.amax(1).to(self.gradient_magnitude) * 0
        self.gradient_magnitude[:, 0].index_add_(0, copy_to_device(nan_markers, image_indices), nan_markers)

    def record_passes(self, model_index: int, image_indices: Tensor, gradient: Tensor) -> None:
        """Count one pass per row of `gradient`, for the image at the same index of `image_indices`."""
        self.passes[:, model_index].index_add_(0, image_indices, self.passes.new_ones(len(image_indices)))
        magnitudes = gradient.abs().flatten(1).amax(1).to(self.gradient_magnitude)
        self.gradient_magnitude[:, model_index].index_add_(0, copy_to_device(magnitudes, image_indices), magnitudes)


@dataclass(frozen=True)
class _ForwardPass:
    """The forward pass of some rows of a micro-batch through one surrogate."""

    model_index: int
    # The same indices into the micro-batch, on the CPU and on the micro-batch's device.
    row_indices: Tensor
    device_row_indices: Tensor
    plan: HookPlan
    logits: Tensor
    pullback: Pullback


class GradientEngine:
    """Computes gradients through the surrogates of one attack. Call the `compute_*` methods inside `activate()`.

    Args:
        models: The surrogates. They are never modified.
        image_shape: (C, H, W) of the input images.
        precision: "auto", "fp32", "bf16", "fp16" or a dtype. With "auto" or a dtype, a surrogate that is invalid in
            half precision falls back to float32.
        device: The device to run on; by default CUDA if available.

    Attributes:
        surrogates: One runner per model, all with the same class order.
        class_count: The number of logits of each runner.
        progress_callback: A function that receives the number of passes of each micro-batch, or their equivalent
            for score queries.

    Raises:
        InputError: If a surrogate is invalid in a requested "bf16" or "fp16", or the models' classes do not match.
    """

    def __init__(
        self,
        models: Sequence[Model],
        image_shape: Sequence[int],
        precision: str | torch.dtype = "auto",
        device: str | torch.device | None = None,
    ) -> None:
        self.device = select_device(device)
        dtype = select_dtype(precision, self.device) if isinstance(precision, str) else precision
        self._required_dtype = dtype if precision in ("bf16", "fp16") else None
        with reset_torch_modes(self.device):
            self.surrogates = [SurrogateRunner(model, image_shape, dtype, self.device) for model in models]
            class_counts = [surrogate.profile.class_count for surrogate in self.surrogates]
            for index, aligned_model in enumerate(align_classes(models, class_counts)):
                if aligned_model is not models[index]:
                    self.surrogates[index] = SurrogateRunner(aligned_model, image_shape, dtype, self.device)
        self.class_count = self.surrogates[0].profile.class_count
        self.progress_callback: Callable[[float], object] = lambda pass_count: None
        self._check_precision()

    @property
    def precision(self) -> str:
        """The distinct precisions that the surrogates currently run in, such as "bf16" or "bf16+fp32"."""
        return "+".join(dict.fromkeys(get_precision_name(surrogate.dtype) for surrogate in self.surrogates))

    @property
    def variants(self) -> dict[str, str]:
        """The variant that currently runs, by surrogate name. A fallback during an attack changes it.

        A variant is a precision followed by any of "+folded-batch-norm", "+channels-last", "+cpu-kernels" and
        "+cuda-graphs" (capture is enabled). A precision alone, such as "fp32", is plain PyTorch.
        """
        return {surrogate.original_model.name: surrogate.variant for surrogate in self.surrogates}

    @property
    def _min_batch_size(self) -> int:
        return min(surrogate.batch_size for surrogate in self.surrogates)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Enable gradients, put the caller's models in eval mode and reserve heap memory, until the context exits."""
        # All forward passes of a micro-batch run before its first backward pass, so their memory adds up.
        heap_bytes = sum(
            estimate_heap_bytes(surrogate.profile.activation_count, surrogate.batch_size, surrogate.dtype, self.device)
            for surrogate in self.surrogates
        )
        with ExitStack() as stack:
            stack.enter_context(reset_torch_modes(self.device))
            stack.enter_context(reserve_heap(heap_bytes))
            for surrogate in self.surrogates:
                stack.enter_context(use_eval_mode(surrogate.original_model))
                if surrogate.profile.changes_buffers:
                    stack.enter_context(preserve_state(surrogate.model))
            yield

    def check_gradients(self) -> None:
        """Raise `InputError` if a surrogate declares that it gives no gradients."""
        for surrogate in self.surrogates:
            if not surrogate.original_model.traits.gradients:
                raise InputError(
                    f"{surrogate.original_model.name} gives no gradients, so it can only be a victim, or the surrogate "
                    "of the attack 'square'. For other attacks, use the PyTorch model that it was exported from."
                )

    def compute_gradient(self, images: Tensor, objective: Objective, pass_counter: PassCounter) -> Tensor:
        """Return the gradient of the loss with respect to (N, C, H, W) `images`, averaged over each image's views.

        If the hook plan of a single surrogate sets `backward_end`, the gradient is with respect to that op's output.
        A micro-batch is retried after an out-of-memory error or a fallback, and is counted once.
        """
        self.check_gradients()
        model_mask, view_count = objective.model_mask, objective.view_count
        # Sorting the images by their set of surrogates keeps each surrogate's batches full.
        image_order = torch.unique(model_mask, dim=0, return_inverse=True)[1].argsort(stable=True)
        # If each image uses only a fraction of the surrogates, a micro-batch can have that many times more rows.
        sparsity = model_mask.shape[1] // int(model_mask.sum(1).max())
        row_count = len(images) * view_count
        gradient_sum = None
        start = 0
        while start < row_count:
            batch_size = _compute_balanced_size(
                row_count - start, self._min_batch_size * sparsity, objective.group_size
            )
            row_indices = torch.arange(start, start + batch_size)
            image_indices = image_order[row_indices // view_count]
            view_indices = row_indices % view_count
            try:
                gradient = self._run_micro_batch(images, image_indices, view_indices, objective, pass_counter)
            except torch.OutOfMemoryError:
                self._halve_batch_size()
            except _VariantRejectedError:
                self._check_precision()
            else:
                if gradient_sum is None:
                    gradient_sum = gradient.new_zeros(len(images), *gradient.shape[1:])
                _add_rows(gradient_sum, image_indices, gradient)
                start += batch_size
                self.progress_callback(int(model_mask[image_indices].sum()))
        assert gradient_sum is not None
        return gradient_sum if view_count == 1 else gradient_sum.div_(view_count)

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the surrogates' mean (N, K) logits for (N, C, H, W) `images`, without a gradient."""
        model_logits: list[Tensor] = []
        while len(model_logits) < len(self.surrogates):
            surrogate = self.surrogates[len(model_logits)]
            try:
                with _reject_variant_on_error(surrogate, min(len(images), surrogate.batch_size), "logits"):
                    model_logits.append(surrogate.compute_logits(images))
            except torch.OutOfMemoryError:
                self._halve_batch_size()
            except _VariantRejectedError:
                self._check_precision()
        return torch.stack(model_logits).mean(0)

    def report_queries(self, query_count: int) -> None:
        """Call `progress_callback` with the cost in passes of `query_count` score queries."""
        self.progress_callback(query_count * len(self.surrogates) * PASSES_PER_QUERY)

    def compute_features(
        self, images: Tensor, model_index: int, layer: str | None, pass_counter: PassCounter
    ) -> Tensor:
        """Return one surrogate's output at `layer` (None selects a middle layer). It counts as one pass per image."""
        surrogate = self.surrogates[model_index]
        op = surrogate.wiring.find_output_op(layer)
        pass_counter.passes[:, model_index] += 1
        self.progress_callback(len(images))
        features = [surrogate.compute_op_outputs(batch, [op])[0] for batch in images.split(surrogate.batch_size)]
        return torch.cat(features).to(images)

    def make_counting_module(self, pass_counter: PassCounter) -> nn.Module:
        """Return a module that computes the surrogates' mean logits, for an attack that calls autograd itself."""
        # The attack may write to the weights, whose memory a frozen copy shares with the caller's model.
        models = [
            surrogate.model if surrogate.model is surrogate.original_model else copy.deepcopy(surrogate.model)
            for surrogate in self.surrogates
        ]
        return _CountingEnsemble(models, pass_counter).eval()

    def _run_micro_batch(
        self,
        images: Tensor,
        image_indices: Tensor,
        view_indices: Tensor,
        objective: Objective,
        pass_counter: PassCounter,
    ) -> Tensor:
        """Return the loss gradient of each row of one micro-batch, summed over the surrogates."""
        batch = images.index_select(0, copy_to_device(images, image_indices)).requires_grad_()
        views = objective.apply_views(batch, image_indices, view_indices)
        forward_passes = self._run_forward_passes(views, image_indices, view_indices, objective)

        logits = images.new_zeros(len(self.surrogates), len(batch), forward_passes[0].logits.shape[1])
        for forward_pass in forward_passes:
            logits[forward_pass.model_index, forward_pass.device_row_indices] = forward_pass.logits
        loss = objective.compute_loss(logits.requires_grad_(), image_indices, view_indices).sum()
        (logit_gradient,) = torch.autograd.grad(loss, logits)

        gradients = [self._run_backward_pass(forward_pass, logit_gradient) for forward_pass in forward_passes]
        gradient_sum = gradients[0]
        if len(gradients) > 1:
            gradient_sum = gradient_sum.new_zeros(len(batch), *gradient_sum.shape[1:])
            for forward_pass, gradient in zip(forward_passes, gradients, strict=True):
                _add_rows(gradient_sum, forward_pass.row_indices, gradient)
        gradient_sum = gradient_sum.nan_to_num(nan=0, posinf=0, neginf=0)
        if forward_passes[-1].plan.backward_end is None:
            (gradient_sum,) = torch.autograd.grad(views, batch, gradient_sum)

        # Counting comes last, so that a retried micro-batch is counted once.
        for forward_pass, gradient in zip(forward_passes, gradients, strict=True):
            source_image_indices = objective.source_image_indices[image_indices[forward_pass.row_indices]]
            pass_counter.record_passes(forward_pass.model_index, source_image_indices, gradient)
        return gradient_sum

    def _run_forward_passes(
        self, views: Tensor, image_indices: Tensor, view_indices: Tensor, objective: Objective
    ) -> list[_ForwardPass]:
        """Run each surrogate on its rows of `views`, in equal slices of at most its batch size."""
        forward_passes = []
        for model_index, surrogate in enumerate(self.surrogates):
            selected_rows = objective.model_mask[image_indices, model_index].nonzero().flatten()
            if len(selected_rows) == 0:
                continue
            for row_indices in selected_rows.tensor_split(math.ceil(len(selected_rows) / surrogate.batch_size)):
                with _reject_variant_on_error(surrogate, len(row_indices)):
                    device_indices = copy_to_device(views, row_indices)
                    batch = views if len(row_indices) == len(views) else views.detach().index_select(0, device_indices)
                    plan = objective.make_hook_plan(model_index, image_indices[row_indices], view_indices[row_indices])
                    logits, pullback = surrogate.forward(batch, plan)
                forward_passes.append(_ForwardPass(model_index, row_indices, device_indices, plan, logits, pullback))
        return forward_passes

    def _run_backward_pass(self, forward_pass: _ForwardPass, logit_gradient: Tensor) -> Tensor:
        with _reject_variant_on_error(self.surrogates[forward_pass.model_index]):
            return forward_pass.pullback(logit_gradient[forward_pass.model_index, forward_pass.device_row_indices])

    def _halve_batch_size(self) -> None:
        batch_size = self._min_batch_size
        if batch_size == 1:
            raise InputError(
                f"Out of memory on {self.device} with a micro-batch size of 1. Use a smaller image size, fewer "
                "surrogates per ensemble, or device='cpu'."
            )
        logger.info(
            "%s: out of memory on %s, reducing the micro-batch size from %d to %d",
            "+".join(surrogate.original_model.name for surrogate in self.surrogates),
            self.device,
            batch_size,
            batch_size // 2,
        )
        for surrogate in self.surrogates:
            surrogate.batch_size = batch_size // 2

    def _check_precision(self) -> None:
        for surrogate in self.surrogates:
            if self._required_dtype is not None and surrogate.dtype != self._required_dtype:
                raise InputError(
                    f"{surrogate.original_model.name} does not run correctly in "
                    f"{get_precision_name(self._required_dtype)}. "
                    "Set precision to auto or fp32."
                )


class _CountingEnsemble(nn.Module):
    """Computes the mean logits of `models`, and counts every backward pass."""

    def __init__(self, models: Sequence[Model], pass_counter: PassCounter) -> None:
        super().__init__()
        self.models = nn.ModuleList(models)
        self._pass_counter = pass_counter

    def forward(self, batch: Tensor) -> Tensor:
        batch = batch.view_as(batch)  # keeps the hook off the caller's tensor
        if batch.requires_grad:
            batch.register_hook(self._record_passes)
        return torch.stack([model(batch) for model in self.models]).mean(0)

    def _record_passes(self, gradient: Tensor) -> None:
        # The image of each row is unknown here, so the passes are divided equally among the images.
        self._pass_counter.passes += len(gradient) / len(self._pass_counter.passes)
        self._pass_counter.gradient_magnitude += gradient.detach().abs().amax()


class _VariantRejectedError(Exception):
    """A surrogate fell back to another variant or a smaller batch size, so the micro-batch must be retried."""


@contextmanager
def _reject_variant_on_error(
    surrogate: SurrogateRunner, row_count: int = 1, quantity: str = "gradient"
) -> Iterator[None]:
    """Convert an error of `surrogate` into a fallback, or into an InputError if the unmodified model raised it.

    If the unmodified model rejects the shape of a batch of `row_count` rows, the fallback is a smaller batch size.
    The error message names `quantity` as what could not be computed.
    """
    try:
        yield
    except (torch.OutOfMemoryError, InputError):
        raise
    except Exception as error:
        if surrogate.reject_variant(error):
            raise _VariantRejectedError from error
        if row_count > 1 and is_shape_error(error):
            surrogate.batch_size = row_count // 2
            raise _VariantRejectedError from error
        raise InputError(
            f"Cannot compute the {quantity} of {surrogate.original_model.name}: {get_first_line(error)}"
        ) from error


def _add_rows(destination: Tensor, row_indices: Tensor, source: Tensor) -> None:
    """Add each row of `source` to the row of `destination` that the CPU tensor `row_indices` gives."""
    if destination.is_cpu and destination[0].numel() > _MAX_INDEX_ADD_ROW_SIZE:
        for row_index, row in zip(row_indices.tolist(), source, strict=True):
            destination[row_index].add_(row)
    else:
        destination.index_add_(0, copy_to_device(destination, row_indices), source)


def _compute_balanced_size(row_count: int, max_size: int, group_size: int) -> int:
    """Return the next micro-batch size for `row_count` remaining rows, so that the last one is not nearly empty.

    The size is a multiple of `group_size`, and exceeds `max_size` only if one group does.
    """
    group_count = row_count // group_size
    batch_count = math.ceil(group_count / max(max_size // group_size, 1))
    return group_size * math.ceil(group_count / batch_count)
