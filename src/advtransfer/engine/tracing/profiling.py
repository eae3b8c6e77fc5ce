"""Profiling a model on a synthetic image: its class count, cost, randomness, state and batch size limits."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.overrides import TorchFunctionMode

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.engine.tracing.model_state import StateSnapshot, fork_all_rngs, get_rng_states, preserve_state
from advtransfer.models.eval_mode import set_eval_mode
from advtransfer.models.model import Model

# The op names of convolutions and linear layers.
WEIGHTED_OPS = ("conv2d", "convolution", "linear")
# One multiplication and one addition, in both the forward and the backward pass.
_FLOPS_PER_WEIGHT = 4
# The estimate for a model whose layers cannot be traced, such as an ONNX graph.
_DEFAULT_ACTIVATIONS_PER_INPUT = 100
# The batch sizes to try for a model that rejects a single image.
_FIXED_BATCH_SIZES = (2, 4, 8, 16, 32, 64)
# The allowed L2 difference between the logits of two equal calls, relative to their norm.
_REPEAT_TOLERANCE = 1e-4
# The same between batches of different images. It allows for the noise of dynamic quantization.
_BATCH_TOLERANCE = 0.02
_SHAPE_ERROR_PATTERN = re.compile(r"shape|size|dimension|channel|batch|height|width|guard", re.IGNORECASE)


@dataclass(frozen=True)
class ConvNormPair:
    """The module names of a convolution and of the batch norm that is the only consumer of its output."""

    convolution_name: str
    norm_name: str


@dataclass(frozen=True)
class ModelProfile:
    """The results of `profile_model`.

    Attributes:
        probe_logits: (classes,) float32 logits of the probe image, on the CPU.
        flops: Floating-point operations per pass, forward and backward, in convolutions and linear layers.
        activation_count: The number of output elements of those layers per image.
        conv_norm_pairs: The pairs in which both layers run exactly once.
        is_random: Whether the forward pass samples from a global random generator.
        is_repeatable: Whether two calls with the same image and seed give the same logits.
        changes_buffers: Whether the forward pass writes to a buffer. Callers then restore the model's state.
        changes_attributes: Whether it keeps changing other state, without an effect on the first calls.
    """

    probe_logits: Tensor
    flops: int
    activation_count: int
    conv_norm_pairs: list[ConvNormPair]
    is_random: bool
    is_repeatable: bool
    changes_buffers: bool
    changes_attributes: bool

    @property
    def class_count(self) -> int:
        return len(self.probe_logits)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and restore each submodule's previous mode on exit."""
    previous_modes = [(layer, layer.training) for layer in module.modules()]
    try:
        set_eval_mode(module)
        yield
    finally:
        for layer, was_training in previous_modes:
            layer.training = was_training


def get_model_device(model: Model) -> torch.device:
    """Return the device of the weights of `model`, or the CPU if it has none."""
    weight = model.get_first_weight()
    return torch.device("cpu") if weight is None else weight.device


def compute_probe_logits(model: Model, image_shape: Sequence[int]) -> Tensor:
    """Return (classes,) float32 CPU logits for a fixed sinusoidal image, so that no decision depends on user data."""
    with fork_all_rngs("probe"):
        return _run_probe(model, image_shape)


def is_shape_error(error: Exception) -> bool:
    """Return whether `error` may mean that a model rejects the shape of its input, including the batch size."""
    if isinstance(error, AssertionError):
        return True
    is_candidate = isinstance(error, RuntimeError | ValueError | IndexError) or "onnxruntime" in type(error).__module__
    return is_candidate and _SHAPE_ERROR_PATTERN.search(str(error)) is not None


def profile_model(model: Model, image_shape: Sequence[int]) -> ModelProfile:
    """Profile `model` with repeated forward passes on an image of shape (C, H, W).

    The module's state is restored if a buffer changes or the logits are not repeatable. If the module only accepts
    a fixed batch size, `model.batch_size_range` is set to it.

    Raises:
        InputError: If the forward pass fails or calibrates the model, or the number of logits differs from the number
            of class names.
    """
    if any(bool(getattr(layer, "observer_enabled", False)) for layer in model.modules()):
        raise InputError(
            f"{model.name} has active quantization observers, so each call changes its quantization ranges. "
            "Call module.apply(torch.ao.quantization.disable_observer) first."
        )
    has_lazy_layers = any(isinstance(layer, LazyModuleMixin) for layer in model.modules())
    snapshot, should_restore = StateSnapshot(model.module), True
    try:
        recorder, logits, is_random = _record_probe_at_accepted_batch_size(model, image_shape)
        is_stateful, changes_buffers = snapshot.has_changed(), snapshot.has_changed_buffers()
        if is_stateful:
            is_repeatable = _check_state_has_no_effect(model, image_shape, snapshot, logits)
        else:
            is_repeatable = is_same_logits(compute_probe_logits(model, image_shape), logits)
        changes_attributes = False
        if is_repeatable and not changes_buffers and (is_stateful or has_lazy_layers):
            # Lazy initialization is kept. It may sample weights, so the next call is the one to record.
            initialized_snapshot = StateSnapshot(model.module)
            recorder, _, is_random = _record_probe(model, image_shape)
            changes_attributes = initialized_snapshot.has_changed()
        should_restore = changes_buffers or not is_repeatable
    except InputError:
        raise
    except Exception as error:
        message = f"{model.name} raised {type(error).__name__}: {get_first_line(error)}"
        if is_shape_error(error):
            message += (
                f"\nIt fails on a batch of shape (N, {', '.join(map(str, image_shape))}). Use images with the model's "
                "input size and channel count, or set `size` and `channels` in Model() or in a model card."
            )
        raise InputError(message) from error
    finally:
        if should_restore:
            snapshot.restore_state()
    if model.classes and model.output_indices is None and len(model.classes) != len(logits):
        raise InputError(f"{model.name} has {len(logits)} outputs but {len(model.classes)} class names.")
    if model.traits.class_count not in (None, len(logits)) and model.output_indices is None:
        raise InputError(f"{model.name} has {len(logits)} outputs, but its class count is {model.traits.class_count}.")
    # The lower bound and the default apply to ONNX graphs, whose layers cannot be traced.
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    return ModelProfile(
        probe_logits=logits,
        flops=max(recorder.flops, _FLOPS_PER_WEIGHT * parameter_count),
        activation_count=recorder.activation_count or _DEFAULT_ACTIVATIONS_PER_INPUT * math.prod(image_shape),
        conv_norm_pairs=recorder.find_conv_norm_pairs(model),
        is_random=is_random,
        is_repeatable=is_repeatable,
        changes_buffers=changes_buffers,
        changes_attributes=changes_attributes,
    )


def is_same_logits(first: Tensor, second: Tensor) -> bool:
    """Return whether two calls agree within rounding error. Non-finite values are ignored."""
    difference = (first - second).nan_to_num(0, 0, 0)
    return bool(difference.norm() <= _REPEAT_TOLERANCE * (second.nan_to_num(0, 0, 0).norm() + 1))


def _check_state_has_no_effect(
    model: Model, image_shape: Sequence[int], initial_state: StateSnapshot, logits: Tensor
) -> bool:
    """Return whether the probe image gives its first-call `logits` also if another image is the first.

    Raises:
        InputError: If the first image permanently determines the logits.
    """
    initial_state.restore_state()
    with fork_all_rngs("probe"):
        _run_probe(model, image_shape, is_alternative=True)
    second_logits = compute_probe_logits(model, image_shape)
    # A calibration on the batch statistics of a single image gives NaN.
    if is_same_logits(second_logits, logits) and not logits.isnan().all():
        return True
    if is_same_logits(compute_probe_logits(model, image_shape), second_logits):
        raise InputError(
            f"{model.name} keeps state from its first call, as in a calibration on the first batch, so its logits "
            "depend on which image comes first. Call the module once on its calibration data before passing it, or "
            "load its calibrated state."
        )
    return False


def depends_on_batch(model: Model, image_shape: Sequence[int], profile: ModelProfile) -> bool:
    """Return whether another image in the batch changes the logits of the probe image, as batch statistics do."""
    if profile.is_random or model.batch_size_range[0] > 1:
        return False
    images = torch.stack([_make_probe_image(image_shape, is_alternative) for is_alternative in (False, True)])
    try:
        with torch.no_grad(), use_eval_mode(model), preserve_state(model) if profile.changes_buffers else nullcontext():
            logits = model(images.to(get_model_device(model)))[0].float().cpu()
    except Exception:  # scoring finds the batch size limit, or reports the error
        return False
    difference = (logits - profile.probe_logits).nan_to_num(0, 0, 0)
    return bool(
        difference.norm() > _BATCH_TOLERANCE * profile.probe_logits.nan_to_num(0, 0, 0).norm() + _REPEAT_TOLERANCE
    )


def _make_probe_image(image_shape: Sequence[int], is_alternative: bool) -> Tensor:
    channel_count, height, width = image_shape
    y = torch.linspace(0, 1, height).view(-1, 1)
    x = torch.linspace(0, 1, width)
    phase = torch.arange(channel_count).view(-1, 1, 1)
    image = 0.5 + 0.2 * torch.sin(9 * y * x + phase) + 0.2 * torch.sin(40 * y**2 + 23 * x)
    # The alternative differs in its mean, variance, minimum and maximum.
    return 0.6 * (1 - image) ** 2 if is_alternative else image


def _run_probe(model: Model, image_shape: Sequence[int], is_alternative: bool = False) -> Tensor:
    image = _make_probe_image(image_shape, is_alternative)
    with torch.no_grad(), use_eval_mode(model):
        logits: Tensor = model(image[None].to(get_model_device(model)))
    return logits[0].float().cpu()


def _record_probe(model: Model, image_shape: Sequence[int]) -> tuple["_ProfileRecorder", Tensor, bool]:
    """Return the recorded ops and the logits of the probe image, and whether a global generator was sampled."""
    device = get_model_device(model)
    with fork_all_rngs("probe"):
        rng_states = get_rng_states(device)
        with _ProfileRecorder() as recorder:
            logits = _run_probe(model, image_shape)
        return recorder, logits, get_rng_states(device) != rng_states


def _record_probe_at_accepted_batch_size(
    model: Model, image_shape: Sequence[int]
) -> tuple["_ProfileRecorder", Tensor, bool]:
    """Call `_record_probe`. If a single image is rejected, keep the first fixed batch size that is accepted."""
    try:
        return _record_probe(model, image_shape)
    except Exception as error:
        if isinstance(error, InputError) or not is_shape_error(error) or model.batch_size_range != (1, None):
            raise
        for batch_size in _FIXED_BATCH_SIZES:
            model.batch_size_range = (batch_size, batch_size)
            with suppress(Exception):
                return _record_probe(model, image_shape)
        model.batch_size_range = (1, None)
        raise


def find_tensors(value: Any) -> list[Tensor]:
    """Return the tensors in `value`, searching nested lists, tuples and dict values."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class _ProfileRecorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.activation_count = 0
        # By the id of a weight or a running mean.
        self._call_counts: Counter[int] = Counter()
        # Both by the id of a weighted op's output. Holding the output prevents reuse of its id.
        self._consumer_counts: Counter[int] = Counter()
        self._outputs_and_weights: dict[int, tuple[Tensor, Tensor]] = {}
        # The ids of the input and the running mean of each batch norm that consumes such an output.
        self._norm_calls: list[tuple[int, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").partition(".")[0]
        # A call that returns no tensor, such as `size`, does not consume the values.
        if name == "__setitem__" or find_tensors(result):
            for tensor in find_tensors([args, kwargs]):
                if id(tensor) in self._outputs_and_weights:
                    self._consumer_counts[id(tensor)] += 1
        # The weights of a quantized layer are packed in an object that is not a tensor.
        if name in WEIGHTED_OPS and len(args) > 1 and isinstance(args[1], Tensor):
            weight = args[1]
            self.flops += _FLOPS_PER_WEIGHT * result.numel() * weight[0].numel()
            self.activation_count += result.numel()
            self._call_counts[id(weight)] += 1
            self._outputs_and_weights[id(result)] = (result, weight)
        elif name == "batch_norm" and len(args) > 1:
            input_id, mean_id = id(args[0]), id(args[1])
            self._call_counts[mean_id] += 1
            if input_id in self._outputs_and_weights:
                self._norm_calls.append((input_id, mean_id))
        return result

    def find_conv_norm_pairs(self, model: Model) -> list[ConvNormPair]:
        layers = list(model.named_modules())
        convolution_names = {id(layer.weight): name for name, layer in layers if isinstance(layer, nn.Conv2d)}
        norm_names = {id(layer.running_mean): name for name, layer in layers if isinstance(layer, nn.BatchNorm2d)}
        pairs = []
        for input_id, mean_id in self._norm_calls:
            _, weight = self._outputs_and_weights[input_id]
            is_only_consumer = self._consumer_counts[input_id] == 1
            is_called_once = self._call_counts[id(weight)] == 1 and self._call_counts[mean_id] == 1
            if is_only_consumer and is_called_once and id(weight) in convolution_names and mean_id in norm_names:
                pairs.append(ConvNormPair(convolution_names[id(weight)], norm_names[mean_id]))
        return pairs
