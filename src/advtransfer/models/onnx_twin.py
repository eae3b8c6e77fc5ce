"""The differentiable twin of an ONNX model: the same graph and weights, run by PyTorch."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from advtransfer.core.errors import InputError, get_first_line
from advtransfer.models.model import Model
from advtransfer.models.onnx_graph import OnnxModule
from advtransfer.models.onnx_interpreter import Node, OnnxInterpreter
from advtransfer.models.onnx_operators import DTYPES
from advtransfer.models.outputs import validate_class_scores

_TEST_IMAGE_COUNT = 6
# The allowed L2 error of the twin's scores, relative to their spread. In a graph that rounds its activations, an error
# in the last bit can change a value by a whole level.
_TOLERANCE, _ROUNDING_TOLERANCE = 0.005, 0.15
# The same between two batch sizes of the twin.
_BATCHING_TOLERANCE = 1e-4
_ROUNDING_OPERATORS = ("QuantizeLinear", "DynamicQuantizeLinear", "Round", "Floor", "Ceil", "Sign")


def is_onnx_model(model: Model) -> bool:
    """Return whether `model` runs an ONNX graph, directly or through another `Model`."""
    return is_onnx_model(model.module) if isinstance(model.module, Model) else isinstance(model.module, OnnxModule)


def build_differentiable_twin(model: Model, image_shape: Sequence[int]) -> Model:
    """Return a PyTorch model that computes the class scores of the ONNX `model`, for any batch size.

    QuantizeLinear has a straight-through gradient. Round, Floor and Cast have the gradients of PyTorch.

    Args:
        model: A model for which `is_onnx_model` is true.
        image_shape: (C, H, W) of the images on which the scores are compared with those of ONNX Runtime.

    Returns:
        A model in eval mode with the name "<name> (twin)", and the traits of `model` except `gradients` and
        `logits_key`. It computes no other output than the class scores.

    Raises:
        InputError: If the graph has an unsupported operator, or the scores differ.
    """
    if not is_onnx_model(model):
        raise InputError(f"{model.name} is not an ONNX model, so it has no twin.")
    with torch.inference_mode(False), torch.no_grad():
        images = _make_test_images(image_shape, model.batch_size_range[0])
        if isinstance(model.module, Model):
            module: torch.nn.Module = build_differentiable_twin(model.module, model.preprocess(images).shape[1:])
        else:
            try:
                module = _build_interpreter(model, images)
            except (InputError, RuntimeError) as error:
                raise InputError(
                    f"Cannot build a differentiable twin of {model.name}: {get_first_line(error).rstrip('.')}. For "
                    "gradients, pass the PyTorch model or a .pt2 export."
                ) from error
    traits = model.traits.model_dump() | {"gradients": True, "logits_key": None}
    twin = Model(module, name=f"{model.name} (twin)", **traits)
    twin.output_indices = model.output_indices
    return twin.eval()


def _make_test_images(image_shape: Sequence[int], batch_size: int) -> Tensor:
    """Return noise images from coarse to fine, as at least two whole batches of `batch_size`."""
    channel_count, height, width = image_shape
    generator, images = torch.Generator().manual_seed(0), []
    for index in range(batch_size * max(2, math.ceil(_TEST_IMAGE_COUNT / batch_size))):
        side_length = 2 ** (1 + index % _TEST_IMAGE_COUNT)
        noise = torch.rand(1, channel_count, side_length, side_length, generator=generator)
        images.append(F.interpolate(noise, (height, width), mode="bilinear"))
    return torch.cat(images)


def _build_interpreter(model: Model, images: Tensor) -> OnnxInterpreter:
    """Return an interpreter whose scores for `images` are those of ONNX Runtime."""
    source = model.module
    assert isinstance(source, OnnxModule)
    if not model.has_scores:
        raise InputError("the graph returns only labels")
    model(images[:1])  # detects `logits_key`
    output_names = [output.name for output in source.session.get_outputs()]
    key = model.logits_key or ("logits" if "logits" in output_names else 0)
    interpreter = OnnxInterpreter(source, key if isinstance(key, str) else output_names[key])
    inputs = model.preprocess(images)
    batches = inputs.split(source.batch_size_range[1] or len(inputs))
    expected = torch.cat([validate_class_scores(source(batch)[key], len(batch)) for batch in batches])
    activation_nodes = [node for node in interpreter.nodes if node.outputs[0] in interpreter.activation_names]
    is_rounding = source.session.get_inputs()[0].type == "tensor(float16)" or any(map(_rounds_values, activation_nodes))
    if interpreter.fixed_batch_size:
        interpreter.uses_vmap = not _accepts_any_batch_size(interpreter, batches)
    _verify_scores(interpreter(inputs), expected, _ROUNDING_TOLERANCE if is_rounding else _TOLERANCE)
    return interpreter


def _accepts_any_batch_size(interpreter: OnnxInterpreter, batches: Sequence[Tensor]) -> bool:
    """Return whether `batches` of the exported size have the same scores when they are concatenated."""
    expected = torch.cat([validate_class_scores(interpreter(batch), len(batch)) for batch in batches])
    try:
        _verify_scores(interpreter(torch.cat(list(batches))), expected, _BATCHING_TOLERANCE)
    except (InputError, RuntimeError):
        return False
    return True


def _rounds_values(node: Node) -> bool:
    return node.operator in _ROUNDING_OPERATORS or (
        node.operator == "Cast" and DTYPES.get(node.attributes["to"], torch.uint8).itemsize <= 2
    )


def _verify_scores(output: Tensor, expected: Tensor, tolerance: float) -> None:
    actual = validate_class_scores(output, len(expected))
    if actual.shape != expected.shape:
        raise InputError(f"it has {actual.shape[1]} outputs, and ONNX Runtime has {expected.shape[1]}")
    spread = (expected - expected.mean(1, keepdim=True) if expected.shape[1] > 1 else expected).norm()
    error = (actual - expected).norm()
    if not error <= tolerance * spread:
        raise InputError(
            f"its scores differ from those of ONNX Runtime by {error / spread:.2%} of their spread on "
            f"{len(expected)} test images, and the limit is {tolerance:.1%}"
        )
