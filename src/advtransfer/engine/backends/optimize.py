"""The entry point of the backends: selects the fastest variant of a surrogate that reproduces its logits.

Every fallback is logged at level INFO.
"""

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.engine.backends.cuda_graphs import CudaGraphCache
from advtransfer.engine.backends.model_fingerprint import compute_model_fingerprint
from advtransfer.engine.backends.model_variants import (
    Variant,
    VariantInstance,
    instantiate_variant,
    list_optimized_variants,
    list_plain_variants,
)
from advtransfer.engine.tracing.hooks import HookPlan, run_with_hooks
from advtransfer.engine.tracing.model_state import preserve_state
from advtransfer.engine.tracing.profiling import ModelProfile, compute_probe_logits, profile_model
from advtransfer.models.function_module import contains_function
from advtransfer.models.model import Model

logger = logging.getLogger(__name__)

# Set this environment variable to 0 to run surrogates as plain PyTorch, in the requested precision.
OPTIMIZE_VARIABLE = "ADVTRANSFER_OPTIMIZE"

# The allowed L2 error of a variant's logits, relative to their spread. Rounding errors are well below these.
_LOGIT_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.1, torch.float32: 1e-3, torch.float64: 1e-3}


@dataclass(frozen=True)
class _CacheEntry:
    key: Hashable
    profile: ModelProfile
    instance: VariantInstance


# The most recently optimized copy of each module.
_cache: WeakKeyDictionary[nn.Module, _CacheEntry] = WeakKeyDictionary()


class OptimizedModel:
    """Runs one variant of a model at a time, and falls back through the others to the unmodified model.

    Args:
        original: The caller's model, which is never modified.
        profile: The profile of `original` for `image_shape`.
        image_shape: (C, H, W) of the input images.
        device: The device of the variants.
        variants: The variants to try, in order.
        cached_instance: A validated instance of one of `variants` to start from.
    """

    def __init__(
        self,
        original: Model,
        profile: ModelProfile,
        image_shape: Sequence[int],
        device: torch.device,
        variants: Sequence[Variant],
        cached_instance: VariantInstance | None = None,
    ) -> None:
        self.original = original
        self.profile = profile
        self._image_shape = image_shape
        self._device = device
        self._cuda_graphs: CudaGraphCache | None = None
        start_index = 0 if cached_instance is None else variants.index(cached_instance.variant) + 1
        self._remaining_variants = iter(variants[start_index:])
        self.instance = cached_instance or self._instantiate_next_variant()

    @property
    def is_original(self) -> bool:
        """Whether the caller's model runs, because every variant was rejected."""
        return self.instance.model is self.original

    def run_forward(self, batch: Tensor, plan: HookPlan, micro_batch_size: int) -> tuple[Tensor, Tensor]:
        """Run the current variant on `batch`, and return what `run_with_hooks` returns.

        If gradients are enabled and `batch` has at most `micro_batch_size // 4` rows, its backward pass must run
        before the next such call, because it may replay a CUDA graph.
        """
        with self.instance.kernel_mode:
            return run_with_hooks(self._select_forward_function(batch, plan, micro_batch_size), batch, plan)

    def reject_variant(self, error: Exception) -> None:
        """Switch to the next valid variant, because the current one raised `error`."""
        self._log_rejection(self.instance.variant, _describe_error(error))
        self._cuda_graphs = None
        self.instance = self._instantiate_next_variant()

    def _select_forward_function(
        self, batch: Tensor, plan: HookPlan, micro_batch_size: int
    ) -> Callable[[Tensor], Tensor]:
        variant = self.instance.variant
        is_replayable = variant.uses_cuda_graphs and plan.is_empty and torch.is_grad_enabled()
        # The slices of a split micro-batch are larger than this, so a graph never has two backward passes pending.
        if not is_replayable or len(batch) > micro_batch_size // 4:
            return self._run_eagerly
        if self._cuda_graphs is None:
            description = f"{self.original.name} ({variant.name})"
            self._cuda_graphs = CudaGraphCache(self.instance.model, description, max_row_count=micro_batch_size // 2)
        return self._cuda_graphs

    def _run_eagerly(self, batch: Tensor) -> Tensor:
        weight = self.instance.model.get_first_weight()
        logits: Tensor = self.instance.model(batch if weight is None else batch.to(weight.device))
        return logits

    def _instantiate_next_variant(self) -> VariantInstance:
        """Return the first remaining variant that reproduces the probe logits, or else the original model."""
        for variant in self._remaining_variants:
            try:
                instance = instantiate_variant(self.original, variant, self._device)
                with (
                    instance.kernel_mode,
                    preserve_state(instance.model) if self.profile.changes_buffers else nullcontext(),
                ):
                    logits = compute_probe_logits(instance.model, self._image_shape)
            except Exception as error:  # a model that does not support an optimization can raise anything
                self._log_rejection(variant, _describe_error(error))
                continue
            logit_error = float((logits - self.profile.probe_logits).norm())
            tolerance = self._compute_logit_tolerance(variant)
            if logit_error <= tolerance:
                return instance
            self._log_rejection(variant, f"logit error {logit_error:.3g} exceeds tolerance {tolerance:.3g}")
        variant = Variant(_get_weight_dtype(self.original))
        logger.info("%s: no variant remains, running the unmodified model in %s", self.original.name, variant.name)
        return VariantInstance(variant, self.original)

    def _compute_logit_tolerance(self, variant: Variant) -> float:
        # The reference logits of a half-precision original are only as accurate as its own dtype.
        original_tolerance = _LOGIT_TOLERANCES.get(_get_weight_dtype(self.original), 0.0)
        reference = self.profile.probe_logits
        # The added 1 keeps the tolerance positive for near-equal logits, which have no spread.
        spread = float((reference - reference.mean()).norm()) + 1
        return max(original_tolerance, _LOGIT_TOLERANCES[variant.dtype]) * spread

    def _log_rejection(self, variant: Variant, reason: str) -> None:
        logger.info("%s: rejected variant %s: %s", self.original.name, variant.name, reason)


def optimize_model(
    model: Model, image_shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> OptimizedModel:
    """Prepare the fastest variant of `model` that reproduces its logits on a probe image.

    The copy is cached until the model's state, the other arguments or ADVTRANSFER_OPTIMIZE change.

    Args:
        model: The surrogate. It is never modified.
        image_shape: (C, H, W) of the input images.
        dtype: The requested precision. If all half-precision variants are rejected, float32 variants follow.
        device: The device to run on.

    Raises:
        InputError: If `model` fails on `image_shape`, or ADVTRANSFER_OPTIMIZE is neither 0 nor 1.
    """
    should_optimize = _is_optimization_enabled()
    if contains_function(model):  # the weights that a function refers to cannot be copied or converted
        return OptimizedModel(model, profile_model(model, image_shape), image_shape, device, variants=())
    fingerprint = compute_model_fingerprint(model)
    key = (fingerprint, tuple(image_shape), dtype, device, should_optimize)
    entry = _cache.get(model.module)
    if entry is not None and entry.key != key:
        entry = None

    profile = profile_model(model, image_shape) if entry is None else entry.profile
    if should_optimize:
        # A model without a fingerprint has opaque state, which a CUDA graph could omit.
        variants = list_optimized_variants(model, profile, dtype, device, allow_cuda_graphs=fingerprint is not None)
    else:
        variants = list_plain_variants(dtype)
    # The variants also depend on global settings, such as torch.backends.mkldnn.enabled.
    if entry is not None and entry.instance.variant in variants:
        return OptimizedModel(model, profile, image_shape, device, variants, entry.instance)

    optimized = OptimizedModel(model, profile, image_shape, device, variants)
    # An entry that referenced the original would keep its own weak key alive.
    if fingerprint is not None and not optimized.is_original:
        _cache[model.module] = _CacheEntry(key, profile, optimized.instance)
    return optimized


def _is_optimization_enabled() -> bool:
    value = os.environ.get(OPTIMIZE_VARIABLE) or "1"
    if value not in ("0", "1"):
        raise InputError(f"{OPTIMIZE_VARIABLE} must be 0 (plain PyTorch) or 1 (the default), got '{value}'.")
    return value == "1"


def _get_weight_dtype(model: Model) -> torch.dtype:
    weight = model.get_first_weight()
    return torch.float32 if weight is None else weight.dtype


def _describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {get_first_line(error)}"
