"""`Model`: a classifier with its preprocessing and class names."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
import xxhash
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from advtransfer.core.deterministic_ops import resize_antialiased
from advtransfer.core.errors import InputError
from advtransfer.core.label_space import LabelSpace
from advtransfer.core.resize_policy import ResizeSetting
from advtransfer.core.settings import OneOrMany, Settings
from advtransfer.core.tensors import get_tensor_bytes
from advtransfer.models.eval_mode import set_eval_mode
from advtransfer.models.function_module import FunctionModule, get_function_name
from advtransfer.models.label_outputs import encode_labels, extract_labels, is_label_output, is_one_hot
from advtransfer.models.output_selection import DepthRecorder, find_logits_index
from advtransfer.models.outputs import (
    convert_probabilities_to_logits,
    extract_output_tensor,
    is_probability_distribution,
    select_output_item,
    validate_class_scores,
)
from advtransfer.models.probabilities import ProbabilityRecorder, ProbabilityTrace
from advtransfer.models.recurrent_layers import disable_cudnn, has_recurrent_layers

IMAGENET_STATISTICS: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_MAX_PROBABILITY_SUM_TOLERANCE = 0.02
# A larger std would compress all pixel values into a narrow range.
_MAX_STD = 16


class ModelTraits(Settings):
    """The preprocessing and output format of a classifier. `Model` documents the fields.

    Run directories store a digest of its JSON, so changing a field's name, order or default invalidates them.
    """

    mean: OneOrMany[float] = (0.0,)
    std: OneOrMany[PositiveFloat] = (1.0,)
    size: Annotated[OneOrMany[PositiveInt], Field(min_length=1, max_length=2)] | None = None
    channels: PositiveInt | None = None
    bgr: bool = False
    classes: Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    outputs: Literal["auto", "logits", "probabilities", "labels"] = "auto"
    background_class: bool = False
    gradients: bool = True
    logits_key: Annotated[int | str, Field(union_mode="left_to_right")] | None = None
    class_count: Annotated[int, Field(ge=2)] | None = None
    # It does not affect the forward pass, so it is not part of the digest.
    resize: ResizeSetting = Field(default=None, exclude=True)


class Model(nn.Module):
    """A classifier that maps (N, C, H, W) pixels in [0, 1] to (N, K) logits.

    Preprocessing is differentiable and part of the forward pass. It converts the channels, resizes and normalizes,
    and never crops.

    Args:
        module: The classifier, which is not modified. It may return a tensor, a tuple, a dict or a transformers output.
            It may also be a function that runs locally, and returns scores or labels as a tensor, an array or a list.
        name: The name in messages and results. Defaults to the class name or function name of `module`.
        **traits: The keyword arguments below, which are also the keys of a model card.

    Keyword Args:
        mean: The normalization mean on the [0, 1] scale, as one value or one per channel. Defaults to 0.
        std: The normalization standard deviation, in the same form. Defaults to 1.
        size: The input size of `module`, as a side length or (height, width). By default, images are not resized.
        channels: The input channel count of `module`. Images are converted between grayscale and RGB to match it.
        bgr: Whether `module` expects BGR channel order. `mean` and `std` are then in that order.
        classes: The K class names in output order. An integer sets `class_count`.
        outputs: "logits", "probabilities", "labels" for one class index or name per image, or "auto" (the default) to
            detect the format from the output. Labels are detected only for a function.
        background_class: Whether to drop output 0, as for an ImageNet model with 1,001 outputs.
        gradients: Whether `module` is differentiable. If False, the model can only be a victim, or the
            surrogate of the attack `square`.
        logits_key: The index or key of the class scores, if `module` returns several tensors. Detected by default.
        class_count: K, for a model that returns only labels and has no class names.
        resize: How a study or an audit resizes and crops photos, such as "squash" or "center:crop_pct=224/256".

    Attributes:
        module: The wrapped classifier.
        name: The name in messages and results.
        traits: The validated keyword arguments.
        source: The resolved name and revision of pretrained weights, or "" for other weights.

    Raises:
        InputError: If `module` is neither a module nor a function, or a keyword argument is unknown or invalid.

    Example:
        >>> module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 2))
        >>> model = Model(module, mean=0.5, std=0.25, size=8, classes=["cat", "dog"])
        >>> model(torch.rand(4, 3, 32, 32)).shape
        torch.Size([4, 2])
    """

    def __init__(self, module: Callable[..., Any], *, name: str | None = None, **traits: Any) -> None:
        super().__init__()
        if isinstance(module, type):
            raise InputError(f"A model must be an instance, got the class {module.__name__}.")
        if not callable(module):
            raise InputError(
                f"A model must be a torch.nn.Module or a function, got {type(module).__name__}. To load one by name, "
                "call load_model."
            )
        self.module = module if isinstance(module, nn.Module) else FunctionModule(module)
        self.name = name or (type(module).__name__ if isinstance(module, nn.Module) else get_function_name(module))
        self.traits = _parse_traits(traits)
        # The classes of the labeled images, for a model that returns only labels and declares no classes.
        self.default_label_space: LabelSpace | None = None
        self.source = ""
        # The smallest and largest batch that `module` accepts. Other batches are padded or split.
        self.batch_size_range: tuple[int, int | None] = getattr(self.module, "batch_size_range", (1, None))
        self.training = self.module.training
        self.memory_format = torch.contiguous_format
        # The output indices to select, in the class order of another model.
        self.output_indices: list[int] | None = None
        # Replaces "auto" with the detected format after the first finite output.
        self.output_format: str = self.traits.outputs
        # The key of the class scores in the output of `module`. For a tuple, the first call detects it.
        self.logits_key = self.traits.logits_key
        self._is_first_call = True
        self._is_recurrent = has_recurrent_layers(self.module)

    @property
    def size(self) -> tuple[int, int] | None:
        """The input (height, width) of `module`, or None if images are not resized."""
        size = self.traits.size
        return None if size is None else (size[0], size[-1])

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names in output order, or None if they are unknown."""
        return self.traits.classes

    @property
    def has_scores(self) -> bool:
        """False if `module` returns only labels. The logits are then one-hot, times a constant.

        Unless `outputs` is set, the first call of a function determines it.
        """
        return self.traits.outputs != "labels"

    @property
    def needs_output_detection(self) -> bool:
        """Whether a call may change `traits`, because `module` is a function or returns only labels."""
        return isinstance(self.module, FunctionModule) or not self.has_scores

    @property
    def channels(self) -> int | None:
        """The input channel count of `module`, as set or as implied by `mean` and `std`, or None if it is unknown."""
        if self.traits.channels:
            return self.traits.channels
        statistics_length = max(len(self.traits.mean), len(self.traits.std))
        return statistics_length if statistics_length > 1 else None

    def get_first_weight(self) -> Tensor | None:
        """Return the first floating-point parameter or buffer, which gives the model's device and dtype, or None."""
        tensors = chain(self.parameters(), self.buffers())
        return next((tensor for tensor in tensors if tensor.is_floating_point()), None)

    def replace_traits(self, **changes: Any) -> "Model":
        """Return a model with the same `module` and `name`, and other traits.

        Args:
            **changes: The keyword arguments of `Model` to replace.

        Raises:
            InputError: If a keyword argument is unknown or invalid.
        """
        model = Model(self.module, name=self.name, **dict(self.traits) | changes)
        model.source, model.default_label_space = self.source, self.default_label_space
        return model

    def apply_default_classes(self, label_space: LabelSpace | None) -> "Model":
        """Return a model that uses `label_space` if it returns only labels and declares no classes.

        Args:
            label_space: The classes of the labeled images, or None without labels.
        """
        if not self.needs_output_detection:
            return self
        model = copy.copy(self)
        model.default_label_space = label_space
        return model

    def train(self, mode: bool = True) -> Self:
        """Set the mode. Eval mode calls no `train` method of `module` that has another meaning.

        Args:
            mode: True for training mode, False for eval mode.
        """
        if mode:
            return super().train()
        self.training = False
        set_eval_mode(self.module)
        return self

    def select_outputs(self, columns: list[int]) -> "Model":
        """Return a shallow copy that selects and reorders the logits.

        Args:
            columns: The output index for each class of the copy.
        """
        model = copy.copy(self)
        model.output_indices = columns
        return model

    def compute_digest(self) -> str:
        """Return a digest of the state dict's tensors, independent of keys and traits, or "" if there are none."""
        tensors = [value for value in self.module.state_dict().values() if isinstance(value, Tensor)]
        digest = xxhash.xxh3_128()
        for tensor in tensors:
            digest.update(get_tensor_bytes(tensor))
        return digest.hexdigest() if tensors else ""

    def forward(self, images: Tensor) -> Tensor:
        """Preprocess `images`, run `module`, and convert its output to logits.

        Args:
            images: A float tensor of shape (N, C, H, W) with values in [0, 1].

        Returns:
            Logits of shape (N, K), in float32 or float64. A single output is treated as the score of class 1 of 2.

        Raises:
            InputError: If `module` does not return one row of floating-point scores per image, or if it has a single
                output whose format cannot be detected.
        """
        min_size, max_size = self.batch_size_range
        if len(images) == 0 or min_size <= len(images) <= (max_size or len(images)):
            logits = self._compute_logits(images)
        else:
            batches = images.split(max_size or min_size)
            logits = torch.cat([self._compute_logits(_pad_batch(batch, min_size))[: len(batch)] for batch in batches])
        if logits.shape[1] == 1:
            logits = F.pad(logits, (1, 0))  # a binary classifier's single logit is that of class 1
        if self.traits.background_class:
            logits = logits[:, 1:]
        return (
            logits
            if self.output_indices is None
            else logits[:, _get_constant_tensor(self.output_indices, logits, torch.int64)]
        )

    def preprocess(self, images: Tensor) -> Tensor:
        """Convert the channels of `images`, then resize and normalize them.

        Args:
            images: A float tensor of shape (N, C, H, W) with values in [0, 1].

        Returns:
            The input for `module`: a new tensor of shape (N, `channels`, *`size`), in the dtype of the weights.
        """
        traits = self.traits
        if (images.shape[1], self.channels) == (1, 3):
            images = images.expand(-1, 3, -1, -1)
        elif (images.shape[1], self.channels) == (3, 1):
            images = (images * _broadcast_per_channel(_LUMA_WEIGHTS, images)).sum(1, keepdim=True)
        if self.size is not None and images.shape[2:] != self.size:
            images = resize_antialiased(images, self.size)
        if traits.bgr:
            images = images.flip(1)
        if (traits.mean, traits.std) != ((0.0,), (1.0,)):
            mean, std = _broadcast_per_channel(traits.mean, images), _broadcast_per_channel(traits.std, images)
            images = (images - mean) / std
        weight = self.get_first_weight()
        dtype = images.dtype if weight is None else weight.dtype
        # Always copy, since some modules normalize their input in place.
        return images.to(dtype, memory_format=self.memory_format, copy=True)

    def _compute_logits(self, images: Tensor) -> Tensor:
        output, trace = self._run_module(self.preprocess(images))
        scores = validate_class_scores(output, len(images))
        if trace is not None and trace.activation_input is not None:
            self.output_format = "probabilities"
            return validate_class_scores(trace.activation_input, len(images))
        if self.output_format == "auto":
            self.output_format = self._detect_output_format(scores, output.dtype, trace)
        logits = convert_probabilities_to_logits(scores) if self.output_format == "probabilities" else scores
        if trace is None or not scores.requires_grad or self.output_format in ("auto", "logits"):
            return logits
        # Detached, since the backward pass through a saturated logarithm gives NaN even for a zero gradient.
        return trace.recover_logits(scores.detach(), logits.detach() if "log" in trace.op_names else logits)

    def _run_module(self, inputs: Tensor) -> tuple[Tensor, ProbabilityTrace | None]:
        """Return the class scores of `module`, and their trace if they derive from a softmax or sigmoid."""
        depth_recorder, probability_recorder = DepthRecorder(), ProbabilityRecorder()
        should_detect_key = self._is_first_call and self.logits_key is None and len(inputs) > 0
        with ExitStack() as stack:
            if should_detect_key:
                stack.enter_context(depth_recorder)
            if self.output_format != "logits":
                stack.enter_context(probability_recorder)
            if self._is_recurrent and inputs.requires_grad:
                stack.enter_context(disable_cudnn())
            output = self.module(inputs)
        if isinstance(self.module, FunctionModule):
            self._detect_function_traits(output, len(inputs))
        if not self.has_scores:
            return self._encode_labels(output, len(inputs)).to(inputs.device), None
        if should_detect_key:
            if isinstance(output, tuple | list) and output and not hasattr(output, "logits"):
                class_count = len(self.classes) + self.traits.background_class if self.classes else None
                self.logits_key = find_logits_index(output, len(inputs), class_count, depth_recorder)
            self._is_first_call = False
        scores = extract_output_tensor(
            output if self.logits_key is None else select_output_item(output, self.logits_key)
        )
        if isinstance(self.module, FunctionModule) and not scores.is_floating_point() and scores.numel() > len(inputs):
            scores = scores.float()  # such as vote counts or quantized logits
        return scores, probability_recorder.get_trace(scores)

    def _detect_function_traits(self, output: Any, batch_size: int) -> None:
        """Update `traits` if the function's `output` is labels, or has no gradient."""
        if self.output_format == "auto" and batch_size > 0 and is_label_output(output, batch_size):
            self.output_format = "labels"
            self.traits = _parse_traits(self.traits.model_dump() | {"outputs": "labels"})
        if self.traits.gradients and not self.module.returns_tensors:
            self.traits = self.traits.model_copy(update={"gradients": False})

    def _encode_labels(self, output: Any, batch_size: int) -> Tensor:
        output = output if self.logits_key is None else select_output_item(output, self.logits_key)
        if is_one_hot(output):
            return encode_labels(output.int().argmax(1).numpy(force=True), LabelSpace(output.shape[1], None), self.name)
        labels, default = extract_labels(output, batch_size, self.name), self.default_label_space
        if labels.dtype.kind == "U" and not self.classes and default and default.names:
            self.traits = self.traits.model_copy(update={"classes": tuple(default.names)})
        class_count = len(self.classes) if self.classes else self.traits.class_count
        return encode_labels(labels, LabelSpace(class_count, self.classes) if class_count else default, self.name)

    def _detect_output_format(self, scores: Tensor, output_dtype: torch.dtype, trace: ProbabilityTrace | None) -> str:
        """Return the format of the (N, K) `scores`, or "auto" if they do not determine it.

        "transformed probabilities", such as a subset of a softmax or its logarithm, are scored as they are.
        """
        if scores.shape[1] == 1:
            raise InputError(
                f"{self.name} has one output, which could be a logit or a probability. "
                "Set outputs to 'logits', 'probabilities' or 'labels' in Model() or in a model card."
            )
        if trace is not None and not trace.has_other_inputs and "log" in trace.op_names:
            return "transformed probabilities"
        if len(scores) == 0 or not scores.isfinite().all():
            return "auto"
        rounding_error = 8 * math.sqrt(scores.shape[1]) * torch.finfo(output_dtype).eps
        if is_probability_distribution(scores, min(rounding_error, _MAX_PROBABILITY_SUM_TOLERANCE)):
            return "probabilities"
        return "logits" if trace is None or trace.has_other_inputs else "transformed probabilities"


# A module or a function, or a list of them.
ModelLike = Callable[..., Any] | Sequence[Callable[..., Any]]


def wrap_models(models: ModelLike) -> list[Model]:
    """Convert a module, a function or a list of them to a list of `Model`s. A plain module gets no preprocessing."""
    modules: list[Any] = list(models) if isinstance(models, list | tuple | nn.ModuleList) else [models]
    if not modules:
        raise InputError("The list of models is empty. Pass at least one model.")
    return [module if isinstance(module, Model) else Model(module) for module in modules]


def _parse_traits(arguments: dict[str, Any]) -> ModelTraits:
    values = {key: _convert_array_to_list(value) for key, value in arguments.items()}
    if isinstance(values.get("classes"), int):
        values["class_count"] = values.pop("classes")
    traits = ModelTraits(**values)
    _validate_normalization(traits)
    if traits.outputs != "labels":
        return traits
    if traits.background_class:
        raise InputError("background_class does not apply to a model that returns only labels. Subtract 1 from them.")
    return traits.model_copy(update={"gradients": False})


def _validate_normalization(traits: ModelTraits) -> None:
    if max(traits.mean) > 1 or min(traits.std) > _MAX_STD:
        mean, std = ([float(f"{value / 255:.6g}") for value in values] for values in (traits.mean, traits.std))
        raise InputError(
            f"mean {list(traits.mean)} and std {list(traits.std)} must apply to pixels in [0, 1], not 0 to 255. "
            f"Divide both by 255: mean {mean}, std {std}."
        )


def _pad_batch(batch: Tensor, min_size: int) -> Tensor:
    """Repeat the images of `batch` until it has at least `min_size` rows."""
    return batch[torch.arange(max(min_size, len(batch))) % len(batch)]


def _broadcast_per_channel(values: Sequence[float], images: Tensor) -> Tensor:
    return _get_constant_tensor(values, images, images.dtype).view(-1, 1, 1)


def _get_constant_tensor(values: Sequence[float], reference: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `values` as a tensor on the device of `reference`."""
    if reference.is_cpu or type(reference) is not Tensor:  # a tracer's fake tensors must not be cached
        return torch.tensor(values, dtype=dtype, device=reference.device)
    return _get_cached_device_tensor(tuple(values), reference.device, dtype)


@cache
def _get_cached_device_tensor(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Copy `values` to `device` once. A copy in every call would synchronize, and a CUDA graph cannot capture it."""
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def _convert_array_to_list(value: Any) -> Any:
    """Flatten a tensor or NumPy array to a list. Return other values unchanged."""
    return value.flatten().tolist() if hasattr(value, "flatten") else value
