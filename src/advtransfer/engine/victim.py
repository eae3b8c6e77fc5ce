"""Forward passes through victims, as plain PyTorch in float32."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.engine.batching import compute_micro_batch_size, estimate_heap_bytes
from advtransfer.engine.class_alignment import align_classes
from advtransfer.engine.devices import reset_torch_modes, select_device
from advtransfer.engine.frozen_copy import make_frozen_copy
from advtransfer.engine.heap import reserve_heap
from advtransfer.engine.tracing.model_state import StateSnapshot, fork_all_rngs, preserve_state
from advtransfer.engine.tracing.profiling import (
    compute_probe_logits,
    depends_on_batch,
    get_model_device,
    is_same_logits,
    is_shape_error,
    profile_model,
    use_eval_mode,
)
from advtransfer.models.model import Model

logger = logging.getLogger(__name__)


class VictimRunner:
    """Computes the logits of one victim, or the mean logits of an ensemble. No backend optimization applies.

    Args:
        models: The victim, or the models of an ensemble. They are never modified.
        image_shape: (C, H, W) of the input images.
        device: The device to run on; by default CUDA if available.

    Raises:
        InputError: If a model fails on `image_shape`, or its logits differ between equal calls.
    """

    def __init__(
        self, models: Sequence[Model], image_shape: Sequence[int], device: str | torch.device | None = None
    ) -> None:
        self.device = select_device(device)
        with reset_torch_modes(self.device):
            device_models = [_move_to_device(model, self.device) for model in models]
            self.profiles = [profile_model(model, image_shape) for model in device_models]
        for model, profile in zip(models, self.profiles, strict=True):
            if not profile.is_repeatable:
                raise InputError(
                    f"{model.name} gives different logits for the same image and seed, so it keeps state between "
                    "calls or has its own random generator. Reset the state in forward(), or sample from the global "
                    "generator of PyTorch."
                )
        self._image_shape = image_shape
        # The state of these models may take effect later, as after a calibration on several batches.
        self._monitored_models = [
            (model, profile.probe_logits, StateSnapshot(model.module))
            for model, profile in zip(device_models, self.profiles, strict=True)
            if profile.changes_attributes
        ]
        self.is_random = any(profile.is_random for profile in self.profiles)
        self.models = align_classes(device_models, [profile.class_count for profile in self.profiles])
        columns = self.models[0].output_indices
        self.class_count = len(columns) if columns else self.profiles[0].class_count
        self._activation_count = max(profile.activation_count for profile in self.profiles)
        pixel_count = image_shape[1] * image_shape[2]
        self.batch_size = compute_micro_batch_size(self._activation_count, pixel_count, torch.float32, self.device)
        with reset_torch_modes(self.device):
            for model, profile in zip(device_models, self.profiles, strict=True):
                if depends_on_batch(model, image_shape, profile):
                    self.batch_size = 1

    def __call__(self, images: Tensor, seed_keys: Sequence[object] = ()) -> Tensor:
        """Return (N, classes) float32 logits on the CPU for (N, C, H, W) `images` in [0, 1].

        With one of `seed_keys` per image, a random model runs on each image alone, seeded by its key.
        """
        if self.is_random and seed_keys:
            logit_batches = []
            for image, seed_key in zip(images, seed_keys, strict=True):
                with fork_all_rngs(seed_key):
                    logit_batches.append(self._run_micro_batches(image[None]))
        else:
            logit_batches = [self._run_micro_batches(images)]
        self._check_monitored_models()
        return torch.cat(logit_batches)

    def _check_monitored_models(self) -> None:
        for model, expected_logits, snapshot in self._monitored_models:
            with reset_torch_modes(self.device):
                logits = compute_probe_logits(model, self._image_shape)
            if not is_same_logits(logits, expected_logits):
                snapshot.restore_state()
                raise InputError(
                    f"{model.name} keeps state between calls, which changed its logits for the same image during "
                    "scoring. Finish its calibration before passing it, or reset the state in forward()."
                )

    def _run_micro_batches(self, images: Tensor) -> Tensor:
        logit_batches = [torch.empty(0, self.class_count)]
        start = 0
        max_row_count = min(len(images), self.batch_size)
        with reserve_heap(estimate_heap_bytes(self._activation_count, max_row_count, torch.float32, self.device)):
            while start < len(images):
                batch = images[start : start + self.batch_size]
                try:
                    logit_batches.append(self._compute_mean_logits(batch))
                except torch.OutOfMemoryError:
                    if self.batch_size == 1:
                        raise
                    self._halve_batch_size()
                except Exception as error:
                    if len(batch) == 1 or not is_shape_error(error):
                        raise
                    self._limit_batch_size(len(batch) // 2)
                else:
                    start += len(batch)
        return torch.cat(logit_batches)

    def _compute_mean_logits(self, batch: Tensor) -> Tensor:
        model_logits = []
        for model, profile in zip(self.models, self.profiles, strict=True):
            with reset_torch_modes(self.device), torch.no_grad(), use_eval_mode(model), ExitStack() as stack:
                if profile.changes_buffers:
                    stack.enter_context(preserve_state(model))
                model_logits.append(model(batch.to(get_model_device(model), torch.float32)))
        return torch.stack([logits.float().cpu() for logits in model_logits]).mean(0)

    def _limit_batch_size(self, max_size: int) -> None:
        """Record that a model, which accepted the probe image, rejects larger batches."""
        self.batch_size = max_size
        for model in self.models:
            if model.batch_size_range[0] == 1:
                model.batch_size_range = (1, min(max_size, model.batch_size_range[1] or max_size))

    def _halve_batch_size(self) -> None:
        logger.info(
            "%s: out of memory on %s, reducing the micro-batch size from %d to %d",
            "+".join(model.name for model in self.models),
            self.device,
            self.batch_size,
            self.batch_size // 2,
        )
        self.batch_size //= 2


def _move_to_device(model: Model, device: torch.device) -> Model:
    """Return `model` in float32 on `device`, as a copy if that needs a conversion, or unchanged if that fails."""
    weight = model.get_first_weight()
    is_quantized = any(hasattr(layer, "_packed_params") for layer in model.modules())  # int8 kernels need the CPU
    if weight is None or is_quantized or (weight.device == device and weight.dtype == torch.float32):
        return model
    try:
        return make_frozen_copy(model).to(device, torch.float32)
    except (TypeError, RuntimeError) as error:
        logger.info(
            "%s: cannot copy the victim to fp32 on %s, running it in %s on %s: %s",
            model.name,
            device,
            weight.dtype,
            weight.device,
            get_first_line(error),
        )
        return model
