"""Variants of a surrogate: the combinations of precision and optimizations, and the model copy for each."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch

from advtransfer.engine.backends.batch_norm_folding import fold_batch_norm, is_foldable
from advtransfer.engine.backends.cpu.kernel_mode import CpuKernelMode, has_cpu_kernels
from advtransfer.engine.devices import get_precision_name
from advtransfer.engine.frozen_copy import make_frozen_copy
from advtransfer.engine.tracing.profiling import ConvNormPair, ModelProfile
from advtransfer.models.model import Model


@dataclass(frozen=True)
class Variant:
    """A precision and a set of optimizations. The defaults are plain PyTorch."""

    dtype: torch.dtype
    folded_pairs: tuple[ConvNormPair, ...] = ()
    uses_channels_last: bool = False
    uses_cpu_kernels: bool = False
    # Enables capture. Only small batches that recur and have no op hooks are replayed.
    uses_cuda_graphs: bool = False

    @property
    def name(self) -> str:
        """The precision and the optimizations, such as "fp32+folded-batch-norm+channels-last"."""
        optimizations = {
            "folded-batch-norm": bool(self.folded_pairs),
            "channels-last": self.uses_channels_last,
            "cpu-kernels": self.uses_cpu_kernels,
            "cuda-graphs": self.uses_cuda_graphs,
        }
        enabled_names = [name for name, is_enabled in optimizations.items() if is_enabled]
        return "+".join([get_precision_name(self.dtype), *enabled_names])


@dataclass(frozen=True)
class VariantInstance:
    """A model that implements `variant`. Calls to it must run inside `kernel_mode`."""

    variant: Variant
    model: Model
    kernel_mode: AbstractContextManager[object] = field(default_factory=nullcontext)


def list_plain_variants(dtype: torch.dtype) -> list[Variant]:
    """Return plain PyTorch in `dtype` and then, if `dtype` is a half-precision type, in float32."""
    fallback_dtype = torch.promote_types(dtype, torch.float32)
    return [Variant(dtype)] if fallback_dtype == dtype else [Variant(dtype), Variant(fallback_dtype)]


def list_optimized_variants(
    model: Model, profile: ModelProfile, dtype: torch.dtype, device: torch.device, allow_cuda_graphs: bool
) -> list[Variant]:
    """Return the distinct variants to try for `model`, fastest first. Each drops one optimization of the last."""
    folded_pairs = tuple(pair for pair in profile.conv_norm_pairs if is_foldable(model, pair))
    variants = []
    for plain in list_plain_variants(dtype):
        base = replace(plain, uses_cuda_graphs=allow_cuda_graphs and device.type == "cuda")
        folded = replace(base, folded_pairs=folded_pairs)
        channels_last = replace(folded, uses_channels_last=True)
        fastest = replace(channels_last, uses_cpu_kernels=has_cpu_kernels(plain.dtype, device))
        variants += [fastest, channels_last, folded, base]
    return list(dict.fromkeys(variants))


def instantiate_variant(model: Model, variant: Variant, device: torch.device) -> VariantInstance:
    """Return a frozen copy of `model` on `device` that implements `variant`."""
    model_copy = make_frozen_copy(model)
    for pair in variant.folded_pairs:
        fold_batch_norm(model_copy, pair, torch.promote_types(variant.dtype, torch.float32))
    model_copy.to(device, variant.dtype)
    if variant.uses_channels_last:
        _convert_to_channels_last(model_copy)
    if variant.uses_cpu_kernels:
        return VariantInstance(variant, model_copy, CpuKernelMode(model_copy))
    return VariantInstance(variant, model_copy)


def _convert_to_channels_last(model: Model) -> None:
    model.memory_format = torch.channels_last
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
