"""Selection of the device and the precision, and the PyTorch modes that models run under."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

from advtransfer.core.errors import InputError, get_first_line, make_unknown_name_error

Precision = Literal["auto", "fp32", "bf16", "fp16"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Untyped, since PyTorch adds the per-op settings at run time.
_BACKENDS: Any = torch.backends
# Values of `torch.set_deterministic_debug_mode`.
_WARNING_MODE, _STRICT_MODE = 1, 2

# The cost model of `estimate_seconds_per_pass`.
_CPU_FLOPS_PER_SECOND = 1e12
_CPU_SECONDS_PER_ACTIVATION = 1.2e-9
_GPU_SPEEDUP = 30


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name` with its index resolved. None and "auto" select CUDA if available, else the CPU.

    Raises:
        InputError: If a tensor cannot be copied to the device and back.
    """
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.ones(1).to(name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Device '{name}' cannot be used ({get_first_line(error)}). Set device to auto, cpu, cuda or cuda:N."
        ) from None


def select_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for `precision`. "auto" selects bf16 if `device` supports it natively, else float32."""
    if precision == "auto":
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    if precision not in _DTYPES:
        raise make_unknown_name_error("precision", precision, ["auto", *_DTYPES])
    return _DTYPES[precision]


def get_precision_name(dtype: torch.dtype) -> str:
    """Return "fp32", "bf16", "fp16" or "fp64"."""
    return next((name for name, named_dtype in _DTYPES.items() if named_dtype == dtype), "fp64")


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 arithmetic instructions."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # oneDNN also reports bf16 support on plain AVX-512, where it emulates bf16 more slowly than float32.
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()


def estimate_seconds_per_pass(flops: int, activation_count: int, device: torch.device) -> float:
    """Estimate the time of one pass on modest hardware. It is a formula, so chunk sizes never depend on a timing."""
    cpu_seconds = flops / _CPU_FLOPS_PER_SECOND + activation_count * _CPU_SECONDS_PER_ACTIVATION
    return cpu_seconds / _GPU_SPEEDUP if device.type == "cuda" else cpu_seconds


def describe_device(device: torch.device) -> str:
    """Return the GPU's name, or the device type with the CPU's instruction set and thread count."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


@contextmanager
def reset_torch_modes(device: torch.device) -> Iterator[None]:
    """Suspend the caller's `no_grad`, `inference_mode`, autocast and TF32. Make CUDA kernels deterministic."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        _suspend_legacy_matmul_precision(stack)
        if device.type == "cuda":
            _configure_cuda(stack)
        else:
            _force_ieee_float32(stack, _BACKENDS.mkldnn.matmul, _BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn)
        yield


@contextmanager
def use_deterministic_kernels(is_strict: bool) -> Iterator[None]:
    """Select PyTorch's deterministic kernels, such as those of `index_add_`, `scatter_add_` and `gather`.

    Args:
        is_strict: Whether an op without such a kernel raises RuntimeError instead of a warning. Fused attention is
            deterministic only in strict mode. The caller's strict mode always stays in effect.
    """
    previous_mode = torch.get_deterministic_debug_mode()
    settings: Any = torch.utils.deterministic
    with ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, previous_mode)
        torch.set_deterministic_debug_mode(max(previous_mode, _STRICT_MODE if is_strict else _WARNING_MODE))
        # By default, the mode also writes NaN to every uninitialized tensor, which costs a kernel each.
        stack.callback(setattr, settings, "fill_uninitialized_memory", settings.fill_uninitialized_memory)
        settings.fill_uninitialized_memory = False
        yield


def _suspend_legacy_matmul_precision(stack: ExitStack) -> None:
    """Undo `set_float32_matmul_precision` until `stack` closes. `torch.compile` requires that both APIs agree."""
    with suppress(RuntimeError):  # the getter raises if the caller has set `fp32_precision`
        precision = torch.get_float32_matmul_precision()
        if precision != "highest":
            for settings in (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul):
                stack.callback(_restore_fp32_precision, settings, settings.fp32_precision)
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")


def _configure_cuda(stack: ExitStack) -> None:
    """Select deterministic kernels and disable TF32, until `stack` closes."""
    stack.enter_context(use_deterministic_kernels(is_strict=False))
    cudnn = _BACKENDS.cudnn
    # This keeps the legacy `allow_tf32` readable for the model. It raises if the caller has set `fp32_precision`.
    with suppress(RuntimeError):
        stack.enter_context(cudnn.flags(cudnn.enabled, deterministic=True, allow_tf32=False, fp32_precision="ieee"))
    for name, value in (("deterministic", True), ("benchmark", False)):
        stack.callback(setattr, cudnn, name, getattr(cudnn, name))
        setattr(cudnn, name, value)
    _force_ieee_float32(stack, _BACKENDS.cuda.matmul, cudnn.conv, cudnn.rnn)


def _force_ieee_float32(stack: ExitStack, *op_settings: Any) -> None:
    """Set each `fp32_precision` that permits TF32 or bf16 to "ieee", until `stack` closes."""
    for settings in op_settings:
        if settings.fp32_precision not in ("ieee", "none"):
            stack.callback(_restore_fp32_precision, settings, settings.fp32_precision)
            settings.fp32_precision = "ieee"


def _restore_fp32_precision(settings: Any, precision: str) -> None:
    # The getter resolves inheritance. Writing an inherited value back would detach it from the backend's setting.
    settings.fp32_precision = "none"
    if settings.fp32_precision != precision:
        settings.fp32_precision = precision
