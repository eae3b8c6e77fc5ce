"""The surrogates with a repaired backward pass that are worth trying for a model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from advtransfer.core.errors import get_first_line
from advtransfer.engine.bpda.bpda_module import BpdaModule, ForwardTrace
from advtransfer.engine.bpda.input_slopes import fit_input_slopes
from advtransfer.engine.tracing.model_state import fork_all_rngs, preserve_state
from advtransfer.engine.tracing.profiling import get_model_device, use_eval_mode
from advtransfer.models.model import Model

logger = logging.getLogger(__name__)

_INPUT_CAUSE = "the preprocessing before the first layer is not affine, or has another gradient"
_OUTPUT_CAUSE = "the output is transformed after the last layer"
_DEFAULT_CAUSE = "the backward pass differs from the derivative of forward"
# Relative L2 differences below which two gradients, or two sets of logits, count as equal.
_GRADIENT_TOLERANCE = 0.03
_LOGIT_TOLERANCE = 1e-3
# The fraction of images on which the last layer must predict the model's class. Noise in the output changes some.
_MIN_AGREEMENT = 0.5


@dataclass(frozen=True)
class BpdaCandidate:
    """A surrogate for a model whose gradient may be masked.

    Attributes:
        model: Has the classes and weights of the original. It also has its logits, unless its name lists "output".
        cause: What the backward pass bypasses, such as "torch.round in forward".
    """

    model: Model
    cause: str


@dataclass(frozen=True)
class _Repairs:
    """The repairs that apply to a model. `input_slopes` and `head_widths` are empty if their bypass does not."""

    op_cause: str
    input_slopes: Sequence[Tensor | None]
    head_widths: Sequence[int]
    # Whether the output bypass changes the logits, by more than a shift of each row.
    changes_logits: bool


def list_bpda_candidates(model: Model, images: Tensor) -> list[BpdaCandidate]:
    """Return up to four surrogates of `model` with distinct, nonzero gradients, or none for a plain network.

    Every candidate repairs single ops. Some also bypass the preprocessing ("input"), the postprocessing ("output"), or
    both. A candidate is not necessarily better than `model`, so its examples must be scored on `model`.

    Args:
        model: The classifier, which is not modified.
        images: A few (N, C, H, W) images with values in [0, 1].
    """
    images = torch.cat([images, 1 - images.flip(3)]) if len(images) == 1 else images
    with torch.inference_mode(False), torch.enable_grad(), use_eval_mode(model), preserve_state(model):
        images = images.detach().to(get_model_device(model), copy=True)
        with torch.no_grad(), fork_all_rngs("bpda"):
            logits = model(images)
        head_widths = _list_head_widths(model, logits)
        try:
            traces, head_logits = _trace_model(model, images, head_widths)
            input_slopes = _fit_all_input_slopes(traces)
        except Exception as error:  # the user's code can raise anything on tensors that require a gradient
            logger.info("%s: BPDA cannot trace forward: %s", model.name, get_first_line(error))
            return []
        op_cause = ", ".join(dict.fromkeys(cause for trace in traces for cause in trace.causes))
        has_head = all(trace.has_head for trace in traces) and _has_same_predictions(logits, head_logits)
        logits, head_logits = _center_logits(logits), _center_logits(head_logits)
        changes_logits = has_head and not _is_close(logits, head_logits, _LOGIT_TOLERANCE)
        if not (op_cause or input_slopes or changes_logits):
            return []
        repairs = _Repairs(op_cause, input_slopes, head_widths if has_head else (), changes_logits)
        return _select_candidates(model, images, repairs)


def _select_candidates(model: Model, images: Tensor, repairs: _Repairs) -> list[BpdaCandidate]:
    """Return the combinations of `repairs` whose logits or gradient differ from those of every simpler one."""
    candidates, gradients = [], [_compute_probe_gradient(model, images)]
    for widths in [(), repairs.head_widths] if repairs.head_widths else [()]:
        if widths and repairs.changes_logits:
            gradients.clear()
        for slopes in [(), repairs.input_slopes] if repairs.input_slopes else [()]:
            bypasses = {"input": _INPUT_CAUSE} if slopes else {}
            bypasses |= {"output": _OUTPUT_CAUSE} if widths else {}
            candidate = _wrap_model(model, ", ".join(bypasses) or "ops", slopes, widths)
            gradient = _compute_probe_gradient(candidate, images)
            if gradient.any() and not any(_is_close(gradient, other, _GRADIENT_TOLERANCE) for other in gradients):
                gradients.append(gradient)
                cause = "; ".join(filter(None, [repairs.op_cause, *bypasses.values()]))
                candidates.append(BpdaCandidate(candidate, cause or _DEFAULT_CAUSE))
    return candidates


def _wrap_model(model: Model, label: str, input_slopes: Sequence[Tensor | None], head_widths: Sequence[int]) -> Model:
    """Return a model with the preprocessing and classes of `model`, whose module is a `BpdaModule`."""
    traits = model.traits.model_dump() | {"gradients": True, "logits_key": None}
    traits |= {"outputs": "logits"} if head_widths else {}
    module = BpdaModule(model.module, model.logits_key, input_slopes, head_widths)
    wrapper = Model(module, name=f"{model.name} (bpda: {label})", **traits)
    wrapper.batch_size_range, wrapper.output_indices = model.batch_size_range, model.output_indices
    wrapper.output_format = "logits" if head_widths else model.output_format
    return wrapper


def _list_head_widths(model: Model, logits: Tensor) -> tuple[int, ...]:
    """Return the numbers of columns that the module's class scores can have. Two classes may share one logit."""
    width = logits.shape[1] + model.traits.background_class
    return (2, 1) if width == 2 else (width,)


def _trace_model(model: Model, images: Tensor, head_widths: Sequence[int]) -> tuple[list[ForwardTrace], Tensor]:
    """Return the trace of each call of the module, and the logits with an output bypass."""
    traces: list[ForwardTrace] = []
    wrapper = _wrap_model(model, "trace", (), head_widths)
    assert isinstance(wrapper.module, BpdaModule)
    wrapper.module.traces = traces
    with fork_all_rngs("bpda"):
        return traces, wrapper(images.clone().requires_grad_()).detach()


def _fit_all_input_slopes(traces: Sequence[ForwardTrace]) -> list[Tensor | None]:
    """Return the slopes or None for each first layer, or an empty list if no layer needs any."""
    inputs = [trace.inputs for trace in traces]
    inputs_by_layer = zip(*(trace.layer_inputs for trace in traces), strict=False)
    slopes = [fit_input_slopes(inputs, layer_inputs) for layer_inputs in inputs_by_layer]
    return slopes if any(matrix is not None for matrix in slopes) else []


def _has_same_predictions(logits: Tensor, head_logits: Tensor) -> bool:
    if head_logits.shape != logits.shape:
        return False
    # A saturated output has ties, of which any counts as the model's class.
    agreement = (logits.gather(1, head_logits.argmax(1, keepdim=True))[:, 0] == logits.amax(1)).float().mean()
    return bool(agreement >= _MIN_AGREEMENT)


def _compute_probe_gradient(model: Model, images: Tensor) -> Tensor:
    """Return the input gradient of a fixed random projection of the logits, or zeros if there is no finite one."""
    images = images.clone().requires_grad_()
    try:
        with fork_all_rngs("bpda"):
            logits = _center_logits(model(images))
        weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0)).to(logits)
        (gradient,) = torch.autograd.grad(logits, images, weights)
    except Exception as error:  # a masked model can raise anything on tensors that require a gradient
        logger.info("%s: no gradient: %s", model.name, get_first_line(error))
        return torch.zeros_like(images)
    return gradient if gradient.isfinite().all() else torch.zeros_like(images)


def _center_logits(logits: Tensor) -> Tensor:
    return logits - logits.mean(1, keepdim=True)


def _is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual - expected).double().norm() <= tolerance * expected.double().norm())
