"""Forward and backward passes through one surrogate."""

import logging
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from advtransfer.core.errors import get_first_line
from advtransfer.core.tensors import broadcast_per_image
from advtransfer.engine.backends.optimize import optimize_model
from advtransfer.engine.batching import compute_micro_batch_size
from advtransfer.engine.devices import use_deterministic_kernels
from advtransfer.engine.tracing.graph import Op, OpGraph
from advtransfer.engine.tracing.hooks import HookPlan, make_output_hook
from advtransfer.models.model import Model

logger = logging.getLogger(__name__)

# Maps a gradient with respect to the logits to the gradient with respect to the input (a vector-Jacobian product).
type Pullback = Callable[[Tensor], Tensor]

# Without loss scaling, float16 gradients underflow in early layers.
_FP16_GRADIENT_SCALE = 256.0
# Part of PyTorch's error or warning for an op that has only a nondeterministic kernel.
_NONDETERMINISTIC_OP_MESSAGE = "does not have a deterministic implementation"


class SurrogateRunner:
    """Runs the fastest valid variant of a surrogate, or the unmodified model if no variant is valid.

    An edit receives it as the `network` argument of `Edit.taps`.

    Args:
        model: The surrogate. It is never modified.
        image_shape: (C, H, W) of the input images.
        dtype: The requested precision.
        device: The device to run on.

    Attributes:
        original: The surrogate as it was passed in.
        image_shape: (C, H, W) of the input images.
        profile: The class count and cost of the surrogate.
        batch_size: The maximum number of rows per call. The engine halves it after an out-of-memory error.

    Raises:
        InputError: If `model` fails on `image_shape`.
    """

    def __init__(self, model: Model, image_shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self.original_model = model
        self.image_shape = tuple(image_shape)
        self._optimized = optimize_model(model, image_shape, dtype, device)
        self._cache: dict[Hashable, Any] = {}
        self._has_nondeterministic_op = False
        self.profile = self._optimized.profile
        pixel_count = image_shape[1] * image_shape[2]
        self.batch_size = compute_micro_batch_size(self.profile.activation_count, pixel_count, self.dtype, device)
        self.batch_size = min(self.batch_size, self.model.batch_size_range[1] or self.batch_size)

    @property
    def model(self) -> Model:
        """The model that currently runs: a frozen copy, or `original` if every variant was rejected."""
        return self._optimized.instance.model

    @property
    def dtype(self) -> torch.dtype:
        """The precision that currently runs, which can be wider than the requested one."""
        return self._optimized.instance.variant.dtype

    @property
    def variant(self) -> str:
        """The name of the variant that currently runs, such as "fp32+channels-last+cpu-kernels"."""
        return self._optimized.instance.variant.name

    @property
    def wiring(self) -> OpGraph:
        """The op graph of the model that currently runs, from which an edit selects the ops to hook.

        It is recorded on first access and cached. A folded batch norm has no op of its own: its layer name resolves
        to the convolution, or to its fused activation. A fallback to another variant records a new graph, so an edit
        must read this property in every call of `taps`, and store values derived from it only with `get_cached`.

        Example:
            Halve the gradient through every ReLU::

                def taps(self, network, draws):
                    hook = make_output_hook(lambda output: attach_gradient_hook(output, lambda gradient: gradient / 2))
                    return [(op, hook) for op in network.wiring.find_ops("relu")]
        """
        return self.get_cached("wiring", lambda: OpGraph(self.model, self.image_shape))

    def get_cached[T](self, key: Hashable, compute_value: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute_value` on a miss. A fallback clears the cache."""
        if key not in self._cache:
            self._cache[key] = compute_value()
        return cast(T, self._cache[key])

    def compute_logits(self, images: Tensor) -> Tensor:
        """Return (N, classes) logits with the dtype and device of `images`, without a gradient."""
        with torch.no_grad():
            batches = images.split(self.batch_size)
            logits = [self._optimized.run_forward(batch, HookPlan(), self.batch_size)[0] for batch in batches]
        return torch.cat(logits).to(images)

    def compute_op_outputs(self, batch: Tensor, ops: Sequence[Op]) -> list[Tensor]:
        """Run a forward pass without gradients on an (N, C, H, W) `batch`, and return the output of each of `ops`."""
        outputs = {}

        def record_output(op: Op, output: Tensor) -> Tensor:
            outputs[op] = output.clone()
            return output

        plan = HookPlan([(op, make_output_hook(partial(record_output, op))) for op in ops])
        with torch.no_grad():
            self._optimized.run_forward(batch, plan, self.batch_size)
        return [outputs[op] for op in ops]

    def reject_variant(self, error: Exception) -> bool:
        """Fall back from the variant that raised `error`. Return False if the unmodified model raised it."""
        if _NONDETERMINISTIC_OP_MESSAGE in str(error) and not self._has_nondeterministic_op:
            logger.info("%s: allowing nondeterministic kernels: %s", self.original_model.name, get_first_line(error))
            self._has_nondeterministic_op = True
            return True
        if self._optimized.is_original:
            return False
        self._optimized.reject_variant(error)
        self._cache.clear()
        return True

    def forward(self, batch: Tensor, plan: HookPlan) -> tuple[Tensor, Pullback]:
        """Run a forward pass on an (N, C, H, W) `batch` with the hooks of `plan`.

        Returns:
            The detached (N, classes) logits, and a function that maps a gradient with respect to them to the gradient
            with respect to `batch`, or to the output of `plan.backward_end`. Both results have the dtype and device
            of `batch`. The gradient of a row with non-finite logits is NaN.
        """
        with self._enter_deterministic_mode():
            logits, source = self._optimized.run_forward(batch.detach().requires_grad_(), plan, self.batch_size)

        def compute_gradient(logit_gradient: Tensor) -> Tensor:
            # NaN for rows with non-finite logits, else 0. It is added because a ReLU's backward pass can mask a NaN.
            nan_marker = logits.detach().sum(1, keepdim=True).to(batch) * 0
            if not (logits.requires_grad and source.requires_grad):
                return batch.new_zeros(source.shape) + broadcast_per_image(nan_marker, source)
            # Each row is backpropagated at unit magnitude, so that a tiny gradient does not underflow.
            scale = logit_gradient.abs().amax(1, keepdim=True).clamp_min(1e-30)
            if self.dtype == torch.float16:
                scale = scale / _FP16_GRADIENT_SCALE
            scaled_gradient = (logit_gradient / scale).to(logits)
            with self._enter_deterministic_mode():
                (gradient,) = torch.autograd.grad(logits, source, scaled_gradient, materialize_grads=True)
            gradient = gradient.to(batch).contiguous()
            return gradient * broadcast_per_image(scale + nan_marker, gradient)

        return logits.detach().to(batch), compute_gradient

    def _enter_deterministic_mode(self) -> ExitStack:
        """Make deterministic mode strict if it is enabled, as on CUDA, unless the model has an op that would raise."""
        stack = ExitStack()
        if self._has_nondeterministic_op:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", f".*{_NONDETERMINISTIC_OP_MESSAGE}")
        elif torch.are_deterministic_algorithms_enabled():
            stack.enter_context(use_deterministic_kernels(is_strict=True))
        return stack
