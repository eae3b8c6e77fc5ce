"""`FunctionModule`: a Python callable as a module."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from advtransfer.core.callable_state import compute_callable_digest, find_reachable_objects
from advtransfer.core.errors import InputError
from advtransfer.core.random_streams import fork_global_rng
from advtransfer.models.eval_mode import set_eval_mode


class FunctionModule(nn.Module):
    """Calls `function` on a float32 batch. It returns tensors, or an array of class names.

    The modules that `function` refers to are not submodules, so `to` and `requires_grad_` do not reach them. They are
    in eval mode and frozen during each call.

    Attributes:
        function: The callable.
        returns_tensors: False once `function` has returned NumPy or Python values, which have no gradient.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.returns_tensors = True
        modules = find_reachable_objects(function, nn.Module)
        child_ids = {id(child) for module in modules for child in module.children()}
        self._root_modules = [module for module in modules if id(module) not in child_ids]
        self._tensors = [] if modules else find_reachable_objects(function, Tensor)[:1]
        self._takes_arrays = False
        # The shape of the first batch that `function` accepted.
        self._accepted_shape: torch.Size | None = None

    def forward(self, images: Tensor) -> Any:
        weights = (chain(module.parameters(), module.buffers()) for module in self._root_modules)
        device = next((tensor.device for tensor in chain(*weights, self._tensors)), torch.device("cpu"))
        inputs = images.to(device, torch.float32)
        needs_conversion = inputs.requires_grad or not inputs.is_cpu
        with _freeze_modules(self._root_modules), _NumpyConversionMode() if needs_conversion else nullcontext():
            output = self._call_function(inputs) if self._accepted_shape else self._detect_input_type(inputs)
        return self._convert_output(output, images)

    def get_extra_state(self) -> Tensor:
        """Return a digest of the function's code and data, so that the model's digest covers them."""
        with torch.no_grad(), fork_global_rng("digest"):
            self._call_on_constant(0.25)
            digest = compute_callable_digest(self.function, partial(self._call_on_constant, 0.75))
        return torch.frombuffer(bytearray(digest), dtype=torch.uint8)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a copy of a function would refer to the same closure and globals

    def _call_function(self, inputs: Tensor) -> Any:
        return self.function(inputs.numpy(force=True) if self._takes_arrays else inputs)

    def _call_on_constant(self, pixel_value: float) -> None:
        if self._accepted_shape:
            self(torch.full(self._accepted_shape, pixel_value))

    def _detect_input_type(self, inputs: Tensor) -> Any:
        """Return the output for a tensor or, if the function only accepts a NumPy array, for an array."""
        try:
            output = self.function(inputs.clone())
        except Exception:  # NumPy code can raise anything for a tensor
            with suppress(Exception):
                output = self.function(inputs.numpy(force=True))
                self._takes_arrays = True
            if not self._takes_arrays:
                raise
        self._accepted_shape = inputs.shape
        return output

    def _convert_output(self, output: Any, images: Tensor) -> Any:
        """Convert the arrays and per-image lists in `output` to tensors on the device of `images`."""
        if isinstance(output, Tensor):
            return output.to(images.device)
        if isinstance(output, Mapping):
            return {key: self._convert_output_item(item, images) for key, item in output.items()}
        if hasattr(output, "logits"):
            return {"logits": self._convert_output(output.logits, images)}
        if isinstance(output, list | tuple) and not _has_one_row_per_image(output, len(images)):
            if not any(hasattr(item, "shape") for item in output) and isinstance(output, list):
                raise InputError(f"The function returned {len(output)} rows for {len(images)} images.")
            return [self._convert_output_item(item, images) for item in output]
        if isinstance(output, list | tuple) and output and isinstance(output[0], Tensor):
            return torch.stack([row.flatten() for row in output]).to(images.device)
        return self._convert_array(output, images)

    def _convert_output_item(self, item: Any, images: Tensor) -> Any:
        """Convert one of several outputs. An item that is not convertible cannot be the scores, and is kept."""
        with suppress(InputError):
            return self._convert_output(item, images)
        return item

    def _convert_array(self, output: Any, images: Tensor) -> Any:
        values = np.array(output.tolist() if getattr(output, "dtype", None) == np.object_ else output)
        if values.dtype.kind not in "buifU":
            raise InputError(
                f"The function returned {output!r:.60}. It must return one row of class scores, one class index or "
                "one class name per image."
            )
        self.returns_tensors = False
        if values.ndim == 3 and values.shape[1] == 1:  # one (1, K) array per image
            values = values[:, 0]
        if values.dtype.kind == "U":
            return values
        # Probabilities in float64 often come from float32, and sum to 1 only within its precision.
        return torch.tensor(values.astype(np.float32 if values.dtype.kind == "f" else np.int64), device=images.device)


def get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, or the class name of another callable."""
    if isinstance(function, partial):
        return get_function_name(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def contains_function(module: nn.Module) -> bool:
    """Return whether `module` or one of its submodules is a `FunctionModule`."""
    return any(isinstance(layer, FunctionModule) for layer in module.modules())


def _has_one_row_per_image(items: Sequence[Any], batch_size: int) -> bool:
    """Return whether `items` are the results of single images, and not several outputs for the whole batch."""
    shapes = {tuple(getattr(item, "shape", ())) for item in items}
    return len(items) == batch_size and len(shapes) <= 1 and all(len(shape) < 2 or shape[0] == 1 for shape in shapes)


@contextmanager
def _freeze_modules(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put `modules` in eval mode, with parameters that require no gradient. Both are restored on exit."""
    previous_modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    parameters = [parameter for module in modules for parameter in module.parameters() if parameter.requires_grad]
    try:
        for module in modules:
            set_eval_mode(module)
        for parameter in parameters:
            parameter.requires_grad = False
        yield
    finally:
        for layer, was_training in previous_modes:
            layer.training = was_training
        for parameter in parameters:
            parameter.requires_grad = True


class _NumpyConversionMode(TorchFunctionMode):
    """Detaches a tensor and copies it to the CPU before it is converted to an array."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            args = (args[0].detach().cpu(), *args[1:])
        return func(*args, **(kwargs or {}))
